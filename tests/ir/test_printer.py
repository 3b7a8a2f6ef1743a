from treadle.ir.expr import Var
from treadle.ir.printer import print_expr, print_script
from treadle.script.parser import parse

TEXT = """\
@T.prim_func
def total(A: T.Buffer((4, 8), "float32"), B: T.Buffer((4,), "float32")):
    for i, k in T.grid(4, 8):
        with T.block("B"):
            vi, vk = T.axis.remap("SR", [i, k])
            with T.init():
                B[vi] = T.float32(0.1)
            B[vi] = B[vi] + A[vi, vk]
    for i in T.parallel(1, 4):
        B[i] = T.max(B[i], T.float32("-inf"))"""


def test_script_prints_as_it_was_written():
    assert parse(TEXT).script() == TEXT


def test_only_the_parentheses_that_are_needed():
    a, b, c = Var("a"), Var("b"), Var("c")
    assert print_expr((a - b) - (b - c) * -a) == "a - b - (b - c) * -a"
    assert print_expr(a - (b - c // (a % 2))) == "a - (b - c // (a % 2))"


def test_distinct_variables_have_distinct_names():
    assert print_expr(Var("i") + Var("i") + Var("if") + Var("a/b:0")) == "i + i_1 + if_1 + a_b_0"


def test_underlining_a_loop_of_a_grid():
    func = parse(TEXT)
    assert print_script(func, underline=func.body[0].body[0]).splitlines()[2:5] == [
        "    for i in range(4):",
        "        for k in range(8):",
        "        ^^^^^^^^^^^^^^^^^^",
    ]


def test_a_fragment_with_free_variables():
    assert print_script(parse(TEXT).body[0].body[0].body[0]).splitlines()[:3] == [
        'with T.block("B"):',
        "    vi = T.axis.spatial(4, i)",
        "    vk = T.axis.reduce(8, k)",
    ]

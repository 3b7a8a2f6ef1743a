"""Branches, loops and sizes from data: script, compiled, against the interpreter and NumPy."""

import random
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import treadle as td
from treadle.ir.graph import Constant

VECTOR, FLAG, COUNT = 'x: R.Tensor(("m",), "float32")', 'c: R.Tensor((), "bool")', 'k: R.Tensor((), "int64")'
X = np.arange(-3, 7, dtype="float32")
YES, NO = np.array(True), np.array(False)
WEIGHTS = np.random.default_rng(0).integers(-1, 2, (32, 32)).astype("float32")
RAMP = """
@T.prim_func
def ramp(a: T.handle, b: T.handle, n: T.int64):
    m = T.int64()
    A, B = T.match_buffer(a, (m,), "float32"), T.match_buffer(b, (n * 2,), "float32")
    S = T.alloc_buffer((n * 2,), "float32")
    for i in range(n * 2):
        S[i] = A[0] + T.Cast("float32", i)
    for i in range(n * 2):
        B[i] = S[n * 2 - 1 - i]
"""


def parse(params, body, kernels=""):
    main = f"@R.function\ndef main({', '.join(params)}):\n" + textwrap.indent(textwrap.dedent(body), "    ")
    text = "@I.ir_module\nclass Module:\n" + textwrap.indent(f"{kernels}\n{main}", "    ")
    return td.parse(text, {"w": Constant.of(WEIGHTS)})


class Program:
    """Checks that every stage verifies, prints and parses back, and then that they all give one answer."""

    def __init__(self, *parts, **options):
        self.mod = parse(*parts, **options)
        self.model, optimized = td.compile(self.mod), td.get_pipeline()(self.mod)
        for stage in (self.mod, optimized):
            td.verify(stage)
            assert td.structural_equal(td.parse(stage.script()), stage)
        assert td.structural_equal(td.get_pipeline()(optimized), optimized)
        self.runners = [self.model, lambda *a: td.interpret(self.mod, *a), lambda *a: td.interpret(optimized, *a)]

    def gives(self, args, *expected):
        for run in self.runners:
            found = run(*map(np.asarray, args))
            for array, wanted in zip(found if len(expected) > 1 else [found], expected, strict=True):
                assert array.shape == np.shape(wanted) and np.array_equal(array, wanted)

    def refuses(self, args, message):
        for run in self.runners:
            with pytest.raises(td.InputError, match=message):
                run(*map(np.asarray, args))


def test_a_branch_gives_the_tensors_that_its_arms_assign():
    body = """
    y, z = x + 1, x
    if R.sum(x) > 0 and not c:
        t = R.sum(x)
        y = y * t
    elif c:
        t = x * 2
        y, z = t, t
    else:
        z = y
    return y, z, y - z
    """
    program = Program([VECTOR, FLAG], body)
    program.gives([X, NO], (X + 1) * 15, X, (X + 1) * 15 - X)
    program.gives([X, YES], X * 2, X * 2, X * 0)
    program.gives([-X, NO], 1 - X, 1 - X, X * 0)


def test_an_arm_that_is_not_taken_is_not_checked():
    body = """
    if R.full((), m >= 8, "bool"):
        assert m % 2 == 0, "odd"
        y = R.sum(R.ones((m - 8, 1000)) + R.take(x, R.const(7)))
    else:
        y = R.sum(x * 2 + R.sum(x))
    return y
    """
    program = Program([VECTOR], body)
    program.gives([X], 10_000)
    program.gives([X[:3]], -30)
    program.refuses([X[:9]], "^odd$")


@pytest.mark.parametrize("condition", [True, False])
def test_a_constant_condition(condition):
    program = Program([VECTOR], f"if R.const({condition}):\n    y = x + 1\nelse:\n    y = x * 2\nreturn y")
    program.gives([X], X + 1 if condition else X * 2)
    assert [row.flops for row in program.model.profile({"x": X}, 1)] == ([10, 0] if condition else [0, 10])


def test_a_loop_carries_the_tensors_that_it_assigns():
    body = """
    i, a, b = R.const(0, "int64"), x, x * 0 + 1
    while i < k:
        a, b = b, a + b + x
        i = i + 1
    return a, b * 1, i
    """
    program = Program([VECTOR, COUNT], body)
    a, b = X, np.ones_like(X)
    for count in range(5):
        program.gives([X, count], a, b, count)
        a, b = b, a + b + X
    program.gives([X[:0], 3], X[:0], X[:0], 3)


def test_loops_follow_each_other_with_either_kind_of_test():
    body = """
    while R.sum(x) < 100:
        x = x * 2
    while c:
        while k > 0:
            x, k = x + 1, k - 1
        c = R.const(False)
    return x
    """
    program = Program([VECTOR, FLAG, COUNT], body)
    program.gives([X, YES, 3], X * 8 + 3)
    program.gives([X, NO, 3], X * 8)


def test_constants_in_regions_are_folded_and_packed_and_kernels_can_be_replaced():
    body = """
    w = R.permute_dims(R.constant("w"))
    while k > 0:
        if c:
            x = R.matmul(x, w)
        else:
            x = R.matmul(x, R.negative(w))
        k = k - 1
    return x
    """
    program = Program(['x: R.Tensor((4, 32), "float32")', FLAG, COUNT], body)
    x, model = WEIGHTS[:4], program.model
    program.gives([x, YES, 2], x @ WEIGHTS.T @ WEIGHTS.T)
    program.gives([x, NO, 1], -x @ WEIGHTS.T)
    operators = [op for kernel in model.kernels for op in kernel.ops if op != "copy"]
    assert operators == ["greater", "matmul", "matmul", "subtract", "greater"]
    assert all("unpack" in record for record in model._artifact.manifest["constants"])

    profile = model.profile({"x": x, "c": YES, "k": np.array(3)}, 1)
    assert (profile["matmul"].flops, profile["matmul_1"].flops) == (3 * 2 * 4 * 32 * 32, 0)
    assert profile["matmul"].seconds > profile["matmul_1"].seconds == 0

    sch = td.Schedule(model.kernels["matmul_1"].func)
    sch.parallel(sch.get_loops(sch.get_block("matmul"))[0])
    program.runners = [model.with_kernel("matmul_1", sch), td.compile(program.mod, progress=pytest.fail)]
    program.gives([x, NO, 3], -x @ WEIGHTS.T @ WEIGHTS.T @ WEIGHTS.T)
    program.gives([x, YES, 1], x @ WEIGHTS.T)


SELECTION = """
doubled = x * 2
n = R.size_from(R.sum(R.astype(x > 0, "int32")))
head = R.strided_slice(doubled, [0], [0], [n])
return head, R.sum(R.ones((n + 1, n + 1))), R.arange(n), doubled + 1
"""


def selected(x):
    n = int((x > 0).sum())
    return x[:n] * 2, (n + 1) ** 2, np.arange(n), x * 2 + 1


def test_outputs_whose_shapes_come_from_data_are_the_callers_own():
    program = Program([VECTOR], SELECTION)
    assert program.model.outputs[2].shape == ("n",)
    first = program.model(X)
    for x in (X, -X, X[:3], np.ones(700, "float32"), X):
        program.gives([x], *selected(x))
    assert all(array.flags.owndata and np.array_equal(array, wanted) for array, wanted in zip(first, selected(X)))
    with pytest.raises(td.InputError, match="depends on data"):
        program.model.run({"x": X}, out={"head": np.empty(6, "float32")})

    inputs = [np.arange(-size, size * 2, dtype="float32") for size in range(1, 40)]
    with ThreadPoolExecutor(3) as pool:
        for x, found in zip(inputs, pool.map(program.model, inputs)):
            assert all(map(np.array_equal, found, selected(x)))


def test_no_kernel_spans_the_binding_of_a_size():
    body = "y = x * 2\nn = R.size_from(k)\nreturn R.strided_slice(y, [0], [0], [n])"
    assert [kernel.ops for kernel in td.compile(parse([VECTOR, COUNT], body)).kernels] == [
        ("multiply",),
        ("strided_slice",),
    ]


def test_a_size_is_checked_once_it_is_bound_even_if_nothing_uses_it():
    program = Program([VECTOR, COUNT], 'y = x + 1\nn = R.size_from(k)\nassert n <= m, ("{0} is too many", n)\nreturn y')
    program.gives([X, 10], X + 1)
    program.refuses([X, 11], "^11 is too many")
    program.refuses([X, -1], "^the size n is -1")
    program.refuses([X, 2**62], "^the size n is")


def test_a_size_too_large_for_memory_is_refused():
    model = td.compile(parse([COUNT], "n = R.size_from(k)\nreturn R.ones((n, n, 1))"))
    for size, message in ((2**32, "too large"), (2**31, "too large"), (2**23 - 1, "too much")):
        with pytest.raises(td.InputError, match=message):
            model(np.array(size))
    assert model(np.array(2)).tolist() == [[[1], [1]], [[1], [1]]]


def test_a_kernel_takes_a_size_from_data_at_several_sites():
    body = """
    n = R.size_from(k)
    a = R.call_tir(Module.ramp, (x,), R.Tensor((n * 2,), "float32"), tir_vars=[n])
    if c:
        a = R.call_tir(Module.ramp, (R.const([5.0]),), R.Tensor((n * 2,), "float32"), tir_vars=[n]) + a
    return R.reshape(a, (n, 2))
    """
    program = Program([VECTOR, COUNT, FLAG], body, RAMP)
    for n in (0, 3, 600):
        ramp = np.arange(n * 2)[::-1].reshape(n, 2)
        program.gives([X, n, NO], ramp - 3)
        program.gives([X, n, YES], ramp * 2 + 2)
    assert len(program.model.profile({"x": X, "k": np.array(2), "c": YES}, 1)) == 4


def test_sizes_inside_loops_and_loops_over_sized_tensors():
    body = """
    n = R.size_from(k)
    total = R.zeros((n,), "int64")
    while k > 0:
        size = R.size_from(k * 3)
        j = k
        while j > 0:
            total, j = total + R.sum(R.ones((size, n), "int64"), 0), j - 1
        k = k - 1
    return total
    """
    program = Program([COUNT], body)
    for n in (0, 1, 4, 5):
        program.gives([n], np.full(n, sum(3 * k * k for k in range(n + 1))))


def test_match_cast_checks_sizes_and_names_new_ones():
    body = """
    n, rows = R.size_from(k), T.int64()
    y = R.match_cast(R.ones((n + 1, m)), R.Tensor((rows, 10), "float32"))
    z = R.match_cast(R.arange(n, dtype="float32"), R.Tensor((3,)))
    return y + R.zeros((rows, 10)), z
    """
    program = Program([VECTOR, COUNT], body)
    program.gives([X, 3], np.ones((4, 10)), [0, 1, 2])
    program.refuses([X[:5], 3], "dimension 1 of .* is 5, but is matched to 10")
    program.refuses([X, 4000], "is 4000, but is matched to 3")


@pytest.mark.parametrize(
    "result", ["R.reshape(x, (2, 3))", "R.reshape(x * 1 + 0, (2, 3)) + 0", "R.reshape(R.reshape(x, (6,)), (m,))"]
)
def test_a_reshape_of_a_symbolic_size_must_keep_the_count(result):
    program = Program([VECTOR], f"return R.reshape({result}, (2, 3))")
    program.gives([X[:6]], X[:6].reshape(2, 3))
    for count in (5, 7):
        program.refuses([X[:count]], "reshape")


def random_statements(rng, depth):
    """Lines that mean the same as script and, with `R` as NumPy, as Python."""
    for _ in range(rng.randint(2, 3)):
        a, b, c = rng.sample("xyz", 3)
        kind = rng.randrange(6 if depth else 3)
        if kind < 3:
            yield [f"{a} = ({b} * 3 + {c}) % 17", f"{a}, {b} = {b}, {a}", f"{a} = R.reshape({b}, (-1,))"][kind]
        elif kind == 3:
            yield from (f"i{depth} = R.sum({a}) % 4", f"while i{depth} > 0:", f"    i{depth} = i{depth} - 1")
            yield from (f"    {line}" for line in random_statements(rng, depth - 1))
        else:
            for header in (f"if R.sum({a}) % 2 > 0:", "else:")[: kind - 3]:
                yield from (header, *(f"    {line}" for line in random_statements(rng, depth - 1)))


@pytest.mark.parametrize("seed", range(3))
def test_random_nests_agree_with_python(seed):
    lines = list(random_statements(random.Random(seed), 3))
    program = Program([f'{name}: R.Tensor((3,), "int64")' for name in "xyz"], "\n".join([*lines, "return x, y, z"]))
    for arrays in np.random.default_rng(seed).integers(0, 17, (4, 3, 3)):
        names = {"R": np, **dict(zip("xyz", arrays))}
        exec("\n".join(lines), names)
        program.gives(arrays, *(names[name] for name in "xyz"))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("if x > 0:\n    x = x + 1", "a bool tensor with no dimensions"),
        ("if c:\n    x = R.sum(x)", r"x is float32\[\] after one arm"),
        ("if c:\n    y = x\nx = y", "not a tensor after both arms"),
        ("if c:\n    n = R.size_from(k)\nx = R.ones((n,))", "not a tensor after both arms"),
        ("while c:\n    x = R.sum(x)", "must stay so"),
        ("while c:\n    y = x\nx = y", "may never run"),
        ("i = 0\nwhile c:\n    i = i + 1", "only tensors"),
        ("x = x if c else -x", "`if` statement"),
        ("assert c", "not tensors"),
        ("n = R.size_from(x)", "an integer tensor"),
        ('x = R.match_cast(x, R.Tensor(("a", "b")))', "never match"),
        ('x = R.match_cast(x, R.Tensor(("a * 2",)))', "a has no value yet"),
        ("n = T.int64()\nx = R.ones((n,))\nn = R.size_from(k)", "n is used"),
        ("n = T.int64()\nif c:\n    n = R.size_from(k)\nx = R.ones((n,))", "n is used"),
    ],
)
def test_mistakes_are_refused(body, message):
    with pytest.raises(td.ScriptError, match=message):
        td.verify(parse([VECTOR, FLAG, COUNT], body + "\nreturn x"))


def test_equality_sees_into_regions():
    bodies = [
        "if c:\n    x = x + 1",
        "if c:\n    x = x + 2",
        "if c:\n    pass\nelse:\n    x = x + 1",
        "while c:\n    x = x + 1",
        "n = R.size_from(k)",
        "n = R.size_from(k)\nassert n > 1",
    ]
    first, second = ([parse([VECTOR, FLAG, COUNT], body + "\nreturn x") for body in bodies] for _ in range(2))
    assert [[td.structural_equal(a, b) for a in first] for b in second] == np.eye(len(bodies), dtype=bool).tolist()

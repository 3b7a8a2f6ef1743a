import os
import subprocess
import sys

import numpy as np
import pytest

from treadle.errors import ScriptError
from treadle.ir.equality import fingerprint, require_same_signature, structural_equal
from treadle.ir.expr import Const, Var
from treadle.ir.graph import Constant, Graph
from treadle.ir.module import Module
from treadle.script.parser import parse

KERNEL = """
@T.prim_func
def kernel(a: T.handle, b: T.handle):
    T.func_attr({"fused_ops": ["sum"], "hint": 1})
    n = T.int64()
    m = T.int64()
    Input = T.match_buffer(a, (n, m), "float32")
    Sums = T.match_buffer(b, (n,), "float32")
    for row, column in T.grid(n, m):
        with T.block("total"):
            vi, vk = T.axis.remap("SR", [row, column])
            T.reads(Input[vi, vk])
            with T.init():
                Sums[vi] = 0.0
            Sums[vi] = Sums[vi] + Input[vi, vk]
"""


@pytest.mark.parametrize(
    ("old", "new", "equal", "same_fingerprint"),
    [
        ("def kernel", "def other", True, True),
        ('["sum"]', '["mean"]', True, True),
        ("Input", "X", True, False),
        ("row", "i", True, False),
        ('"total"', '"other"', True, False),
        ("T.reads(Input[vi, vk])", "pass", True, False),
        ('"hint": 1', '"hint": 1, "scheduled_blocks": ["total"]', True, False),
        ('"hint": 1', '"hint": 2', False, False),
        ("0.0", "-0.0", False, False),
        ('"SR"', '"SS"', False, False),
        ("[row, column]", "[column, row]", False, False),
        ("T.grid(n, m)", "T.grid(n, n)", False, False),
        ("+ Input[vi, vk]", "+ Input[vk, vi]", False, False),
        ("+ Input", "- Input", False, False),
        ("float32", "float64", False, False),
        ("(n,),", "(n,), scope='shared', dtype=", False, False),
        ("T.reads(Input[vi, vk])", "T.where(row < 3)", False, False),
    ],
)
def test_what_counts(old, new, equal, same_fingerprint):
    a, b = parse(KERNEL), parse(KERNEL.replace(old, new))
    assert structural_equal(a, b) == structural_equal(Module({"f": a}), Module({"f": b})) == equal
    assert (fingerprint(a) == fingerprint(b)) == same_fingerprint


def test_variables_correspond_one_to_one():
    x, y = Var("x"), Var("y")
    assert structural_equal(x * y + x, y * x + y)
    assert not structural_equal(x * y + x, x * y + y)
    assert not structural_equal(x + y, x + x)
    assert not structural_equal(Const(1), Const(1, "int32"))
    assert structural_equal(Const(np.nan, "float32") * x, Const(np.nan, "float32") * y)


def test_constants_compare_by_their_elements():
    a, b, c = (Graph((), (), (Constant.of(np.full(100, value)),), ("c",)) for value in (1, 1, 2))
    assert structural_equal(a, b)
    assert not structural_equal(a, c)
    assert not structural_equal(Module({"f": a}), Module({"g": a}))


def test_a_fingerprint_is_the_same_in_another_process():
    code = (
        "import sys; from treadle.ir.equality import fingerprint; from treadle.script.parser import parse;"
        "print(fingerprint(parse(sys.argv[1])))"
    )
    output = subprocess.check_output([sys.executable, "-c", code, KERNEL], env={**os.environ, "PYTHONHASHSEED": "7"})
    assert output.decode().strip() == fingerprint(parse(KERNEL))


def test_signatures():
    func = parse(KERNEL)
    require_same_signature("f", func, parse(KERNEL.replace("Input", "X").replace("+", "*")))
    for old, new in [
        ("(n,)", "(m,)"),
        ("(n, m),", "(n, 4),"),
        ("float32", "int32"),
        ("b: T.handle", "b: T.handle, c: T.int8"),
    ]:
        with pytest.raises(ScriptError, match="cannot replace 'f'"):
            require_same_signature("f", func, parse(KERNEL.replace(old, new)))

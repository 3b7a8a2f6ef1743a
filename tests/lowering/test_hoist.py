import numpy as np
import pytest

from treadle.interpreter import interpret
from treadle.lowering.kernel.hoist import hoist_constants, reversed_copy
from treadle.script.parser import parse


def kernel(first_nest, afterwards="pass"):
    return parse(f"""
@T.prim_func
def main(X: T.Buffer((6,), "int32"), W: T.Buffer((6,), "int32"), Y: T.Buffer((6,), "int32"), k: T.int32):
    P = T.alloc_buffer((4, 2), "int32")
    for i in range(6):
        {first_nest}
    for i in range(6):
        Y[i] = X[i] * P[i % 4, i // 4]
        {afterwards}
""")


@pytest.mark.parametrize(
    ("first_nest", "afterwards", "params", "reversible"),
    [
        ("P[i % 4, i // 4] = W[i]", "pass", "P X Y k", True),
        ("P[i % 4, i // 4] = W[5 - i]", "Y[i] = Y[i] + W[0]", "P X W Y k", True),
        ("P[i % 4, i // 4] = W[i] + 1", "pass", "P X Y k", False),
        ("P[i % 4, i // 4] = W[i // 2]", "pass", "P X Y k", False),
    ],
)
def test_the_two_parts_do_what_the_whole_did(first_nest, afterwards, params, reversible):
    func = kernel(first_nest, afterwards)
    hoisted = hoist_constants(func, [1])
    assert [param.name for param in hoisted.kernel.params] == params.split()
    x, w = np.arange(1, 7, dtype=np.int32), np.arange(10, 16, dtype=np.int32)
    expected, y, packed = np.zeros(6, np.int32), np.zeros(6, np.int32), np.zeros((4, 2), np.int32)
    interpret(func, x, w, expected, 3)
    interpret(hoisted.prepare, w, packed)
    interpret(hoisted.kernel, *({"P": packed, "X": x, "W": w, "Y": y, "k": 3}[name] for name in params.split()))
    np.testing.assert_array_equal(y, expected)

    undo = reversed_copy(hoisted.nests[hoisted.prepared[0]])
    assert (undo is not None) == reversible
    if reversible:
        interpret(undo, packed, y)
        np.testing.assert_array_equal(y, w)


@pytest.mark.parametrize(
    ("first_nest", "afterwards"),
    [
        ("P[i % 4, i // 4] = W[i] + X[i]", "pass"),
        ("P[i % 4, i // 4] = W[i] * k", "pass"),
        ("P[i % 4, i // 4] = W[i]", "P[0, 1] = X[i]"),
        ("P[i % 4, i // 4] = W[i]; Y[i] = W[i]", "pass"),
    ],
)
def test_what_depends_on_a_call_stays(first_nest, afterwards):
    func = kernel(first_nest, afterwards)
    assert hoist_constants(func, [1]).kernel is func


def test_a_copy_that_overwrites_itself_is_not_reversed():
    assert reversed_copy(kernel("P[i % 4, 0] = W[i]").body[1]) is None

"""Graphs of operators and kernels, and operators evaluated a stage at a time."""

import numpy as np
import pytest

from treadle import te
from treadle.errors import InputError
from treadle.interpreter import interpret
from treadle.interpreter.bulk import evaluate
from treadle.ir.builder import GraphBuilder
from treadle.ir.expr import SizeVar
from treadle.ir.graph import Binding, Constant, KernelCall, OpKind, TensorType, Value
from treadle.ir.module import Module
from treadle.ops.operator import OPERATORS, TensorOperator
from treadle.te import Tensor


def test_a_graph_of_operators_and_kernels():
    n, size, shift = SizeVar("n"), te.var("size"), te.var("shift")
    a = te.placeholder((size,), "int64")
    kernel = te.create_prim_func([shift, a, te.compute((size,), lambda i: a[i] + shift)])
    x = Value("x", TensorType((n,), "int64"))
    builder = GraphBuilder([x])
    doubled, shifted = builder.emit(OPERATORS["multiply"](x, Constant.of(2))), Value("shifted", x.type)
    builder.bindings.append(Binding((shifted,), KernelCall("kernel", (doubled,), (n * 10,))))
    builder.require(n < 3, "{0} is too long", n)
    mod = Module({"kernel": kernel, "main": builder.finish([shifted, doubled], ["shifted", "doubled"])})
    assert [out.tolist() for out in interpret(mod, np.array([1, 2]))] == [[22, 24], [2, 4]]
    with pytest.raises(InputError, match="3 is too long"):
        interpret(mod, np.arange(3))


@pytest.mark.parametrize("axis", [0, 1, (0, 2), (1, 2), None])
def test_large_reductions(axis):
    x = np.random.default_rng(0).integers(-9, 9, (70, 80, 60))
    (total,) = evaluate(OPERATORS["sum"](Constant.of(x), axis), [x])
    np.testing.assert_array_equal(total, x.sum(axis))


def test_a_large_transposition():
    x = np.random.default_rng(0).standard_normal((70, 90), "float32")
    (result,) = evaluate(OPERATORS["permute_dims"](Constant.of(x)), [x])
    assert result.flags.c_contiguous
    np.testing.assert_array_equal(result, x.T)


def test_a_reduction_of_two_values_uses_the_old_ones():
    def combine(old, new):
        return tuple(te.if_then_else(new[0] > old[0], b, a) for a, b in zip(old, new))

    def peak(x: Tensor):
        k, reducer = te.reduce_axis((0, x.shape[1])), te.comm_reducer(combine, lambda *_: (-1, -1))
        return te.compute(x.shape[:1], lambda i: reducer((x[i, k], k), k))

    x = np.array([[3, 9, 4], [7, 2, 1]])
    results = evaluate(TensorOperator("peak", OpKind.REDUCTION, peak)(Constant.of(x)), [x])
    assert [result.tolist() for result in results] == [[9, 7], [1, 0]]

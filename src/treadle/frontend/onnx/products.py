"""Converters of matrix products, and determinants."""

from treadle import dtype as dt
from treadle.errors import ModelError
from treadle.frontend.builder.composites import einsum, matrix_product
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.movement import transposed
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.graph import Value


@converts("MatMul")
def _matmul(node: Node) -> Value:
    return matrix_product(node.graph, node.input(0), node.input(1))


@converts("Gemm")
def _gemm(node: Node) -> Value:
    a, b = node.input(0), node.input(1)
    if len(b.shape) != 2 or (len(a.shape) != 2 and node.opset < 29):
        raise ModelError(f"it multiplies matrices, but is given shapes {list(a.shape)} and {list(b.shape)}")

    def oriented(x: Value, flag: str) -> Value:
        return transposed(node.graph, x) if node.attribute(flag) else x

    dtype, alpha, beta = a.dtype, node.attribute("alpha"), node.attribute("beta")
    bias = node.optional(2) if beta != 0 else None
    factors = {alpha, 1.0 if bias is None else beta}
    summed = wide = dt.accumulator(dtype) if dtype in dt.FLOATS and factors != {1} else dtype
    if dtype not in dt.FLOATS and not all(factor.is_integer() for factor in factors):
        wide = "float64"

    def times(x: Value, factor: float) -> Value:
        x = node.graph.cast(x, wide)
        return x if factor == 1 else node.emit("multiply", x, scalar(factor, wide))

    a, b = oriented(a, "transA"), oriented(b, "transB")
    result = times(matrix_product(node.graph, a, b, None if summed == dtype else summed), alpha)
    return node.graph.cast(result if bias is None else node.emit("add", result, times(bias, beta)), dtype)


@converts("Einsum")
def _einsum(node: Node) -> Value:
    return einsum(node.graph, node.attribute("equation"), node.inputs)


@converts("Det")
def _det(node: Node) -> Value:
    x = node.input()
    if len(x.shape) < 2:
        raise ModelError(f"a tensor of shape {list(x.shape)} has no determinant")
    side = node.graph.agree(*x.shape[-2:])
    return node.emit("det", node.graph.respell(x, (*x.shape[:-2], side, side)))

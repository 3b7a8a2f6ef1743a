"""Converters of GELU's variants, and of the biases that are fused with them."""

from treadle.frontend.builder.composites import matrix_product
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.movement import split
from treadle.frontend.onnx.microsoft.domain import DOMAIN, of_rank, widened, with_bias
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.ir.graph import Value


@converts_extension(DOMAIN, "Gelu", "X")
@converts_extension(DOMAIN, "BiasGelu", "A B")
@converts_extension(DOMAIN, "FastGelu", "X", "bias")
def _gelu(node: Node) -> Value:
    x = with_bias(node, widened(node, node.input()), 1)
    return node.graph.cast(
        node.emit("nn.gelu_tanh" if node.op_type == "FastGelu" else "nn.gelu", x), node.input().dtype
    )


@converts_extension(DOMAIN, "GemmFastGelu", "X W", "bias")
def _gemm_fast_gelu(node: Node) -> Value:
    x = widened(node, matrix_product(node.graph, node.input(0), node.input(1)))
    return node.graph.cast(node.emit("nn.gelu_tanh", with_bias(node, x, 2)), node.input().dtype)


@converts_extension(DOMAIN, "QuickGelu", "X", alpha=1.702)
def _quick_gelu(node: Node) -> Value:
    x = widened(node, node.input())
    gate = node.emit("sigmoid", node.emit("multiply", x, scalar(node.attribute("alpha"), x.dtype)))
    return node.graph.cast(node.emit("multiply", x, gate), node.input().dtype)


@converts_extension(DOMAIN, "BiasSplitGelu", "X bias")
def _bias_split_gelu(node: Node) -> Value:
    x = with_bias(node, widened(node, of_rank(node, 0, 3)), 1)
    value, gate = split(node.graph, x, 2, [x.shape[2] // 2] * 2)
    return node.graph.cast(node.emit("multiply", value, node.emit("nn.gelu", gate)), node.input().dtype)


@converts_extension(DOMAIN, "BiasAdd", "X bias skip")
def _bias_add(node: Node) -> Value:
    x = with_bias(node, widened(node, node.input()), 1)
    skip = node.graph.shaped(widened(node, node.input(2)), x.shape)
    return node.graph.cast(node.emit("add", x, skip), node.input().dtype)

"""Converters of matrix products, attention and convolutions."""

from functools import partial
from string import ascii_letters
from typing import Any

from treadle.arith.analyzer import equal
from treadle.errors import UnsupportedError
from treadle.frontend.builder.attention import HeadGroups, attention_mask
from treadle.frontend.builder.composites import einsum, matrix_product
from treadle.frontend.builder.movement import stretched, transposed, with_channels
from treadle.frontend.torch.masks import mask_of_scores, mask_of_weights, with_selection
from treadle.frontend.torch.node import Node, converts, is_number
from treadle.frontend.torch.scalars import Scalar
from treadle.ir.expr import ONE, product
from treadle.ir.graph import Value
from treadle.ops.axes import positions
from treadle.ops.masking import Band
from treadle.ops.windows import per_axis


@converts("mm bmm matmul mv dot")
def _matmul(node: Node, a: Value, b: Value) -> Value:
    if node.name == "bmm" and (source := mask_of_weights(node.source.all_input_nodes[0])):
        masks = attention_mask(node.graph, a.shape, a.dtype, with_selection(node, source, node.scope.values[source]))
        return masks.on_values(partial(matrix_product, node.graph, a), b)
    return matrix_product(node.graph, a, b)


@converts("addmm baddbmm addbmm")
def _add_product(node: Node, bias: Value, a: Value, b: Value, beta: Scalar, alpha: Scalar) -> Value:
    """With a `beta` of 0, not even a NaN in the bias counts."""
    result = matrix_product(node.graph, a, b, node.wide)
    if source := mask_of_scores(node.source):
        masks = attention_mask(node.graph, result.shape, result.dtype, with_selection(node, source, bias))
        return masks.on_scores(result)
    result = node.scaled(node.emit("sum", result, axis=[0]) if node.name == "addbmm" else result, alpha)
    return result if is_number(beta, 0) else node.emit("add", result, node.scaled(node.operand(bias), beta))


@converts("linear")
def _linear(node: Node, x: Value, weight: Value, bias: Value | None) -> Value:
    result = matrix_product(node.graph, x, transposed(node.graph, weight), node.wide)
    return node.emit("add", result, node.operand(bias)) if bias else result


@converts("_trilinear")
def _trilinear(node: Node, a: Value, b: Value, c: Value, *axes: Any) -> Value:
    """`axes` are those that each operand lacks, those that are summed, and a hint."""
    rank = len(a.shape) + len(axes[0])
    labels = ["".join(ascii_letters[n] for n in range(rank) if n not in positions(lacks, rank)) for lacks in axes[:4]]
    return einsum(node.graph, "{},{},{}->{}".format(*labels), [a, b, c])


def _for_each_head(node: Node, x: Value, query: Value) -> Value:
    """Keys or values, repeated for the heads of the query that share them."""
    if len(x.shape) < 3 or x.shape[-3] is ONE or equal(x.shape[-3], query.shape[-3]):
        return x
    (*batch, groups, length, width), heads = x.shape, query.shape[-3]
    single = node.graph.respell(x, [*batch, groups, ONE, length, width])
    copies = stretched(node.graph, single, [*batch, groups, heads // groups, length, width])
    return node.graph.reshape(copies, [*batch, heads, length, width])


def _shares_heads(query: Value, key: Value, value: Value) -> bool:
    """Whether keys and values have the same number of heads, and the queries more."""
    if min(len(x.shape) for x in (query, key, value)) < 3 or query.shape[-3] is ONE:
        return False
    return equal(key.shape[-3], value.shape[-3]) and not equal(key.shape[-3], query.shape[-3])


@converts("scaled_dot_product_attention")
def attention(
    node: Node,
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None,
    dropout: float,
    is_causal: bool,
    scale: Scalar | None,
    enable_gqa: bool,
) -> Value:
    if not is_number(dropout, 0):
        raise UnsupportedError("dropout is for training; call eval() on the module")
    graph, wide = node.graph, node.wide
    shared = HeadGroups(graph, ONE, ONE, query.shape[-2])
    if enable_gqa and _shares_heads(query, key, value):
        heads, groups = query.shape[-3], key.shape[-3]
        graph.require(heads % groups == 0, "{0} heads of queries cannot share {1} heads of keys", heads, groups)
        shared = HeadGroups(graph, groups, heads, query.shape[-2])
    elif enable_gqa:
        key, value = (_for_each_head(node, x, query) for x in (key, value))
    factor = node.emit("rsqrt", node.tensor(query.shape[-1], "float64")) if scale is None else scale
    scores = node.scaled(matrix_product(graph, shared.as_rows(query), transposed(graph, key), wide), factor)
    batch, keys = graph.common_shape(scores.shape[:-2], value.shape[:-2]), scores.shape[-1]
    scores = graph.conform(scores, [*batch, *scores.shape[-2:]])
    value = graph.conform(value, [*batch, keys, value.shape[-1]])
    given = with_selection(node, node.source.kwargs.get("attn_mask") or node.source.args[3], mask) if mask else []
    band = Band(shared.queries, keys, highest=0) if is_causal else None
    masks = attention_mask(graph, shared.as_heads(scores).shape, wide, given, band, shared.size)
    weights = node.emit("nn.softmax", masks.on_scores(scores, shared.as_rows), axis=-1)
    result = masks.on_values(lambda kept: shared.as_heads(matrix_product(graph, weights, kept)), value)
    return masks.zero_hidden_rows(result) if mask else result


@converts("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    node: Node, query: Value, key: Value, value: Value, dropout: float, causal: bool, attn_mask: Any, scale: Any
) -> tuple[Value, None]:
    return attention(node, query, key, value, attn_mask, dropout, causal, scale, True), None


@converts("convolution")
def _convolution(
    node: Node,
    x: Value,
    weight: Value,
    bias: Value | None,
    strides: list[Any],
    padding: list[Any],
    dilation: list[Any],
    is_transposed: bool,
    output_padding: list[Any],
    groups: Any,
) -> Value:
    rank, groups = len(weight.shape) - 2, node.constant(groups, "groups")
    x = with_channels(node.graph, x, weight.shape[0] if is_transposed else weight.shape[1] * groups)
    result = node.emit(
        f"nn.conv{rank}d{'_transpose' if is_transposed else ''}",
        x,
        weight,
        strides=per_axis(node.constant(strides, "stride"), rank, "stride"),
        padding=per_axis(node.sizes(padding), rank, "padding") * 2,
        dilation=per_axis(node.constant(dilation, "dilation"), rank, "dilation"),
        groups=groups,
        out_dtype=None if node.wide == x.dtype else node.wide,
        **({"output_padding": node.sizes(output_padding)} if is_transposed else {}),
    )
    return node.emit("add", result, node.graph.reshape(node.operand(bias), [1, -1, *[1] * rank])) if bias else result


@converts("col2im")
def _fold(node: Node, x: Value, image: list[Any], sizes: list[int], dilation: Any, padding: Any, strides: Any) -> Value:
    columns = node.graph.respell(x, [product(x.shape[:-2]), *x.shape[-2:]])
    window = {"kernel_size": sizes, "strides": strides, "padding": padding, "dilation": dilation}
    result = node.emit("nn.fold", columns, output_size=node.sizes(image), **window)
    return node.graph.respell(result, [*x.shape[:-2], *result.shape[1:]])

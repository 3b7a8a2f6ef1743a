"""Converters of normalisations, most of which take in the residual or the embeddings before them."""

from collections.abc import Callable

from treadle.errors import ModelError
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.microsoft.domain import DOMAIN, of_rank, standard, strict_index, vector, widened, with_bias
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.frontend.onnx.reductions import normalized_rows
from treadle.ir.expr import ONE
from treadle.ir.graph import Value
from treadle.ops.axes import with_item

_EMBEDDINGS = "input_ids segment_ids word_embedding position_embedding segment_embedding gamma beta"
_TABLES = ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta")
_GROUPS = {"activation": int, "channels_last": 1, "epsilon": 1e-5, "groups": int}


def _plus(node: Node, x: Value, term: Value) -> Value:
    """`term` may broadcast, and `x` may not."""
    if len(term.shape) > len(x.shape):
        raise ModelError(f"a tensor of shape {list(term.shape)} cannot be added into one of {list(x.shape)}")
    return node.emit("add", x, node.graph.conform(node.graph.cast(term, x.dtype), x.shape))


@converts_extension("", "SimplifiedLayerNormalization", "X scale", axis=-1, epsilon=1e-5, stash_type=1)
def _simplified_layer_normalization(node: Node) -> Value:
    return normalized_rows(node, "nn.rms_norm")[0]


@converts_extension(DOMAIN, "SkipLayerNormalization", "input skip gamma", "beta bias", epsilon=1e-12)
@converts_extension(DOMAIN, "SkipSimplifiedLayerNormalization", "input skip gamma", "bias", epsilon=1e-12)
def _skip_layer_normalization(node: Node) -> tuple[Value | None, ...]:
    dtype, (op, bias) = node.input().dtype, ("nn.rms_norm", 3) if "Simplified" in node.op_type else ("nn.layer_norm", 4)
    total = _plus(node, with_bias(node, widened(node, node.input()), bias), node.input(1))
    beta = [vector(node, 3, total)] if op == "nn.layer_norm" and node.has_input(3) else []
    result = node.emit(op, total, vector(node, 2, total), *beta, axes=[-1], epsilon=node.attribute("epsilon"))
    return node.graph.cast(result, dtype), None, None, node.graph.cast(total, dtype)


def _lengths(node: Node, ids: Value) -> Value:
    """`mask_index`: how many of each row of the mask are 1, wherever they lie."""
    if not node.has_input(7):
        return node.emit("zeros", shape=ids.shape[:1], dtype="int32")
    mask = node.graph.shaped(node.input(7), ids.shape)
    return node.emit("sum", node.graph.cast(node.emit("equal", mask, scalar(1, mask.dtype)), "int32"), axis=[1])


def _embedded(node: Node, positions: Value | None, real: Callable[[int, Value], Value]) -> tuple[Value, Value, Value]:
    """The norm, the lengths and the sum. `real(place, x)` gives as floats what was read from the input at `place`."""
    graph, ids = node.graph, of_rank(node, 0, 2)
    length, hidden = ids.shape[1], of_rank(node, 2, 2).shape[1]
    if node.has_input(1) != node.has_input(4):
        raise ModelError("it needs both segment_ids and segment_embedding, or neither")

    def rows(place: int, indices: Value | None) -> Value:
        table = of_rank(node, place, 2)
        count = table.shape[0]
        table = graph.shaped(table, (count, hidden))
        if indices is not None:
            return real(place, node.emit("take", table, strict_index(node, indices, count), axis=0))
        graph.require(length <= count, "{0} tokens are more than the {1} positions that have embeddings", length, count)
        return real(place, graph.cut(table, 0, 0, length))

    total = _plus(node, rows(2, ids), rows(3, positions))
    if node.has_input(1):
        total = _plus(node, total, rows(4, graph.shaped(node.input(1), ids.shape)))
    gamma, beta = (graph.shaped(real(place, of_rank(node, place, 1)), [hidden]) for place in (5, 6))
    result = node.emit("nn.layer_norm", total, gamma, beta, axes=[-1], epsilon=node.attribute("epsilon"))
    return result, _lengths(node, ids), total


@converts_extension(
    DOMAIN, "EmbedLayerNormalization", _EMBEDDINGS, "mask position_ids", epsilon=1e-12, mask_index_type=1
)
def _embed_layer_normalization(node: Node) -> tuple[Value, ...]:
    node.choice("mask_index_type", (1, 0))  # 0 only says that nothing reads the lengths
    positions, dtype = of_rank(node, 8, 2) if node.has_input(8) else None, node.input(2).dtype
    result, lengths, total = _embedded(node, positions, lambda _, x: widened(node, x))
    return node.graph.cast(result, dtype), lengths, node.graph.cast(total, dtype)


@converts_extension(
    DOMAIN,
    "QEmbedLayerNormalization",
    " ".join([_EMBEDDINGS, "mask", *(f"{table}_{what}" for what in ("scale", "zero_point") for table in _TABLES)]),
    epsilon=1e-12,
)
def _quantized_embed_layer_normalization(node: Node) -> tuple[Value, ...]:
    def real(place: int, x: Value) -> Value:
        scale, zero = (node.graph.reshape(node.input(place + offset), ()) for offset in (6, 6 + len(_TABLES)))
        return standard(node, "DequantizeLinear", x, scale, zero)

    return _embedded(node, None, real)[:2]


def _group_norm_of(node: Node, x: Value, axis: int) -> Value:
    if (groups := node.attribute("groups")) is None or node.attribute("activation") is None:
        raise ModelError("it needs the attributes 'groups' and 'activation'")
    result = node.emit(
        "nn.group_norm",
        x,
        vector(node, 1, x, axis),
        vector(node, 2, x, axis),
        num_groups=groups,
        channel_axis=axis,
        axes=[each for each in (1, 2, 3) if each != axis],
        epsilon=node.attribute("epsilon"),
    )
    result = node.emit("nn.silu", result) if node.choice("activation", (0, 1)) else result
    return node.graph.cast(result, node.input().dtype)


def _image(node: Node, axis: int) -> Value:
    """The groups need a number of channels that is known, as that of the weights is."""
    x = widened(node, of_rank(node, 0, 4))
    return node.graph.shaped(x, with_item(x.shape, axis, of_rank(node, 1, 1).shape[0]))


@converts_extension(DOMAIN, "GroupNorm", "X gamma beta", **_GROUPS)
def _group_norm(node: Node) -> Value:
    axis = 3 if node.choice("channels_last", (1, 0)) else 1
    return _group_norm_of(node, _image(node, axis), axis)


@converts_extension(DOMAIN, "SkipGroupNorm", "X gamma beta skip", "bias", **_GROUPS)
def _skip_group_norm(node: Node) -> tuple[Value, ...]:
    node.choice("channels_last", (1,))
    skip = of_rank(node, 3, 2, 4)
    if len(skip.shape) == 2:
        skip = node.graph.respell(skip, (skip.shape[0], ONE, ONE, skip.shape[1]))
    total = _plus(node, with_bias(node, _image(node, 3), 4), skip)
    return _group_norm_of(node, total, 3), node.graph.cast(total, node.input().dtype)

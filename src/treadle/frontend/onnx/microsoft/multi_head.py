"""Converters of attention with a padding mask, with or without the projections before it."""

from collections.abc import Sequence

from treadle import dtype as dt
from treadle.arith.analyzer import equal
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.attention import attention_mask
from treadle.frontend.builder.composites import matrix_product
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.movement import split, stack
from treadle.frontend.onnx.attention import attention_scores, by_head, by_position
from treadle.frontend.onnx.microsoft.domain import DOMAIN, of_rank, one_token_apart, refuse_inputs, with_bias
from treadle.frontend.onnx.microsoft.dynamic_quantization import per_column, per_tensor, scaled_matmul
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.ir.expr import ONE, Expr, as_index, as_indices
from treadle.ir.graph import Value
from treadle.ops.axes import with_item
from treadle.ops.masking import Band, Mask

_SHARED = {"mask_filter_value": -10000.0, "num_heads": 0, "scale": 0.0, "unidirectional": 0}
_PROJECTED = {**_SHARED, "do_rotary": 0, "past_present_share_buffer": 0}


def _head_count(node: Node) -> Expr:
    if (heads := node.attribute("num_heads")) < 1:
        raise ModelError("it needs a positive num_heads")
    return as_index(heads)


def _within_bounds(node: Node, bounds: Value, batch: Expr, keys: Expr) -> Value:
    """The keys before each sequence's end. If its start follows all the ends, the keys from there on."""
    graph, emit, places = node.graph, node.emit, node.emit("arange", keys)
    if equal(bounds.shape[0], batch * 3 + 2):
        raise UnsupportedError("a mask of 3 * batch + 2 offsets into packed sequences is not supported")
    count = 2 if equal(bounds.shape[0], batch * 2) else 1
    bounds = emit("minimum", graph.cast(graph.shaped(bounds, [batch * count]), dt.INDEX), graph.scalar(keys))
    bounds = emit("checked_lengths", bounds, longest=keys)
    parts = split(graph, bounds, 0, [batch, batch]) if count == 2 else [bounds]
    end, *start = (graph.respell(x, (batch, ONE, ONE, ONE)) for x in parts)
    before_end = emit("less", places, end)
    return emit("logical_and", before_end, emit("greater_equal", places, *start)) if start else before_end


def _padding(node: Node, mask: Value, shape: Sequence[Expr], dtype: str) -> Value:
    """What is added to the scores. So a query that sees only padding gets a mean of it, and not zeros or NaN."""
    graph, (batch, _, queries, keys) = node.graph, shape
    if mask.dtype not in dt.INTEGERS or len(mask.shape) not in (1, 2, 3):
        raise UnsupportedError(
            f"a mask of {mask.dtype} and shape {list(mask.shape)} is not supported, only integers of shape [batch], "
            "[2 * batch], [batch, keys] or [batch, queries, keys]"
        )
    if len(mask.shape) == 1:
        kept = _within_bounds(node, mask, batch, keys)
    else:
        rows = [queries] if len(mask.shape) == 3 else []
        mask = graph.respell(graph.shaped(mask, (batch, *rows, keys)), (batch, ONE, *(rows or [ONE]), keys))
        kept = node.emit("greater", mask, scalar(0, mask.dtype))
    return node.emit("where", kept, scalar(0, dtype), scalar(node.attribute("mask_filter_value"), dtype))


def _scores(node: Node, query: Value, key: Value, biases: Sequence[Value]) -> tuple[Value, Mask]:
    (*heads, queries, _), keys = query.shape, key.shape[2]
    band = (
        Band(queries, keys, None, keys - queries) if node.attribute("unidirectional") and queries is not ONE else None
    )
    mask = attention_mask(node.graph, (*heads, queries, keys), dt.accumulator(query.dtype), biases, band)
    return mask.on_scores(attention_scores(node, query, key, node.attribute("scale") or None)[1]), mask


def _attend(
    node: Node, heads: Sequence[Value], pasts: Sequence[Value], padding: Value | None, bias: Value | None, decodes: bool
) -> tuple[Value, ...]:
    """The result, all the keys, all the values, and the masked scores. `heads` are the queries, keys and values."""
    node.ignore("mask_filter_value")
    graph, (query, key, value) = node.graph, heads
    (batch, count, queries, features), new, wide = query.shape, key.shape[2], dt.accumulator(query.dtype)
    if node.choice("unidirectional", (0, 1)):  # ONNX Runtime's last query sees every key, however many there are
        message = "unidirectional attention needs a new key for each of its {0} queries, not {1}"
        graph.require((queries == new) | (queries <= 1), message, queries, new)
    key = graph.shaped(key, (batch, count, new, features))
    value = graph.shaped(value, (batch, count, new, value.shape[3]))
    if pasts:
        key, value = (
            graph.concat([graph.shaped(past, with_item(x.shape, 2, pasts[0].shape[2])), x], 2)
            for past, x in zip(pasts, (key, value))
        )
    shape = (batch, count, queries, key.shape[2])
    biases = [] if padding is None else [_padding(node, padding, shape, wide)]
    if bias is not None:
        if len(bias.shape) != 4 or bias.dtype not in dt.FLOATS:
            raise ModelError(f"its attention_bias must be floats of rank 4, not {bias.dtype} of {list(bias.shape)}")
        biases.append(graph.shaped(bias, (*bias.shape[:2], *shape[2:])))

    def result(node: Node, length: Expr) -> Value:
        graph, emit = node.graph, node.emit
        rows, *added = (
            x if x.shape[2] is ONE else graph.respell(x, with_item(x.shape, 2, length)) for x in (query, *biases)
        )
        scores, mask = _scores(node, rows, key, added)
        weights = emit("nn.softmax", scores)
        sums = mask.on_values(lambda kept: emit("matmul", weights, kept, out_dtype=wide), value)
        return graph.respell(by_position(node, graph.cast(sums, query.dtype)), (batch, queries, count * value.shape[3]))

    output = one_token_apart(node, queries, result) if decodes else result(node, queries)
    return output, key, value, graph.cast(_scores(node, query, key, biases)[0], query.dtype)


def _unstacked(node: Node, x: Value, axis: int, count: int) -> list[Value]:
    parts = split(node.graph, x, axis, [ONE] * count)
    return [node.graph.respell(part, (*x.shape[:axis], *x.shape[axis + 1 :])) for part in parts]


def _self_attention(node: Node, projected: Value, mask: int, past: int, bias: Value | None) -> tuple[Value, ...]:
    """`projected` has the queries, keys and values side by side, and the past and the present are stacks of two."""
    for name in ("do_rotary", "rotary_embedding_dim", "past_present_share_buffer"):
        node.choice(name, (0,))
    sizes = node.attribute("qkv_hidden_sizes")
    if sizes and (len(sizes) != 3 or min(sizes) < 1):
        raise ModelError(f"its qkv_hidden_sizes must be three positive sizes, not {sizes}")
    widths = as_indices(sizes) if sizes else [projected.shape[2] // 3] * 3
    heads = [by_head(node, x, _head_count(node)) for x in split(node.graph, projected, 2, widths)]
    pasts = _unstacked(node, of_rank(node, past, 5), 0, 2) if node.has_input(past) else []
    padding = node.optional(mask)
    if padding is not None and padding.shape[1:] == (ONE,):  # a placeholder, which ONNX Runtime does not read
        padding = None
    result, key, value, _ = _attend(node, heads, pasts, padding, bias, decodes=bool(pasts))
    return (result, stack(node.graph, [key, value])) if any(node.outputs[1:]) else (result,)


@converts_extension(
    DOMAIN,
    "Attention",
    "input weights",
    "bias mask_index past attention_bias past_sequence_length",
    qkv_hidden_sizes=list[int],
    rotary_embedding_dim=0,
    **_PROJECTED,
)
def _attention(node: Node) -> tuple[Value, ...]:
    refuse_inputs(node, 6)
    projected = matrix_product(node.graph, of_rank(node, 0, 3), of_rank(node, 1, 2))
    return _self_attention(node, with_bias(node, projected, 2), 3, 4, node.optional(5))


@converts_extension(
    DOMAIN,
    "QAttention",
    "input weight bias input_scale weight_scale",
    "mask_index input_zero_point weight_zero_point past",
    **_PROJECTED,
)
def _quantized_attention(node: Node) -> tuple[Value, ...]:
    if (len(node.input(0).shape), len(node.input(1).shape)) != (3, 2):
        raise ModelError("it needs an input of rank 3 and a matrix of weights")
    projected = scaled_matmul(node, per_tensor(node, 0, 3, 6), per_column(node, 1, 4, 7))
    return _self_attention(node, node.graph.cast(with_bias(node, projected, 2), node.input(2).dtype), 5, 8, None)


def _unpacked(node: Node, x: Value, count: int) -> list[Value]:
    """[batch, length, heads, count, features] as so many tensors of [batch, length, hidden]."""
    hidden = node.graph.agree(x.shape[2], _head_count(node)) * x.shape[4]
    return [node.graph.respell(part, (*x.shape[:2], hidden)) for part in _unstacked(node, x, 3, count)]


def _projections(node: Node) -> list[Value]:
    """Queries, keys and values, before their bias. Those of rank 4 are by head already."""
    inputs = list(filter(None, map(node.optional, range(3))))
    match [len(x.shape) if (x := node.optional(place)) else None for place in range(3)]:
        case [5, None, None]:
            return _unpacked(node, inputs[0], 3)
        case [3, 5, None]:
            return [inputs[0], *_unpacked(node, inputs[1], 2)]
        case [3, 3, 3] | [3, 4, 4]:
            return inputs
    raise UnsupportedError(f"a query, key and value of shapes {[list(x.shape) for x in inputs]} are not supported")


@converts_extension(
    DOMAIN,
    "MultiHeadAttention",
    "query",
    "key value bias key_padding_mask attention_bias past_key past_value past_sequence_length cache_indirection",
    **_SHARED,
)
def _multi_head_attention(node: Node) -> tuple[Value | None, ...]:
    refuse_inputs(node, 8)
    graph, count, parts = node.graph, _head_count(node), _projections(node)
    if node.has_input(6) != node.has_input(7) or (node.has_input(6) and len(parts[1].shape) == 4):
        raise ModelError("past_key comes with past_value, and with a key and a value of rank 3")
    if node.has_input(3):  # keys and values of rank 4 are an earlier call's present, which has its bias
        widths = [x.shape[2] if len(x.shape) == 3 else count * x.shape[3] for x in parts]
        biases = split(graph, of_rank(node, 3, 1), 0, widths)
        parts = [node.emit("add", x, bias) if len(x.shape) == 3 else x for x, bias in zip(parts, biases)]
    heads = [by_head(node, x, count) if len(x.shape) == 3 else x for x in parts]
    pasts = [of_rank(node, place, 4) for place in (6, 7) if node.has_input(place)]
    decodes = bool(pasts) or len(parts[1].shape) == 4
    *results, scores = _attend(node, heads, pasts, node.optional(4), node.optional(5), decodes)
    return *results, None if node.attribute("unidirectional") else scores

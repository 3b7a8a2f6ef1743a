"""Converters of the operators that ONNX Runtime adds for language models, written from its schemas."""

from collections.abc import Sequence

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.attention import HeadGroups, attention_mask
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.movement import split
from treadle.frontend.onnx.attention import attention_scores, by_head, by_position
from treadle.frontend.onnx.microsoft.domain import DOMAIN, one_token_apart, refuse_inputs, strict_index
from treadle.frontend.onnx.node import Node, converts_extension
from treadle.ir.expr import ONE, ZERO, Expr, as_index, minimum
from treadle.ir.graph import Value
from treadle.ops.axes import with_item


def _rotated(node: Node, heads: Value, positions: Value, caches: tuple[Value, Value], interleaved: bool) -> Value:
    """`heads` is [batch, heads, length, features], and `positions` [batch or 1, length]."""
    graph, cos = node.graph, caches[0]
    if len(cos.shape) != 2:
        raise ModelError(f"its cos_cache must be a matrix, not of shape {list(cos.shape)}")
    rotated, features = cos.shape[1] * 2, heads.shape[3]
    graph.require(rotated <= features, "cannot rotate {0} of {1} features", rotated, features)
    rows = graph.respell(strict_index(node, positions, cos.shape[0]), (positions.shape[0], ONE, heads.shape[2]))
    angles = (node.emit("take", graph.shaped(cache, cos.shape), rows, axis=0) for cache in caches)
    return node.emit("nn.rotary_embedding", heads, *angles, interleaved=interleaved)


@converts_extension(
    DOMAIN,
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    interleaved=0,
    is_packed_batching=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
)
def _rotary_embedding(node: Node) -> Value:
    graph, (x, positions, cos, sin) = node.graph, node.inputs
    node.choice("is_packed_batching", (0,))
    node.choice("scale", (1.0,))
    count, rotated = node.attribute("num_heads"), node.attribute("rotary_embedding_dim")
    if len(cos.shape) != 2 or len(x.shape) not in (3, 4) or min(count, rotated) < 0 or (rotated and not count):
        raise ModelError("it takes a tensor of rank 3 or 4 and two matrices, and rotary_embedding_dim needs num_heads")
    heads = x if len(x.shape) == 4 else by_head(node, x, as_index(count or x.shape[2] // (cos.shape[1] * 2)))
    graph.agree(cos.shape[1] * 2, as_index(rotated or heads.shape[3]))
    batch, _, length, _ = heads.shape
    if len(positions.shape) < 2:  # the first of a run
        first = graph.cast(graph.reshape(positions, (ONE, ONE)), dt.INDEX)
        positions = node.emit("add", first, node.emit("arange", length))
    else:
        positions = graph.shaped(positions, (batch, length))
    result = _rotated(node, heads, positions, (cos, sin), bool(node.attribute("interleaved")))
    return result if heads is x else graph.respell(by_position(node, result), x.shape)


def _projections(node: Node, heads: Expr, groups: Expr) -> list[Value]:
    """Queries, keys and values by head. With no key, the first input has all three."""
    if node.has_input(1) or node.has_input(2):
        query, key, value = (by_head(node, node.input(n), count) for n, count in enumerate((heads, groups, groups)))
        shape = (query.shape[0], groups, *query.shape[2:])
        return [query, node.graph.shaped(key, shape), node.graph.shaped(value, shape)]
    return split(node.graph, by_head(node, node.input(), heads + groups * 2), 1, [heads, groups, groups])


def _below(node: Node, x: Value, limit: Expr) -> Value:
    """`x`, or an error when the model runs if any of it is negative or reaches the limit."""
    return node.emit("take", node.emit("arange", limit), strict_index(node, x, limit), axis=0)


def _starts(node: Node, lasts: Value, length: Expr, total: Expr, room: Expr) -> Value:
    """Where each sequence's new tokens go: at most at `room`. A first prompt is padded on the right."""
    graph, emit = node.graph, node.emit
    is_first = emit("equal", graph.scalar(length), graph.scalar(total))
    starts = emit("where", is_first, scalar(0, dt.INDEX), emit("subtract", lasts, graph.scalar(length - 1)))
    return _below(node, starts, room + 1)


def _present(node: Node, past: Value | None, new: Value, starts: Value, total: Expr) -> Value:
    """The past, made as long as `total` if it is not, with the new rows at each start."""
    graph, (batch, groups, _, features) = node.graph, new.shape
    if past is None:
        room = node.emit("zeros", shape=(batch, groups, total, features), dtype=new.dtype)
    else:
        room = node.emit("reserve", graph.shaped(past, (batch, groups, past.shape[2], features)), axis=2, size=total)
    return node.emit("append_rows", room, new, graph.respell(starts, [batch]), axis=2, end=total)


def _visible_keys(node: Node, positions: Value, lasts: Value, keys: Expr) -> Value:
    graph, emit, (batch, length), window = node.graph, node.emit, positions.shape, node.attribute("local_window_size")
    if window == 0 or window < -1:
        raise ModelError(f"its local_window_size cannot be {window}")
    places, query = emit("arange", keys), graph.respell(positions, (batch, ONE, length, ONE))
    visible = emit("less_equal", places, emit("minimum", query, graph.respell(lasts, (batch, ONE, ONE, ONE))))
    recent = emit("less", emit("subtract", query, places), scalar(window, dt.INDEX))
    return visible if window < 0 else emit("logical_and", visible, recent)


def _attend(node: Node, query: Value, presents: Sequence[Value], visible: Value, length: Expr) -> Value:
    """For so many new tokens. No value needs hiding: all that are read are of the sequence's own tokens, or zeros."""
    graph, (batch, heads, given, features), total = node.graph, query.shape, visible.shape[3]
    query, visible = (graph.respell(x, with_item(x.shape, 2, length)) for x in (query, visible))
    key, value = (graph.cut(present, 2, 0, total) for present in presents)
    shared, wide = HeadGroups(graph, key.shape[1], heads, length), dt.accumulator(query.dtype)
    _, scores = attention_scores(node, shared.as_rows(query), key, node.attribute("scale") or None, length is ONE)
    mask = attention_mask(graph, (batch, heads, length, total), wide, [visible], group=shared.size)
    weights = node.emit("nn.softmax", mask.on_scores(scores, shared.as_rows))
    if length is ONE:
        result = shared.as_heads(node.emit("sum", node.emit("split_matmul", weights, presents[1]), axis=2))
    else:
        result = shared.as_heads(node.emit("matmul", weights, value, out_dtype=wide))
    if node.attribute("local_window_size") > 0:  # padding may lie further than that from the last token
        result = mask.zero_hidden_rows(result)
    return graph.respell(by_position(node, graph.cast(result, query.dtype)), (batch, given, heads * features))


@converts_extension(
    DOMAIN,
    "GroupQueryAttention",
    "query key value past_key past_value seqlens_k total_sequence_length",
    "cos_cache sin_cache position_ids attention_bias head_sink k_scale v_scale q_norm_weight k_norm_weight "
    "query_seqlens",
    causal=1,
    do_rotary=0,
    kv_num_heads=0,
    local_window_size=-1,
    num_heads=0,
    qk_output=0,
    rotary_interleaved=0,
    scale=0.0,
    smooth_softmax=0,
    softcap=0.0,
)
def _group_query_attention(node: Node) -> tuple[Value, ...]:
    graph, emit, dtype = node.graph, node.emit, node.input().dtype
    for name, values in {"causal": (1,), "qk_output": (0,), "smooth_softmax": (0, -1)}.items():
        node.choice(name, values)
    refuse_inputs(node, 9)
    counts = node.attribute("num_heads"), node.attribute("kv_num_heads")
    if min(counts) < 1 or counts[0] % counts[1] or node.has_input(3) != node.has_input(4):
        raise ModelError("num_heads must be a multiple of kv_num_heads, and past_key comes with past_value")
    (heads, groups), pasts, total = map(as_index, counts), (node.optional(3), node.optional(4)), node.size(6)
    query, *news = _projections(node, heads, groups)
    if any(past is not None and (len(past.shape) != 4 or past.dtype != dtype) for past in pasts):
        raise UnsupportedError(f"its past must be [batch, heads, length, features] of {dtype}")
    (batch, _, length, _), held = query.shape, ZERO if pasts[0] is None else pasts[0].shape[2]
    graph.require(length <= total, "{0} new tokens are more than total_sequence_length, {1}", length, total)
    lasts = _below(node, graph.reshape(node.input(5), (batch, ONE)), total)
    starts = _starts(node, lasts, length, total, minimum(held, total - length))
    positions, interleaved = emit("add", starts, emit("arange", length)), bool(node.attribute("rotary_interleaved"))
    if node.attribute("do_rotary"):
        caches = node.input(7), node.input(8)
        query, news[0] = (_rotated(node, x, positions, caches, interleaved) for x in (query, news[0]))
    presents = [_present(node, past, new, starts, total) for past, new in zip(pasts, news)]
    visible = _visible_keys(node, positions, lasts, total)
    result = one_token_apart(node, length, lambda inner, count: _attend(inner, query, presents, visible, count))
    return result, *presents

"""Converters of attention, as two matrix products around a softmax, and of the positions that it is given."""

from treadle import dtype as dt
from treadle.arith.analyzer import prove
from treadle.errors import ModelError
from treadle.frontend.builder.attention import HeadGroups, attention_mask
from treadle.frontend.builder.folding import scalar
from treadle.frontend.builder.movement import transposed
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, ZERO, Expr, as_index
from treadle.ir.graph import Value
from treadle.ops.axes import with_new_item
from treadle.ops.masking import Band
from treadle.ops.slicing import BEYOND_ANY_SIZE

_SWAP_HEADS_AND_POSITIONS = (0, 2, 1, 3)


def _split_heads(node: Node, x: Value, heads: Expr) -> Value:
    """[batch, positions, heads * features] as [batch, positions, heads, features]."""
    return node.graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def by_head(node: Node, x: Value, heads: Expr) -> Value:
    """[batch, positions, heads * features] as [batch, heads, positions, features]."""
    if len(x.shape) != 3:
        raise ModelError(f"expected a tensor of [batch, length, hidden size], not of shape {list(x.shape)}")
    return node.emit("permute_dims", _split_heads(node, x, heads), _SWAP_HEADS_AND_POSITIONS)


def by_position(node: Node, x: Value) -> Value:
    """The way back."""
    (batch, heads, length, features), swapped = x.shape, node.emit("permute_dims", x, _SWAP_HEADS_AND_POSITIONS)
    return node.graph.respell(swapped, (batch, length, heads * features))


def _head_count(node: Node, x: Value, attribute: str) -> Expr:
    """Of a tensor that has no axis for its heads."""
    heads = node.attribute(attribute, 0)
    if len(x.shape) != 3 or heads < 1:
        raise ModelError(f"a tensor of shape {list(x.shape)} must have rank 4, or rank 3 and a positive {attribute}")
    return as_index(heads)


def _with_heads(node: Node, x: Value, attribute: str) -> Value:
    if len(x.shape) != 4:
        return by_head(node, x, _head_count(node, x, attribute))
    if heads := node.attribute(attribute):
        node.graph.agree(x.shape[1], as_index(heads))
    return x


def _given_masks(node: Node, keys: Expr) -> list[Value]:
    """The mask, and the condition that hides the keys that it is too short for."""
    if (mask := node.optional(3)) is None:
        return []
    if not 1 <= len(mask.shape) <= 4:
        raise ModelError(f"its mask cannot have shape {list(mask.shape)}")
    if prove((covered := mask.shape[-1]) == keys):
        return [mask]
    node.graph.require(covered <= keys, "the mask covers {0} keys, but there are only {1}", covered, keys)
    padded = node.emit("nn.pad", mask, pad_width=[ZERO] * (2 * len(mask.shape) - 1) + [keys - covered], pad_value=0)
    if mask.dtype == "bool":
        return [padded]
    return [padded, node.emit("less", node.emit("arange", keys), node.graph.scalar(covered))]


def _visible_keys(node: Node, shape: tuple[Expr, ...]) -> tuple[list[Value], Band | None]:
    """The conditions on a key's position, by itself and relative to the query's."""
    emit, (batch, _, queries, keys), past, lengths = node.emit, shape, node.optional(4), node.optional(6)
    left, right = (min(node.attribute(f"{side}_window_size", -1), BEYOND_ANY_SIZE) for side in ("left", "right"))
    if min(left, right) < -1 or (past is not None and lengths is not None):
        raise ModelError("a window size is less than -1, or it has both past keys and nonpad_kv_seqlen")
    right = 0 if node.attribute("is_causal") else right
    first = ZERO if past is None else past.shape[2]
    if lengths is None:
        lowest = None if left < 0 else first - left
        highest = None if right < 0 or prove(keys <= first + right + 1) else first + right  # a lone new query sees all
        return [], None if lowest is None and highest is None else Band(queries, keys, lowest, highest)
    lengths, key = node.graph.reshape(lengths, (batch, ONE, ONE, ONE)), emit("arange", keys)
    query = emit("add", node.graph.respell(emit("arange", -queries, ZERO), (queries, ONE)), lengths)
    conditions = [emit("less", key, lengths)]
    if left >= 0:
        conditions.append(emit("less_equal", emit("subtract", query, key), scalar(left, dt.INDEX)))
    if right >= 0:
        conditions.append(emit("less_equal", emit("subtract", key, query), scalar(right, dt.INDEX)))
    return conditions, None


def attention_scores(
    node: Node, query: Value, key: Value, scale: float | None, by_key: bool = False
) -> tuple[Value, Value]:
    """Before and after any softcap, in the type that sums them. The scale is by default that of the features.

    `by_key` makes the keys the matmul's A, which is read where it lies. For a few queries, packing would cost more.
    """
    emit, graph, wide = node.emit, node.graph, dt.accumulator(query.dtype)
    factor = emit("rsqrt", graph.cast(graph.scalar(key.shape[3]), wide)) if scale is None else scalar(scale, wide)
    a, b = (key, query) if by_key else (query, key)
    sums = emit("matmul", a, transposed(graph, b), out_dtype=wide)
    scores = emit("multiply", transposed(graph, sums) if by_key else sums, factor)
    if not node.attribute("softcap", 0) > 0:
        return scores, scores
    cap = scalar(node.attribute("softcap"), wide)
    return scores, emit("multiply", emit("tanh", emit("divide", scores, cap)), cap)


def _softmax(node: Node, scores: Value) -> Value:
    precision = node.attribute("softmax_precision")
    wide = dt.promote(scores.dtype, dtype_of(precision, "its softmax")) if precision else scores.dtype
    return node.graph.cast(node.emit("nn.softmax", node.graph.cast(scores, wide)), scores.dtype)


@converts("Attention")
def _attention(node: Node) -> tuple[Value, ...]:
    emit, graph, dtype = node.emit, node.graph, node.input().dtype
    if (node.optional(4) is None) != (node.optional(5) is None):
        raise ModelError("it needs both past_key and past_value, or neither")
    query = _with_heads(node, node.input(0), "q_num_heads")
    key, value = (_with_heads(node, node.input(position), "kv_num_heads") for position in (1, 2))
    (batch, heads, queries, features), groups, wide = query.shape, key.shape[1], dt.accumulator(dtype)
    if node.optional(4) is not None:
        key, value = graph.concat([node.input(4), key], 2), graph.concat([node.input(5), value], 2)
    key = graph.shaped(key, (batch, groups, key.shape[2], features))
    value = graph.shaped(value, (*key.shape[:3], value.shape[3]))
    graph.require(heads % groups == 0, "{0} heads of queries cannot share {1} heads of keys", heads, groups)
    shared, shape = HeadGroups(graph, groups, heads, queries), (batch, heads, queries, key.shape[2])
    scores, capped = attention_scores(node, shared.as_rows(query), key, node.attribute("scale"))
    conditions, band = _visible_keys(node, shape)
    mask = attention_mask(graph, shape, wide, [*_given_masks(node, key.shape[2]), *conditions], band, shared.size)
    biased = mask.on_scores(capped, shared.as_rows)
    weights = _softmax(node, biased)
    result = mask.on_values(lambda kept: shared.as_heads(emit("matmul", weights, kept, out_dtype=wide)), value)
    scores, capped, biased, weights = map(shared.as_heads, (scores, capped, biased, weights))
    if node.optional(3) or node.optional(6) or node.attribute("left_window_size", -1) >= 0:
        result, weights = mask.zero_hidden_rows(result), mask.zero_hidden_rows(weights)
    result = graph.cast(result, dtype)
    if len(node.input().shape) == 3:
        result = by_position(node, result)
    shown = (scores, capped, biased, weights)[node.choice("qk_matmul_output_mode", range(4))]
    return result, key, value, graph.cast(shown, dtype)


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Value:
    x, positions = node.input(), node.optional(3)
    node.ignore("num_heads")
    heads = x if len(x.shape) == 4 else _split_heads(node, x, _head_count(node, x, "num_heads"))
    head_axis, half = 1 if heads is x else 2, as_index(node.attribute("rotary_embedding_dim") or heads.shape[3]) // 2
    node.graph.require(half * 2 <= heads.shape[3], "cannot rotate {0} of {1} features", half * 2, heads.shape[3])

    def angles(cache: Value) -> Value:
        cache = cache if positions is None else node.emit("take", cache, positions, axis=0)
        shape = (ONE if cache.shape[:1] == (ONE,) else x.shape[0], heads.shape[3 - head_axis], half)
        return node.graph.respell(node.graph.shaped(cache, shape), with_new_item(shape, head_axis, ONE))

    cos, sin, interleaved = angles(node.input(1)), angles(node.input(2)), bool(node.attribute("interleaved"))
    return node.graph.respell(node.emit("nn.rotary_embedding", heads, cos, sin, interleaved=interleaved), x.shape)

"""Converters of attention, as two matrix products around a softmax, and of the positions that it is given."""

from functools import partial

from treadle import dtype as dt
from treadle.arith.analyzer import prove
from treadle.errors import ModelError
from treadle.frontend.builder.composites import attention_mask
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.files import dtype_of
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ONE, ZERO, Expr, as_index
from treadle.ir.graph import Value
from treadle.ops.axes import with_new_item

_SWAP_HEADS_AND_POSITIONS = (0, 2, 1, 3)


def _split_heads(node: Node, x: Value, attribute: str) -> Value:
    """[batch, positions, heads * features] as [batch, positions, heads, features]."""
    heads = node.attribute(attribute, 0)
    if len(x.shape) != 3 or heads < 1:
        raise ModelError(f"a tensor of shape {list(x.shape)} must have rank 4, or rank 3 and a positive {attribute}")
    return node.graph.reshape(x, (*x.shape[:2], heads, x.shape[2] // heads))


def _by_head(node: Node, x: Value, attribute: str) -> Value:
    if len(x.shape) != 4:
        return node.emit("permute_dims", _split_heads(node, x, attribute), _SWAP_HEADS_AND_POSITIONS)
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


def _visible_keys(node: Node, shape: tuple[Expr, ...]) -> list[Value]:
    """The conditions on a key's position, by itself and relative to the query's."""
    emit, (batch, _, queries, keys), past, lengths = node.emit, shape, node.optional(4), node.optional(6)
    left, right = node.attribute("left_window_size", -1), node.attribute("right_window_size", -1)
    if min(left, right) < -1 or (past is not None and lengths is not None):
        raise ModelError("a window size is less than -1, or it has both past keys and nonpad_kv_seqlen")
    right = 0 if node.attribute("is_causal") else right
    first = ZERO if past is None else past.shape[2]
    key, query = emit("arange", keys), node.graph.respell(emit("arange", first, first + queries), (queries, ONE))
    conditions = []
    if lengths is not None:
        lengths = node.graph.reshape(lengths, (batch, ONE, ONE, ONE))
        conditions.append(emit("less", key, lengths))
        query = emit("add", query, emit("subtract", lengths, node.graph.scalar(queries)))
    if left >= 0:
        conditions.append(emit("less_equal", emit("subtract", query, key), scalar(left, dt.INDEX)))
    if right >= 0 and (lengths is not None or not prove(keys <= first + right + 1)):  # a lone new query sees all keys
        conditions.append(emit("less_equal", emit("subtract", key, query), scalar(right, dt.INDEX)))
    return conditions


def _scale(node: Node, features: Expr, dtype: str) -> Value:
    if (scale := node.attribute("scale")) is not None:
        return scalar(scale, dtype)
    return node.emit("rsqrt", node.graph.cast(node.graph.scalar(features), dtype))


def _softmax(node: Node, scores: Value) -> Value:
    precision = node.attribute("softmax_precision")
    wide = dt.promote(scores.dtype, dtype_of(precision, "its softmax")) if precision else scores.dtype
    return node.graph.cast(node.emit("nn.softmax", node.graph.cast(scores, wide)), scores.dtype)


@converts("Attention")
def _attention(node: Node) -> tuple[Value, ...]:
    emit, graph, dtype = node.emit, node.graph, node.input().dtype
    if (node.optional(4) is None) != (node.optional(5) is None):
        raise ModelError("it needs both past_key and past_value, or neither")
    query = _by_head(node, node.input(0), "q_num_heads")
    key, value = (_by_head(node, node.input(position), "kv_num_heads") for position in (1, 2))
    (batch, heads, queries, features), groups, wide = query.shape, key.shape[1], dt.accumulator(dtype)
    if node.optional(4) is not None:
        key, value = graph.concat([node.input(4), key], 2), graph.concat([node.input(5), value], 2)
    key = graph.shaped(key, (batch, groups, key.shape[2], features))
    value = graph.shaped(value, (*key.shape[:3], value.shape[3]))
    graph.require(heads % groups == 0, "{0} heads of queries cannot share {1} heads of keys", heads, groups)

    def times(x: Value, shared: Value) -> Value:
        """The heads that share their keys and values are the rows of one matrix."""
        rows = graph.respell(x, (batch, groups, heads // groups * queries, x.shape[3]))
        return graph.respell(emit("matmul", rows, shared, out_dtype=wide), (batch, heads, queries, shared.shape[3]))

    scores = emit("multiply", times(query, emit("permute_dims", key, (0, 1, 3, 2))), _scale(node, features, wide))
    capped, cap = scores, scalar(node.attribute("softcap"), wide)
    if node.attribute("softcap") > 0:
        capped = emit("multiply", emit("tanh", emit("divide", scores, cap)), cap)
    masks = [*_given_masks(node, key.shape[2]), *_visible_keys(node, scores.shape)]
    mask = attention_mask(graph, scores, masks, heads // groups)
    biased = mask.on_scores(capped)
    weights = _softmax(node, biased)
    result = mask.on_values(partial(times, weights), value)
    if node.optional(3) or node.optional(6) or node.attribute("left_window_size", -1) >= 0:
        result, weights = mask.zero_hidden_rows(result), mask.zero_hidden_rows(weights)
    result = graph.cast(result, dtype)
    if len(node.input().shape) == 3:
        result = emit("permute_dims", result, _SWAP_HEADS_AND_POSITIONS)
        result = graph.respell(result, (batch, queries, heads * value.shape[3]))
    shown = (scores, capped, biased, weights)[node.choice("qk_matmul_output_mode", range(4))]
    return result, key, value, graph.cast(shown, dtype)


@converts("RotaryEmbedding")
def _rotary_embedding(node: Node) -> Value:
    x, positions = node.input(), node.optional(3)
    node.ignore("num_heads")
    heads = x if len(x.shape) == 4 else _split_heads(node, x, "num_heads")
    head_axis, half = 1 if heads is x else 2, as_index(node.attribute("rotary_embedding_dim") or heads.shape[3]) // 2
    node.graph.require(half * 2 <= heads.shape[3], "cannot rotate {0} of {1} features", half * 2, heads.shape[3])

    def angles(cache: Value) -> Value:
        cache = cache if positions is None else node.emit("take", cache, positions, axis=0)
        shape = (ONE if cache.shape[:1] == (ONE,) else x.shape[0], heads.shape[3 - head_axis], half)
        return node.graph.respell(node.graph.shaped(cache, shape), with_new_item(shape, head_axis, ONE))

    cos, sin, interleaved = angles(node.input(1)), angles(node.input(2)), bool(node.attribute("interleaved"))
    return node.graph.respell(node.emit("nn.rotary_embedding", heads, cos, sin, interleaved=interleaved), x.shape)

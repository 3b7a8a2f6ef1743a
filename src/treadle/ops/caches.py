"""A decoder's key-value cache, and attention over it whose bits for one query do not depend on any other.

A cache has an entry for each sequence and layer, and holds its tokens in segments of `SEGMENT`. Values are
[entries, groups, segments, SEGMENT, features], and keys have the last two axes swapped, so that each is a GEMM's B.
"""

import math
from collections.abc import Callable
from typing import Any

from treadle import dtype as dt
from treadle import te
from treadle.arith.analyzer import equal, simplify
from treadle.errors import ScriptError
from treadle.ir.expr import Expr, as_index, select, static
from treadle.ir.graph import OpKind
from treadle.ops.axes import stage
from treadle.ops.broadcasting import same_shape
from treadle.ops.loops import Loops
from treadle.ops.operator import operator, require_dtype
from treadle.te import Tensor

SEGMENT = 128


def _require_places(what: str, rows: Tensor, entries: Tensor, positions: Tensor) -> None:
    require_dtype(f"the entries and positions of {what}", dt.INTEGERS, entries, positions)
    if not (
        rows.ndim == 4 and same_shape(entries.shape, rows.shape[:1]) and same_shape(positions.shape, rows.shape[:2])
    ):
        shapes = ", ".join(str(list(x.shape)) for x in (rows, entries, positions))
        raise ScriptError(f"{what} takes [batch, tokens, heads, features], [batch] and [batch, tokens], not {shapes}")


def _cache_shape(like: Tensor, groups: Expr, features: Expr, transposed: bool) -> tuple[Expr, ...]:
    entries, _, segments, *_ = like.shape if like.ndim == 5 else (features,) * 3
    return entries, groups, segments, *(as_index(SEGMENT), features)[:: -1 if transposed else 1]


def _within(code: Loops, what: str, index: Expr, size: Expr) -> Expr:
    value = code.let(what, as_index(index))
    code.require((value >= 0) & (value < size), f"the {what} {{0}} is out of range, since there are {{1}}", value, size)
    return value


@operator("nn.write_cache", OpKind.OPAQUE)
def write_cache(
    cache: Tensor, rows: Tensor, entries: Tensor, positions: Tensor, transposed: bool, name: str = "T_write_cache"
) -> Tensor:
    """The cache with these `rows` of [batch, tokens, groups, features] at their places. Keys are `transposed`."""
    _require_places("write_cache", rows, entries, positions)
    if not same_shape(cache.shape, _cache_shape(cache, rows.shape[2], rows.shape[3], transposed)):
        raise ScriptError(f"a cache of {list(cache.shape)} cannot hold rows of {list(rows.shape)}")
    code = Loops(name)
    result = code.result(cache.shape, cache.dtype, cache.__getitem__)
    with code.grid(rows.shape[:2]) as token:
        entry = _within(code, "entry", entries[token[0]], cache.shape[0])
        position = _within(code, "position", positions[token], cache.shape[2] * SEGMENT)
        with code.grid(rows.shape[2:], "j") as (group, feature):
            inner = (position % SEGMENT, feature)[:: -1 if transposed else 1]
            code.store(result[(entry, group, position // SEGMENT, *inner)], rows[(*token, group, feature)])
    return code.finish()[0]


@operator("nn.cached_attention", OpKind.OPAQUE)
def cached_attention(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    entries: Tensor,
    positions: Tensor,
    last: Any,
    window: int | None = None,
    name: str = "T_attention",
) -> Tensor:
    """Each query of [batch, tokens, heads, features] sees its entry's keys up to its position, or the last `window`.

    No position is past `last`. A segment has its own softmax, and those are then joined, so hidden keys only add
    zeros to the sums. Their values must be finite.
    """
    _require_places("cached_attention", queries, entries, positions)
    require_dtype("the queries of cached_attention", ["float32"], queries)
    batch, tokens, heads, features = queries.shape
    groups = values.shape[1] if values.ndim > 1 else heads
    shapes = (_cache_shape(values, groups, features, transposed) for transposed in (True, False))
    if not (static(features) and equal(heads % groups, 0) and all(map(same_shape, (keys.shape, values.shape), shapes))):
        raise ScriptError(f"caches of {list(keys.shape)} and {list(values.shape)} do not fit {list(queries.shape)}")
    share, segments = simplify(heads // groups), as_index(last) // SEGMENT + 1
    places = _checked_positions(positions, as_index(last) + 1, name)
    by_head, by_segment = (batch, tokens, groups, share), (batch, groups, segments, tokens, share)
    feature, key, segment = (te.reduce_axis((0, n), k) for k, n in (("d", features), ("k", SEGMENT), ("s", segments)))

    def part(step: str, shape: tuple[Any, ...], element: Callable[..., Expr]) -> Tensor:
        return stage(shape, lambda at: element(*at), f"{name}_{step}")

    def cached(cache: Tensor, b: Expr, *index: Expr) -> Expr:
        return cache[(entries[b], *index)].astype("float32")

    def score(b: Expr, g: Expr, s: Expr, t: Expr, h: Expr, k: Expr) -> Expr:
        return te.sum(queries[b, t, g * share + h, feature] * cached(keys, b, g, s, feature, k), feature)

    def masked(b: Expr, g: Expr, s: Expr, t: Expr, h: Expr, k: Expr) -> Expr:
        age, scale = places[b, t] - (s * SEGMENT).astype("int32") - k.astype("int32"), (static(features) or 1) ** -0.5
        return select((age >= 0) & (age < window) if window else age >= 0, scores[b, g, s, t, h, k] * scale, -math.inf)

    def weighed(b: Expr, g: Expr, s: Expr, t: Expr, h: Expr, d: Expr) -> Expr:
        return te.sum(weights[b, g, s, t, h, key] * cached(values, b, g, s, key, d), key)

    def joined(b: Expr, t: Expr, g: Expr, h: Expr, *d: Expr) -> Expr:
        return te.sum(shares[b, t, g, h, segment] * (partial if d else totals)[(b, g, segment, t, h, *d)], segment)

    def element(b: Expr, t: Expr, head: Expr, d: Expr) -> Expr:
        return sums[b, t, head // share, head % share, d] / norms[b, t, head // share, head % share]

    scores = part("scores", (*by_segment, SEGMENT), score)
    visible = part("visible", scores.shape, masked)
    peaks = part("peak", by_segment, lambda *at: te.max(visible[(*at, key)], key, init=te.min_value("float32")))
    weights = part("weights", scores.shape, lambda *at: te.exp(visible[at] - peaks[at[:-1]]))
    totals = part("total", by_segment, lambda *at: te.sum(weights[(*at, key)], key))
    partial = part("partial", (*by_segment, features), weighed)
    top = part("top", by_head, lambda b, t, g, h: te.max(peaks[b, g, segment, t, h], segment))
    shares = part("share", (*by_head, segments), lambda b, t, g, h, s: te.exp(peaks[b, g, s, t, h] - top[b, t, g, h]))
    norms, sums = part("norm", by_head, joined), part("sum", (*by_head, features), joined)
    return te.compute(queries.shape, element, name)


def _checked_positions(positions: Tensor, count: Expr, name: str) -> Tensor:
    code = Loops(f"{name}_positions")
    result = code.result(positions.shape, "int32")
    with code.grid(result.shape) as token:
        code.store(result[token], _within(code, "position", positions[token], count))
    return code.finish()[0]

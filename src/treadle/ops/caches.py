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
from treadle.ir.expr import Expr, as_index, ceildiv, minimum, select, static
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
    if not same_shape(cache.shape, _cache_shape(cache, *rows.shape[2:], transposed)):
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
    length: Any,
    window: int | None = None,
    name: str = "T_attention",
) -> Tensor:
    """Each query of [batch, tokens, heads, features] sees its entry's keys up to its position, or the last `window`.

    Positions are below `length`. A segment has its own softmax, and those are then joined, so hidden keys only add
    zeros to the sums. Their values must be finite.
    """
    _require_places("cached_attention", queries, entries, positions)
    require_dtype("the queries of cached_attention", ["float32"], queries)
    batch, tokens, heads, features = queries.shape
    groups = values.shape[1] if values.ndim > 1 else heads
    shapes = (_cache_shape(values, groups, features, transposed) for transposed in (True, False))
    if not (static(features) and equal(heads % groups, 0) and all(map(same_shape, (keys.shape, values.shape), shapes))):
        raise ScriptError(f"caches of {list(keys.shape)} and {list(values.shape)} do not fit {list(queries.shape)}")
    share, segments = simplify(heads // groups), minimum(ceildiv(as_index(length), SEGMENT), values.shape[2])
    lasts = _positions_by_row(positions, segments * SEGMENT, share, name)
    by_row, by_segment = (batch, groups, tokens * share), (batch, groups, segments, tokens * share)
    feature, key, segment = (te.reduce_axis((0, n), k) for k, n in (("d", features), ("k", SEGMENT), ("s", segments)))

    def cached(cache: Tensor, b: Expr, *index: Expr) -> Expr:
        return cache[(entries[b], *index)].astype("float32")

    def query(b: Expr, g: Expr, row: Expr, d: Expr) -> Expr:
        return queries[b, row // share, g * share + row % share, d] * (1 / math.sqrt(static(features) or 1))

    def score(b: Expr, g: Expr, s: Expr, row: Expr, k: Expr) -> Expr:
        return te.sum(rows[b, g, row, feature] * cached(keys, b, g, s, feature, k), feature)

    def masked(b: Expr, g: Expr, s: Expr, row: Expr, k: Expr) -> Expr:
        age = lasts[b, row] - (s * SEGMENT).astype("int32") - k.astype("int32")
        return select((age >= 0) & (age < window) if window else age >= 0, scores[b, g, s, row, k], -math.inf)

    def weighed(b: Expr, g: Expr, s: Expr, row: Expr, d: Expr) -> Expr:
        return te.sum(weights[b, g, s, row, key] * cached(values, b, g, s, key, d), key)

    def part(step: str, shape: tuple[Any, ...], element: Callable[..., Expr]) -> Tensor:
        return stage(shape, lambda at: element(*at), f"{name}_{step}")

    rows = part("rows", (*by_row, features), query)
    scores = part("scores", (*by_segment, SEGMENT), score)
    visible = part("visible", scores.shape, masked)
    peaks = part("peak", by_segment, lambda *at: te.max(visible[(*at, key)], key, init=te.min_value("float32")))
    weights = part("weights", scores.shape, lambda *at: te.exp(visible[at] - peaks[at[:-1]]))
    totals = part("total", by_segment, lambda *at: te.sum(weights[(*at, key)], key))
    partial = part("partial", (*by_segment, features), weighed)

    top = part("top", by_row, lambda b, g, row: te.max(peaks[b, g, segment, row], segment))
    shares = part("share", by_segment, lambda b, g, s, row: te.exp(peaks[b, g, s, row] - top[b, g, row]))

    def joined(b: Expr, g: Expr, row: Expr, *d: Expr) -> Expr:
        return te.sum(shares[b, g, segment, row] * (partial if d else totals)[(b, g, segment, row, *d)], segment)

    norms, sums = part("norm", by_row, joined), part("sum", rows.shape, joined)

    def element(b: Expr, token: Expr, head: Expr, d: Expr) -> Expr:
        row = b, head // share, token * share + head % share
        return sums[(*row, d)] / norms[row]

    return te.compute(queries.shape, element, name)


def _positions_by_row(positions: Tensor, room: Expr, share: Expr, name: str) -> Tensor:
    code = Loops(f"{name}_positions")
    result = code.result((positions.shape[0], positions.shape[1] * share), "int32")
    with code.grid(result.shape) as (b, row):
        code.store(result[b, row], _within(code, "position", positions[b, row // share], room))
    return code.finish()[0]

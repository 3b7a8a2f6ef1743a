"""An oracle for attention that takes each query's own keys, and attention as a user would write it."""

import numpy as np

from treadle import te


def attended(query, key, value, visible, bias=0.0):
    """Each tensor is [batch, head, position, feature]. A query that sees nothing gives zeros."""
    shape, group = (*query.shape[:3], key.shape[2]), query.shape[1] // key.shape[1]
    visible, bias = np.broadcast_to(visible, shape), np.broadcast_to(bias, shape)
    result = np.zeros((*shape[:3], value.shape[3]))
    for row in np.ndindex(*shape[:3]):
        if (seen := visible[row]).any():
            keys, values = (x[row[0], row[1] // group, seen].astype("float64") for x in (key, value))
            with np.errstate(invalid="ignore"):
                scores = keys @ query[row] / query.shape[3] ** 0.5 + bias[row][seen]
                weights = np.exp(scores - scores.max())
                result[row] = (weights[:, None] / weights.sum() * values).sum(0)
    return result


def own_attention(queries, keys, mask="none", form="softmax", dtype="float32", features=6):
    """Of Q, K, V and a boolean M, with two heads. The `form` says where it divides, and what else it returns."""
    q, k, v = (te.placeholder((2, n, features), dtype, name) for n, name in zip((queries, keys, keys), "QKV"))
    seen, d = te.placeholder((queries, keys), "bool", "M"), te.reduce_axis((0, features))
    a, b, c = (te.reduce_axis((0, keys)) for _ in range(3))

    def score(h, i, j):
        conditions = {"causal": j <= i, "window": (j <= i + 2) & (i - 9 < j), "tensor": seen[i, j]}
        conditions |= {"both": seen[i, j] & (j <= i), "striped": (i + j // 8) % 2 == 0}
        return te.if_then_else(conditions[mask], dots[h, i, j], -np.inf) if mask != "none" else dots[h, i, j] * 0.5

    dots = te.compute((2, queries, keys), lambda h, i, j: te.sum(q[h, i, d] * k[h, j, d], d), "dots")
    scores = te.compute(dots.shape, score, "scores")
    top = te.compute((2, queries), lambda h, i: te.max(scores[h, i, a], a), "top")
    exps = te.compute(dots.shape, lambda h, i, j: te.exp(scores[h, i, j] - top[h, i]), "exps")
    total = te.compute(top.shape, lambda h, i: te.sum(exps[h, i, b], b), "total")
    weights = te.compute(dots.shape, lambda h, i, j: exps[h, i, j] / total[h, i], "weights")
    if form == "weights":
        return te.create_prim_func([q, k, v, seen, weights])
    terms = exps if form == "late" else weights
    mixed = te.compute(q.shape, lambda h, i, f: te.sum(terms[h, i, c] * v[h, c, f], c), "mixed")
    if form == "late":
        mixed = te.compute(q.shape, lambda h, i, f: mixed[h, i, f] / total[h, i], "divided")
    return te.create_prim_func([q, k, v, seen, mixed, *([top, total] if form == "statistics" else [])])

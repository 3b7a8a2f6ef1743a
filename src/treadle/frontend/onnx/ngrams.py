"""The converter of `TfIdfVectorizer`, for integer tokens. It compares every n-gram of a text with all of the pool."""

from collections.abc import Iterator
from functools import partial, reduce
from itertools import pairwise

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.errors import ModelError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.node import Node, converts
from treadle.ir.expr import ZERO, maximum
from treadle.ir.graph import Constant, Value


@converts("TfIdfVectorizer")
def _tf_idf_vectorizer(node: Node) -> Value:
    graph, x, mode = node.graph, node.input(), node.choice("mode", ("TF", "IDF", "TFIDF"))
    pool, places = (np.array(node.attribute(name, ()), np.int64) for name in ("pool_int64s", "ngram_indexes"))
    bounds = enumerate(pairwise([*node.attribute("ngram_counts"), len(pool)]), 1)
    pools = {length: pool[start:stop] for length, (start, stop) in bounds}
    is_whole = all(len(part) % length == 0 for length, part in pools.items())
    if not is_whole or sum(len(part) // length for length, part in pools.items()) != len(places):
        raise ModelError("its pool, ngram_counts and ngram_indexes do not fit each other")
    if len(x.shape) not in (1, 2) or not len(places):
        raise ModelError("it needs a vector or a matrix of tokens, and at least one n-gram")
    texts = graph.respell(graph.cast(x, dt.INDEX), [*x.shape[:-1], 1, x.shape[-1]])
    lengths = range(node.attribute("min_gram_length"), node.attribute("max_gram_length") + 1)
    gaps = node.attribute("max_skip_count")
    counts = []
    for length, part in pools.items():
        grams = part.reshape(-1, length)
        found = _occurrences(graph, texts, grams, gaps if length > 1 else 0) if length in lengths else ()
        counts.append(reduce(partial(node.emit, "add"), found, node.emit("zeros", shape=[*x.shape[:-1], len(grams)])))
    joined, shape = graph.concat(counts, len(x.shape) - 1), [*x.shape[:-1], int(places.max()) + 1]
    spread = node.emit("broadcast_to", Constant.of(places), shape=joined.shape)
    totals = node.emit("scatter_elements", node.emit("zeros", shape=shape), spread, joined, axis=-1, reduction="add")
    totals = node.emit("minimum", totals, scalar(1, "float32")) if mode == "IDF" else totals
    weights = node.attribute("weights")
    return node.emit("multiply", totals, Constant.of(np.float32(weights))) if weights and mode != "TF" else totals


def _occurrences(graph: Emitter, texts: Value, grams: np.ndarray, most_skipped: int) -> Iterator[Value]:
    """For each distance between tokens, how often each n-gram occurs in each text."""
    axis, length = len(texts.shape) - 1, grams.shape[1]
    for distance in range(1, most_skipped + 2):
        if (starts := simplify(maximum(texts.shape[-1] - (length - 1) * distance, 0))) is ZERO:
            return
        matches = [
            graph.emit("equal", graph.cut(texts, axis, i * distance, i * distance + starts), Constant.of(grams[:, [i]]))
            for i in range(length)
        ]
        yield graph.emit("sum", graph.cast(reduce(partial(graph.emit, "logical_and"), matches), "float32"), axis=[axis])

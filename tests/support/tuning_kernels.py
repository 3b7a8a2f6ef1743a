"""Small kernels and models to tune."""

import numpy as np

import treadle as td
from treadle import te
from treadle.script import R


def graph(define, **shapes):
    builder = td.BlockBuilder()
    params = [R.Var(name, R.Tensor(shape, "float32")) for name, shape in shapes.items()]
    with builder.function("main", params):
        builder.emit_func_output(builder.emit(define(*params)))
    return builder.get()


def random_array(*shape, seed=0):
    return np.random.default_rng(seed).uniform(-1, 1, shape).astype(np.float32)


WEIGHTS, BIAS = random_array(24, 32, seed=1), random_array(24, seed=2)


def dense_model():
    """Its weights are constants, stored as a framework stores them."""
    return graph(lambda x: R.add(R.matmul(x, R.permute_dims(R.const(WEIGHTS))), R.const(BIAS)), x=(1, 32))


def dense_graph():
    return graph(lambda x, w, b: R.add(R.matmul(x, w), b), x=(1, 32), w=(32, 24), b=(24,))


def transposed_dense_graph():
    return graph(lambda x, w, b: R.add(R.matmul(x, R.permute_dims(w)), b), x=(1, 32), w=(24, 32), b=(24,))


def dense_tensors(rows=1, names="xwbmy"):
    x, w, b = (te.placeholder(shape, name=name) for name, shape in zip(names, [(rows, 32), (32, 24), (24,)]))
    k = te.reduce_axis((0, 32), "k")
    product = te.compute((rows, 24), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), name=names[3])
    return [x, w, b, te.compute((rows, 24), lambda i, j: product[i, j] + b[j], name=names[4])]


def distances(count=37, depth=33):
    x, y = te.placeholder((count, depth), name="x"), te.placeholder((count, depth), name="y")
    k = te.reduce_axis((0, depth), "k")
    sums = te.compute((count, count), lambda i, j: te.sum((x[i, k] - y[j, k]) * (x[i, k] - y[j, k]), axis=k), "sums")
    return [x, y, te.compute((count, count), lambda i, j: te.sqrt(sums[i, j]), "roots")]


def doubling(count=64):
    x = te.placeholder((count,), name="x")
    return [x, te.compute((count,), lambda i: x[i] * 2, "doubled")]


def split_columns(factor):
    """A hand schedule of `dense_tensors`, which names a block that one of its own steps makes."""

    def schedule(sch):
        _, j, k = sch.get_loops(sch.get_block("m"))
        outer, inner = sch.split(j, [None, factor])
        sch.reorder(outer, k, inner)
        sch.decompose_reduction("m", k)
        sch.vectorize(sch.get_loops("m_init")[-1])

    return schedule

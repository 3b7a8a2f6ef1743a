import numpy as np
import pytest
from support.tuning_kernels import (
    BIAS,
    WEIGHTS,
    dense_graph,
    dense_model,
    dense_tensors,
    graph,
    random_array,
    transposed_dense_graph,
)

import treadle as td
from treadle import schedules, te, tune
from treadle.script import R

X = random_array(1, 32)
FORMS = {
    "constants": (dense_model, [X]),
    "parameters": (dense_graph, [X, WEIGHTS.T.copy(), BIAS]),
    "transposed": (transposed_dense_graph, [X, WEIGHTS, BIAS]),
}


def test_one_computation_has_one_key_however_it_is_written():
    (extracted,) = tune.extract_tasks(dense_model())
    x, w, b, y = dense_tensors(names="pqrst")
    sources = [dense_graph(), transposed_dense_graph(), extracted.tensors, extracted.func, [y, b, w, x], y]
    tasks = [*map(tune.Task, sources), tune.Task(dense_tensors(), "cpu --isa=sse2", constants="w", threads=1)]
    assert {task.workload_key for task in tasks} == {extracted.workload_key}


def test_other_computations_have_other_keys():
    def product(element, dtype="float32"):
        a, b, k = te.placeholder((8, 8), dtype), te.placeholder((8, 8), dtype), te.reduce_axis((0, 8))
        return [a, b, te.compute((8, 8), lambda i, j: te.sum(element(a, b, i, j, k), axis=k))]

    sources = [
        product(lambda a, b, i, j, k: a[i, k] * b[k, j]),
        product(lambda a, b, i, j, k: a[i, k] * b[k, j], "float64"),
        product(lambda a, b, i, j, k: a[i, k] * b[j, k]),
        product(lambda a, b, i, j, k: a[i, k] * a[k, j]),
        product(lambda a, b, i, j, k: a[i, k] + b[k, j]),
        product(lambda a, b, i, j, k: a[i, k] * b[k, j] * 2),
        product(lambda a, b, i, j, k: a[i, k] * b[k, j] * 3),
        graph(lambda a, b: R.matmul(R.permute_dims(a), b), a=(8, 8), b=(8, 8)),
        dense_tensors(1),
        dense_tensors(2),
    ]
    assert len({tune.Task(source).workload_key for source in sources}) == len(sources)


@pytest.mark.parametrize("recorded", FORMS)
def test_a_record_of_one_form_serves_the_others(recorded):
    task, database = tune.Task(FORMS[recorded][0]()), tune.Database()
    database.pin(task, lambda sch: schedules.apply(sch, constants=[task.func.params.index(task.canonical.params[2])]))
    for make, inputs in FORMS.values():
        model = td.compile(make(), database=database)
        assert [kernel.origin for kernel in model.kernels] == ["database"]
        np.testing.assert_allclose(model(*inputs), X @ WEIGHTS.T + BIAS, atol=1e-5)


def test_a_record_finds_symbolic_sizes_by_position():
    def task(name):
        size = te.var(name)
        x = te.placeholder((4, size), name="x")
        return tune.Task([x, te.compute((4, size), lambda i, j: x[i, j] + 1, name=f"{name}_plus")])

    first, second, database = task("n"), task("length"), tune.Database()

    def flatten(sch):
        copy = sch.cache_read("n_plus", 0, "global")
        sch.transform_layout(copy, ("write", 0), lambda i, j, *, n: (i * n + j,))

    database.pin(first, flatten)
    assert "*, length: (i0 * length + i1,)" in str(database.best(second).trace)

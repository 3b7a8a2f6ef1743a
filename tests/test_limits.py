"""Past each limit in docs/reliability.md the refusal is quick, and up to it things work."""

import time

import numpy as np
import onnx
import pytest
from support.onnx_models import written

import treadle as td

KERNEL = '@T.prim_func\ndef f(A: T.Buffer((4,), "float32"){}):\n'


def of_rank(rank):
    return written(f"(float[{'1, ' * (rank - 1)} 3] x) => (y) {{ y = Neg(x) }}")


def nested_loops(depth):
    names = ", ".join(f"i{level}" for level in range(depth))
    return td.parse(KERNEL.format("") + f" for {names} in T.grid({'1, ' * depth}):\n  A[0] = 2")


def with_scratch(size, parameter=""):
    """A buffer of `size` squared, which is filled and then read where the data says."""
    body = f""" B = T.alloc_buffer(({size}, {size}), "float32")
 for i, j in T.grid({size}, {size}):
  B[i, j] = 2
 A[0] = B[T.Cast("int64", A[0]), T.Cast("int64", A[1])]"""
    return td.parse(KERNEL.format(parameter) + body)


def nested_subgraphs(depth):
    model = written("(bool c, float[1] x) => (y) { y = Relu(x) }")
    graph = model.graph
    for _ in range(depth):
        graph = graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.node.add(op_type="If", input=["c"], output=["z"])
    return model


def many_nodes(count):
    model = of_rank(1)
    model.graph.MergeFromString(onnx.GraphProto(node=[onnx.NodeProto()]).SerializeToString() * count)
    return model


def many_steps(count):
    return {"version": 1, "steps": [["get_block", ["C"], {}, None]] * count}


PAST = {
    "rank": (lambda: td.compile(of_rank(65)), "the limit is 64"),
    "rank of a result": (
        lambda: td.compile(written("(float[1] x) => (y) { y = Reshape(x, s) }", s=[1] * 200)),
        "the limit is 64",
    ),
    "elements": (
        lambda: td.compile(written("(float[1] x) => (y) { c = Expand(x, s) y = Softmax(c) }", s=[2**32] * 2)),
        "the limit is 281,474,976,710,656 elements",
    ),
    "elements of a buffer": (lambda: td.build(with_scratch(2**32)), "the buffer B has shape .* the limit is"),
    "nodes": (lambda: td.compile(many_nodes(1_000_001)), "the limit is 1,000,000"),
    "subgraphs": (lambda: td.compile(nested_subgraphs(34)), "more than 32 deep"),
    "the stack": (lambda: td.from_onnx(nested_subgraphs(1500)), "nested too deeply"),
    "statements": (lambda: td.build(nested_loops(161)), "more than 160 deep"),
    "steps": (lambda: td.Trace.from_json(many_steps(100_001)), "the limit is 100,000"),
    "target": (lambda: td.Target("cpu" + " --isa=avx2" * 1000), "the limit is 10,000"),
}


@pytest.mark.parametrize("limit", PAST)
def test_past_a_limit_the_refusal_is_quick(limit):
    attempt, message = PAST[limit]
    start = time.process_time()
    with pytest.raises(td.TreadleError, match=message):
        attempt()
    assert time.process_time() - start < 3, "which includes the first imports"


def test_at_the_limits_things_work():
    x = np.arange(3, dtype=np.float32).reshape(*[1] * 63, 3)
    assert np.array_equal(td.compile(of_rank(64))(x), -x)
    td.build(nested_loops(160))(array := np.zeros(4, np.float32))
    assert array[0] == 2


def test_symbolic_sizes_whose_product_would_wrap_are_refused_at_the_call():
    function, array = td.build(with_scratch("n", ", n: T.int64")), np.ones(4, np.float32)
    with pytest.raises(td.InputError, match="too much working memory"):
        function(array, 2**32)
    function(array, 3)
    assert array[0] == 2

    text = """(float[n] x) => (y) {
        s = Shape(x) all = Concat<axis = 0>(s, s, s, s) big = Expand(x, all) sums = CumSum(big, zero)
        y = ReduceMax<keepdims = 0>(sums) }"""
    model = td.compile(written(text, zero=0))
    with pytest.raises(td.InputError, match="too much working memory"):
        model(np.ones(2**16, np.float32))
    assert model(np.ones(3, np.float32)) == 3

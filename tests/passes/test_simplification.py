import itertools

import numpy as np
import pytest
from support.graph_sketch import Sketch, checked, operators

from treadle.ir.dead_code import eliminate_dead_code
from treadle.passes.simplify.common_subexpressions import eliminate_common_subexpressions
from treadle.passes.simplify.identities import simplify_graph


def test_dead_code_goes():
    s = Sketch()
    x = s.input(4)
    s("exp", s("abs", x))
    assert operators(checked(eliminate_dead_code, s.graph(s("split", x, 2)[1]))) == ["split"]


def test_equal_calls_on_equal_constants_are_merged_and_keep_their_sources():
    s = Sketch()
    x = s.input(4)
    graph = checked(eliminate_common_subexpressions, s.graph(*(s("exp", s("add", x, 2.0)) for _ in range(2))))
    assert [binding.sources for binding in graph.bindings] == [("node0", "node2"), ("node1", "node3")]


def test_zeros_of_different_sign_are_different():
    s = Sketch()
    x = s.input(4)
    outputs = [call for zero in (0.0, -0.0) for call in (s("divide", x, zero), s("nn.leakyrelu", x, alpha=zero))]
    assert len(checked(eliminate_common_subexpressions, s.graph(*outputs)).bindings) == 4


def test_identities_go():
    s = Sketch()
    x = s.input(2, 3)
    y = s("astype", s("broadcast_to", s("reshape", s("flatten", x), (2, 3)), (2, 3)), "float32")
    y = s("multiply", s("permute_dims", s("permute_dims", s("concat", [y]))), 1.0)
    assert checked(simplify_graph, s.graph(y)).outputs == (x,)


def test_nan_and_infinity_survive():
    s = Sketch()
    x = s.input(4)
    graph = s.graph(s("multiply", x, 0.0), s("subtract", x, x), s("divide", x, x), s("power", x, 2.0))
    result = checked(simplify_graph, graph, [np.array([np.nan, np.inf, -np.inf, 0], np.float32)])
    assert operators(result) == ["multiply", "subtract", "divide", "multiply"]


def test_merged_calls_keep_the_last_name_and_all_sources():
    s = Sketch()
    y = s("permute_dims", s("permute_dims", s.input(2, 3, 4), (1, 0, 2)), (0, 2, 1))
    (binding,) = checked(simplify_graph, s.graph(y)).bindings
    assert (binding.result.name, binding.sources) == (y.name, ("node0", "node1"))


def test_moving_unit_axes_is_a_reshape():
    s = Sketch()
    assert operators(checked(simplify_graph, s.graph(s("permute_dims", s.input(2, 1, 3), (1, 0, 2))))) == ["reshape"]


@pytest.mark.parametrize("batch", [1, 2])
def test_a_transpose_of_merged_heads_is_one_permute(batch):
    s = Sketch()
    heads = s("reshape", s("permute_dims", s.input(batch, 5, 3, 4), (0, 2, 1, 3)), (batch * 3, 5, 4))
    keys = s("reshape", s("permute_dims", heads, (0, 2, 1)), (batch, 3, 4, 5))
    assert operators(checked(simplify_graph, s.graph(keys))) == ["permute_dims"]


@pytest.mark.parametrize(("before", "after"), [((2, 3, 4), (6, 4)), ((6, 4), (2, 3, 4)), ((2, 6, 1), (4, 1, 3))])
def test_every_permute_reshape_permute_keeps_its_answer(before, after):
    for first, second in itertools.product(*(itertools.permutations(range(len(shape))) for shape in (before, after))):
        s = Sketch()
        x = s.input(*(before[first.index(axis)] for axis in range(len(before))))
        checked(simplify_graph, s.graph(s("permute_dims", s("reshape", s("permute_dims", x, first), after), second)))

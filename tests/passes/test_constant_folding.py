import numpy as np
import pytest
from support.graph_sketch import Sketch, checked, operators

from treadle.errors import InputError
from treadle.ir.expr import SizeVar, as_indices
from treadle.ir.graph import Constant, TensorType
from treadle.passes.simplify.constant_folding import fold_constants


def counted(array):
    fetches = []

    def fetch():
        fetches.append(1)
        return array

    return Constant("w", TensorType(as_indices(array.shape), "float32"), fetch), fetches


def test_only_what_depends_on_an_input_is_left():
    s = Sketch()
    a, b = s("split", s("exp", s.weight(4, 3)), 2)
    graph = s.graph(s("add", s.input(2, 3), s("multiply", a, b)), s("arange", 5))
    assert operators(checked(fold_constants, graph)) == ["add"]


def test_integer_division_rounds_toward_zero():
    s = Sketch()
    (result,) = fold_constants(s.graph(s("divide", np.int64(-7), np.int64(2)))).outputs
    assert result.numpy() == -3


@pytest.mark.parametrize(("side", "fetches_by_folding", "fetches_in_all"), [(4, 1, 1), (100, 0, 2)])
def test_large_results_are_lazy_and_small_ones_kept(side, fetches_by_folding, fetches_in_all):
    array = np.arange(side * side, dtype=np.float32).reshape(side, side)
    weight, fetches = counted(array)
    s = Sketch()
    (result,) = fold_constants(s.graph(s("permute_dims", weight))).outputs
    assert len(fetches) == fetches_by_folding
    for _ in range(2):
        np.testing.assert_array_equal(result.numpy(), array.T)
    assert len(fetches) == fetches_in_all


def test_a_long_chain_of_diamonds_takes_linear_work():
    value, fetches = counted(np.ones(5000, np.float32))
    s = Sketch()
    for _ in range(120):
        value = s("maximum", value, value)
    (result,) = fold_constants(s.graph(value)).outputs
    assert (result.numpy() == 1).all()
    assert len(fetches) <= 64


def test_huge_results_and_huge_work_are_left_for_run_time():
    s = Sketch()
    square = s.weight(700, 700)
    graph = s.graph(s("broadcast_to", s.weight(1), (4096, 4096)), s("matmul", square, square))
    assert operators(fold_constants(graph)) == ["broadcast_to", "matmul"]


def test_a_symbolic_size_is_not_a_constant():
    s, n = Sketch(), SizeVar("n")
    graph = s.graph(s.input(n), s("shape_to_tensor", (n, 2)), s("broadcast_to", s.weight(1), (n,)))
    assert operators(checked(fold_constants, graph)) == ["shape_to_tensor", "broadcast_to"]


def test_an_index_out_of_range_is_an_error():
    s = Sketch()
    with pytest.raises(InputError, match="constant 'lv0'"):
        fold_constants(s.graph(s("take", s.weight(3), np.array([3]))))

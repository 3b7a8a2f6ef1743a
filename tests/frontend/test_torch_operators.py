"""Each ATen operator gives what eager torch gives. A family is one model, since exporting takes a while."""

from functools import partial

import pytest

import treadle as td

torch = pytest.importorskip("torch")

from support.torch_cases import FAMILIES, NAMES, inputs  # noqa: E402
from support.torch_runs import run  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from treadle.frontend.torch.support import converters, decompositions  # noqa: E402

INPUTS = inputs()
COMPILED = ("arithmetic", "movement")
"""The other families become operators whose native code the tests of ONNX check, so the interpreter saves time."""
NOT_FOR_INFERENCE = {"rand", "randn", "randperm", "native_dropout", "resize_", "_native_batch_norm_legit"}


def results(case, tensors):
    return tree_leaves(eval(case, NAMES | dict(zip(INPUTS, tensors))))


@pytest.mark.parametrize("family", FAMILIES)
def test_the_answer_is_eager_torchs(family):
    def model(*tensors):
        return {case: results(case, tensors) for case in FAMILIES[family]}

    expected = model(*INPUTS.values())
    mod = td.from_torch(model, tuple(INPUTS.values()))
    outputs = iter(run(td.compile(mod) if family in COMPILED else partial(td.interpret, mod), *INPUTS.values()))
    actual = {case: [next(outputs) for _ in tensors] for case, tensors in expected.items()}
    torch.testing.assert_close(actual, expected, equal_nan=True)


def test_every_core_operator_for_inference_is_converted_or_decomposed():
    names = (name[6:].partition(".") for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    overloads = [getattr(getattr(torch.ops.aten, name), variant or "default") for name, _, variant in names]
    core = [op for op in overloads if torch.Tag.core in op.tags and torch.Tag.out not in op.tags]
    decomposed = decompositions(torch.export.default_decompositions())
    missing = {op.overloadpacket.__name__ for op in core if op not in converters() and op not in decomposed}
    assert len(core) > 150
    assert {name for name in missing if not name.endswith("_backward")} == NOT_FOR_INFERENCE


@pytest.fixture(scope="module")
def indexing():
    def model(x, rows, columns, places):
        return torch.nn.functional.embedding(rows, x), x[:, columns], x.scatter(0, places[None], 1.0)

    return td.compile(td.from_torch(model, (torch.ones(3, 4), *(torch.tensor([0]) for _ in range(3)))))


@pytest.mark.parametrize("indices", [(-1, 0, 0), (3, 0, 0), (0, 4, 0), (0, -5, 0), (0, 0, -1), (0, 0, 3)])
def test_an_index_that_torch_refuses_is_an_input_error(indexing, indices):
    assert run(indexing, torch.eye(3, 4), *torch.tensor([[2], [-4], [2]]))[1].tolist() == [[1], [0], [0]]
    with pytest.raises(td.InputError):
        indexing(torch.eye(3, 4), *torch.tensor(indices)[:, None])

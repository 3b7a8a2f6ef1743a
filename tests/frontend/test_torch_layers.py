"""The shortcuts for a module of many equal layers give what the long way gives."""

from functools import partial

import pytest

import treadle as td

torch = pytest.importorskip("torch")

from support.torch_cases import FAMILIES, NAMES, inputs  # noqa: E402
from support.torch_runs import assert_matches, run  # noqa: E402
from support.torch_state import WRITES, Cached, small_decoder  # noqa: E402
from torch.export import Dim, ExportedProgram  # noqa: E402
from torch.utils._pytree import tree_leaves  # noqa: E402

from treadle.frontend.torch import decomposing  # noqa: E402


@pytest.fixture
def left_to_torch(monkeypatch):
    """The programs that torch has decomposed itself, though every one counts as long."""
    programs, decompose = [], ExportedProgram.run_decompositions
    monkeypatch.setattr(decomposing, "FEWEST_NODES", 0)
    monkeypatch.setattr(ExportedProgram, "run_decompositions", lambda p, *a: programs.append(p) or decompose(p, *a))
    with torch.no_grad():
        yield programs


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_operators_are_decomposed_call_by_call(family, left_to_torch):
    tensors = inputs()

    def model(*given):
        return tree_leaves([eval(case, NAMES | dict(zip(tensors, given))) for case in FAMILIES[family]])

    actual = run(partial(td.interpret, td.from_torch(model, tuple(tensors.values()))), *tensors.values())
    torch.testing.assert_close(actual, model(*tensors.values()), equal_nan=True)


@pytest.mark.slow
def test_each_distinct_call_of_a_decoder_is_traced_once(left_to_torch, monkeypatch):
    pytest.importorskip("transformers")
    traced, trace, counts, network = [], decomposing._traced, [], small_decoder()
    monkeypatch.setattr(decomposing, "_traced", lambda *args: traced.append(args) or trace(*args))
    module, ids = torch.nn.ModuleList([network]), torch.randint(50, (1, 6))
    module.forward = lambda ids: network(ids, use_cache=False).logits
    for network.config.num_hidden_layers in (1, 2):
        mod = td.from_torch(module, (ids,), dynamic_shapes=({1: Dim.DYNAMIC},))
        counts.append(len(traced))
    assert counts[1] == 2 * counts[0] > 0 and not left_to_torch
    assert_matches(partial(td.interpret, mod), module, ids[:, :4])


class Counter(torch.nn.Module):
    def __init__(self, alias):
        super().__init__()
        self.alias = alias
        self.register_buffer("count", torch.ones(2))

    def forward(self, x):
        earlier = self.alias(self.count)
        self.count.to(x.dtype).add_(x)
        return earlier * self.count


@pytest.mark.parametrize(
    ("alias", "is_view"),
    [
        (torch.Tensor.contiguous, False),
        pytest.param(torch.clone, False, marks=pytest.mark.slow),
        pytest.param(lambda x: torch.atleast_2d(x)[0], True, marks=pytest.mark.slow),
    ],
)
def test_a_change_shows_in_each_alias_of_a_buffer(alias, is_view, left_to_torch):
    module, x = Counter(alias), torch.tensor([2.0, 3.0])
    session = td.compile(td.from_torch(module, (x,))).start()
    assert [session(x).tolist() for _ in range(2)] == [module(x).tolist() for _ in range(2)]
    assert bool(left_to_torch) == is_view


@pytest.mark.slow
def test_a_cache_is_still_written_in_place(left_to_torch):
    module, x = Cached(WRITES["index_copy_"]), torch.randn(2, 3, 2, 4)
    module.forward = lambda x: module.cache.index_copy_(2, module.length.add_(2) + torch.arange(2), x)[:, :, :9] * 2
    model = td.compile(td.from_torch(module, (x,)))
    session = model.start()
    for _ in range(2):
        assert_matches(session, module, x)
    assert len(model._program.signature.updates) == 1 and not left_to_torch


@pytest.mark.slow
def test_a_test_of_one_among_many_equal_sizes_is_not_missed():
    def module(parts):
        return torch.cat(parts) * (2 if parts[7].shape[0] > 1 else 3)

    mod = td.from_torch(module, ([torch.ones(3) for _ in range(12)],), dynamic_shapes=([{0: Dim.DYNAMIC}] * 12,))
    model, parts = td.compile(mod), [torch.randn(2 + n) for n in range(12)]
    assert_matches(model, module, parts)
    for small in ([*parts[:7], torch.ones(1), *parts[8:]], [torch.ones(1)] * 12):
        with pytest.raises(td.InputError, match="another path"):
            model(*small)

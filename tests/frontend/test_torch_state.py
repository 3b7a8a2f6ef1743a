"""A module that changes its buffers or inputs becomes a model with state, which follows it from call to call."""

import io
import pickle

import numpy as np
import pytest
from support.c_programs import needs
from support.exported_libraries import Library

import treadle as td

torch = pytest.importorskip("torch")

from support.torch_state import SHAPE, WRITES, Cached, cases, only_first_rows, paged_cache, small_decoder  # noqa: E402
from torch import nn  # noqa: E402
from torch.export import Dim  # noqa: E402


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5, rtol=1e-4)


def rows(count=2):
    return torch.randn(2, 3, count, 4)


@pytest.mark.parametrize("write", cases("each layer"))
def test_a_write_touches_only_its_rows(write):
    module = Cached(WRITES[write])
    model = td.compile(td.from_torch(module, (rows(),)))
    assert model.state == {"cache.next": "cache", "length.next": "length"}
    session = model.start()
    cache = session.buffers["cache"] = paged_cache()
    with only_first_rows(cache):
        for x in (rows(), rows(), rows()):
            assert_close(session(x), module(x))
    assert_close(cache, module.cache)
    assert session.buffers["length"] == module.length == 7


@pytest.mark.slow
@pytest.mark.parametrize("write", ["index_copy_", "slice", "slice from data", "each layer"])
def test_the_number_of_rows_may_be_dynamic(write):
    module = Cached(WRITES[write])
    session = td.compile(td.from_torch(module, (rows(),), dynamic_shapes=({2: Dim.DYNAMIC},))).start()
    cache = session.buffers["cache"] = paged_cache()
    with only_first_rows(cache):
        for x in (rows(5), rows(1), rows(3)):
            assert_close(session(x), module(x))
    assert_close(cache, module.cache)


class Smoothing(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Module()
        self.inner.register_buffer("mean", torch.randn(3, 2).T)
        self.register_buffer("last", torch.full((2, 3), -0.0))
        self.register_buffer("rate", torch.tensor(0.25))

    def forward(self, x):
        before = self.last.clone()
        self.last.copy_(self.inner.mean)
        return before, self.inner.mean.lerp_(x, self.rate)


def test_each_session_starts_from_the_first_values_also_after_saving(tmp_path):
    module, xs = Smoothing(), torch.randn(3, 2, 3)
    model = td.compile(td.from_torch(module, (xs[0],)))
    expected = [[y.clone() for y in module(x)] for x in xs]
    assert sorted(each.name for each in model.inputs[1:]) == ["inner.mean", "last"]
    model.save(tmp_path / "model.treadle")
    sessions = [model.start(), model.start(), td.load(tmp_path / "model.treadle").start()]
    assert np.signbit(sessions[2].buffers["last"]).all()
    actual = [[session(x) for session in sessions] for x in xs]
    assert_close(actual, [[step] * 3 for step in expected])
    with pytest.raises(td.InputError, match=r"model\.start\(\)"):
        model(xs[0])
    with pytest.raises(td.InputError, match=r"takes 1 inputs, \['x'\]"):
        sessions[0]()


@pytest.mark.slow
def test_state_outlives_a_script_and_a_new_kernel():
    module, x = Smoothing(), torch.randn(2, 3)
    model = td.compile(td.from_torch(module, (x,)))
    kernel, expected = model.kernels[0], module(x)
    for other in (td.compile(model.mod), model.with_kernel(kernel.name, kernel.func)):
        assert_close(other.start()(x), expected)
    for attribute, value in (("state", {"output0": "y"}), ("buffers", ("x",))):
        with pytest.raises(td.ScriptError, match="state"):
            td.compile(model.mod.with_attr(attribute, value))


@pytest.mark.slow
def test_a_failed_call_leaves_the_counter_as_it_was():
    session = td.compile(td.from_torch(Cached(WRITES["index_copy_"]), (rows(),))).start()
    session.buffers["length"][...] = SHAPE[2] - 1
    with pytest.raises(td.InputError, match="out of range"):
        session(rows())
    assert session.buffers["length"] == SHAPE[2] - 1


@pytest.mark.slow
@pytest.mark.parametrize("is_returned", [False, True])
def test_inputs_are_state_if_returned_or_mutable(is_returned):
    def step(cache, length, x):
        cache.index_copy_(2, length + torch.arange(2), x)
        length.add_(2)
        return (cache, length) if is_returned else None

    ours, theirs = (paged_cache(), torch.tensor(0)), (torch.zeros(SHAPE), torch.tensor(0))
    if not is_returned:
        with pytest.raises(td.UnsupportedError, match="mutable_inputs=True"):
            td.from_torch(step, (*theirs, rows()))
    model = td.compile(td.from_torch(step, (*theirs, rows()), mutable_inputs=not is_returned))
    assert sorted(model.state.values()) == ["cache", "length"] and len(model.outputs) == 2
    model(*ours, rows())
    with only_first_rows(ours[0]):
        for x in (rows(), rows()):
            model.start()(*ours, x)
            step(*theirs, x)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.slow
def test_a_changed_buffer_may_not_share_its_memory():
    module = Smoothing()
    module.rate = module.last[0, 0]
    with pytest.raises(td.UnsupportedError, match=r"shares its memory with 'rate'|cannot rewrite"):
        td.from_torch(module, (torch.randn(2, 3),))


@pytest.mark.slow
def test_a_static_cache_serves_a_prompt_and_then_tokens():
    executorch = pytest.importorskip("transformers.integrations.executorch")
    network = small_decoder()
    network.generation_config.update(cache_implementation="static")
    module = executorch.TorchExportableModuleWithStaticCache(network, batch_size=1, max_cache_len=16)
    ids, dynamic = torch.randint(50, (1, 8)), ({1: Dim.DYNAMIC}, None, {0: Dim.DYNAMIC})
    model = td.compile(td.from_torch(module, (ids, None, torch.arange(8)), dynamic_shapes=dynamic))
    session = model.start()
    logits = [session(ids[:, a:b], torch.arange(a, b)) for a, b in ((0, 5), (5, 6), (6, 8))]
    assert_close(np.concatenate(logits, 1), network(ids).logits)
    assert len(model._program.signature.updates) == 4


@pytest.mark.slow
def test_a_program_from_a_file_keeps_its_state():
    module, file = Cached(WRITES["one layer"]), io.BytesIO()
    torch.export.save(torch.export.export(module, (rows(),)), file)
    model = td.compile(td.from_torch(torch.export.load(io.BytesIO(file.getvalue()))))
    session = pickle.loads(pickle.dumps(model)).start()
    for x in (rows(), rows()):
        assert_close(session(x), module(x))


@pytest.mark.slow
@needs("gcc")
def test_a_library_is_given_back_the_buffers(tmp_path):
    module = Cached(WRITES["slice"])
    model = td.compile(td.from_torch(module, (rows(),)))
    library, buffers = Library(model, tmp_path), model.start().buffers.values()
    for x in (rows(), rows()):
        result, *buffers = library(x.numpy(), *buffers)
        assert_close(result, module(x))

"""Under `torch.compile`, part of a buffer or an input is changed where it lies."""

import pytest

torch = pytest.importorskip("torch")

from support.torch_state import SHAPE, WRITES, Cached, cases, only_first_rows, paged_cache, small_decoder  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from treadle.torch_backend import calling  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield


def with_treadle(function, **options):
    return torch.compile(function, backend="treadle", fullgraph=True, **options)


@pytest.mark.parametrize("write", cases("index_copy_"))
def test_a_write_touches_only_its_rows(write):
    module, eager = Cached(WRITES[write]), Cached(WRITES[write])
    module.cache, compiled = paged_cache(), with_treadle(module, options={"freeze": write == "indices"})
    with only_first_rows(module.cache):
        for x in torch.randn(3, 2, 3, 2, 4):
            version = module.cache._version
            assert_close(compiled(x), eager(x))
            assert module.cache._version > version
    assert_close((module.cache, module.length), (eager.cache, eager.length))


@pytest.mark.slow
def test_an_input_is_changed_at_a_position_that_is_a_number_and_returned_as_a_view():
    def step(cache, start, x):
        cache[:1, :, start : start + x.shape[2]] = x
        return cache, cache[:, :, : start + x.shape[2]]

    ours, theirs, compiled = paged_cache(), torch.zeros(SHAPE), with_treadle(step, dynamic=True)
    with only_first_rows(ours):
        for start, count in ((2, 5), (7, 1), (8, 1), (9, 2)):
            x = torch.randn(1, 3, count, 4)
            whole, used = compiled(ours, start, x)
            assert_close(used, step(theirs, start, x)[1])
            assert whole is ours and used.data_ptr() == ours.data_ptr()
    assert_close(ours, theirs)


def _copied_back(cache, at, x):
    changed = cache.index_copy(0, at, x)
    cache.copy_(changed)
    return changed


def _read_later(cache, at, x):
    before = cache.clone()
    cache[at] = x
    return before + (torch.rand(4) > 2) + cache


def _swapped(cache, at, x):
    cache[at] = x
    cache[:2] = cache[2:4]
    x[1] = cache[0]
    return cache.sum(0)


@pytest.mark.slow
@pytest.mark.parametrize("function", [_copied_back, _read_later, _swapped])
def test_results_and_strided_inputs_are_as_in_eager(function):
    compiled, at = with_treadle(function), torch.tensor([3, 1])
    for cache in (torch.randn(6, 4), torch.randn(4, 6).T, torch.randn(6, 8)[:, ::2]):
        theirs, actual, expected = cache.clone(), [], []
        for x in torch.randn(2, 2, 4):
            expected.append((function(theirs, at, given := x.clone()), given))
            actual.append((compiled(cache, at, x), x))
        assert_close((actual, cache), (expected, theirs))


@pytest.mark.slow
def test_an_argument_may_come_to_overlap_the_cache():
    def step(cache, x):
        cache[:2] = x * 2

    compiled, cache = with_treadle(step), torch.randn(6, 4)
    compiled(cache, torch.randn(2, 4))
    theirs = cache.clone()
    compiled(cache, cache[1:3])
    step(theirs, theirs[1:3])
    assert_close(cache, theirs)


@pytest.mark.slow
def test_a_static_cache_is_updated_in_place(monkeypatch):
    transformers = pytest.importorskip("transformers")
    network, ids, changed = small_decoder(), torch.randint(50, (1, 8)), []
    in_place = calling.Caller._in_place

    def recording(*args):
        results = in_place(*args)
        changed.append([x.data_ptr() for x in results if torch.is_tensor(x)])
        return results

    monkeypatch.setattr(calling.Caller, "_in_place", recording)
    cache = transformers.StaticCache(config=network.config, max_cache_len=16)
    logits, compiled = [network(ids[:, :5], None, None, cache).logits], with_treadle(network)
    logits += [compiled(ids[:, [n]], None, None, cache).logits for n in range(5, 8)]
    assert_close(torch.cat(logits, 1), network(ids).logits)
    addresses = {x.data_ptr() for layer in cache.layers for x in (layer.keys, layer.values)}
    assert len(changed) == 3 and all(map(addresses.issubset, changed))

"""Under `torch.compile`, what Treadle cannot compile runs in torch, and so do the gradients that it lacks."""

import copy
import subprocess
import sys
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from treadle.driver import shared_units  # noqa: E402


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


def with_treadle(function, **options):
    return torch.compile(function, backend="treadle", fullgraph=True, **options)


LACKING = {
    "lgamma": lambda x: (x * 2).lgamma() + x.cummax(0).values,
    "linalg_eig": lambda x: (torch.linalg.eigvals(x + 1) * 2).abs().sum(),
    "_to_copy": lambda x: (x + 1).to(torch.float8_e4m3fn).float() * 2,
    "cond": lambda x: torch.cond(x.sum() > 0, lambda x: x.digamma(), lambda x: x + 1, (x * 2,)),
    "complex": lambda x: (torch.complex(x, x + 1).exp().real.T * 2).T,
}


@pytest.mark.parametrize("name", LACKING)
def test_what_is_lacking_runs_in_torch_with_one_log_line(name, caplog):
    compiled = with_treadle(LACKING[name])
    for x in torch.rand(2, 3, 3):
        assert_close(compiled(x), LACKING[name](x))
    lines = [record.getMessage() for record in caplog.records if record.name == "treadle"]
    assert name in lines[0] and len(set(lines)) == len(lines)


def test_a_complex_result_is_torchs():
    x, function = torch.randn(2, 8), lambda x: torch.fft.rfft(x.sin()) * 2
    assert_close(with_treadle(function)(x), function(x))


@torch.no_grad()
def test_an_input_is_not_changed_before_torch_has_read_its_old_value():
    def step(cache, x):
        old = cache.clone()
        cache[1] = x.sin()
        return torch.complex(x, x).exp().real + old.view(torch.int32).lgamma().isnan() + old[1]

    ours, theirs, compiled = torch.zeros(3, 4), torch.zeros(3, 4), with_treadle(step)
    for x in torch.randn(3, 4):
        assert_close((compiled(ours, x), ours), (step(theirs, x), theirs))


def convolutional():
    layers = nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Upsample(scale_factor=2.1), nn.MaxPool2d(2)
    return nn.Sequential(*layers, nn.Flatten(), nn.Dropout(), nn.Linear(64, 3)), torch.randn(5, 2, 6, 6)


def transformer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True)
    return nn.Sequential(nn.Embedding(9, 8), layer, nn.Flatten(), nn.Linear(32, 3)), torch.randint(9, (5, 4))


@pytest.mark.slow
@pytest.mark.parametrize("make", [convolutional, transformer])
def test_training_follows_eager_torch(make):
    (eager, x), labels = make(), torch.tensor([0, 1, 2, 1, 0])
    module = copy.deepcopy(eager)
    for network in (eager, with_treadle(module, options={"freeze": True})):
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        torch.manual_seed(1)
        for _ in range(3):
            optimizer.zero_grad()
            functional.cross_entropy(network(x), labels).backward()
            optimizer.step()
    assert_close(module.state_dict(), eager.state_dict())


def test_gradients_of_attention_and_of_what_is_changed_in_place_or_kept_aside():
    def function(q, kv, bias, computed):
        with torch.no_grad():
            aside = q * 2
        computed.relu_()
        return functional.scaled_dot_product_attention(q, kv, kv, bias, enable_gqa=True) + aside

    leaves = [torch.randn(shape, requires_grad=True) for shape in ((1, 4, 3, 2), (1, 2, 5, 2), (3, 5))]

    def gradients(function):
        result = function(*leaves, computed := leaves[2] * 3)
        return result, torch.autograd.grad(result.square().sum() + computed.sum(), leaves)

    assert_close(gradients(with_treadle(function)), gradients(function))


def test_graphs_share_their_kernels(monkeypatch):
    counts, compile_units = [], shared_units.compile_units
    monkeypatch.setattr(
        shared_units, "compile_units", lambda *args: counts.append(len(args[0])) or compile_units(*args)
    )
    x, w = torch.randn(7, 13), torch.randn(13, 13)
    for function in (lambda x, w: (x @ w).tanh(), lambda x, w: ((x @ w).tanh() @ w).tanh().cumsum(0)):
        assert_close(with_treadle(function)(x, w), function(x, w), atol=1e-4, rtol=0)
    assert counts == [1, 1]


@pytest.mark.slow
def test_torchs_own_samples():
    script = Path(__file__).parents[2] / "benchmarks" / "torch_opinfo.py"
    command = [sys.executable, script, "--gradients", "--samples=1", "^(addmm|cumprod|polygamma.*_0|var_mean)$"]
    assert "4 samples" in subprocess.check_output(command, text=True)

"""Boolean and causal masks select keys and values, by either route, and a float mask is added."""

import math

import pytest

import treadle as td

torch = pytest.importorskip("torch")

from support.torch_runs import run  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.functional import scaled_dot_product_attention as attention  # noqa: E402
from torch.testing import assert_close  # noqa: E402


@pytest.fixture(params=["from_torch", "torch.compile"])
def through(request):
    def call(function, *tensors):
        if request.param == "from_torch":
            return run(td.compile(td.from_torch(function, tensors)), *tensors)
        return list(torch.compile(function, backend="treadle")(*tensors))

    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.no_grad():
        yield call


def spoiled(x):
    """The last position holds anything."""
    x = x.clone()
    x[..., -1, :3] = torch.tensor([math.nan, math.inf, 3e38])
    return x


@pytest.mark.parametrize("batch", [(2,), (2, 3)])
def test_scaled_dot_product_attention(through, batch):
    def function(q, k, v, seen, bias):
        selected = attention(q, k, v, is_causal=True)[..., :-1, :], attention(q, k, v, attn_mask=seen)
        return *selected, attention(q, k, v, bias)

    q, k, v = torch.randn(3, *batch, 5, 4)
    seen = (torch.rand(5, 5) < 0.7) & (torch.arange(5) < 4)
    masks = seen, torch.where(seen, 0, -math.inf)
    *selected, added = through(function, q, spoiled(k), spoiled(v), *masks)
    assert_close(selected, list(function(q, k, v, *masks)[:2]))
    assert added[..., seen.any(1), :].isnan().all()


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_layers(through, batch_first):
    class Layers(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.TransformerEncoderLayer(8, 2, 8, batch_first=batch_first)

        def forward(self, x, padding, later):
            x, heads = x if batch_first else x.transpose(0, 1), self.encoder.self_attn
            results = [self.encoder(x, src_key_padding_mask=padding), self.encoder(x, later, is_causal=True)]
            results.append(heads(x, x, x, padding, need_weights=False, attn_mask=later)[0])
            mixed, weights = heads(x, x, x, padding)
            return [*((y if batch_first else y.transpose(0, 1))[:, :-1] for y in (*results, mixed)), weights[:, :-1]]

    layers, x = Layers().eval(), torch.randn(2, 5, 8)
    masks = torch.arange(5) >= torch.tensor([[4], [2]]), torch.ones(5, 5, dtype=torch.bool).triu(1)
    assert_close(through(layers, spoiled(x), *masks), layers(x, *masks))

"""`torch.compile(backend="treadle")` gives what eager torch gives, whatever happens between the calls."""

import tracemalloc

import numpy as np
import pytest

import treadle as td

torch = pytest.importorskip("torch")

from torch import nn  # noqa: E402
from torch.nn import functional  # noqa: E402
from torch.testing import assert_close  # noqa: E402

from treadle.torch_backend import segment  # noqa: E402


@pytest.fixture(autouse=True)
def models(monkeypatch):
    """Those that the backend has compiled."""
    compiled = []

    def compile(*args, **kwargs):
        compiled.append(td.compile(*args, **kwargs))
        return compiled[-1]

    monkeypatch.setattr(segment, "compile", compile)
    torch.manual_seed(0)
    torch.compiler.reset()
    return compiled


def with_treadle(function, **options):
    return torch.compile(function, backend="treadle", **options)


CHANGES = {
    "in place": lambda linear: linear.weight.mul_(2),
    "through data": lambda linear: linear.weight.data[1, 2].add_(1),
    "new data": lambda linear: setattr(linear.bias, "data", torch.randn(3)),
    "new parameter": lambda linear: setattr(linear, "bias", nn.Parameter(torch.randn(3))),
    "state": lambda linear: linear.load_state_dict(nn.Linear(4, 3).state_dict()),
    "through NumPy": lambda linear: linear.weight.detach().numpy().fill(1),
}


@torch.no_grad()
def test_weights_are_read_at_each_call(models):
    linear, x = nn.Linear(4, 3), torch.randn(2, 4)
    compiled, view = with_treadle(linear, options={"threads": 1}), np.from_dlpack(linear.weight.detach())
    for name, change in {"nothing": id, "through an earlier view": lambda _: view.put(5, 9), **CHANGES}.items():
        change(linear)
        for _ in range(2):
            assert_close(compiled(x), linear(x), msg=name)
    assert len(models) == 1


@torch.no_grad()
def test_weights_at_odd_addresses_are_not_copied():
    linear, x = nn.Linear(500, 300, bias=False), torch.randn(9, 500)
    mapped = bytearray(1) + linear.weight.numpy().tobytes()
    linear.weight.data = torch.frombuffer(mapped, dtype=torch.float32, offset=1).view(300, 500)
    compiled = with_treadle(linear)
    assert_close(compiled(x), functional.linear(x, linear.weight.clone()))
    tracemalloc.start()
    compiled(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < len(mapped) / 4


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_weights_inputs_and_results_can_be_resized_afterwards(freeze):
    norm, x = nn.BatchNorm2d(3).eval(), torch.randn(2, 3, 4, 4).contiguous(memory_format=torch.channels_last)
    compiled = with_treadle(lambda x: (norm(x), x.sum().bfloat16()), options={"freeze": freeze})
    for tensor in (*compiled(x), *compiled(x), x, norm.running_mean, norm.weight.requires_grad_(False)):
        first = tensor.flatten()[0].item()
        assert tensor.resize_(1000)[0] == first


@torch.no_grad()
def test_a_weight_that_is_resized_or_transposed_between_calls_is_followed():
    linear, x = nn.Linear(4, 4, bias=False).requires_grad_(False), torch.randn(2, 4)
    compiled = with_treadle(linear)
    for change in (id, torch.Tensor.t_, lambda weight: weight.resize_(50, 4).normal_()):
        change(linear.weight)
        assert_close(compiled(x), linear(x))


@torch.no_grad()
def test_frozen_weights_are_constants_and_layers_that_share_a_graph_keep_their_own(models):
    layers, x = [nn.Linear(4, 4) for _ in range(2)], torch.randn(2, 4)
    compiled = with_treadle(lambda layer, x: layer(x), options={"freeze": True})
    for layer in layers * 2:
        assert_close(compiled(layer, x), layer(x))
    assert [len(model.inputs) for model in models] == [1, 1]
    for _ in range(4):  # a new layer's weights may lie where a dead one's did
        layer = nn.Linear(4, 4)
        assert_close(compiled(layer, x), layer(x))


@torch.no_grad()
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_convolution_takes_its_batch_norm_and_no_kernel_only_copies_weights(layout, models):
    features = nn.Conv2d(16, 32, 3), nn.BatchNorm2d(32), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten()
    network, x = nn.Sequential(*features, nn.Linear(32, 9)).to(memory_format=layout), torch.randn(1, 16, 8, 8)
    network(x)
    assert_close(with_treadle(network.eval())(x), network(x))
    convolution, linear = (kernel for kernel in models[0].kernels if {"nn.conv2d", "matmul"} & set(kernel.ops))
    assert "nn.relu" in convolution.ops and "transform_layout" not in str(linear.trace)
    assert ("permute_dims",) not in [kernel.ops for kernel in models[0].kernels]


@torch.no_grad()
@pytest.mark.parametrize("rows", [1, 3, 20])
def test_linear_layers_whose_rows_collide_in_the_cache(rows):
    network, x = nn.Sequential(nn.Linear(1024, 72), nn.LayerNorm(72), nn.Linear(72, 5)), torch.randn(rows, 1024)
    assert_close(with_treadle(network)(x), network(x))


def test_arguments_may_be_negated_views_have_gaps_or_be_one_tensor():
    z, function = torch.randn(3, 4, dtype=torch.complex64), lambda a, b: a - 2 * b
    x, compiled = z.real.clone(), with_treadle(function)
    for pair in ((x, x), (x, x * 3), (z.conj().imag, x), (x, torch._neg_view(x)), (x[:, ::2].T, x[0, :3].expand(2, 3))):
        for _ in range(2):
            assert_close(compiled(*pair), function(*pair), check_stride=True)


@torch.no_grad()
@pytest.mark.parametrize("freeze", [False, True])
def test_complex_buffers_may_be_conjugate_views(freeze):
    class Rotary(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("turns", torch.randn(3, 2, dtype=torch.complex64))
            self.register_buffer("back", self.turns.T.clone().conj())

        def forward(self, x):
            turned = torch.view_as_complex(x) * self.turns[:2]
            noisy = turned.real + torch.rand(()) * 0  # which torch runs, between two models
            return torch.view_as_real(noisy * self.back[:, 1:]), self.back.imag + self.turns.T.abs()

    module, x = Rotary(), torch.randn(2, 2, 2)
    assert_close(with_treadle(module, options={"freeze": freeze})(x), module(x))


def test_integer_division_by_zero_raises_what_eager_raises():
    x = torch.tensor([7, -7])
    for function, good, bad in ((torch.floor_divide, x, x * 0), (torch.remainder, 2, 0), (torch.fmod, x, x - 7)):
        compiled = with_treadle(lambda a, b, function=function: function(a, b))
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            compiled(x, bad)
        assert_close(compiled(x, good), function(x, good))


def test_a_diagonal_may_become_negative():
    x, compiled = torch.randn(4, 5), with_treadle(lambda x, k: (x.triu(k), x.tril(k)))
    for k in (1, 2, -1, -9, 0):
        assert_close(compiled(x, k), (x.triu(k), x.tril(k)))


@pytest.mark.parametrize("dynamic", [False, True])
def test_nearest_interpolation_picks_the_pixels_that_eager_picks(dynamic):
    def function(x):
        resized = [functional.interpolate(x, scale_factor=2.1), functional.interpolate(x[0], scale_factor=[1.7])]
        resized.append(functional.interpolate(x, scale_factor=1.3, recompute_scale_factor=True))
        x = x.contiguous(memory_format=torch.channels_last)
        return *resized, functional.interpolate(x, 7, mode="nearest-exact")

    x = torch.randn(2, 4, 5, 6)
    assert_close(with_treadle(function, dynamic=dynamic)(x), function(x), atol=0, rtol=0, check_stride=True)


def test_sizes_and_numbers_may_change_without_a_compile(models):
    def function(x, count, factor):
        return x.view(-1, 2).softmax(0) * factor + count, x[:count].sum(0), x.shape[0] + count

    compiled = with_treadle(function, dynamic=True)
    for rows, count, factor in ((5, 3, 0.5), (9, 2, 1.5), (7, 4, -2.0)):
        x = torch.randn(rows, 6)
        assert_close(compiled(x, count, factor), function(x, count, factor))
    assert len(models) == 1


@torch.no_grad()
def test_a_dynamic_number_of_channels_meets_the_weights():
    layers = nn.GroupNorm(2, 6, affine=False), nn.GroupNorm(3, 6), nn.BatchNorm1d(6).eval()
    x, function = torch.randn(4, 6, 5), lambda *xs: [layer(x) for layer, x in zip(layers, xs)]
    assert_close(with_treadle(function, dynamic=True)(x, x + 1, x * 2), function(x, x + 1, x * 2))


def test_graph_breaks_mutations_views_and_strides_are_as_in_eager(models):
    class Module(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x):
            self.calls += 1
            x[0].add_(self.calls)
            y = x.T * 2
            if y.sum() > 0:
                y = y.T.view(-1).bfloat16()
            return y, y[1:], x[:, 1:].T

    eager, module = Module(), Module()
    compiled = with_treadle(module)
    for x in (torch.rand(3, 4), torch.rand(3, 4) - 9):
        given = x.clone()
        actual = compiled(given)
        assert_close(actual, eager(x), check_stride=True)
        assert_close((given, module.calls), (x, eager.calls))
        assert actual[1].data_ptr() == actual[0][1:].data_ptr() and actual[2].data_ptr() == given[0, 1:].data_ptr()
    assert len(models) >= 2


def test_torch_runs_custom_operators_and_draws_the_random_numbers(models):
    @torch.library.custom_op("treadle_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    twice.register_fake(torch.empty_like)

    def function(x):
        return twice(x.sin().T).cos() + torch.rand(3)

    x, compiled = torch.randn(3, 4), with_treadle(function, fullgraph=True)
    with torch.inference_mode():
        for seed in (1, 2):
            torch.manual_seed(seed)
            actual = compiled(x)
            torch.manual_seed(seed)
            assert_close(actual, function(x))
    assert len(models) == 3


def test_an_unknown_option_is_named():
    with pytest.raises(Exception, match="no option 'thread'"):
        with_treadle(lambda x: x + 1, options={"thread": 1})(torch.ones(2))


@torch.no_grad()
def test_torchs_fused_transformer_layers_are_spelled_out():
    layer = nn.TransformerEncoderLayer(8, 2, 8, activation="gelu", batch_first=True, norm_first=True).eval()
    x, padding = torch.randn(2, 3, 8), torch.tensor([[False, False, True], [False, True, True]])

    def function(x):
        return layer(x, src_key_padding_mask=padding), layer.self_attn(x, x, x, attn_mask=torch.eye(3) > 0)

    assert_close(with_treadle(function)(x), function(x))

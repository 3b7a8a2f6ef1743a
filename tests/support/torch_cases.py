"""Calls of torch's operators, by family, as expressions in a few inputs of many shapes and types."""

import math

import torch
from torch.nn import functional

NAMES = {"torch": torch, "F": functional, "inf": math.inf, "nan": math.nan}


def inputs():
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    return {
        "x": normal(3, 4),
        "y": normal(3, 4),
        "v": normal(4),
        "s": torch.tensor(1.5, dtype=torch.float64),
        "t": normal(2, 3, 4),
        "e": normal(0, 4),
        "im": normal(2, 4, 5, 6),
        "w": normal(4, 2, 3, 2),
        "vol": normal(1, 2, 3, 4, 5),
        "d": normal(3, 4).double(),
        "h": normal(3, 4).half(),
        "bf": normal(3, 4).bfloat16(),
        "z": torch.tensor([[math.nan, math.inf, -math.inf, 0.0], [-0.5, 0.5, 1.5, 2.5], [-100.0, 100.0, -7.0, 8.0]]),
        "i": torch.tensor([[-7, 7, 0, 3], [5, -1, 1, 9], [2, 2, -4, 6]]),
        "j": torch.tensor([2, -2, 3, -5], dtype=torch.int32),
        "u": torch.tensor([0, 3, 200, 255], dtype=torch.uint8),
        "k": torch.tensor([[0, 2, 1], [2, 0, 2]]),
        "b": torch.tensor([[True, False, True, False], [False, False, False, False], [True, True, False, True]]),
    }


ARITHMETIC = """
x + v; torch.add(x, y, alpha=-2.5); torch.sub(i, j, alpha=3); 2 - x; i * 0.5; x * s; i + s; u + 100; u * j; b + b; b * v
h * 70000.0 / 1000; h + bf; bf * y; d / x; i / j; e + v; torch.addcmul(x, y, v, value=2); torch.lerp(x, y, 0.3); i % j
i % -3; -7 % j; x % -0.7; z % 2; torch.fmod(i, j); torch.fmod(x, 0.3); i // j; z // 0.1; x // z; h // 0.25
torch.div(i, j, rounding_mode="trunc"); torch.div(x, 0.3, rounding_mode="trunc"); i.reciprocal(); x ** 2
x.abs() ** -0.5; x ** -3; x ** 0; i ** 19; i ** j; 2 ** x; x.abs() ** y; j ** 0.5; 3 ** u; z.round()
x.round(decimals=2); z.floor(); z.ceil(); z.trunc(); i.floor(); z.sign(); u.sign(); z.signbit(); z.frac(); -u; i.exp()
z.expm1(); z.log2(); x.log10(); x.log1p(); x.exp2(); i.sqrt(); d.rsqrt(); x.erf(); x.erfc(); i.abs()
x.sin() + x.cos() * x.tan(); x.asin() + x.acos() + x.atan(); x.sinh() + x.cosh(); x.asinh() + x.atanh(); z.acosh()
torch.atan2(x, i); torch.hypot(z, y); torch.copysign(x, z); torch.ldexp(x, j); torch.logaddexp(z, x); torch.xlogy(x, z)
torch.maximum(z, v); torch.minimum(i, j); torch.fmax(z, x); torch.fmin(x, z); z.nan_to_num(1.0); torch.isclose(x, y, 1)
z.clamp(-1, 2); i.clamp(min=0.5); i.clamp(3, 1); x.clamp(y, v); x.clamp(max=nan); z.isnan(); z.isinf(); z.isfinite()
i == 2.0; i > 1.5; z != z; x <= v; h < 0.1; j >= s; b > b[0]; u < j; torch.where(b, x, j); torch.where(b, 1, 2.5); i & j
i | 5; i ^ 3; ~i; ~b; b ^ b[0]; i << 2; i >> u[:2, None, None]; torch.logical_and(x, i); z.logical_not()
x.masked_fill(b, -inf); z.bool(); (x * 9).int(); b.half(); d.bfloat16(); i.to(torch.uint8); x.view(torch.int32)
z.relu(); i.relu(); z.sigmoid(); z.tanh(); F.gelu(x); F.gelu(h, approximate="tanh"); F.silu(bf); F.mish(x); F.relu6(z)
F.leaky_relu(z, 0.2); F.elu(z, 0.5); F.selu(x); F.celu(x, 2.0); F.softplus(z, 2, 3); F.hardswish(x); F.hardsigmoid(z)
F.hardtanh(x, -0.3, 0.2); F.prelu(x, v); F.glu(x); F.logsigmoid(z); F.softshrink(x); F.threshold(x, 0.1, 9.0)
F.dropout(x, 0.5, training=False); (d * 3 + 9).erfc().log(); z.erfc(); torch.ldexp(z, j * 600); e.long() % (j - 2)
torch.ldexp(d * 1e-300, j * 600).log(); torch.ldexp(z, j * 100.0); torch.ldexp(i, j * 100); torch.ldexp(h, j * 9)
"""

PRODUCTS = """
torch.addbmm(v[:3], t, t.mT, beta=2); F.bilinear(x, y[:, :3], t.mT, v[:2])
x @ y.T; t @ v; v @ v; v @ t.mT; i @ i.T; h @ h.T; t[:, None] @ t.mT; e @ x.T; e.T @ e; torch.outer(v, v)
torch.addmm(v[:3], x, y.T, beta=0.5, alpha=-2); torch.addmm(z[:, :3], x, y.T, beta=0); torch.addmv(v[:3], x, v, alpha=2)
torch.addmm(i[0, :3], i, i.T, beta=2, alpha=3); torch.baddbmm(s.float(), t, t.mT, beta=2, alpha=0.5); torch.bmm(t.mT, t)
F.linear(t, x, v[:3]); F.linear(v, x); F.linear(bf, bf, bf[:, 0]); torch.einsum("bij,kj->kbi", t, x)
F.scaled_dot_product_attention(im, im, im); F.scaled_dot_product_attention(t, t[:, :2], t[:, :2], is_causal=True)
F.scaled_dot_product_attention(x, im[0, 0, :4, :4], im[0, 1, :4], b, scale=0.3)
F.scaled_dot_product_attention(im, im[:, :2], im[:, 2:], im[0, 0, :, :5], enable_gqa=True)
F.conv2d(im, w, v, stride=(2, 1), padding=(1, 2), dilation=(1, 2), groups=2); F.conv2d(im[0, :2], w, padding="same")
F.conv1d(t.mT, im[:, :, 0, :2], stride=2, padding=1); F.conv3d(vol, w[:, :, None], v, padding=(1, 0, 1))
F.conv_transpose2d(im, w, v, stride=(2, 3), padding=1, output_padding=(1, 2), groups=2)
F.conv_transpose1d(x.T, w[..., 0]); F.unfold(im, (2, 3), padding=1, stride=2); F.fold(im[:, :, 0], (3, 4), 2)
F.pixel_shuffle(im, 2)
"""

REDUCTIONS = """
x.kthvalue(2, 0, True); z.median(1); i.median(); torch.triu_indices(3, 4, 1); e.median()
t.sum(); t.sum((0, -1), keepdim=True); b.sum(1); u.sum(); x.sum(0, dtype=torch.float64); e.sum(0); s.sum(0); h.sum(1)
t.mean((1, 2)); e.mean(0); x.prod(1); j.prod(); z.amax(1); i.amin((0, 1)); z.max(); z.max(0); i.min(1, keepdim=True)
b.max(1); z.argmax(); i.argmin(0, keepdim=True); s.argmax(); b.any(1); z.all(0); u.any(); e.any(0); t.aminmax(dim=1)
t.var(); t.var((0, 2), correction=0, keepdim=True); h.std(1); torch.var_mean(x, 0, correction=2); z.nansum(1); x.norm()
torch.linalg.vector_norm(t, 3, dim=1); x.norm(inf, dim=0); z.norm(0, dim=1); F.normalize(x); z.logsumexp(1)
torch.cdist(t, x); torch.cdist(x, y, 1); torch.pdist(x); torch.dist(x, y); F.cosine_similarity(x, y); x.count_nonzero()
t.cumsum(1); b.cumsum(-1); s.cumsum(0); j.cumprod(0); x.logcumsumexp(1); x.topk(2); t.topk(1, 1, largest=False)
z.sort(0); i.sort(descending=True, stable=True); x.argsort(1); z.softmax(1); t.softmax(0, dtype=torch.float64)
h.log_softmax(-1); s.softmax(0); F.cross_entropy(x, k[0]); F.layer_norm(t, (3, 4), x, y, 0.1)
F.layer_norm(t, (4,), None, v); torch.native_layer_norm(x, (4,), v, None, 1e-5); F.layer_norm(bf, (4,))
F.rms_norm(t, (4,), v); F.group_norm(im, 2, v, v * 2); F.group_norm(x, 1); F.instance_norm(im, weight=v)
F.batch_norm(im, v, v.abs(), x[0], None, eps=0.1); F.batch_norm(x, None, None, training=True)
F.local_response_norm(im, 3)
"""

MOVEMENT = """
t.reshape(4, -1); t.flatten(1); t.permute(2, 0, -2); t.transpose(0, 2).contiguous().view(-1); e.reshape(2, 0); s[None]
t[:1].squeeze(); x.squeeze(0); s.squeeze(0); x[:, None].expand(2, -1, 5, -1); x.repeat(2, 1, 2); t.flip(0, -1)
t[-1, 1:, ::3]; x[-9:2]; x[2:1]; t.narrow(2, 1, 2); t.split([1, 3], -1); t.chunk(2, 1); x.unbind(1); x.roll(1, 1)
torch.cat([x, i, e]); torch.cat([x, torch.empty(0)], 1); torch.stack([x, y], -1); t.diagonal(1, 2, 0); x.diagonal(-1)
torch.diag(v); x.tril(-1); b.triu(1); t.unfold(2, 2, 2); x.T.as_strided((2, 2), (3, 2), 1); t[1].as_strided((3,), (2,))
F.pad(x, (1, -1, 0, 2), value=-inf); F.pad(i, (2, 0), value=3); F.pad(im, (2, 1, 0, 3), "reflect")
F.pad(t, (-1, 3), "replicate"); F.pad(t, (1, 2), "circular"); x.slice_scatter(y[:, :2], 1, 0, 4, 2)
x.select_scatter(v, 0, -1); x.diagonal_scatter(v[:3]); x.as_strided_scatter(v, (4,), (3,)); torch.arange(5)
torch.arange(9, 1, -3); torch.arange(0.5, 2, 0.4); torch.linspace(0, 1, 7); torch.eye(2, 3); torch.full_like(i, 2.7)
x.new_ones(2, dtype=torch.bool); torch.zeros(2, 0); torch.tensor([1.0, 2.0, 3.0, 4.0]) + v; x[k]; t[:, k]; x[j[:2]]
t[k // 2, :, k]; t[:, k, k[0]]; im[:, k[0], :, k[:, :1]]; x[b]; t[:, b]; x[b[:, 0]]; b.nonzero(); F.embedding(k, x)
x.index_select(1, k[0]); x.gather(1, k); x.take(k); torch.take_along_dim(x[:2], k, 1); F.one_hot(k, 4)
x.scatter(1, k[:1], y); x.scatter(0, k, 2.0); x.scatter_add(1, k, y)
x.scatter_reduce(1, k, y, "amax", include_self=False); x.scatter_reduce(0, k, y, "mean")
i.scatter_reduce(1, k, i, "mean", include_self=False); x.scatter_reduce(1, k, y, "prod")
x.index_put((k[0], k[1]), v[:3]); x.index_put((k[1],), v, True); x.index_put((b,), v[0])
x.index_add(0, k[1], y, alpha=2); x.index_copy(1, k[0], y[:, :3]); x.index_fill(1, k[1], 7); x.masked_scatter(b, t)
x.masked_select(b); x.repeat_interleave(2, 1); x.repeat_interleave(k[0], 0); torch.bucketize(i, j.sort()[0], right=True)
torch.searchsorted(x.sort()[0], z); F.embedding_bag(k, x)
F.embedding_bag(k.flatten(), x, k[0].sort()[0] // 2, mode="max")
F.embedding_bag(k[1], x, k[0, :2], mode="sum", per_sample_weights=v[:3], padding_idx=0)
F.embedding_bag(k.flatten(), x, i[1, 2] * torch.tensor([0, 2, 3]), mode="sum", include_last_offset=True)
F.embedding_bag(k.flatten(), x, k[0].sort()[0], mode="mean", include_last_offset=True)
F.embedding_bag(k.flatten(), x, k[0].sort()[0], mode="max", include_last_offset=True)
F.embedding_bag(k.flatten(), d, k[0].sort()[0], mode="sum", include_last_offset=True)
F.embedding_bag(k.flatten(), x, k[0].sort()[0], mode="sum", include_last_offset=True, padding_idx=1)
torch.searchsorted(z.sqrt().sort()[0], z); torch.searchsorted(z.log().flatten().sort()[0], z, right=True)
torch.searchsorted(x, y, sorter=x.argsort()); torch.searchsorted(v.sort()[0], 0.1); torch.bucketize(h, e.flatten())
x.triu(i[1, 1].item()); x.tril(i[0, 0].item()); x.tril(i[1, 2].item()); x.triu(i[1, 3].item())
x[: k[0, 1].item()] * v[0].item(); torch.view_as_real(torch.fft.rfft(x, norm="ortho"))
torch.fft.irfft2(torch.fft.rfft2(t) * 2j); torch.fft.fft(x, dim=0).abs(); torch.fft.fft(x).conj().imag
torch.stft(t.flatten(), 8, 4, window=torch.hann_window(8), return_complex=True).abs()
torch.view_as_real(torch.view_as_complex(x.view(3, 2, 2)) * torch.polar(v[:2], v[2:])[None])
"""

IMAGES = """
F.max_pool2d(im, 2); F.max_pool2d(im[0], (3, 2), 2, 1, (1, 2), True, True); F.max_pool1d(t, 3, 2, 1)
F.max_pool3d(vol, 2, 1); F.avg_pool2d(im, 3, 2, 1, ceil_mode=True)
F.avg_pool2d(im, (2, 3), padding=1, count_include_pad=False); F.avg_pool2d(im[0], 2, divisor_override=3)
F.avg_pool1d(t, 3, 2, 1); F.avg_pool3d(vol, 2, ceil_mode=True); F.adaptive_avg_pool2d(im, 1)
F.adaptive_avg_pool2d(im, (5, 2)); F.adaptive_avg_pool2d(im, (3, 7)); F.adaptive_avg_pool1d(t, 3)
F.adaptive_avg_pool3d(vol, 2); F.adaptive_max_pool2d(im.round(), (2, 4), True); F.lp_pool2d(im, 2, 2)
F.max_pool2d(im.sqrt(), 3, 2, 1, return_indices=True); F.adaptive_max_pool2d(im.sqrt(), (2, 4), True)
F.interpolate(im, scale_factor=2); F.interpolate(im, (7, 4)); F.interpolate(t, scale_factor=1.7)
F.interpolate(im, scale_factor=(1.1, 2.1)); F.interpolate(im[:1, :1], scale_factor=(2.1, 30))
F.interpolate(im.contiguous(memory_format=torch.channels_last), scale_factor=(2.1, 30))
F.interpolate(vol.repeat(1, 2, 1, 1, 1).contiguous(memory_format=torch.channels_last_3d), scale_factor=1.15)
F.interpolate(vol, scale_factor=1.15); F.interpolate(t, scale_factor=2.2)
F.interpolate(vol, (2, 5, 3)); F.interpolate(im, (3, 11), mode="nearest-exact")
F.interpolate(im, (8, 1), mode="bilinear"); F.interpolate(t, 7, mode="linear")
F.interpolate(im, scale_factor=(1.1, 1.7), mode="bilinear")
F.interpolate(im, (3, 9), mode="bilinear", align_corners=True)
F.interpolate(im, scale_factor=(1.1, 0.7), mode="bicubic"); F.interpolate(vol, scale_factor=1.5, mode="trilinear")
F.interpolate(im, (2, 8), mode="bilinear", antialias=True); F.interpolate(im, (3, 4), mode="bicubic", antialias=True)
F.grid_sample(im, w[:2], align_corners=False); F.grid_sample(im, w[:2], "bicubic", "reflection", True)
F.grid_sample(im, F.affine_grid(t[:, :2, :3], (2, 4, 3, 3), False), "nearest", "border", False)
"""

FAMILIES = {
    name: [case.strip() for line in cases.strip().splitlines() for case in line.split(";")]
    for name, cases in {
        "arithmetic": ARITHMETIC,
        "products": PRODUCTS,
        "reductions": REDUCTIONS,
        "movement": MOVEMENT,
        "images": IMAGES,
    }.items()
}

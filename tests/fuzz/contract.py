"""Random networks on hostile inputs, compared element by element with float64 and a bound on each element's error.

A sum may be off by 1e-5 of its own terms' magnitudes, besides what its operands were off by. Any other operator may add
a few roundings. Where the reference is not finite, the result must be the same NaN or infinity, and nowhere else.
"""

from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from support.onnx_models import written

import treadle as td

CONTRACT, ROUNDING = 1e-5, 2.0**-22
TARGETS = ("cpu", "cpu --vector-bits=256 --vector-registers=16", "cpu --vector-bits=512 --vector-registers=32")


class Bounded(NamedTuple):
    value: np.ndarray
    slack: np.ndarray

    @classmethod
    def exact(cls, array):
        return cls(array.astype(np.float64), np.zeros(array.shape))

    @property
    def size(self):
        return np.abs(np.where(np.isfinite(self.value), self.value, 0))

    def rounded(self, value, slack):
        return Bounded(value, np.where(np.isfinite(value), slack + ROUNDING * np.abs(value), 0))

    def summed(self, linear, *weights):
        """`linear(x, *weights)` is a sum of products, or of the elements."""
        weights = [weight.astype(np.float64) for weight in weights]
        slack = linear(CONTRACT * self.size + self.slack, *map(np.abs, weights))
        return self.rounded(linear(self.value, *weights), slack)


def assert_within(found, wanted):
    is_finite = np.isfinite(wanted.value)
    np.testing.assert_array_equal(np.where(np.isfinite(found), 0, found), np.where(is_finite, 0, wanted.value))
    excess = np.abs(found[is_finite] - wanted.value[is_finite]) - wanted.slack[is_finite]
    assert not (excess > 0).any(), f"{(excess > 0).sum()} elements are past their bound, by up to {excess.max():.3g}"


def windows(x, side):
    pad = side // 2
    return sliding_window_view(np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)]), (side, side), (2, 3))


def convolve(x, w):
    """NCHW by OIHW, padded to keep the size."""
    return np.tensordot(windows(x, w.shape[-1]), w, ([1, 4, 5], [1, 2, 3])).transpose(0, 3, 1, 2)


class Network:
    """Nodes in ONNX's text syntax, and a function that gives the reference for each tensor."""

    def __init__(self, seed):
        self.rng, self.lines, self.weights = np.random.default_rng(seed), [], {}
        self.references = {"x": lambda known: known["x"], "twin": lambda known: known["twin"]}

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def constant(self, array):
        self.weights[name := f"w{len(self.weights)}"] = array
        return name

    def weight(self, *shape, axis):
        """Its output channels are along `axis`."""
        w = self.rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape) / shape[axis]))
        columns = np.moveaxis(w, axis, -1)
        match self.pick(*["plain"] * 4, "scaled", "dead", "pruned", "equal"):
            case "scaled":
                columns *= np.float32(100) ** self.rng.integers(-1, 2, shape[axis])
            case "dead":
                columns[..., ::3] = 0
            case "pruned":
                w[self.rng.random(shape) < 0.8] = 0
            case "equal":
                w[...] = 0.01
        return w

    def node(self, text, reference, *args):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {text}")
        self.references[name] = lambda known: reference(*(known[arg] for arg in args))
        return name

    def evaluate(self, x):
        known = {"x": Bounded.exact(x), "twin": Bounded.exact(x)}
        with np.errstate(all="ignore"):
            for name, reference in self.references.items():
                known[name] = reference(known)
        return known

    def relu(self, x):
        return self.node(f"Relu({x})", lambda a: Bounded(np.maximum(a.value, 0), a.slack), x)

    def add(self, x, y):
        return self.node(f"Add({x}, {y})", lambda a, b: a.rounded(a.value + b.value, a.slack + b.slack), x, y)

    def cancel(self):
        """`x * x - twin * twin`, of two inputs that are equal."""
        self.lines += ["square = Mul(x, x)", "other = Mul(twin, twin)"]
        return self.node("Sub(square, other)", lambda a: Bounded(a.value**2 - a.value**2, a.slack), "x")

    def mean(self, x, *axes):
        text = f"ReduceMean({x}, {self.constant(list(axes))})"
        return self.node(text, lambda a: a.summed(lambda v: v.mean(axes, keepdims=True)), x)

    def convolution(self, x, channels, filters, side):
        w = self.weight(filters, channels, side, side, axis=0)
        text = f"Conv<pads={[side // 2] * 4}>({x}, {self.constant(w)})"
        return self.node(text, lambda a: a.summed(convolve, w), x)

    def batch_norm(self, x, channels):
        gamma, beta, mean, variance = self.rng.uniform(0.5, 2, (4, channels, 1, 1)).astype(np.float32)
        scale = gamma / np.sqrt(variance.astype(np.float64) + 1e-5)

        def reference(a):
            terms = (a.size + mean) * scale + beta
            return a.rounded((a.value - mean) * scale + beta, a.slack * scale + 2 * ROUNDING * terms)

        names = ", ".join(self.constant(each.ravel()) for each in (gamma, beta, mean, variance))
        return self.node(f"BatchNormalization({x}, {names})", reference, x)

    def pool(self, x):
        text = f"AveragePool<kernel_shape=[3,3], pads=[1,1,1,1], count_include_pad=1>({x})"
        return self.node(text, lambda a: a.summed(lambda v: windows(v, 3).mean((-1, -2))), x)

    def matmul(self, x, depth, width):
        w = self.weight(depth, width, axis=1)
        return self.node(f"MatMul({x}, {self.constant(w)})", lambda a: a.summed(np.matmul, w), x)

    def cumsum(self, x):
        return self.node(f"CumSum({x}, {self.constant(1)})", lambda a: a.summed(lambda v: v.cumsum(1)), x)

    def layer_norm(self, width):
        """Of the input."""

        def reference(a):
            deviation = np.sqrt(a.value.var(-1, keepdims=True) + 1e-5)
            normal = (a.value - a.value.mean(-1, keepdims=True)) / deviation
            shift = CONTRACT * a.size.mean(-1, keepdims=True) / deviation
            return a.rounded(normal, shift + (CONTRACT + shift**2) * np.abs(normal))

        return self.node(f"LayerNormalization(x, {self.constant(np.ones(width, np.float32))})", reference, "x")


def _image_network(net):
    channels = net.pick(32, 64, 64, 72, 128)
    shape, x = (net.pick(1, 2), channels, *net.rng.integers(12, 34, 2).tolist()), "x"
    for side in (3, *(net.pick(1, 3) for _ in range(net.pick(0, 1)))):
        y = net.convolution(x, channels, channels, side)
        y = net.batch_norm(y, channels) if net.pick(True, False) else y
        x = net.pick(lambda y: y, net.relu, lambda y, x=x: net.add(x, y))(y)
    return shape, [x, net.pick(net.pool, lambda x: net.mean(x, 2, 3))(x)]


def _sequence_network(net):
    depth, width = net.pick(768, 1000, 3072, 5000), net.pick(96, 768)
    shape = (net.pick(1, 2), net.pick(1, 33, 128), depth)
    x = net.layer_norm(depth) if net.pick(True, False) else "x"
    siblings = [net.matmul(x, depth, width) for _ in range(net.pick(1, 3))]
    y = net.matmul(net.relu(siblings[0]), width, 48)
    return shape, [*siblings, net.pick(net.cumsum, lambda y: net.mean(y, 1))(y), net.mean("x", net.pick(1, 2))]


def hostile_inputs(rng, shape):
    """Each has one kind of trouble, in single elements, in whole pixels or rows, or in a region."""
    noise = rng.standard_normal(shape, np.float32)
    yield noise
    yield np.full(shape, rng.uniform(0.1, 1), np.float32)
    yield noise * (rng.random(shape) < rng.choice([0.01, 0.1]))
    yield noise * np.exp(3 * rng.standard_normal([n if rng.random() < 0.6 else 1 for n in shape], np.float32))
    for planted in (np.nan, np.inf, -1e9, 1e9, 1e4, 300, 0, 0):
        x = np.maximum(noise, 0) if rng.random() < 0.5 else noise.copy()
        for _ in range(3):
            starts = [rng.integers(n) for n in shape]
            x[tuple(slice(*rng.choice([(at, at + 1), (at, at + 6), (0, n)])) for at, n in zip(starts, shape))] = planted
            x[tuple(starts[:1]) + (slice(None),) * (len(shape) - 3) + tuple(starts[-2:])] = planted
        yield x


def check(seed):
    net = Network(seed)
    shape, outputs = (_sequence_network if seed % 3 == 2 else _image_network)(net)
    outputs.append(net.cancel())
    sizes = ",".join(map(str, shape if net.pick(True, True, False) else (*shape[:-2], "n", shape[-1])))
    results = ", ".join(f"float[{','.join('?' * len(shape))}] {name}" for name in outputs)
    text = f"(float[{sizes}] x, float[{sizes}] twin) => ({results}) {{ {'  '.join(net.lines)} }}"
    model = td.compile(written(text, **net.weights), net.pick(*TARGETS))
    for x in hostile_inputs(net.rng, shape):
        found, wanted = model.run({"x": x, "twin": x.copy()}), net.evaluate(x)
        for name in outputs:
            assert_within(found[name], wanted[name])
    yield "right"
    if any("nn.winograd_conv2d" in kernel.ops for kernel in model.kernels):
        yield "with Winograd"

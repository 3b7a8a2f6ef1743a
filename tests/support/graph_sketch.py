"""Building small graphs by hand, and checking that a pass keeps their meaning."""

from collections import Counter

import numpy as np

from treadle.analysis.verifier import verify
from treadle.interpreter import interpret
from treadle.ir.builder import GraphBuilder
from treadle.ir.expr import as_indices, static
from treadle.ir.graph import Constant, KernelCall, OpCall, TensorType, Value
from treadle.ir.module import Module
from treadle.ops.operator import OPERATORS
from treadle.passes.pipeline import get_pipeline


class Sketch(GraphBuilder):
    """`sketch("add", x, 1.0)` emits a call, credited to a node of its own. Arrays and floats become constants."""

    def __init__(self, seed=0):
        super().__init__()
        self.rng = np.random.default_rng(seed)

    def __call__(self, name, *args, **attrs):
        self.sources = (f"node{len(self.bindings)}",)
        args = [np.float32(arg) if isinstance(arg, float) else arg for arg in args]
        args = [Constant.of(arg) if isinstance(arg, np.ndarray | np.generic) else arg for arg in args]
        results = self.emit_all(OPERATORS[name](*args, **attrs))
        return results[0] if len(results) == 1 else results

    def input(self, *shape, dtype="float32"):
        self.params.append(Value(f"x{len(self.params)}", TensorType(as_indices(shape), dtype)))
        return self.params[-1]

    def weight(self, *shape, low=-1.0):
        return Constant.of(self.rng.uniform(low, 1, shape).astype(np.float32))

    def conv(self, x, filters, size=1, groups=1, bias=True, **attrs):
        weight = self.weight(filters, static(x.shape[1]) // groups, size, size)
        y = self("nn.conv2d", x, weight, padding=size // 2, groups=groups, **attrs)
        return self("add", y, self.weight(filters, 1, 1)) if bias else y

    def dense(self, x, width):
        return self("add", self("matmul", x, self.weight(static(x.shape[-1]), width)), self.weight(width))

    def batch_norm(self, x):
        channels = static(x.shape[1])
        return self("nn.batch_norm", x, *(self.weight(channels) for _ in range(3)), self.weight(channels, low=0.5))

    def graph(self, *outputs):
        return self.finish(outputs, [f"y{i}" for i in range(len(outputs))])


def random_inputs(graph, size=3):
    """Symbolic sizes are all `size`, and integers are 0 or 1."""
    rng = np.random.default_rng(1)
    shapes = [[size if static(each) is None else static(each) for each in param.shape] for param in graph.params]
    return [
        (rng.uniform(-1, 1, shape) if "float" in param.dtype else rng.integers(0, 2, shape)).astype(param.dtype)
        for param, shape in zip(graph.params, shapes)
    ]


def assert_same_answers(graph, mod, inputs=None):
    verify(mod)
    inputs = random_inputs(graph) if inputs is None else inputs
    expected, found = (interpret(each, *inputs) for each in (Module({"main": graph}), mod))
    expected, found = (each if isinstance(each, tuple) else (each,) for each in (expected, found))
    for want, got in zip(expected, found, strict=True):
        scale = np.abs(want[np.isfinite(want)].astype(float)).max(initial=1)
        np.testing.assert_allclose(got, want, rtol=0, atol=1e-4 * scale, strict=True)


def checked(transform, graph, inputs=None):
    """The graph after a pass, which must not have changed its answers."""
    result = transform(graph)
    assert_same_answers(graph, Module({"main": result}), inputs)
    return result


def legalized(graph):
    """The module that the whole pipeline gives, which must not have changed the answers."""
    mod = get_pipeline()(Module({"main": graph}))
    assert_same_answers(graph, mod)
    return mod


def operators(graph):
    return [binding.call.op.name for binding in graph.bindings if isinstance(binding.call, OpCall)]


def kernels(mod):
    """The operators of each kernel in the order in which they run, such as "conv2d add relu"."""
    calls = [binding.call for binding in mod["main"].bindings if isinstance(binding.call, KernelCall)]
    return [" ".join(name.rpartition(".")[2] for name in mod[call.kernel].attrs["fused_ops"]) for call in calls]


def operator_counts(mod):
    return Counter(" ".join(kernels(mod)).split())

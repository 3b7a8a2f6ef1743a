"""An ONNX graph that ONNX Runtime evaluates as it grows, so that every tensor's shape and value are known.

Each tensor also has a bound on its rounding error, found by running its node on inputs that are off by their own
bounds. A node that would magnify the error too much, as `Floor` does beside a whole number, is left out.
"""

from dataclasses import dataclass

import numpy as np
import onnxruntime
from onnx import helper, numpy_helper
from support.random_nodes import Dice

_ROUNDING = {"float16": 1e-3, "float32": 2e-6, "float64": 2e-6}  # ONNX Runtime has float32 constants in float64 kernels
_MOST_ERROR = {"float16": 3e-2, "float32": 1e-3, "float64": 1e-3}
_MOST_ELEMENTS = 600_000
_EXACT = """Abs Ceil Clip Concat DepthToSpace Expand Flatten Floor Gather GatherElements Identity Max MaxPool Min Neg
    Pad ReduceMax ReduceMin Relu Reshape Round Sign Slice SpaceToDepth Split Squeeze Tile TopK Transpose Trilu
    Unsqueeze Where"""

_SCALING = ("Cast", "CastLike", "DequantizeLinear", "Div", "DynamicQuantizeLinear", "Mul")
"""Their rounding error is relative to the result. Any other's may be as large as an operand's."""


class Unfit(Exception):
    """The node is not valid here, or its result cannot be predicted."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """`values` and `errors` have an item for each call. A size that differs between the calls is symbolic."""

    name: str
    values: tuple
    errors: tuple

    @property
    def shape(self):
        """None stands for a symbolic size."""
        return tuple(sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in self.values)))

    @property
    def least(self):
        return tuple(map(min, zip(*(x.shape for x in self.values))))

    @property
    def rank(self):
        return self.values[0].ndim

    @property
    def dtype(self):
        return self.values[0].dtype

    @property
    def info(self):
        sizes = zip(self.shape, *(x.shape for x in self.values))
        shape = ["s" + "_".join(map(str, each)) if size is None else size for size, *each in sizes]
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), shape)


class GrowingGraph(Dice):
    def __init__(self, seed, calls):
        super().__init__(seed)
        self.calls, self.nodes, self.tensors, self.constants = calls, [], {}, {}

    def _record(self, values, errors=None):
        name = f"t{len(self.tensors)}"
        self.tensors[name] = Tensor(name, tuple(values), errors or (0.0,) * self.calls)
        return self.tensors[name]

    def input(self, values):
        return self._record(np.asarray(value) for value in values)

    def constant(self, value, dtype=None):
        tensor = self.input([np.asarray(value, dtype)] * self.calls)
        self.constants[tensor.name] = numpy_helper.from_array(tensor.values[0], tensor.name)
        return tensor

    def node(self, op, *inputs, results=1, **attributes):
        """An input is a tensor, None if it is left out, or else the integers of a constant."""
        inputs = [x if isinstance(x, Tensor | None) else self.constant(x, "int64") for x in inputs]
        names = [f"t{len(self.tensors) + offset}" for offset in range(results)]
        node = helper.make_node(op, [x.name if x else "" for x in inputs], names, **attributes)
        given = list(dict.fromkeys(filter(None, inputs)))
        try:
            session = _session(_model([node], [x.info for x in given], names, []))
            calls = [list(self._evaluate(session, given, call, op)) for call in range(self.calls)]
        except Exception as error:
            raise Unfit from error
        self.nodes.append(node)
        made = [self._record(*zip(*result)) for result in zip(*calls)]
        return made[0] if results == 1 else made

    def _evaluate(self, session, inputs, call, op):
        feeds = {x.name: x.values[call] for x in inputs}
        results = session.run(None, feeds)
        if any(x.size > _MOST_ELEMENTS or x.ndim > 6 or not np.isfinite(x).all() for x in results):
            raise Unfit
        noise = {x.name: self._noise(x.values[call], x.errors[call]) for x in inputs if x.errors[call]}
        shaken = [
            session.run(None, feeds | {name: np.asarray(feeds[name] + sign * x) for name, x in noise.items()})
            for sign in ((1, -1) if noise else ())
        ]
        for result, *others in zip(results, *shaken):
            scale = float(np.abs(result.astype(float)).max(initial=0))
            error = np.max([np.abs(other.astype(float) - result).max(initial=0) for other in others], initial=0)
            if result.dtype.kind == "f" and op not in _EXACT.split():
                terms = [result] if op in _SCALING else [*feeds.values(), result]
                largest = max(float(np.abs(x).max(initial=0)) for x in terms if x.dtype.kind == "f")
                error += _ROUNDING[result.dtype.name] * largest
            if not error <= _MOST_ERROR.get(result.dtype.name, 0) * scale or (
                scale > 1e4 and op not in ("MatMulInteger", "CastLike")
            ):
                raise Unfit
            yield result, float(error)

    def _noise(self, like, size):
        noise = self.rng.random(like.shape, "float32") - 0.5
        return ((noise + np.copysign(0.5, noise)) * size).astype(like.dtype)

    def cut(self, outputs, given=()):
        """The nodes that compute `outputs` from the inputs and the tensors `given`, and the names that they need."""
        wanted, nodes = set(outputs), []
        for node in reversed(self.nodes):
            if not wanted.isdisjoint(node.output) and set(given).isdisjoint(node.output):
                nodes.insert(0, node)
                wanted.update(filter(None, node.input))
        wanted -= {name for node in nodes for name in node.output}
        return nodes, [name for name in self.tensors if name in wanted]

    def model(self, nodes, sources, outputs):
        inputs = [self.tensors[name].info for name in sources if name not in self.constants]
        return _model(nodes, inputs, outputs, [self.constants[name] for name in sources if name in self.constants])


def _model(nodes, inputs, outputs, initializers):
    graph = helper.make_graph(nodes, "g", inputs, list(map(helper.make_empty_tensor_value_info, outputs)), initializers)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _session(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    return onnxruntime.InferenceSession(model.SerializeToString(), options, enable_fallback=False)

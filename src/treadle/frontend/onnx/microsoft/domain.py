"""What the converters of this domain share: applying a standard operator, and reading the usual kinds of input."""

from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any

from onnx import helper

from treadle import dtype as dt
from treadle.errors import ModelError, UnsupportedError
from treadle.frontend.builder.branching import Arm, choose
from treadle.frontend.builder.folding import scalar
from treadle.frontend.onnx.node import Node
from treadle.ir.expr import ONE, Expr
from treadle.ir.graph import Value

DOMAIN = "com.microsoft"
WINDOW = {"auto_pad": str, "kernel_shape": list[int], "pads": list[int], "strides": list[int]}
CONVOLUTION = {**WINDOW, "dilations": list[int], "group": int}


def standard_results(
    node: Node, op_type: str, inputs: Sequence[Value | None], count: int, opset: int = 21, **attributes: Any
) -> list[Value]:
    """The results of one of ONNX's operators, credited to `node`. The model's own opset may be too old for it."""
    names = ["" if x is None else f"input{place}" for place, x in enumerate(inputs)]
    outputs, source = [f"output{place}" for place in range(count)], node.graph.builder.sources[0]
    present = {name: value for name, value in attributes.items() if value not in (None, [])}
    scope = replace(node.scope, graph=node.graph, opset=opset, values=ChainMap(dict(zip(names, inputs))), alias=source)
    return scope.convert([helper.make_node(op_type, names, outputs, source, **present)], outputs)


def standard(node: Node, op_type: str, *inputs: Value | None, **attributes: Any) -> Value:
    return standard_results(node, op_type, inputs, 1, **attributes)[0]


def given(node: Node, names: Iterable[str]) -> dict[str, Any]:
    """Attributes to pass on to a standard operator."""
    return {name: node.attribute(name) for name in names}


def refuse_inputs(node: Node, first: int) -> None:
    """Those from this position on."""
    if unknown := [place for place in range(first, node.input_count) if node.has_input(place)]:
        raise UnsupportedError(f"its input {node.input_name(unknown[0])} is not supported")


def of_rank(node: Node, place: int, *ranks: int) -> Value:
    if len((x := node.input(place)).shape) not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ModelError(f"its input {node.input_name(place)} must have rank {wanted}, not shape {list(x.shape)}")
    return x


def widened(node: Node, x: Value) -> Value:
    """A fused operator rounds to half precision once, at its end."""
    if x.dtype not in dt.FLOATS:
        raise ModelError(f"it works on floats, not on {x.dtype}")
    return node.graph.cast(x, dt.accumulator(x.dtype))


def vector(node: Node, place: int, x: Value, axis: int = -1) -> Value:
    """An input with an element for each index along an axis of `x`, in the type of `x`."""
    if not x.shape:
        raise ModelError(f"a tensor of rank 0 has no axis for its input {node.input_name(place)}")
    return node.graph.cast(node.graph.shaped(of_rank(node, place, 1), [x.shape[axis]]), x.dtype)


def with_bias(node: Node, x: Value, place: int) -> Value:
    """`x` plus an input along its last axis, if that is given."""
    return node.emit("add", x, vector(node, place, x)) if node.has_input(place) else x


def strict_index(node: Node, x: Value, size: Expr) -> Value:
    """A negative one would count from the end. As `size` it is refused when it is used."""
    if x.dtype not in dt.INTEGERS:
        raise ModelError(f"its indices must be integers, not {x.dtype}")
    x = node.graph.cast(x, dt.INDEX)
    return node.emit("where", node.emit("less", x, scalar(0, dt.INDEX)), node.graph.scalar(size), x)


def one_token_apart(node: Node, length: Expr, attend: Callable[[Node, Expr], Value]) -> Value:
    """`attend(node, length)`, with a branch for a length of 1, which would leave idle the lanes that hold queries."""

    def arm(count: Expr) -> Arm:
        return (region := node.graph.region()), [attend(node.within(region), count)]

    def arms() -> list[Arm]:
        return [arm(ONE), arm(length)]

    return choose(node.graph, length == 1, arms(), arms)[0] if length.vars else attend(node, length)


def channels_first(node: Node, x: Value) -> Value:
    """The layout pass cancels this against the permutation that it puts before a convolution or a pool."""
    if len(x.shape) < 3:
        raise ModelError(f"a tensor of shape {list(x.shape)} has no axes between the batch and the channels")
    return node.graph.moved(x, len(x.shape) - 1, 1)


def channels_last(node: Node, x: Value) -> Value:
    return node.graph.moved(x, 1, len(x.shape) - 1)

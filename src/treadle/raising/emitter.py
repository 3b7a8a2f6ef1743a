"""Collecting the operator calls of a raised graph. A call is made once, and rearrangements in a row become one."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from treadle import dtype as dt
from treadle.arith.analyzer import equal, simplify
from treadle.ir.builder import GraphBuilder
from treadle.ir.expr import ONE, ZERO, Const, Expr, as_index, static
from treadle.ir.graph import Constant, OpCall, TensorType, Value
from treadle.ops.operator import OPERATORS

FOLDS = ("sum", "prod", "max", "min", "mean")


def same_shape(a: Sequence[Expr], b: Sequence[Expr]) -> bool:
    return len(a) == len(b) and all(map(equal, a, b))


def sizes(values: Sequence[Expr | int]) -> tuple[Expr | int, ...]:
    """Sizes as an attribute holds them: numbers where they are static."""
    simple = (simplify(as_index(value)) for value in values)
    return tuple(size.value if isinstance(size, Const) else size for size in simple)


def number(value: Value) -> Any:
    """The element of a constant that has just one; otherwise None."""
    return value.numpy().item() if isinstance(value, Constant) and value.type.size is ONE else None


class Emitter(GraphBuilder):
    """A guess that comes to nothing may leave calls behind. No output needs them, so they are dropped in the end."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Hashable, Value] = {}
        self._calls: dict[Value, OpCall] = {}

    def call(self, op: str, *args: Any, **attrs: Any) -> Value:
        operator = OPERATORS[op]
        call = operator(args, **attrs) if operator.variadic else operator(*args, **attrs)
        key = op, args, tuple(call.attrs.values()), repr(call.attrs)  # 0.0 == -0.0, and two sizes may share a name
        if key not in self._results:
            result = self._results[key] = self.emit(call)
            self._calls[result] = call
        return self._results[key]

    def made_by(self, value: Value, *ops: str) -> OpCall | None:
        """The call that gives the value, if it is of one of these operators."""
        call = self._calls.get(value)
        return call if call and call.op.name in ops else None

    def scalar(self, constant: Const) -> Value:
        if constant not in self._results:
            self._results[constant] = Constant.of(np.array(constant.value, dt.to_numpy(constant.dtype)))
        return self._results[constant]

    def unshaped(self, value: Value) -> Value:
        """What the value is a reshape of, or else itself."""
        call = self.made_by(value, "reshape")
        return call.args[0] if call else value

    def unpadded(self, value: Value, least_rank: int = 0) -> Value:
        """The value without leading dimensions of 1 that a reshape gave it, which broadcasting would give anyway."""
        source = self.unshaped(value)
        added = len(value.shape) - len(source.shape)
        is_suffix = len(source.shape) >= least_rank and same_shape((ONE,) * added + source.shape, value.shape)
        return source if is_suffix else value

    def reshape(self, value: Value, shape: Sequence[Expr]) -> Value:
        for candidate in (value, value := self.unshaped(value)):
            if same_shape(candidate.shape, shape):
                return candidate
        wanted = TensorType(tuple(map(simplify, shape)), value.dtype)
        if isinstance(value, Constant) and wanted.static_shape is not None:
            return Constant.of(value.numpy().reshape(wanted.static_shape))
        if call := self.made_by(value, *FOLDS):
            attrs = {**call.attrs, "keepdims": not call.attrs["keepdims"]}
            if same_shape((other := self.call(call.op.name, *call.args, **attrs)).shape, shape):
                return other
        return self.call("reshape", value, shape=sizes(shape))

    def permute(self, value: Value, order: Sequence[int]) -> Value:
        if call := self.made_by(value, "permute_dims"):
            value, order = call.args[0], [call.attrs["axes"][axis] for axis in order]
        if isinstance(value, Constant):
            return Constant.of(value.numpy().transpose(order))
        return value if list(order) == sorted(order) else self.call("permute_dims", value, axes=tuple(order))

    def slice(self, value: Value, walks: dict[int, tuple[Expr, int, Expr]]) -> Value:
        """Along each axis given: from its start, by its step, that many elements. All must exist."""
        cut = {
            axis: (start, start + (count - 1) * step + (1 if step > 0 else -1), step)
            for axis, (start, step, count) in walks.items()
            if not (step == 1 and equal(start, ZERO) and equal(count, value.shape[axis]))
        }
        if not cut:
            return value
        begin, end, strides = (sizes(each) for each in zip(*cut.values()))
        is_plain = all(static(value.shape[axis]) for axis in cut) and all(isinstance(x, int) and x >= 0 for x in end)
        return self.call(
            "strided_slice", value, axes=tuple(cut), begin=begin, end=end, strides=strides, assume_inbound=not is_plain
        )

    def pad(self, value: Value, widths: Sequence[Expr], fill: Const) -> Value:
        if (call := self.made_by(value, "nn.pad")) and Const(call.attrs["pad_value"], fill.dtype) is fill:
            value, widths = call.args[0], [new + old for new, old in zip(widths, call.attrs["pad_width"])]
        if all(equal(width, ZERO) for width in widths):
            return value
        return self.call("nn.pad", value, pad_width=sizes(widths), pad_value=fill.value)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        def pieces(part: Value) -> Sequence[Value]:
            call = self.made_by(part, "concat")
            return call.args if call and call.attrs["axis"] == axis else (part,)

        return self.call("concat", *(piece for part in parts for piece in pieces(part)), axis=axis)

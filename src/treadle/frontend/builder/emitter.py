"""Adding operators to the imported graph: folding what is known, and requiring what cannot be proved of sizes."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterator, Sequence
from typing import Any

from treadle import dtype as dt
from treadle.arith.analyzer import equal, simplify
from treadle.errors import ScriptError, UnsupportedError
from treadle.frontend.builder.containers import Container
from treadle.frontend.builder.data import Data, is_from_data
from treadle.frontend.builder.folding import Sizes, fold
from treadle.frontend.builder.stretching import may_stretch
from treadle.ir.builder import GraphBuilder
from treadle.ir.expr import FALSE, ONE, TRUE, Const, Expr, Var, as_expr, as_index, product, select
from treadle.ir.graph import Constant, Graph, OpCall, OpKind, SizeCall, Value
from treadle.ir.stmt import PrimFunc
from treadle.ir.visit import subexpressions
from treadle.ops.axes import with_item
from treadle.ops.operator import OPERATORS
from treadle.ops.reshaping import resolve_shape


class NotConstant(UnsupportedError):
    """An operator needs a tensor at import, but its elements follow from the model's `inputs`, given by name."""

    def __init__(self, message: str, inputs: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.inputs = inputs


def _plain(attribute: Any) -> Any:
    """An attribute with Python's numbers for constant sizes, so that equal attributes compare and hash alike."""
    if isinstance(attribute, tuple | list):
        return tuple(map(_plain, attribute))
    if isinstance(attribute, Expr) and isinstance(attribute := simplify(attribute), Const):
        return attribute.value
    return attribute


def _complexity(size: Expr) -> tuple[int, int]:
    return len(subexpressions(size)) if size.vars else 0, max((var.serial for var in size.vars), default=0)


def as_text(anything: object) -> str:
    """Braces in a message stand for values."""
    return str(anything).replace("{", "(").replace("}", ")")


class Emitter:
    """Wraps a `GraphBuilder`. Sizes that cannot fit are a `ScriptError`, as they are in an operator's shape rule.

    One with an `outer` builds an open region, which may read the tensors and sizes of that. `kernels` are the
    functions that the graph calls by name.
    """

    def __init__(self, params: Sequence[Value], outer: Emitter | None = None) -> None:
        self.builder, self._outer = GraphBuilder(params), outer
        self.builder.sources = outer.builder.sources if outer else ()
        self.input_sizes: set[Var] = {var for param in params for size in param.shape for var in size.vars}
        self.kernels: dict[str, PrimFunc] = outer.kernels if outer else {}
        self._data: Data = Data(self, outer._data if outer else None)
        self._materialized: ChainMap[Value, Value] = outer._materialized.new_child() if outer else ChainMap()
        self._facts: ChainMap[Expr, None] = outer._facts.new_child() if outer else ChainMap()
        self._sizes_seen: set[Expr] = set()
        self._reshaped: dict[Value, Constant] = outer._reshaped if outer else {}

    def emit(self, name: str, *args: Any, **attrs: Any) -> Value:
        """The result of the operator `R.<name>`."""
        op = OPERATORS[name]
        if op.kind is OpKind.ELEMENTWISE and len(args) > 1:
            args = self.broadcastable(args)
        call = op(*args, **{key: _plain(value) for key, value in attrs.items()})
        result = fold(op, call)
        if result is None:
            (result,) = self._bind(call)
            if result.dtype not in dt.FLOATS or name == "concat":
                self._data.producers[result] = call
            if op.kind is OpKind.RESHAPE and (constant := self.constant_behind(call.args[0])):
                self._reshaped[result] = constant
        elif isinstance(result, Sizes) and result.dtype == "int32":
            low, high = dt.limits("int32")
            for size in result.elements:
                self.require((low <= size) & (size <= high), "the size {0} does not fit in int32", size)
        return result

    def emit_all(self, name: str, *args: Any, **attrs: Any) -> tuple[Value, ...]:
        """The results of an operator that has several."""
        return self._bind(OPERATORS[name](*args, **{key: _plain(value) for key, value in attrs.items()}))

    def _bind(self, call: OpCall) -> tuple[Value, ...]:
        call = OpCall(call.op, tuple(map(self.materialize, call.args)), call.attrs)
        results = self.builder.emit_all(call, f"{self.builder.sources[0]}.{call.op.name}")
        for size in (size for result in results for size in result.shape):
            if size not in self._sizes_seen:
                self._sizes_seen.add(size)
                self.require(size >= 0, "the inputs are too small: a dimension would be {0}", size)
        return results

    def materialize(self, value: Value) -> Value:
        """`value` as a tensor that exists when the model runs."""
        if isinstance(value, Container):
            raise UnsupportedError(f"{value.name!r} is a sequence or an empty optional, but must be a tensor here")
        if not isinstance(value, Sizes):
            return value
        if value not in self._materialized:
            sizes = _plain([element.astype(dt.INDEX) for element in value.elements])
            (vector,) = self._bind(OPERATORS["shape_to_tensor"](sizes))
            tensor = self._materialized[value] = self.cast(self.reshape(vector, value.shape), value.dtype)
            tensor.name = value.name
        return self._materialized[value]

    def region(self) -> Emitter:
        return Emitter((), self)

    def finish(self, outputs: Sequence[Value]) -> Graph:
        """The open region that gives these tensors."""
        tensors = list(map(self.materialize, outputs))
        return self.builder.finish(tensors, [tensor.name for tensor in tensors])

    def own_sizes(self) -> set[Var]:
        """The sizes that it has bound from data."""
        return {binding.call.size for binding in self.builder.bindings if isinstance(binding.call, SizeCall)}

    def integers(self, value: Value) -> list[Expr] | None:
        """The elements of a small integer or boolean tensor. Any that hold data go through `size` or `scalar`."""
        return self._data.integers(value)

    def constant_behind(self, value: Value) -> Constant | None:
        """The constant that `value` is, in any shape."""
        return value if isinstance(value, Constant) else self._reshaped.get(value)

    def parts(self, value: Value) -> Sequence[Value]:
        """The tensors that were joined to make `value`, or else itself. Some may be constants though it is not."""
        call = self._data.producers.get(value)
        return call.args if call and call.op.name == "concat" else [value]

    def scalar(self, expr: Any) -> Value:
        """An integer or boolean expression as a tensor with no dimensions."""
        return self._data.scalar(as_expr(expr))

    def size(self, expr: Any) -> Expr:
        """An integer expression as a size. If it holds data, the running model refuses a negative value."""
        return self._data.size(as_index(expr), f"{self.builder.sources[0]}_size")

    def size_from(self, tensor: Value) -> Expr:
        """The size that is the one element of an integer tensor."""
        return self.size(*self.integers(self.reshape(tensor, ())) or ())

    def _levels(self) -> Iterator[Emitter]:
        level: Emitter | None = self
        while level:
            yield level
            level = level._outer

    def inputs_behind(self, value: Value) -> list[str]:
        """The model's inputs whose elements `value` is computed from. None are named if a loop's state is behind it."""
        behind: set[Value | Var] = {value, *_sizes_in(value)}
        for level in self._levels():
            for binding in reversed(level.builder.bindings):
                call = binding.call
                if not behind.isdisjoint([call.size] if isinstance(call, SizeCall) else binding.results):
                    behind.update(call.args, *map(_sizes_in, (*call.args, *binding.results)))
            found = [param.name for param in level.builder.params if param in behind]
            if found and level._outer:
                return []
        return found

    def require(self, condition: Expr, message: str, *values: Expr) -> None:
        """Checks a condition on sizes now if that is possible, and otherwise at each call."""
        condition = simplify(condition)
        if condition is FALSE:
            raise ScriptError(message.format(*values))
        if any(map(is_from_data, values)):
            message, values = message.format(*map(as_text, values)), ()
        if is_from_data(condition):
            condition = self.size(condition.astype(dt.INDEX)) == 1
        if condition is not TRUE and condition not in self._facts:
            self._facts[condition] = None
            self.builder.require(condition, f"at node {as_text(self.builder.sources[0])!r}, {message}", *values)

    def agree(self, a: Expr, b: Expr) -> Expr:
        """The simpler of two sizes that have to be equal."""
        simpler, other = sorted((a, b), key=_complexity)
        if not equal(a, b):
            self._require_match(other == simpler, other, simpler, "")
        return simpler

    def _require_match(self, condition: Expr, a: Expr, b: Expr, unless: str) -> None:
        symbols = as_text(f" ({a} and {b})") if a.vars else ""
        self.require(condition, f"the sizes {{0}} and {{1}} must be equal{symbols}{unless}", a, b)

    def _broadcast(self, a: Expr, b: Expr) -> Expr:
        simpler, other = sorted((a, b), key=_complexity)
        stretchy = [size for size, to in ((other, simpler), (simpler, other)) if may_stretch(size, to, self._facts)]
        if not stretchy:
            return self.agree(a, b)
        condition = (other == simpler) | (stretchy[0] == 1) | (stretchy[-1] == 1)
        which = "one of them" if len(stretchy) == 2 else "the first" if stretchy[0] is other else "the second"
        self._require_match(condition, other, simpler, f", or {which} 1")
        return select(simpler == 1, other, simpler) if len(stretchy) == 2 else a if stretchy[0] is b else b

    def common_shape(self, *shapes: Sequence[Expr]) -> list[Expr]:
        """The shape that all broadcast to."""
        common: list[Expr] = [ONE] * max(map(len, shapes))
        for shape in shapes:
            for axis, size in enumerate(shape, len(common) - len(shape)):
                if size is ONE or common[axis] is ONE or size is common[axis]:
                    common[axis] = common[axis] if size is ONE else size
                elif not (size.vars or common[axis].vars):
                    raise ScriptError(f"shapes {' and '.join(str(list(each)) for each in shapes)} do not broadcast")
                else:
                    common[axis] = self._broadcast(common[axis], size)
        return common

    def conform(self, x: Value, common: Sequence[Expr]) -> Value:
        """`x`, with each size but a constant 1 as it is in the `common_shape` that it was part of."""
        shape = [ONE if old is ONE else new for old, new in zip(x.shape[::-1], common[::-1])][::-1]
        stretched = [old is not new and may_stretch(old, new, self._facts) for old, new in zip(x.shape, shape)]
        for old, new, stretches in zip(x.shape, shape, stretched):
            if old is not new and not stretches:
                self.agree(old, new)
        x = self.respell(x, [old if stretches else new for old, new, stretches in zip(x.shape, shape, stretched)])
        return self.emit("stretch", x, shape=shape) if any(stretched) else x

    def broadcastable(self, values: Sequence[Value]) -> tuple[Value, ...]:
        common = self.common_shape(*(x.shape for x in values))
        return tuple(self.conform(x, common) for x in values)

    def respell(self, x: Value, shape: Sequence[Any]) -> Value:
        """`x` in a shape that is already known or required to hold as many elements."""
        if len(shape) == len(x.shape) and all(as_index(new) is old for new, old in zip(shape, x.shape)):
            return x
        return self.emit("reshape", x, shape=shape)

    def shaped(self, x: Value, shape: Sequence[Expr]) -> Value:
        """`x`, which has to have this shape, with its sizes spelled so."""
        if len(shape) != len(x.shape):
            raise ScriptError(f"the shapes {list(x.shape)} and {list(shape)} must be the same")
        for old, new in zip(x.shape, shape):
            self.agree(old, new)
        return self.respell(x, shape)

    def reshape(self, x: Value, shape: Sequence[Any]) -> Value:
        sizes = resolve_shape(x.shape, shape)
        result, have, want = self.respell(x, sizes), product(x.shape), product(sizes)
        self.require(have == want, "a tensor of {0} elements cannot be reshaped to {1}", have, want)
        return result

    def cast(self, x: Value, dtype: str) -> Value:
        return x if x.dtype == dtype else self.emit("astype", x, dtype=dtype)

    def concat(self, parts: Sequence[Value], axis: int) -> Value:
        shape = list(parts[0].shape)
        if any(len(part.shape) != len(shape) for part in parts):
            raise ScriptError(f"it cannot join shapes {' and '.join(str(list(part.shape)) for part in parts)}")
        for part in parts:
            shape = [size if each == axis else self.agree(size, part.shape[each]) for each, size in enumerate(shape)]
        parts = [self.respell(part, with_item(shape, axis, part.shape[axis])) for part in parts]
        return parts[0] if len(parts) == 1 else self.emit("concat", parts, axis=axis)

    def cut(self, x: Value, axis: int, start: Any, stop: Any) -> Value:
        """A stretch of one axis, between sizes that are known or required to lie within it."""
        return self.emit("strided_slice", x, axes=[axis], begin=[start], end=[stop], assume_inbound=True)

    def moved(self, x: Value, source: int, destination: int) -> Value:
        """`numpy.moveaxis`, for axes counted from the front."""
        order = [axis for axis in range(len(x.shape)) if axis != source]
        order.insert(destination, source)
        return x if source == destination else self.emit("permute_dims", x, axes=order)


def _sizes_in(value: Value) -> set[Var]:
    return {var for each in (*value.shape, *(value.elements if isinstance(value, Sizes) else ())) for var in each.vars}

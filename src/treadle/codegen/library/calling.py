"""The function that checks a C caller's tensors and runs the model: in LLVM IR, what `runtime.program` does."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from treadle import dtype as dt
from treadle.codegen.llvm.builder import NO, Value, integer
from treadle.codegen.llvm.frame import CONTEXT, Frame
from treadle.codegen.llvm.unit import Unit
from treadle.runtime.abi import symbol
from treadle.runtime.signature import Dimension, Parameter, Signature
from treadle.target import Target

_DATA, _BYTES, _RANK, _SHAPE = _TENSOR = range(4)
"""The slots of the header's tensor."""
_INPUTS, _OUTPUTS, _TABLES, _NULL = (Value(name, "ptr") for name in ("%inputs", "%outputs", "%tables", "null"))
_TURN = Value("%turn", "i64")


@dataclass(frozen=True)
class Variant:
    """A model's code for one target. Its symbols have been given a `prefix`, and `weights` are its arrays' symbols."""

    prefix: str
    target: Target
    signature: Signature
    labels: Sequence[str]
    weights: Sequence[str]


@dataclass(frozen=True)
class Tables:
    """What follows an instance: its table of blocks, and then two shapes for each output.

    The blocks are the model's own, then the `arena`, and then two for each output.
    """

    arena: int
    ranks: tuple[int, ...]

    @staticmethod
    def of(variants: Sequence[Variant]) -> Tables:
        ranks = tuple(len(output.shape) for output in variants[0].signature.outputs)
        return Tables(max(variant.signature.blocks for variant in variants), ranks)

    @property
    def block_count(self) -> int:
        return self.first_block(len(self.ranks))

    @property
    def bytes(self) -> int:
        return 8 * self.first_shape_slot(len(self.ranks))

    def first_block(self, output: int) -> int:
        return self.arena + 1 + 2 * output

    def first_shape_slot(self, output: int) -> int:
        return 2 * self.block_count + 2 * sum(self.ranks[:output])


def define_run(unit: Unit, variant: Variant, tables: Tables) -> Value:
    """Defines `i32 (context, inputs, outputs, tables, turn)`, which fails as generated code does, and returns it."""
    signature, frame = variant.signature, Frame(unit, f"{variant.prefix}run", integer(0))
    main, measure = (f"@{variant.prefix}{symbol(name)}" for name in (signature.name, signature.measure))
    _Run(frame, variant, tables).emit(main, measure)
    header = f"define internal i32 @{frame.name}({CONTEXT}, {_INPUTS}, {_OUTPUTS}, {_TABLES}, {_TURN}) nounwind"
    unit.definitions.append(frame.out.finish(header))
    unit.definitions += (f"declare i32 {name}(ptr, ptr, ptr)" for name in (main, measure))
    unit.definitions += (f"@{name} = external constant i8" for name in variant.weights)
    return Value(f"@{frame.name}", "ptr")


class _Run:
    def __init__(self, frame: Frame, variant: Variant, tables: Tables) -> None:
        self._frame, self._out, self._variant, self._tables = frame, frame.out, variant, tables
        self._sizes: dict[str, tuple[Value, str]] = {}
        self._result = frame.out.stack(8)

    def emit(self, main: str, measure: str) -> None:
        frame, out, signature = self._frame, self._out, self._variant.signature
        for tensors, parameters in ((_INPUTS, signature.inputs), (_OUTPUTS, signature.outputs)):
            if parameters:
                self._refuse(out.binary("icmp eq", tensors, _NULL), f"the array of {tensors.name[1:]} is NULL")
        inputs = [self._input(position, parameter) for position, parameter in enumerate(signature.inputs)]
        implicit = [self._size(name) for name in signature.implicit]

        measured = out.stack(8 * (1 + len(signature.computed)))
        self._call(measure, _NULL, frame.slots([measured, *implicit]))
        for index, name in enumerate(signature.computed, 1):
            self._bind(name, frame.slot(measured, index, "i64"), "the other dimensions")
        self._call("@allocate.arena", integer(self._tables.arena), frame.slot(measured, 0, "i64"), self._result)
        arena = frame.slot(self._result, 0, "ptr")

        # In place of an output whose shape comes from data, the model takes an array in which to report it.
        passed, tensors_out, kept = [], {}, {}
        sources = {output - len(inputs): source for source, output in signature.updates}
        for position, output in enumerate(signature.outputs):
            if position in sources:
                kept[position] = self._is_last_output(position, output, inputs, sources[position])
            if not output.is_from_data:
                shape = list(map(self._size, output.shape))
                tensors_out[position] = self._output(position, output, shape, kept.get(position, NO))
            passed.append(
                out.stack(8 * (1 + len(output.shape))) if output.is_from_data else tensors_out[position][_DATA]
            )
        seeds = [self._fresh_seed()] if signature.takes_seed else []
        weights = [Value(f"@{name}", "ptr") for name in self._variant.weights]
        self._call(main, arena, frame.slots([*inputs, *passed, *seeds, *weights, *implicit]))
        for position, is_kept in kept.items():
            with out.when(is_kept):
                self._swap_blocks(position)
        for position, (output, report) in enumerate(zip(signature.outputs, passed)):
            if output.is_from_data:
                offset, *shape = (frame.slot(report, index, "i64") for index in range(1 + len(output.shape)))
                data, size, *_ = tensors_out[position] = self._output(position, output, shape)
                out.line(f"call void @llvm.memcpy.p0.p0.i64({data}, {out.offset(arena, 'i8', offset)}, {size}, i1 0)")
        for position, tensor in tensors_out.items():
            for slot, value in enumerate(tensor):
                frame.set_slot(_OUTPUTS, position * len(_TENSOR) + slot, value)

    def _input(self, position: int, parameter: Parameter) -> Value:
        """Checks an input and binds its sizes. Returns the address of its data."""
        frame, out, name, rank = self._frame, self._out, repr(parameter.name), len(parameter.shape)
        data, size, given_rank, shape_at = (
            frame.slot(_INPUTS, position * len(_TENSOR) + slot, "ptr" if slot in (_DATA, _SHAPE) else "i64")
            for slot in _TENSOR
        )
        self._require_equal(given_rank, integer(rank), f"{name} has rank {{0}}, but must have {{1}}")
        if rank:
            self._refuse(out.binary("icmp eq", shape_at, _NULL), f"the shape of {name} is NULL")
        shape = [frame.slot(shape_at, axis, "i64") for axis in range(rank)]
        for axis, (dimension, extent) in enumerate(zip(parameter.shape, shape)):
            place = f"axis {axis} of {name}"
            if isinstance(dimension, int):
                self._require_equal(extent, integer(dimension), f"{place} is {{0}}, but must be {{1}}")
            else:
                self._refuse(out.binary("icmp slt", extent, integer(0)), f"{place} cannot be {{0}}", extent)
                self._bind(dimension, extent, place)
        wrong_size = f"{name} has {{0}} bytes, but {parameter.dtype} of its shape has {{1}}"
        self._require_equal(size, self._bytes(parameter, shape), wrong_size)
        is_missing = out.binary("and", out.binary("icmp eq", data, _NULL), out.binary("icmp ne", size, integer(0)))
        self._refuse(is_missing, f"the data of {name} is NULL")
        item = dt.itemsize(parameter.dtype)
        odd_bytes = out.binary("and", out.convert("ptrtoint", data, "i64"), integer(item - 1))
        self._require_equal(odd_bytes, integer(0), f"the data of {name} must be aligned to {item} bytes")
        return data

    def _fresh_seed(self) -> Value:
        seed = self._out.stack(8)
        status = self._out.effect(f"call i32 @getentropy({seed}, i64 8)", "i32")
        self._refuse(self._out.binary("icmp ne", status, Value("0", "i32")), "the system gives no random seed")
        return seed

    def _output(self, position: int, parameter: Parameter, shape: Sequence[Value], is_kept: Value = NO) -> list[Value]:
        """Finds this turn's room for an output, or the last turn's if it `is_kept`. Returns the slots of its tensor."""
        frame, out, size, rank = self._frame, self._out, self._bytes(parameter, shape), integer(len(shape))
        block = out.binary("add", integer(self._tables.first_block(position)), _TURN)
        frame.call_runtime("allocate", block, out.select(is_kept, integer(0), size), self._result)
        data = out.select(is_kept, self._last_block(position), frame.slot(self._result, 0, "ptr"))
        first = out.binary("add", integer(self._tables.first_shape_slot(position)), out.binary("mul", _TURN, rank))
        shape_at = out.offset(_TABLES, "i64", first)
        for axis, extent in enumerate(shape):
            frame.set_slot(shape_at, axis, extent)
        return [data, size, rank, shape_at]

    def _is_last_output(self, position: int, parameter: Parameter, inputs: Sequence[Value], source: int) -> Value:
        """Whether the input that an output updates is that output of the last run, and no other input is in it."""
        out, start = self._out, self._last_block(position)
        end = out.offset(start, "i8", self._bytes(parameter, list(map(self._size, parameter.shape))))
        result = out.binary("icmp eq", inputs[source], start)
        for data in (*inputs[:source], *inputs[source + 1 :]):
            is_outside = out.binary("or", out.binary("icmp ult", data, start), out.binary("icmp uge", data, end))
            result = out.binary("and", result, is_outside)
        return result

    def _last_block(self, position: int) -> Value:
        out = self._out
        block = out.binary("sub", integer(self._tables.first_block(position) + 1), _TURN)
        return self._frame.slot(out.offset(_TABLES, "[2 x i64]", block), 0, "ptr")

    def _swap_blocks(self, position: int) -> None:
        """What was updated in place is then this turn's."""
        first = 2 * self._tables.first_block(position)
        slots = [self._frame.slot(_TABLES, first + n, "i64") for n in range(4)]
        for n, value in enumerate((*slots[2:], *slots[:2])):
            self._frame.set_slot(_TABLES, first + n, value)

    def _bytes(self, parameter: Parameter, shape: Sequence[Value]) -> Value:
        size = integer(dt.itemsize(parameter.dtype))
        for extent in shape:
            size = self._out.effect(f"call i64 @saturating.product({size}, {extent})", "i64")
        return size

    def _size(self, dimension: Dimension) -> Value:
        return integer(dimension) if isinstance(dimension, int) else self._sizes[dimension][0]

    def _bind(self, name: str, value: Value, origin: str) -> None:
        first, first_origin = self._sizes.setdefault(name, (value, origin))
        if first is not value:
            message = f"dimension {name!r} is {{0}} according to {first_origin}, but {{1}} according to {origin}"
            self._require_equal(first, value, message)

    def _require_equal(self, found: Value, expected: Value, message: str) -> None:
        self._refuse(self._out.binary("icmp ne", found, expected), message, found, expected)

    def _refuse(self, condition: Value, message: str, *values: Value) -> None:
        with self._out.when(condition):
            self._frame.fail(message, values)

    def _call(self, function: str, *args: Value) -> None:
        self._frame.call_checked(Value(function, "ptr"), *args)

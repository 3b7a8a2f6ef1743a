"""Turning a decoder's past, and the present that appends to it, into one buffer with a capacity."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from treadle import dtype as dt
from treadle.arith.analyzer import simplify
from treadle.errors import InputError, UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.builder.movement import stretched
from treadle.ir.dead_code import eliminate_dead_code
from treadle.ir.expr import Expr, SizeVar, as_index, maximum
from treadle.ir.graph import Binding, Graph, OpCall, OpKind, SizeCall, TensorType, Value
from treadle.ir.names import NameSupply
from treadle.ops.appending import RESERVE
from treadle.ops.axes import position, with_item


def with_state(graph: Graph, state: Mapping[str, str]) -> Graph:
    """`state` names an input for each such output. A length that no other input has becomes an input of its own."""
    inputs, outputs = {param.name: param for param in graph.params}, dict(zip(graph.output_names, graph.outputs))
    for names, known, what in ((list(state), outputs, "output"), (list(state.values()), inputs, "input")):
        if strangers := [name for name in names if name not in known or names.count(name) > 1]:
            raise InputError(f"state must name {strangers[0]!r} once, as an {what}; those are {', '.join(known)}")
    growing = [name for name, past in state.items() if inputs[past].type != outputs[name].type]
    caches = [_cache(graph, name, inputs[state[name]], outputs[name]) for name in growing]
    buffers, lengths = _new_inputs(graph, [cache for cache in caches if cache.is_joined])
    params, place = [buffers.get(param, param) for param in graph.params], len(graph.params) - bool(graph.seed)
    new = Emitter([*params[:place], *lengths.values(), *params[place:]])
    for length, param in lengths.items():
        new.builder.add(SizeCall((param,), length), ())
    replaced, writers = dict[Value, Value](), {cache.writer: cache for cache in caches}
    for cache in (cache for cache in caches if cache.is_joined):
        new.builder.sources = (cache.past.name,)
        replaced[cache.past] = _first_rows(new, buffers[cache.past], cache.axis, cache.past.shape[cache.axis])
    for binding in graph.bindings:
        new.builder.sources = binding.sources
        call = replace(binding.call, args=tuple(replaced.get(arg, arg) for arg in binding.call.args))
        if isinstance(call, OpCall) and (found := writers.get(binding)):
            outputs[found.name] = whole = _write(new, found, buffers.get(found.past, found.past), call)
            replaced[binding.result] = _first_rows(new, whole, found.axis, binding.result.shape[found.axis])
        else:
            new.builder.add(call, binding.results)
    result = new.builder.finish([replaced.get(value, value) for value in outputs.values()], graph.output_names)
    requirements = (*graph.requirements, *result.requirements)
    return eliminate_dead_code(replace(result, requirements=requirements, attrs=graph.attrs))


class _Cache(NamedTuple):
    """The `writer` makes the output `name` of the `past`. If that `is_joined` to new rows, its size is its length."""

    name: str
    past: Value
    writer: Binding
    axis: int
    is_joined: bool


def _cache(graph: Graph, name: str, past: Value, present: Value) -> _Cache:
    present = _source(graph, present)
    if (call := _call(graph, present)) and call.op.name in ("append_rows", "concat"):
        axis, old = position(call.attrs["axis"], len(present.shape)), call.args[0]
        if is_joined := call.op.name == "concat":
            fits = len(call.args) == 2 and axis > 0 and _source(graph, old) is past
        else:
            room = _call(graph, old)
            fits = room is not None and room.op.name == RESERVE and _source(graph, room.args[0]) is past
        if fits and (isinstance(past.shape[axis], SizeVar) or not is_joined):
            return _Cache(name, past, graph.producers[present], axis, is_joined)
    ways = "Concat, Attention or GroupQueryAttention must append to it, along a symbolic size that is not its first"
    raise UnsupportedError(f"{past.name!r} cannot hold {name!r}: {ways}")


def _call(graph: Graph, value: Value) -> OpCall | None:
    call = graph.producers[value].call if value in graph.producers else None
    return call if isinstance(call, OpCall) else None


def _source(graph: Graph, value: Value) -> Value:
    """Without the reshapes that only spell one symbolic size in another way."""
    while (call := _call(graph, value)) and call.op.kind is OpKind.RESHAPE:
        old, new = call.args[0].shape, value.shape
        if len(old) != len(new) or sum(a is not b for a, b in zip(old, new)) > 1:
            break
        value = call.args[0]
    return value


def _new_inputs(graph: Graph, joined: Sequence[_Cache]) -> tuple[dict[Value, Value], dict[SizeVar, Value]]:
    """Each past with a capacity in place of its length, and an integer for each length that no shape gives any more."""
    sizes = {var for param in graph.params for size in param.shape for var in size.vars}
    names = NameSupply(each.name for each in (*sizes, *graph.data_sizes))
    lengths = dict.fromkeys(cache.past.shape[cache.axis] for cache in joined)
    capacities, buffers = {length: SizeVar(names.fresh("capacity")) for length in lengths}, {}
    for _, past, _, axis, _ in joined:
        shape = with_item(past.shape, axis, capacities[past.shape[axis]])
        buffers[past] = Value(past.name, TensorType(shape, past.dtype))
    given = {size for param in graph.params for size in buffers.get(param, param).shape}
    lacking = (length for length in lengths if isinstance(length, SizeVar) and length not in given)
    names = NameSupply(param.name for param in graph.params)
    return buffers, {length: Value(names.fresh(length.name), TensorType((), dt.INDEX)) for length in lacking}


def _write(graph: Emitter, cache: _Cache, buffer: Value, call: OpCall) -> Value:
    """The whole buffer, with the new rows."""
    rows, axis = call.args[1], cache.axis
    buffer = graph.respell(buffer, with_item(rows.shape, axis, room := buffer.shape[axis]))
    start = cache.past.shape[axis]
    end = start + rows.shape[axis] if cache.is_joined else as_index(call.attrs["end"])
    graph.require(end <= room, "a buffer with a capacity of {0} cannot hold {1}", room, end)
    if cache.is_joined:
        return graph.emit(
            "scatter_rows", buffer, rows, stretched(graph, graph.scalar(start), rows.shape[:1]), axis=axis
        )
    return graph.emit("append_rows", buffer, *call.args[1:], **call.attrs)


def _first_rows(graph: Emitter, buffer: Value, axis: int, length: Expr) -> Value:
    """The capacity is spelled as a maximum, so that a kernel can prove that it reads within that."""
    roomy = graph.respell(buffer, with_item(buffer.shape, axis, room := simplify(maximum(buffer.shape[axis], length))))
    return roomy if room is length else graph.cut(roomy, axis, 0, length)

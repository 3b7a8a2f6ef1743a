"""Recording in an artifact the state that its module declares."""

from collections.abc import Callable, Mapping, Sequence

from treadle.driver.manifest import StateRecord
from treadle.errors import ScriptError
from treadle.ir.graph import Constant, KernelCall, Value
from treadle.ir.module import Module
from treadle.ir.state import BUFFERS, INITIAL_STATE, RESULTS, STATE


def state_record(mod: Module, place_of: Callable[[Constant], Sequence[int]]) -> StateRecord | None:
    """`mod` is legalized."""
    if STATE not in mod.attrs:
        return None
    main, updated, buffers = mod["main"], mod.attrs[STATE], mod.attrs.get(BUFFERS, ())
    inputs, outputs = {each.name: each for each in main.params}, dict(zip(main.output_names, main.outputs))
    if not (isinstance(updated, Mapping) and set(updated) <= set(outputs) and set(updated.values()) <= set(inputs)):
        raise ScriptError(f"the attribute {STATE!r} must map outputs of main to inputs, by name; it is {updated!r}")
    firsts = _first_values(mod) if INITIAL_STATE in mod else {}
    for name in buffers:
        if name not in updated.values() or inputs[name].type.static_shape is None:
            raise ScriptError(f"the buffer {name!r} must be an input of a fixed shape that is in {STATE!r}")
        if name in firsts and firsts[name].type != inputs[name].type:
            raise ScriptError(f"the buffer {inputs[name]!r} cannot start as {firsts[name]!r}")
    places = {name: place_of(firsts[name]) if name in firsts else None for name in buffers}
    return StateRecord(updated=dict(updated), buffers=places, results=mod.attrs.get(RESULTS, len(outputs)))


def _first_values(mod: Module) -> dict[str, Constant]:
    graph = mod[INITIAL_STATE]

    def constant(value: Value) -> Constant:
        if isinstance(value, Constant):
            return value
        call = graph.producers[value].call if value in graph.producers else None
        if isinstance(call, KernelCall) and mod[call.kernel].attrs.get("fused_ops") == ("copy",):
            return constant(call.args[0])
        raise ScriptError(f"{INITIAL_STATE} must return constants, but {value.name!r} is computed")

    return dict(zip(graph.output_names, map(constant, graph.outputs)))

"""What an exported program assumes of its inputs, as requirements that each call is checked for."""

from collections.abc import Iterator
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from treadle.errors import UnsupportedError
from treadle.frontend.builder.emitter import as_text
from treadle.frontend.torch.complex_numbers import weight_of
from treadle.frontend.torch.inputs import given_name
from treadle.frontend.torch.scalars import require_all
from treadle.frontend.torch.scope import Scope
from treadle.frontend.torch.symbols import NotUnderstood, evaluate, formula_of
from treadle.ir.expr import as_expr
from treadle.ops.slicing import BEYOND_ANY_SIZE

_LEAST_TRACED_SIZE = 2
"""Torch traces as if each size were at least this, and gives that range to a size for which the user gave none."""
_LAYOUT_TEST = "IsNonOverlappingAndDenseIndicator"
"""With it torch chooses the strides of a copy, as of a slice that it writes back. No element depends on it."""


def _spellings(program: ExportedProgram) -> Iterator[list[str]]:
    """For each of the user's inputs, the ways in which torch's guards may refer to it."""
    names = program.module_call_graph[0].signature.forward_arg_names or ()
    spec: Any = program.call_spec.in_spec
    leaves: Any = pytree.tree_leaves_with_path(spec.unflatten(range(spec.num_leaves)))
    for number, (path, _) in enumerate(leaves):
        side, argument, *rest = path
        is_keyword = bool(side.idx)
        spellings = [f"['flat_args'][{number}]", f"['{'kwargs' if is_keyword else 'args'}']{pytree.keystr(path[1:])}"]
        name = argument.key if is_keyword else names[argument.idx] if argument.idx < len(names) else ""
        stem, _, index = name.rpartition("_")  # `*inputs` are named inputs_0, inputs_1 and so on
        spellings += [f"[{start}]{pytree.keystr(tuple(rest))}" for start in (repr(name), f"{stem!r}][{index}")]
        yield [f"L{spelling}" for spelling in spellings]


def require_guard(program: ExportedProgram, scope: Scope, inputs: list[Any], guard: str, message: str) -> None:
    names = {name: value for spellings, value in zip(_spellings(program), inputs) for name in spellings}
    try:
        holds = as_expr(evaluate(scope.graph, guard, names))
    except NotUnderstood as error:
        raise UnsupportedError(f"the program holds only if {guard}, in which {error} is not understood") from None
    scope.graph.require(holds, as_text(message))


def require_assumptions(program: ExportedProgram, scope: Scope, inputs: list[Any]) -> None:
    """The program is the path that the module took on its example, and holds only for sizes that take the same."""
    graph = scope.graph
    for symbol, bounds in program.range_constraints.items():
        if (size := scope.symbols.values.get(str(symbol))) is not None:
            if bounds.lower.is_Integer and (low := int(bounds.lower)) > _LEAST_TRACED_SIZE:
                graph.require(size >= low, f"{size} is {{0}}, but was exported to be at least {low}", size)
            if bounds.upper.is_Integer and (high := int(bounds.upper)) < BEYOND_ANY_SIZE:
                graph.require(size <= high, f"{size} is {{0}}, but was exported to be at most {high}", size)
    for guard in getattr(program, "_guards_code", ()):
        if _LAYOUT_TEST not in guard:
            require_guard(program, scope, inputs, guard, f"the program was exported only for sizes with {guard}")


def require_least_sizes(program: ExportedProgram, scope: Scope, is_probed: bool) -> None:
    """Lower bounds of 1 and 2. If the module `is_probed` on smaller sizes, only those of the user's own `Dim` count."""
    examples = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")]
    for number in (number for x in examples if isinstance(x, torch.Tensor) for number in x.shape):
        bounds, size = program.range_constraints.get(formula_of(number)), scope.symbols.size(number)
        if bounds is not None and size is not None and bounds.lower > 0 and (not is_probed or given_name(number)):
            advice = "" if is_probed else "; export it with a Dim that allows less, or give from_torch the module"
            message = f"{size} is {{0}}, but was exported to be at least {bounds.lower}{advice}"
            scope.graph.require(size >= int(bounds.lower), message, size)


def require_merged_inputs(program: ExportedProgram, scope: Scope, inputs: list[Any]) -> None:
    """Torch takes an example that it meets twice, among the inputs or as a weight, for one tensor."""
    graph, examples = scope.graph, pytree.tree_leaves(program.example_inputs)
    weights = [*program.state_dict.items(), *program.constants.items()]
    for position, (example, x) in enumerate(zip(examples, inputs)):
        if isinstance(example, torch.Tensor):
            twins = [other for earlier, other in zip(examples[:position], inputs) if earlier is example]
            twins += [weight_of(weight, name) for name, weight in weights if _is_same_weight(example, weight)]
            for twin in twins[:1]:
                pair = graph.shaped(x, twin.shape), twin
                either_is_number = graph.emit("logical_or", *(graph.emit("equal", each, each) for each in pair))
                same = graph.emit("logical_or", graph.emit("equal", *pair), graph.emit("logical_not", either_is_number))
                message = f"{x.name!r} must equal {twin.name!r}, since one tensor was the example of both"
                require_all(graph, same, as_text(f"{message}; export on a clone of it, or give from_torch the module"))


def _is_same_weight(example: torch.Tensor, weight: Any) -> bool:
    """In a program from a file they are no longer one object."""
    are_parameters = isinstance(example, torch.nn.Parameter) and isinstance(weight, torch.nn.Parameter)
    return example is weight or (are_parameters and example.dtype == weight.dtype and torch.equal(example, weight))

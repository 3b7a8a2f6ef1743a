"""Finding out whether a module's exported program also holds where a dynamic size is 0 or 1.

`torch.export` takes each size to be at least 2, so a test such as `x.shape[0] > 1` leaves no guard. Its option
`backed_size_oblivious` misses tests for 0, and adds guards from torch's own choices of layout. So the module is traced
again, on tensors whose sizes are dynamic integers, of which nothing is assumed, and only its own tests are kept.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree
from torch.utils._sympy.printers import PythonPrinter

from treadle.frontend.torch.buffer_aliases import following_aliases
from treadle.frontend.torch.recurrent import WholeLayers
from treadle.frontend.torch.repeated_calls import RepeatedCalls
from treadle.frontend.torch.symbols import formula_of

_RESHAPINGS = (Tensor.contiguous, Tensor.expand, Tensor.expand_as, Tensor.repeat, Tensor.reshape, Tensor.view)
"""Where one of these leaves the shape as it is, it does nothing. Modules often skip them for a size of 1."""
_FEWEST_TWINS = 12


@dataclass(eq=False)
class _Tensor:
    shape: list[Any]


class _Call(NamedTuple):
    """`terms` are the leaves of the arguments, and `structure` how they are nested."""

    function: Any
    structure: Any
    terms: list[Any]
    results: list[_Tensor]


class _Path(NamedTuple):
    """What the module did on some sizes, in terms of their `symbols`: its calls of torch, and its tests' outcomes."""

    symbols: list[Any]
    calls: list[_Call]
    guards: list[Any]

    def steps_at(self, values: Mapping[Any, int]) -> list[Any]:
        """The calls that do something when the symbols have these values, in a form that can be compared."""
        names: dict[_Tensor, str] = {}
        steps: list[Any] = []

        def plain(x: Any) -> Any:
            if isinstance(x, _Tensor):
                return names[x]
            if isinstance(x, list):
                return list(map(plain, x))
            return x.subs(values) if hasattr(x, "free_symbols") else x

        for function, structure, terms, results in self.calls:
            if function in _RESHAPINGS and plain(terms[0].shape) == plain(results[0].shape):
                names[results[0]] = plain(terms[0])
            else:
                steps.append((function, structure, plain(terms)))
                names |= {result: f"result {n} of step {len(steps)}" for n, result in enumerate(results)}
        return steps


class _Recorder(TorchFunctionMode):
    """Lists the calls that make or change tensors, and keeps the guards of torch's own operators out of `shapes`."""

    def __init__(self, shapes: ShapeEnv) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self._shapes, self._repeated = shapes, RepeatedCalls()
        self._tensors: dict[int, tuple[Tensor, _Tensor]] = {}

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # as in the branches of `torch.cond`
            return function(*args, **(kwargs or {}))
        with self._shapes.suppress_guards():
            result = self._repeated.result(function, args, kwargs or {})
        tensors = [x for x in pytree.tree_leaves(result) if isinstance(x, Tensor)]
        if tensors or function is Tensor.__setitem__:
            self.record(function, (args, kwargs), tensors)
        return result

    def record(self, function: Any, arguments: Any, results: Sequence[Tensor]) -> None:
        leaves, structure = pytree.tree_flatten(arguments)
        terms = list(map(self._term, leaves))
        self.calls.append(_Call(function, structure, terms, list(map(self._new, results))))

    def _new(self, tensor: Tensor) -> _Tensor:
        """The tensor is kept, so that no other gets its id."""
        self._tensors[id(tensor)] = tensor, _Tensor(list(map(formula_of, tensor.shape)))
        return self._tensors[id(tensor)][1]

    def _term(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            if id(x) not in self._tensors:  # a constant from outside the module
                self.record(id(x), (), [x])
            return self._tensors[id(x)][1]
        if isinstance(x, slice | torch.Size):
            return list(map(self._term, (x.start, x.stop, x.step) if isinstance(x, slice) else x))
        if isinstance(x, fx.GraphModule):
            return [each.code for each in x.modules() if isinstance(each, fx.GraphModule)]
        return formula_of(x)


class _Traced(Exception):
    """Ends an export whose program is not needed."""


def _resized(example: Any, sizes: Mapping[Any, Any]) -> Any:
    if isinstance(example, Tensor):
        return torch.empty([sizes.get(size, size) for size in map(formula_of, example.shape)], dtype=example.dtype)
    return sizes.get(formula_of(example), example) if isinstance(example, torch.SymInt) else example


def _path(
    module: torch.nn.Module, structure: Any, examples: Sequence[Any], twins: Mapping[Any, Any], sizes: Mapping[Any, int]
) -> _Path | None:
    """Traces `module` on `examples` with a value for each formula in them. None if it fails on these `sizes`.

    Each formula in `twins` is taken to be one of the others.
    """
    paths = []

    def forward(numbers: list[Any]) -> None:
        shapes, symbols = numbers[0].node.shape_env, list(map(formula_of, numbers))
        given = dict(zip(sizes, numbers))
        given |= {formula: given[first] for formula, first in twins.items()}
        with shapes.suppress_guards(), disable_proxy_modes_tracing():
            leaves = [_resized(example, given) for example in examples]
        args, kwargs = pytree.tree_unflatten(leaves, structure)
        with disable_proxy_modes_tracing(), WholeLayers(), _Recorder(shapes) as recorder:
            recorder.record("inputs", (), [*module.parameters(), *module.buffers(), *filter(torch.is_tensor, leaves)])
            recorder.record("outputs", module(*args, **kwargs), [])
        guards = [guard.expr for guard in shapes.guards if guard.expr.free_symbols <= set(symbols)]
        paths.append(_Path(symbols, recorder.calls, guards))
        raise _Traced

    holder = torch.nn.ModuleList([module])
    holder.forward = forward
    with torch.no_grad(), following_aliases(module), suppress(Exception):  # anything that the module's code raises
        torch.export.export(holder, (list(sizes.values()),), dynamic_shapes=([Dim.DYNAMIC] * len(sizes),))
    return paths[0] if paths else None


def _twins(groups: Iterable[Sequence[Any]]) -> dict[Any, Any]:
    """Of many sizes that are alike in the examples, as the layers' lengths of a cache are, the first stands for all.

    Then equal layers are traced once. The price is that those sizes must be equal in a call with a size of 0 or 1.
    """
    twins: dict[Any, Any] = {}
    seen: set[Any] = set()
    for group in groups:
        if len(fresh := [each for each in dict.fromkeys(group) if each not in seen]) >= _FEWEST_TWINS:
            twins |= dict.fromkeys(fresh[1:], fresh[0])
            seen.update(fresh)
    return twins


def condition_on_sizes(module: torch.nn.Module, program: ExportedProgram) -> str | None:
    """Under which `program` does what `module` does, spelled like torch's guards. None if it always does."""
    specs = [spec for spec in program.graph_signature.input_specs if spec.kind is InputKind.USER_INPUT]
    values = {node.name: node.meta.get("val") for node in program.graph.find_nodes(op="placeholder")}
    examples = [getattr(spec.arg, "value", values[spec.arg.name]) for spec in specs]
    sizes, spellings, dimensions, alike = {}, {}, [], defaultdict(list)
    for position, x in enumerate(examples):
        for axis, size in enumerate(x.shape if isinstance(x, Tensor) else [x]):
            if isinstance(size, torch.SymInt) and not isinstance(formula := formula_of(size), int):
                sizes[formula] = size.node.hint
                spellings[formula] = f"L['flat_args'][{position}]"
                if size is not x:
                    spellings[formula] += f".size()[{axis}]"
                    dimensions.append(spellings[formula])
                    alike[x.ndim, axis, sizes[formula]].append(formula)
    if not dimensions:
        return None
    twins = _twins(alike.values())
    equalities = [f"{spellings.pop(formula)} == {spellings[first]}" for formula, first in twins.items()]
    sizes = {formula: sizes[formula] for formula in spellings}
    path_at = partial(_path, module, program.call_spec.in_spec, examples, twins)
    as_traced = " and ".join(f"{size} >= 2" for size in dimensions)
    if (usual := path_at(sizes)) is None:
        return as_traced
    if not (usual.guards or twins):
        return None
    names = {symbol: type(symbol)(text, integer=True) for symbol, text in zip(usual.symbols, spellings.values())}

    def spelled(path: _Path, ones: Sequence[Any] = ()) -> str:
        guards = (f"({PythonPrinter().doprint(guard.xreplace(names))})" for guard in path.guards)
        return " and ".join([*equalities, *(f"{names[symbol]} == 1" for symbol in ones), *guards])

    # A test often changes nothing, as in `length > 1 and mask is None` when there is a mask.
    conditions, point = [as_traced, spelled(usual)], dict(zip(usual.symbols, sizes.values()))
    tested = tuple(s for s in usual.symbols if not all(guard.subs(point | {s: 1}) for guard in usual.guards))
    for ones in dict.fromkeys([*((symbol,) for symbol in tested), tested] if tested else ()):
        small = dict.fromkeys(ones, 1)
        other = path_at(dict(zip(sizes, (point | small).values())))
        if other and other.steps_at(small) == usual.steps_at(small):
            conditions.append(spelled(other, ones))
    return " or ".join(f"({condition})" for condition in conditions)

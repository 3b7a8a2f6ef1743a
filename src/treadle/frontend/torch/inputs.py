"""The parameters of an imported graph, and the sizes that they bind."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import fx

from treadle import dtype as dt
from treadle.errors import UnsupportedError
from treadle.frontend.builder.emitter import Emitter
from treadle.frontend.torch.scalars import item
from treadle.frontend.torch.scope import Scope
from treadle.frontend.torch.symbols import formula_of
from treadle.frontend.torch.tensors import dtype_of, require_dense
from treadle.ir.expr import SizeVar, as_indices
from treadle.ir.graph import TensorType, Value
from treadle.ir.names import NameSupply
from treadle.ops.axes import inverse

_NUMBER_TYPES = {torch.SymInt: dt.INDEX, torch.SymFloat: "float64", torch.SymBool: "bool"}


def given_name(size: Any) -> str | None:
    """That of the `torch.export.Dim`, unless the program has been through a file."""
    shapes = size.node.shape_env
    sources = shapes.var_to_sources.get(size.node.expr, ())
    return next(filter(None, (shapes.source_name_to_debug_name.get(source.name) for source in sources)), None)


def _parameters(placeholders: Sequence[fx.Node]) -> dict[fx.Node, Value]:
    """One for each tensor, and for each symbolic number that is none of their sizes. Equal sizes are one variable."""
    names, sizes, params = NameSupply(), {}, {}
    for node in placeholders:
        if isinstance(example := node.meta.get("val"), torch.Tensor):
            require_dense(example, what := f"input {node.name!r}")
            for axis, size in enumerate(example.shape):
                if not isinstance(formula := formula_of(size), int) and formula not in sizes:
                    sizes[formula] = SizeVar(names.fresh(given_name(size) or f"{node.name}_dim{axis}"))
            shape = as_indices(sizes.get(formula, formula) for formula in map(formula_of, example.shape))
            params[node] = Value(node.name, TensorType(shape, dtype_of(example.dtype, what)))
    for node in placeholders:
        example = node.meta.get("val")
        if type(example) in _NUMBER_TYPES and not (isinstance(formula := formula_of(example), int) or formula in sizes):
            params[node] = Value(node.name, TensorType((), _NUMBER_TYPES[type(example)]))
    return {node: params[node] for node in placeholders if node in params}


def _permuted(param: Value, order: Sequence[int]) -> Value:
    return Value(param.name, TensorType(tuple(param.shape[axis] for axis in order), param.dtype))


def open_scope(
    module: fx.GraphModule, constants: Mapping[fx.Node, Any], orders: Mapping[fx.Node, Sequence[int]]
) -> tuple[Scope, dict[fx.Node, Any]]:
    """The scope of a new graph, and what each placeholder is in it. Each parameter has its placeholder's name.

    A tensor in `orders` is passed with its axes in that order.
    """
    placeholders = module.graph.find_nodes(op="placeholder")
    params = _parameters([node for node in placeholders if node not in constants])
    params = {node: _permuted(param, orders[node]) if node in orders else param for node, param in params.items()}
    scope, args = Scope(graph := Emitter(list(params.values()))), dict(constants)
    graph.builder.sources = ("inputs",)
    for node in [node for node in orders if node in params]:
        params[node] = graph.emit("permute_dims", params[node], inverse(orders[node]))
    tensors = {node: param for node, param in params.items() if isinstance(node.meta["val"], torch.Tensor)}
    pairs = [(n, size) for node, x in tensors.items() for n, size in zip(node.meta["val"].shape, x.shape) if size.vars]
    for number, size in sorted(pairs, key=lambda pair: not formula_of(pair[0]).is_Symbol):
        scope.symbols.learn(number, size)
    for node in (node for node in params if node not in tensors):
        args[node], example = item(graph, params[node]), node.meta["val"]
        if isinstance(example, torch.SymInt) and node.users:
            if example.node.shape_env.bound_sympy(example.node.expr).lower >= 0:
                args[node] = graph.size(args[node])
            scope.symbols.learn(example, args[node])
    for node, param in tensors.items():
        graph.builder.sources = (node.name,)
        args[node] = graph.shaped(param, scope.symbols.shape(node.meta["val"], param))
    own_sizes = {formula_of(number): size for number, size in pairs}
    for node in (node for node in placeholders if node not in args):
        example = formula_of(node.meta.get("val"))
        if not isinstance(example, int | float | str | None) and example not in own_sizes:
            raise UnsupportedError(f"input {node.name!r} is a {type(example).__name__}, not a tensor or a number")
        args[node] = own_sizes.get(example, example)
    return scope, {node: args[node] for node in placeholders}

"""What symbolic sizes are taken to be, where only speed depends on them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar

from treadle.arith.analyzer import simplify
from treadle.errors import InputError
from treadle.ir.expr import Const, Expr, SizeVar, Var, static
from treadle.ir.graph import Graph
from treadle.ir.visit import substitute

TYPICAL_SIZE = 128

_stated: ContextVar[Mapping[str, int] | None] = ContextVar("typical_sizes", default=None)


@contextmanager
def typically(sizes: Mapping[str, int]) -> Iterator[None]:
    """Within the `with` statement, the sizes of these names usually have these values."""
    token = _stated.set({_spelling(name): value for name, value in sizes.items()})
    try:
        yield
    finally:
        _stated.reset(token)


def require_sizes_of(graph: Graph, names: Collection[str]) -> None:
    values = (*graph.params, *(result for binding in graph.all_bindings for result in binding.results))
    require_size_names((var for value in values for size in value.shape for var in size.vars), names)


def require_size_names(sizes: Iterable[Var], names: Collection[str]) -> None:
    known = sorted({var.name for var in sizes}) if names else []
    for name in names:
        if _spelling(name) not in map(_spelling, known):
            raise InputError(f"the model has no symbolic size named {name!r}; it has {', '.join(known) or 'none'}")


def value_at(extent: Expr, others: int) -> int | None:
    """The extent if its variables have the values that were stated, and the rest are `others`."""
    values: dict[Var, Expr] = {var: Const(_stated_for(var) or others, var.dtype) for var in extent.vars}
    return static(simplify(substitute(extent, values))) if values else static(extent)


def typical(extent: Expr, unknown: int = TYPICAL_SIZE) -> int:
    """A whole extent counts as `unknown`, and not each size in it: a batch of sequences is seldom large in both."""
    if (known := static(extent)) is not None:
        return known
    stated = list(map(_stated_for, extent.vars))
    if not any(stated) or (value := value_at(extent, 1)) is None:
        return unknown
    return max(value, 1 if all(stated) else unknown)


def is_guess(*extents: Expr) -> bool:
    """Whether `typical` has nothing to go by for one of their sizes."""
    return not all(_stated_for(var) for extent in extents for var in extent.vars)


def _stated_for(var: Var) -> int | None:
    sizes = _stated.get()
    return sizes.get(_spelling(var.name)) if sizes and isinstance(var, SizeVar) else None


def _spelling(name: str) -> str:
    """A name is the same after its function was stored as script."""
    return re.sub(r"[\W_]+", "_", name, flags=re.ASCII).strip("_")

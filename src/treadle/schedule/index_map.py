"""A map from indices to indices, as the layout primitives take it and as a trace stores it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from treadle.ir.expr import Binary, Const, Expr, Var, as_indices, binary
from treadle.ir.stmt import Stmt
from treadle.ir.visit import subexpressions, substitution
from treadle.schedule.tree import Refusal

_OPERATORS = ("+", "-", "*", "//", "%")
_DEEPEST = 40


@dataclass(frozen=True, eq=False)
class IndexMap:
    variables: tuple[Var, ...]
    indices: tuple[Expr, ...]

    @staticmethod
    def of(function: IndexMap | Callable[..., Any], rank: int, at: Stmt) -> IndexMap:
        """Traces a Python function of `rank` indices."""
        variables = tuple(Var(f"i{axis}") for axis in range(rank))
        advice = f"Give a function of {rank} indices that uses only them, integers and {' '.join(_OPERATORS)}."
        if isinstance(function, IndexMap):
            if len(function.variables) != rank:
                raise Refusal(f"the index map takes {len(function.variables)} indices", at, advice)
            return function
        try:
            result = function(*variables)
            indices = as_indices(result if isinstance(result, tuple | list) else (result,))
        except Exception as error:  # the function is the user's, and may fail in any way on symbolic indices
            raise Refusal(f"the index map failed with {type(error).__name__}: {error}", at, advice) from None
        for part in subexpressions(*indices):
            is_operation = isinstance(part, Binary) and part.op in _OPERATORS
            if not (is_operation or isinstance(part, Const) or part in set(variables)):
                raise Refusal(f"the index map uses {part}", at, advice)
        return IndexMap(variables, indices)

    def __call__(self, *indices: Expr) -> tuple[Expr, ...]:
        return tuple(map(substitution(dict(zip(self.variables, indices))), self.indices))

    def __repr__(self) -> str:
        results = "".join(f"{index}, " for index in self.indices).removesuffix(", " if len(self.indices) > 1 else " ")
        return f"lambda {', '.join(var.name for var in self.variables)}: ({results})"

    def as_json(self) -> dict[str, Any]:
        def encode(expr: Expr) -> Any:
            if isinstance(expr, Binary):
                return [expr.op, encode(expr.a), encode(expr.b)]
            return expr.value if isinstance(expr, Const) else next(v.name for v in self.variables if v is expr)

        return {"rank": len(self.variables), "indices": list(map(encode, self.indices))}

    @staticmethod
    def from_json(rank: int, indices: Sequence[Any]) -> IndexMap:
        """Raises `ValueError`, `TypeError` or `KeyError` if the data is malformed."""
        variables = {f"i{axis}": Var(f"i{axis}") for axis in range(min(rank, _DEEPEST))}

        def decode(data: Any, depth: int) -> Expr:
            if isinstance(data, int | str):
                return variables[data] if isinstance(data, str) else Const(data)
            op, a, b = data
            if op not in _OPERATORS or depth > _DEEPEST:
                raise ValueError(f"an index map has an unknown operator, or is nested more than {_DEEPEST} deep")
            return binary(op, decode(a, depth + 1), decode(b, depth + 1))

        return IndexMap(tuple(variables.values()), tuple(decode(index, 0) for index in indices))

"""Telling whether a symbolic size may have to be broadcast, since it can be 1 where another is more.

Reading a tensor that may stretch is slower, and most sizes that meet, such as `n` and `min(n, 512)`, never do. So a
size stretches only if an example is found. Otherwise the two are required to be equal, and a missed example is an error
at the call, never a wrong answer.
"""

import itertools
import random
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache

from treadle.interpreter.scalars import size_of
from treadle.ir.expr import ZERO, Expr, Var

_SAMPLES = (1, 2, 0, 3, 8, 32, 64)
_MOST_VARIABLES = 3


def may_stretch(size: Expr, other: Expr, facts: Iterable[Expr]) -> bool:
    """Whether `size` can be 1 while `other` is more, and the conditions in `facts` hold."""
    variables = size.vars | other.vars
    return bool(size.vars) and _has_example(size, other, tuple(fact for fact in facts if fact.vars <= variables))


@lru_cache(maxsize=1024)
def _has_example(size: Expr, other: Expr, facts: tuple[Expr, ...]) -> bool:
    return any(
        size_of(size, values) == 1
        and (other is ZERO or size_of(other, values) > 1)
        and all(size_of(fact, values) for fact in facts)
        for values in _assignments(sorted(size.vars | other.vars, key=lambda var: var.serial))
    )


def _assignments(variables: Sequence[Var]) -> Iterator[dict[Var, int]]:
    if len(variables) <= _MOST_VARIABLES:
        yield from (dict(zip(variables, values)) for values in itertools.product(_SAMPLES, repeat=len(variables)))
        return
    choices = random.Random(0).choices
    for _ in range(len(_SAMPLES) ** _MOST_VARIABLES):
        yield dict(zip(variables, choices((1, 1, 1, *_SAMPLES), k=len(variables))))

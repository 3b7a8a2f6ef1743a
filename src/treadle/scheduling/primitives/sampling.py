"""Drawing the choices of a schedule at random, and fitting recorded ones."""

import math
from collections.abc import Sequence
from random import Random

from treadle.ir.expr import static
from treadle.ir.stmt import For
from treadle.scheduling.tree import Refusal

INFERRED = -1
"""In a decision, the factor of a loop whose extent is not known."""


def perfect_tile(random: Random, loop: For, count: int, innermost: int, decision: Sequence[int] | None) -> list[int]:
    """`count` factors whose product is the loop's extent. A drawn last one is at most `innermost`, if not -1."""
    if not 0 < count <= 64 or (innermost < 1 and innermost != -1):
        advice = "Give n from 1 to 64, and a positive max_innermost_factor, or -1 for no limit."
        raise Refusal(f"there are no {count} factors with the last at most {innermost}", loop, advice)
    if decision is not None and (len(decision) != count or any(factor < 1 for factor in decision[1:])):
        raise Refusal(f"the decision {list(decision)} is not {count} positive factors", loop, "Give one for each.")
    extent = static(loop.extent) or 0
    if extent < 1:
        return [INFERRED, *(decision[1:] if decision else [1] * (count - 1))]
    return _drawn(random, extent, count, innermost) if decision is None else _fitted(decision, extent)


def _drawn(random: Random, extent: int, count: int, innermost: int) -> list[int]:
    if count == 1:
        return [extent]
    last = random.choice([divisor for divisor in divisors(extent) if divisor <= innermost or innermost == -1])
    factors, rest = [], extent // last
    for _ in range(count - 2):
        factors.append(random.choice(divisors(rest)))
        rest //= factors[-1]
    return [*random.sample([*factors, rest], count - 1), last]


def divisors(number: int) -> list[int]:
    small = [divisor for divisor in range(1, math.isqrt(number) + 1) if number % divisor == 0]
    return sorted({*small, *(number // divisor for divisor in small)})


def _fitted(decision: Sequence[int], extent: int) -> list[int]:
    """A decision for another extent keeps its inner factors while they divide. One that does not takes the rest."""
    factors: list[int] = []
    for factor in reversed(decision[1:]):
        factors.insert(0, extent if extent % factor else factor)
        extent //= factors[0]
    return [extent, *factors]


def category(random: Random, weights: Sequence[float], count: int, decision: int | None) -> int:
    """The position of one of `count` candidates."""
    if (
        len(weights) != count
        or not all(0 <= weight < math.inf for weight in weights)
        or not 0 < sum(weights) < math.inf
    ):
        raise Refusal(f"{list(weights)} are not probabilities of {count} candidates", advice="Give one for each.")
    if decision is not None and not 0 <= decision < count:
        raise Refusal(f"there is no candidate {decision}", advice=f"Give a decision from 0 to {count - 1}.")
    return random.choices(range(count), weights)[0] if decision is None else decision

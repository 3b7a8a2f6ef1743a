"""Whatever the analyzer claims about a random expression is checked at every point of its variables' ranges."""

import itertools
import os
import random

import numpy as np
import pytest

from treadle.arith.analyzer import Analyzer
from treadle.arith.inverse import left_inverse
from treadle.arith.spans import sweep
from treadle.ir.expr import ZERO, Binary, Call, Cast, Const, DataVar, Select, SizeVar, Var, binary, select

ROUNDS = int(os.environ.get("TREADLE_FUZZ_ROUNDS", "1"))
SEEDS = range(4 * ROUNDS)

_MEANINGS = {
    "+": np.add, "-": np.subtract, "*": np.multiply, "//": np.floor_divide, "%": np.mod,
    "truncdiv": lambda a, b: (a - np.fmod(a, b)) // b, "truncmod": np.fmod, "min": np.minimum, "max": np.maximum,
    "<": np.less, "<=": np.less_equal, ">": np.greater, ">=": np.greater_equal, "==": np.equal, "!=": np.not_equal,
    "and": np.logical_and, "or": np.logical_or, "not": np.logical_not, "neg": np.negative, "abs": np.abs,
}  # fmt: skip


def evaluate(expr, points):
    """At all points at once, wrapping as the machine does."""
    if isinstance(expr, Var):
        return points[expr]
    if isinstance(expr, Const):
        return np.full(len(next(iter(points.values()))), expr.value, expr.dtype)
    operands = [evaluate(operand, points) for operand in expr.operands]
    if isinstance(expr, Cast):
        return operands[0].astype(expr.dtype)
    with np.errstate(all="ignore"):
        return np.where(*operands) if isinstance(expr, Select) else _MEANINGS[expr.op](*operands)


class World:
    """Sizes, loops over them and facts about them, with every point that they allow."""

    def __init__(self, rng, facts=True, wild=False):
        self.rng, self.analyzer, self.ranges = rng, Analyzer(), {}
        self.constants = [-7, -3, -2, -1, 0, 1, 2, 2, 3, 4, 4, 5, 6, 8, 12]
        self.variables = [SizeVar(name) for name in "nm"[: rng.randint(1, 2)]]
        columns = [range(6)] * len(self.variables)
        if wild:
            self.constants += [2**63 - 1, -(2**63), 2**62, 6364136223846793005]
            self.variables += [DataVar("x")]
            columns += [[0, 3, -1, 2**63 - 1, 2**63 - 3, -(2**63), 2**62 + 1, -(2**62)]]
        self.points = dict(zip(self.variables, np.array(list(itertools.product(*columns))).T))
        for name in "ijk"[: rng.randint(1, 3)]:
            self.add_loop(Var(name))
            if facts and rng.random() < 0.4:
                self.add_fact()

    def add_loop(self, var):
        rng, tame = self.rng, [var for var in self.variables if var.exact]
        start = rng.choice([ZERO, ZERO, ZERO, Const(rng.randint(-4, 4)), rng.choice(tame)])
        symbolic = rng.choice(tame)
        extent = rng.choice([*map(Const, (rng.randint(0, 9), 4, 6, 12)), symbolic, (symbolic + 1) // 2, symbolic - 1])
        counts = np.maximum(evaluate(extent, self.points), 0)
        steps = np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts)
        self.points = {each: np.repeat(values, counts) for each, values in self.points.items()}
        self.points[var] = evaluate(start, self.points) + steps
        self.analyzer = self.analyzer.within((var, start, extent))
        self.ranges[var] = start, extent
        self.variables.append(var)

    def add_fact(self):
        fact = self.condition(2)
        holds = evaluate(fact, self.points)
        self.points = {var: values[holds] for var, values in self.points.items()}
        self.analyzer = self.analyzer.assuming(fact)

    def index(self, depth):
        rng = self.rng
        if depth == 0 or rng.random() < 0.1:
            return rng.choice(self.variables) if rng.random() < 0.8 else Const(rng.choice(self.constants))
        a, number, kind = self.index(depth - 1), Const(rng.choice(self.constants)), rng.random()
        if kind < 0.3:
            return Binary(rng.choice("++-"), a, self.index(depth - 1))
        if kind < 0.65:
            return Binary(rng.choice(["*", "*", "//", "%", "//", "%", "+", "truncdiv", "truncmod"]), a, number)
        if kind < 0.8:
            return Binary(rng.choice(["*", "//", "%", "truncdiv", "truncmod"]), a, self.index(rng.randint(0, 1)))
        if kind < 0.86:  # digits, to be put together again
            radix = rng.choice([number, self.variables[0]])
            return rng.choice([a // radix, a // radix % 3]) * radix + a % radix
        if kind < 0.94:
            return Binary(rng.choice(["min", "max"]), a, self.index(depth - 1))
        if kind < 0.96:
            return Call(rng.choice(["neg", "abs"]), (a,), "int64")
        return select(self.condition(depth - 1), a, self.index(depth - 1))

    def condition(self, depth):
        rng = self.rng
        if depth and rng.random() < 0.25:
            joined = binary(rng.choice(["and", "and", "or"]), self.condition(depth - 1), self.condition(depth - 1))
            return joined if rng.random() < 0.8 else ~joined
        return Binary(rng.choice(["<", "<", "<=", ">", ">=", "==", "!="]), self.index(depth), self.index(depth // 2))


@pytest.mark.parametrize("wild", [False, True], ids=["indices", "wrapping"])
@pytest.mark.parametrize("seed", SEEDS)
def test_simplifications_bounds_and_proofs_hold_everywhere(seed, wild):
    rng = random.Random(seed)
    for _ in range(30):
        world = World(rng, wild=wild)
        analyzer, points = world.analyzer, world.points
        for _ in range(6):
            index, condition = world.index(rng.randint(1, 4)), world.condition(rng.randint(0, 3))
            for expr in (index, condition):
                simpler = analyzer.simplify(expr)
                assert np.array_equal(evaluate(simpler, points), evaluate(expr, points)), (expr, simpler, world.ranges)
            assert not analyzer.prove(condition) or evaluate(condition, points).all(), condition
            values, form = evaluate(index, points), analyzer.linear(index)
            if len(values) and analyzer.cannot_wrap(index):
                least, most = int(values.min()), int(values.max())
                low, high = analyzer.bounds(form)
                assert low <= least and most <= high, (index, world.ranges)
                assert not analyzer.nonnegative(form - least - 1), (index, world.ranges)
                assert not analyzer.nonnegative(-form + most - 1), (index, world.ranges)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sweep_holds_every_value(seed):
    rng = random.Random(seed)
    for _ in range(40):
        world = World(rng)
        for _ in range(5):
            running = dict(list(world.ranges.items())[rng.randrange(len(world.ranges)) :])
            index = world.index(rng.randint(1, 3))
            if span := sweep(world.analyzer, index, running):
                assert (span.start.vars | span.extent.vars).isdisjoint(running), (index, span)
                inside = (span.start <= index) & (index < span.start + span.extent)
                assert evaluate(inside, world.points).all(), (index, span, world.ranges)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_left_inverse_gives_the_variables_back(seed):
    rng, found = random.Random(seed), 0
    for _ in range(40):
        world = World(rng, facts=False)
        fused = ZERO
        for var, (start, extent) in world.ranges.items():
            fused = fused * (extent + rng.choice([0, 0, 1, -1])) + var - start
        radix = rng.choice([2, 3, 4, world.variables[0]])
        indices = rng.choice([[fused], [-fused], [fused % radix, fused // radix], [world.index(2), world.index(1)]])
        results = [Var(f"r{axis}") for axis in range(len(indices))]
        if inverse := left_inverse(world.analyzer, indices, world.ranges, results):
            found += 1
            points = {var: values for var, values in world.points.items() if var not in world.ranges}
            points |= {result: evaluate(index, world.points) for result, index in zip(results, indices)}
            for var in world.ranges:
                assert np.array_equal(evaluate(inverse[var], points), world.points[var]), (indices, inverse)
    assert found > 5


@pytest.mark.parametrize("seed", SEEDS)
def test_no_proof_is_lost_to_a_counterexample(seed, monkeypatch):
    rng, refutes, refuted = random.Random(seed), Analyzer.refutes, 0
    monkeypatch.setattr(Analyzer, "refutes", lambda *_: False)
    for _ in range(30):
        world = World(rng)
        for _ in range(6):
            form = world.analyzer.linear(world.index(rng.randint(1, 3)))
            if refutes(world.analyzer, form):
                assert not world.analyzer.nonnegative(form), (form, world.ranges)
                refuted += 1
    assert refuted > 3

"""Random loop nests give the interpreter's results, or its refusal."""

import os
import random

import numpy as np
import pytest
from support.native_runs import TARGETS, assert_same, interpreted, run

import treadle as td
from treadle.driver.function import source_code
from treadle.errors import InputError
from treadle.ir.expr import ZERO, Buffer, Const, SizeVar, Var, binary, select
from treadle.ir.stmt import Allocate, For, If, Let, LoopKind, PrimFunc, Store, While

ROUNDS = int(os.environ.get("TREADLE_FUZZ_ROUNDS", "1"))
KINDS = [LoopKind.SERIAL, LoopKind.PARALLEL, LoopKind.UNROLLED, LoopKind.VECTORIZED, LoopKind.VECTORIZED]
NUMBERS = ["int8", "uint16", "int32", "int64", "int64", "uint64", "float32", "float64", "float16"]


class Program:
    """Each iteration has its own element of the result, so that loops of any kind are legal."""

    def __init__(self, rng):
        self.rng, self.n, self.k = rng, SizeVar("n"), Var("k")
        self.inputs = [
            Buffer("A", (self.n,), rng.choice(NUMBERS)),
            Buffer("B", (Const(5), Const(23)), rng.choice([*NUMBERS, "bool"])),
            Buffer("P", (Const(40),), rng.choice(["int64", "int32", "uint8"])),
        ]
        extents = [self.n, self.n - 3, *map(Const, (1, 2, 3, 4, 8, 9, 17, 19))]
        self.extents = [rng.choice(extents[2:6] + extents[:1]) for _ in range(rng.randint(0, 1))] + [
            rng.choice(extents)
        ]
        shape = [self.n if extent.vars else extent for extent in self.extents]
        self.order = rng.sample(range(len(shape)), len(shape))
        self.result = Buffer("R", tuple(shape[axis] for axis in self.order), rng.choice(NUMBERS[:-1]))
        self.func = PrimFunc((*self.inputs, self.result, self.k), self.nest([self.n, self.k], [], []))

    def nest(self, indices, values, position):
        rng = self.rng
        if len(position) == len(self.extents):
            return self.statements(indices, values, self.result[tuple(position[axis] for axis in self.order)], 2)
        var, start = Var(f"i{len(position)}"), rng.choice([ZERO, ZERO, Const(-2), rng.choice(indices)])
        extent, lets = self.extents[len(position)], ()
        if rng.random() < 0.3:
            lets = (self.let(indices, values),)
            indices, values = self.with_name(lets[0].var, indices, values)
        written_out = not extent.vars and (extent.value < 3 or len(position) == len(self.extents) - 1)
        kind = rng.choice(KINDS if written_out else KINDS[:2])
        kind = LoopKind.VECTORIZED if kind is LoopKind.UNROLLED and extent.value > 4 else kind
        start = start if start.vars <= {self.n} else ZERO
        return (*lets, For(var, extent, self.nest([*indices, var, var], values, [*position, var - start]), kind, start))

    def let(self, indices, values):
        value = self.index(indices, 2) if self.rng.random() < 0.5 else self.value(indices, values, 2)
        return Let(Var("t", value.dtype), value)

    def with_name(self, var, indices, values):
        return ([*indices, var], values) if var.dtype == "int64" else (indices, [*values, var])

    def statements(self, indices, values, target, depth):
        rng, body = self.rng, []

        def store(element, value):
            fits = "float" in element.dtype or "float" not in value.dtype  # out of range, that cast is unspecified
            return Store(element.buffer, element.indices, (value if fits else value > 1).astype(element.dtype))

        for _ in range(rng.randint(1, max(depth, 1))):
            kind = rng.random() if depth else 0
            if kind < 0.25:
                body.append(store(target, target + self.value(indices, values, 2)))
            elif kind < 0.5:
                arms = [self.statements(indices, values, target, depth - 1) for _ in range(rng.randint(1, 2))]
                body.append(If(self.condition(indices, values, 1), *arms))
            elif kind < 0.6:
                body.append(self.let(indices, values))
                indices, values = self.with_name(body[-1].var, indices, values)
                body += self.statements(indices, values, target, depth - 1)
            elif kind < 0.8:
                r = Var("r")
                extent = rng.choice([Const(0), Const(2), Const(2), self.index(indices, 1) % 4])
                inner = self.statements([*indices, r, r], values, target, depth - 1)
                body.append(For(r, extent, inner, LoopKind.SERIAL if extent.vars else rng.choice(KINDS[:3:2])))
            elif kind < 0.95:
                r, size = Var("r"), rng.choice([Const(1), Const(3), Const(3), self.n + 1])
                scratch = Buffer("T", (size,), rng.choice(NUMBERS))
                fill = store(scratch[r], self.value([*indices, r], values, 2))
                body += [Allocate(scratch), For(r, size, (fill,), LoopKind.SERIAL if size.vars else rng.choice(KINDS))]
                picked = scratch[self.index(indices, 1) % size]
                body += self.statements(indices, [*values, picked, picked], target, depth - 1)
            else:
                count = Buffer("count", (), "int64")
                inner = (*self.statements(indices, values, target, depth - 1), store(count[()], count[()] - 1))
                body += [Allocate(count), store(count[()], self.index(indices, 1) % 3), While(count[()] > 0, inner)]
        return tuple(body)

    def index(self, indices, depth):
        rng = self.rng
        if depth == 0 or rng.random() < 0.2:
            return rng.choice(indices)
        a, kind = self.index(indices, depth - 1), rng.random()
        if kind < 0.15:
            return self.load(self.inputs[2], indices, depth - 1).astype("int64")
        if kind < 0.55:
            return binary(rng.choice(["+", "+", "-", "*", "min", "//"]), a, self.index(indices, depth - 1))
        number = rng.choice([-1, 1, 2, 2, 3, 4, 8, 8, 6364136223846793005])
        return binary(rng.choice(["+", "-", "*", "*", "//", "%", "max"]), a, number)

    def load(self, buffer, indices, depth):
        """Guarded, wrapped around, clamped, or now and then left to chance."""
        rng, at = self.rng, [self.index(indices, depth) for _ in buffer.shape]
        kind = rng.random()
        if kind < 0.6 or (kind < 0.97 and buffer.shape[0].vars):
            inside = td.te.all(*((index >= 0) & (index < size) for index, size in zip(at, buffer.shape)))
            return select(inside, buffer[tuple(at)], Const(1, buffer.dtype))
        if kind < 0.8:
            return buffer[tuple(index % size for index, size in zip(at, buffer.shape))]
        if kind < 0.97:
            return buffer[tuple(td.te.min(td.te.max(index, 0), size - 1) for index, size in zip(at, buffer.shape))]
        return buffer[tuple(at)]

    def condition(self, indices, values, depth):
        rng = self.rng
        op, kind = rng.choice(["<", "<", ">=", "==", "!="]), rng.random()
        if kind < 0.6:
            return binary(op, self.index(indices, 2), rng.choice([*indices, Const(2), Const(7)]))
        if kind < 0.8 or not depth:
            return binary(op, self.value(indices, values, 0), self.value(indices, values, depth))
        return binary(rng.choice(["and", "or"]), *(self.condition(indices, values, depth - 1) for _ in range(2)))

    def value(self, indices, values, depth):
        rng = self.rng
        if depth == 0 or rng.random() < 0.25:
            if values and rng.random() < 0.5:
                return rng.choice(values)
            return self.load(rng.choice(self.inputs), indices, 1) if rng.random() < 0.8 else self.index(indices, 2)
        a, b = self.value(indices, values, depth - 1), self.value(indices, values, depth - 1)
        if rng.random() < 0.3:
            return select(self.condition(indices, values, depth - 1), a, b)
        # A product of floats is left out: fused with a sum, it rounds differently.
        return binary(rng.choice(["+", "min", "max"] + ["*"] * ("float" not in a.dtype + b.dtype)), a, b)

    def arguments(self, n, numbers):
        shapes = [[n if size.vars else size.value for size in buffer.shape] for buffer in self.func.buffers]
        arrays = [numbers.integers(-3, 12, shape).astype(b.dtype) for b, shape in zip(self.func.buffers, shapes)]
        return [*arrays, self.rng.choice([0, 3, -5, 2**63 - 1, -(2**63)])]


def outcome(call):
    try:
        return call()[3]
    except InputError as error:
        assert "out of range" in str(error)
        return None


@pytest.mark.parametrize("seed", range(24 * ROUNDS))
def test_native_code_agrees_with_the_interpreter(seed):
    program, numbers = Program(random.Random(seed)), np.random.default_rng(seed)
    func, target = program.func, list(TARGETS.values())[seed % 3]
    compiled = td.build(td.lower(func) if seed % 5 == 0 else func, target, threads=2)
    if seed % 4 == 0:
        assert source_code(func, "f", td.Target("cpu", isa="avx512"), "asm")
    for n in (0, 5, 11):
        args = program.arguments(n, numbers)
        expected, actual = outcome(lambda: interpreted(func, args)), outcome(lambda: run(compiled, args, n == 5))  # noqa: B023
        assert (expected is None) == (actual is None), func
        if expected is not None:
            assert_same(actual, expected, label=func.script())

"""Random plain loops and stencil pipelines. Their default schedule, and any steps that are accepted, keep the answer.

Sums are of integers, so that any order gives the same bits. Floats, with NaNs among them, are only compared and moved.
"""

import warnings
from random import Random

import numpy as np

import treadle as td
from fuzz.mutation import showing
from treadle import te

_SIDE = 48
_PARAMETERS = {
    "A": ((_SIDE, _SIDE), "int32"),
    "B": ((_SIDE, _SIDE), "int32"),
    "C": ((_SIDE, _SIDE), "int32"),
    "U": ((_SIDE,), "int32"),
    "V": ((_SIDE,), "int32"),
    "P": ((_SIDE,), "int32"),  # valid indices, never written
    "F": ((_SIDE, _SIDE), "float32"),
    "G": ((_SIDE,), "float32"),
}
_EAGER = "cpu --threaded-work=32 --l2-bytes=4096"
"""So that small programs take the paths of large ones."""


class _Program:
    def __init__(self, random):
        self.random, self.lines, self.count = random, [], 0
        self.symbolic = random.random() < 0.25
        self.lines += ["    t = T.alloc_buffer((), 'int32')", f"    W = T.alloc_buffer(({_SIDE},), 'int32')"]
        self.lines += [f"    for w in range({_SIDE}):", "        W[w] = w"] * (has_w := random.random() < 0.3)
        self.vectors = ["U", "V"] + ["W"] * has_w
        for _ in range(random.randint(1, 2)):
            self.loop(1, [], [])

    def script(self):
        buffers = ", ".join(f'{name}: T.Buffer({shape}, "{dtype}")' for name, (shape, dtype) in _PARAMETERS.items())
        size = ["    n = T.min(X.shape[0], 44)"] * self.symbolic
        return "\n".join(["@T.prim_func", f'def f({buffers}, X: T.Buffer(("size",))):', *size, *self.lines])

    def fresh(self, stem):
        self.count += 1
        return f"{stem}{self.count}"

    def index(self, loops):
        var, pick = self.random.choice([*loops, *loops[-2:]]), self.random.random()
        odd = [f"{var} + 1", f"{var} + 2", f"P[{var}]", f"{var} // 2", "3", f"45 - {var}", f"max({var} - 1, 0)"]
        return var if pick < 0.7 else self.random.choice([*odd, f"({var} + {self.random.choice(loops)}) // 2"])

    def element(self, loops, matrices="AABBC"):
        if self.random.random() < 0.3:
            return f"{self.random.choice(self.vectors)}[{self.index(loops)}]"
        rows, columns = self.random.sample(loops, 2) if len(loops) > 1 else loops * 2
        return f"{self.random.choice(matrices)}[{self.index([rows])}, {self.index([columns])}]"

    def value(self, loops, scalars):
        a, b = (self.random.choice([self.element(loops)] * 3 + scalars) for _ in range(2))
        return self.random.choice([a, f"{a} * {b}", f"{a} * {b}", f"{a} + {b}", f"min({a}, {b})", f"{a} + 1"])

    def loop(self, depth, loops, scalars):
        var, last = self.fresh("i"), self.random.choice([3, 8, 17, 32, 33, 44, *["n"] * (4 * self.symbolic)])
        odd = [f"1, {last}", *(f"{each}" for each in loops), *(f"{each}, {last}" for each in loops)]
        odd += [f"min(P[{each}], 44)" for each in loops]
        self.lines.append(
            f"{'    ' * depth}for {var} in range({last if self.random.random() < 0.75 else self.random.choice(odd)}):"
        )
        scalars = list(scalars)
        for _ in range(self.random.choice([1, 1, 1, 2, 3])):
            self.statement(depth + 1, [*loops, var], scalars)

    def statement(self, depth, loops, scalars):
        random, pad = self.random, "    " * depth
        value, target = self.value(loops, scalars), random.choice([self.element(loops, "CCCB")] * 3 + scalars)
        kinds = ["loop"] * (9 - 3 * len(loops)) + ["total", "total", "best"] * (len(loops) < 3)
        match random.choice([*kinds, "store", "store", "add", "add", "most", "if", "while", "let", "shared"]):
            case "loop":
                self.loop(depth, loops, scalars)
            case "total":
                name, k = self.fresh("s"), self.fresh("k")
                self.lines += [f"{pad}{name} = T.int32(0)", f"{pad}for {k} in range({random.choice([5, 32, 40])}):"]
                self.lines += [f"{pad}    {name} += {self.value([*loops, k], [])}", f"{pad}{target} = {name}"]
                scalars.append(name)
            case "best":
                self.best(pad, loops)
            case "store":
                self.lines.append(f"{pad}{target} = {value}")
            case "add":
                self.lines.append(f"{pad}{target} {random.choice('+++-^')}= {value}")
            case "most":
                self.lines.append(f"{pad}{target} = max({target}, {value})")
            case "if":
                self.lines.append(f"{pad}if {random.choice([self.element(loops), loops[-1]])} % 3 == 1:")
                self.statement(depth + 1, loops, list(scalars))
            case "while":
                name = self.fresh("c")
                self.lines += [f"{pad}{name} = ({value}) & 15", f"{pad}while {name} > 2:", f"{pad}    {name} -= 3"]
                self.lines += [f"{pad}    {target} += 1", f"{pad}{self.element(loops, 'C')} = {name}"]
            case "let":
                name = self.fresh("x")
                self.lines += [
                    f"{pad}{name} = {value}",
                    f"{pad}{self.element(loops, 'C')} = 7",
                    f"{pad}{target} = {name}",
                ]
            case "shared":
                self.lines += [f"{pad}t[()] = {value}", f"{pad}{target} = t[()] * 3"]

    def best(self, pad, loops):
        best, place, k, row = self.fresh("b"), self.fresh("p"), self.fresh("k"), loops[-1]
        op, new = self.random.choice(["<", "<=", ">", ">="]), f"F[{row}, {k}]"
        self.lines += [f"{pad}{best} = G[{row}]", f"{pad}{place} = T.int32(-1)", f"{pad}for {k} in range(45):"]
        if self.random.random() < 0.5:
            self.lines += [f"{pad}    if {new} {op} {best}:", f"{pad}        {best}, {place} = {new}, T.int32({k})"]
        else:
            keeps = f"{best} {op} {new}"
            self.lines += [f"{pad}    with T.block('{best}'):", f"{pad}        keep = {keeps}"]
            self.lines += [f"{pad}        {place} = {place} if keep else T.int32({k})"]
            self.lines += [f"{pad}        {best} = {best} if keep else {new}"]
        self.lines += [f"{pad}G[{row}] = {best}", f"{pad}V[{row}] = {place}"]


def _arrays(random):
    rng = np.random.default_rng(random.getrandbits(32))
    arrays = {name: rng.integers(0, _SIDE, shape).astype(dtype) for name, (shape, dtype) in _PARAMETERS.items()}
    for name in "FG":
        arrays[name] %= 5
        arrays[name][rng.random(arrays[name].shape) < 0.01] = np.nan
    return [*arrays.values(), np.zeros(random.choice([0, 1, 7, 33, 50]), "float32")]


def _pipeline(random):
    sizes = [random.randint(40, 150) for _ in range(2)]
    height, width = (te.var(name) if random.random() < 0.15 else size for name, size in zip("hw", sizes))
    stages = [te.placeholder((height, width), "int32")]

    def formula(y, x):
        def read(source):
            dy, dx, scale = random.randint(-2, 2), random.randint(-2, 2), random.choice([1, 1, 1, 1, 2])
            row, column = y * scale + dy, x + dx
            if random.random() < 0.6:
                return source[te.max(te.min(row, height - 1), 0), te.max(te.min(column, width - 1), 0)]
            inside = (row >= 0) & (row < height) & (column >= 0) & (column < width)
            return te.if_then_else(inside, source[row, column], 1)

        if random.random() < 0.2:
            k = te.reduce_axis((0, 3))
            return te.sum(stages[-1][te.min(y + k, height - 1), x], k)
        return read(stages[-1]) * 3 + read(stages[-1]) - read(random.choice(stages))

    for _ in range(random.randint(2, 4)):
        stages.append(te.compute((height, width), formula))
    image = np.random.default_rng(random.getrandbits(32)).integers(0, 99, sizes).astype("int32")
    return te.create_prim_func([stages[0], stages[-1]]), [image, np.zeros_like(image)]


def _time_loop(random):
    """Sweeps of several reaches and ranges. Some depend on themselves, or run along another dimension."""
    rows, lines = (
        random.choice([200, 333, '"n"']),
        [f"    for t in range({random.choice(['7', '1, 5', 'A.shape[1]'])}):"],
    )

    def element(name, most):
        return f"{name}[i + {random.randint(-most, most)}, j]" if random.random() < 0.97 else f"{name}[j, j]"

    for _ in range(random.randint(1, 3)):
        target, *others = random.sample("ABC", 3)
        source = target if random.random() < 0.1 else others[0]
        lines += [f"        for i in range({random.randint(2, 9)}, A.shape[0] - {random.randint(2, 40)}):"]
        lines += ["            for j in range(9):", f"                x = {element(source, 2)} * 3 + t"]
        lines += [f"                {element(target, 1)} = x - {element(others[1], 1)}"]
    parameters = ", ".join(f'{name}: T.Buffer(({rows}, 9), "int32")' for name in "ABC")
    rng, length = (
        np.random.default_rng(random.getrandbits(32)),
        rows if isinstance(rows, int) else random.randint(9, 300),
    )
    arrays = [rng.integers(0, 99, (length, 9)).astype("int32") for _ in range(3)]
    return td.parse("\n".join(["@T.prim_func", f"def main({parameters}):", *lines])), arrays


def _random_steps(random, sch):
    """The names of those that were accepted."""
    sch.infer_blocks()
    for _ in range(10):
        blocks = sch.get_child_blocks(sch.get_block("root"))
        if not (blocks and (loops := sch.get_loops(block := random.choice(blocks)))):
            continue
        loop, other = random.choice(loops), random.choice(loops)
        name, *args = random.choice(
            [
                *[("distribute", loop), ("privatize", loop), ("split", loop, [None, 8]), ("split", loop, [4, None])],
                *[("rfactor", loop, 0), ("skew", loop, other), ("reorder", loop, other), ("parallel", loop)],
                *[("vectorize", loop), ("store_at", block, 0, loop), ("rolling_buffer", block, 0)],
                ("tile_time", loops[0], random.randint(1, 3), random.choice([8, 16, 40, 64])),
                ("compute_at", block, random.choice(sch.get_loops(blocks[-1]) or loops)),
            ]
        )
        try:
            getattr(sch, name)(*args)
            yield name
        except td.ScheduleError:
            pass


def _results(function, arrays):
    function(*(arrays := [array.copy() for array in arrays]))
    return arrays


def check(seed):
    random = Random(seed)
    special = {0: _pipeline, 3: _time_loop}.get(seed % 5)
    func, arrays = special(random) if special else (td.parse(_Program(random).script()), _arrays(random))
    wanted, sch = _results(td.build(func), arrays), td.Schedule(func, debug_mask="all")
    with showing(func.script()), warnings.catch_warnings(action="ignore", category=td.PerformanceWarning):
        compiled = td.compile(func, _EAGER, threads=3)
        np.testing.assert_equal(_results(compiled, arrays), wanted)
        assert td.structural_equal(td.parse(compiled.kernels[0].scheduled.script()), compiled.kernels[0].scheduled)
        yield from {"right", *(f"default {step.name}" for step in compiled.kernels[0].trace)}
        yield from set(_random_steps(random, sch))
    with showing((func.script(), sch.trace.simplified().as_python())):
        np.testing.assert_equal(_results(td.build(sch.mod, threads=3), arrays), wanted)

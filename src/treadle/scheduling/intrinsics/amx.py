"""The built-in intrinsics for AMX.

Each makes a strip of a matmul or a convolution, 32 columns wide, from one packed panel of the weights. It configures
the tile registers and leaves nothing in them, so it can stand anywhere.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from treadle import dtype as dt
from treadle.ir import instructions as x86
from treadle.ir.expr import ONE, ZERO, Address, Buffer, Call, Const, Expr, SizeVar, Var, as_indices
from treadle.ir.gpu_builtins import builtin
from treadle.ir.indexing import flat_index
from treadle.ir.instructions import STRIP_SIDE, TILE_BYTES, TILE_ROWS, Instruction
from treadle.ir.stmt import Axis, AxisKind, Block, Body, Evaluate, For, LoopKind, PrimFunc, Stmt, Store
from treadle.ir.visit import nest

_N = r"([1-9]\d{0,8})"
_NAME = re.compile(rf"([a-z0-9]+)_(?:{_N}x)?{_N}x{STRIP_SIDE}x{_N}(?:_{_N}x{_N}_stride{_N})?(_prefetch)?")


@dataclass(frozen=True)
class Strip:
    """`rows` is (rows,) for a matmul, and (height, width) for a convolution, which also has a `window` of two sizes.

    With `prefetch`, it asks as it goes for the memory after the panel, where the next one is.
    """

    instruction: Instruction
    rows: tuple[int, ...]
    depth: int
    window: tuple[int, ...] = ()
    stride: int = 1
    prefetch: bool = False

    @staticmethod
    def named(name: str) -> Strip | None:
        found = _NAME.fullmatch(name)
        if found is None or found[1] not in x86.TILE_INSTRUCTIONS or bool(found[2]) != bool(found[5]):
            return None
        rows, window = (tuple(int(x) for x in sizes if x) for sizes in (found.group(2, 3), found.group(5, 6)))
        strip = Strip(x86.TILE_INSTRUCTIONS[found[1]], rows, int(found[4]), window, int(found[7] or 1), bool(found[8]))
        return strip if strip.is_whole else None

    @property
    def name(self) -> str:
        sizes = "x".join(map(str, (*self.rows, STRIP_SIDE, self.depth)))
        window = "_{}x{}_stride{}".format(*self.window, self.stride) if self.window else ""
        return f"{self.instruction.name}_{sizes}{window}{'_prefetch' * self.prefetch}"

    @property
    def square(self) -> tuple[int, ...]:
        """The rows whose sums the registers hold at once: two tiles, one under the other."""
        return (2, TILE_ROWS) if self.window else (STRIP_SIDE,)

    @property
    def step(self) -> int:
        """How much of the depth a tile holds."""
        return TILE_ROWS * self.instruction.depth

    @property
    def is_whole(self) -> bool:
        return not any(size % part for size, part in zip((*self.rows, self.depth), (*self.square, self.step)))

    def functions(self) -> tuple[PrimFunc, PrimFunc]:
        """The description and the implementation."""
        word, instruction = self.instruction.depth, self.instruction
        last = self._under([Const(size - 1) for size in self.rows], [Const(size - 1) for size in self.window])
        a = _strided("A", (*(index + 1 for index in last), self.depth), instruction.first)
        b = Buffer("B", as_indices((*self.window, self.depth // word, STRIP_SIDE, word)), instruction.second)
        c = _strided("C", (*self.rows, STRIP_SIDE), instruction.result)
        return PrimFunc((a, b, c), self._described(a, b, c)), PrimFunc((a, b, c), self._on_tiles(a, b, c))

    def _under(self, row: Sequence[Expr], tap: Sequence[Expr]) -> list[Expr]:
        """The row of A that a tap of the window for a row of the result falls on."""
        return [i * self.stride + r for i, r in zip(row, tap)] if self.window else list(row)

    def _described(self, a: Buffer, b: Buffer, c: Buffer) -> Body:
        sizes, word, count = (*self.rows, STRIP_SIDE, *self.window, self.depth), self.instruction.depth, len(c.shape)
        loops = [Var(f"i{number}") for number in range(len(sizes))]
        axes = tuple(
            Axis(Var(f"v{number}"), Const(size), AxisKind.SPATIAL if number < count else AxisKind.REDUCE, loop)
            for number, (loop, size) in enumerate(zip(loops, sizes))
        )
        (*row, j), (*tap, k) = ([axis.var for axis in part] for part in (axes[:count], axes[count:]))
        term = a[(*self._under(row, tap), k)].astype(c.dtype) * b[(*tap, k // word, j, k % word)].astype(c.dtype)
        init, update = (Store(c, (*row, j), value) for value in (Const(0, c.dtype), c[(*row, j)] + term))
        return _nest(loops, sizes, (Block("strip", axes, (update,), init=(init,)),))

    def _on_tiles(self, a: Buffer, b: Buffer, c: Buffer) -> Body:
        """Registers 0 to 3 hold two by two tiles of sums, 4 and 5 A, and 6 and 7 B."""
        squares = [size // part for size, part in zip(self.rows, self.square)]
        steps = [*self.window, self.depth // self.step]
        square, step = [Var("square") for _ in squares], [Var("step") for _ in steps]
        *tap, k = step

        def first_row(i: int) -> list[Expr]:
            top, *others = (var * part for var, part in zip(square, self.square))
            return [top + i * self.square[0] // 2, *others]

        def left(i: int) -> Stmt:
            corner = (*self._under(first_row(i), tap), k * self.step)
            return _move(x86.TILE_LOAD, 4 + i, a, corner, a.element_strides[-2] * self.stride)

        def right(j: int) -> Stmt:
            return _move(x86.TILE_LOAD, 6 + j, b, (*tap, k * TILE_ROWS, j * TILE_ROWS, 0), b.element_strides[-3])

        def multiply(i: int, j: int) -> Stmt:
            return builtin(x86.TILE_PREFIX + self.instruction.name, 2 * i + j, 4 + i, 6 + j)

        def store(i: int, j: int) -> Stmt:
            return _move(x86.TILE_STORE, 2 * i + j, c, (*first_row(i), j * TILE_ROWS), c.element_strides[-2])

        # Each load comes just before its first use, since a register is not free until its last product is done.
        summing = [left(0), right(0), multiply(0, 0), right(1), multiply(0, 1), left(1), multiply(1, 0), multiply(1, 1)]
        if self.prefetch:
            summing.append(_prefetch(b, [*square, *step], squares, steps))
        zeros = [builtin(x86.TILE_ZERO, register) for register in range(4)]
        body = (*zeros, *_nest(step, steps, tuple(summing)), *(store(i, j) for i in range(2) for j in range(2)))
        return builtin(x86.TILE_CONFIGURE), *_nest(square, squares, body), builtin(x86.TILE_RELEASE)


def _strided(name: str, shape: Sequence[Expr | int], dtype: str) -> Buffer:
    strides = (*(SizeVar(f"{name}_stride{axis}") for axis in range(len(shape) - 1)), ONE)
    return Buffer(name, as_indices(shape), dtype, strides=strides)


def _nest(loops: Sequence[Var], extents: Sequence[int], body: Body) -> Body:
    return nest([For(loop, Const(extent), ()) for loop, extent in zip(loops, extents)], body)


def _move(name: str, register: int, buffer: Buffer, corner: Sequence[Expr | int], row_stride: Expr) -> Stmt:
    return builtin(name, register, Address(buffer, as_indices(corner)), row_stride * dt.itemsize(buffer.dtype))


def _prefetch(panel: Buffer, loops: Sequence[Var], squares: Sequence[int], steps: Sequence[int]) -> Stmt:
    """One turn's share of the next panel. A step reads two tiles of this one, and a tile's row is a cache line."""
    turn = flat_index(loops, as_indices((*squares, *steps)))
    line, lines = Var("line"), -(-2 * TILE_ROWS // math.prod(squares))
    distance = (math.prod(steps) * 2 * TILE_ROWS + turn * lines + line) * TILE_BYTES
    hint = Evaluate(Call("prefetch", (Address(panel, (ZERO,) * len(panel.shape)), distance), "int32"))
    return For(line, Const(lines), (hint,), kind=LoopKind.UNROLLED)

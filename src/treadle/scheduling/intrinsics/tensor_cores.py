"""The built-in intrinsics for NVIDIA's tensor cores, under TVM's names. A warp runs each on 16 by 16 tiles."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence

from treadle.ir import gpu_builtins as builtins
from treadle.ir.expr import ZERO, Address, Buffer, Const, Expr, SizeVar, Var
from treadle.ir.stmt import Axis, AxisKind, Block, For, PrimFunc, Store
from treadle.ir.visit import nest

_SIDE = Const(builtins.FRAGMENT_SIDE)
_DTYPES = {"f16": "float16", "f32": "float32"}
_PLACE = "(global|shared|shared_dyn)"
_A, _B, _ACCUMULATOR = builtins.FRAGMENT_SCOPES

Pair = tuple[PrimFunc, PrimFunc]


def tensor_core_intrinsic(name: str) -> Pair | None:
    """The description and the implementation, if there is an intrinsic of this name."""
    if found := re.fullmatch("wmma_fill_16x16x16_(f16|f32)", name):
        return _fill(_DTYPES[found[1]])
    if found := re.fullmatch(f"wmma_load_16x16x16_f16_(a|b|b_trans)_{_PLACE}", name):
        return _copy(builtins.WMMA_LOAD, "float16", found[2].replace("_", "."), _A if found[1] == "a" else _B)
    if found := re.fullmatch("wmma_sync_16x16x16_f16f16(f16|f32)(_trans)?", name):
        return _multiply(_DTYPES[found[1]], is_transposed=bool(found[2]))
    if found := re.fullmatch(f"wmma_store_16x16x16_(f16|f32)_{_PLACE}", name):
        return _copy(builtins.WMMA_STORE, _DTYPES[found[1]], _ACCUMULATOR, found[2].replace("_", "."))
    return None


def _fill(dtype: str) -> Pair:
    c = _tile("C", dtype, _ACCUMULATOR)
    description = _described([c], "SS", lambda i, j: Store(c, (i, j), Const(0, dtype)))
    return description, PrimFunc((c,), (builtins.builtin(builtins.WMMA_FILL, _corner(c), Const(0, "float32")),))


def _copy(function: str, dtype: str, source_scope: str, target_scope: str) -> Pair:
    a, c = _tile("A", dtype, source_scope), _tile("C", dtype, target_scope)
    fragment, memory = (a, c) if function == builtins.WMMA_STORE else (c, a)
    call = builtins.builtin(function, _corner(fragment), _corner(memory), memory.element_strides[0])
    return _described([a, c], "SS", lambda i, j: Store(c, (i, j), a[i, j])), PrimFunc((a, c), (call,))


def _multiply(dtype: str, is_transposed: bool) -> Pair:
    a, b, c = _tile("A", "float16", _A), _tile("B", "float16", _B), _tile("C", dtype, _ACCUMULATOR)

    def step(i: Expr, j: Expr, k: Expr) -> Store:
        right = b[j, k] if is_transposed else b[k, j]
        return Store(c, (i, j), c[i, j] + a[i, k].astype(dtype) * right.astype(dtype))

    function = builtins.WMMA_MULTIPLY_TRANSPOSED if is_transposed else builtins.WMMA_MULTIPLY
    call = builtins.builtin(function, _corner(c), _corner(a), _corner(b))
    return _described([a, b, c], "SSR", step), PrimFunc((a, b, c), (call,))


def _tile(name: str, dtype: str, scope: str) -> Buffer:
    return Buffer(name, (_SIDE, _SIDE), dtype, scope, (SizeVar(f"{name}_stride"), Const(1)))


def _corner(tile: Buffer) -> Address:
    return Address(tile, (ZERO, ZERO))


def _described(tiles: Sequence[Buffer], kinds: str, store: Callable[..., Store]) -> PrimFunc:
    loops = [Var(name) for name in "ijk"[: len(kinds)]]
    axes = tuple(
        Axis(Var(f"v{loop.name}"), _SIDE, AxisKind.SPATIAL if kind == "S" else AxisKind.REDUCE, loop)
        for loop, kind in zip(loops, kinds)
    )
    block = Block("tile", axes, (store(*(axis.var for axis in axes)),))
    return PrimFunc(tuple(tiles), nest([For(loop, _SIDE, ()) for loop in loops], (block,)))

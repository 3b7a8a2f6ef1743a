"""Hints on loops, blocks and the root block. They print and parse, and never change what is computed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.ir.stmt import VIEW_EFFECTS, Block, For, PrimFunc
from treadle.scheduling.handles import BlockLike, LoopRV
from treadle.scheduling.state import ScheduleState
from treadle.scheduling.tree import Refusal, replaced


def annotate(state: ScheduleState, block_or_loop: BlockLike | LoopRV, ann_key: str, ann_val: object) -> None:
    """Sets a hint on a loop, a block or the root block: a string, a number, or a list or a dict of those.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0

    Step::

        sch.annotate(sch.get_loops("B")[0], "hint", 4)

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in T.serial(8, annotations={"hint": 4}):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
    """
    function, target = state.statement(block_or_loop)
    if ann_key == VIEW_EFFECTS:
        raise Refusal(f"{ann_key!r} is trusted, and so only tensorize sets it", target, "Choose another key.")
    func = state.mod[function]
    new = {**(target or func).annotations, ann_key: _frozen(ann_val, target, 2)}
    state.commit(function, _with_annotations(func, target, new), mark=isinstance(target, For), moves_work=False)


def unannotate(state: ScheduleState, block_or_loop: BlockLike | LoopRV, ann_key: str) -> None:
    """Removes a hint.

    Before::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    T.block_attr({"hint": 4})
                    B[vi] = A[vi] * 2.0

    Step::

        sch.unannotate("B", "hint")

    After::

        @T.prim_func
        def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
            for i in range(8):
                with T.block("B"):
                    vi = T.axis.spatial(8, i)
                    B[vi] = A[vi] * 2.0
    """
    function, target = state.statement(block_or_loop)
    func = state.mod[function]
    old = (target or func).annotations
    if ann_key not in old:
        raise Refusal(f"it has no annotation {ann_key!r}", target, f"It has: {', '.join(map(repr, old)) or 'none'}.")
    new = {name: value for name, value in old.items() if name != ann_key}
    state.commit(function, _with_annotations(func, target, new), mark=False)


def _with_annotations(func: PrimFunc, target: For | Block | None, new: Mapping[str, Any]) -> PrimFunc:
    """`target` is None for the root block."""
    if target is None:
        return replace(func, annotations=new)
    return replaced(func, {target: (replace(target, annotations=new),)})


def _frozen(value: object, at: For | Block | None, depth: int) -> object:
    """The value as the IR keeps it, if a trace can keep it too."""
    if isinstance(value, list | tuple) and depth:
        return tuple(_frozen(item, at, depth - 1) for item in value)
    if isinstance(value, dict) and depth and all(isinstance(key, str) for key in value):
        return {key: _frozen(item, at, depth - 1) for key, item in value.items()}
    if isinstance(value, int | str) or (isinstance(value, float) and math.isfinite(value)):
        return value
    advice = "Give a string, a finite number, or lists and dicts of those, at most two deep."
    raise Refusal(f"an annotation cannot hold this {type(value).__name__}", at, advice)

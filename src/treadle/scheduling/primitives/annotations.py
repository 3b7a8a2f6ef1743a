"""Hints on loops, blocks and the root block. They print and parse, and never change what is computed."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from treadle.ir.stmt import VIEW_EFFECTS, Block, For, PrimFunc
from treadle.scheduling.tree import Refusal, replaced


def annotate(func: PrimFunc, target: For | Block | None, key: str, value: object) -> PrimFunc:
    """`target` is None for the root block."""
    if key == VIEW_EFFECTS:
        raise Refusal(f"{key!r} is trusted, and so only tensorize sets it", target, "Choose another key.")
    return _with_annotations(func, target, {**(target or func).annotations, key: _frozen(value, target, 2)})


def unannotate(func: PrimFunc, target: For | Block | None, key: str) -> PrimFunc:
    old = (target or func).annotations
    if key not in old:
        raise Refusal(f"it has no annotation {key!r}", target, f"It has: {', '.join(map(repr, old)) or 'none'}.")
    return _with_annotations(func, target, {name: value for name, value in old.items() if name != key})


def _with_annotations(func: PrimFunc, target: For | Block | None, new: Mapping[str, Any]) -> PrimFunc:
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

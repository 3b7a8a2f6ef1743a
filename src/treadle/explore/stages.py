"""A kernel's stages as text."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import asdict
from operator import methodcaller
from typing import TYPE_CHECKING, Any

from treadle.driver.backends import SOURCE_KINDS
from treadle.target import Target

if TYPE_CHECKING:
    from treadle.driver.kernels import Kernel


def _tree(kernel: Kernel) -> str:
    from treadle.explore.schedule_tree import schedule_tree  # the command lists the stages without loading the IR

    return str(schedule_tree(kernel))


STAGES: dict[str, Callable[[Kernel], str]] = {
    "ops": lambda kernel: "\n".join(kernel.ops),
    "nodes": lambda kernel: "\n".join(kernel.nodes),
    "func": lambda kernel: kernel.func.script(),
    "trace": lambda kernel: str(kernel.trace),
    "scheduled": lambda kernel: kernel.scheduled.script(),
    "tree": _tree,
    "lowered": lambda kernel: kernel.lowered.script(),
    "source": methodcaller("source"),
    **{kind: methodcaller("source", kind) for kind in SOURCE_KINDS},
}


def language_of(stage: str, target: Target) -> str:
    """As Pygments names it."""
    if stage == "source":
        stage = next(kind for kind, owner in SOURCE_KINDS.items() if owner == target.kind)
    if stage in SOURCE_KINDS:
        return {"asm": "gas", "opencl": "c"}.get(stage, stage)
    return "text" if stage in ("ops", "nodes", "tree") else "python"


def facts_of(kernel: Kernel) -> dict[str, Any]:
    """What is known of a kernel besides its stages, as JSON data."""
    facts = {key: getattr(kernel, key) for key in ("name", "ops", "nodes", "origin", "rule", "warnings")}
    return facts | {"choices": {name: asdict(choice) for name, choice in kernel.choices.items()}}

"""What `apply` did, read off the function before and after it, so that no schedule has to keep account."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from treadle.analysis.accesses import footprint
from treadle.analysis.structure import contraction
from treadle.ir.stmt import SCHEDULED, Block, PrimFunc, Stmt
from treadle.schedules.choices import Choice
from treadle.schedules.context import is_untouched, volume
from treadle.schedules.stages import Stages
from treadle.scheduling.tree import find


@dataclass(frozen=True)
class Fused:
    """`into` names the block in whose nest the work is now done."""

    into: str
    reason: str


@dataclass(frozen=True)
class Report:
    """Block names, as they were before the call.

    `scheduled` are those that the library scheduled or fused, and `fused` says where each of the latter went. `left`
    are those that are still yours, and `why_left` has the reason for each. `rules` names the rule that took each
    block, and `rule` the one that took most of the work. `warnings` and `choices` are as a compiled kernel's are.
    `cost` estimates the function's work, in scalar statements.
    """

    scheduled: tuple[str, ...]
    left: tuple[str, ...]
    fused: Mapping[str, Fused] = field(default_factory=dict)
    why_left: Mapping[str, str] = field(default_factory=dict)
    rules: Mapping[str, str] = field(default_factory=dict)
    choices: Mapping[str, Choice] = field(default_factory=dict)
    rule: str | None = None
    warnings: tuple[str, ...] = ()
    cost: int = 0

    def __str__(self) -> str:
        rows = [(name, "scheduled") for name in self.scheduled if name not in self.fused]
        rows += [(name, f"fused into {each.into}: {each.reason}") for name, each in self.fused.items()]
        rows += [(name, f"left: {self.why_left[name]}") for name in self.left]
        width = max((len(name) for name, _ in rows), default=0)
        lines = [f"{name:<{width}}  {text}" for name, text in rows]
        return "\n".join([*lines, *(f"warning: {warning}" for warning in self.warnings)])


def why_left(func: PrimFunc, block: Block, is_named: bool) -> str:
    if block.name in func.attrs.get(SCHEDULED, ()):
        return "it is scheduled already"
    if not is_untouched(func, block):
        return "it is not alone in a plain nest, with one loop for each axis"
    return "no library schedule fits it, so it keeps its loops" if is_named else "it is not among the blocks named"


class Outcome:
    """Where the work of each of the old `stages` is in `func`."""

    def __init__(self, stages: Stages, func: PrimFunc) -> None:
        self._stages, self._func = stages, func
        writes = (access for access in footprint(func).accesses if access.is_write)
        self._writes = {write.buffer.name: write for write in writes}
        self.nests: dict[str, Stmt | None] = {}
        self._inlined: set[str] = set()
        for name in reversed(stages.blocks):
            self.nests[name] = self._nest_of(name)

    def _nest_of(self, name: str) -> Stmt | None:
        if path := find(self._func, self._stages.blocks[name].identity):
            return path[0]
        for buffer in self._stages.outputs[name]:  # it was folded into a block that now writes its result
            if buffer.name in self._writes:
                return self._writes[buffer.name].site.path[0]
        self._inlined.add(name)
        return next(filter(None, map(self.nests.get, self._stages.readers[name])), None)

    def fusions(self, names: Collection[str], requests: Mapping[str, str]) -> dict[str, Fused]:
        members: dict[Stmt | None, list[str]] = {}
        for name in self._stages.blocks:
            members.setdefault(self.nests[name], []).append(name)
        anchors = {nest: self._anchor(group) for nest, group in members.items() if nest is not None}
        fused = {}
        for name in names:
            into = requests.get(name) or anchors.get(self.nests[name], name)  # type: ignore[arg-type]
            if into != name:
                fused[name] = Fused(into, self._reason(name, into, is_requested=name in requests))
        return fused

    def _anchor(self, group: list[str]) -> str:
        """The block that a nest is for: its largest matmul, its only reduction, or else its last block."""
        sums = [self._stages.blocks[name] for name in group if self._stages.blocks[name].init]
        matmuls = [block for block in reversed(sums) if _is_product(block)]
        if matmuls or len(sums) == 1:
            return max(matmuls or sums, key=lambda block: volume(block.axes)).name
        return group[-1]

    def _reason(self, name: str, into: str, is_requested: bool) -> str:
        if name in self._stages.downstream(into) and self._stages.blocks[into].init:
            reason = f"it uses each result of {into} where that is made, so those never go to memory"
            rivals = self._rivals(name, into)
            if rivals and not is_requested:
                reason += f'; {rivals[0]} has run by then, and fuse={{"{name}": "{rivals[0]}"}} chooses it instead'
        elif name in self._inlined:
            reason = "it is one formula for each element, so it is computed where it is read"
        else:
            scopes = [self._writes[b.name].buffer.scope for b in self._stages.outputs[name] if b.name in self._writes]
            place = " in shared memory" if any(scope.startswith("shared") for scope in scopes) else ""
            reason = f"only the nest of {into} reads it, so it is computed there, a part at a time{place}"
        return f"fuse= asked for it; {reason}" if is_requested else reason

    def _rivals(self, name: str, into: str) -> list[str]:
        """The other reductions that only this block reads."""
        stages = self._stages
        feeders = (other for other, block in stages.blocks.items() if block.init and stages.readers[other] == [name])
        return [other for other in feeders if self.nests[other] is not self.nests[into]]


def _is_product(block: Block) -> bool:
    found = contraction(block)
    return found is not None and found.left is not found.right

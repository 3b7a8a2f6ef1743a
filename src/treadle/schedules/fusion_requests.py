"""Carrying out `fuse=`: which producer takes an epilogue, and which producers run inside their consumer."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from treadle.errors import ScheduleError
from treadle.schedules.context import Context
from treadle.schedules.report import Outcome
from treadle.schedules.stages import Stages
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.tree import find


def implied_by_scopes(stages: Stages, names: Collection[str]) -> dict[str, str]:
    """Shared memory lasts for one launch, so a block that was put there must run inside the next reduction."""
    pairs = {}
    for name in names:
        if any(buffer.scope.startswith("shared") for buffer in stages.outputs[name]):
            later = stages.in_order(stages.downstream(name))
            into = next((each for each in later if stages.blocks[each].init), later[-1] if later else name)
            if into != name and into in names:
                pairs[name] = into
    return pairs


@dataclass(frozen=True)
class FusionRequests:
    """`pairs` maps a block's name to that of the block to fuse it into. `handles` has the blocks that may change."""

    pairs: Mapping[str, str]
    stages: Stages
    handles: Mapping[str, BlockRV]

    def require_sensible(self) -> None:
        for name, into in self.pairs.items():
            for each in (name, into):
                self.stages.require(each)
                if each not in self.handles:
                    raise self._refusal(name, f'"{each}" is scheduled already, or is not among the blocks named')
            if name not in self.stages.downstream(into) and into not in self.stages.downstream(name):
                raise self._refusal(name, "neither uses the result of the other")

    def reserve_epilogues(self, ctx: Context) -> None:
        """A block that has been inlined passes its promise on to its reader."""
        for name, into in self.pairs.items():
            if name in self.stages.downstream(into):
                ctx.takers[self._survivor(ctx, name)] = self._pending(ctx, self.stages.with_helpers(into))

    def inner_producers(self, ctx: Context) -> dict[BlockRV, list[BlockRV]]:
        """For each consumer that was named, the stages to compute inside it, in the order in which they run."""
        wanted: dict[BlockRV, set[str]] = {}
        for name, into in self.pairs.items():
            if into in (later := self.stages.downstream(name)):
                between = (each for each in later if into in self.stages.downstream(each))
                wanted.setdefault(self._survivor(ctx, into), set()).update(self.stages.with_helpers(name), between)
        return {consumer: self._pending(ctx, self.stages.in_order(names)) for consumer, names in wanted.items()}

    def require_granted(self, outcome: Outcome) -> None:
        for name, into in self.pairs.items():
            if outcome.nests[name] is not outcome.nests[into]:
                raise self._refusal(name, self._obstacle(name, into))

    def _obstacle(self, name: str, into: str) -> str:
        first = into if name in self.stages.downstream(into) else name
        if len(readers := self.stages.readers[first]) > 1:
            return f'{" and ".join(readers)} each read "{first}"'
        return "an epilogue must be one formula that reads each result once, of a producer that is not an output"

    def _survivor(self, ctx: Context, name: str) -> BlockRV:
        while not find(ctx.func, self.handles[name].identity) and self.stages.readers[name]:
            name = self.stages.readers[name][0]
        return self.handles[name]

    def _pending(self, ctx: Context, names: list[str]) -> list[BlockRV]:
        return [self.handles[name] for name in names if self.handles.get(name) in ctx.pending]

    def _refusal(self, name: str, reason: str) -> ScheduleError:
        return ScheduleError(
            f'cannot fuse "{name}" into "{self.pairs[name]}": {reason}.\n'
            "Leave it out of fuse=, or place it by hand with compute_at or reverse_compute_at."
        )

"""The library's schedule for each kind of block, to call on one block. Each fits `register` as it is."""

from treadle.errors import ScheduleError
from treadle.schedules.default import open_context, schedule_pending
from treadle.schedules.kinds import kind_of
from treadle.schedules.report import Report
from treadle.schedules.table import UserRules
from treadle.scheduling.handles import BlockLike
from treadle.scheduling.schedule import BaseSchedule
from treadle.target import Target


def schedule_matmul(sch: BaseSchedule, block: BlockLike, target: Target | str = "cpu") -> Report:
    """Tiles a matmul, plain or batched."""
    return _schedule_alone("matmul", sch, block, target)


def schedule_conv(sch: BaseSchedule, block: BlockLike, target: Target | str = "cpu") -> Report:
    """Tiles a convolution, ordinary or grouped, as a matmul whose rows are pixels."""
    return _schedule_alone("conv", sch, block, target)


def schedule_window(sch: BaseSchedule, block: BlockLike, target: Target | str = "cpu") -> Report:
    """Schedules a depthwise convolution or a pool, with neighbouring results side by side."""
    return _schedule_alone("window", sch, block, target)


def schedule_reduction(sch: BaseSchedule, block: BlockLike, target: Target | str = "cpu") -> Report:
    """Schedules any other reduction. The name of a softmax or a normalisation stands for all its stages."""
    return _schedule_alone("reduction", sch, block, target)


def schedule_injective(sch: BaseSchedule, block: BlockLike, target: Target | str = "cpu") -> Report:
    """Schedules a block that is one formula for each element."""
    return _schedule_alone("injective", sch, block, target)


def _schedule_alone(kind: str, sch: BaseSchedule, block: BlockLike, target: Target | str) -> Report:
    ctx = open_context(sch, target, [block])
    found = sch.get(block)
    if ctx.handle(found) is None:
        reason = "it is scheduled already, or is not alone in a plain nest with one loop for each axis"
        raise ScheduleError(f'cannot schedule_{kind} block "{found.name}": {reason}.\nUse the primitives on it.')
    kinds = [kind_of(ctx.block(handle)) for handle in ctx.pending]
    if kind not in kinds:
        own = next((each for each in kinds if each != "injective"), "injective")
        advice = f"Use schedules.schedule_{own}, or schedules.apply." if own else "Use schedules.apply."
        raise ScheduleError(f'cannot schedule_{kind} block "{found.name}": its kind is {own or "opaque"}.\n{advice}')
    if kind == "injective" and set(kinds) != {kind}:
        ctx.pending[:] = [handle for handle in ctx.pending if handle.identity is found.identity]
    return schedule_pending(ctx, UserRules(), {}, is_whole=False)

"""Choosing a schedule for each block of a kernel."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from treadle.errors import ScheduleError
from treadle.ir.expr import TRUE, ZERO, Buffer
from treadle.ir.stmt import SCHEDULED, Block, LoopKind, PrimFunc
from treadle.ir.visit import blocks_in, same
from treadle.schedules.context import Chooser, Context, is_injective
from treadle.schedules.cpu.amx import is_strips, strips
from treadle.schedules.cpu.attention import attention, is_attention
from treadle.schedules.cpu.elementwise import elementwise, is_elementwise
from treadle.schedules.cpu.gemm import is_matmul, matmul
from treadle.schedules.cpu.loops import has_rows_of_loops, rows_of_loops
from treadle.schedules.cpu.rows import rows, shares_rows
from treadle.schedules.cpu.windows import is_window, window
from treadle.schedules.cpu.winograd import bilinear, is_bilinear
from treadle.schedules.fusion_requests import FusionRequests, implied_by_scopes
from treadle.schedules.gpu import rules as gpu
from treadle.schedules.kinds import KINDS, kind_of
from treadle.schedules.registry import is_customized, registered
from treadle.schedules.report import Outcome, Report
from treadle.schedules.stages import Stages
from treadle.schedules.steps.inlining import inline_cheap_stages
from treadle.scheduling.schedule import Schedule
from treadle.scheduling.trace import BlockRV
from treadle.scheduling.tree import own_loops, path_to
from treadle.target import Target, as_target
from treadle.target.gpu import GPUTarget

_RULES = (
    (is_attention, attention),
    (is_bilinear, bilinear),
    (is_strips, strips),
    (is_matmul, matmul),
    (is_window, window),
    (shares_rows, rows),
    (has_rows_of_loops, rows_of_loops),
)
"""Each schedule, after the test for its blocks. The earlier ones take their epilogues and stages with them."""


def apply(
    sch: Schedule,
    target: Target | str = "cpu",
    blocks: Sequence[str | BlockRV] | None = None,
    fuse: Mapping[str, str] | None = None,
    constants: Iterable[int] = (),
    choose: Chooser | None = None,
) -> Report:
    """Gives the default schedule to the named blocks, or to all that have not been scheduled by hand.

    An operator's name also stands for its helper stages, such as `conv_pad`. `fuse={"add": "conv"}` says whose nest a
    block goes into; if that cannot be done, nothing is. `constants` are the positions of the parameters that are the
    same in every call: they are packed for free. `choose(name, default, options)` is asked at each of the schedules'
    decisions, such as the size of a tile.
    """
    if not isinstance(fuse, Mapping | None):
        raise ScheduleError(f'fuse maps a block to the one that takes it, as in {{"add": "conv"}}, not {fuse!r}')
    return schedule_pending(open_context(sch, target, blocks, constants, choose), fuse or {}, is_whole=blocks is None)


def schedule_pending(ctx: Context, fuse: Mapping[str, str], is_whole: bool, asks_registry: bool = True) -> Report:
    """`is_whole` is whether every block was asked for, and so those in irregular loops too."""
    before, stages = ctx.func, Stages(ctx.func)
    handles = {ctx.block(handle).name: handle for handle in ctx.pending}
    implied = implied_by_scopes(stages, handles) if isinstance(ctx.target, GPUTarget) else {}
    requests = FusionRequests({**implied, **fuse}, stages, handles)
    requests.require_sensible()
    with ctx.atomically():
        inline_cheap_stages(ctx)
        requests.reserve_epilogues(ctx)
        inner = requests.inner_producers(ctx)
        if isinstance(ctx.target, GPUTarget):
            unfinished, irregular = [], _schedule_for_gpu(ctx, inner, is_whole, asks_registry)
        else:
            unfinished, irregular = _schedule_for_cpu(ctx, inner, asks_registry), []
        outcome = Outcome(stages, ctx.func)
        requests.require_granted(outcome)
    undone = (*ctx.pending, *unfinished)
    done = stages.in_order([*irregular, *(name for name, handle in handles.items() if handle not in undone)])
    left = [block for block in blocks_in(before.body) if block.name not in done]
    reasons = {block.name: _why_left(before, block, block.name in handles or is_whole) for block in left}
    fused = outcome.fusions([name for name in done if name in handles], fuse)
    return Report(tuple(done), tuple(block.name for block in left), fused, reasons)


def open_context(
    sch: Schedule,
    target: Target | str,
    blocks: Sequence[str | BlockRV] | None = None,
    constants: Iterable[int] = (),
    choose: Chooser | None = None,
) -> Context:
    """Its pending blocks are those among `blocks`, or among all, that nobody has scheduled yet."""
    if not isinstance(sch, Schedule):
        raise ScheduleError(f"expected a td.Schedule, not a {type(sch).__name__}; make one with td.Schedule(func)")
    root = sch.get_block("root")
    func: PrimFunc = sch.mod[root.function]
    wanted = names = [block.name for block in blocks_in(func.body)]
    if blocks is not None:
        stages, given = (
            Stages(func),
            blocks if isinstance(blocks, Iterable) and not isinstance(blocks, str) else [blocks],
        )
        named = (sch.get(each).name if isinstance(each, BlockRV) else each for each in given)
        wanted = [helper for name in named for helper in stages.with_helpers(name)]
    chosen = [
        block.name for block in blocks_in(func.body) if _is_untouched(func, block) and names.count(block.name) == 1
    ]
    handles = [sch.get_block(name) for name in chosen if name in wanted]
    try:
        fixed = {param for param in map(func.params.__getitem__, constants) if isinstance(param, Buffer)}
    except (IndexError, TypeError):
        message = f"constants are positions among the function's {len(func.params)} parameters, not {constants!r}"
        raise ScheduleError(message) from None
    return Context(sch, as_target(target), root.function, handles, fixed, choose)


def _why_left(func: PrimFunc, block: Block, is_named: bool) -> str:
    if block.name in func.attrs.get(SCHEDULED, ()):
        return "it is scheduled already"
    if not _is_untouched(func, block):
        return "it is not alone in a plain nest, with one loop for each axis"
    return "no library schedule fits it, so it keeps its loops" if is_named else "it is not among the blocks named"


def _schedule_for_gpu(
    ctx: Context, inner: Mapping[BlockRV, list[BlockRV]], is_whole: bool, asks_registry: bool
) -> list[str]:
    """Returns the names of the blocks in irregular loops that it has bound as well."""
    gpu.schedule_with_producers(ctx, inner)
    if asks_registry:
        _apply_registered(ctx, set(KINDS) - {"injective"})
    gpu.schedule_reductions(ctx)
    if asks_registry:
        _apply_registered(ctx, {"injective"})
    return gpu.schedule_rest(ctx, is_whole)


def _schedule_for_cpu(ctx: Context, inner: Mapping[BlockRV, list[BlockRV]], asks_registry: bool) -> list[BlockRV]:
    """Returns the blocks that it could not finish."""
    for stages in inner.values():
        ctx.pending[:] = [handle for handle in ctx.pending if handle not in stages]
    if asks_registry:
        _apply_registered(ctx, set(KINDS) - {"injective"})
    refused = [handle for matches, schedule in _RULES for handle in _apply_rule(ctx, matches, schedule)]
    if asks_registry:
        _apply_registered(ctx, {"injective"})
    refused += _apply_rule(ctx, is_elementwise, elementwise)
    for consumer, stages in inner.items():
        _compute_inside(ctx, consumer, stages)
    return refused


def _compute_inside(ctx: Context, consumer: BlockRV, stages: list[BlockRV]) -> None:
    """Each of the consumer's tasks computes the part of the stages that it reads."""
    sch = ctx.sch
    (task,) = sch.get_loops(consumer)[:1] or [sch.add_unit_loop(consumer)]
    for stage in reversed(stages):
        sch.compute_at(stage, task)
    for stage in stages:
        if is_injective(ctx.block(stage)):
            elementwise(ctx, stage, outer=1)


def _apply_rule(
    ctx: Context, matches: Callable[[Context, BlockRV], bool], schedule: Callable[[Context, BlockRV], None]
) -> list[BlockRV]:
    """Returns the blocks that the schedule could not finish."""
    refused = []
    for handle in reversed(list(ctx.pending)):
        if handle in ctx.pending and matches(ctx, handle):
            ctx.take(handle)
            try:
                schedule(ctx, handle)
            except ScheduleError:  # every step so far was legal, so the kernel is right, if slower
                refused.append(handle)
    return refused


def _apply_registered(ctx: Context, kinds: set[str]) -> None:
    """A user's schedule may take other blocks with it, and those are then no longer pending."""
    if not is_customized(ctx.target):
        return
    for handle in list(ctx.pending):
        kind = kind_of(ctx.block(handle)) if handle in ctx.pending else None
        schedule = registered(kind, ctx.target) if kind in kinds else None
        if schedule is not None and schedule(ctx.sch, handle, ctx.target) is not NotImplemented:
            ctx.take(handle)
            untouched = {block.identity for block in blocks_in(ctx.func.body) if _is_untouched(ctx.func, block)}
            ctx.pending[:] = [other for other in ctx.pending if other.identity in untouched]


def _is_untouched(func: PrimFunc, block: Block) -> bool:
    """Whether a block is unmarked, and has a plain nest of its own with one loop for each axis."""
    loops = own_loops(func, block)
    if block.name in func.attrs.get(SCHEDULED, ()) or len(path_to(func, block)) != len(loops) + 1:
        return False
    plain = all(loop.kind is LoopKind.SERIAL and loop.start is ZERO and not loop.annotations for loop in loops)
    direct = same([axis.value for axis in block.axes], [loop.var for loop in loops])
    return plain and direct and block.predicate is TRUE

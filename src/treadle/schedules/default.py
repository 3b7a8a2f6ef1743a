"""Giving each block of a kernel the schedule of the first rule that takes it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from treadle.errors import ScheduleError
from treadle.ir.expr import Buffer
from treadle.ir.stmt import PrimFunc
from treadle.ir.visit import blocks_in
from treadle.schedules.choices import require_chosen
from treadle.schedules.context import Chooser, Context, is_untouched
from treadle.schedules.cpu.rules import compute_inside, schedule_irregular_nests
from treadle.schedules.fusion_requests import FusionRequests, implied_by_scopes
from treadle.schedules.gpu.rules import bind_irregular_nests, schedule_with_producers
from treadle.schedules.inlining import inline_cheap_stages
from treadle.schedules.report import Outcome, Report, why_left
from treadle.schedules.review import review
from treadle.schedules.rules import Rule, apply_rules
from treadle.schedules.stages import Stages
from treadle.schedules.table import UserRules, rule_table
from treadle.scheduling.handles import BlockRV
from treadle.scheduling.primitives.inferring import has_plain_loops
from treadle.scheduling.schedule import BaseSchedule
from treadle.target import Target, as_target
from treadle.target.gpu import GPUTarget


def apply(
    sch: BaseSchedule,
    target: Target | str = "cpu",
    blocks: Sequence[str | BlockRV] | None = None,
    fuse: Mapping[str, str] | None = None,
    constants: Iterable[int] = (),
    choose: Chooser | None = None,
    rules: Iterable[Rule] = (),
    choices: Mapping[str, Any] | None = None,
) -> Report:
    """Gives the default schedule to the named blocks, or to all that have not been scheduled by hand.

    An operator's name also stands for its helper stages, such as `conv_pad`. `fuse={"add": "conv"}` says whose nest a
    block goes into; if that cannot be done, nothing is. `constants` are the positions of the parameters that are the
    same in every call: they are packed for free. `choose(name, default, options)` is asked at each of the schedules'
    decisions, such as the size of a tile, and `choices` settles some by name. `rules` are tried before any others.
    """
    if not isinstance(fuse, Mapping | None):
        raise ScheduleError(f'fuse maps a block to the one that takes it, as in {{"add": "conv"}}, not {fuse!r}')
    if not isinstance(choices, Mapping | None):
        raise ScheduleError(f'choices are values by name, as in {{"unroll": 2}}, not {choices!r}')
    _require_schedule(sch)
    with sch.atomically():
        if blocks is None:
            give_blocks(sch)
        ctx = replace(open_context(sch, target, blocks, constants, choose), wanted=choices or {})
        report = schedule_pending(ctx, UserRules.of(ctx.target, rules), fuse or {}, is_whole=blocks is None)
        require_chosen(report.choices, ctx.wanted)
    return report


def give_blocks(sch: BaseSchedule) -> None:
    """To plain loops, which rules cannot see."""
    if has_plain_loops(sch.mod[sch.get_block("root").function]):
        sch.infer_blocks()


def schedule_pending(ctx: Context, users: UserRules, fuse: Mapping[str, str], is_whole: bool) -> Report:
    """`is_whole` is whether every block was asked for, and so those in irregular loops too."""
    before, stages = ctx.func, Stages(ctx.func)
    handles = {ctx.block(handle).name: handle for handle in ctx.pending}
    is_gpu = isinstance(ctx.target, GPUTarget)
    requests = FusionRequests({**(implied_by_scopes(stages, handles) if is_gpu else {}), **fuse}, stages, handles)
    requests.require_sensible()
    with ctx.atomically():
        inline_cheap_stages(ctx)
        requests.reserve_epilogues(ctx)
        schedule = _schedule_for_gpu if is_gpu else _schedule_for_cpu
        schedule(ctx, rule_table(ctx.target, users), requests.inner_producers(ctx))
        irregular = (bind_irregular_nests if is_gpu else schedule_irregular_nests)(ctx) if is_whole else []
        outcome = Outcome(stages, ctx.func)
        requests.require_granted(outcome)
    done = stages.in_order([*irregular, *(name for name, handle in handles.items() if handle not in ctx.pending)])
    left = [block for block in blocks_in(before.body) if block.name not in done]
    rules = {handle.identity: rule for handle, rule in ctx.taken_by.items()}
    report = Report(
        scheduled=tuple(done),
        left=tuple(block.name for block in left),
        fused=outcome.fusions([name for name in done if name in handles], fuse),
        why_left={block.name: why_left(before, block, block.name in handles or is_whole) for block in left},
        rules={block.name: rules[block.identity] for block in blocks_in(before.body) if block.identity in rules},
        choices=ctx.choices,
    )
    return review(ctx, report, outcome.nests, users.names)


def open_context(
    sch: BaseSchedule,
    target: Target | str,
    blocks: Sequence[str | BlockRV] | None = None,
    constants: Iterable[int] = (),
    choose: Chooser | None = None,
) -> Context:
    """Its pending blocks are those among `blocks`, or among all, that nobody has scheduled yet."""
    _require_schedule(sch)
    root = sch.get_block("root")
    func: PrimFunc = sch.mod[root.function]
    wanted = names = [block.name for block in blocks_in(func.body)]
    if blocks is not None:
        given = blocks if isinstance(blocks, Iterable) and not isinstance(blocks, str) else [blocks]
        named, stages = (sch.get(each).name if isinstance(each, BlockRV) else each for each in given), Stages(func)
        wanted = [helper for name in named for helper in stages.with_helpers(name)]
    chosen = [b.name for b in blocks_in(func.body) if is_untouched(func, b) and names.count(b.name) == 1]
    handles = [sch.get_block(name) for name in chosen if name in wanted]
    try:
        fixed = {param for param in map(func.params.__getitem__, constants) if isinstance(param, Buffer)}
    except (IndexError, TypeError):
        message = f"constants are positions among the function's {len(func.params)} parameters, not {constants!r}"
        raise ScheduleError(message) from None
    return Context(sch, as_target(target), root.function, handles, fixed, choose)


def _require_schedule(sch: Any) -> None:
    if not isinstance(sch, BaseSchedule):
        raise ScheduleError(f"expected a td.Schedule, not a {type(sch).__name__}; make one with td.Schedule(func)")


def _schedule_for_gpu(ctx: Context, table: Sequence[Rule], inner: Mapping[BlockRV, list[BlockRV]]) -> None:
    schedule_with_producers(ctx, inner)
    apply_rules(ctx, table)


def _schedule_for_cpu(ctx: Context, table: Sequence[Rule], inner: Mapping[BlockRV, list[BlockRV]]) -> None:
    for stages in inner.values():
        ctx.pending[:] = [handle for handle in ctx.pending if handle not in stages]
    apply_rules(ctx, table)
    for consumer, stages in inner.items():
        compute_inside(ctx, consumer, stages)

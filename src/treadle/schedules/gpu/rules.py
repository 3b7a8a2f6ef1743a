"""Which schedule a block gets on a GPU. A schedule that is refused is undone, and the next one is tried."""

from collections.abc import Callable, Mapping
from contextlib import suppress

from treadle.errors import ScheduleError
from treadle.ir.stmt import SCHEDULED, AxisKind, For, Stmt
from treadle.ir.visit import blocks_in, walk
from treadle.schedules.context import Context, is_injective, size
from treadle.schedules.cpu.elementwise import is_elementwise
from treadle.schedules.gpu.elementwise import elementwise, is_transposition, transposition
from treadle.schedules.gpu.hardware import threads_to_spread
from treadle.schedules.gpu.matmul import is_matmul, matmul
from treadle.schedules.gpu.reductions import is_reduction, reduction
from treadle.schedules.gpu.rows import rows, shares_rows
from treadle.schedules.gpu.staging import with_producers
from treadle.schedules.gpu.steps import bind_threads
from treadle.schedules.gpu.tensor_cores import fits_tensor_cores, tensor_cores
from treadle.scheduling.trace import BlockRV
from treadle.scheduling.tree import path_to

Rule = tuple[Callable[[Context, BlockRV], bool], Callable[[Context, BlockRV], None]]

_REDUCTIONS: tuple[Rule, ...] = (
    (fits_tensor_cores, tensor_cores),
    (is_matmul, matmul),
    (shares_rows, rows),
    (is_reduction, reduction),
)
_FORMULAS: tuple[Rule, ...] = ((is_transposition, transposition), (is_elementwise, elementwise))


def schedule_with_producers(ctx: Context, inner: Mapping[BlockRV, list[BlockRV]]) -> None:
    """`inner` has the stages to compute inside each consumer. A product takes in a lone formula without being asked."""
    for consumer, stages in inner.items():
        if len(stages) == 1 and is_injective(ctx.block(stages[0])) and is_matmul(ctx, consumer):
            with suppress(ScheduleError), ctx.atomically():
                _apply_to(ctx, consumer, _REDUCTIONS)
                if stages[0] in ctx.pending:
                    raise ScheduleError("the product has left the formula out")
                continue
        if stages:
            with_producers(ctx, consumer, stages)


def schedule_reductions(ctx: Context) -> None:
    """Each takes its epilogue and its stages with it."""
    for rule in _REDUCTIONS:
        for handle in reversed(list(ctx.pending)):
            _apply_to(ctx, handle, (rule,))


def schedule_rest(ctx: Context, is_whole: bool) -> list[str]:
    """With `is_whole`, nests in loops of their author's own are bound too. Returns the names of their blocks."""
    for handle in list(ctx.pending):
        _apply_to(ctx, handle, (*_FORMULAS, (lambda *_: True, _bind_outer_loops)))
    names: list[str] = []
    for handle in ctx.sch.get_child_blocks(ctx.sch.get_block("root")) if is_whole else ():
        nest = path_to(ctx.func, ctx.block(handle))[:1]
        inside = [block.name for block in blocks_in(nest)]
        if not _is_bound(nest[0]) and set(inside).isdisjoint(ctx.func.attrs.get(SCHEDULED, ())):
            with suppress(ScheduleError):
                _bind_outer_loops(ctx, handle)
                names += inside
    return names


def _apply_to(ctx: Context, handle: BlockRV, rules: tuple[Rule, ...]) -> None:
    for matches, schedule in rules:
        if handle in ctx.pending and matches(ctx, handle):
            with suppress(ScheduleError), ctx.atomically():
                before = set(ctx.func.body)
                ctx.take(handle)
                schedule(ctx, handle)
                _require_bound(ctx, [nest for nest in ctx.func.body if nest not in before])


def _is_bound(nest: Stmt) -> bool:
    return any(isinstance(stmt, For) and stmt.thread for stmt in walk([nest]))


def _require_bound(ctx: Context, nests: list[Stmt]) -> None:
    """Where a sum may be empty, `cache_write` adds a stage that loads the old values, which no schedule expects."""
    for nest in nests:
        if not _is_bound(nest) and not all(map(ctx.handle, blocks_in([nest]))):
            raise ScheduleError("a new stage is not bound")


def _bind_outer_loops(ctx: Context, handle: BlockRV) -> None:
    """A thread for each iteration of as many outer loops as are independent. If none is, one thread runs them all."""
    sch, loops = ctx.sch, ctx.sch.get_loops(handle)
    summed = {var for axis in ctx.block(handle).axes_of(AxisKind.REDUCE) for var in axis.value.vars}
    for count in range(next((n for n, loop in enumerate(loops) if loop.var in summed), len(loops)), 0, -1):
        with suppress(ScheduleError):
            bind_threads(sch, loops[:count], threads_to_spread(ctx, size(*map(ctx.extent, loops[:count]))))
            return
    with sch.atomically():
        sch.bind(sch.add_unit_loop(loops[0] if loops else handle), "blockIdx.x")

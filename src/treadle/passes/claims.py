"""Which calls a user's rule would schedule. Those stay as the model has them, and the others may be rewritten."""

from collections.abc import Callable

from treadle.ir.graph import Binding, Constant, Graph, KernelCall, OpCall, Value
from treadle.ir.module import Module
from treadle.lowering.graph.memory import constant_positions, storage_owners
from treadle.passes.fusion.legalization import fuse_and_legalize
from treadle.schedules.default import open_context
from treadle.schedules.inlining import inline_cheap_stages
from treadle.schedules.rules import apply_rules
from treadle.schedules.table import UserRules
from treadle.scheduling.schedule import BaseSchedule
from treadle.target import Target


def is_claimed(
    users: UserRules, target: Target, lay_out: Callable[[Graph], Graph], call: OpCall, results: tuple[Value, ...]
) -> bool:
    """Only running a rule can tell, so it is tried on the call alone, in the layout that the call will have."""
    rules = [*users.given, *users.reductions]
    if not rules:
        return False
    params = tuple(arg for arg in dict.fromkeys(call.args) if not isinstance(arg, Constant))
    names = tuple(result.name for result in results)
    mod = fuse_and_legalize(Module({"main": lay_out(Graph(params, (Binding(results, call),), results, names))}))
    owners = storage_owners(mod["main"])
    for launch in (binding.call for binding in mod["main"].bindings if isinstance(binding.call, KernelCall)):
        func = mod[launch.kernel]
        ctx = open_context(BaseSchedule(func), target, constants=constant_positions(func, launch, owners))
        inline_cheap_stages(ctx)
        sums = [handle for handle in ctx.pending if ctx.block(handle).init]
        apply_rules(ctx, rules)
        if any(handle in ctx.taken_by for handle in sums):
            return True
    return False

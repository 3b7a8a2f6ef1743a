"""What a record is looked up by: a computation, and the conditions under which it runs."""

from collections.abc import Sequence
from functools import cached_property

from treadle.database.canonical import Canonical, canonical
from treadle.database.store import Conditions
from treadle.ir.stmt import PrimFunc
from treadle.scheduling.schedule import BaseSchedule
from treadle.target import Target


class Workload:
    """A kernel, not yet scheduled, whose parameters at `constant_positions` are the same in every call."""

    def __init__(
        self, func: PrimFunc, target: Target, constant_positions: Sequence[int], threads: int, precision: str
    ) -> None:
        self.func, self.target, self.constant_positions = func, target, tuple(constant_positions)
        self.threads, self.precision = threads, precision

    def new_schedule(self) -> BaseSchedule:
        return BaseSchedule(self.func)

    @cached_property
    def canonical(self) -> Canonical:
        return canonical(self.func)

    @cached_property
    def workload_key(self) -> str:
        """A digest of the computation alone: not of names, packing, constness, the target or the process."""
        return self.canonical.key

    @cached_property
    def conditions(self) -> Conditions:
        fixed = {self.func.params[position] for position in self.constant_positions}
        constants = (number for number, param in enumerate(self.canonical.params) if param in fixed)
        return Conditions(
            workload=self.workload_key,
            target=str(self.target),
            precision=self.precision,
            threads=self.threads,
            constants=",".join(map(str, constants)),
            transposed=",".join(map(str, sorted(self.canonical.transposers))),
        )

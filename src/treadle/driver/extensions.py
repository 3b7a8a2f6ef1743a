"""What a user gives to one compile, in place of registering it for the whole process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from treadle.errors import InputError
from treadle.target import Target
from treadle.target.devices import Device

if TYPE_CHECKING:
    from treadle.schedules import Rule
    from treadle.scheduling.intrinsics.registry import TensorIntrin


@dataclass(frozen=True)
class Extensions:
    """A model keeps these for as long as it is in memory. They are code, so a saved model does not."""

    rules: Sequence[Rule] = ()
    device: Device | None = None
    intrinsics: Mapping[str, TensorIntrin] = field(default_factory=dict)

    @staticmethod
    def of(rules: Sequence[Rule], device: Device | None, intrinsics: Mapping[str, TensorIntrin] | None) -> Extensions:
        if not isinstance(rules, Sequence):
            raise InputError(f"rules is a list of schedules.Rule(name, matches, schedule), not {rules!r}")
        if not isinstance(device, Device | None):
            raise InputError(f"device is a schedules.Device(name, ...), not {device!r}")
        if intrinsics is not None:
            from treadle.scheduling.intrinsics.registry import require_intrinsics

            require_intrinsics(intrinsics)
        return Extensions(tuple(rules), device, dict(intrinsics or {}))

    def __bool__(self) -> bool:
        return bool(self.rules or self.device or self.intrinsics)

    def on(self, target: Target) -> Target:
        return target if self.device is None else target.with_device(self.device)

    def naming_intrinsics(self) -> AbstractContextManager[None]:
        from treadle.scheduling.intrinsics.registry import also_named

        return also_named(self.intrinsics)


NO_EXTENSIONS = Extensions()

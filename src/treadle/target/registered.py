"""Users' schedules and weight formats: low enough for the cache to ask about them without loading the compiler."""

from typing import Any

from treadle.target.base import Target

RULES: dict[str | None, dict[str, Any]] = {}
"""By a device's name or a kind of target, and then by kind of block."""

FORMATS: dict[str, Any] = {}
"""By name."""


def registered_rules(target: Target) -> dict[str, Any]:
    """By kind of block. A device's own come before those for its kind of target."""
    return RULES.get(target.kind, {}) | RULES.get(target.device, {})


def is_customized(target: Target) -> bool:
    """Whether users' code has a say in how models are compiled for this target."""
    return target.device is not None or bool(registered_rules(target))

"""The files that a model was made from. They belong to this machine, so they are in no key and no saved model."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from treadle.ir.module import Module


def sources_of(model: Any, weight_locations: Iterable[str] = (), database: Any = None) -> list[Path]:
    """`model` is as `compile` takes it. If it is a path, its external weights lie at `weight_locations`."""
    paths: list[Any]
    if isinstance(model, str | os.PathLike):
        paths = [model, *(Path(model).parent / location for location in weight_locations)]
    else:
        attrs = getattr(model, "attrs", {})
        paths = [attrs.get("source_model"), *attrs.get("source_files", ())]
    return [Path(os.path.realpath(path)) for path in (*paths, database) if isinstance(path, str | os.PathLike)]


def without_sources(mod: Module) -> Module:
    return mod.without_attr("source_model").without_attr("source_files")

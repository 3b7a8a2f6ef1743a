"""`compile`: from a model's file, proto or module to a `Model`, by way of the cache."""

from __future__ import annotations

import gc
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.driver import cache
from treadle.driver.model import Model
from treadle.driver.progress import Progress, no_progress
from treadle.errors import InputError, ScriptError, UnsupportedError
from treadle.passes.recording import is_recording
from treadle.runtime.arena import release_free_memory
from treadle.runtime.artifact import Artifact
from treadle.runtime.cores import choose_threads
from treadle.target import Target, as_target

if TYPE_CHECKING:
    from treadle.ir.module import Module

_LARGE_MODEL_BYTES = 8 << 20


@dataclass(frozen=True)
class _Entry:
    """The place in the cache for a model's file, as that file was when it was hashed."""

    path: Path
    model: Path
    model_state: list[int] | None

    def load(self) -> Artifact | None:
        artifact = cache.load(self.path)
        if artifact is None:
            return None
        digests = artifact.manifest["source_files"]
        return artifact if self.digests(list(digests)) == digests else None

    def digests(self, names: Sequence[str]) -> dict[str, str | None]:
        return {name: cache.file_digest(self.model.parent / name) for name in names}


def compile(
    model: Any,
    target: Target | str = "cpu",
    shapes: Mapping[str, Sequence[int]] | None = None,
    threads: int | None = None,
    precision: str = "float32",
    outputs: Sequence[str] | None = None,
    progress: Progress | None = None,
) -> Model:
    """Compiles an ONNX file, an `onnx.ModelProto` or a `Module` whose main is a graph.

    `shapes` fixes the shapes of inputs, and what stays symbolic is bound at each call. `outputs` names the tensors to
    return in place of the model's own. `progress(phase, done, total)` is called as the work goes on.
    """
    resolved, threads = as_target(target), choose_threads(threads)
    if precision != "float32":
        raise UnsupportedError(f'precision {precision!r} is not supported; use "float32"')
    entry = _cache_entry(model, resolved, shapes, outputs)
    artifact = entry.load() if entry and not is_recording() else None
    if artifact is None:
        artifact = _compile(model, resolved, shapes, outputs, threads, entry, progress or no_progress)
        if artifact.weights[0].nbytes > _LARGE_MODEL_BYTES:
            # The artifact stands alone, so the source's copy of the weights can go.
            gc.collect()
            release_free_memory()
    return Model(artifact, threads)


def _cache_entry(model: Any, target: Target, shapes: Any, outputs: Any) -> _Entry | None:
    """Only a file has one. Malformed options have none either: they are the importer's to refuse."""
    if not isinstance(model, str | os.PathLike):
        return None
    try:
        options = _plain(sorted(shapes.items()) if isinstance(shapes, Mapping) else shapes), _plain(outputs)
    except TypeError:
        return None
    path = Path(model).absolute()
    state, digest = cache.file_state(path), cache.file_digest(path)
    return None if digest is None else _Entry(cache.entry_path(digest, str(target), options), path, state)


def _plain(option: Any) -> Any:
    if isinstance(option, tuple | list):
        return [_plain(item) for item in option]
    if option is None or isinstance(option, str | bool):
        return option
    if isinstance(option, Integral):
        return int(option)
    raise TypeError(option)


def _compile(
    model: Any, target: Target, shapes: Any, outputs: Any, threads: int, entry: _Entry | None, progress: Progress
) -> Artifact:
    from treadle.driver.assembler import Assembler
    from treadle.passes.pipeline import get_pipeline

    progress("importing", 0, 1)
    mod = _as_module(model, shapes, outputs)
    path, digests = None, {}
    if entry is not None:
        folder = os.path.join(entry.model.parent, "")
        digests = entry.digests([file.removeprefix(folder) for file in mod.attrs["source_files"]])
        if cache.file_state(entry.model) == entry.model_state and all(digests.values()):
            path = entry.path
    progress("importing", 1, 1)
    progress("optimizing", 0, 1)
    mod = get_pipeline(target)(mod)
    progress("optimizing", 1, 1)
    assembler = Assembler(mod, target, threads, progress)
    return cache.store(path, lambda file: assembler.write(file, digests))


def _as_module(model: Any, shapes: Any, outputs: Any) -> Module:
    from treadle.analysis.verifier import verify
    from treadle.frontend.onnx.importer import from_onnx
    from treadle.ir.graph import Graph
    from treadle.ir.module import Module
    from treadle.ir.stmt import PrimFunc

    if not isinstance(model, Module | Graph | PrimFunc):
        return from_onnx(model, shapes=shapes, outputs=outputs)
    mod = model if isinstance(model, Module) else Module({"main": model})
    if not isinstance(mod.functions.get("main"), Graph):
        raise ScriptError('compile takes a module whose "main" is a graph function; use build for a PrimFunc')
    if shapes or outputs is not None:
        raise InputError("shapes and outputs apply to ONNX models; give them to from_onnx, which makes the module")
    verify(mod)
    return mod

"""Saved models: a file, or its bytes, with a model's code for one target or several."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path

from treadle.driver import cache
from treadle.driver.model import Model
from treadle.errors import ModelError, TargetError
from treadle.platform import linux
from treadle.runtime.artifact import Artifact, holds_artifacts, map_artifacts, write_artifacts
from treadle.runtime.cores import choose_threads
from treadle.runtime.files import as_path, open_to_read, require_writable, writing
from treadle.target import Target, as_target

_PICKLED = "the pickled model"


def save(model: Model, path: Path, writer: bytes = b"") -> None:
    """A model may be saved over the saved model that it was loaded from, but over none of its other sources."""
    require_writable(path, [source for source in model._sources if not holds_artifacts(source)])
    with writing(path, wait_for_reader=False) as file:
        write_artifacts(file, model._artifacts, writer)


def load(path: str | os.PathLike, threads: int | None = None, target: Target | str | None = None) -> Model:
    """Opens a file that `Model.save` wrote. It is native code, so trust it as you would a program.

    Whatever happens to the file afterwards, the model stays as it is.
    Of the file's code, it takes the best that this CPU can run or, if `target` is given, that that CPU could.
    """
    wanted = as_target("cpu" if target is None else target)
    features = wanted.features
    name, threads = os.fspath(as_path(path)), choose_threads(threads)
    try:
        with open_to_read(name) as file:
            models = _models(cache.load_copy(file, name), name, threads, [Path(name).resolve()])
    except OSError as error:
        raise ModelError(f"cannot read {name}: {error.strerror or error}") from None
    if wanted.kind not in ("cpu", kind := models[0].target.kind):
        raise TargetError(f"{name} was compiled for {kind}, so it cannot run on {wanted.kind}; compile it again")
    if not any(model.target.features <= features for model in models):
        nearest = min((sorted(model.target.features - features) for model in models), key=len)
        raise TargetError(
            f"{name} was compiled for {', '.join(nearest)}, which {'the target' if target else 'this CPU'} lacks; "
            'compile it again with a target that it has, or with several, such as "cpu --isa=avx2" and '
            '"cpu --isa=avx512"'
        )
    return best_of(models, features)


def from_bytes(data: bytes, threads: int) -> Model:
    """The reverse of pickling. The model keeps its code, unless it has come to a CPU that cannot run that."""
    with linux.memory_file() as file:
        file.write(data)
        models = _models(map_artifacts(file, _PICKLED), _PICKLED, threads, [])
    features, first = Target().features, models[0].target.features
    return best_of(models, first if first <= features else features)


def best_of(models: Sequence[Model], features: frozenset[str]) -> Model:
    """The model that uses most of these features and no others, else the first. It keeps the code of the rest."""
    usable = [model for model in models if model.target.features <= features]
    best = max(usable or models[:1], key=lambda model: len(model.target.features))
    others: list[Artifact] = [model._artifact for model in models if model is not best]
    return Model(best._artifact, best.threads, others, best._sources, best._rules) if others else best


def _models(artifacts: Sequence[Artifact], name: str, threads: int, sources: Sequence[Path]) -> list[Model]:
    try:
        for artifact in artifacts:
            _require_describable(artifact)
        return [Model(artifact, threads, sources=sources) for artifact in artifacts]
    except TargetError as error:
        raise TargetError(f"{name} is for a target that this Treadle does not know ({error}); upgrade it") from None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelError(f"{name} does not describe a model ({error!r:.200}); compile it again") from None


def _require_describable(artifact: Artifact) -> None:
    """A model reads these only on demand, which would be too late to name the file."""
    texts: list[object] = []
    for kernel in artifact.manifest["kernels"]:
        unit = artifact.manifest["units"][kernel["unit"]]
        texts += (kernel["name"], *kernel["ops"], *kernel["nodes"], unit["name"], unit["origin"])
        texts += (unit.get("rule") or "", unit.get("printed", ""), *unit.get("warnings", ()))
        texts += (name for name, (_, (_, *_)) in unit.get("choices", {}).items())
    for parameter in artifact.manifest["signature"]["parameters"]:
        texts += (
            parameter["name"],
            parameter["dtype"],
            *(size for size in parameter["shape"] if type(size) is not int),
        )
    if not all(isinstance(text, str) for text in texts):
        raise TypeError("the name of a kernel, a parameter or a size is not text")

"""From the command's options to a compiled model."""

from argparse import Namespace
from pathlib import Path

import numpy as np

from treadle import driver
from treadle.cli.feeds import random_feeds, read_feeds
from treadle.cli.terminal import UsageError, progress_report
from treadle.errors import InputError
from treadle.runtime.artifact import holds_artifacts


def feeds_and_shapes(options: Namespace) -> tuple[dict[str, np.ndarray], dict[str, tuple[int, ...]] | None]:
    """For an ONNX model: the arrays of --input, and the shapes that they and --shape fix."""
    feeds = read_feeds(options.input, lambda: _input_names(options.model))
    shapes = {name: array.shape for name, array in feeds.items()} | dict(options.shape)
    return feeds, shapes or None


def load(options: Namespace) -> tuple[driver.Model, dict[str, np.ndarray]]:
    """The model, compiled for the shapes of its feeds, and those feeds: none unless --input was given."""
    if is_saved(options.model):
        if options.shape:
            raise UsageError(
                f"{options.model} is compiled already, so --shape can only size the inputs that bench and explore "
                "make up; leave it out, or give it to `treadle compile`"
            )
        model = _load_saved(options)
        return model, read_feeds(options.input, lambda: [parameter.name for parameter in model.inputs])
    feeds, shapes = feeds_and_shapes(options)
    with progress_report() as progress:
        model = driver.compile(
            options.model,
            target=options.target or "cpu",
            shapes=shapes,
            threads=options.threads,
            precision=options.precision,
            progress=progress,
            database=options.database,
        )
    return model, feeds


def load_to_run(options: Namespace, guess_sizes: bool = False) -> tuple[driver.Model, dict[str, np.ndarray]]:
    """As `load`, but without --input the feeds are made up, in the shapes of --shape."""
    if options.input:
        return load(options)
    model = _load_saved(options) if is_saved(options.model) else load(options)[0]
    return model, random_feeds(model, dict(options.shape), guess_sizes)


def is_saved(path: Path) -> bool:
    return path.suffix == ".treadle" or holds_artifacts(path)


def require_source(path: Path, purpose: str) -> None:
    if is_saved(path):
        raise InputError(f"{path} is compiled already; {purpose} needs the ONNX file that it came from")


def _input_names(path: Path) -> list[str]:
    from treadle.frontend.onnx.files import ModelFile  # it loads onnx, which a cached model does without

    graph = ModelFile(path).proto.graph
    weights = {tensor.name for tensor in graph.initializer}
    return [info.name for info in graph.input if info.name not in weights]


def _load_saved(options: Namespace) -> driver.Model:
    targets = [options.target] if isinstance(options.target, str) else options.target or ["cpu"]
    if options.database or options.precision != "float32" or len(targets) > 1:
        raise UsageError(
            f"{options.model} is compiled already; give --precision, --database and several targets "
            "to `treadle compile`"
        )
    return driver.load(options.model, options.threads, None if targets == ["cpu"] else targets[0])

"""`treadle compile`."""

import os
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from treadle.cli.loading import load
from treadle.cli.outputs import NAME_IT, is_stdout, print_files, require_output, size_of
from treadle.cli.terminal import print_json
from treadle.driver.export.seals import refuse_foreign
from treadle.driver.model import Model, save
from treadle.runtime.artifact import writer_of

_WRITER = b"treadle compile"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="PATH", help="where to write (default: MODEL.treadle)")


def compile(options: Namespace) -> None:
    """Compile a model, and save it as one file. Repeat --target to put code for several CPUs in it."""
    path = saved_path(options, options.model.stem)
    write_model(load(options)[0], path, options)


def saved_path(options: Namespace, stem: str, sources: Sequence[Path] = ()) -> Path:
    """Where to save a model, if that would destroy nothing."""
    path = options.output or Path(f"{stem}.treadle")
    require_output(path, options, sources)
    if not options.output and os.path.lexists(path) and writer_of(path) != _WRITER:
        refuse_foreign(path, NAME_IT)
    return path


def write_model(model: Model, path: Path, options: Namespace, **facts: Any) -> None:
    save(model, path, _WRITER)
    if is_stdout(path):
        return
    if options.json:
        print_json({"file": str(path), "bytes": size_of(path), "targets": list(map(str, model.targets)), **facts})
    else:
        print_files([path])

"""`treadle compile`."""

import os
from argparse import ArgumentParser, Namespace
from pathlib import Path

from treadle.cli.loading import load
from treadle.cli.outputs import NAME_IT, is_stdout, print_files, require_output, size_of
from treadle.cli.terminal import print_json
from treadle.driver.export.seals import refuse_foreign
from treadle.driver.model import save
from treadle.runtime.artifact import writer_of

_WRITER = b"treadle compile"


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="PATH", help="where to write (default: MODEL.treadle)")


def compile(options: Namespace) -> None:
    """Compile a model, and save it as one file. Repeat --target to put code for several CPUs in it."""
    path = options.output or Path(f"{options.model.stem}.treadle")
    require_output(path, options)
    if not options.output and os.path.lexists(path) and writer_of(path) != _WRITER:
        refuse_foreign(path, NAME_IT)
    model, _ = load(options)
    save(model, path, _WRITER)
    if is_stdout(path):
        return
    if options.json:
        print_json({"file": str(path), "bytes": size_of(path), "targets": list(map(str, model.targets))})
    else:
        print_files([path])

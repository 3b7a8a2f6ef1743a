"""`treadle export`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

from treadle.cli.loading import load
from treadle.cli.outputs import is_stdout, print_files, require_output
from treadle.cli.terminal import UsageError, print_json


def add_flags(parser: ArgumentParser) -> None:
    forms = parser.add_mutually_exclusive_group(required=True)
    forms.add_argument(
        "--c", nargs="?", const="", metavar="DIR", help="write one C file, a header, the weights and an example main"
    )
    forms.add_argument(
        "--library", nargs="?", const="", metavar="LIB.so", help="write a shared library, and its header beside it"
    )
    parser.add_argument("-o", "--output", type=Path, metavar="PATH", help="default: MODEL_c, or libMODEL.so")
    parser.add_argument("--name", help="of the header and the functions (default: model, or NAME for libNAME.so)")
    parser.add_argument("--vectors", action="store_true", default=None, help="use GCC's and Clang's vector types")
    parser.add_argument("--openmp", action="store_true", default=None, help="run parallel loops with OpenMP")


def export(options: Namespace) -> None:
    """Write a model in a form that runs without Treadle."""
    form, place = ("--library", options.library) if options.c is None else ("--c", options.c)
    if place and options.output and Path(place) != options.output:
        raise UsageError(f"give the path either after {form} or with --output, not both")
    if options.c is None:
        paths = _export_library(options, Path(place) if place else options.output)
    else:
        paths = _export_c(options, Path(place or options.output or f"{options.model.stem}_c"))
    if is_stdout(paths[0]):
        return
    if options.json:
        print_json({"files": list(map(str, paths))})
    else:
        print_files(paths)


def _export_c(options: Namespace, folder: Path) -> list[Path]:
    if len(options.target or ()) > 1:
        raise UsageError("C is written for one target; only --library takes several")
    name = "model" if options.name is None else options.name
    return load(options)[0].export_c(folder, name, options.vectors, options.openmp)


def _export_library(options: Namespace, given: Path | None) -> list[Path]:
    from treadle.driver.export.library import require_own_library  # it loads LLVM, which most commands do without

    if options.vectors or options.openmp:
        raise UsageError("--vectors and --openmp are for --c; a library always has vectors and threads")
    path = given or Path(f"lib{options.model.stem}.so")
    require_output(path, options)
    if not given:
        require_own_library(path, options.name)
    return load(options)[0].export_library(path, options.name)

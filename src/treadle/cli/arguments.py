"""The subcommands and their flags."""

import argparse
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from typing import NoReturn

from treadle.cli.bench import bench
from treadle.cli.demo import demo
from treadle.cli.run import run
from treadle.cli.show import STAGES, show
from treadle.cli.terminal import UsageError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see `{self.prog} --help`")


def make_parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="treadle", description="Compile ONNX models to native code, run them and look inside.")
    parser.add_argument("--version", action="version", version=f"treadle {version('treadle')}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(action: Callable[[argparse.Namespace], None], takes_model: bool = True) -> argparse.ArgumentParser:
        sub = commands.add_parser(action.__name__, help=action.__doc__, description=action.__doc__)
        sub.set_defaults(action=action)
        if takes_model:
            sub.add_argument("model", type=Path, metavar="MODEL", help="an ONNX file")
            sub.add_argument("--input", type=Path, metavar="FEEDS.npz", help="an array for each input, under its name")
            sub.add_argument(
                "--shape",
                type=_shape,
                action="append",
                default=[],
                metavar="NAME=1,128",
                help="the shape of an input; may be repeated (default: that of its array in --input)",
            )
            sub.add_argument("--precision", default="float32", help="what to compute in (default: %(default)s)")
        sub.add_argument("--target", default="cpu", help='such as "cpu --isa=avx2" (default: this CPU)')
        sub.add_argument("--threads", type=_count, metavar="N", help="default: the cores that this process may use")
        sub.add_argument("--json", action="store_true", help="print one JSON object")
        return sub

    command(run).add_argument("--output", type=Path, metavar="OUT.npz", help="where to save the outputs")
    command(bench).add_argument("--runs", type=_count, metavar="N", help="default: as many as fit in about a second")
    sub = command(show)
    sub.add_argument("--kernel", metavar="NAME", help="only this kernel")
    sub.add_argument("--stage", choices=STAGES, help="what to print (default: a list, or with --kernel its func)")
    command(demo, takes_model=False)
    return parser


def _shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")  # a name may itself contain "="
    parts = [part.strip() for part in sizes.split(",")] if sizes else []
    if not equals or not all(part.isascii() and part.isdigit() for part in parts):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and sizes, such as input_ids=1,128")
    return name, tuple(map(int, parts))


def _count(text: str) -> int:
    if not (text.isascii() and text.isdigit() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)

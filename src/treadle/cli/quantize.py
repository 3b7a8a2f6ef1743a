"""`treadle quantize`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

from treadle.cli.compile import saved_path, write_model
from treadle.cli.feeds import read_feeds
from treadle.cli.flags import InputFile
from treadle.cli.loading import compile_source, input_names, require_source
from treadle.cli.outputs import is_stdout
from treadle.cli.terminal import for_json, print_table

if TYPE_CHECKING:
    from treadle.driver.quantizing import LayerError


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, metavar="PATH", help="default: MODEL-int8.treadle, or int4")
    parser.add_argument("--weights", choices=("int8", "int4"), default="int8", help="default: int8")
    parser.add_argument("--block-size", type=int, default=32, metavar="N", help="weights to a scale; default: 32")
    parser.add_argument(
        "--calibration",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="typical inputs, a file for each run; with these, activations are quantised too",
    )
    parser.add_argument("--skip", action="append", default=[], metavar="NODE", help="a layer to leave; * is any text")


def quantize(options: Namespace) -> None:
    """Quantise an ONNX model, say what that costs each layer, and save it compiled. --input is what to measure on."""
    from treadle.driver import quantizing  # it loads the compiler, which a cached model does without

    require_source(options.model, "quantising")
    path = saved_path(options, f"{options.model.stem}-{options.weights}", options.calibration)
    names = input_names(options.model)
    calibration = [read_feeds([InputFile(None, file)], lambda: names) for file in options.calibration]
    errors: list[LayerError] = []
    mod = quantizing.quantize(
        options.model,
        options.weights,
        calibration=calibration or None,
        block_size=options.block_size,
        skip=options.skip,
        samples=[read_feeds(options.input, lambda: names)] if options.input else None,
        report=errors.append,
        shapes=dict(options.shape),
    )
    model = compile_source(mod, options)
    if not (options.json or is_stdout(path)):
        rows = ((each.name, each.kind, _share(each.weights), _share(each.result)) for each in errors)
        print_table([("layer", "is", "error of its weights", "of its result"), *rows])
    write_model(model, path, options, layers=[{key: for_json(x) for key, x in asdict(each).items()} for each in errors])


def _share(error: float | None) -> str:
    return "" if error is None else f"{error:.2%}"

"""`treadle run`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path

import numpy as np

from treadle.cli.arrays import write_arrays
from treadle.cli.loading import load, load_to_run, require_inputs
from treadle.cli.outputs import is_stdout, require_output
from treadle.cli.terminal import print_json, print_table

SHOWN_ELEMENTS = 6


def add_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--output", type=Path, metavar="OUT.npz", help="where to save the outputs; an .npy file takes one"
    )
    parser.add_argument("--random", action="store_true", help="make up the inputs that --input does not give")


def run(options: Namespace) -> None:
    """Compile a model, run it once, and print or save its outputs."""
    if options.output:
        require_output(options.output, options)
    model, feeds = load_to_run(options, fill_in=True) if options.random else load(options, will_run=True)
    require_inputs([parameter.name for parameter in model.inputs], feeds)
    outputs = model.run(feeds)
    if options.output:
        require_output(options.output, options, model._sources)
        write_arrays(options.output, outputs)
    if is_stdout(options.output):
        return
    if options.json:
        described = [{"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in outputs.items()]
        print_json({"outputs": described, "file": options.output and str(options.output)})
    else:
        print_table([(name, f"{x.dtype.name}{list(x.shape)}", _first_elements(x)) for name, x in outputs.items()])


def _first_elements(array: np.ndarray) -> str:
    words = [f"{x:.6g}" if isinstance(x, float) else str(x) for x in array.reshape(-1)[:SHOWN_ELEMENTS].tolist()]
    return " ".join(words) + (" ..." if array.size > SHOWN_ELEMENTS else "")

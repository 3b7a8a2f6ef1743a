"""Compare each model that PyTorch exports with PyTorch itself. The exit status is 1 if any is further than 1e-4."""

import argparse
import sys
from pathlib import Path

import models
import networks
import numpy as np
import torch
from racing import relative_error

import treadle as td

NAMES = ("distilgpt2", "whisper_encoder", "whisper_decoder", "detr", "tagger", "unet")
TOLERANCE = 1e-4


def error_of(name: str, folder: Path) -> float:
    path = models.fetch(name, folder)
    feeds = dict(np.load(path.with_suffix(".npz")))
    with torch.no_grad():
        expected = networks.build(name, list(feeds)).eval()(*map(torch.from_numpy, feeds.values()))
    found = td.compile(path, shapes={key: array.shape for key, array in feeds.items()}).run(feeds)
    tensors = expected if isinstance(expected, tuple) else [expected]
    return relative_error(list(found.values()), [tensor.numpy() for tensor in tensors])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES, metavar="NAME", help=f"default: {', '.join(NAMES)}")
    parser.add_argument("--models", type=Path, default=models.FOLDER, metavar="DIR", help="where the files are")
    options, status = parser.parse_args(), 0
    print("| model | error |\n|---|--:|")
    for name in options.names:
        error = error_of(name, options.models)
        print(f"| {name} | {error:.1e} |", flush=True)
        status |= not error <= TOLERANCE
    return status


if __name__ == "__main__":
    sys.exit(main())

"""A model's inputs: read from the files of --input, or made up."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from treadle import dtype as dt
from treadle.cli.arrays import read_arrays, read_tensor
from treadle.cli.flags import InputFile
from treadle.driver import Model
from treadle.errors import InputError

GUESSED_BATCH, GUESSED_SIZE = 1, 32


def read_feeds(files: Sequence[InputFile], input_names: Callable[[], Sequence[str]]) -> dict[str, np.ndarray]:
    """An array with no name is for the input that its file names or is named after, or else for the only one left."""
    feeds: dict[str, np.ndarray] = {}
    unnamed = []

    def add(arrays: Mapping[str, np.ndarray], file: InputFile) -> None:
        if repeated := feeds.keys() & arrays.keys():
            raise InputError(f"the input {min(repeated)!r} is given twice, the second time by {file.path}")
        feeds.update(arrays)

    for file in files:
        own_name, contents = (
            read_tensor(file.path) if file.path.suffix.lower() == ".pb" else ("", read_arrays(file.path))
        )
        if isinstance(contents, dict):
            if file.name is not None:
                raise InputError(f"{file.path} is an .npz file, which has its own names; leave out {file.name}=")
            add(contents, file)
        elif file.name is not None:
            add({file.name: contents}, file)
        else:
            unnamed.append((file, own_name, contents))
    names = input_names() if unnamed else ()
    meant = [(file, _meant_for(file, own_name, names), array) for file, own_name, array in unnamed]
    for file, name, array in sorted(meant, key=lambda each: each[1] is None):
        candidates = [name] if name is not None else [name for name in names if name not in feeds]
        if len(candidates) != 1:
            raise InputError(f"say which of the inputs {names} {file.path} is for, as in --input NAME={file.path}")
        add({candidates[0]: array}, file)
    return feeds


def _meant_for(file: InputFile, own_name: str, names: Sequence[str]) -> str | None:
    """ONNX's test data numbers its files, as in input_0.pb."""
    numbered = {f"input_{number}.pb": name for number, name in enumerate(names)}
    return next((name for name in (own_name, file.path.stem) if name in names), numbered.get(file.path.name))


def random_feeds(model: Model, shapes: Mapping[str, Sequence[int]], guess_sizes: bool = False) -> dict[str, np.ndarray]:
    """Normally distributed floats, and integers that are 0 or 1, which suits both masks and indices."""
    rng = np.random.default_rng(0)
    sizes = _symbolic_sizes(model, shapes)
    feeds = {}
    for parameter in model.inputs:
        if not guess_sizes and any(isinstance(size, str) and size not in sizes for size in parameter.shape):
            name, declared = parameter.name, ",".join(map(str, parameter.shape))
            raise InputError(
                f"the input {name!r} has no fixed shape; give --input, or --shape {name}={declared} with numbers"
            )
        shape = [
            size if isinstance(size, int) else sizes.setdefault(size, GUESSED_SIZE if axis else GUESSED_BATCH)
            for axis, size in enumerate(parameter.shape)
        ]
        values = rng.standard_normal(shape) if parameter.dtype in dt.FLOATS else rng.integers(0, 2, shape)
        feeds[parameter.name] = np.asarray(values).astype(dt.to_numpy(parameter.dtype))
    return feeds


def _symbolic_sizes(model: Model, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """What `shapes` makes of the sizes that the model was compiled without."""
    declared = {parameter.name: list(parameter.shape) for parameter in model.inputs}
    sizes: dict[str, int] = {}
    for name, shape in shapes.items():
        if name not in declared:
            raise InputError(f"{name!r} is not an input of the model; the inputs are {', '.join(declared)}")
        bound = [own if isinstance(own, int) else sizes.setdefault(own, new) for own, new in zip(declared[name], shape)]
        if len(shape) != len(declared[name]) or bound != list(shape):
            known = "".join(f", with {size} = {sizes[size]}" for size in sizes if size in declared[name])
            raise InputError(f"input {name!r} has shape {declared[name]}{known}, so it cannot be {list(shape)}")
    return sizes

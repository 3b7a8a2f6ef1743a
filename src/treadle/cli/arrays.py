"""Reading and writing NumPy's `.npy` and `.npz` files, and reading ONNX's `.pb`.

An `.npz` file goes through `zipfile`, because `numpy.savez` and `numpy.load` mistake names such as "file" and "x.npy".
"""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import IO

import numpy as np
from numpy.lib.format import MAGIC_PREFIX, read_array, write_array

from treadle import dtype as dt
from treadle.errors import InputError
from treadle.runtime.files import writing

_SUFFIX = ".npy"
_MOST_NAME_BYTES = 0xFFFF - len(_SUFFIX)
_RAW_BFLOAT16 = np.dtype("V2")
"""The format has no bfloat16, so NumPy saves it as pairs of bytes."""


def read_arrays(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """The array of an .npy file, or those of an .npz file by name. It goes by the contents, not by the suffix."""
    try:
        with path.open("rb") as source:
            file: IO[bytes] = source if source.seekable() else io.BytesIO(source.read())
            is_single = file.read(len(MAGIC_PREFIX)) == MAGIC_PREFIX
            file.seek(0)
            if is_single:
                return _read(file)
            with zipfile.ZipFile(file) as archive:
                return {each.filename.removesuffix(_SUFFIX): _read(archive.open(each)) for each in archive.infolist()}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except Exception as error:  # damage surfaces as a dozen kinds, from zipfile, its codecs and NumPy's header parser
        reason = "it holds Python objects, which are never loaded" if "allow_pickle" in str(error) else error
        raise InputError(
            f"{path} is not an .npy or .npz file of numbers ({reason}); make one with numpy.save or numpy.savez"
        ) from None


def read_tensor(path: Path) -> tuple[str, np.ndarray]:
    """The name, which may be empty, and the array of one of ONNX's `.pb` files."""
    from google.protobuf.message import DecodeError  # these load onnx, which a cached model does without
    from onnx import TensorProto

    from treadle.frontend.onnx.files import decode_tensor, dtype_of

    try:
        tensor = TensorProto.FromString(path.read_bytes())
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except DecodeError as error:
        raise InputError(f"{path} is not one of ONNX's tensors ({error})") from None
    if tensor.data_location == TensorProto.EXTERNAL:
        raise InputError(f"{path} keeps its data in another file; save the tensor whole")
    dtype_of(tensor.data_type, what := f"the tensor in {path}")
    return str(tensor.name), decode_tensor(tensor, what)


def write_arrays(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """An .npy file if the name says so, and otherwise an .npz file."""
    if path.suffix.lower() == _SUFFIX:
        if len(arrays) != 1:
            raise InputError(f"cannot write {path}: an .npy file holds one array, not {list(arrays)}; use .npz")
        with writing(path) as file:
            _write(file, *arrays.values())
        return
    for name in arrays:
        if "\0" in name or len(name.encode()) > _MOST_NAME_BYTES:
            raise InputError(f"cannot write {path}: an .npz file cannot hold the name {name[:80]!r}")
    with writing(path) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(name + _SUFFIX, "w", force_zip64=True) as member:
                _write(member, array)


def _read(file: IO[bytes]) -> np.ndarray:
    with file:
        array = read_array(file, allow_pickle=False)
    return array.view(dt.to_numpy("bfloat16")) if array.dtype == _RAW_BFLOAT16 else array


def _write(file: IO[bytes], array: np.ndarray) -> None:
    is_bfloat16 = array.dtype == dt.to_numpy("bfloat16")
    # Given a real file, NumPy writes through C's stdio, which can drop the error of a full disk.
    sink = SimpleNamespace(write=file.write)
    write_array(sink, array.view(_RAW_BFLOAT16) if is_bfloat16 else array, allow_pickle=False)

"""Between torch's tensors and NumPy's arrays, by DLPack and with no copy."""

import numpy as np
import torch

from treadle import dtype as dt
from treadle.errors import UnsupportedError
from treadle.ir.graph import Constant

_DTYPES = {getattr(torch, name): name for name in dt.BITS}


def dtype_of(dtype: torch.dtype, what: str) -> str:
    if dtype not in _DTYPES:
        raise UnsupportedError(f"{what} is of type {dtype}, which is not supported; the types are {', '.join(dt.BITS)}")
    return _DTYPES[dtype]


def require_dense(tensor: torch.Tensor, what: str) -> None:
    if tensor.layout != torch.strided or tensor.is_nested:
        raise UnsupportedError(f"{what} is sparse or nested, but only dense tensors are supported")


def is_representable(tensor: torch.Tensor) -> bool:
    """As one of Treadle's, or a complex one as two."""
    return tensor.layout == torch.strided and not tensor.is_nested and tensor.dtype.to_real() in _DTYPES


def to_array(tensor: torch.Tensor) -> np.ndarray:
    tensor = tensor.detach().resolve_neg()
    if tensor.dtype is torch.bfloat16:  # which NumPy's DLPack does not know
        return np.from_dlpack(tensor.view(torch.int16)).view(dt.to_numpy("bfloat16"))
    return np.from_dlpack(tensor)


def to_tensor(array: np.ndarray) -> torch.Tensor:
    if array.dtype.kind == "V":
        return torch.from_dlpack(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_dlpack(array)


def constant_of(tensor: torch.Tensor, name: str) -> Constant:
    """A constant that holds a copy, so that it stays the same whatever becomes of the tensor."""
    what = f"the weight {name!r}"
    require_dense(tensor, what)
    dtype_of(tensor.dtype, what)
    if tensor.is_meta or type(tensor.detach()) is not torch.Tensor:
        raise UnsupportedError(f"{what} has no elements to read: it is a {type(tensor).__name__} on {tensor.device}")
    return Constant.of(to_array(tensor.detach().cpu()), name)


def memory_order(tensor: torch.Tensor) -> list[int]:
    """The axes, from the one with the longest stride."""
    return sorted(range(tensor.ndim), key=lambda axis: -_in_example(tensor.stride()[axis]))


def _in_example(stride: int | torch.SymInt) -> int:
    """A size that depends on data counts as 2."""
    if not isinstance(stride, torch.SymInt):
        return stride
    formula, known = stride.node.expr, stride.node.shape_env.backed_var_to_val
    return int(formula.subs({symbol: known.get(symbol, 2) for symbol in formula.free_symbols}))

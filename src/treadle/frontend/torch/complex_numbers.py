"""Complex tensors, as far as spectrograms and rotary embeddings need them. Each is a pair of real ones."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from treadle.errors import UnsupportedError
from treadle.frontend.torch.arithmetic import hypotenuse
from treadle.frontend.torch.node import Node, converts
from treadle.frontend.torch.tensors import constant_of
from treadle.ir.expr import ONE, product
from treadle.ir.graph import Value

_ON_EACH_PART = """
    _to_copy _unsafe_view add alias cat clone constant_pad_nd detach expand flip index index_select mean neg permute
    repeat select slice squeeze sub sum sym_numel sym_size unsqueeze view _assert_tensor_metadata
""".split()  # noqa: SIM905
"""The operators that treat the real and the imaginary part alike and apart."""
_WRITTEN_FOR_COMPLEX = ("_fft_c2c", "_fft_c2r", "_fft_r2c", "complex", "polar", "view_as_complex", "view_as_real")


class Complex(Value):
    """It exists only during the import."""

    def __init__(self, real: Value, imaginary: Value) -> None:
        super().__init__(real.name, real.type)
        self.parts = real, imaginary


def weight_of(tensor: torch.Tensor, name: str) -> Value:
    """A constant that holds a copy of a real tensor, or two for a complex one."""
    if not tensor.is_complex():
        return constant_of(tensor, name)
    return Complex(constant_of(tensor.real, f"{name}.real"), constant_of(tensor.imag, f"{name}.imag"))


def are_involved(node: Node, args: Sequence[Any]) -> bool:
    leaves = [*node.examples, *(x for arg in args for x in (arg if isinstance(arg, list) else [arg]))]
    return any(isinstance(x, Complex | complex) or (isinstance(x, torch.Tensor) and x.is_complex()) for x in leaves)


def converter_for(node: Node, on_reals: Callable[..., Any]) -> Callable[..., Any]:
    """What converts a node that takes or gives complex numbers."""

    def on_each_part(node: Node, *args: Any, **kwargs: Any) -> Any:
        if node.name in ("add", "sub"):
            args = (Complex(*_parts(node, args[0])), Complex(*_parts(node, args[1])), *args[2:])
        elif node.name in ("_to_copy", "cat"):
            args = pytree.tree_map_only(Value, lambda x: Complex(*_parts(node, x)), args)
        others = [x for x in pytree.tree_leaves((args, kwargs)) if isinstance(x, complex)]
        if (
            others
            or (node.name == "_to_copy" and node.dtype == "bool")
            or (node.name == "constant_pad_nd" and args[2] != 0)
        ):
            raise UnsupportedError("of complex tensors it is supported only with its usual arguments")
        parts = [on_reals(node, *pytree.tree_map_only(Complex, lambda x: x.parts[n], args), **kwargs) for n in (0, 1)]  # noqa: B023
        is_complex = isinstance(node.examples[0], torch.Tensor) and node.examples[0].is_complex()
        return Complex(*map(node.tensor, parts)) if is_complex else parts[0]

    if node.name in _WRITTEN_FOR_COMPLEX or node.name == "_conj":
        return on_reals
    if node.name in _ON_EACH_PART and not (node.name == "view" and node.source.target is torch.ops.aten.view.dtype):
        return on_each_part
    if node.name in ("abs", "mul"):
        return _magnitude if node.name == "abs" else _multiply
    raise UnsupportedError("it is not supported for complex numbers; use torch.view_as_real")


def _parts(node: Node, x: Any) -> tuple[Value, Value]:
    if isinstance(x, Complex):
        return node.tensor(x.parts[0]), node.tensor(x.parts[1])
    real = node.tensor(x.real if isinstance(x, complex) else x)
    return real, node.tensor(x.imag) if isinstance(x, complex) else node.emit("zeros", real.shape, real.dtype)


def _magnitude(node: Node, x: Complex) -> Value:
    return hypotenuse(node, *x.parts)


def _multiply(node: Node, x: Any, y: Any) -> Complex:
    ac, ad, bc, bd = (node.emit("multiply", left, right) for left in _parts(node, x) for right in _parts(node, y))
    return Complex(node.emit("subtract", ac, bd), node.emit("add", ad, bc))


@converts("_conj")
def _conjugate(node: Node, x: Complex) -> Complex:
    return Complex(x.parts[0], node.emit("negative", x.parts[1]))


@converts("complex")
def _complex(node: Node, real: Value, imaginary: Value) -> Complex:
    zeros = node.emit("zeros", node.graph.common_shape(real.shape, imaginary.shape), real.dtype)
    return Complex(*(node.emit("subtract", part, zeros) for part in (real, imaginary)))


@converts("polar")
def _polar(node: Node, length: Value, angle: Value) -> Complex:
    return Complex(*(node.emit("multiply", length, node.emit(op, angle)) for op in ("cos", "sin")))


@converts("view_as_complex")
def _from_pairs(node: Node, x: Value) -> Complex:
    return Complex(*(node.graph.respell(node.graph.cut(x, -1, n, n + 1), x.shape[:-1]) for n in (0, 1)))


@converts("view_as_real")
def _as_pairs(node: Node, x: Value) -> Value:
    columns = [node.graph.respell(part, [*x.shape, ONE]) for part in (x.parts if isinstance(x, Complex) else [x])]
    return node.graph.concat(columns, len(x.shape))


def _normalized(node: Node, x: Value, lengths: Sequence[Any], normalization: int, inverse: bool) -> Value:
    """Torch divides by nothing, the root of the length or the length. Our inverse has divided by the length."""
    exponent = int(inverse) - normalization / 2
    factor = node.compute("power", node.tensor(product(lengths), "float64"), exponent)
    return node.scaled(x, factor) if exponent else x


@converts("_fft_r2c")
def _real_transform(node: Node, x: Value, dims: list[int], normalization: int, onesided: bool) -> Complex:
    pairs = _as_pairs(node, x)
    for axis in reversed(dims):
        pairs = node.emit("signal.dft", pairs, axis=axis, onesided=onesided and axis == dims[-1])
    return _from_pairs(node, _normalized(node, pairs, [x.shape[axis] for axis in dims], normalization, False))


@converts("_fft_c2c")
def _transform(node: Node, x: Complex, dims: list[int], normalization: int, forward: bool) -> Complex:
    pairs = _as_pairs(node, x)
    for axis in dims:
        pairs = node.emit("signal.dft", pairs, axis=axis, inverse=not forward)
    return _from_pairs(node, _normalized(node, pairs, [x.shape[axis] for axis in dims], normalization, not forward))


@converts("_fft_c2r")
def _inverse_to_real(node: Node, x: Complex, dims: list[int], normalization: int, length: Any) -> Value:
    pairs = _as_pairs(node, x)
    for axis in dims[:-1]:
        pairs = node.emit("signal.dft", pairs, axis=axis, inverse=True)
    signal = node.emit("signal.dft", pairs, length=node.size(length), axis=dims[-1], inverse=True, onesided=True)
    signal = node.graph.respell(signal, signal.shape[:-1])
    return _normalized(node, signal, [signal.shape[axis] for axis in dims], normalization, True)

"""Running two versions of a function on the same random inputs, and measuring how far apart their results are."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from treadle import dtype as dt
from treadle.analysis.accesses import written_buffers
from treadle.driver.arguments import require_sizes
from treadle.errors import InputError, ScheduleError
from treadle.interpreter.scalars import size_of
from treadle.ir.expr import Buffer, Var
from treadle.ir.stmt import PrimFunc
from treadle.scheduling.index_map import IndexMap

_SIZES = (37, 19, 23, 11, 13, 7, 5)
"""Primes, so that no tile divides them, and no two dimensions can be mistaken for each other."""

_BOUNDS = (100, 30, 10, 5, 3, 2, 1)
"""For random integers, from the most telling to the safest, since they may be indices."""


@dataclass(frozen=True)
class Difference:
    """The largest absolute error in one result, and the largest finite magnitude that the original gave there."""

    function: str
    buffer: str
    max_error: float
    max_value: float

    def __str__(self) -> str:
        error = f"off by at most {self.max_error:.3g} in values up to {self.max_value:.3g}"
        return f"{self.function}: {self.buffer} is {error}"


@dataclass(frozen=True, repr=False)
class Comparison:
    differences: tuple[Difference, ...]

    @property
    def max_error(self) -> float:
        """The largest absolute error. It is infinite where only one of the two results is NaN or infinite."""
        return max((difference.max_error for difference in self.differences), default=0.0)

    def __repr__(self) -> str:
        lines = list(map(str, self.differences)) or ["no step has changed a result"]
        return "\n  ".join([f"max_error = {self.max_error:.3g}", *lines])


class Sample(NamedTuple):
    """Arguments before a call, and after it."""

    inputs: list[Any]
    results: list[Any]

    @property
    def is_finite(self) -> bool:
        return all(np.isfinite(result).all() for result in self.results)


def compare(
    name: str,
    original: PrimFunc,
    func: PrimFunc,
    layouts: Sequence[tuple[int, IndexMap]],
    given: Mapping[str, int],
    seed: int,
) -> list[Difference]:
    """`layouts` are the maps that took parameters, by position, from their layouts in `original` to those in `func`."""
    sizes = sample_sizes(original, given)
    inputs, expected = _reference(name, original, tuple(sizes.values()), seed)
    places: dict[int, tuple[np.ndarray, ...]] = {}
    for position, mapping in layouts:
        points = places.get(position) or np.indices(np.shape(inputs[position]), sparse=True)
        places[position] = mapping.evaluate(points, sizes)
    args = [
        as_argument(param, value, sizes, places.get(n)) for n, (param, value) in enumerate(zip(func.params, inputs))
    ]
    _compiled(func)(*args)
    written = {*written_buffers(original.body), *written_buffers(func.body)}
    return [
        difference(name, old.name, expected[n], np.asarray(args[n][places.get(n, ...)]).reshape(expected[n].shape))
        for n, (old, new) in enumerate(zip(original.params, func.params))
        if old in written or new in written
    ]


def require_sampling(functions: Iterable[PrimFunc], sizes: Mapping[str, int] | None, seed: int) -> None:
    require_sizes(sizes)
    if not isinstance(seed, Integral | None) or (seed or 0) < 0:
        raise ScheduleError(f"cannot check: seed must be a whole number from 0 up, not {seed!r}")
    known = {size.name for func in functions for size in func.sizes}
    for name, size in (sizes or {}).items():
        if name not in known:
            raise ScheduleError(f"cannot check: there is no size named {name!r}; there are {sorted(known)}")
        if not isinstance(size, Integral) or size < 0:
            raise ScheduleError(f"cannot check: size {name} must be a whole number, not {size!r}")


def sample_sizes(func: PrimFunc, given: Mapping[str, int]) -> dict[Var, int]:
    return {var: given.get(var.name, _SIZES[n % len(_SIZES)]) for n, var in enumerate(func.sizes)}


def _compiled(func: PrimFunc) -> Callable[..., None]:
    from treadle.driver.function import build  # which loads LLVM
    from treadle.lowering.kernel.hoist import without_bindings

    return build(replace(func, body=without_bindings(func.body)))


@lru_cache(maxsize=1)
def _reference(name: str, func: PrimFunc, values: tuple[int, ...], seed: int) -> Sample:
    """The last is remembered: a function with no schedule can take seconds, and users check after each step."""
    return sample_call(name, func, _compiled(func), dict(zip(func.sizes, values)), seed)


def sample_call(name: str, func: PrimFunc, run: Callable[..., Any], sizes: dict[Var, int], seed: int) -> Sample:
    """Has `run`, which computes `func`, take random arguments, whose integers are as large as it accepts.

    Its results are what it returns, or else its arguments.
    """

    def attempt(least: float, bounds: Mapping[Buffer, int]) -> Sample | InputError:
        random = np.random.default_rng(seed)
        inputs = [_random_value(random, param, sizes, least, bounds) for param in func.params]
        results = [as_argument(param, value, sizes) for param, value in zip(func.params, inputs)]
        try:
            return Sample(inputs, run(*results) or results)
        except InputError as error:
            return error

    integers = [buffer for buffer in func.buffers if buffer.dtype in dt.INTEGERS]
    for bound in _BOUNDS:
        if isinstance(call := attempt(-1, bounds := dict.fromkeys(integers, bound)), Sample):
            break
    else:
        advice = 'If it needs certain sizes, give them, as in check(sizes={"n": 64}).'
        raise ScheduleError(f"cannot check: as it was at first, {name} refuses random inputs: {call}\n{advice}")
    for buffer in integers if bound < _BOUNDS[0] else ():
        wider = attempt(-1, {**bounds, buffer: _BOUNDS[0]})
        if isinstance(wider, Sample) and (wider.is_finite or not call.is_finite):
            call, bounds[buffer] = wider, _BOUNDS[0]
    if call.is_finite:
        return call
    # The root or the logarithm of a negative number would hide every error, and so would a mask of more than 1.
    tamer = (attempt(*each) for each in ((0, bounds), (-1, {}))[: 2 if integers else 1])
    return next((each for each in tamer if isinstance(each, Sample) and each.is_finite), call)


def _random_value(
    random: np.random.Generator, param: Buffer | Var, sizes: dict[Var, int], least: float, bounds: Mapping[Any, int]
) -> Any:
    if isinstance(param, Var) and param in sizes:
        return sizes[param]
    shape = [max(size_of(size, sizes), 0) for size in param.shape] if isinstance(param, Buffer) else []
    is_float = param.dtype in dt.FLOATS
    values = random.uniform(least, 1, shape) if is_float else random.integers(0, bounds.get(param, 2), shape)
    array = np.asarray(values).astype(dt.to_numpy(param.dtype))
    return array if isinstance(param, Buffer) else array.item()


def as_argument(
    param: Buffer | Var, value: Any, sizes: dict[Var, int], place: tuple[np.ndarray, ...] | None = None
) -> Any:
    """A copy of a value, with the parameter's shape and strides."""
    if isinstance(param, Var):
        return value
    shape = [max(size_of(size, sizes), 0) for size in param.shape]
    array = np.zeros(shape, value.dtype)
    if param.strides and array.size and not any(isinstance(stride, Var) for stride in param.strides):
        strides = [size_of(stride, sizes) for stride in param.strides]
        first = sum((size - 1) * max(-stride, 0) for size, stride in zip(shape, strides))
        memory = np.zeros(1 + sum((size - 1) * abs(stride) for size, stride in zip(shape, strides)), value.dtype)
        array = np.lib.stride_tricks.as_strided(memory[first:], shape, [s * value.itemsize for s in strides])
    array[... if place is None else place] = value
    return array


def difference(function: str, buffer: str, expected: np.ndarray, actual: np.ndarray) -> Difference:
    a, b = expected.astype(np.float64), actual.astype(np.float64)
    with np.errstate(invalid="ignore", over="ignore"):
        if expected.dtype.kind in "iu":  # exactly, which float64 is not
            errors = np.maximum(expected, actual).astype(np.uint64) - np.minimum(expected, actual).astype(np.uint64)
        else:
            agree = (a == b) | (np.isnan(a) & np.isnan(b))
            errors = np.where(agree, 0, np.nan_to_num(abs(a - b), nan=np.inf, posinf=np.inf))
    return Difference(function, buffer, float(errors.max(initial=0)), float(abs(a[np.isfinite(a)]).max(initial=0)))

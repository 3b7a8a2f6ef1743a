"""The exceptions that Treadle raises."""

import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType


class TreadleError(Exception):
    """The base of every error that Treadle raises on purpose."""


class ScheduleError(TreadleError):
    """A schedule primitive could not prove that it is legal. The schedule is unchanged."""


class ScriptError(TreadleError):
    """A program is malformed, whether written as script, as tensor expressions or with a builder."""


class ModelError(TreadleError):
    """A file is not a valid model."""


class UnsupportedError(TreadleError):
    """A valid model or program uses something that Treadle does not implement."""


class InputError(TreadleError):
    """The arguments of a call are wrong: a name, shape or dtype, or an index out of range."""


class TargetError(TreadleError):
    """A target is malformed, or cannot compile or run what was asked of it."""


class PerformanceWarning(RuntimeWarning):
    """The answers are right, but will come more slowly than they could."""


def warn_caller(message: str, category: type[Warning]) -> None:
    """Points to the user's line, past Treadle's own and their decorators'."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    outside = (n for n, name in enumerate(modules, 1) if name.partition(".")[0] not in ("treadle", "contextlib"))
    warnings.warn(message, category, stacklevel=next(outside, 1))


@contextmanager
def within_the_stack() -> Iterator[None]:
    """Each kind of nesting has a limit, but several at once, or a caller that is deep already, can overflow it."""
    try:
        yield
    except RecursionError:
        cure = "flatten it, or allow more with sys.setrecursionlimit"
        raise UnsupportedError(f"this program is nested too deeply for Python's stack; {cure}") from None


def require_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports a module that comes with one of Treadle's extras."""
    try:
        return import_module(module)
    except ImportError as error:
        cure = f'run pip install "treadle[{extra}]"'
        raise UnsupportedError(f"{purpose} needs {module}, which cannot be imported ({error}); {cure}") from None

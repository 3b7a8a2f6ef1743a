"""From a model or a function to something that can be called.

Running a model from the cache needs no IR, so the modules on that path import the others on first use.
"""

from typing import TYPE_CHECKING, Any

from treadle.driver.compiler import compile
from treadle.driver.loading import load
from treadle.driver.model import Model

if TYPE_CHECKING:
    from treadle.driver.function import build

__all__ = ["Model", "build", "compile", "load"]


def __getattr__(name: str) -> Any:
    if name != "build":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from treadle.driver.function import build

    return build

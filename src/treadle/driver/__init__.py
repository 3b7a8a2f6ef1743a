"""From a model or a function to something that can be called."""

from treadle.driver.compiler import compile
from treadle.driver.function import Function, build
from treadle.driver.model import Model

__all__ = ["Function", "Model", "build", "compile"]

"""The operator library: each operator defined once, on `te` tensors. `R.*` in script is the graph form."""

from treadle.ops.convolution import conv2d
from treadle.ops.matmul import matmul

__all__ = ["conv2d", "matmul"]

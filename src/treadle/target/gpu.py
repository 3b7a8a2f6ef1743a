"""The targets whose kernels run on a GPU."""

import re
from dataclasses import dataclass
from typing import Any, ClassVar

from treadle.errors import TargetError
from treadle.target.base import Target, positive
from treadle.target.costs import Costs, GPUCosts

_LIMITS = {
    "max_threads_per_block": 1024,
    "max_shared_bytes": 48 << 10,
    "warp_size": 32,
    "max_grid_x": 2**31 - 1,
    "max_grid_yz": 65535,
}
"""Those of every NVIDIA GPU. An OpenCL device that has less says so when a kernel is loaded."""
_TVM_NAMES = {
    "max_num_threads": "max_threads_per_block",
    "max_shared_memory_per_block": "max_shared_bytes",
    "thread_warp_size": "warp_size",
}


@dataclass(frozen=True, init=False, repr=False)
class GPUTarget(Target):
    """`Target("cuda --arch=sm_90")` or `Target("opencl --max-threads-per-block=256")`.

    Kernels are checked against the limits declared here, whatever the device that happens to be present allows.
    What it inherits describes the CPU that launches the kernels.
    """

    arch: str | None
    """CUDA's architecture. The code also runs on later ones, for which the driver compiles its PTX."""
    max_threads_per_block: int
    max_shared_bytes: int
    warp_size: int
    max_grid_x: int
    max_grid_yz: int
    costs: GPUCosts

    _COSTS: ClassVar[type[Costs]] = GPUCosts
    _OPTIONS: ClassVar[tuple[str, ...]] = ("arch", *_LIMITS, *_TVM_NAMES, *Target._OPTIONS)

    def _fields(self, kind: str, options: dict[str, Any]) -> dict[str, Any]:
        arch = options.get("arch", "sm_80" if kind == "cuda" else None)
        if kind != "cuda" and arch is not None:
            raise TargetError(f"only a cuda target has an arch; an {kind} driver compiles for its own device")
        if kind == "cuda" and not (isinstance(arch, str) and re.fullmatch(r"sm_[0-9]{2,3}[af]?", arch)):
            raise TargetError(f"a CUDA architecture looks like sm_80 or sm_90, not {arch!r}")
        named = {_TVM_NAMES.get(name, name): value for name, value in options.items()}
        limits = {name: positive(name, named.get(name, default)) for name, default in _LIMITS.items()}
        return super()._fields(kind, options) | limits | {"arch": arch}

    @property
    def max_grid(self) -> tuple[int, int, int]:
        return self.max_grid_x, self.max_grid_yz, self.max_grid_yz

    @property
    def max_block(self) -> tuple[int, int, int]:
        return self.max_threads_per_block, self.max_threads_per_block, min(self.max_threads_per_block, 64)

    def __str__(self) -> str:
        arch = [] if self.arch is None else [f"--arch={self.arch}"]
        limits = [f"--{name.replace('_', '-')}={getattr(self, name)}" for name in _LIMITS]
        kind, host = super().__str__().split(maxsplit=1)
        return " ".join((kind, *arch, *limits, host))

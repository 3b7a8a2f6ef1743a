"""From CUDA source to PTX and a cubin, which needs no GPU and no driver."""

from __future__ import annotations

from functools import lru_cache
from typing import Any, NamedTuple

from treadle.errors import TargetError, UnsupportedError, require_extra


class Compiled(NamedTuple):
    ptx: str
    cubin: bytes
    report: str
    """What ptxas says of each kernel's registers, spills and shared memory."""


@lru_cache(maxsize=16)
def compile_cuda(source: str, arch: str) -> Compiled:
    nvrtc = require_extra("cuda.bindings.nvrtc", "cuda", "compiling CUDA")
    # A hit in the driver's cache would skip ptxas, and so its report.
    options = [f"--gpu-architecture={arch}", "--ptxas-options=-v", "--no-cache", "--diag-suppress=177,550"]
    options += ["--fmad=false"]  # the source calls fma wherever a product may go unrounded
    options += [f"--include-path={_header_folder()}"] if "#include" in source else []
    try:
        program = _result(nvrtc.nvrtcCreateProgram(source.encode(), b"kernels.cu", 0, [], []))
    except RuntimeError as error:  # the bindings load the library on first use
        raise _missing("the NVRTC library", error) from None

    def fetch(what: str) -> bytes:
        data = bytearray(_result(getattr(nvrtc, f"nvrtcGet{what}Size")(program)))
        if data:
            _result(getattr(nvrtc, f"nvrtcGet{what}")(program, data))
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), [option.encode() for option in options])
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            raise TargetError(f"NVRTC cannot compile the kernels for {arch}:\n{log}")
        return Compiled(fetch("PTX").rstrip(b"\0").decode(), fetch("CUBIN"), log)
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _result(returned: tuple[Any, ...]) -> Any:
    status, *values = returned
    if status:
        raise TargetError(f"NVRTC failed with {status.name}")
    return values[0] if values else None


def _header_folder() -> str:
    folder = require_extra("cuda.pathfinder", "cuda", "compiling CUDA").find_nvidia_header_directory("cudart")
    if folder is None:
        raise _missing("CUDA's headers", "none was found")
    return str(folder)


def _missing(what: str, reason: object) -> UnsupportedError:
    return UnsupportedError(f'compiling CUDA needs {what} ({reason}); run pip install "treadle[cuda]"')

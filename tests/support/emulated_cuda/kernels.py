"""Compiling CUDA source for the host, with the headers in include/."""

import ctypes
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path

_INCLUDE = Path(__file__).parent / "include"
DYNAMIC_BYTES = 163 << 10


@cache
def host_library(source):
    """It has `count_NAME()` and `launch_NAME(args, shape, seed)` for each kernel."""
    kernels = re.findall(r'extern "C" __global__ void (?:__launch_bounds__\(\d+, 1\) )?(\w+)\((.*?)\n}', source, re.S)
    exports = [f"EXPORT_KERNEL({name}, {int('__syncthreads' in text)})" for name, text in kernels]
    source = re.sub(r"extern (__shared__ .*)\[\];", rf"\1[{DYNAMIC_BYTES}];", source)
    with tempfile.TemporaryDirectory() as folder:
        library = Path(folder) / "kernels.so"
        flags = ["-std=c++17", "-O1", "-w", "-shared", "-fPIC", "-fno-strict-aliasing", "-ffp-contract=off"]
        command = ["g++", *flags, f"-I{_INCLUDE}", "-include", "emulation.h", "-xc++", "-", "-o", library]
        done = subprocess.run(command, input="\n".join([source, *exports, ""]), capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return ctypes.CDLL(str(library))

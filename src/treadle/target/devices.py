"""What a user's device chooses besides its schedules: layout, fusion, memories and the C that drives it."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from treadle.errors import TargetError

Fusion = bool | Callable[[tuple[str, ...]], bool]
Paths = str | os.PathLike | Iterable[str | os.PathLike]

_LAYOUTS = ("NHWC", "NCHW")


class Device:
    """The device of `target="c --device=name"`, for `compile(device=)`.

    `layout` is that of the images that convolutions and pools get: "NHWC" or "NCHW". `fuse` is whether operators may
    share a kernel, or a function that says so of their names, such as `("matmul", "add", "nn.relu")`. `scopes` names
    the device's own memories, each with its size in bytes if that is to be checked. `include` are the headers that
    declare its C functions; with none, prototypes are inferred from the calls. `sources` are the C files or libraries
    that define those functions on this machine, which are needed only to call the code here.
    """

    def __init__(
        self,
        name: str,
        layout: str = "NHWC",
        fuse: Fusion = True,
        scopes: Mapping[str, int | None] | Iterable[str] = (),
        include: Paths = (),
        sources: Paths = (),
    ) -> None:
        require_device_name(name)
        if layout not in _LAYOUTS:
            raise TargetError(f"there is no layout {layout!r}; the layouts are {', '.join(_LAYOUTS)}")
        if not (isinstance(fuse, bool) or callable(fuse)):
            raise TargetError(f"fuse is True, False or a function of a tuple of operators' names, not {fuse!r}")
        self.name, self.layout, self.fuse, self.scopes = name, layout, fuse, _capacities(scopes)
        headers = _paths("include", include)
        # The headers as the C names them, and where they are on this machine.
        self.include = tuple(header.name if header.is_absolute() else header.as_posix() for header in headers)
        self.folders = tuple(dict.fromkeys(header.parent if header.is_absolute() else Path.cwd() for header in headers))
        for header in self.include:
            if not re.fullmatch(r"[\w.+/ -]+", header):
                raise TargetError(f"C cannot include {header!r}; a header's name has letters, digits and . _ + - /")
        self.sources = tuple(path.absolute() for path in _paths("sources", sources))


DEVICES: dict[str | None, Device] = {}


def register_device(
    name: str,
    layout: str = "NHWC",
    fuse: Fusion = True,
    scopes: Mapping[str, int | None] | Iterable[str] = (),
    include: Paths = (),
    sources: Paths = (),
) -> None:
    """Makes a `Device` hold for the whole process, in place of any earlier one of its name."""
    DEVICES[name] = Device(name, layout, fuse, scopes, include, sources)


def require_device_name(name: Any) -> None:
    if not isinstance(name, str):
        raise TargetError(f'a device has a name, such as "mydevice" in "c --device=mydevice", not {name!r}')
    if not re.fullmatch(r"[A-Za-z0-9_.-]+", name):
        raise TargetError(f"a device's name is made of letters, digits, '_', '.' and '-', not {name!r}")


def _paths(argument: str, given: Any) -> list[Path]:
    try:
        return [Path(path) for path in ([given] if isinstance(given, str | os.PathLike) else given)]
    except TypeError:
        raise TargetError(f"{argument} is a path or a list of paths, not {given!r}") from None


def _capacities(scopes: Any) -> dict[str, int | None]:
    try:
        names = [scopes] if isinstance(scopes, str) else scopes
        capacities = dict(scopes) if isinstance(scopes, Mapping) else dict.fromkeys(names)
    except TypeError:
        raise TargetError(f'scopes are names, or sizes by name such as {{"sram": 65536}}, not {scopes!r}') from None
    for scope, size in capacities.items():
        if not (isinstance(scope, str) and re.fullmatch(r"[A-Za-z][A-Za-z0-9_.]*", scope)):
            raise TargetError(f"a scope's name is made of letters, digits, '_' and '.', not {scope!r}")
        if scope in ("global", "local"):
            raise TargetError(f"every target has the scope {scope!r}; give the device's memory another name")
        if size is not None and not (isinstance(size, int) and size > 0):
            raise TargetError(f"the size of scope {scope!r} is a positive number of bytes or None, not {size!r}")
    return capacities

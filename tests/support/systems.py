"""For tests that depend on the operating system."""

import ctypes
import mmap
import os
import sys
import tempfile
from contextlib import contextmanager, suppress

import pytest

IS_WINDOWS = sys.platform == "win32"
IS_WINE = IS_WINDOWS and hasattr(ctypes.windll.ntdll, "wine_get_version")
_NOT_POSIX = "it is for another system, with POSIX's calls and tools"
on_posix = pytest.mark.skipif(IS_WINDOWS, reason=_NOT_POSIX)
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it is for another system, Linux")


def _has_symbolic_links():
    """Windows lets only some users make them, and Wine only pretends to."""
    with tempfile.TemporaryDirectory() as folder, suppress(OSError):
        os.symlink("absent", link := os.path.join(folder, "link"))
        return os.path.islink(link)
    return False


HAS_LINKS = _has_symbolic_links()
with_links = pytest.mark.skipif(not HAS_LINKS, reason="it is for another system, with symbolic links")


def require_posix():
    if IS_WINDOWS:
        pytest.skip(_NOT_POSIX, allow_module_level=True)


def protect(address, size, accessible):
    """Whole pages can be read and written, or else not touched at all."""
    span = ctypes.c_void_p(address), ctypes.c_size_t(size)
    if IS_WINDOWS:  # PAGE_READWRITE or PAGE_NOACCESS
        assert ctypes.windll.kernel32.VirtualProtect(*span, 4 if accessible else 1, ctypes.byref(ctypes.c_uint32()))
    else:
        assert ctypes.CDLL(None).mprotect(*span, mmap.PROT_READ | mmap.PROT_WRITE if accessible else 0) == 0


@contextmanager
def limited_file_size(size):
    require_posix()
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)

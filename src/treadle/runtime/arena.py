"""The working memory of one call."""

import ctypes
import mmap
import weakref
from contextlib import suppress

from treadle.errors import InputError

_HUGE_PAGE = 2 << 20


class Arena:
    """Page-aligned memory that grows to the largest size asked of it, and goes back to the system when dropped.

    So do its `blocks`: the table of what the context's `allocate` has handed out during calls.
    """

    def __init__(self, block_count: int = 0) -> None:
        self.blocks = (ctypes.c_void_p * (2 * block_count))()
        weakref.finalize(self, _free, self.blocks).atexit = False  # a daemon thread may still be in a call then
        self._memory: mmap.mmap | None = None
        self._address = self._size = 0

    def reserve(self, size: int) -> int:
        """The address of `size` bytes, whose contents are undefined."""
        if self._memory is None or not 0 <= size <= self._size:
            self._allocate(size)
        return self._address

    def _allocate(self, size: int) -> None:
        page = _HUGE_PAGE if size >= _HUGE_PAGE // 2 else mmap.PAGESIZE
        rounded = size + -size % page
        try:
            # A negative size has overflowed. The mapping is private so that a forked child does not share it.
            memory = mmap.mmap(-1, rounded + page if size >= 0 else -1, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError):
            raise InputError(f"this call needs {size % 2**64:,} bytes of working memory, which is too much") from None
        if page == _HUGE_PAGE:
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(memory))
        self._memory, self._address, self._size = memory, start + -start % page, rounded


def _free(blocks: ctypes.Array) -> None:
    for address in blocks[::2]:
        ctypes.CDLL(None).free(ctypes.c_void_p(address))


def release_free_memory() -> None:
    """Has the C allocator return what it holds unused, where it can."""
    with suppress(AttributeError):
        ctypes.CDLL(None).malloc_trim(0)

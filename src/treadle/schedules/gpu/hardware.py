"""What the schedules take a GPU to be like, where only speed depends on it. The figures are an A100's."""

from treadle import dtype as dt
from treadle.schedules.context import Context
from treadle.target.gpu import GPUTarget

MULTIPROCESSORS = 108
BUSY_THREADS = MULTIPROCESSORS * 512
"""About as many as it takes to hide the latency of memory."""
USUAL_THREADS = 256
_VECTOR_BYTES = 16


def gpu_of(ctx: Context) -> GPUTarget:
    assert isinstance(ctx.target, GPUTarget)
    return ctx.target


def vector_lanes(dtype: str) -> int:
    """How many elements one thread loads at once."""
    return min(_VECTOR_BYTES // dt.itemsize(dtype), 8)


def symbolic_length(sums: int) -> int:
    """What to expect of a sum of unknown length. If there are few, spare threads cost little and missing ones much."""
    return 512 if sums >= MULTIPROCESSORS else 4096


def threads_for(ctx: Context, count: int, most: int = USUAL_THREADS) -> int:
    """A power of two for `count` pieces of work: at least a warp, and no more than `most` or than the target allows."""
    limit = 1 << gpu_of(ctx).max_threads_per_block.bit_length() - 1
    if ctx.target.kind == "opencl":  # many drivers allow no more
        limit = min(limit, USUAL_THREADS)
    return min(max(1 << max(count - 1, 0).bit_length(), gpu_of(ctx).warp_size), most, limit)


def threads_to_spread(ctx: Context, count: int) -> int:
    """For independent pieces of work. Few pieces go in small blocks, so that they reach more multiprocessors."""
    usual = threads_for(ctx, max(count // MULTIPROCESSORS, min(count, 64)))
    return ctx.choose("threads", usual, (threads_for(ctx, min(count, n), n) for n in (32, 64, 128, 256, 512)))

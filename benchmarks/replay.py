"""Time the replay of a convolution's schedule, from its trace, on a function that no schedule has seen before."""

import statistics
import time

import treadle as td
from treadle import ops, te


def convolution(channels: int) -> td.PrimFunc:
    x = te.placeholder((1, 28, 28, channels), name="x")
    w = te.placeholder((128, channels, 3, 3), name="w")
    y = ops.conv2d(x, w, padding=1, data_layout="NHWC", name="conv")
    return te.create_prim_func([x, w, ops.relu(y, name="relu")])


def schedule(sch: td.Schedule) -> None:
    """Packs the weights, holds a tile in registers, fuses the epilogue and shares out the rows."""
    conv = sch.get_block("conv")
    n, y, x, f, ry, rx, rc = sch.get_loops(conv)
    x_outer, x_inner = sch.split(x, [None, 4])
    f_outer, f_inner = sch.split(f, [None, 16])
    rc_outer, rc_inner = sch.split(rc, [None, 2])
    sch.reorder(n, y, f_outer, x_outer, ry, rx, rc_outer, rc_inner, x_inner, f_inner)
    sch.cache_read(conv, 1, "global")
    sch.transform_layout(conv, ("read", 1), lambda f, c, i, j: (f // 16, i, j, c, f % 16))
    relu = sch.get_block("relu")
    sch.reverse_compute_at(relu, x_outer)
    rows = sch.fuse(n, y)
    sch.compute_at(sch.get_block("conv_pad"), rows)
    init = sch.decompose_reduction(conv, ry)
    sch.unroll(rc_inner)
    sch.unroll(x_inner)
    sch.vectorize(f_inner)
    for block in (init, relu):
        *_, pixels, lanes = sch.get_loops(block)
        sch.unroll(pixels)
        sch.vectorize(lanes)
    sch.parallel(rows)
    sch.prefetch(conv, 2, f_outer, at=rc_outer)


def main() -> None:
    first = td.Schedule(convolution(128))
    schedule(first)
    times = []
    for channels in range(64, 106, 2):
        func = convolution(channels)
        start = time.perf_counter()
        first.trace.apply_to_schedule(td.Schedule(func))
        times.append(time.perf_counter() - start)
    print(f"{len(first.trace)} steps replay in {1e3 * statistics.median(times):.1f} ms (median of {len(times)})")


if __name__ == "__main__":
    main()

"""Attention of random sizes, masks and non-finite values, by default against NumPy, and under random steps."""

import warnings
from random import Random

import numpy as np
from onnx import helper
from support.attention import attended, own_attention

import treadle as td
from fuzz.mutation import showing
from treadle import te


def _spoilt(random, rng, shape, dtype):
    array = (rng.standard_normal(shape) * random.choice([1, 1, 3])).astype(dtype)
    for _ in range(random.choice([0, 0, 0, 1, 3]) if array.size else 0):
        array.flat[random.randrange(array.size)] = random.choice([np.nan, np.inf, -np.inf])
    return array


def _assert_close(found, wanted, tolerance):
    """An infinite value whose weight underflows gives infinity or NaN, by the order of the terms."""
    found, wanted = (np.where(np.isfinite(x), x, np.nan) for x in (np.asarray(found, "float64"), wanted))
    np.testing.assert_allclose(found, wanted, rtol=tolerance, atol=tolerance)


def _operator(random, rng):
    batch, groups, size = random.choice([1, 2]), random.choice([1, 2, 3]), random.choice([1, 1, 2, 3])
    queries = random.choice([1, 2, 4, 7, 16, 33, 100, 150, 270])
    keys, depth = random.choice([queries, queries, 2, 5, 130, 257, 300]), random.choice([3, 8, 20, 32])
    dtype, lengths = random.choice(["float32"] * 4 + ["float16", "float64"]), random.choice(["", "", "m", "mn", "bmn"])
    b, m, n = (name if name in lengths else value for name, value in zip("bmn", (batch, queries, keys)))
    shapes = {
        "q": (b, groups * size, m, depth),
        "k": (b, groups, n, depth),
        "v": (b, groups, n, random.choice([5, 16])),
    }
    actual = {"b": batch, "m": queries, "n": keys}
    feeds = {name: _spoilt(random, rng, [actual.get(x, x) for x in shape], dtype) for name, shape in shapes.items()}
    feeds["q"], distance = np.nan_to_num(feeds["q"], posinf=1, neginf=1), np.arange(keys) - np.arange(queries)[:, None]
    feeds["k"][np.isinf(feeds["k"])] = np.nan
    options, visible, bias = {}, np.ones((queries, keys), bool), 0.0
    if random.random() < 0.6:
        options["is_causal"], visible = 1, distance <= 0
    if random.random() < 0.25:
        options["left_window_size"] = left = random.choice([0, 5, 140, 2**62])
        visible = visible & (-distance <= left)
    if kind := random.choice(["", "", "bool", "blocks", "bias"]):
        shapes["mask"] = random.choice([(m, n), (b, 1, 1, n), (b, groups * size, m, n), (b, 1, m, n)])
        noise = rng.standard_normal([actual.get(x, x) for x in shapes["mask"]])
        blocks = (noise > -1) & (np.arange(keys) // 128 != random.randrange(2))
        feeds["mask"] = {"bool": noise > 0, "blocks": blocks, "bias": noise.astype(dtype)}[kind]
        visible, bias = (visible, feeds["mask"]) if kind == "bias" else (visible & feeds["mask"], bias)
    inputs = [
        helper.make_tensor_value_info(x, helper.np_dtype_to_tensor_dtype(feeds[x].dtype), shapes[x]) for x in feeds
    ]
    node, result = (
        helper.make_node("Attention", list(feeds), ["y"], **options),
        helper.make_empty_tensor_value_info("y"),
    )
    model = helper.make_model(
        helper.make_graph([node], "g", inputs, [result]), opset_imports=[helper.make_opsetid("", 25)]
    )
    with showing((shapes, actual, options, kind, dtype)):
        compiled = td.compile(model, threads=3)
        wanted = attended(feeds["q"].astype("float64"), feeds["k"], feeds["v"], visible, bias)
        _assert_close(compiled(*feeds.values()), wanted, 1e-2 if dtype == "float16" else 1e-4)
    return {f"default {step.name}" for kernel in compiled.kernels for step in kernel.trace if "_" in step.name}


def _random_steps(random, sch):
    """The names of those that were accepted."""
    tiles = sch.online_softmax("top", random.choice([1, 3, 4, 8, 64]))
    yield "online_softmax"
    names = ["top_running", "total_running", "mixed_running", "mixed_tile", "total_tile", "top_weights", "top_tile"]
    likely = [
        *(("round_up", name, 1 + name.endswith("tile")) for name in ("dots", "scores", *reversed(names[2:]), names[0])),
        *(("compute_at", name, None) for name in (*names[3:], "scores", "dots")),
        *(("decompose_reduction", name, None) for name in names[:3]),
        ("skip_masked", None, None),
    ]
    for name, block, level in likely:
        try:
            if random.random() < 0.15:
                loops = sch.get_loops(other := random.choice(sch.get_child_blocks(sch.get_block("root")))) or [tiles]
                loop, second = random.choice(loops), random.choice(loops)
                wild = [("round_up", loop, 4), ("skip_masked", loop), ("reorder", loop, second), ("parallel", loop)]
                wild += [("vectorize", loop), ("rfactor", loop, 0), ("compute_inline", other)]
                step, *args = random.choice([*wild, ("split", loop, [None, 3]), ("reverse_compute_at", other, tiles)])
                getattr(sch, step)(*args)
                yield step
            if name == "round_up" and random.random() < 0.5:
                sch.round_up(random.choice(sch.get_loops(block)[level:][:1] or [tiles]), 4)
            elif name != "round_up":
                getattr(sch, name)(*filter(None, [block]), tiles)
            else:
                continue
            yield name
        except td.ScheduleError:
            pass


def _own(random, rng):
    sizes, dtype = [random.choice([2, 5, 16, 37, 140]) for _ in range(2)], random.choice(["float32", "float64"])
    lengths = [te.var(name) if random.random() < 0.25 else size for name, size in zip("mn", sizes)]
    mask = random.choice(["none", "causal", "window", "tensor", "both", "striped"])
    func = own_attention(*lengths, mask, random.choice(["softmax", "softmax", "late", "statistics", "weights"]), dtype)
    named = {length: size for length, size in zip(lengths, sizes) if not isinstance(length, int)}
    arrays = [_spoilt(random, rng, [int(named.get(x, x)) for x in each.shape], dtype) for each in func.buffers]
    arrays[3] = (rng.random(sizes) < 0.8) & (np.arange(sizes[1]) // 8 % 3 != 1)

    def results(function):
        function(*(copies := [array.copy() for array in arrays]))
        return copies[4:]

    wanted, sch = results(td.build(func)), td.Schedule(func, debug_mask="all")
    with showing(func.script()):
        compiled = td.compile(func, threads=3)
        for found, expected in zip(results(compiled), wanted):
            _assert_close(found, expected, 1e-4)
        taken = {*_random_steps(random, sch)}
    with showing((func.script(), sch.trace.simplified().as_python())):
        assert td.structural_equal(td.parse(sch.mod["main"].script()), sch.mod["main"])
        for found, expected in zip(results(td.build(sch.mod, threads=3)), wanted):
            _assert_close(found, expected, 1e-4)
    return taken | {f"own {step.name}" for step in compiled.kernels[0].trace if "_" in step.name}


def check(seed):
    random, rng = Random(seed), np.random.default_rng(seed)
    with warnings.catch_warnings(action="ignore", category=td.PerformanceWarning):
        return {"right", *(_own if seed % 2 else _operator)(random, rng)}

"""online_softmax, round_up and skip_masked, on attention as a user would write it."""

import numpy as np
import pytest
from support.attention import attended, own_attention

import treadle as td
from treadle import te

RNG = np.random.default_rng(0)
TILE_STAGES = ("mixed_tile", "total_tile", "top_weights", "top_tile", "scores", "dots")


def inputs(queries, keys):
    shapes = [(2, queries, 6), (2, keys, 6), (2, keys, 6)]
    return [*(RNG.standard_normal(shape, np.float32) for shape in shapes), RNG.random((queries, keys)) < 0.7]


def results(func, arrays, *shapes):
    outputs = [np.full(shape, 7, "float32") for shape in shapes or [arrays[0].shape]]
    td.build(func)(*arrays, *outputs)
    return outputs


def in_one_pass(func, tile):
    sch = td.Schedule(func, debug_mask="all")
    tiles = sch.online_softmax("top", tile)
    for stage in TILE_STAGES:
        sch.compute_at(stage, tiles)
    for stage in ("top_running", "total_running", "mixed_running"):
        sch.decompose_reduction(stage, tiles)
    return sch, tiles


@pytest.mark.parametrize(("form", "keys"), [("softmax", 37), ("late", te.var("n"))])
def test_the_scores_of_one_tile_are_all_that_is_held(form, keys):
    sch, _ = in_one_pass(own_attention(5, keys, "none", form), 8)
    q, k, v, _ = arrays = inputs(5, 37)
    wanted = attended(q[None] * 0.5 * 6**0.5, k[None], v[None], True)[0]
    np.testing.assert_allclose(results(sch.mod["main"], arrays)[0], wanted, atol=1e-5)
    assert int(td.lower(sch.mod["main"]).attrs["workspace"]) == 0


def test_a_maximum_and_a_sum_that_are_results_keep_their_infinities_and_nans():
    func, arrays = own_attention(4, 20, "tensor", "statistics"), inputs(4, 20)
    arrays[3][0], arrays[3][1, :16], arrays[0][0, 2, 0], arrays[1][1, 19] = False, False, np.nan, np.inf
    shapes = arrays[0].shape, (2, 4), (2, 4)
    wanted = results(func, arrays, *shapes)
    assert np.isneginf(wanted[1][0, 0]) and np.isnan(wanted[1][0, 2]) and np.isfinite(wanted[0][0, 1]).all()
    for found, expected in zip(results(in_one_pass(func, 8)[0].mod["main"], arrays, *shapes), wanted):
        np.testing.assert_allclose(found, expected, atol=1e-5)


def test_the_largest_values_do_not_overflow():
    q, k, v, seen = inputs(4, 256)
    (found,) = results(in_one_pass(own_attention(4, 256), 128)[0].mod["main"], [q * 0, k, v * 0 + 3e38, seen])
    np.testing.assert_allclose(found, 3e38, rtol=1e-5)


def test_the_error_does_not_grow_with_the_number_of_tiles():
    """Each tile raises the maximum, and so rescales all before it."""
    q, k, v, seen = inputs(1, 200_000)
    q[:], k[:], v[:] = 1, np.linspace(0, 1, 200_000)[:, None], v * 0.1 + 1
    (found,) = results(in_one_pass(own_attention(1, 200_000), 4)[0].mod["main"], [q, k, v, seen])
    np.testing.assert_allclose(found, attended(q[None] * 0.5 * 6**0.5, k[None], v[None], True)[0], rtol=1e-6)


def test_the_weights_are_right_down_to_the_smallest_numbers():
    x = te.placeholder((4096, 2), name="X")
    j, k = te.reduce_axis((0, 2)), te.reduce_axis((0, 2))
    top = te.compute((4096,), lambda i: te.max(x[i, j], j), "top")
    second = te.compute((4096,), lambda i: te.sum(te.exp(x[i, k] - top[i]) * k.astype("float32"), k))
    sch = td.Schedule(te.create_prim_func([x, second]))
    sch.online_softmax("top", 2)
    scores = np.stack([np.zeros(4096), np.linspace(-110, 0, 4096)], 1).astype("float32")
    (found,) = results(sch.mod["main"], [scores], (4096,))
    np.testing.assert_allclose(found, np.exp(scores[:, 1].astype("float64")), rtol=5e-7, atol=6e-45)


@pytest.mark.parametrize(
    ("term", "reason"),
    [
        (lambda x, top, i, k: te.exp(x[i, k] * 2 - top[i]), "very scores"),
        (lambda x, top, i, k: te.exp(x[i, k] - top[7 - i]), "very scores"),
        (lambda x, top, i, k: te.exp(x[i, k] - top[i]) + 1, "not weights"),
        (lambda x, top, i, k: te.exp(x[i, k] - top[i]) * top[i], "not weights"),
        (lambda x, top, i, k: te.exp(x[i, k] - top[i]) / x[i, 0], "divides by something else"),
        (lambda x, top, i, k: te.exp(x[i, k]), "no sum depends"),
    ],
)
def test_what_is_no_softmax_is_refused(term, reason):
    x, j, k = te.placeholder((8, 8)), te.reduce_axis((0, 8)), te.reduce_axis((0, 8))
    top = te.compute((8,), lambda i: te.max(x[i, j], j), "top")
    sch = td.Schedule(te.create_prim_func([x, top, te.compute((8,), lambda i: te.sum(term(x, top, i, k), k))]))
    with pytest.raises(td.ScheduleError, match=reason):
        sch.online_softmax("top", 4)


@pytest.mark.parametrize("mask", ["causal", "window", "tensor", "both"])
def test_skipping_keeps_the_nan_of_a_hidden_value(mask):
    func, arrays = own_attention(24, 24, mask), inputs(24, 24)
    sch, tiles = in_one_pass(func, 4)
    sch.skip_masked(tiles)
    arrays[3][:, 0], arrays[3][:, 8:16], arrays[2][1, 13, 2], arrays[1][0, 14] = True, False, np.inf, np.nan
    (wanted,) = results(func, arrays)
    assert np.isnan(wanted[1, 0, 2]) and np.isfinite(wanted[0, 0]).all()
    np.testing.assert_allclose(results(sch.mod["main"], arrays)[0], wanted, atol=1e-5)


def test_only_iterations_that_change_nothing_are_skipped():
    sch = td.Schedule(own_attention(8, 8, "causal"))
    with pytest.raises(td.ScheduleError, match="scores may change even where a mask hides everything"):
        sch.skip_masked(sch.get_loops("scores")[1])
    sch, tiles = in_one_pass(own_attention(8, 8), 4)
    with pytest.raises(td.ScheduleError, match="may change"):
        sch.skip_masked(tiles)


def test_a_rounded_chain_tests_its_length_only_once():
    func, arrays = own_attention(te.var("m"), 9, "causal"), inputs(5, 9)
    sch = td.Schedule(func, debug_mask="all")
    for stage in ("dots", "scores", "top", "exps"):
        sch.round_up(sch.get_loops(stage)[1], 4)
    assert sch.mod["main"].script().count("v_i < m") == 1
    np.testing.assert_array_equal(results(sch.mod["main"], arrays)[0], results(func, arrays)[0])
    for stage, loop, reason in (("mixed", 1, "cannot grow"), ("total", 2, "does not run along")):
        with pytest.raises(td.ScheduleError, match=reason):
            sch.round_up(sch.get_loops(stage)[loop], 4)

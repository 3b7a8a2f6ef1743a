"""Caches of ONNX decoders that are updated where they lie."""

import numpy as np
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator
from support.onnx_models import assert_agrees, assert_same, expected, written

import treadle as td

RNG = np.random.default_rng(0)
STATE = {"present_key": "past_key", "present_value": "past_value"}
PASTS = "float[batch, 2, past, 16] past_key, float[batch, 2, past, 16] past_value"
GROUPED = """(float[batch, new, 128] x, {pasts}, int32[batch] lasts, {given}) => (y, present_key, present_value) {{
    {nodes}
    y, present_key, present_value = com.microsoft.GroupQueryAttention<num_heads = 4, kv_num_heads = 2>(
        x, "", "", past_key, past_value, lasts, total) }}"""
BY_MASK = {"given": "int64[batch, all] mask", "nodes": "size = Shape<start = 1>(mask)  total = Cast<to = 6>(size)"}
JOINED = {
    "Concat": f"""(float[batch, 2, new, 16] x, {PASTS}) => (y, present_key, present_value) {{
        present_key = Concat<axis = 2>(past_key, x)  v = Neg(x)  present_value = Concat<axis = -2>(past_value, v)
        turned = Transpose<perm = [0, 1, 3, 2]>(present_key)  scores = MatMul(x, turned)
        weights = Softmax(scores)  y = MatMul(weights, present_value) }}""",
    "Attention": f"""(float[batch, 2, new, 16] x, {PASTS}) => (y, present_key, present_value) {{
        v = Neg(x)  y, present_key, present_value = Attention<is_causal = 1>(x, x, v, "", past_key, past_value) }}""",
}


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def grouped(given="int32 total", nodes=""):
    model = written(GROUPED.format(pasts=PASTS, given=given, nodes=nodes))
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    return model


def generate(model, compiled, batch, lengths, inputs, own_inputs=lambda start: {}):
    """Runs on buffers of NaN, beside ONNX Runtime on pasts that grow. What no token has reached must not be touched."""
    assert compiled.state == STATE
    buffers = {name: np.full((batch, 2, 140, 16), np.nan, "float32") for name in STATE.values()}
    pasts, start = {name: x[:, :, :0] for name, x in buffers.items()}, 0
    for length in lengths:
        feeds, end = inputs(length, start + length), start + length
        out = {present: buffers[past] for present, past in STATE.items()}
        found = compiled.run(feeds | buffers | own_inputs(start), out=out)
        wanted = expected(model, feeds | pasts)
        assert_same((found["y"], *(x[:, :, :end] for x in buffers.values())), wanted)
        assert all(np.isnan(x[:, :, end:]).all() for x in buffers.values())
        pasts, start = dict(zip(pasts, wanted[1:])), end


def grouped_inputs(length, end):
    return {"x": normal(1, length, 128), "lasts": np.array([end - 1], "int32"), "total": np.array(end, "int32")}


def masked_inputs(length, end):
    return {"x": normal(1, length, 128), "lasts": np.array([end - 1], "int32"), "mask": np.ones((1, end), "int64")}


@pytest.mark.slow
@pytest.mark.parametrize("lengths", [(7, 20, 1, 1), (1, 1, 61, 1, 1, 64, 1)])
def test_group_query_attention_writes_only_its_new_rows(lengths):
    model = grouped()
    compiled = td.compile(td.from_onnx(model, state=STATE))
    generate(model, compiled, 1, lengths, grouped_inputs)
    with pytest.raises(td.InputError, match="capacity of 140 cannot hold 141"):
        compiled.run(grouped_inputs(1, 141) | dict.fromkeys(STATE.values(), normal(1, 2, 140, 16)))


@pytest.mark.slow
def test_stale_rows_do_not_reach_the_shorter_sequence_of_a_batch():
    model, pasts = grouped(**BY_MASK), {name: normal(2, 2, 30, 16) for name in STATE.values()}
    feeds = {"x": normal(2, 1, 128), "lasts": np.array([9, 3], "int32"), "mask": np.ones((2, 10), "int64")}
    for past in pasts.values():
        past[0, :, 9:] = past[1, :, 3:] = np.nan
    wanted, compiled = expected(model, feeds | pasts), td.compile(td.from_onnx(model, state=STATE))
    found = compiled.run(feeds | pasts, out={present: pasts[past] for present, past in STATE.items()})
    assert_same((found["y"], pasts["past_key"][:, :, :10]), [wanted[0], wanted[1][:, :, :10]])


@pytest.mark.slow
@pytest.mark.parametrize(("dtype", "heads"), [("float16", 4), ("float32", 2)])
def test_one_token_in_half_precision_or_with_no_shared_heads(dtype, heads):
    text = GROUPED.format(pasts=PASTS, **BY_MASK).replace("128", str(16 * heads + 64))
    text = text.replace("<num_heads = 4", f"<local_window_size = 9, num_heads = {heads}")
    model = written(text.replace("float[", "float16[") if dtype == "float16" else text)
    model.opset_import.append(helper.make_opsetid("com.microsoft", 1))
    x, *pasts = (each.astype(dtype) for each in (normal(2, 1, 16 * heads + 64), *normal(2, 2, 2, 70, 16)))
    assert_agrees(model, [x, *pasts, np.array([70, 3], "int32"), np.ones((2, 71), "int64")])


def test_fixed_sizes_that_leave_room_are_state_unasked():
    model = grouped(**BY_MASK)
    compiled = td.compile(model, shapes={"past_key": (1, 2, 140, 16), "mask": (1, 7)})
    generate(model, compiled, 1, [7], masked_inputs)


@pytest.mark.parametrize("joiner", ["Concat", pytest.param("Attention", marks=pytest.mark.slow)])
def test_a_past_that_is_joined_to_new_rows_becomes_a_buffer(joiner):
    model = written(JOINED[joiner], 23)
    compiled = td.compile(td.from_onnx(model, state=STATE))
    assert [each.name for each in compiled.inputs] == ["x", "past_key", "past_value", "past"]
    generate(model, compiled, 2, (7, 20, 1), lambda n, _: {"x": normal(2, 2, n, 16)}, lambda n: {"past": np.array(n)})
    for bad, message in ((139, "capacity of 140 cannot hold 141"), (-1, "past is -1")):
        with pytest.raises(td.InputError, match=message):
            compiled(normal(2, 2, 2, 16), *[normal(2, 2, 140, 16)] * 2, np.array(bad))


@pytest.mark.parametrize(
    ("state", "error", "message"),
    [
        ({"present": "past_key"}, td.InputError, "'present' once, as an output"),
        ({"present_key": "past"}, td.InputError, "'past' once, as an input"),
        (dict.fromkeys(STATE, "past_key"), td.InputError, "'past_key' once"),
        (["past_key"], td.InputError, "must map"),
        ({"present_key": "past_value"}, td.UnsupportedError, "'past_value' cannot hold 'present_key'"),
        ({"y": "past_key"}, td.UnsupportedError, "cannot hold 'y'"),
    ],
)
def test_state_that_is_none_is_refused(state, error, message):
    with pytest.raises(error, match=message):
        td.from_onnx(written(JOINED["Concat"]), state=state)


@pytest.mark.parametrize(
    ("node", "places", "rows"),
    [
        ("TensorScatter(past, rows, places)", np.array([3, 5]), normal(2, 2, 1, 16)),
        ("ScatterND(past, places, rows)", np.array([[0, 1, 3], [1, 0, 5]]), normal(2, 16)),
        ("ScatterElements<axis = 2>(past, places, rows)", np.full((2, 2, 1, 16), 4), normal(2, 2, 1, 16)),
    ],
)
def test_a_scatter_updates_its_cache_in_place(node, places, rows):
    inputs = f"float[2, 2, room, 16] past, int64{list(places.shape)} places, float{list(rows.shape)} rows"
    model = written(f"({inputs}) => (present, y) {{ present = {node}  y = Neg(present) }}", 24)
    feeds, compiled = {"past": normal(2, 2, 9, 16), "places": places, "rows": rows}, td.compile(model)
    wanted = ReferenceEvaluator(model).run(None, feeds)
    assert compiled.state == {"present": "past"}
    found = compiled.run(feeds, out={"present": feeds["past"]})
    assert_same((feeds["past"], found["y"]), wanted)


@pytest.mark.slow
def test_a_total_length_that_a_shape_gives_needs_no_state():
    model = grouped(**BY_MASK)
    compiled = td.compile(model)
    generate(model, compiled, 1, (7, 20, 1), masked_inputs)
    pasts = {name: normal(1, 2, 4, 16) for name in STATE.values()}
    with pytest.raises(td.InputError, match="present_key"):
        compiled.run(masked_inputs(1, 5) | pasts, out={present: pasts[past] for present, past in STATE.items()})

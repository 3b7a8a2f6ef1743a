"""The operators that ONNX Runtime adds for language models, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import assert_agrees, assert_same, expected, extension, single

import treadle as td

RNG = np.random.default_rng(0)
ANGLES = RNG.random((200, 8), np.float32) * 6
CACHES = np.cos(ANGLES), np.sin(ANGLES)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def check(model, feeds):
    assert_agrees(model, list(feeds.values()))


@pytest.mark.parametrize(("axis", "dtype"), [(-1, "float32"), (1, "float32"), (-1, "float16")])
def test_simplified_layer_normalization(axis, dtype):
    x = normal(2, 5, 24).astype(dtype)
    check(*single("SimplifiedLayerNormalization", x, normal(*x.shape[axis:]).astype(dtype), axis=axis, epsilon=0.1))


@pytest.mark.parametrize(("skip", "bias"), [((2, 5, 24), None), ((1, 5, 24), normal(24))])
def test_the_norm_after_a_residual_also_gives_their_sum(skip, bias):
    model, feeds = extension(
        "SkipSimplifiedLayerNormalization", normal(2, 5, 24), normal(*skip), normal(24), bias, results=4
    )
    with pytest.raises(td.UnsupportedError, match="'out1' is used"):
        td.compile(model)
    del model.graph.output[1:3]
    model.graph.node[0].output[1:3] = "", ""
    check(model, feeds)


@pytest.mark.parametrize(
    ("shape", "positions", "attributes"),
    [
        ((2, 5, 48), np.array([7]), {}),
        ((2, 3, 5, 16), RNG.integers(0, 200, (2, 5)), {"interleaved": 1}),
        ((2, 5, 48), RNG.integers(0, 200, (2, 5)), {"num_heads": 2, "rotary_embedding_dim": 16}),
    ],
)
def test_rotary_embedding(shape, positions, attributes):
    model, feeds = extension("RotaryEmbedding", normal(*shape), positions, *CACHES, **attributes)
    compiled = assert_agrees(model, list(feeds.values()))
    for bad in (-1, 200):
        with pytest.raises(td.InputError, match="out of range"):
            compiled.run(feeds | {"in1": np.full_like(positions, bad)})


def grouped(length, held, ends, total=None, packed=False, **attributes):
    """Two sequences, which hold `ends` tokens afterwards, with four heads of 16 in two groups."""
    projections = [normal(2, length, 128), None, None] if packed else [normal(2, length, n) for n in (64, 32, 32)]
    pasts = [None if held is None else normal(2, 2, held, 16) for _ in range(2)]
    lengths = np.array(ends, "int32") - 1, np.array(total or max(ends), "int32")
    inputs = *projections, *pasts, *lengths, *(CACHES if attributes.get("do_rotary") else ())
    return extension("GroupQueryAttention", *inputs, results=3, num_heads=4, kv_num_heads=2, **attributes)


@pytest.mark.parametrize(
    "case",
    [
        {"length": 150, "held": 0, "ends": [150, 150], "do_rotary": 1},
        {"length": 1, "held": 9, "ends": [10, 4], "do_rotary": 1, "rotary_interleaved": 1, "packed": True},
        {"length": 1, "held": 10, "ends": [10, 4], "scale": 0.5, "softcap": 2.0},
        {"length": 9, "held": None, "ends": [9, 9], "local_window_size": 3},
    ],
    ids=str,
)
def test_group_query_attention(case):
    check(*grouped(**case))


def test_a_prompt_that_is_padded_on_the_right():
    model, feeds = grouped(6, 0, [6, 4])
    compiled = td.compile(model)
    with pytest.raises(td.InputError, match="out of range"):
        compiled.run(feeds | {"in5": np.array([5, 6], "int32")})
    (found, *presents), (wanted, *others) = compiled(*feeds.values()), expected(model, feeds)
    assert_same((found[0], found[1, :4], *presents), [wanted[0], wanted[1, :4], *others])


@pytest.mark.slow
def test_one_compile_serves_a_prompt_in_pieces_and_each_token_after_it():
    model, _ = grouped(3, 5, [8, 8], do_rotary=1)
    for each in model.graph.input[:5]:
        dimensions = each.type.tensor_type.shape.dim
        dimensions[0].dim_param, dimensions[-2].dim_param = "batch", "past" if len(dimensions) == 4 else "new"
    model.graph.input[5].type.tensor_type.shape.dim[0].dim_param = "batch"
    compiled, pasts, total = td.compile(model), [normal(1, 2, 0, 16)] * 2, 0
    for length in (7, 20, 1, 1):
        total += length
        lengths = np.array([total - 1], "int32"), np.array(total, "int32")
        inputs = [*(normal(1, length, n) for n in (64, 32, 32)), *pasts, *lengths, *CACHES]
        found = compiled(*inputs)
        assert_same(found, expected(model, {each.name: x for each, x in zip(compiled.inputs, inputs)}))
        pasts = found[1:]
    for end in (-2, total):
        with pytest.raises(td.InputError, match="out of range"):
            compiled(*inputs[:5], np.array([end], "int32"), *inputs[6:])


@pytest.mark.parametrize("attributes", [{"smooth_softmax": 1}, {"k_quant_type": "PER_TENSOR"}, {"causal": 0}])
def test_what_would_change_the_answer_is_refused(attributes):
    with pytest.raises(td.UnsupportedError, match=next(iter(attributes))):
        td.compile(grouped(1, 4, [5, 5], **attributes)[0])

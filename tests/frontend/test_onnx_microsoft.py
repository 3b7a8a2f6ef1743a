"""The operators that ONNX Runtime's optimiser and quantisers write, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto
from support.onnx_models import Fixed, assert_agrees, assert_same, expected, extension, single, written

import treadle as td

RNG = np.random.default_rng(0)
LOWEST = float(np.finfo("float32").min)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def ints(values):
    return np.array(values, "int32")


def codes(dtype, *shape):
    """Of 7 bits, since without VNNI ONNX Runtime's sums of two products saturate."""
    return (RNG.integers(0, 128, shape) - 64 * (dtype == "int8")).astype(dtype)


def step(scale, zero, dtype="uint8"):
    return Fixed(np.float32(scale)), Fixed(np.array(zero, dtype))


def scales(*shape):
    return Fixed(RNG.uniform(0.005, 0.01, shape).astype("float32"))


def case(op_type, *inputs, **attributes):
    return pytest.param(*extension(op_type, *inputs, **attributes), id=op_type)


def interpreted(model, feeds):
    return td.interpret(td.from_onnx(model), *feeds.values())


def with_names(model, **shapes):
    """The model with symbolic sizes. A shape has a letter for each symbolic axis, and a dot for each other."""
    for info in model.graph.input:
        for size, letter in zip(info.type.tensor_type.shape.dim, shapes.get(info.name, "")):
            if letter != ".":
                size.dim_param = letter
    return model


X, Q, K = normal(2, 3, 4), normal(2, 3, 4), normal(2, 5, 4)
IMAGE, FILTERS, BYTES = normal(1, 2, 3, 4), normal(3, 2, 2, 2), codes("uint8", 1, 3, 4, 2)
PROJECTION = X, normal(4, 12), normal(12)
IDS, TABLES = (ints([[1, 4, 0], [2, 2, 3]]), ints([[0, 0, 1], [1, 0, 1]])), [normal(n, 4) for n in (5, 6, 2)]
PADDED = ints([[1, 1, 0], [0, 1, 0]])
QUANTIZED_TABLES = [Fixed(codes("uint8", *shape)) for shape in ((5, 4), (6, 4), (2, 4), (4,), (4,))]
TABLE_STEPS = [*(scales() for _ in range(5)), *(Fixed(codes("uint8", 1)[0]) for _ in range(5))]


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        case("Gelu", X),
        case("BiasGelu", X, normal(4)),
        case("FastGelu", X),
        case("FastGelu", X, normal(4)),
        case("QuickGelu", X),
        case("QuickGelu", X, alpha=-0.5),
        case("FusedMatMul", normal(2, 4, 3), normal(2, 4), transA=1, transB=1, alpha=0.3),
        case("FusedMatMul", normal(3, 2, 1, 4), normal(2, 2, 1, 4), transBatchA=1, transBatchB=1, transB=1),
        case("FusedMatMul", normal(4), normal(4, 3), transA=1),
        case("TransposeMatMul", X, Q, transB=1),
        case("FusedGemm", X[0], Q[0], normal(3), transB=1, beta=2.0, activation="Relu"),
        case("FusedGemm", X[0], Q[0], transA=1, activation="Selu", activation_alpha=1.2, activation_gamma=0.7),
        case("FusedGemm", X[0], Q[0], transA=1, activation="ThresholdedRelu", activation_alpha=0.4),
        case("FusedConv", IMAGE, FILTERS, normal(3), normal(1, 3, 2, 3), activation="Relu"),
        case("FusedConv", IMAGE, FILTERS, activation="Clip", activation_params=[-1.0, 0.5], strides=[1, 2]),
        case(
            "FusedConv", IMAGE, FILTERS, activation="HardSigmoid", activation_params=[0.3, 0.4], auto_pad="SAME_LOWER"
        ),
        case("FusedConv", IMAGE, FILTERS, activation="HardSwish"),
        case("NhwcMaxPool", BYTES, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
        case("SkipLayerNormalization", X, Q, normal(4), normal(4), normal(4), epsilon=0.1),
        case("SkipLayerNormalization", X, Q[0], normal(4)),
        case("SkipLayerNormalization", *(x.astype("float16") for x in (X, Q[:1], normal(4), normal(4)))),
        case("EmbedLayerNormalization", *IDS, *TABLES, normal(4), normal(4), PADDED, results=3),
        case("EmbedLayerNormalization", IDS[0], None, *TABLES[:2], None, *normal(2, 4), None, IDS[0][:1], results=2),
        case("QEmbedLayerNormalization", *IDS, *QUANTIZED_TABLES, PADDED, *TABLE_STEPS, results=2),
        case("Attention", *PROJECTION, ints([2, 0]), num_heads=2, mask_filter_value=LOWEST),
        case("Attention", *PROJECTION, ints([3, 9, 1, 2]), num_heads=2, scale=0.3),
        case("Attention", *PROJECTION, PADDED, None, normal(1, 2, 3, 3), num_heads=2, mask_filter_value=-1.0),
        case("Attention", *PROJECTION, ints([[0], [1]]), num_heads=1),
        case("Attention", X, normal(4, 10), normal(10), num_heads=2, qkv_hidden_sizes=[2, 2, 6]),
        case("Attention", *PROJECTION, None, normal(2, 2, 2, 2, 2), num_heads=2, unidirectional=1, results=2),
        case("MultiHeadAttention", Q, K, normal(2, 5, 2), normal(10), ints([4, 1]), normal(2, 1, 3, 5), num_heads=2),
        case(
            "MultiHeadAttention", Q, K, K, None, ints(RNG.random((2, 3, 5)) < 0.7) | ints([1, 0, 0, 0, 0]), num_heads=1
        ),
        case("MultiHeadAttention", Q, *normal(2, 2, 2, 5, 2), normal(12), num_heads=2),
        case(
            "MultiHeadAttention", Q, X, X, *[None] * 3, *normal(2, 2, 2, 1, 2), num_heads=2, unidirectional=1, results=3
        ),
        case("MultiHeadAttention", Q[:, :1], K, K, num_heads=2, unidirectional=1),
        case(
            "QAttention",
            *(codes("uint8", 2, 3, 4), Fixed(codes("int8", 4, 12)), normal(12), scales(), scales(12), PADDED),
            *(Fixed(np.uint8(50)), Fixed(codes("int8", 12))),
            num_heads=2,
        ),
        case("DynamicQuantizeMatMul", X, Fixed(codes("int8", 4, 3)), scales()),
        case("DynamicQuantizeMatMul", X, Fixed(codes("uint8", 4, 3)), scales(3), Fixed(codes("uint8", 3)), normal(3)),
        case("MatMulIntegerToFloat", BYTES[0], codes("int8", 2, 3), scales(), scales(3), np.array([9], "uint8")),
        case(
            "MatMulIntegerToFloat", BYTES[0], codes("int8", 3, 2, 3), scales(1), scales(3, 1, 3), None, None, normal(3)
        ),
        case("QuantizeLinear", X, scales(3), Fixed(ints([1, -300, 9]).astype("int16"))),
        case("DequantizeLinear", codes("uint16", 3, 2), scales(3), Fixed(codes("uint16", 3)), axis=0),
        case("QLinearWhere", normal(4, 1) > 0, BYTES, *step(0.1, 7), BYTES[0, 0], *step(0.3, 90), *step(0.23, 40)),
        case("QLinearGlobalAveragePool", BYTES, *step(0.03, 9), *step(0.023, 0), channels_last=1),
        case("QLinearAveragePool", BYTES, *step(0.03, 9), *step(0.023, 2), kernel_shape=[2, 2], pads=[1, 0, 0, 1]),
        case(
            "QLinearAveragePool",
            *(codes("int8", 1, 3, 4, 2), *step(0.03, 9, "int8"), *step(0.023, -2, "int8")),
            **{"kernel_shape": [2, 3], "pads": [1, 0, 0, 1], "count_include_pad": 1, "channels_last": 1},
        ),
        case(
            "QLinearConv",
            *(BYTES, *step(0.03, 9), Fixed(codes("int8", 3, 2, 2, 2)), *step(0.01, 0, "int8"), *step(0.037, 120)),
            channels_last=1,
        ),
    ],
)
def test_it_agrees_with_onnx_runtime(model, feeds):
    assert_same(interpreted(model, feeds), expected(model, feeds))


def group_norm(x, gamma, beta):
    """Of an image with its channels last."""
    model, feeds = single("GroupNormalization", x.transpose(0, 3, 1, 2), gamma, beta, opset=21, num_groups=2)
    return expected(model, feeds)[0].transpose(0, 2, 3, 1)


def answer(op_type, *inputs, **attributes):
    return expected(*single(op_type, *inputs, **attributes))[0]


def test_the_operators_that_onnx_runtime_has_only_on_gpus():
    def check(wanted, *node, **attributes):
        assert_same(interpreted(*extension(*node, results=len(wanted), **attributes)), wanted)

    (bias, gamma, beta), image, skip, matrix = normal(3, 4), normal(2, 2, 3, 4), normal(2, 4), normal(4, 4)
    check([X + bias + Q], "BiasAdd", X, bias, Q)
    check([(X + bias)[..., :2] * answer("Gelu", (X + bias)[..., 2:])], "BiasSplitGelu", X, bias)
    check([answer("Gelu", X @ matrix + bias, approximate="tanh")], "GemmFastGelu", X, matrix, bias)
    normed, total = group_norm(image, gamma, beta), image + skip[:, None, None] + bias
    check([normed / (1 + np.exp(-normed))], "GroupNorm", image, gamma, beta, groups=2, activation=1)
    first = [x.transpose(0, 3, 1, 2) for x in (image, normed)]
    check(first[1:], "GroupNorm", first[0], gamma, beta, groups=2, activation=0, channels_last=0)
    check(
        [group_norm(total, gamma, beta), total], "SkipGroupNorm", image, gamma, beta, skip, bias, groups=2, activation=0
    )
    x, filters, result = (x.transpose(0, 2, 3, 1) for x in (IMAGE, FILTERS, answer("Conv", IMAGE, FILTERS, bias[:3])))
    check([result], "NhwcConv", x, filters, bias[:3])
    check([np.tanh(result + result)], "NhwcFusedConv", x, FILTERS, bias[:3], result, activation="Tanh")
    means = np.round((BYTES.mean(axis=2) - 9) * 0.03 / 0.023 + 20).astype("uint8")
    check([means], "QLinearReduceMean", BYTES, *step(0.03, 9), *step(0.023, 20), axes=[2], keepdims=0)


def test_packed_queries_keys_and_values():
    packed = normal(2, 3, 2, 3, 2)
    query, key, value = (packed[:, :, :, n].reshape(2, 3, 4) for n in range(3))
    wanted = expected(*extension("MultiHeadAttention", query, key, value, num_heads=2))
    for inputs in ([packed], [query, packed[:, :, :, 1:]]):
        assert_same(interpreted(*extension("MultiHeadAttention", *inputs, num_heads=2)), wanted)


def test_the_scores_and_the_sum_are_outputs_too():
    model, feeds = extension("MultiHeadAttention", Q, K, K, None, ints([4, 1]), num_heads=2, results=4)
    model.graph.output[3].type.tensor_type.elem_type = TensorProto.FLOAT
    assert_same(interpreted(model, feeds), expected(model, feeds))
    model, feeds = extension("SkipLayerNormalization", X, Q, *normal(3, 4), results=4)
    del model.graph.output[1:3]
    model.graph.node[0].output[1:3] = "", ""
    assert_same(interpreted(model, feeds), expected(model, feeds))


def lstm(x, dtype, columns, lengths=None, directions=1, **attributes):
    weights = [Fixed(codes(dtype, directions, depth, 12)) for depth in (x.shape[2], 3)]
    shape, state = (directions, *columns), normal(2, directions, x.shape[1], 3)
    steps = [x for _ in weights for x in (scales(*shape), Fixed(np.full(shape, 60 * (dtype == "uint8"), dtype)))]
    others = Fixed(normal(directions, 24)), lengths, *state, Fixed(normal(directions, 9))
    return extension("DynamicQuantizeLSTM", x, *weights, *others, *steps, results=3, hidden_size=3, **attributes)


@pytest.mark.parametrize(
    ("model", "feeds"),
    [
        lstm(X, "int8", [12], directions=2, direction="bidirectional"),
        lstm(normal(3, 1, 4) * np.float32([[[1]], [[1]], [[50]]]), "uint8", [], ints([2]), direction="reverse"),
    ],
)
def test_an_lstm_quantises_its_input_once_and_its_state_at_each_step(model, feeds):
    assert_same(interpreted(model, feeds), expected(model, feeds))


def refusal(error, message, op_type, *inputs, **attributes):
    return pytest.param(extension(op_type, *inputs, **attributes)[0], error, message, id=f"{op_type}-{message}")


UNSUPPORTED, INVALID = td.UnsupportedError, td.ModelError


@pytest.mark.parametrize(
    ("model", "error", "message"),
    [
        refusal(UNSUPPORTED, "do_rotary=1", "Attention", *PROJECTION, num_heads=2, do_rotary=1),
        refusal(UNSUPPORTED, "share_buffer=1", "Attention", *PROJECTION, num_heads=2, past_present_share_buffer=1),
        refusal(UNSUPPORTED, "'past_sequence_length'", "Attention", *PROJECTION, *[None] * 3, ints(1), num_heads=2),
        refusal(UNSUPPORTED, "packed sequences", "Attention", *PROJECTION, ints(range(8)), num_heads=2),
        refusal(
            UNSUPPORTED, r"shape \[2, 1, 3, 3\]", "Attention", *PROJECTION, ints(np.ones((2, 1, 3, 3))), num_heads=2
        ),
        refusal(UNSUPPORTED, "mask of float32", "Attention", *PROJECTION, normal(2, 3), num_heads=2),
        refusal(INVALID, "num_heads", "Attention", *PROJECTION),
        refusal(INVALID, "cannot reshape", "Attention", *PROJECTION, num_heads=3),
        refusal(INVALID, "cannot be split", "Attention", *PROJECTION, num_heads=2, qkv_hidden_sizes=[2, 2, 2]),
        refusal(INVALID, "must be equal", "Attention", *PROJECTION, ints([1, 2, 3]), num_heads=2),
        refusal(INVALID, "a new key for each", "MultiHeadAttention", Q, K, K, num_heads=2, unidirectional=1),
        refusal(INVALID, "past_value", "MultiHeadAttention", Q, K, K, *[None] * 3, normal(2, 2, 1, 2), num_heads=2),
        refusal(UNSUPPORTED, "of shapes", "MultiHeadAttention", Q, K, num_heads=2),
        refusal(UNSUPPORTED, "'cache_indirection'", "MultiHeadAttention", Q, K, K, *[None] * 6, PADDED, num_heads=2),
        refusal(UNSUPPORTED, "'out1' is used", "SkipLayerNormalization", X, Q, normal(4), results=2),
        refusal(INVALID, "must be equal", "SkipLayerNormalization", X[:1], Q, normal(4)),
        refusal(INVALID, "segment_embedding", "EmbedLayerNormalization", *IDS, *TABLES[:2], None, *normal(2, 4)),
        refusal(INVALID, "'B' must have rank 1", "BiasGelu", X, Q),
        refusal(INVALID, "floats", "Gelu", PADDED),
        refusal(UNSUPPORTED, "'approximate'", "Gelu", X, approximate="tanh"),
        refusal(UNSUPPORTED, "activation='Mish'", "FusedConv", IMAGE, FILTERS, activation="Mish"),
        refusal(INVALID, "takes 2 parameter", "FusedConv", IMAGE, FILTERS, activation="Clip"),
        refusal(UNSUPPORTED, "'activation_beta'", "FusedGemm", X[0], X[0].T, activation="Relu", activation_beta=1.0),
        refusal(INVALID, "transBatchA", "FusedMatMul", X, normal(4, 2), transBatchA=1),
        refusal(INVALID, "'groups'", "GroupNorm", IMAGE, *normal(2, 4), activation=0),
        refusal(UNSUPPORTED, "'a_scale'", "MatMulIntegerToFloat", BYTES, codes("int8", 2, 3), scales(2), scales()),
        refusal(UNSUPPORTED, "'b_scale'", "DynamicQuantizeMatMul", X, codes("int8", 4, 3), scales(4, 3)),
        refusal(INVALID, "int8 or uint8", "DynamicQuantizeMatMul", X, normal(4, 3), scales()),
        refusal(INVALID, "a scale and a zero point", "QLinearConcat", *step(0.1, 0), BYTES, scales(), axis=0),
    ],
)
def test_it_is_refused(model, error, message):
    with pytest.raises(error, match=message):
        td.from_onnx(model)


def test_a_file_for_one_cpu_is_refused_with_advice():
    model = written("(float[1, 8, 2, 2] x) => (y) { y = com.microsoft.nchwc.ReorderInput(x) }")
    with pytest.raises(td.UnsupportedError, match="ORT_ENABLE_EXTENDED"):
        td.from_onnx(model)


def test_a_past_can_be_state():
    model, _ = extension("MultiHeadAttention", Q, X, X, *[None] * 3, *normal(2, 2, 2, 1, 2), num_heads=2, results=3)
    with_names(model, in6="..p", in7="..p")
    module = td.from_onnx(model, state={"out1": "in6", "out2": "in7"})
    feeds = {"in0": Q, "in1": X, "in2": X, "in6": normal(2, 2, 6, 2), "in7": normal(2, 2, 6, 2)}
    result, keys, values = td.interpret(module, *feeds.values(), np.array(2))
    wanted = expected(model, feeds | {name: feeds[name][:, :, :2] for name in ("in6", "in7")})
    assert_same((result, keys[:, :, :5], values[:, :, :5]), wanted)


@pytest.mark.slow
def test_an_encoder_of_any_batch_and_length():
    shapes = {"words": (9, 32), "places": (40, 32), "gamma": (32,), "qkv": (32, 96), "bias": (96,), "w": (32, 32)}
    model = written(
        f"""(int32[b, s] ids, int32[b, s] mask) => (y) {{
            x, lengths = com.microsoft.EmbedLayerNormalization(ids, "", words, places, "", gamma, gamma, mask)
            a = com.microsoft.Attention<num_heads = 2, mask_filter_value = {LOWEST}>(x, qkv, bias, lengths)
            p = com.microsoft.FusedMatMul<alpha = 0.5>(a, w)
            g = com.microsoft.BiasGelu(p, gamma)
            y = com.microsoft.SkipLayerNormalization(g, x, gamma, gamma, gamma) }}""",
        opset=11,
        **{name: normal(*shape) / 4 for name, shape in shapes.items()},
    )
    model.opset_import.add(domain="com.microsoft", version=1)

    def call(length, *used):
        return ints(RNG.integers(0, 9, (len(used), length))), ints(np.arange(length) < np.array(used)[:, None])

    compiled = assert_agrees(model, call(1, 1), call(40, 40, 17, 0), call(7, 3, 7))
    assert any("softmax" in each.name and each.name.count("matmul") == 2 for each in compiled.kernels)
    assert compiled(*call(0, 0)).shape == (1, 0, 32)
    with pytest.raises(td.InputError, match="41 tokens are more than the 40 positions"):
        compiled(*call(41, 2))
    for bad in (-1, 9):
        with pytest.raises(td.InputError, match="out of range"):
            compiled(ints([[bad]]), ints([[1]]))


@pytest.mark.slow
def test_a_decoder_from_an_empty_past():
    def inputs(new, held):
        mask = ints(np.arange(new + held) != np.array([[1], [99]]))
        return *normal(3, 2, new, 32), Fixed(np.ones(96, "float32")), mask, None, *normal(2, 2, 2, held, 16)

    model, _ = extension("MultiHeadAttention", *inputs(3, 2), num_heads=2, unidirectional=1, results=3)
    with_names(model, in0="bs", in1="bs", in2="bs", in4="bt", in6="b.pf", in7="b.pf")
    calls = [[x for x in inputs(*sizes) if isinstance(x, np.ndarray)] for sizes in ((20, 0), (1, 20), (5, 21))]
    compiled = assert_agrees(model, *calls)
    with pytest.raises(td.InputError, match="must be equal"):
        compiled(*calls[0][:3], calls[1][3], *calls[0][4:])


@pytest.mark.slow
def test_a_negative_length_is_an_error():
    model, feeds = extension("Attention", *PROJECTION, ints([2, 3]), num_heads=2)
    compiled = assert_agrees(with_names(model, in0="bs", in3="b"), list(feeds.values()))
    with pytest.raises(td.InputError, match="length -1"):
        compiled(*PROJECTION, ints([2, -1]))


@pytest.mark.slow
def test_a_quantised_lstm_of_any_length():
    model, feeds = lstm(X, "uint8", [12], directions=2, direction="bidirectional")
    _, *state = feeds.values()
    assert_agrees(with_names(model, in0="sb", in5=".b", in6=".b"), [X, *state], [normal(5, 3, 4), *state])


@pytest.mark.slow
def test_images_of_any_size():
    model = written(
        """(float[n, h, w, 4] x) => (y) {
            c = com.microsoft.NhwcConv<pads = [1, 1, 1, 1]>(x, filters)
            y, s = com.microsoft.SkipGroupNorm<groups = 2, activation = 0>(c, gamma, beta, x) }""",
        filters=(filters := normal(4, 3, 3, 4)),
        gamma=(gamma := normal(4)),
        beta=(beta := normal(4)),
    )
    compiled = td.compile(model, threads=1)
    for x in (normal(2, 5, 3, 4), normal(1, 1, 9, 4)):
        sums = answer("Conv", x.transpose(0, 3, 1, 2), filters.transpose(0, 3, 1, 2), pads=[1] * 4)
        assert_same(compiled(x), [group_norm(sums.transpose(0, 2, 3, 1) + x, gamma, beta)])

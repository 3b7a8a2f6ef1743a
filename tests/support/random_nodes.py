"""Seeded ONNX nodes of varied shapes and attributes, a maker for each family of operators.

A maker gives a model, its feeds, and the axes of each input that may be left symbolic.
"""

import numpy as np

from support.onnx_models import Fixed, single

MAKERS = {}


class Dice:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def number(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def numbers(self, low, high, count):
        return [self.number(low, high) for _ in range(count)]

    def floats(self, *shape, scale=1.0):
        return np.asarray(self.rng.standard_normal(shape) * scale, "float32")

    def weights(self, *shape):
        return Fixed(self.floats(*shape, scale=np.prod(shape[1:]) ** -0.5))

    def bytes(self, dtype, *shape):
        """Small enough that ONNX Runtime's pairs of 16-bit products cannot saturate."""
        return np.asarray(self.rng.integers(*((0, 128) if dtype == "uint8" else (-64, 64)), shape), dtype)

    def maybe(self, value):
        return self.pick(value, None)

    def image(self, channels, rank, least=1):
        return self.floats(self.number(1, 2), channels, *self.numbers(least, least + (60, 24, 5)[rank - 1], rank))


def maker(function):
    MAKERS[function.__name__] = function
    return function


def symbolic(model, axes):
    """Gives names in place of sizes: `axes` has a string for each input, with a letter or a dot for each axis."""
    for info in model.graph.input:
        for dim, letter in zip(info.type.tensor_type.shape.dim, axes.get(int(info.name[2:]), "")):
            if letter != ".":
                dim.dim_param = letter
    return model


def window(d, rank):
    sizes = d.numbers(1, 3, rank)
    options = {"strides": d.numbers(1, 3, rank)}
    if d.number(0, 3):
        pads = [d.number(0, size - 1) for size in sizes * 2]
        return sizes, {**options, "pads": pads, "dilations": d.pick([1] * rank, d.numbers(1, 2, rank))}
    return sizes, {
        "strides": list(map(min, options["strides"], sizes)),
        "auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID"),
    }


def channels(d):
    """Groups, and the channels and filters of each."""
    return d.pick((1, 3, 5), (1, 32, 48), (1, 24, 1), (2, 8, 16), (16, 1, 1), (3, 1, 2))


@maker
def convolution(d):
    rank, (groups, depth, width) = d.pick(1, 1, 3), channels(d)
    (sizes, options), bias = window(d, rank), d.maybe(d.weights(groups * width))
    x, weights = d.image(groups * depth, rank, 5), d.weights(groups * width, depth, *sizes)
    return *single("Conv", x, weights, bias, group=groups, **options), {0: "n.abc"}


@maker
def transposed_convolution(d):
    rank, (groups, depth, width) = d.pick(1, 2, 2, 3), channels(d)
    (sizes, options), bias = window(d, rank), d.maybe(d.weights(groups * width))
    if "pads" in options:
        options["output_padding"] = [d.number(0, stride - 1) for stride in options["strides"]]
    x, weights = d.image(groups * depth, rank, 4), d.weights(groups * depth, width, *sizes)
    return *single("ConvTranspose", x, weights, bias, group=groups, **options), {0: "n.abc"}


@maker
def deformable_convolution(d):
    (groups, depth, width), (kh, kw), moves = d.pick((1, 4, 5), (2, 3, 16)), d.numbers(1, 3, 2), d.number(1, 2)
    x, pad = d.image(groups * depth, 2, 3), d.number(0, 1)
    n, output = len(x), (x.shape[2] + 2 * pad - kh + 1, x.shape[3] + 2 * pad - kw + 1)
    offset, mask = d.floats(n, moves * kh * kw * 2, *output, scale=2), d.floats(n, moves * kh * kw, *output)
    inputs = x, d.weights(groups * width, depth, kh, kw), offset, d.maybe(d.weights(groups * width)), d.maybe(mask)
    options = {"group": groups, "offset_group": moves, "pads": [pad] * 4}
    return *single("DeformConv", *inputs, opset=22, **options), {0: "n.ab", 2: "n.cd", 4: "n.cd"}


@maker
def columns_to_image(d):
    rank = d.number(2, 3)
    sizes, image, strides, gaps = (d.numbers(*span, rank) for span in ((1, 3), (5, 9), (1, 3), (1, 2)))
    gaps = gaps if rank == 2 else [1] * rank  # beyond two axes ONNX Runtime gets dilations wrong
    counts = [(n + 1 - (k - 1) * gap - 1) // s + 1 for n, k, s, gap in zip(image, sizes, strides, gaps)]
    x, pads = d.floats(2, 3 * np.prod(sizes), np.prod(counts)), [1] * rank + [0] * rank
    return *single("Col2Im", x, Fixed(image), Fixed(sizes), strides=strides, dilations=gaps, pads=pads), {0: "n"}


@maker
def pool(d):
    rank, op = d.number(1, 3), d.pick("MaxPool", "MaxPool", "AveragePool", "LpPool")
    (sizes, options), x = window(d, rank), d.image(d.pick(1, 3, 32), rank, 5)
    options |= {"kernel_shape": sizes, "ceil_mode": d.number(0, 1) if "pads" in options else 0}
    if op == "MaxPool":
        x, options = x.round(), {**options, "results": d.number(1, 2), "storage_order": d.number(0, 1)}
    elif op == "LpPool":
        options["p"] = d.number(1, 3)
    else:
        options["count_include_pad"] = d.number(0, 1) if max(options.get("dilations", [1])) == 1 else 0
    return *single(op, x, **options), {0: "n.abc"}


@maker
def resize(d):
    rank = d.pick(1, 2, 2, 3)
    x, method = d.image(d.pick(2, 16), rank, 4), d.pick("nearest", "linear", "cubic" if rank == 2 else "linear")
    modes = "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric", "align_corners"
    options = {"mode": method, "coordinate_transformation_mode": d.pick(*modes), "opset": 19}
    if rank == 1:  # ONNX Runtime interpolates two or three axes
        x, rank = x[:, :, None].repeat(4, 2), 2
    if method == "nearest":  # ONNX Runtime's float32 coordinates decide ties by chance, unless they are exact
        options |= {"nearest_mode": d.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil")}
        options["coordinate_transformation_mode"] = d.pick("half_pixel", "asymmetric")
        return *single(
            "Resize", x, None, Fixed([d.pick(1.0, 2.0, 0.5, 4.0) if n > 1 else 2.0 for n in x.shape]), **options
        ), {0: "n.abc"}
    options |= {"antialias": d.number(0, 1), "exclude_outside": int(method == "cubic" and d.number(0, 1))}
    scales = Fixed([1.0, 1.0, *(d.pick(0.5, 0.75, 1.5, 2.0) for _ in range(rank))])
    sizes = Fixed([*x.shape[:2], *d.numbers(2, 12, rank)])
    return *single("Resize", x, None, *d.pick((scales,), (None, sizes)), **options), {0: "..abc"}


@maker
def grid_sample(d):
    rank = d.pick(2, 2, 3)
    x, method = d.image(d.pick(1, 5), rank, 2), d.pick("nearest", "linear", "cubic" if rank == 2 else "linear")
    grid = d.floats(len(x), *d.numbers(1, 19, rank), rank, scale=0.4 if method == "cubic" else 1.5)
    options = {"padding_mode": d.pick("zeros", "border", "reflection"), "align_corners": d.number(0, 1)}
    return *single("GridSample", x, grid, mode=method, **options), {0: "n.abc", 1: "nde"}


@maker
def regions(d):
    x, count, scale = d.image(3, 2, 8), d.number(1, 5), d.pick(1.0, 0.5)
    corners = d.rng.uniform(-3, 12, (count, 2))
    boxes = np.hstack([corners, corners + d.rng.uniform(0, 25, (count, 2))]).astype("float32")
    images, (height, width) = d.rng.integers(len(x), size=count), d.numbers(1, 4, 2)
    if not d.number(0, 2):
        rois = np.hstack([images[:, None], boxes]).astype("float32")
        return *single("MaxRoiPool", x, rois, pooled_shape=[height, width], spatial_scale=scale), {0: "n.ab", 1: "r"}
    options = {"output_height": height, "output_width": width, "sampling_ratio": d.number(0, 2), "spatial_scale": scale}
    options |= {"mode": d.pick("avg", "max"), "opset": d.pick(10, 16)}
    return *single("RoiAlign", x, boxes, images, **options), {0: "n.ab", 1: "r", 2: "r"}


@maker
def recurrence(d):
    (op, gates, functions), direction = (
        d.pick(("RNN", 1, 1), ("GRU", 3, 2), ("LSTM", 4, 3), ("LSTM", 4, 3)),
        d.pick("forward", "reverse", "bidirectional"),
    )
    ways, steps, batch, features, hidden = 1 + (direction == "bidirectional"), *d.numbers(1, 7, 3), d.pick(3, 16, 100)
    weights = [Fixed(d.floats(ways, gates * hidden, depth, scale=depth**-0.5)) for depth in (features, hidden)]
    lengths = d.maybe(np.array(d.numbers(1, steps, batch), "int32"))
    inputs = [d.floats(steps, batch, features), *weights, d.maybe(d.weights(ways, 2 * gates * hidden)), lengths]
    inputs.append(d.maybe(d.floats(ways, batch, hidden)))
    options = {"direction": direction, "hidden_size": hidden, "clip": d.maybe(0.7), "results": 2 + (op == "LSTM")}
    if op == "LSTM":
        inputs += [d.maybe(d.floats(ways, batch, hidden)), d.maybe(d.weights(ways, 3 * hidden))]
        options["input_forget"] = d.pick(0, 0, 1)
    if op == "GRU":
        options["linear_before_reset"] = d.number(0, 1)
    if d.number(0, 1):
        names = [d.pick("HardSigmoid", "ScaledTanh", "Affine") for _ in range(functions * ways)]
        options |= {"activations": names, "activation_alpha": [0.3] * len(names), "activation_beta": [0.4] * len(names)}
    return *single(op, *inputs, **options), {0: "tb", 4: "b", 5: ".b", 6: ".b"}


@maker
def attention(d):
    batch, groups, share, queries, keys, size = *d.numbers(1, 2, 3), d.number(1, 40), d.number(2, 40), d.pick(4, 32)
    past, flat = d.pick(0, d.number(1, 9)), d.number(0, 1)
    shapes = (groups * share, queries, size), (groups, keys, size), (groups, keys, 2 * size)
    inputs = [d.floats(batch, n, h * f) if flat else d.floats(batch, h, n, f) for h, n, f in shapes]
    mask = d.floats(*d.pick((), (batch, 1), (batch, groups * share)), queries, past + keys)
    mask[..., 0] = 1
    inputs.append(d.pick(None, mask, mask > -0.5))
    inputs += [d.floats(batch, groups, past, f) for f in (size, 2 * size)] if past else []
    options = {"q_num_heads": groups * share, "kv_num_heads": groups} if flat else {}
    options |= {"is_causal": d.number(0, 1), "softcap": d.pick(0.0, 2.0), "scale": d.maybe(0.2)}
    query, key = ("bq", "bk") if flat else ("b.q", "b.k")
    axes = {0: query, 1: key, 2: key, 3: "b.qt"[-mask.ndim :], 4: "b.p", 5: "b.p"}
    return *single("Attention", *inputs, opset=23, results=3 if past else 1, **options), axes


@maker
def rotary_embedding(d):
    batch, heads, length, size, flat = 2, d.number(1, 3), d.number(1, 9), d.pick(4, 64), d.number(0, 1)
    x = d.floats(batch, length, heads * size) if flat else d.floats(batch, heads, length, size)
    rotated, positions = d.pick(size, size // 2), d.maybe(d.rng.integers(20, size=(batch, length)))
    caches = [d.floats(*((batch, length) if positions is None else (20,)), rotated // 2) for _ in range(2)]
    options = {"num_heads": heads, "rotary_embedding_dim": rotated, "interleaved": d.number(0, 1), "opset": 23}
    return *single("RotaryEmbedding", x, *caches, positions, **options), {0: "bs" if flat else "b.s", 3: "bs"}


@maker
def quantization(d):
    x, dtype, axis = d.floats(*d.numbers(2, 40, 3), scale=60), d.pick("int8", "uint8"), d.number(-3, 2)
    block = d.pick(0, 0, 3)
    shape = d.pick((), x.shape[axis:][:1])
    if block:
        shape = list(x.shape)
        shape[axis] = -(-shape[axis] // block)
    parameters = Fixed(np.asarray(abs(d.floats(*shape)) + 0.2)), Fixed(d.bytes(dtype, *shape))
    options = {"axis": axis, "block_size": block, "opset": 21}
    cases = (
        single("QuantizeLinear", x, *parameters, **options),
        single("DequantizeLinear", d.bytes(dtype, *x.shape), *parameters, **options),
        single("DynamicQuantizeLinear", x, results=3),
    )
    return *d.pick(*cases), {0: "abc"}


@maker
def integer_product(d):
    (m, k, n), dtype = d.numbers(1, 90, 3), d.pick("int8", "uint8")
    a, b, columns = d.bytes("uint8", *d.pick((), (2,)), m, k), Fixed(d.bytes(dtype, k, n)), d.pick((), (n,))
    a_zero, b_zero = d.bytes("uint8"), Fixed(d.bytes(dtype, *columns))
    if d.number(0, 1):
        return *single("MatMulInteger", a, b, d.maybe(a_zero), d.maybe(b_zero)), {0: "ab"[: a.ndim - 1]}
    b_scale, rest = Fixed(np.full(columns, 2**-5, "float32")), (Fixed(2.0), Fixed(d.bytes("uint8")))
    return *single("QLinearMatMul", a, Fixed(0.25), a_zero, b, b_scale, b_zero, *rest), {0: "ab"[: a.ndim - 1]}


@maker
def integer_convolution(d):
    rank, (groups, depth, width), dtype = d.pick(1, 2, 2), channels(d), d.pick("int8", "uint8")
    (sizes, options), zero = window(d, rank), d.bytes("uint8")
    x, weights = (
        d.bytes("uint8", *d.image(groups * depth, rank, 5).shape),
        d.bytes(dtype, groups * width, depth, *sizes),
    )
    zeros = d.pick(zero, Fixed(zero)), Fixed(np.asarray(d.bytes(dtype) * d.number(0, 1), dtype))
    if d.number(0, 1):
        return *single("ConvInteger", x, Fixed(weights), *zeros, group=groups, **options), {0: "n.ab"}
    scales = Fixed(2.0 ** d.rng.integers(-7, -4, groups * width).astype("float32"))
    bias = d.maybe(Fixed(d.rng.integers(-999, 999, groups * width, "int32")))
    inputs = x, Fixed(0.25), zeros[0], Fixed(weights), scales, zeros[1], Fixed(2.0), Fixed(zero), bias
    return *single("QLinearConv", *inputs, group=groups, **options), {0: "n.ab"}


@maker
def einsum(d):
    sizes = dict(zip("abcde", d.numbers(2, 6, 3) + d.numbers(2, 40, 2)))
    terms = ["".join(d.rng.choice(list(sizes), d.number(1, 3))) for _ in range(d.number(1, 3))]
    letters = sorted(set("".join(terms)))
    result = "->" + "".join(d.rng.permutation(letters)[: d.number(0, len(letters))])
    operands = [d.floats(*map(sizes.get, term), scale=0.3) for term in terms]
    return *single("Einsum", *operands, equation=",".join(terms) + d.pick("", result, result)), dict(enumerate(terms))


@maker
def scatter(d):
    data, reduction = d.floats(*d.numbers(2, 30, 3)), d.pick("none", "add", "mul", "max", "min")
    if d.number(0, 1):
        axis, shape = d.number(-3, 2), [d.number(1, size) for size in data.shape]
        indices = d.rng.integers(-data.shape[axis], data.shape[axis], shape)
        case = single("ScatterElements", data, indices, d.floats(*shape), axis=axis, reduction=reduction)
        return *case, {0: "abc", 1: "def", 2: "def"}
    depth, count = d.number(1, 3), d.number(1, 9)
    indices = np.stack([d.rng.integers(-size, size, count) for size in data.shape[:depth]], -1)
    case = single("ScatterND", data, indices, d.floats(count, *data.shape[depth:]), reduction=reduction)
    return *case, {0: "abc", 1: "k", 2: "k" + "abc"[depth:]}


@maker
def along_an_axis(d):
    x, axis = d.floats(*d.numbers(2, 50, 3), scale=3).round(), d.number(-3, 2)
    k, flags = np.array([d.number(1, x.shape[axis])]), d.numbers(0, 1, 2)
    lengths = np.array(d.numbers(1, x.shape[flags[0]], x.shape[1 - flags[0]]))
    cases = (
        single("TopK", x, d.pick(k, Fixed(k)), axis=axis, largest=flags[0], results=2),
        single("TopK", x, axis=axis, k=int(k[0]), results=2, opset=9),
        single("CumSum", x, Fixed(axis), exclusive=flags[0], reverse=flags[1]),
        single("Hardmax", x, axis=axis, opset=d.pick(11, 13)),
        single("OneHot", x.astype("int64"), Fixed(5), np.array([2, 7], "float32"), axis=axis),
        single("ReverseSequence", x, lengths, time_axis=flags[0], batch_axis=1 - flags[0]),
        single("LRN", x[..., None], size=d.pick(1, 3, 5), alpha=0.1, beta=d.pick(0.75, 0.6)),
    )
    return *d.pick(*cases), {0: "abc"}


@maker
def determinant(d):
    side = d.number(1, 9)
    return *single("Det", d.floats(*d.pick((), (3,)), side, side, scale=side**-0.5)), {0: "abc"}


@maker
def fourier(d):
    length, inverse = d.pick(1, 7, 16, 60, 128, 400), d.number(0, 1)
    if d.number(0, 1):
        x = d.floats(2, d.pick(length, 20), 3, d.number(1, 2), scale=0.01)
        onesided = int(x.shape[-1] == 1 and not inverse and d.number(0, 1))
        return *single("DFT", x, Fixed(length), Fixed(1), inverse=inverse, onesided=onesided), {0: "ab"}
    inputs = d.floats(2, length + 30, 1, scale=0.01), Fixed(d.number(3, 9)), d.maybe(d.floats(length)), Fixed(length)
    return *single("STFT", *inputs, onesided=d.number(0, 1)), {0: "ab"}

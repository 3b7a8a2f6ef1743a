"""The ways in which a random graph grows. A move takes the graph and a float tensor, and returns new float tensors."""

import math

import numpy as np
from onnx import TensorProto, helper

from fuzz.growing import Unfit

MOVES = {}
"""How likely each is."""


def move(weight):
    return lambda function: MOVES.setdefault(function, weight) and function


def require(condition):
    if not condition:
        raise Unfit


def some_axis(g, x, static=False):
    axes = [axis for axis, size in enumerate(x.shape) if size is not None or not static]
    require(axes)
    return g.pick(*axes, axes[-1]) - g.pick(0, x.rank)


def some_axes(g, x):
    require(x.rank)
    trailing = list(range(g.number(0, x.rank - 1), x.rank))
    return g.pick([-1], trailing, g.rng.permutation(x.rank)[: g.number(1, x.rank)].tolist())


def weight(g, x, *shape, fan_in=1):
    """Mostly a new constant; else one that is in use already, or an input."""
    require(None not in shape and math.prod(shape) < 4_000_000)
    used = [t for t in map(g.tensors.get, g.constants) if (t.shape, t.dtype) == (shape, x.dtype)]
    if used and not g.number(0, 2):
        return g.pick(*used)
    value = g.floats(*shape, scale=max(fan_in, 1) ** -0.5).astype(x.dtype)
    return g.constant(value) if g.number(0, 9) else g.input([value] * g.calls)


def number(g, x, *choices):
    return g.constant(g.pick(*choices), x.dtype)


def _broadcasts(a, b):
    pairs = (pair for x, y in zip(a.values, b.values) for pair in zip(x.shape[::-1], y.shape[::-1]))
    fixed = all(m == n or 1 in (m, n) for m, n in zip(a.shape[::-1], b.shape[::-1]))
    return fixed and all(m == n or 1 in (m, n) for m, n in pairs)


def partner(g, x):
    """A tensor that broadcasts with `x`, and best of all an earlier result."""
    earlier = [t for t in g.results if t is not x and t.dtype == x.dtype and _broadcasts(t, x)]
    if earlier and g.number(0, 2):
        return g.pick(*earlier)
    if not g.number(0, 5):
        return g.input(g.floats(*value.shape).astype(x.dtype) for value in x.values)
    shape = [g.pick(size or 1, 1) for size in x.shape]
    channels = [size if axis == 1 and size else 1 for axis, size in enumerate(x.shape)]
    return weight(g, x, *g.pick(shape, shape[g.number(0, x.rank) :], channels, channels[1:], []))


@move(6)
def unary(g, x):
    plain = (
        "Relu Relu Neg Abs Tanh Sigmoid Erf Gelu HardSwish HardSigmoid LeakyRelu Elu Selu Softplus Softsign Mish Sin"
    )
    op = g.pick(*plain.split(), "Exp", "Floor", "Sign", "Identity", "Sqrt", "Log", "Reciprocal", "Pow", "Clip")
    if op in ("Sqrt", "Log", "Reciprocal"):
        x = g.node("Add", g.node("Abs", x), number(g, x, 0.5))
    if op == "Clip":
        return g.node(op, x, g.maybe(number(g, x, -1, 0)), g.maybe(number(g, x, 0.5, 6)))
    return g.node(op, x, number(g, x, 1, 2, 3)) if op == "Pow" else g.node(op, x)


@move(12)
def binary(g, x):
    op, y = g.pick("Add", "Add", "Add", "Mul", "Mul", "Sub", "Max", "Min", "Div", "Sum", "Mean", "PRelu"), partner(g, x)
    if op == "Div":
        return g.node(op, x, g.node("Add", g.node("Abs", y), number(g, x, 1)))
    if op in ("Sum", "Mean"):
        return g.node(op, x, y, partner(g, x))
    require(op != "PRelu" or all(np.broadcast(a, b).shape == a.shape for a, b in zip(x.values, y.values)))
    return g.node(op, *g.pick((x, y), (x, y), (y, x), (x, x))) if op != "PRelu" else g.node(op, x, y)


@move(2)
def choice(g, x):
    mask = g.node(g.pick("Greater", "Less", "GreaterOrEqual"), g.pick(x, partner(g, x)), number(g, x, 0.3, -0.7, 1.9))
    if not g.number(0, 2):
        mask = g.node(g.pick("And", "Or", "Xor"), g.node("Not", mask), g.node("Less", partner(g, x), number(g, x, 0.1)))
    if g.number(0, 2):
        return g.node("Where", mask, *g.pick((x, partner(g, x)), (partner(g, x), x)))
    return g.node("Mul", x, g.node("CastLike", mask, x))


@move(1)
def integers(g, x):
    dtype = g.pick("int32", "int64")
    n = g.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))
    n = g.node(g.pick("Add", "Mul", "Div", "Mod", "Max"), n, g.constant(g.pick(-2, 3), dtype))
    return g.node("CastLike", g.pick(reduction, transpose, slicing, padding, lambda g, n: n)(g, n), x)


@move(0.5)
def quantized(g, x):
    require(x.dtype == "float32")  # ONNX Runtime divides float16 in float32, and so rounds to other steps
    scale, zero = number(g, x, 0.25, 0.37), g.constant(g.pick(0, 3), g.pick("int8", "uint8"))
    return g.node("DequantizeLinear", g.node("QuantizeLinear", x, scale, zero), scale, zero)


@move(5)
def transpose(g, x):
    require(x.rank > 1)
    axes = list(range(x.rank))
    orders = [0, *axes[2:], 1], [0, axes[-1], *axes[1:-1]], [*axes[:-2], axes[-1], axes[-2]]
    return g.node("Transpose", x, perm=g.pick(*orders, *[g.rng.permutation(x.rank).tolist()] * 2))


@move(5)
def reshape(g, x):
    axis = some_axis(g, x) % x.rank
    size = x.shape[axis]
    match g.pick("split", "split", "merge", "merge", "flatten", "unit", "swap"):
        case "split":
            require(size)
            factor = g.pick(*(n for n in range(1, size + 1) if size % n == 0))
            middle, rest = [factor, size // factor], axis + 1
        case "merge":
            middle, rest = [-1], axis + g.number(2, 3)
        case "swap":
            require(axis + 1 < x.rank and size)
            middle, rest = [-1, size], axis + 2
        case "flatten":
            return g.node("Flatten", x, axis=axis)
        case _:
            return g.node("Squeeze" if size == 1 else "Unsqueeze", x, [axis])
    require(0 not in x.least)
    if None not in x.shape[rest:]:
        return g.node("Reshape", x, [0] * axis + middle + list(x.shape[rest:]))
    parts = g.node("Shape", x, end=axis), middle, g.node("Shape", x, start=rest)
    return g.node("Reshape", x, g.node("Concat", *parts, axis=0))


@move(1)
def through_another_shape(g, x):
    """Leaves the shape for a few operators and comes back, as a group norm does when it is spelled out."""
    require(x.rank > 1 and 0 not in x.least)
    y = g.node("Reshape", x, g.pick([-1], [0, -1], [0, 2, -1], [-1, x.shape[-1] or 1]))
    y = g.pick(unary, binary, normalization, softmax)(g, y)
    return g.node("Reshape", y, g.node("Shape", x))


@move(3)
def slicing(g, x):
    axes, far = some_axes(g, x)[:2], 2**63 - 1
    forms = (1, far, 1), (0, -1, 1), (0, far, 2), (1, far, 3), (-1, -far, -1), (-2, 0, -2), (-3, far, 1), (0, 1, 1)
    starts, ends, steps = zip(*(g.pick(*forms, (g.number(0, 2), g.number(3, 20), 1)) for _ in axes))
    return g.node("Slice", x, starts, ends, axes, steps)


@move(1.5)
def split(g, x):
    axis = some_axis(g, x, static=True)
    first = g.pick(x.shape[axis] // 2, g.number(0, x.shape[axis]))
    return g.node("Split", x, [first, x.shape[axis] - first], axis=axis, results=2)


@move(3)
def concat(g, x):
    axis = some_axis(g, x)
    rest = [np.delete(value.shape, axis).tolist() for value in x.values]
    same = [t for t in g.results if (t.rank, t.dtype) == (x.rank, x.dtype)]
    same = [t for t in same if [np.delete(value.shape, axis).tolist() for value in t.values] == rest]
    parts = [x, *(g.pick(*same, x) for _ in range(g.number(1, 2)))]
    return g.node("Concat", *g.pick(parts, parts[::-1]), axis=axis)


@move(2)
def padding(g, x):
    axes, mode = some_axes(g, x)[:2], g.pick("constant", "constant", "constant", "edge", "reflect")
    require(0 not in x.least)
    widths = [g.number(-1 if mode == "constant" and x.least[a] > 2 else 0, min(2, x.least[a] - 1)) for a in axes * 2]
    return g.node("Pad", x, widths, g.maybe(number(g, x, 0, -2)), axes, mode=mode)


@move(2)
def gather(g, x):
    axis = some_axis(g, x)
    size = x.least[axis]
    require(size)
    if not g.number(0, 3):
        places = g.input(g.rng.integers(-size, size, value.shape) for value in x.values)
        return g.node("GatherElements", x, places, axis=axis)
    places = g.rng.integers(-size, size, g.pick((), (1,), (5,), (2, 3), (17,)))
    return g.node("Gather", x, g.pick(places, g.input([places] * g.calls)), axis=axis)


@move(1.5)
def repetition(g, x):
    if g.number(0, 1):
        return g.node("Tile", x, [g.pick(1, 1, 2, 3) for _ in x.shape])
    return g.node("Expand", x, [*g.pick([], [], [2]), *(g.pick(1, 3, 16) if size == 1 else 1 for size in x.shape)])


@move(5)
def reduction(g, x):
    require(0 not in x.least)
    ops = ("Sum", "Max", "Min") if x.dtype.kind == "i" else ("Mean", "Mean", "Sum", "Max", "Min", "L2", "LogSumExp")
    y = g.node("Reduce" + g.pick(*ops), x, some_axes(g, x), keepdims=g.pick(1, 1, 0))
    return g.node(g.pick("Sub", "Mul", "Max"), x, y) if _broadcasts(x, y) and g.number(0, 1) else y


@move(1.5)
def along_an_axis(g, x):
    axis, flags = some_axis(g, x), g.numbers(0, 1, 2)
    require(0 not in x.least)
    match g.pick("CumSum", "ArgMax", "ArgMin", "TopK", "Trilu"):
        case "CumSum":
            return g.node("CumSum", x, axis, exclusive=flags[0], reverse=flags[1])
        case "TopK":
            return g.node("TopK", x, [min(3, x.least[axis])], axis=axis, largest=flags[0], results=2)[0]
        case "Trilu":
            return g.node("Trilu", x, g.number(-1, 2), upper=flags[0])
        case op:
            return g.node("CastLike", g.node(op, x, axis=axis, keepdims=flags[0], select_last_index=flags[1]), x)


@move(2)
def softmax(g, x):
    return g.node(g.pick("Softmax", "Softmax", "LogSoftmax"), x, axis=some_axis(g, x))


@move(4)
def normalization(g, x):
    require(x.rank > 1 and 0 not in x.least)
    match g.pick("layer", "layer", "spelled", "root", "batch", "batch", "instance", "group"):
        case "layer":
            axis = g.pick(-1, -1, -2)
            scale, bias = weight(g, x, *x.shape[axis:]), g.maybe(weight(g, x, *x.shape[axis:]))
            return g.node("LayerNormalization", x, scale, *filter(None, [bias]), axis=axis, epsilon=1e-2)
        case "spelled" | "root" as kind:
            axes = some_axes(g, x)
            x = g.node("Sub", x, g.node("ReduceMean", x, axes)) if kind == "spelled" else x
            variance = g.node("ReduceMean", g.node("Pow", x, number(g, x, 2)), axes)
            return g.node("Div", x, g.node("Sqrt", g.node("Add", variance, number(g, x, 0.01))))
        case kind:
            scale, bias, mean = (weight(g, x, x.shape[1]) for _ in range(3))
    if kind == "batch":
        variance = g.constant(abs(g.floats(x.shape[1])) + 0.3, x.dtype)
        return g.node("BatchNormalization", x, scale, bias, mean, variance)
    if kind == "instance":
        return g.node("InstanceNormalization", x, scale, bias, epsilon=1e-2)
    return g.node("GroupNormalization", x, scale, bias, num_groups=math.gcd(x.shape[1], g.pick(2, 12)), epsilon=1e-2)


def window(g, x):
    require(3 <= x.rank <= 5 and 0 not in x.least)
    count = x.rank - 2
    sizes = g.pick([1] * count, [3] * count, [3] * count, g.numbers(1, 5 if count < 3 else 2, count))
    gaps = g.pick(*[[1] * count] * 4, g.numbers(1, 2, count))
    pads = g.pick(*[[size // 2 for size in sizes * 2]] * 2, [g.number(0, size - 1) for size in sizes * 2])
    spans = [(size - 1) * gap + 1 for size, gap in zip(sizes, gaps)]
    require(all(n + pads[i] + pads[i + count] >= span for i, (n, span) in enumerate(zip(x.least[2:], spans))))
    strides = g.pick([1] * count, [1] * count, [2] * count, g.numbers(1, 3, count))
    return {"kernel_shape": sizes, "pads": pads, "strides": strides, "dilations": gaps}


@move(9)
def convolution(g, x):
    options, channels = window(g, x), x.shape[1]
    require(channels)
    groups = g.pick(1, 1, 1, channels, math.gcd(channels, g.pick(2, 3, 4)))
    width = g.pick(1, 3, 8, 17, 32, 40, 67, channels, channels) if groups == 1 else g.pick(1, 1, 2, channels // groups)
    taps, bias = options["kernel_shape"], g.maybe(weight(g, x, groups * width))
    fan_in = channels // groups * math.prod(taps)
    if g.number(0, 6):
        op, kernel = "Conv", weight(g, x, groups * width, channels // groups, *taps, fan_in=fan_in)
    else:
        op, kernel = "ConvTranspose", weight(g, x, channels, width, *taps, fan_in=fan_in)
    return g.node(op, x, kernel, *filter(None, [bias]), group=groups, **options)


@move(3)
def pool(g, x):
    options, op = window(g, x), g.pick("MaxPool", "MaxPool", "AveragePool", "AveragePool", "Average", "Max")
    if not op.endswith("Pool"):
        return g.node(f"Global{op}Pool", x)
    require(max(options["dilations"]) == 1 or not any(options["pads"]))  # else a window may hold only padding
    return g.node(op, x, **options, **({"count_include_pad": g.number(0, 1)} if op == "AveragePool" else {}))


@move(1.5)
def rescaling(g, x):
    require(x.rank == 4 and 0 not in x.least)
    match g.pick("nearest", "linear", "DepthToSpace", "SpaceToDepth"):
        case "DepthToSpace":
            return g.node("DepthToSpace", x, blocksize=2, mode=g.pick("DCR", "CRD"))
        case "SpaceToDepth":
            return g.node("SpaceToDepth", x, blocksize=2)
        case mode:
            return g.node("Resize", x, None, g.constant([1, 1, 2, g.pick(1, 2, 4)], "float32"), mode=mode)


@move(8)
def dense(g, x):
    require(x.rank)
    depth, width = x.shape[-1], g.pick(1, 2, 7, 16, 33, 64, 100, x.shape[-1], x.shape[-1])
    match g.pick("right", "right", "right", "left", "batched", "vector", "Gemm", "Gemm"):
        case "left" if x.rank > 1:
            return g.node("MatMul", weight(g, x, width, x.shape[-2], fan_in=x.shape[-2]), x)
        case "batched" if x.rank > 2:
            return g.node("MatMul", x, weight(g, x, x.shape[-3], depth, width, fan_in=depth))
        case "vector":
            return g.node("MatMul", x, weight(g, x, depth, fan_in=depth))
        case "Gemm":
            require(0 not in x.least)
            flip, rows = g.number(0, 1), g.node("Flatten", x, axis=-1)
            matrix = weight(g, x, *(depth, width)[:: 1 - 2 * flip], fan_in=depth)
            y = g.node("Gemm", rows, matrix, weight(g, x, width), transB=flip, alpha=g.pick(1.0, 1.0, 0.5))
            return g.node("Reshape", y, g.node("Concat", g.node("Shape", x, end=-1), [width], axis=0))
    y = g.node("MatMul", x, weight(g, x, depth, width, fan_in=depth))
    return g.node("Add", y, weight(g, x, width)) if g.number(0, 1) else y


@move(3)
def attention(g, x):
    """Its operands are earlier results, and it may stop at the scores."""
    require(x.rank > 1 and 0 not in x.least)
    alike = [t for t in g.results if [v.shape for v in t.values] == [v.shape for v in x.values] and t.dtype == x.dtype]
    keys, values = g.pick(*alike, x), g.pick(*alike, x)
    flipped = g.node("Transpose", keys, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])
    if not g.number(0, 3):
        return g.pick(g.node("MatMul", flipped, x), g.node("Einsum", x, keys, equation="...ij,...kj->...ki"))
    scores = g.node("Mul", g.node("MatMul", x, flipped), number(g, x, 1 / x.least[-1]))
    scores = g.pick(binary, choice, *[lambda g, x: x] * 2)(g, scores)
    weights = g.node("Softmax", scores, axis=g.pick(-1, -1, -1, -2))
    return [*g.pick([], [], [weights]), g.node("MatMul", weights, values)]


@move(2)
def heads(g, x):
    """Attention as a transformer spells it, with projections of one tensor that are cut into heads."""
    require(x.rank == 3 and 0 not in x.least)
    count, size, depth = g.pick(1, 2, 3), g.pick(2, 16, 20), x.shape[-1]

    def project(order, size):
        y = g.node("MatMul", x, weight(g, x, depth, count * size, fan_in=depth))
        y = g.node("Add", weight(g, x, *g.pick([], [1, 1]), count * size), y) if g.number(0, 2) else y
        return g.node("Transpose", g.node("Reshape", y, [0, 0, count, size]), perm=order)

    queries, keys = project([0, 2, 1, 3], size), project([0, 2, 3, 1], size)
    scores = g.node("Div", g.node("MatMul", queries, keys), number(g, x, size))
    scores = g.pick(binary, choice, lambda g, x: x)(g, scores)
    mixed = g.node("MatMul", g.node("Softmax", scores, axis=-1), project([0, 2, 1, 3], g.pick(size, size, 7)))
    return g.node("Reshape", g.node("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, -1])


@move(1.5)
def image_idiom(g, x):
    """What exporters make of a group norm, of an image as tokens, and of sampling."""
    require(x.rank == 4 and x.shape[1] and 0 not in x.least)
    match g.pick("norm", "tokens", "sampling"):
        case "norm":
            groups = math.gcd(x.shape[1], g.pick(2, 12))
            y, scale, bias = g.node("Reshape", x, [0, groups, -1]), weight(g, x, groups), weight(g, x, groups)
            y = g.node("InstanceNormalization", y, scale, bias, epsilon=1e-2)
        case "tokens":
            y = g.node("Transpose", g.node("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
            y = g.node("Transpose", g.pick(unary, binary, normalization, softmax)(g, y), perm=[0, 2, 1])
        case _:
            grid = g.input(g.floats(len(value), 3, 5, 2).astype(x.dtype) for value in x.values)
            return g.node("GridSample", x, grid, padding_mode=g.pick("zeros", "border"))
    return g.node("Reshape", y, g.node("Shape", x))


@move(2)
def integer_product(g, x):
    """A product of quantized operands, as pairs of quantizing and dequantizing or with an integer operator."""
    x = g.pick(x, g.results[0])  # rounding an inexact tensor seldom has a sure result
    is_image, width = x.rank == 4 and g.number(0, 3), g.pick(1, 5, 16, 33, 70)
    options = window(g, x) if is_image else {}
    require(x.rank > 1 and x.dtype == "float32" and (depth := x.shape[1 if is_image else -1]))
    shape = (width, depth, *options["kernel_shape"]) if is_image else (depth, width)
    dtype, each = g.pick("int8", "uint8"), g.pick((), (width,))
    codes = g.constant(g.bytes(dtype, *shape))
    scale = g.constant((abs(g.floats(*each)) + 0.5) / 64 / depth**0.5, "float32")
    zero = g.constant(np.broadcast_to(g.bytes(dtype) * g.number(0, 1), each), dtype)
    if not is_image and g.number(0, 1):
        data, data_scale, data_zero = g.node("DynamicQuantizeLinear", x, results=3)
        sums = g.node("CastLike", g.node("MatMulInteger", data, codes, data_zero, zero), x)
        return g.node("Mul", sums, g.node("Mul", data_scale, scale))
    weights = g.node("DequantizeLinear", codes, scale, zero, axis=0 if is_image else 1)
    return g.node("Conv" if is_image else "MatMul", quantized(g, x), weights, **options)


@move(0.5)
def size_as_data(g, x):
    size = g.node("Gather", g.node("Shape", x), some_axis(g, x))
    if g.number(0, 1):
        return g.node("Mul", x, g.node("Cast", size, to=TensorProto.FLOAT))
    return g.node("Add", x, g.node("CastLike", g.node("Range", 0, g.node("Gather", g.node("Shape", x), -1), 1), x))

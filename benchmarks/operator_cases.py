"""Single ONNX operators at real sizes, picked to find trouble."""

from dataclasses import dataclass, field

import numpy as np
from onnx import helper, numpy_helper


@dataclass(frozen=True)
class Given:
    """An input of the model. Its `free` axes are symbolic in the symbolic variant; by default all."""

    shape: tuple
    dtype: str = "float32"
    limit: int = 100
    free: tuple | None = None


@dataclass(frozen=True)
class Case:
    title: str
    op: str
    inputs: tuple
    attributes: dict = field(default_factory=dict)
    results: int = 1

    def model(self, is_symbolic):
        """And its feeds. Axes of equal lengths share their symbol, and one of length 1 stays."""
        rng, feeds, weights, declared = np.random.default_rng(0), {}, [], []
        names = ["" if each is None else f"in{n}" for n, each in enumerate(self.inputs)]
        for name, each in zip(names, self.inputs):
            if isinstance(each, Given):
                feeds[name] = random(rng, each.shape, each.dtype, each.limit)
                free = range(len(each.shape)) if each.free is None else each.free
                shape = [f"s{n}" if is_symbolic and at in free and n > 1 else n for at, n in enumerate(each.shape)]
                declared.append(
                    helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(feeds[name].dtype), shape)
                )
            elif each is not None:
                weights.append(numpy_helper.from_array(each(rng) if callable(each) else np.asarray(each), name))
        outputs = [helper.make_empty_tensor_value_info(f"out{n}") for n in range(self.results)]
        node = helper.make_node(self.op, names, [each.name for each in outputs], **self.attributes)
        graph = helper.make_graph([node], "case", declared, outputs, weights)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=10), feeds


def random(rng, shape, dtype, limit=100):
    return (rng.random(shape, "float32") + 0.1 if "float" in dtype else rng.integers(0, limit, shape)).astype(dtype)


def x(*shape, **options):
    return Given(shape, **options)


def image(*shape, dtype="float32"):
    return Given(shape, dtype, free=(0, *range(2, len(shape))))


def rows(*shape, dtype="float32"):
    return Given(shape, dtype, free=tuple(range(len(shape) - 1)))


def w(*shape, dtype="float32"):
    return lambda rng: (random(rng, shape, dtype) - 0.6).astype(dtype)


def case(title, op, *inputs, results=1, **attributes):
    return Case(f"{op}, {title}", op, inputs, attributes, results)


HALF = {"dtype": "float16"}
SQUARE, LONG, TOKENS, MAPS = x(2048, 2048), x(4_000_000), rows(512, 768), image(1, 64, 112, 112)
CASES = [
    *(
        case("4M", op, LONG)
        for op in ("Relu", "Sigmoid", "Tanh", "Exp", "Log", "Sqrt", "Erf", "Gelu", "Sin", "Softplus")
    ),
    case("4M", "Pow", LONG, np.float32(1.5)),
    case("4M float16", "Sigmoid", x(4_000_000, **HALF)),
    case("4M float16", "Add", x(4_000_000, **HALF), x(4_000_000, **HALF)),
    case("4M float64", "Tanh", x(4_000_000, dtype="float64")),
    case("4M int32", "Div", x(4_000_000, dtype="int32"), np.int32(7)),
    case("4M int64", "Mul", x(4_000_000, dtype="int64"), x(4_000_000, dtype="int64")),
    case("to float16", "Cast", LONG, to=10),
    case("from uint8", "Cast", x(4_000_000, dtype="uint8"), to=1),
    case("a column and a row", "Add", x(2048, 1), x(1, 2000)),
    case("rows of 3", "Mul", rows(1_000_000, 3), w(3)),
    case("a channel's scale", "Mul", MAPS, w(64, 1, 1)),
    case("2048 x 2048", "Where", x(2048, 2048, dtype="bool", limit=2), SQUARE, SQUARE),
    case("4M", "QuantizeLinear", LONG, np.float32(0.01), np.uint8(3)),
    case("4M", "DequantizeLinear", x(4_000_000, dtype="uint8"), np.float32(0.01), np.uint8(3)),
    case("all of 4M", "ReduceSum", LONG),
    case("down columns", "ReduceSum", SQUARE, [0]),
    case("along rows", "ReduceMax", SQUARE, [1]),
    case("rows of 4", "ReduceSum", rows(1_000_000, 4), [1]),
    case("down 4 columns", "ReduceMean", rows(1_000_000, 4), [0]),
    case("over channels", "ReduceL2", MAPS, [1]),
    case("along rows", "ArgMax", SQUARE, axis=1),
    case("down columns", "ArgMax", SQUARE, axis=0),
    case("one row of 1M", "ArgMax", x(1, 1_000_000), axis=1),
    case("512 x 768", "Softmax", TOKENS),
    case("one row of 150k", "Softmax", x(1, 150_000)),
    case("over channels", "Softmax", image(1, 21, 256, 256), axis=1),
    case("rows of 2", "LogSoftmax", rows(500_000, 2)),
    case("float16", "Softmax", rows(512, 768, **HALF)),
    case("512 x 768", "LayerNormalization", TOKENS, w(768), w(768)),
    case("float16", "LayerNormalization", rows(512, 768, **HALF), w(768, **HALF), w(768, **HALF)),
    case("NCHW", "InstanceNormalization", MAPS, w(64), w(64)),
    case("NCHW", "GroupNormalization", MAPS, w(64), w(64), num_groups=8),
    case("NCHW", "BatchNormalization", MAPS, w(64), w(64), w(64), np.ones(64, "float32")),
    case("NCHW", "LRN", image(1, 64, 56, 56), size=5),
    case("along rows", "CumSum", SQUARE, 1),
    case("down columns", "CumSum", SQUARE, 0),
    case("4M", "CumSum", LONG, 0),
    case("10 of 1M", "TopK", x(1, 1_000_000), [10], results=2),
    case("5 of each row", "TopK", x(2048, 1000), [5], results=2),
    case("2048 x 2048", "Transpose", x(2048, 2047)),
    case("to NHWC", "Transpose", x(1, 64, 112, 110), perm=[0, 2, 3, 1]),
    case("RGB to NCHW", "Transpose", Given((1, 720, 1280, 3), free=(1, 2)), perm=[0, 3, 1, 2]),
    case("heads", "Transpose", Given((8, 512, 12, 64), free=(0, 1)), perm=[0, 2, 1, 3]),
    case("two halves", "Concat", MAPS, MAPS, axis=1),
    case("300 of 512 x 16", "Concat", *[rows(512, 16)] * 300, axis=1),
    case("64 along rows", "Concat", *[rows(300 + n, 64) for n in range(64)], axis=0),
    case("columns of 1", "Concat", *[rows(500_000, 1)] * 4, axis=1),
    case("in 3", "Split", rows(512, 2304), axis=1, num_outputs=3, results=3),
    case("every other", "Slice", SQUARE, [0, 0], [2**31, 2**31], [0, 1], [2, 2]),
    case("reversed", "Slice", SQUARE, [-1], [-(2**31)], [1], [-1]),
    case("4 x 4", "Tile", x(512, 500), [4, 4]),
    case("a row", "Expand", x(1, 2048), [2000, 1]),
    *(case(mode, "Pad", MAPS, [0, 0, 3, 3] * 2, mode=mode) for mode in ("constant", "reflect", "edge")),
    case("2", "DepthToSpace", MAPS, blocksize=2),
    case("2", "SpaceToDepth", MAPS, blocksize=2),
    case("upper", "Trilu", SQUARE),
    case("embeddings", "Gather", w(30000, 768), x(2048, dtype="int64", limit=30000)),
    case("columns", "Gather", SQUARE, x(500, dtype="int64", limit=2048), axis=1),
    case("along rows", "GatherElements", x(2048, 1000), x(2048, 1000, dtype="int64", limit=1000), axis=1),
    case(
        "adding", "ScatterElements", x(1000, 64), x(20000, 64, dtype="int64", limit=1000), x(20000, 64), reduction="add"
    ),
    case("rows", "ScatterND", rows(10000, 128), np.arange(0, 10000, 2)[:, None], x(5000, 128, free=())),
    case("1M", "NonZero", x(1000, 1000, dtype="bool", limit=2)),
    case("1000 classes", "OneHot", x(2048, dtype="int64", limit=1000), 1000, np.float32([0, 1])),
    case("nearest, doubled", "Resize", MAPS, None, np.float32([1, 1, 2, 2])),
    case("linear, doubled", "Resize", MAPS, None, np.float32([1, 1, 2, 2]), mode="linear"),
    case("cubic, RGB", "Resize", image(1, 3, 480, 640), None, np.float32([1, 1, 0.5, 0.5]), mode="cubic"),
    case("3 x 3, stride 2", "MaxPool", MAPS, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4),
    case("2 x 2", "AveragePool", MAPS, kernel_shape=[2, 2], strides=[2, 2]),
    case(
        "a window past the image",
        "AveragePool",
        image(1, 1280, 10, 10),
        kernel_shape=[1280, 1280],
        ceil_mode=1,
        strides=[1280] * 2,
    ),
    case("7 x 7", "GlobalAveragePool", image(8, 2048, 7, 7)),
    case("1024 cubed", "MatMul", x(1024, 1024), x(1024, 1024)),
    case("weights", "MatMul", TOKENS, w(768, 768)),
    case("float16 weights", "MatMul", rows(512, 768, **HALF), w(768, 768, **HALF)),
    case("float64", "MatMul", x(512, 512, dtype="float64"), x(512, 512, dtype="float64")),
    case("int32", "MatMul", x(256, 256, dtype="int32"), x(256, 256, dtype="int32")),
    case("one row by an input", "MatMul", x(1, 4096), x(4096, 4000)),
    case("an input by one column", "MatMul", x(50000, 384), x(384, 1)),
    case("4 columns", "MatMul", rows(100_000, 64), w(64, 4)),
    case("a long sum", "MatMul", x(16, 100_000), x(100_000, 17)),
    case("small matrices", "MatMul", Given((20000, 4, 4), free=(0,)), Given((20000, 4, 4), free=(0,))),
    *(case(f"{n} by a transposed input", "Gemm", x(n, 384), x(50000, 384), transB=1) for n in (1, 4)),
    case("uint8", "MatMulInteger", rows(512, 768, dtype="uint8"), lambda rng: random(rng, (768, 768), "int8", 60)),
    case("3 x 3", "Conv", image(1, 64, 56, 56), w(64, 64, 3, 3), pads=[1] * 4),
    case("1 x 1", "Conv", image(1, 256, 56, 56), w(64, 256, 1, 1)),
    case("float16", "Conv", image(1, 64, 56, 56, **HALF), w(64, 64, 3, 3, **HALF), pads=[1] * 4),
    case("RGB stem", "Conv", image(1, 3, 224, 224), w(32, 3, 3, 3), strides=[2, 2], pads=[1] * 4),
    case("to RGB", "Conv", image(1, 32, 256, 256), w(3, 32, 3, 3), pads=[1] * 4),
    *(
        case(f"depthwise {n} x {n}", "Conv", image(1, 96, 56, 56), w(96, 1, n, n), group=96, pads=[n // 2] * 4)
        for n in (3, 7)
    ),
    case("one channel, 255 taps", "Conv", image(1, 1, 160_000), w(1, 1, 255)),
    case("1-D", "Conv", image(1, 512, 3000), w(512, 512, 3), strides=[2]),
    case("3-D", "Conv", image(1, 16, 16, 32, 32), w(32, 16, 3, 3, 3), pads=[1] * 6),
    case("4 x 4, stride 2", "ConvTranspose", image(1, 64, 56, 56), w(64, 32, 4, 4), strides=[2, 2], pads=[1] * 4),
    case(
        "one query, 8,192 keys", "Attention", Given((1, 8, 1, 64), free=()), *[Given((1, 8, 8192, 64), free=(2,))] * 2
    ),
    case("causal, 1,024", "Attention", *[Given((1, 8, 1024, 64), free=(2,))] * 3, is_causal=1),
    case(
        "100 steps",
        "LSTM",
        Given((100, 1, 256), free=(0,)),
        w(1, 1024, 256),
        lambda rng: w(1, 1024, 256)(rng) / 16,
        hidden_size=256,
    ),
]

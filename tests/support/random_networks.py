"""Seeded random ONNX networks, large enough to be tiled and threaded, with sizes that no tile divides."""

import numpy as np
from onnx import TensorProto, helper, numpy_helper


class Network:
    """`x` is the latest tensor and `shape` its shape. Symbolic sizes are named in `symbols`, by axis."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights = [], []

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def start(self, shape, symbols=()):
        self.x, self.shape = "x", tuple(shape)
        self.declared = [f"size{axis}" if axis in symbols else size for axis, size in enumerate(shape)]
        self.feeds = {"x": self.rng.standard_normal(shape).astype(np.float32)}

    def constant(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def weight(self, *shape, fan_in=1):
        return self.constant((self.rng.standard_normal(shape) / np.sqrt(fan_in)).astype(np.float32))

    def node(self, op, *inputs, **attributes):
        self.x = f"t{len(self.nodes)}"
        self.nodes.append(helper.make_node(op, inputs, [self.x], **attributes))
        return self.x

    def model(self):
        graph = helper.make_graph(
            self.nodes,
            "network",
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self.declared)],
            [helper.make_empty_tensor_value_info(self.x)],
            self.weights,
        )
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=10)

    def activation(self):
        x, kind = self.x, self.pick("Relu", "Tanh", "Gelu", "HardSwish", "swish", None)
        if kind == "swish":
            self.node("Mul", x, self.node("Sigmoid", x))
        elif kind:
            self.node(kind, x)

    def window(self, size, stride, dilation=1):
        """The attributes of a window, and the image that it leaves."""
        span = (size - 1) * dilation + 1
        pads = [self.pick(span // 2, span // 2, 0) if min(self.shape[2:]) >= span else span // 2] * 4
        image = [(extent + 2 * pads[0] - span) // stride + 1 for extent in self.shape[2:]]
        return {"kernel_shape": [size] * 2, "strides": [stride] * 2, "pads": pads}, image

    def conv(self, filters, size, stride=1, groups=1, dilation=1):
        attributes, image = self.window(size, stride, dilation)
        depth = self.shape[1] // groups
        weight = self.weight(filters, depth, size, size, fan_in=depth * size * size)
        self.node("Conv", self.x, weight, self.weight(filters), group=groups, dilations=[dilation] * 2, **attributes)
        self.shape = (self.shape[0], filters, *image)

    def image_layer(self):
        before, shape, channels = self.x, self.shape, self.shape[1]
        match self.pick("conv", "conv", "conv", "depthwise", "grouped", "pool", "excite", "norm", "concat"):
            case "conv":
                filters = self.pick(1, 5, 24, 50, 64, 131, channels)
                self.conv(filters, self.pick(1, 1, 3, 3, 5), self.pick(1, 1, 2), dilation=self.pick(1, 1, 1, 2))
            case "depthwise":
                self.conv(channels * self.pick(1, 1, 1, 2), self.pick(3, 3, 5, 7), self.pick(1, 2), channels)
            case "grouped":
                groups = next(g for g in (8, 5, 3, 2, 1) if channels % g == 0)
                self.conv(groups * self.pick(3, 4, 20), self.pick(1, 3), groups=groups)
            case "pool":
                attributes, image = self.window(self.pick(1, 3, 3), self.pick(1, 2))
                self.node(self.pick("MaxPool", "AveragePool"), before, **attributes)
                self.shape = (*shape[:2], *image)
            case "excite":
                self.node("GlobalAveragePool", before)
                self.shape = (*shape[:2], 1, 1)
                self.conv(channels, 1)
                self.node("Mul", before, self.node("Sigmoid", self.x))
                self.shape = shape
            case "norm":
                self.node("Softmax", before, axis=self.pick(1, 2, 3))
            case "concat":
                self.node("Concat", before, self.node("Neg", before), axis=1)
                self.shape = (shape[0], 2 * channels, *shape[2:])
        if self.shape == shape and self.pick(True, False):
            self.node("Add", before, self.x)
        self.activation()

    def dense(self, x, width):
        product = self.node("MatMul", x, self.weight(self.shape[-1], width, fan_in=self.shape[-1]))
        return self.node("Add", product, self.weight(width))

    def sequence_layer(self):
        x, width = self.x, self.shape[-1]
        match self.pick("dense", "dense", "attention", "norm", "centre"):
            case "dense":
                new = self.pick(1, 10, 48, 100, 257, 1100)
                self.dense(x, new)
                self.shape = (*self.shape[:-1], new)
                self.activation()
            case "attention":
                heads, size = self.pick(1, 3, 8), self.pick(4, 26, 32)
                split = self.constant([0, 0, heads, size])
                q, k, v = (
                    self.node("Transpose", self.node("Reshape", self.dense(x, heads * size), split), perm=order)
                    for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
                )
                scores = self.node("Mul", self.node("MatMul", q, k), self.constant(np.float32(size**-0.5)))
                mixed = self.node("MatMul", self.node("Softmax", scores, axis=-1), v)
                self.node("Reshape", self.node("Transpose", mixed, perm=[0, 2, 1, 3]), self.constant([0, 0, -1]))
                self.shape = (*self.shape[:-1], heads * size)
            case "norm":
                self.node("LayerNormalization", x, self.weight(width), self.weight(width), epsilon=1e-2)
            case "centre":
                op, axes = self.pick("ReduceMean", "ReduceMax"), self.pick([-1], [1], [0, 1], [1, 2], [0, 1, 2])
                self.node("Add", x, self.node(op, x, self.constant(axes)))


def random_network(seed):
    """Even seeds give a convolutional network, and odd ones a transformer. A quarter have symbolic sizes."""
    net = Network(seed)
    symbolic = net.pick(True, False, False, False)
    if seed % 2 == 0:
        shape = net.pick(1, 1, 2), net.pick(3, 8, 20, 64), net.pick(7, 14, 29, 40), net.pick(5, 14, 33)
        net.start(shape, net.pick([0], [0, 2, 3]) if symbolic else [])
    else:
        net.start((net.pick(1, 1, 3), net.pick(1, 7, 50, 197), net.pick(9, 64, 300)), [0, 1] if symbolic else [])
    for _ in range(3):
        net.sequence_layer() if seed % 2 else net.image_layer()
    return net.model(), net.feeds

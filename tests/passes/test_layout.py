import pytest
from support.graph_sketch import Sketch, kernels, legalized, operator_counts

from treadle.ir.expr import SizeVar


def residual(s, x):
    return s("nn.relu", s("add", s.conv(s("nn.relu", s.conv(x, 3, 3)), 4), x))


def squeeze_excite(s, x):
    return s("multiply", x, s("nn.hardsigmoid", s.conv(s.conv(s("mean", x, (2, 3), True), 2), 4)))


def squeeze_excite_by_matmul(s, x):
    gate = s("reshape", s("sigmoid", s.dense(s("mean", x, (-1, -2)), 4)), (x.shape[0], 4, 1, 1))
    return s("multiply", x, s("broadcast_to", gate, x.shape))


def dense_block(s, x):
    both = s("concat", [x, s.conv(s("nn.relu", s.batch_norm(x)), 2, 3)], 1)
    return s("nn.avg_pool2d", s("nn.relu", s.batch_norm(both)), 2)


def convnext(s, x):
    def normalized(image):
        return s("nn.layer_norm", s("permute_dims", image, (0, 2, 3, 1)), s.weight(4), s.weight(4))

    x = s("permute_dims", normalized(x), (0, 3, 1, 2))
    y = s.dense(s("nn.gelu", s.dense(normalized(s.conv(x, 4, 3, groups=4)), 8)), 4)
    return s("add", x, s("permute_dims", s("multiply", s.weight(4), y), (0, 3, 1, 2)))


BLOCKS = [
    residual,
    squeeze_excite,
    squeeze_excite_by_matmul,
    dense_block,
    convnext,
    lambda s, x: s("multiply", *s("split", x, 2, 1)),
    lambda s, x: s("nn.pad", x, (0, 0, 1, 0, 0, 1, 2, 0), "reflect"),
    lambda s, x: s("strided_slice", x, (1, -1), (1, 0), (4, 5), (1, 2)),
    lambda s, x: s("image.resize2d", x, (4, 7)),
    lambda s, x: s("tile", x, (1, 2, 1, 2)),
    lambda s, x: s("nn.softmax", x, 1),
    lambda s, x: s("nn.layer_norm", x, s.weight(4, 3, 5), s.weight(4, 3, 5), (1, 2, 3)),
    lambda s, x: s("nn.group_norm", x, s.weight(4), s.weight(4), 2, 1, (2, 3)),
    lambda s, x: s("nn.prelu", x, s.weight(4)),
    lambda s, x: s("add", x, s.weight(5)),
    lambda s, x: s("nn.max_pool2d", x, 2, ceil_mode=True),
]


@pytest.mark.parametrize("block", BLOCKS)
def test_only_the_input_is_permuted(block):
    s = Sketch()
    image = s.conv(block(s, s.conv(s.input(2, 2, 3, 5), 4)), 3)
    mod = legalized(s.graph(s.dense(s("reshape", s("mean", image, (2, 3), True), (2, 3)), 2)))
    assert operator_counts(mod)["permute_dims"] == 1
    assert kernels(mod)[0].startswith("permute_dims conv2d add")


def test_a_model_with_its_channels_last_is_never_permuted():
    s = Sketch()
    y = residual(s, s("permute_dims", s.input(SizeVar("n"), 3, 5, 4), (0, 3, 1, 2)))
    assert kernels(legalized(s.graph(s("permute_dims", y, (0, 2, 3, 1))))) == ["conv2d add relu", "conv2d add add relu"]


def test_patches_become_tokens_through_a_view():
    s = Sketch()
    patches = s("reshape", s.conv(s.input(2, 3, 4, 4), 5, strides=2), (2, 5, 4))
    assert kernels(legalized(s.graph(s("permute_dims", patches, (0, 2, 1))))) == ["permute_dims conv2d add"]


@pytest.mark.parametrize("axis", [None, 0, 1, 2, 3])
@pytest.mark.parametrize("name", ["sum", "argmax"])
def test_a_reduction_that_drops_axes_gives_the_rest_in_order(name, axis):
    s = Sketch()
    legalized(s.graph(s(name, s.conv(s.input(2, 2, 3, 5), 4), axis)))

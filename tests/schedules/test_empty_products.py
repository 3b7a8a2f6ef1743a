"""Products and convolutions of which a fixed size is 0."""

from itertools import product

import numpy as np
import pytest
from support.onnx_models import written

import treadle as td

SIZES = [sizes for sizes in product((0, 3), (0, 1, 8), (0, 8), (0, 16)) if sizes.count(0) == 1]


@pytest.mark.parametrize("batch, rows, depth, columns", SIZES)
def test_a_matmul(batch, rows, depth, columns):
    a, b = np.ones((batch, rows, depth), "float32"), np.ones((batch, depth, columns), "float32")
    weight = np.ones((depth, columns), "float32")
    text = f"(float{list(a.shape)} a, float{list(b.shape)} b) => (y, z) {{ y = MatMul(a, b)  z = MatMul(a, w) }}"
    for result in td.compile(written(text, w=weight))(a, b):
        np.testing.assert_array_equal(result, a @ b, strict=True)


@pytest.mark.parametrize("filters", [(16, 16, 1, 1), (16, 16, 3, 3), (16, 1, 3, 3)])
def test_a_convolution_of_no_images(filters):
    text = f"(float[0, 16, 8, 8] x) => (y) {{ y = Conv<group = {16 // filters[1]}>(x, w) }}"
    model = td.compile(written(text, w=np.ones(filters, "float32")))
    assert model(np.ones((0, 16, 8, 8), "float32")).shape == (0, 16, 9 - filters[2], 9 - filters[2])

"""Running a compiled model on torch's tensors, and comparing it with the module that it came from."""

import torch
from torch.utils._pytree import tree_leaves

from treadle.frontend.torch.tensors import to_array, to_tensor


def run(model, *tensors):
    return [to_tensor(array) for array in tree_leaves(model(*map(to_array, tensors)))]


def assert_matches(model, module, *tensors):
    actual = run(model, *tree_leaves(tensors))
    with torch.no_grad():
        torch.testing.assert_close(actual, tree_leaves(module(*tensors)), atol=1e-5, rtol=1e-4)

"""Run the samples of torch's own OpInfo database through `torch.compile(backend="treadle")`, and count how they end.

Needs torch and `expecttest`. Each result, and with --gradients each gradient, is compared with eager torch's.
The exit status is 1 if any is wrong or fails.
"""

import argparse
import logging
import os
import random
import re
import sys
import tempfile
import warnings
from collections import Counter
from collections.abc import Callable
from enum import StrEnum
from logging.handlers import BufferingHandler
from typing import Any
from unittest import mock

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from treadle.torch_backend import segment

UNDEFINED = re.compile(r"(new_)?empty(_like|_strided|_permuted)?|resize_(as_)?")
"""The operators whose elements may be anything."""
ANY_OF_EQUALS = ("kthvalue", "topk")
"""The operators that may give the index of any of several equal elements. They get integers that all differ."""
TOLERANCES = {torch.float32: {"rtol": 1e-4, "atol": 1e-4}}
"""For other types they are those of `assert_close`."""


class Outcome(StrEnum):
    COMPILED = "compiled"
    NOTHING = "nothing to compile: views, random numbers, or no graph from TorchDynamo"
    IN_TORCH = "left to torch, in part or whole"
    TORCHS_FAULT = "differs or fails with torch's aot_eager backend too"
    WRONG = "wrong"
    FAILED = "failed"


def call(function: Callable[..., Any], sample: Any, gradients: bool) -> Any:
    """On copies, which are returned too, since an operator may change them."""
    arguments = pytree.tree_map_only(torch.Tensor, _copy, (sample.input, sample.args, sample.kwargs))
    torch.manual_seed(0)
    result = function(arguments[0], *arguments[1], **arguments[2])
    tensors = [x for x in pytree.tree_leaves(arguments) if isinstance(x, torch.Tensor)]
    outputs = [x for x in pytree.tree_leaves(sample.output_process_fn_grad(result)) if _has_gradient(x)]
    if not (gradients and outputs):
        return result, tensors
    torch.manual_seed(0)
    seeds = [torch.randn(x.shape, dtype=x.dtype) for x in outputs]
    return result, torch.autograd.grad(outputs, list(filter(_has_gradient, tensors)), seeds, materialize_grads=True)


def _has_gradient(x: Any) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad


def _copy(x: torch.Tensor) -> torch.Tensor:
    """With the same strides, and all that lies around it in its storage."""
    if x.layout != torch.strided or x.is_conj() or x.is_neg():
        return x.detach().clone().requires_grad_(x.requires_grad)
    copy = x.new_empty(0).set_(x.untyped_storage().clone(), x.storage_offset(), x.shape, x.stride())
    return copy.requires_grad_(x.requires_grad)


def compare(op: Any, sample: Any, expected: Any, options: argparse.Namespace, backend: str) -> tuple[Outcome, str]:
    torch.compiler.reset()
    compiled = torch.compile(lambda *args, **kwargs: op.op(*args, **kwargs), backend=backend, dynamic=options.dynamic)
    try:
        actual = call(compiled, sample, options.gradients)
    except Exception as error:
        return Outcome.FAILED, f"{type(error).__name__}: {error}"
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        tolerances = TOLERANCES.get(theirs.dtype.to_real(), {}) if isinstance(theirs, torch.Tensor) else {}
        try:
            torch.testing.assert_close(ours, theirs, equal_nan=True, **tolerances)
        except AssertionError as error:
            return Outcome.WRONG, str(error)
    return Outcome.COMPILED, ""


def run(op: Any, sample: Any, options: argparse.Namespace) -> tuple[Outcome, str] | None:
    """How a sample ends, and why if it is not compiled. None if eager torch refuses it."""
    try:
        expected = call(op.op, sample, options.gradients)
    except Exception:
        return None
    logger, log = logging.getLogger("treadle"), BufferingHandler(sys.maxsize)
    with (
        mock.patch.object(logger, "handlers", [log]),
        mock.patch.object(segment, "compile", wraps=segment.compile) as spy,
    ):
        outcome, reason = compare(op, sample, expected, options, "treadle")
    if outcome is not Outcome.COMPILED:
        is_torchs = compare(op, sample, expected, options, "aot_eager")[0] is outcome
        return Outcome.TORCHS_FAULT if is_torchs else outcome, reason
    if log.buffer:
        return Outcome.IN_TORCH, log.buffer[0].getMessage()
    return Outcome.COMPILED if spy.called else Outcome.NOTHING, ""


def samples_of(op: Any, options: argparse.Namespace) -> list[Any]:
    dtype = getattr(torch, options.dtype)
    if not op.supports_dtype(dtype, "cpu") or UNDEFINED.fullmatch(op.name):
        return []
    if options.gradients and not op.supports_autograd:
        return []
    found = list(op.sample_inputs("cpu", dtype, requires_grad=options.gradients))
    for sample in found if op.name in ANY_OF_EQUALS and not dtype.is_floating_point else ():
        sample.input = torch.randperm(sample.input.numel()).to(dtype).view(sample.input.shape)
    return random.Random(f"{op.full_name} {options.seed}").sample(found, min(options.samples, len(found)))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", metavar="PATTERN", help="run only the operators whose names match one")
    parser.add_argument("--samples", type=int, default=3, help="of each operator, at most (default: %(default)s)")
    parser.add_argument("--seed", type=int, default=0, help="which chooses them")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--dynamic", action="store_true", help="compile for symbolic sizes")
    parser.add_argument("--verbose", "-v", action="store_true", help="say what is left to torch, too")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    counts: Counter[Outcome] = Counter()
    with tempfile.TemporaryDirectory() as os.environ["TREADLE_CACHE_DIR"]:
        for op in (op for op in op_db if re.search("|".join(options.patterns), op.full_name)):
            for outcome, reason in filter(None, (run(op, sample, options) for sample in samples_of(op, options))):
                counts[outcome] += 1
                if reason and (options.verbose or outcome is not Outcome.IN_TORCH):
                    print(f"{op.full_name}: {outcome}: {' '.join(reason.split())[:300]}", flush=True)
    if not counts:
        parser.error("no operator has such a name and such samples")
    for outcome in Outcome:
        print(f"{counts[outcome]:5} {counts[outcome] / counts.total():6.1%}  {outcome}")
    print(f"{counts.total():5} samples")
    return int(counts[Outcome.WRONG] + counts[Outcome.FAILED] > 0)


if __name__ == "__main__":
    sys.exit(main())

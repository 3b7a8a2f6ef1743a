"""Mutated script. What is accepted must print and parse back, and compile to what the interpreter computes."""

import re
from collections import Counter
from random import Random
from unittest.mock import patch

import numpy as np
from support.native_runs import guarded
from support.random_schedules import check_sequence

import treadle as td
from fuzz.graphs import grow, random_model
from fuzz.mutation import mutated_text, showing

_WORDS = (
    *(
        "None",
        "()",
        "[]",
        "True",
        "T",
        "R",
        '"float16"',
        '"bool"',
        '"int8"',
        '""',
        "0.5",
        "1e999",
        "'\\0'",
        "[$]",
        "-$",
    ),
    *("T.parallel", "T.vectorized", "T.unroll", "T.max($, 1)", "T.abs($)", "$[0]", "($, $)", "($ - 1)", "($ * $)"),
)
_MUTANTS, _MOST_COMPILED = 30, 3


def _result(run, parameters):
    """None if an index is out of range, or a requirement fails."""
    rng = np.random.default_rng(0)
    shapes = [[3 if size.vars else int(size) for size in each.shape] for each in parameters]
    arrays = [guarded(rng.integers(0, 3, shape).astype(each.dtype)) for shape, each in zip(shapes, parameters)]
    try:
        results = run(*arrays)
    except td.InputError:
        return None
    return arrays if results is None else list(results) if isinstance(results, tuple) else [results]


def _noise(shape, dtype):
    return np.asarray(np.random.default_rng(1).integers(-99, 99, shape)).astype(dtype)


def _compare(program, parameters, native):
    wanted = _result(lambda *arrays: td.interpret(program, *arrays), parameters)
    with patch("treadle.interpreter.sequential.undefined", _noise):
        again = _result(lambda *arrays: td.interpret(program, *arrays), parameters)
    found = _result(native, parameters)
    if wanted is None or again is None or not all(map(np.array_equal, wanted, again)):
        return "undefined, and no crash"
    assert found is not None, "only the compiled code refuses the call"
    for actual, expected in zip(found, wanted, strict=True):
        np.testing.assert_allclose(actual, expected, *[2e-2 if expected.dtype == "float16" else 1e-3] * 2, strict=True)
    return "right"


def _outcome(text, compiles):
    try:
        program = td.parse(text)
        td.verify(program)
    except td.TreadleError:
        return "refused"
    assert td.structural_equal(td.parse(program.script()), program), "it does not print as what it is"
    if not compiles:
        return "accepted"
    try:
        is_kernel = isinstance(program, td.PrimFunc)
        native = td.build(program, threads=2) if is_kernel else td.compile(program, threads=2)
    except td.TreadleError:
        return "refused by the compiler"
    if re.search(r"while|(?<![\w.])\d{4,}(?![\w.])", text):  # it may rightly take for ever
        return "compiled"
    if is_kernel:
        return _compare(program, program.buffers, native)
    return _compare(program, program["main"].params, native)


def check(seed):
    random = Random(seed)
    if seed % 3:
        original = check_sequence(seed, Counter(), Counter(), native=False, thorough=False).mod["main"]
    else:
        original = td.from_onnx(random_model(*grow(seed, most_moves=4, kinds=["tiny"])))
    texts, compiled = {(text := original.script())}, 0
    for _ in range(_MUTANTS):
        if (mutant := mutated_text(random, text, _WORDS)) not in texts:
            texts.add(mutant)
            with showing(mutant):
                outcome = _outcome(mutant, compiled < (_MOST_COMPILED if seed % 3 else 1))
            compiled += outcome != "refused"
            text = text if outcome.startswith("refused") else mutant
            yield outcome

"""`dot_bytes` and `dot_shorts` are exact on every target, whatever can be proved of their operands."""

import numpy as np
import pytest
from support.c_programs import needs
from support.emulated_x86 import runnable

import treadle as td
from treadle import te
from treadle.script import T

WORDS, ROWS, COLUMNS = 9, 3, 48


def tiled(dot, mask, lanes):
    a, b = te.placeholder((WORDS, COLUMNS), "uint32", "a"), te.placeholder((ROWS, WORDS), "uint32", "b")
    c = te.compute(
        (ROWS, COLUMNS),
        lambda i, j: dot(*(a[k, j] & mask for k in range(WORDS)), *(b[i, k] for k in range(WORDS))),
        "c",
    )
    sch = td.Schedule(te.create_prim_func([a, b, c]))
    row, column = sch.get_loops("c")
    panel, lane = sch.split(column, [None, lanes])
    sch.reorder(panel, row, lane)
    sch.unroll(row)
    sch.vectorize(lane)
    return sch.mod["main"]


def assert_exact(run, types, mask):
    """The first columns and rows are the extremes, where a sum that is one term too long overflows."""
    rng = np.random.default_rng(mask)
    a, b = (rng.integers(0, 2**32, shape, "uint32") for shape in ((WORDS, COLUMNS), (ROWS, WORDS)))
    a[:, 0], a[:, 1] = 0xFFFFFFFF, 0x80008000
    b[0], b[1] = (0x80808080, 0x7F7F7F7F) if types[1] == "int8" else (0x80008000, 0x7FFF7FFF)
    result = np.zeros((ROWS, COLUMNS), "int32")
    run(a, b, result)
    first, second = (a & mask).T.copy().view(types[0]), b.view(types[1])
    np.testing.assert_array_equal(result, (second.astype("int64") @ first.T).astype("int32"))


MASKS = [0x0F0F0F0F, 0x1F1F1F1F, 0x3F3F3F3F, 0x7F7F7F7F, 0x80808080, 0x00FF00FF, 0x81808180, 0xFFFFFFFF]


@pytest.mark.parametrize("mask", MASKS, ids=hex)
def test_narrow_sums_never_overflow(mask):
    with runnable("avx2") as target:
        function = td.build(tiled(T.dot_bytes, mask, 16), target)
        assert "vpmaddubsw" in function.source("asm")
        assert_exact(function, ("uint8", "int8"), mask)


def test_nibbles_take_one_widening_for_eight_words():
    text = td.build(tiled(T.dot_bytes, MASKS[0], 8), "cpu --isa=avx2").source("asm")
    assert (text.count("vpmaddubsw"), text.count("vpmaddwd")) == (ROWS * WORDS, ROWS * 2)


@pytest.mark.parametrize(
    ("name", "lanes"), [("sse2", 4), ("avx2", 3), ("avx2", 16), ("avxvnni", 16), ("avx512", 16), ("vnni", 48)]
)
@pytest.mark.parametrize(("dot", "types"), [(T.dot_bytes, ("uint8", "int8")), (T.dot_shorts, ("int16", "int16"))])
def test_on_each_instruction_set(name, lanes, dot, types):
    with runnable(name) as target:
        assert_exact(td.build(tiled(dot, MASKS[-1], lanes), target), types, MASKS[-1])


@needs("gcc")
@pytest.mark.parametrize(("dot", "types"), [(T.dot_bytes, ("uint8", "int8")), (T.dot_shorts, ("int16", "int16"))])
def test_in_c_and_in_the_interpreter(dot, types):
    func = td.parse(tiled(dot, MASKS[-1], 16).script())
    assert_exact(td.build(func, "c"), types, MASKS[-1])
    assert_exact(lambda *arrays: td.interpret(func, *arrays), types, MASKS[-1])


def test_operands_must_be_pairs_of_words():
    with pytest.raises(td.ScriptError, match="uint32"):
        T.dot_bytes(T.uint32(1))

"""Indices that wrap, sums with no terms and the like: compiled, scheduled and interpreted, against Python."""

import textwrap

import numpy as np
import pytest
from support.c_programs import needs

import treadle as td
from treadle import ops, te

TARGETS = ["cpu", pytest.param("c", marks=needs("gcc"))]

KERNEL = """
@T.prim_func
def main(b: T.handle, s: T.int64, e: T.int64):
    n = T.int64()
    B = T.match_buffer(b, (n,), "int64")
    for i in range({first}, {end}):
        with T.block("B"):
            v = T.axis.spatial(({first}, {end}), i)
            B[v - {first}] = {value}
"""
VALUES = [
    "v * 5 % 5",
    "v * 6 // 3",
    "T.if_then_else(v * 4 > v, 1, 0)",
    "T.min(v * 2, v)",
    "(v * 8 + 3) // 4 % 2 + T.max(v * v, 0)",
    "v * v * 2654435761 % 1000",
    "T.if_then_else((v << 2) + 1 > v << 2, 1, 0) + T.if_then_else(v + v < 0, 2, 0)",
]


class Wrapping(int):
    def _wrapped(operation):
        return lambda a, b: Wrapping((operation(int(a), int(b)) + 2**63) % 2**64 - 2**63)

    __add__, __mul__, __lshift__ = map(_wrapped, (int.__add__, int.__mul__, int.__lshift__))
    __floordiv__, __mod__ = map(_wrapped, (int.__floordiv__, int.__mod__))
    min, max, if_then_else = min, max, lambda condition, a, b: Wrapping(a if condition else b)


def ways_to_run(func, target):
    sch = td.Schedule(func)
    sch.split(sch.get_loops(sch.get_child_blocks("root")[0])[-1], [None, 4])
    reparsed = td.parse(sch.mod["main"].script())
    return [lambda *args: td.interpret(func, *args), td.build(func, target), td.build(reparsed, target)]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    "first, end, start",
    [
        (2**62, 2**62 + 7, 2**62),
        (-(2**62), 7 - 2**62, -(2**62)),
        (70_000, 70_007, 70_000),
        ("s", "s + 7", 2**62),
        ("s", "e", 2**62),
    ],
)
def test_arithmetic_on_a_loops_variable_wraps(first, end, start, target):
    for value in VALUES if target == "cpu" else VALUES[::5]:
        wanted = [eval(value, {"v": Wrapping(start + step), "T": Wrapping}) for step in range(7)]
        for run in ways_to_run(td.parse(KERNEL.format(first=first, end=end, value=value)), target):
            run(result := np.zeros(7, "int64"), start, start + 7)
            assert result.tolist() == wanted, value


@pytest.mark.parametrize("target", TARGETS)
def test_a_hash_of_a_symbolic_range_stays_inside_its_table(target):
    n, table = te.var("n"), te.placeholder((1000,), "int64")
    hashed = te.compute((n,), lambda i: table[i * i * 2654435761 % 1000])
    td.build(te.create_prim_func([table, hashed]), target)(np.arange(1000), result := np.empty(100_000, "int64"))
    assert np.array_equal(result, np.arange(100_000) ** 2 * 2654435761 % 1000)


def test_the_largest_integer_can_be_a_limit():
    func = td.parse(KERNEL.format(first=0, end="T.min(n, e)", value="T.if_then_else(v <= e, 1, 0)"))
    for run in ways_to_run(func, "cpu"):
        run(result := np.zeros(5, "int64"), 0, 2**63 - 1)
        assert result.all()


def test_ordinary_kernels_are_left_as_they_are():
    n, h, w = map(te.var, "nhw")
    x, kernel = te.placeholder((n, 8, h, w)), te.placeholder((4, 8, 3, 3))
    for y in (ops.conv2d(x, kernel, strides=2, padding=1), ops.reshape(x, (n * w, h, 8)), ops.softmax(x)):
        sch = td.Schedule(func := te.create_prim_func([x, kernel, y]))
        sch.get_child_blocks("root")
        assert sch.mod["main"] is func
        td.schedules.apply(sch, "cpu")
        assert "uint64(1)" not in sch.mod.script() and 'Cast("int64"' not in td.lower(sch.mod["main"]).script()


SUMS = """
@T.prim_func
def main(a: T.handle, P: T.Buffer((5,), "int64"), S: T.Buffer((4,), "int64")):
    n = T.int64()
    A = T.match_buffer(a, (n,), "int64")
    for i in range(4):
        {before}
        for k in range({count}):
            with T.block("S"):
                vi, vk = T.axis.remap("SR", [i, k])
                with T.init():
                    S[vi] = 100
                S[vi] += A[{start} + vk]
"""
STARTS = np.array([0, 2, 2, 3, 3])


@pytest.mark.parametrize(
    "before, count, start, wanted",
    [
        ("", "i", 0, [100, 101, 103, 106]),
        ("", "0", 0, [100] * 4),
        ("length = P[i + 1] - P[i]", "length", "P[vi]", [103, 100, 103, 100]),
    ],
)
def test_a_sum_with_no_terms_is_its_init(before, count, start, wanted):
    func = td.parse(SUMS.format(before=before, count=count, start=start))
    sch = td.Schedule(func)
    sch.parallel(sch.get_loops("S")[0])
    runs = [*ways_to_run(func, "cpu"), td.build(sch.mod)]
    if not before:
        sch.decompose_reduction("S", sch.get_loops("S")[1])
        runs.append(td.build(sch.mod))
    for run in runs:
        run(np.array([1, 2, 3]), STARTS, result := np.full(4, -1))
        assert result.tolist() == wanted


def test_a_sum_whose_range_is_read_from_memory_may_be_empty():
    func = td.parse(SUMS.format(before="", count="P[i + 1] - P[i]", start="P[vi]"))
    for run in (td.build(func), lambda *args: td.interpret(func, *args)):
        run(np.array([1, 2, 3]), STARTS, result := np.full(4, -1))
        assert result.tolist() == [103, 100, 103, 100]


def test_a_symbolic_size_of_zero_is_refused_under_any_schedule():
    func = td.parse(SUMS.format(before="", count="n", start=0))
    sch = td.Schedule(func)
    sch.reverse_compute_at(sch.cache_write("S", 0, "local"), sch.get_loops("S")[0])
    sch.decompose_reduction("S", sch.get_loops("S")[1])
    for run in (*ways_to_run(func, "cpu"), td.build(sch.mod)):
        run(np.array([1, 2]), STARTS, result := np.full(4, -1))
        assert result.tolist() == [103] * 4
        with pytest.raises(td.InputError, match="reduced over is 0"):
            run(np.zeros(0, "int64"), STARTS, result)


def on_four_numbers(body):
    func = td.parse('@T.prim_func\ndef main(A: T.Buffer((4,), "int64")):\n' + textwrap.indent(body, "    "))
    td.build(func)(result := np.array([1, 2, 3, 4]))
    return result.tolist()


@pytest.mark.parametrize(
    "body",
    [
        "pair = (A[0], A[1])\nA[0] = pair[1]\nA[1] = pair[0]",
        "old = [[A[0] * 2], 5]\nfor i in range(4):\n    A[i] = old[0][0] + old[1]",
        "for i in range(3):\n    ends = [A[i], A[i + 1]]\n    A[i] = ends[0] + ends[1]",
        "A[0] = (A[0] + 4096) ** 2\nA[1] = A[2] ** (A[3] * 8)",
    ],
)
def test_script_means_what_python_does(body):
    exec(body, {"A": (wanted := [1, 2, 3, 4])})
    assert on_four_numbers(body) == wanted


@pytest.mark.parametrize("layout", ["strides=(0, 1)", "strides=(1, 1)", "strides=(-2, 1)", "elem_offset=-(10**8)"])
def test_a_temporary_has_a_place_for_each_element(layout):
    body = 'B = T.alloc_buffer((2, 2), "int64", {})\nfor i in range(4):\n    B[i // 2, i % 2] = A[i]\nA[0] = B[1, 0]'
    assert on_four_numbers(body.format("strides=(1, 3), elem_offset=5")) == [3, 2, 3, 4]
    with pytest.raises(td.ScriptError, match="leave them out"):
        on_four_numbers(body.format(layout))

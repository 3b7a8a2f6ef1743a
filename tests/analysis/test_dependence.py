"""Dependence and coverage, against enumerating every iteration."""

import itertools
from random import Random

import pytest
from support.schedule_programs import PROGRAMS, program

from treadle.analysis.accesses import Footprint, footprint, written_buffers
from treadle.analysis.coverage import covers_buffer, private_depth
from treadle.analysis.dependence import dependences
from treadle.analysis.structure import accumulation, contraction
from treadle.ir.visit import blocks_in

POINTS = list(itertools.product(range(3), range(4)))
INDICES = {
    "i": lambda i, j: i,
    "j": lambda i, j: j,
    "1": lambda i, j: 1,
    "i + 1": lambda i, j: i + 1,
    "j + 2": lambda i, j: j + 2,
    "3 - j": lambda i, j: 3 - j,
    "i + j": lambda i, j: i + j,
    "i * 4 + j": lambda i, j: i * 4 + j,
    "i * 3 + j": lambda i, j: i * 3 + j,
    "j * 3 - i + 2": lambda i, j: j * 3 - i + 2,
    "j // 2": lambda i, j: j // 2,
    "j % 2": lambda i, j: j % 2,
    "(i * 4 + j) // 3": lambda i, j: (i * 4 + j) // 3,
    "(i * 4 + j) % 3": lambda i, j: (i * 4 + j) % 3,
    "(i * 2 + j) // 3 * 3 + (i * 2 + j) % 3": lambda i, j: i * 2 + j,
    "j % 2 * 2 + j // 2": lambda i, j: j % 2 * 2 + j // 2,
    "(i + j) % 4": lambda i, j: (i + j) % 4,
}


def element(indices, point):
    return [INDICES[index](*point) for index in indices]


def test_every_real_dependence_is_reported_with_its_distance():
    random, independent = Random(0), 0
    for _ in range(400):
        write = random.choices(list(INDICES), k=2)
        read = [random.choice([index, index, *random.choices(list(INDICES))]) for index in write]
        func = program("A[16, 16]", "", f"for i, j in T.grid(3, 4): A[{', '.join(write)}] = A[{', '.join(read)}]")
        reported = list(dependences(func, [func.body[0], func.body[0].body[0]]))
        independent += not reported
        for (p, q), other in itertools.product(itertools.permutations(POINTS, 2), (write, read)):
            if element(write, p) == element(other, q):
                fits = (all(d in (None, b - a) for d, a, b in zip(each.distances, p, q)) for each in reported)
                assert any(fits), func
    assert independent > 50


@pytest.mark.parametrize(("index", "size"), list(itertools.product(INDICES, (4, 12))))
def test_coverage_is_claimed_only_if_true(index, size):
    func = program(f"A[{size}]", "", f"for i, j in T.grid(3, 4): A[{index}] = 0")
    claimed = covers_buffer(func.body, func.buffers[0], write=True)
    assert not claimed or {INDICES[index](*point) for point in POINTS} >= set(range(size))
    assert claimed or (index, size) not in [("j", 4), ("3 - j", 4), ("i * 4 + j", 12)]


@pytest.mark.parametrize(
    ("body", "depth"),
    [
        ("B[j] = A[i]; A[i] = B[j]", 2),
        ("B[j] = A[i]; A[i] = B[0]", 1),
        ("B[j] = A[i]; A[i] = B[3 - j]", 0),
        ("A[i] = B[j]; B[j] = A[i]", 0),
    ],
)
def test_how_far_in_a_buffer_can_live(body, depth):
    func = program("A[3]", "B[4]", f"for i, j in T.grid(3, 4): {body}")
    assert private_depth(footprint(func), func.body[0].buffer) == depth


def test_views_count_as_their_sources():
    body = program(*PROGRAMS["views"]).body
    assert {access.buffer.name for access in Footprint(body).accesses if not access.is_write} == {"A", "B", "D"}
    assert [buffer.name for buffer in written_buffers(body)] == ["B", "D"]


@pytest.mark.parametrize(
    ("value", "op"),
    [
        ("S[0] + A[vk]", "+"),
        ("A[vk] + S[0] - 1", "+"),
        ("T.max(A[vk], S[0])", "max"),
        ("T.if_then_else(vk > 0, S[0] * A[vk], S[0])", "*"),
        ("A[vk] - S[0]", None),
        ("S[0] * 2 + A[vk]", None),
        ("S[0] + S[0]", None),
        ("T.if_then_else(S[0] > 0, S[0] + A[vk], S[0])", None),
    ],
)
def test_which_updates_may_be_reordered(value, op):
    found = accumulation(*blocks_in(program("A[4] S[1]", "", f"block S(k: 4) R: S[0] = {value}").body))
    assert (found and found.op) == op


def test_a_convolution_is_a_contraction():
    found = contraction(blocks_in(program(*PROGRAMS["convolution"]).body)[1])
    kinds = found.batch, found.rows, found.columns, found.reduction
    assert [[axis.var.name for axis in axes] for axes in kinds] == [[], ["vo"], ["vx"], ["vc", "vr"]]

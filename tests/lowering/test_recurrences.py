"""Loops that read what they have just written, against Python's own run of the same text."""

import textwrap

import numpy as np
import pytest

import treadle as td

LOOPS = {
    "a filter": "for i in range(1, n):\n    A[i] = A[i - 1] * 3 % 7 + B[i]",
    "of second order": "for i in range(2, n):\n    A[i] = (A[i - 1] - A[i - 2] + B[i]) % 11",
    "with a gap": "for i in range(4, n):\n    A[i] = A[i - 4] + B[i]",
    "backwards": "for i in range(1, n):\n    A[n - 1 - i] = A[n - i] + A[n - 1 - i]",
    "guarded": "for i in range(n):\n    A[i] = (A[i - 1] if i > 0 else 9) + B[i]",
    "written twice": "for i in range(1, n):\n    A[i] = A[i - 1] + 1\n    A[i] = A[i] + A[i - 1] % 3",
    "two arrays": "for i in range(1, n):\n    A[i] = B[i - 1] + 1\n    B[i] = A[i - 1] + A[i] % 2",
    "branching": "for i in range(1, n):\n    if B[i] > 2:\n        A[i] = 0\n    else:\n        A[i] = A[i - 1] + 1",
}
LOOKALIKES = {
    "begun in a branch": "for i in range(n):\n    if i > 0:\n        A[i] = A[i - 1] + B[i]\n"
    "    else:\n        A[i] = 9",
    "not always written": "for i in range(1, n):\n    if B[i] > 2:\n        A[i] = A[i - 1] + 1",
    "written elsewhere too": "for i in range(1, n):\n    A[i] = A[i - 1] + 1\n    A[B[i] % n] = 5",
    "written twice in a row": "for i in range(2, n):\n    A[i // 2] = A[i // 2 - 1] + B[i]",
    "between the writes": "for i in range(1, n // 2):\n    A[2 * i] = A[2 * i - 1] + B[i]",
}


@pytest.mark.parametrize("name", [*LOOPS, *LOOKALIKES])
def test_a_recurrence_keeps_its_answer(name):
    text = (LOOPS | LOOKALIKES)[name]
    head = '@T.prim_func\ndef f(A: T.Buffer(("n",), "int64"), B: T.Buffer(("n",), "int64")):\n    n = A.shape[0]\n'
    func = td.parse(head + textwrap.indent(text, "    "))
    built = td.build(func)
    assert ("A_held" in td.lower(func).script()) == (name in LOOPS)
    for n in (0, 1, 2, 5, 40):
        got = np.random.default_rng(n).integers(0, 5, (2, n))
        want = got.copy()
        exec(text, {"n": n, "A": want[0], "B": want[1]})
        built(*got)
        assert np.array_equal(got, want)

"""Script as editors save it."""

import os
import runpy
import textwrap

import pytest

import treadle as td

TEXT = """\
from treadle.script import T

@T.prim_func
def fill(A: T.Buffer((4,), "int32")):

    for i in range(4):
        A[i] = 7
"""


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_byte_order_mark_and_the_ends_of_lines_do_not_matter(tmp_path, mark, newline):
    expected = td.parse(TEXT)
    for text in (TEXT, textwrap.indent(TEXT, "    ")):
        assert td.structural_equal(td.parse(mark + text.replace("\n", newline)), expected)
    (path := tmp_path / "kernel.py").write_text(mark + TEXT, "utf-8", newline=newline)
    assert td.structural_equal(runpy.run_path(str(path))["fill"], expected)


def test_an_edit_is_seen_though_the_size_and_the_time_are_the_same(tmp_path):
    for value in "78":
        (path := tmp_path / "kernel.py").write_text(TEXT.replace("7", value))
        os.utime(path, (0, 0))
        assert f"T.int32({value})" in runpy.run_path(str(path))["fill"].script()

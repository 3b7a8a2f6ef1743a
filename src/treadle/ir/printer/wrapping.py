"""Breaking the printer's long lines, at brackets, at commas and before the operators that bind least tightly.

A break replaces a space or lies beside a bracket, so the syntax tree stays the same.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from treadle.ir.printer.expressions import PRECEDENCE
from treadle.ir.printer.lines import INDENT

WIDTH = 120
_LEAST_ROOM = 40
"""Continuation lines are indented no further than leaves this many columns. A statement has at least twice as many."""
_DEEPEST_TO_PARENTHESIZE = 100
"""Python reads at most 200 brackets inside each other, so a statement that is anywhere near gets no extra pair."""

_COMMA = -1
_TOKEN = re.compile(
    rf"""
      "(?:[^"\\]|\\.)*+"? | '(?:[^'\\]|\\.)*+'?
    | (?P<open>[(\[{{]) | (?P<close>[)\]}}])
    | (?P<comma>,\ )
    | \ (?P<operator>{"|".join(re.escape(op) for op in PRECEDENCE if op not in ("not", "neg"))})(?=\ )
    | (?P<delimiter>^(?:if|elif|while|for|assert)\  | \ (?:=|in|->)\  | :\  | :$)
    """,
    re.VERBOSE,
)
_HUGGED = re.compile(r"\{|\w+ := ")
"""A lone dict or named part breaks at its own bracket, and not also at the one around it."""


class _Space(NamedTuple):
    """The space after a comma or before an operator."""

    position: int
    precedence: int


class _Group(NamedTuple):
    """The text between two brackets. An implied group is a clause, which gets parentheses only if it is broken."""

    start: int
    end: int
    marks: list[_Space | _Group]
    is_implied: bool = False


def wrap_lines(lines: Iterable[str]) -> Iterator[str]:
    """Each line is a statement or its header, or else the carets under one, which come to span all of its lines."""
    wrapped: list[str] = []
    for line in lines:
        text = line.lstrip()
        margin = len(line) - len(text)
        if text.startswith("^"):
            wrapped = [line[:margin].ljust(max(map(len, wrapped)), "^")]
        elif len(line) > WIDTH:
            wrapped = _Layout(text, margin).statement()
        else:
            wrapped = [line]
        yield from wrapped


def _groups(text: str) -> list[_Group]:
    """The outermost groups of a statement."""
    groups: list[_Group] = []
    marks: list[_Space | _Group] = []
    around: list[tuple[int, list[_Space | _Group]]] = []
    start = depth = 0

    def end_clause(end: int) -> None:
        is_breakable = text.startswith(('"', "'"), start) or any(isinstance(mark, _Space) for mark in marks)
        if is_breakable and depth <= _DEEPEST_TO_PARENTHESIZE:
            groups.append(_Group(start, end, marks, is_implied=True))
        else:
            groups.extend(mark for mark in marks if isinstance(mark, _Group))

    for token in _TOKEN.finditer(text):
        kind = token.lastgroup
        if kind == "open":
            around.append((token.end(), marks))
            marks, depth = [], max(depth, len(around))
        elif kind == "close" and around:
            opened, outer = around.pop()
            if len(marks) == 1 and isinstance(marks[0], _Group) and _HUGGED.match(text, opened):
                outer += marks
            elif opened < token.start():
                outer.append(_Group(opened, token.start(), marks))
            marks = outer
        elif not around and (kind == "delimiter" or (kind == "comma" and text.startswith("assert "))):
            end_clause(token.start())
            marks, start, depth = [], token.end(), 0
        elif kind == "comma":
            marks.append(_Space(token.end() - 1, _COMMA))
        elif kind == "operator":
            marks.append(_Space(token.start(), PRECEDENCE[token["operator"]]))
    end_clause(len(text))
    return groups


class _Layout:
    """Fills lines with one statement's text. A span's `tail` counts what must follow it on the same line."""

    def __init__(self, text: str, margin: int) -> None:
        self._text, self._width = text, max(WIDTH, margin + 2 * _LEAST_ROOM)
        self._lines, self._indent = [" " * margin], margin

    def statement(self) -> list[str]:
        self._term(0, len(self._text), _groups(self._text), 0)
        return self._lines

    def _fits(self, length: int) -> bool:
        return len(self._lines[-1]) + length <= self._width

    def _margin(self, indent: int) -> int:
        return min(indent, self._width - _LEAST_ROOM)

    def _new_line(self, indent: int) -> None:
        self._lines.append(" " * self._margin(indent))
        self._indent = indent

    def _term(self, start: int, end: int, groups: list[_Group], tail: int) -> None:
        """Text that breaks only inside its groups. Each stays whole if the line fits as far as the next."""
        stops = [*(group.start + group.is_implied for group in groups[1:]), end + tail]
        for group, stop in zip(groups, stops):
            if self._fits(stop - start):
                self._lines[-1] += self._text[start : group.end]
            else:
                indent = self._indent
                self._lines[-1] += self._text[start : group.start] + ("(" if group.is_implied else "")
                self._new_line(indent + len(INDENT))
                self._chain(group.start, group.end, group.marks, 0, self._indent)
                self._new_line(indent)
                self._lines[-1] += ")" if group.is_implied else ""
            start = group.end
        self._lines[-1] += self._text[start:end]

    def _chain(self, start: int, end: int, marks: list[_Space | _Group], tail: int, indent: int) -> None:
        """Text that breaks between its items, onto lines that have this indent."""
        precedence = min((mark.precedence for mark in marks if isinstance(mark, _Space)), default=_COMMA)
        may_share_line = True
        for first, last, inner in _items(start, end, marks, precedence):
            groups = [mark for mark in inner if isinstance(mark, _Group)]
            is_term, after = len(groups) == len(inner), tail if last == end else 0
            length = last - first + after
            # An operand too long for any line opens its bracket on this one, and the next operand follows its close.
            hangs = is_term and precedence != _COMMA
            if hangs and groups and self._margin(indent) + length > self._width:
                length = groups[0].start - first
            if first > start and may_share_line and self._fits(1 + length):
                self._lines[-1] += " "
            elif first > start:
                self._new_line(indent)
            may_share_line = hangs or self._fits(length)
            if is_term:
                self._term(first, last, groups, after)
            elif self._fits(length):
                self._lines[-1] += self._text[first:last]
            else:
                self._chain(first, last, inner, after, indent + len(INDENT))


def _items(
    start: int, end: int, marks: list[_Space | _Group], precedence: int
) -> Iterator[tuple[int, int, list[_Space | _Group]]]:
    """The spans between the spaces of this precedence, each with its own marks."""
    inner: list[_Space | _Group] = []
    for mark in marks:
        if isinstance(mark, _Space) and mark.precedence == precedence:
            yield start, mark.position, inner
            start, inner = mark.position + 1, []
        else:
            inner.append(mark)
    yield start, end, inner

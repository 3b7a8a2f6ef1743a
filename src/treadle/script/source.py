"""The text that is parsed, and errors that point into it."""

from __future__ import annotations

import ast
import re
import warnings

from treadle.errors import ScriptError, TreadleError

MAX_CHARACTERS = 16_000_000
_WIDEST_EXCERPT = 160


class LocatedError(ScriptError):
    """An error that already says where it is."""


class Source:
    """A file's text and syntax tree."""

    def __init__(self, text: str, filename: str) -> None:
        if len(text) > MAX_CHARACTERS:
            raise ScriptError(f"{filename} has {len(text):,} characters, and the limit is {MAX_CHARACTERS:,}")
        self.text, self.filename = text, filename
        try:
            with warnings.catch_warnings(action="ignore"):
                self.tree = ast.parse(text, filename)
        except SyntaxError as error:
            column = max((error.offset or 1) - 1, 0)
            raise self._error(error.lineno or 1, column, column + 1, error.msg) from None
        except (RecursionError, MemoryError):  # how CPython's parser reports its own stack limits
            raise ScriptError(f"{filename} is nested too deeply; split the longest expression") from None
        except ValueError as error:
            raise ScriptError(f"{filename} is not text: {error}") from None

    def error(self, node: ast.stmt | ast.expr | ast.arg, problem: str | Exception) -> ScriptError:
        """An error that underlines the first line of `node`."""
        if isinstance(problem, LocatedError):
            return problem
        if isinstance(problem, RecursionError):
            problem = "this is nested too deeply"
        elif isinstance(problem, Exception) and not isinstance(problem, TreadleError):
            problem = f"{type(problem).__name__}: {problem}"
        line = self._line(node.lineno).encode()  # the tree counts columns in bytes
        stop = node.end_col_offset if node.end_lineno == node.lineno else None
        start, end = (len(line[:offset].decode(errors="ignore")) for offset in (node.col_offset, stop))
        return self._error(node.lineno, start, end, str(problem))

    def _line(self, number: int) -> str:
        lines = re.split(r"\r\n?|\n", self.text, maxsplit=number)
        return lines[number - 1] if number <= len(lines) else ""

    def _error(self, number: int, start: int, end: int, message: str) -> ScriptError:
        line = self._line(number)
        left = min(start, max(len(line) - len(line.lstrip()), start - _WIDEST_EXCERPT // 2))
        excerpt = line[left : left + _WIDEST_EXCERPT]
        carets = " " * (start - left) + "^" * max(min(end - left, len(excerpt)) - (start - left), 1)
        return LocatedError(f"{self.filename}:{number}: {message}\n    {excerpt}\n    {carets}")

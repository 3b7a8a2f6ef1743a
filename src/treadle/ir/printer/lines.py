"""What printing a kernel and printing a graph share: indented lines, and assertions."""

from collections.abc import Iterator
from contextlib import contextmanager

from treadle.ir.printer.expressions import ExprPrinter
from treadle.ir.printer.literals import quote, tuple_of
from treadle.ir.stmt import Assert

INDENT = "    "


class LinePrinter(ExprPrinter):
    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []
        self._margin = ""

    def line(self, text: str, underlined: bool = False) -> None:
        self.lines.append(self._margin + text)
        if underlined:
            self.lines.append(self._margin + "^" * len(text))

    @contextmanager
    def indented(self) -> Iterator[None]:
        outer, start = self._margin, len(self.lines)
        self._margin += INDENT
        yield
        if len(self.lines) == start:
            self.line("pass")
        self._margin = outer

    def assertion(self, stmt: Assert) -> str:
        message = tuple_of([quote(stmt.message), *map(self.expr, stmt.values)]) if stmt.values else quote(stmt.message)
        return f"assert {self.typed(stmt.condition)}, {message}"

    def definition(self, decorator: str, signature: str) -> list[str]:
        """The function whose body has been printed."""
        return [decorator, f"def {signature}:", *(INDENT + line for line in self.declarations()), *self.lines]

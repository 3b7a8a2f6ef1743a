"""What the functions of one LLVM module add to it as they are emitted."""

from treadle.codegen.llvm.builder import Value
from treadle.target import Target


class Unit:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.declarations: dict[str, str] = {}
        """The signature of each intrinsic and C function, by name."""
        self.definitions: list[str] = []
        self.launched: set[str] = set()
        """The functions of the program that are called, whether they are defined here or not."""
        self._texts: dict[str, Value] = {}

    def text(self, text: str) -> Value:
        """A C string. Every byte that is not plainly a letter, digit or space is escaped."""
        if text not in self._texts:
            data = text.encode(errors="replace") + b"\0"
            escaped = "".join(chr(b) if bytes([b]).isalnum() or b == 32 else f"\\{b:02X}" for b in data)
            name = f"@text.{len(self._texts)}"
            self.definitions.append(f'{name} = private constant [{len(data)} x i8] c"{escaped}"')
            self._texts[text] = Value(name, "ptr")
        return self._texts[text]

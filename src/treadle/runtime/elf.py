"""Reading a relocatable 64-bit little-endian ELF object."""

import struct
from typing import NamedTuple

_SECTION = struct.Struct("<4xIQ8xQQIIQ8x")
_SYMBOL = struct.Struct("<IBxHQ8x")
_RELOCATION = struct.Struct("<QIIq")
_SYMBOLS, _RELOCATIONS, _ZEROS, _UNWIND_TABLES = 2, 4, 8, 0x70000001
_WRITABLE, _IN_MEMORY = 1, 2


class Section(NamedTuple):
    data: bytes
    alignment: int
    is_writable: bool


class Symbol(NamedTuple):
    """`section` is 0 if it is defined elsewhere."""

    name: str
    is_global: bool
    section: int
    offset: int


class Relocation(NamedTuple):
    """A place in a section that refers to a symbol."""

    section: int
    offset: int
    kind: int
    symbol: Symbol
    addend: int


class ObjectFile:
    """Has only the sections, by number, that running needs. Nothing unwinds through generated code."""

    def __init__(self, code: bytes) -> None:
        table, count = struct.unpack_from("<40xQ12xH", code)
        headers = list(_SECTION.iter_unpack(code[table : table + count * _SECTION.size]))
        self.sections: dict[int, Section] = {}
        self.symbols: list[Symbol] = []
        for number, (kind, flags, start, size, link, _, alignment) in enumerate(headers):
            if flags & _IN_MEMORY and kind != _UNWIND_TABLES:
                data = bytes(size) if kind == _ZEROS else code[start : start + size]
                self.sections[number] = Section(data, max(alignment, 1), bool(flags & _WRITABLE))
            elif kind == _SYMBOLS:
                names = headers[link][2]
                for name, info, section, offset in _SYMBOL.iter_unpack(code[start : start + size]):
                    text = code[names + name : code.index(0, names + name)].decode()
                    self.symbols.append(Symbol(text, info >> 4 != 0, section, offset))
        self.relocations = [
            Relocation(section, offset, kind, self.symbols[symbol], addend)
            for header_kind, _, start, size, _, section, _ in headers
            if header_kind == _RELOCATIONS and section in self.sections
            for offset, kind, symbol, addend in _RELOCATION.iter_unpack(code[start : start + size])
        ]

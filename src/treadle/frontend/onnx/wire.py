"""Taking the weights out of a serialized model, by skimming its protobuf encoding.

The protobuf parser would copy every weight, twice. Skimming touches only the headers, and notes where the rest lies.
"""

from collections.abc import Callable, Iterator
from typing import NamedTuple

_GRAPH_OF_MODEL, _INITIALIZER_OF_GRAPH, _RAW_DATA_OF_TENSOR = 7, 5, 9
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_WIDTHS = {1: 8, 5: 4}
_WORTH_LEAVING = 1024


class Span(NamedTuple):
    start: int
    stop: int


def _read_varint(data: memoryview, start: int) -> tuple[int, int]:
    """The number, and where it ends."""
    value = 0
    for index, byte in enumerate(data[start : start + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, start + index + 1
    raise ValueError("a number is cut short")


def _varint(value: int) -> bytes:
    digits = [value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)]
    return bytes([*(digit | 0x80 for digit in digits[:-1]), digits[-1]])


def _fields(data: memoryview, message: Span) -> Iterator[tuple[int, Span, Span]]:
    """The key of each field, where all of it lies, and where its contents do."""
    start = message.start
    while start < message.stop:
        key, contents = _read_varint(data, start)
        if key >> 3 == 0 or key & 7 not in (_VARINT, _LENGTH_DELIMITED, *_FIXED_WIDTHS):
            raise ValueError(f"byte {start} starts no field")
        number, contents = (0, contents) if key & 7 in _FIXED_WIDTHS else _read_varint(data, contents)
        stop = contents + (number if key & 7 == _LENGTH_DELIMITED else _FIXED_WIDTHS.get(key & 7, 0))
        if stop > message.stop:
            raise ValueError(f"the field at byte {start} runs past the end")
        yield key, Span(start, stop), Span(contents, stop)
        start = stop


def _rewritten(data: memoryview, message: Span, field: int, rewrite: Callable[[Span], bytes]) -> bytes:
    """A message, with `rewrite` of the contents in each occurrence of one field."""
    parts = []
    for key, whole, contents in _fields(data, message):
        if key == field << 3 | _LENGTH_DELIMITED:
            new = rewrite(contents)
            parts += [_varint(key), _varint(len(new)), new]
        else:
            parts.append(_read(data, whole))
    return b"".join(parts)


def _read(data: memoryview, span: Span) -> bytes:
    return bytes(data[span.start : span.stop])


def skim(data: memoryview) -> tuple[bytes, list[Span | None]]:
    """The model without its large raw data, and for each initializer where that lies, if it was left out.

    Raises `ValueError` if it is not protobuf.
    """
    left_out: list[Span | None] = []

    def raw_data(span: Span) -> bytes:
        left_out[-1] = span if span.stop - span.start >= _WORTH_LEAVING else None
        return b"" if left_out[-1] else _read(data, span)

    def tensor(span: Span) -> bytes:
        left_out.append(None)
        return _rewritten(data, span, _RAW_DATA_OF_TENSOR, raw_data)

    def graph(span: Span) -> bytes:
        return _rewritten(data, span, _INITIALIZER_OF_GRAPH, tensor)

    return _rewritten(data, Span(0, len(data)), _GRAPH_OF_MODEL, graph), left_out

"""`dot_bytes` and `dot_shorts` on x86. Without VNNI, bytes are summed in 16 bits while that is proved exact."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from treadle.arith.value_ranges import possible_bits
from treadle.codegen.llvm import dots
from treadle.codegen.llvm.builder import Builder, Value, integer
from treadle.ir.expr import Call, Expr
from treadle.ir.instructions import DOT_INSTRUCTIONS, dot_instruction, halves
from treadle.target import Target

_PAIR_SUMS = DOT_INSTRUCTIONS["vpmaddwd"]
_NIBBLES = 0x0F0F0F0F
_ROOM = 256
"""Unsigned bytes that add up to this give at least -128 times it and at most 127 times it, which 16 bits hold."""


class _Term(NamedTuple):
    """A pair of words. After one that `ends_run`, the 16-bit sums are widened and multiplied by `factor`."""

    unsigned: Expr
    signed: Expr
    factor: int
    ends_run: bool


def has_word_dots(target: Target) -> bool:
    return "ssse3" in target.features


def running_totals(out: Builder, target: Target, call: Call, value: Callable[[Expr], Value]) -> Iterator[Value]:
    """Takes in a pair of words each time that it is resumed. The last that it yields is the result."""
    pairs, total = list(zip(*halves(call.operands))), integer(0, "i32")
    types = ("uint8", "int8") if call.op == "dot_bytes" else ("int16", "int16")
    if instruction := dot_instruction(*types, target.features):
        for pair in pairs:
            total = dots.dot(out, target, instruction, total, *map(value, pair))
            yield (total := _kept_in_order(out, target, total))
        return
    widths, narrow = dots.native_widths(_PAIR_SUMS, target), None
    for unsigned, signed, factor, ends_run in _terms(pairs):
        products = dots.in_pieces(out, widths, partial(dots.byte_pair_sums, out), value(unsigned), value(signed))
        narrow = products if narrow is None else _kept_in_order(out, target, _add_halves(out, narrow, products))
        if ends_run:
            total, narrow = dots.dot(out, target, _PAIR_SUMS, total, narrow, integer(factor * 0x10001, "i32")), None
        yield total


def _terms(pairs: Sequence[tuple[Expr, Expr]]) -> Iterator[_Term]:
    """A word whose own bytes may be too large for one pair of products is taken as two digits."""
    digits: dict[int, list[tuple[Expr, Expr]]] = {1: [], 16: []}
    for unsigned, signed in pairs:
        if _room_for(unsigned) <= _ROOM:
            digits[1].append((unsigned, signed))
        else:
            digits[1].append((unsigned & _NIBBLES, signed))
            digits[16].append((unsigned >> 4 & _NIBBLES, signed))
    for factor, terms in digits.items():
        used, rooms = 0, [_room_for(unsigned) for unsigned, _ in terms]
        for pair, room, next_room in zip(terms, rooms, [*rooms[1:], _ROOM + 1]):
            ends_run = used + room + next_room > _ROOM
            used = 0 if ends_run else used + room
            yield _Term(*pair, factor, ends_run)


def _room_for(unsigned: Expr) -> int:
    """The most that two neighbouring bytes of a word add up to."""
    first, second, third, fourth = possible_bits(unsigned).to_bytes(4, "little")
    return max(first + second, third + fourth)


def _add_halves(out: Builder, *words: Value) -> Value:
    lanes = max(word.lanes for word in words)
    total = out.binary("add", *(out.convert("bitcast", out.widen(word, lanes), "i16", 2 * lanes) for word in words))
    return out.convert("bitcast", total, "i32", lanes)


def _kept_in_order(out: Builder, target: Target, total: Value) -> Value:
    """Passes a sum through empty assembly. LLVM would add up its terms as a tree, in registers that are not there."""
    if total.lanes not in dots.native_widths(_PAIR_SUMS, target):
        return total
    return out.effect(f'call {total.type} asm sideeffect "", "=v,0"({total})', total.scalar, total.lanes)

"""`dot_bytes` on x86. Without VNNI, its products are summed in 16 bits for as long as that is proved to be exact."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, reduce

from treadle.arith.value_ranges import possible_bits
from treadle.codegen.llvm import dots
from treadle.codegen.llvm.builder import Builder, Value, integer, vector_type
from treadle.ir.expr import Call, Expr
from treadle.ir.instructions import DOT_INSTRUCTIONS, halves
from treadle.target import Target

_BYTE_PAIR_SUMS = {4: "ssse3.pmadd.ub.sw.128", 8: "avx2.pmadd.ub.sw", 16: "avx512.pmaddubs.w.512"}
_NIBBLES = 0x0F0F0F0F
_ROOM = 256
"""Unsigned bytes that add up to this give at least -128 times it and at most 127 times it, which 16 bits hold."""


def dot_bytes(out: Builder, target: Target, call: Call, value: Callable[[Expr], Value]) -> Value:
    pairs, total, vnni = list(zip(*halves(call.operands))), integer(0, "i32"), DOT_INSTRUCTIONS["vpdpbusd"]
    if vnni.is_among(target.features):
        return reduce(lambda so_far, pair: dots.dot(out, target, vnni, so_far, *map(value, pair)), pairs, total)
    widths, runs = dots.native_widths(DOT_INSTRUCTIONS["vpmaddwd"], target), _runs(pairs)
    sums = (dots.in_pieces(out, widths, partial(_narrow_sum, out, factor), *map(value, run)) for factor, run in runs)
    return reduce(partial(out.binary, "add"), sums)


def _runs(pairs: Sequence[tuple[Expr, Expr]]) -> Iterator[tuple[int, list[Expr]]]:
    """Each run of pairs of words that can share a 16-bit sum, after the factor of that sum.

    A word whose own bytes may be too large is taken as two digits.
    """
    digits: dict[int, list[tuple[Expr, Expr]]] = {1: [], 16: []}
    for unsigned, signed in pairs:
        if _room_for(unsigned) <= _ROOM:
            digits[1].append((unsigned, signed))
        else:
            digits[1].append((unsigned & _NIBBLES, signed))
            digits[16].append((unsigned >> 4 & _NIBBLES, signed))
    for factor, terms in digits.items():
        run: list[Expr] = []
        for unsigned, signed in terms:
            if sum(map(_room_for, (*run[::2], unsigned))) > _ROOM:
                yield factor, run
                run = []
            run += unsigned, signed
        if run:
            yield factor, run


def _room_for(unsigned: Expr) -> int:
    """The most that two neighbouring bytes of a word add up to."""
    first, second, third, fourth = possible_bits(unsigned).to_bytes(4, "little")
    return max(first + second, third + fourth)


def _narrow_sum(out: Builder, factor: int, *words: Value) -> Value:
    lanes = words[0].lanes

    def call(name: str, scalar: str, count: int, *args: Value) -> Value:
        return out.pure(out.call_text(f"llvm.x86.{name}", vector_type(scalar, count), *args), scalar, count, *args)

    as_bytes = [out.convert("bitcast", word, "i8", 4 * lanes) for word in words]
    products = (call(_BYTE_PAIR_SUMS[lanes], "i16", 2 * lanes, *pair) for pair in zip(as_bytes[::2], as_bytes[1::2]))
    narrow = reduce(partial(out.binary, "add"), products)
    return call(dots.PAIR_SUMS[lanes], "i32", lanes, narrow, out.widen(integer(factor, "i16"), 2 * lanes))

"""The calls that stand for instructions as plain arithmetic, for a back end or a target that lacks them."""

from functools import reduce
from operator import add

from treadle import dtype as dt
from treadle.ir.expr import Call, Expr, maximum, minimum, reinterpret, select
from treadle.ir.instructions import DOT_INSTRUCTIONS, NARROW_DOT, WORD_DOTS, halves, word_dot
from treadle.lowering.kernel.half import narrowed, widened


def spelled_out(expr: Expr) -> Expr:
    """In terms that need no more lowering. Other expressions stay."""
    match expr:
        case Call("normal_bfloat16", (value,)):
            bits = reinterpret(value, "uint32")
            flushed = select(bits & 0x7F800000 == 0, bits & 0x80000000, bits)
            return narrowed(False, reinterpret(flushed, "float32"), "bfloat16")
        case Call(op, words) if op in WORD_DOTS:
            return word_dot(op, *words)
        case Call(NARROW_DOT.name, operands):
            products = [a.astype("int32") * b.astype("int32") for a, b in zip(*halves(operands))]
            low, high = dt.limits("int16")
            return reduce(add, (minimum(maximum(products[n] + products[n + 1], low), high) for n in (0, 2)))
        case Call(op, operands) if op in DOT_INSTRUCTIONS:
            wide = [widened(False, operand).astype(expr.dtype) for operand in operands]
            return reduce(add, (a * b for a, b in zip(*halves(wide))))
    return expr

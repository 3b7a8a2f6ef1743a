"""The instructions for each scalar operation, on one lane or many. None traps, whatever its operands."""

import struct

import numpy as np

from treadle import dtype as dt
from treadle.codegen.llvm.builder import Builder, Value, integer
from treadle.ir.expr import COMPARISONS, Const

_FLOAT_OPS = {"+": "fadd contract", "-": "fsub contract", "*": "fmul contract", "/": "fdiv"}
_INTEGER_OPS = {"+": "add", "-": "sub", "*": "mul", "&": "and", "|": "or", "^": "xor", "and": "and", "or": "or"}
_ORDERS = {"<": "lt", "<=": "le", ">": "gt", ">=": "ge"}
_INTRINSICS = {"abs": "fabs", "round": "nearbyint"} | {op: op for op in ("sqrt", "floor", "ceil", "trunc", "copysign")}


def scalar_type(dtype: str) -> str:
    """The type in a register. Half-precision values are held as their bits."""
    return {"float32": "float", "float64": "double", "bool": "i1", dt.HANDLE: "ptr"}.get(dtype) or f"i{dt.BITS[dtype]}"


def memory_type(dtype: str) -> str:
    return "i8" if dtype == "bool" else scalar_type(dtype)


def literal(const: Const) -> Value:
    scalar = scalar_type(const.dtype)
    if dt.is_half(const.dtype):
        return integer(int(np.array(const.value, dt.to_numpy(const.dtype)).view(np.int16)), scalar)
    if const.dtype in dt.FLOATS:  # LLVM spells a float as the double of the same value
        return Value("0x" + struct.pack(">d", const.value).hex().upper(), scalar)
    return Value(str(const.value).lower(), scalar)


def constant_of(value: Value) -> int | None:
    return int(value.name) if value.name.lstrip("-").isdigit() else None


def binary(out: Builder, op: str, dtype: str, a: Value, b: Value) -> Value:
    sign = "s" if dtype in dt.SIGNED else "u"
    if op in COMPARISONS:
        if dtype in dt.FLOATS:
            return out.binary("fcmp " + ("une" if op == "!=" else "o" + _ORDERS.get(op, "eq")), a, b)
        return out.binary("icmp " + (sign + _ORDERS[op] if op in _ORDERS else "eq" if op == "==" else "ne"), a, b)
    if dtype in dt.FLOATS:
        return _extreme(out, op, a, b) if op in ("min", "max") else out.binary(_FLOAT_OPS[op], a, b)
    if op in _INTEGER_OPS:
        return out.binary(_INTEGER_OPS[op], a, b)
    if op in ("min", "max"):
        return out.intrinsic(sign + op, a, b)
    if op in ("<<", ">>"):
        return _shift(out, op, dtype, a, b)
    return _divide(out, op, dtype, a, b)


def _extreme(out: Builder, op: str, a: Value, b: Value) -> Value:
    """The comparison alone passes on a NaN in its second operand, as the instruction that it becomes does."""
    if not b.name.startswith("%"):
        a, b = b, a
    chosen = out.select(out.binary("fcmp ogt" if op == "max" else "fcmp olt", a, b), a, b)
    return out.select(out.binary("fcmp uno", a, a), a, chosen)


def _shift(out: Builder, op: str, dtype: str, a: Value, b: Value) -> Value:
    last = integer(dt.BITS[dtype] - 1, a.scalar)
    if op == ">>" and dtype in dt.SIGNED:
        return out.binary("ashr", a, out.intrinsic("umin", b, last))
    shifted = out.binary("shl" if op == "<<" else "lshr", a, b)
    return out.select(out.binary("icmp ule", b, last), shifted, integer(0, a.scalar))


def _divide(out: Builder, op: str, dtype: str, a: Value, b: Value) -> Value:
    signed, wants_quotient, known = dtype in dt.SIGNED, op in ("//", "truncdiv"), constant_of(b) or 0
    zero, one = integer(0, a.scalar), integer(1, a.scalar)
    if known > 0 and known & (known - 1) == 0 and (op in ("//", "%") or not signed):
        if wants_quotient:
            return out.binary("ashr" if signed else "lshr", a, integer(known.bit_length() - 1, a.scalar))
        return out.binary("and", a, integer(known - 1, a.scalar))
    # The divisors that can trap, 0 and -1, give `a * b` and no remainder.
    traps = out.binary("icmp ule", out.binary("add", b, one), one) if signed else out.binary("icmp eq", b, zero)
    divisor = b if known > 0 else out.select(traps, one, b)
    quotient = out.binary("sdiv" if signed else "udiv", a, divisor)
    remainder = out.binary("sub", a, out.binary("mul", quotient, divisor))
    if signed and op in ("//", "%"):
        opposed = out.binary("icmp slt", out.binary("xor", remainder, divisor), zero)
        rounded_up = out.binary("and", opposed, out.binary("icmp ne", remainder, zero))
        quotient = out.select(rounded_up, out.binary("sub", quotient, one), quotient)
        remainder = out.select(rounded_up, out.binary("add", remainder, divisor), remainder)
    if not wants_quotient:
        return remainder
    return quotient if known > 0 else out.select(traps, out.binary("mul", a, b), quotient)


def cast(out: Builder, value: Value, source: str, target: str) -> Value:
    scalar = scalar_type(target)
    if target == "bool":
        return binary(out, "!=", source, value, literal(Const(0, source)))
    if source in dt.FLOATS and target in dt.FLOATS:
        return out.convert("fpext" if dt.BITS[target] > dt.BITS[source] else "fptrunc", value, scalar)
    if source in dt.FLOATS:
        # Out of range, the result is some integer. Unfrozen it would be poison, which a bounds check cannot hold.
        wide = {"uint64": "uint64", "int64": "int64", "uint32": "int64"}.get(target, "int32")
        result = out.convert("fptoui" if wide == "uint64" else "fptosi", value, scalar_type(wide))
        return cast(out, out.pure(f"freeze {result}", result.scalar, result.lanes, result), wide, target)
    if target in dt.FLOATS:
        return out.convert("sitofp" if source in dt.SIGNED else "uitofp", value, scalar)
    if scalar == value.scalar:
        return value
    if source != "bool" and dt.BITS[target] < dt.BITS[source]:
        return out.convert("trunc", value, scalar)
    return out.convert("sext" if source in dt.SIGNED else "zext", value, scalar)


def function(out: Builder, op: str, dtype: str, *args: Value) -> Value:
    x = args[0]
    if op == "reinterpret":
        return out.convert("bitcast", x, scalar_type(dtype))
    if op == "not":
        return out.binary("xor", x, Value("true" if dtype == "bool" else "-1", x.scalar))
    if dtype not in dt.FLOATS:
        negated = out.binary("sub", integer(0, x.scalar), x)
        return negated if op == "neg" else out.intrinsic("smax", x, negated) if dtype in dt.SIGNED else x
    if op == "neg":
        return out.pure(f"fneg {x}", x.scalar, x.lanes, x)
    if op in _INTRINSICS:
        return out.intrinsic(_INTRINSICS[op], *args)
    return _library_call(out, op + "f" * (dtype == "float32"), args)


def _library_call(out: Builder, name: str, args: tuple[Value, ...]) -> Value:
    """The C library's function, once for each lane."""
    result = Value("poison", args[0].scalar, max(arg.lanes for arg in args))
    for lane in range(result.lanes):
        scalars = [out.extract(arg, integer(lane)) for arg in args]
        value = out.pure(out.call_text(name, result.scalar, *scalars), result.scalar, 1, *scalars)
        result = out.insert(result, value, lane) if result.lanes > 1 else value
    return result

"""The built-in weight formats: GGUF's, and plain integers with a scale for each block, as ONNX has them."""

from treadle import dtype as dt
from treadle.ir.expr import Expr, select
from treadle.ops.blocks.formats import Bytes, Formula, built_in, family


def _nibble(block: Bytes, at: Expr | int, i: Expr, run: int) -> Expr:
    """A `run` of bytes holds that many values in its low halves, and the next as many in its high halves."""
    return block.bits(at + i // (2 * run) * run + i % run, i // run % 2 * 4, 4)


def _crumb(block: Bytes, at: int, i: Expr) -> Expr:
    """Likewise two bits, in runs of 32 bytes."""
    return block.bits(at + i // 128 * 32 + i % 32, i // 32 % 4 * 2, 2)


@built_in("q4_0", values=32, size=18)
def _q4_0(block: Bytes, i: Expr) -> Expr:
    return block.number(0, "float16") * (_nibble(block, 2, i, 16) - 8)


@built_in("q4_1", values=32, size=20)
def _q4_1(block: Bytes, i: Expr) -> Expr:
    return block.number(0, "float16") * _nibble(block, 4, i, 16) + block.number(2, "float16")


def _five_bits(block: Bytes, at: int, i: Expr) -> Expr:
    return _nibble(block, at + 4, i, 16) | block.bits(at + i // 8, i % 8, 1) << 4


@built_in("q5_0", values=32, size=22)
def _q5_0(block: Bytes, i: Expr) -> Expr:
    return block.number(0, "float16") * (_five_bits(block, 2, i) - 16)


@built_in("q5_1", values=32, size=24)
def _q5_1(block: Bytes, i: Expr) -> Expr:
    return block.number(0, "float16") * _five_bits(block, 4, i) + block.number(2, "float16")


@built_in("q8_0", values=32, size=34)
def _q8_0(block: Bytes, i: Expr) -> Expr:
    return block.number(0, "float16") * block.number(2 + i, "int8")


@built_in("q2_k", values=256, size=84)
def _q2_k(block: Bytes, i: Expr) -> Expr:
    scale, least = (block.number(80 + 2 * n, "float16") * block.bits(i // 16, 4 * n, 4) for n in range(2))
    return scale * _crumb(block, 16, i) - least


@built_in("q3_k", values=256, size=110)
def _q3_k(block: Bytes, i: Expr) -> Expr:
    group = i // 16
    scale = _nibble(block, 96, group, 8) | block.bits(104 + group % 4, group // 4 * 2, 2) << 4
    code = _crumb(block, 32, i) | block.bits(i % 32, i // 32, 1) << 2
    return block.number(108, "float16") * (scale - 32) * (code - 4)


def _with_six_bit_scales(block: Bytes, i: Expr, code: Expr) -> Expr:
    """Four scales and four minima have a byte each. The other four of each have half a byte, and those bytes' tops."""
    group = i // 32

    def factor(n: int) -> Expr:
        own = 4 + 4 * n + group % 4
        shared = block.bits(12 + group % 4, 4 * n, 4) | block.bits(own, 6, 2) << 4
        return block.number(2 * n, "float16") * select(group < 4, block.bits(own, 0, 6), shared)

    return factor(0) * code - factor(1)


@built_in("q4_k", values=256, size=144)
def _q4_k(block: Bytes, i: Expr) -> Expr:
    return _with_six_bit_scales(block, i, _nibble(block, 16, i, 32))


@built_in("q5_k", values=256, size=176)
def _q5_k(block: Bytes, i: Expr) -> Expr:
    return _with_six_bit_scales(block, i, _nibble(block, 48, i, 32) | block.bits(16 + i % 32, i // 32, 1) << 4)


@built_in("q6_k", values=256, size=210)
def _q6_k(block: Bytes, i: Expr) -> Expr:
    code = _nibble(block, 0, i, 64) | _crumb(block, 128, i) << 4
    return block.number(208, "float16") * block.number(192 + i // 16, "int8") * (code - 32)


def linear_format(bits: int, values: int, scale: str, zero: str | None) -> str:
    """The name of a format whose block is a `scale`, any `zero` point, and then unsigned integers, the first lowest.

    `scale` and `zero` are dtypes. With no zero point, it is half of the integers' range.
    """
    return f"uint{bits}x{values}_{scale}" + (f"_{zero}" if zero else "")


@family(r"uint(2|4|8)x(\d{1,4})_(float32|float16|bfloat16)(?:_(uint8|float32|float16|bfloat16))?")
def _linear(width: str, count: str, scale: str, zero: str | None) -> tuple[int, int, Formula]:
    bits, values, start = int(width), int(count), dt.itemsize(scale) + (dt.itemsize(zero) if zero else 0)

    def formula(block: Bytes, i: Expr) -> Expr:
        centre = block.number(dt.itemsize(scale), zero) if zero else 1 << bits - 1
        return block.number(0, scale) * (block.bits(start + i * bits // 8, i * bits % 8, bits) - centre)

    return values, start + values * bits // 8, formula

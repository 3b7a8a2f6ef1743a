"""Transposing a square of 32-bit elements in registers."""

from treadle.codegen.llvm.builder import Builder, Value, mangled

_GROUP = 4
"""x86 shuffles cheaply only within each 128 bits."""


def transposed(out: Builder, rows: list[Value]) -> list[Value]:
    """Of 4 or 8 vectors with as many lanes: first single elements trade places, then pairs, then whole groups."""
    lanes = len(rows)

    def zipped(a: Value, b: Value, width: int, span: int) -> list[Value]:
        """Within each `span` of lanes, runs of `width` from the two in turn: their low halves, and then their high."""
        both, runs = out.join([a, b]), range(0, span // 2, width)
        halves = ([start + half + run for start in range(0, lanes, span) for run in runs] for half in (0, span // 2))
        return [
            _fenced(out, out.shuffle(both, [at + side + n for at in half for side in (0, lanes) for n in range(width)]))
            for half in halves
        ]

    groups = []
    for a, b, c, d in zip(*[iter(rows)] * _GROUP):
        pairs = zip(zipped(a, b, 1, _GROUP), zipped(c, d, 1, _GROUP))
        groups.append([column for x, y in pairs for column in zipped(x, y, 2, _GROUP)])
    if len(groups) == 1:
        return groups[0]
    low, high = zip(*(zipped(x, y, _GROUP, lanes) for x, y in zip(*groups)))
    return [*low, *high]


def _fenced(out: Builder, value: Value) -> Value:
    """Otherwise LLVM merges the three rounds, and finds no good instructions for the result."""
    floats = value if value.scalar == "float" else out.convert("bitcast", value, "float")
    text = out.call_text(f"llvm.arithmetic.fence.{mangled(floats)}", floats.type, floats)
    fenced = out.pure(text, "float", floats.lanes, floats)
    return fenced if value.scalar == "float" else out.convert("bitcast", fenced, value.scalar)

"""What a tensor intrinsic's foreign calls do to its buffers, and who may say so."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from treadle.analysis.accesses import footprint
from treadle.analysis.coverage import covers_buffer, fresh_depth
from treadle.errors import ScriptError
from treadle.ir.expr import Address, Buffer, Expr, Text, static
from treadle.ir.stmt import TENSOR_INTRIN, VIEW_EFFECTS, Block, Body, PrimFunc
from treadle.ir.visit import expressions_in, own_expressions, walk
from treadle.scheduling.intrinsics.registry import TensorIntrin


def described_effects(description: PrimFunc) -> list[str]:
    """For each buffer, what `VIEW_EFFECTS` says of its view."""
    found = footprint(description)

    def effect(buffer: Buffer) -> str:
        if not (writes := found.writes(buffer)):
            return "r"
        ignores_old = all(fresh_depth(writes, read) is not None for read in found.reads(buffer))
        return "w" if ignores_old and covers_buffer(description.body, buffer, write=True) else "rw"

    return list(map(effect, description.buffers))


class _Claim(NamedTuple):
    """That the function `callee` has this effect on the view whose address is its argument at `position`."""

    callee: str | None
    position: int
    effect: str
    view: Buffer

    def is_instance_of(self, other: "_Claim") -> bool:
        sizes = zip(map(static, self.view.shape), map(static, other.view.shape))
        fits = len(self.view.shape) == len(other.view.shape) and all(b in (None, a) for a, b in sizes)
        return self[:3] == other[:3] and fits


def _claims(body: Body, effects: Mapping[Buffer, str]) -> Iterator[_Claim]:
    """An address that is given a name, and not passed straight to a function, has no callee."""
    uses: list[tuple[Expr, ...]] = [tuple(own_expressions(stmt)) for stmt in walk(body)]
    uses += (expr.operands for expr in expressions_in(body) if getattr(expr, "op", "") != "prefetch")
    for operands in uses:
        callee = operands[0].value if operands and isinstance(operands[0], Text) else None
        for position, operand in enumerate(operands):
            if isinstance(operand, Address) and effects.get(operand.buffer) in ("r", "w"):
                yield _Claim(callee, position, effects[operand.buffer], operand.buffer)


def require_vouched_effects(block: Block) -> None:
    """The analyses trust a block's `VIEW_EFFECTS`, so script may only repeat what a registered intrinsic says."""
    name, effects = block.annotations.get(TENSOR_INTRIN), block.annotations[VIEW_EFFECTS]
    intrinsic = TensorIntrin.get(name, allow_missing=True) if isinstance(name, str) else None
    if intrinsic is None or not isinstance(effects, tuple):
        raise ScriptError(
            f'"{VIEW_EFFECTS}" is trusted, so it needs "{TENSOR_INTRIN}" to name a registered intrinsic; '
            "call td.TensorIntrin.register before parsing, or drop the annotation"
        )
    code = intrinsic.implementation
    vouched = list(_claims(code.body, dict(zip(code.buffers, described_effects(intrinsic.description)))))
    views = dict(zip((match.buffer for match in block.matches), effects))
    for claim in _claims((*block.init, *block.body), views):
        if not any(map(claim.is_instance_of, vouched)):
            raise ScriptError(
                f'"{VIEW_EFFECTS}" says "{claim.effect}" of {claim.view.name} in {claim.callee or "a name"}, '
                f"which the intrinsic {name!r} does not; drop the annotation, or use tensorize"
            )

"""Fusion for a device that allows only some operators to share a kernel."""

from collections.abc import Iterator, Sequence

from treadle.ir.graph import Binding, Graph, OpKind
from treadle.passes.fusion.grouping import fuse
from treadle.passes.fusion.regions import call_of, kind_of
from treadle.target.devices import Fusion


def fuse_where(allowed: Fusion, graph: Graph) -> list[list[Binding]]:
    """The library's groups, each cut into the longest runs that the device allows."""
    return fuse(graph) if allowed is True else [run for group in fuse(graph) for run in _runs(allowed, group)]


def _runs(allowed: Fusion, group: list[Binding]) -> Iterator[list[Binding]]:
    while group:
        lengths = (n for n in range(len(group), 1, -1) if _is_kernel(group[:n], group[n:]))
        accepted = (n for n in lengths if callable(allowed) and allowed(tuple(call_of(b).op.name for b in group[:n])))
        length = next(accepted, 1)
        yield group[:length]
        group = group[length:]


def _is_kernel(run: Sequence[Binding], rest: Sequence[Binding]) -> bool:
    """Whether only the last result of `run` is needed afterwards. A reshape at the end is better left as a view."""
    inner = {result for binding in run[:-1] for result in binding.results}
    is_read_later = any(arg in inner for binding in rest for arg in binding.call.args)
    return not is_read_later and kind_of(run[-1]) is not OpKind.RESHAPE

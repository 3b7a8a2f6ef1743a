"""Deciding which calls share a kernel.

A group has one result, and nothing else that it computes is read outside. So groups form no cycle, and no call is
in two of them. Contractions choose first, then reductions, and what is left joins the group that consumes it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from treadle.arith.analyzer import prove
from treadle.ir.expr import ONE, Expr
from treadle.ir.graph import Binding, Constant, Graph, OpKind, Value
from treadle.ops.axes import positions
from treadle.ops.broadcasting import same_shape
from treadle.passes.fusion.regions import Dataflow, call_of, fits_one_kernel, kind_of
from treadle.passes.shapes import permutation


def fuse(graph: Graph) -> list[list[Binding]]:
    """The graph's bindings in groups. The groups, and the bindings in each, are in an order in which they can run."""
    fusion = _Fusion(graph)
    for binding in reversed(graph.bindings):  # so that the later of two contractions takes the sum of both
        if kind_of(binding) is OpKind.CONTRACTION:
            fusion.take_epilogue(binding)
    for binding in graph.bindings:
        if kind_of(binding) is OpKind.REDUCTION and binding not in fusion.groups:
            fusion.take_consumers(binding)
    for binding in reversed(graph.bindings):
        fusion.join_consumers(binding)
    for binding in graph.bindings:
        fusion.leave_as_view(binding)
    for binding in graph.bindings:
        fusion.take_attention(binding)
    return [group.bindings for binding in graph.bindings if (group := fusion.groups[binding]).bindings[-1] is binding]


@dataclass(frozen=True)
class _Rows:
    """What a reduction over trailing axes works on: a row of the axes from `start` for each index of the others."""

    shape: tuple[Expr, ...]
    start: int

    @staticmethod
    def of(binding: Binding) -> _Rows | None:
        call = call_of(binding)
        shape = call.args[0].shape
        if not shape or "channel_axis" in call.attrs or not {"axis", "axes"} & set(call.attrs):
            return None
        axes = sorted(positions(call.attrs.get("axis", call.attrs.get("axes")), len(shape)))
        return _Rows(shape, axes[0]) if axes and axes == list(range(axes[0], len(shape))) else None

    def admits(self, binding: Binding, members: Mapping[Value, Binding]) -> bool:
        """Whether a call makes each row of its result from the same row of the results of `members`."""
        if kind_of(binding) is OpKind.REDUCTION:
            return _Rows.of(binding) == self and not any(arg in members for arg in binding.call.args[1:])
        if kind_of(binding) is not OpKind.ELEMENTWISE:
            return False
        shape, leading = binding.result.shape, self.shape[: self.start]
        kept = (*leading, *[ONE] * (len(self.shape) - self.start))
        aligned = all(len(arg.shape) == len(shape) for arg in binding.call.args if arg in members)
        return aligned and any(same_shape(shape, each) for each in (self.shape, kept, leading))


@dataclass(eq=False)
class _Group:
    bindings: list[Binding]
    rows: _Rows | None = None
    epilogue: set[Binding] = field(default_factory=set)
    """The calls that run on the result of the group's contraction, and those that feed them from the side."""


class _Fusion:
    def __init__(self, graph: Graph) -> None:
        self.groups: dict[Binding, _Group] = {}
        self._graph, self._flow = graph, Dataflow(graph)

    def take_epilogue(self, contraction: Binding) -> None:
        def admits(binding: Binding, _: Mapping[Value, Binding]) -> bool:
            return self._is_elementwise_like(binding, contraction)

        region = self._flow.grow(contraction, admits)
        if _dequantizes(region[-1]) and region[-1].result not in self._flow.outputs:
            region.pop()  # its readers widen the integers, which take less memory
        consumers = self._flow.consumers(region[-1])
        if len(consumers) == 1 and region[-1].result not in self._flow.outputs and _keeps_rows(consumers[0]):
            region.append(consumers[0])
        self._record(_Group(region, epilogue=set(region[1:])))

    def take_consumers(self, reduction: Binding) -> None:
        rows = _Rows.of(reduction)

        def admits(binding: Binding, members: Mapping[Value, Binding]) -> bool:
            if rows is None:
                return self._is_elementwise_like(binding, reduction)
            return binding not in self.groups and rows.admits(binding, members)

        self._record(_Group(self._flow.grow(reduction, admits), rows))

    def join_consumers(self, binding: Binding) -> None:
        """Merges the group that ends in `binding` into that of its consumers, if they share one and nothing is lost."""
        group = self.groups.setdefault(binding, _Group([binding]))
        if kind_of(binding) is OpKind.OPAQUE or group.bindings[-1] is not binding:
            return
        consumers = self._flow.consumers(binding)
        targets = {self.groups[consumer] for consumer in consumers}
        if len(targets) != 1 or binding.result in self._flow.outputs:
            return
        (target,) = targets
        if kind_of(target.bindings[-1]) in (OpKind.OPAQUE, OpKind.RESHAPE) or not self._can_feed(group, target):
            return
        merged = sorted((*group.bindings, *target.bindings), key=self._flow.position.__getitem__)
        if fits_one_kernel(merged):
            target.bindings = merged
            if consumers[0] in target.epilogue:
                target.epilogue.add(binding)
            self._record(target)

    def take_attention(self, binding: Binding) -> None:
        """Joins a matmul, the reductions along its rows, and the matmul `binding` whose A they make.

        No matmul of these has weights, so the rows' size grows with the square of the input's.
        """
        rows = self._feeding_group(binding.call.args[0]) if _mixes_activations(binding) else None
        if rows is None or rows.rows is None or rows.rows.start != len(rows.rows.shape) - 1:
            return
        is_softmax = any(call_of(member).op.name in ("nn.softmax", "exp") for member in rows.bindings)
        if len(binding.call.args[1].shape) == 2 and not is_softmax:
            return  # a norm between two linear layers, whose weights are inputs
        inputs = dict.fromkeys(arg for member in rows.bindings for arg in member.call.args)
        for value in inputs:
            scores = self._feeding_group(value) if same_shape(value.shape, rows.rows.shape) else None
            if scores and scores is not rows and sum(map(_mixes_activations, scores.bindings)) == 1:
                target = self.groups[binding]
                merged = sorted(
                    (*scores.bindings, *rows.bindings, *target.bindings), key=self._flow.position.__getitem__
                )
                if same_shape(value.shape[:-1], binding.result.shape[:-1]) and fits_one_kernel(merged):
                    self._record(_Group(merged))
                return

    def _feeding_group(self, value: Value) -> _Group | None:
        """The group whose result is `value`, if only one other group reads that."""
        producer = self._graph.producers.get(value)
        if producer is None or len(producer.results) != 1:
            return None
        if value in self._flow.outputs or self.groups[producer].bindings[-1] is not producer:
            return None
        readers = {self.groups[reader] for reader in self._flow.consumers(producer)}
        return self.groups[producer] if len(readers) == 1 else None

    def leave_as_view(self, binding: Binding) -> None:
        """Takes a reshape out of its group again if its argument comes from outside."""
        group = self.groups[binding]
        if kind_of(binding) is OpKind.RESHAPE and len(group.bindings) > 1:
            producer = self._graph.producers.get(binding.call.args[0])
            if producer is None or self.groups[producer] is not group:
                group.bindings.remove(binding)
                self._record(_Group([binding]))

    def _can_feed(self, group: _Group, target: _Group) -> bool:
        binding = group.bindings[-1]
        kind, value, consumers = kind_of(binding), binding.result, self._flow.consumers(binding)
        if group.rows is not None:  # as the mean of squares does the squared mean
            later = _downstream(binding, target)
            inside = {member.result: member for member in (binding, *later)}
            return group.rows == target.rows and all(group.rows.admits(member, inside) for member in later)
        if len(group.bindings) > 1 or kind in (OpKind.CONTRACTION, OpKind.REDUCTION):
            return False
        if call_of(binding).op.name == "concat":  # inlined, it would choose among its arguments for every element
            return False
        if any(consumer in target.epilogue for consumer in consumers):
            if kind is not OpKind.ELEMENTWISE or not target.epilogue.issuperset(consumers):
                return False
        elif kind is OpKind.GATHER and any(map(_may_skip_elements, _downstream(binding, target))):
            return False
        return all(_reads_once(consumer, value) for consumer in consumers)

    def _is_elementwise_like(self, binding: Binding, other: Binding) -> bool:
        is_free = binding not in self.groups and kind_of(binding) is OpKind.ELEMENTWISE
        return is_free and same_shape(binding.result.shape, other.result.shape)

    def _record(self, group: _Group) -> None:
        self.groups.update(dict.fromkeys(group.bindings, group))


def _downstream(binding: Binding, group: _Group) -> list[Binding]:
    """The calls in `group` that depend on the result of `binding`."""
    reached = {binding.result: binding}
    for member in group.bindings:
        if any(arg in reached for arg in member.call.args):
            reached[member.result] = member
    return list(reached.values())[1:]


def _may_skip_elements(binding: Binding) -> bool:
    """A gather is not fused into such a call: an index that is never read would never be checked."""
    selective = (OpKind.CONTRACTION, OpKind.INJECTIVE, OpKind.GATHER)
    return kind_of(binding) in selective or call_of(binding).op.name == "where"


def _mixes_activations(binding: Binding) -> bool:
    is_matmul = kind_of(binding) is OpKind.CONTRACTION and call_of(binding).op.name == "matmul"
    return is_matmul and all(len(arg.shape) > 1 and not isinstance(arg, Constant) for arg in binding.call.args)


def _dequantizes(binding: Binding) -> bool:
    call = call_of(binding)
    return call.op.name == "dequantize_linear" and all(isinstance(arg, Constant) for arg in call.args[1:])


def _keeps_rows(binding: Binding) -> bool:
    """Whether this is a permute that leaves the last axis last, so that vectors are still stored whole."""
    if kind_of(binding) is not OpKind.PERMUTE or call_of(binding).op.name != "permute_dims":
        return False
    return permutation(call_of(binding))[-1:] == (len(binding.result.shape) - 1,)


def _reads_once(consumer: Binding, value: Value) -> bool:
    """Whether computing `value` inside `consumer` repeats no work to speak of, and hides no bounds check."""
    call, result = call_of(consumer), consumer.result
    match call.op.kind:
        case OpKind.ELEMENTWISE:
            return same_shape(value.shape, result.shape)
        case OpKind.REDUCTION:
            return not any(arg is value for arg in call.args[1:])
        case OpKind.GATHER if value is call.args[0]:
            return False
        case OpKind.GATHER | OpKind.INJECTIVE if call.op.name not in ("concat", "nn.pad"):
            return prove(result.type.size <= value.type.size)
    return True

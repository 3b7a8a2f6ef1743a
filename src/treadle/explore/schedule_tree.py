"""`schedule_tree`: the picture of a schedule, as text and as DOT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from treadle.driver.kernels import Kernel
from treadle.errors import InputError
from treadle.explore.diagram import Diagram, Dot
from treadle.explore.loop_tree import (
    BlockNode,
    BufferNode,
    Derivation,
    FunctionNode,
    LoopNode,
    Node,
    descendants,
    function_node,
)
from treadle.explore.stepping import TakenStep, take_steps
from treadle.explore.text import visible
from treadle.ir.module import Module
from treadle.ir.stmt import PrimFunc
from treadle.scheduling.schedule import BaseSchedule

_LOOP_COLOURS = {"serial": "#f1f5f9", "parallel": "#bbf7d0", "vectorized": "#fde68a", "unrolled": "#ddd6fe"}
_THREAD_COLOUR = "#a5f3fc"
_HISTORY = {"color": "#94a3b8", "fontcolor": "#64748b", "style": "dashed"}


def schedule_tree(source: BaseSchedule | Kernel | PrimFunc | Module, func_name: str | None = None) -> ScheduleTree:
    """The loops of a schedule or of a model's kernel, the splits and fuses that made them, and its blocks and buffers.

    A function or a module has no trace, so its loops have no history. Of several functions the tree shows `func_name`,
    or else the one that the schedule works on, or else those that it has changed, or else all.
    """
    steps: list[TakenStep] = []
    preferred: list[str] = []
    if isinstance(source, Kernel):
        steps, mod = take_steps(source.apply_trace, source.func), Module({"main": source.func})
    elif isinstance(source, BaseSchedule):
        steps, mod = take_steps(source.trace.apply_to_schedule, source.original), source.original
        changed = [name for name in mod if source.mod[name] is not mod[name]]
        preferred = [source.func_working_on] if source.func_working_on else changed
    elif isinstance(source, PrimFunc | Module):
        mod = source if isinstance(source, Module) else Module({"main": source})
    else:
        raise InputError(
            f"schedule_tree draws a Schedule, a kernel, a PrimFunc or a Module, not a {type(source).__name__}; "
            'the kernels of a compiled model are model.kernels["name"]'
        )
    mod = steps[-1].after if steps else mod
    names = [name for name, func in mod.functions.items() if isinstance(func, PrimFunc)]
    if not names:
        raise InputError("the module has no PrimFunc; run get_pipeline() on it first, or draw it with dataflow_graph")
    if func_name is not None and func_name not in names:
        raise InputError(f"there is no PrimFunc named {func_name!r}; there are {', '.join(names)}")
    chosen = [func_name] if func_name else preferred or names
    return ScheduleTree(tuple(function_node(name, mod[name], steps) for name in chosen))


@dataclass(frozen=True, repr=False)
class ScheduleTree(Diagram):
    """Two trees are equal if they differ only in the names of functions, loops, blocks and buffers."""

    functions: tuple[FunctionNode, ...]

    @property
    def loops(self) -> list[LoopNode]:
        """From the outside in. Each has a `name`, an `extent` and a `kind`."""
        nodes = descendants(node for function in self.functions for node in function.children)
        return [node for node in nodes if isinstance(node, LoopNode)]

    def _title(self, function: FunctionNode) -> str:
        """A kernel is the same whatever its function is called, so that name is shown only to tell several apart."""
        return function.name if len(self.functions) > 1 else "root"

    def __repr__(self) -> str:
        lines = []
        for function in self.functions:
            lines.append(self._title(function))
            lines += (f"│  {buffer.name}: {_buffer_type(buffer)}" for buffer in function.buffers)
            lines += _outline(function.children, "")
        return "\n".join(map(visible, lines))

    def to_dot(self) -> str:
        dot = Dot()
        for function in self.functions:
            _Drawing(dot, function, self._title(function))
        return str(dot)


def _buffer_type(buffer: BufferNode) -> str:
    return buffer.type if buffer.scope is None else f"{buffer.type}, allocated in {buffer.scope}"


def _caption(node: Node) -> list[str]:
    if isinstance(node, LoopNode):
        return [f"for {node.name}", f"{node.extent}, {node.kind}"]
    if isinstance(node, BlockNode):
        return [f"block {node.name}", *filter(None, [node.axes])]
    return [f"{node.keyword} {node.condition}".rstrip()]


def _outline(nodes: Sequence[Node], margin: str) -> Iterator[str]:
    for node in nodes:
        title, *details = _caption(node)
        line = title + "".join(f" ({detail})" for detail in details)
        if isinstance(node, LoopNode) and node.made_by:
            line += f"  from {_history(node.made_by)}"
        if isinstance(node, BlockNode):
            reads, writes = (", ".join(buffer.name for buffer in side) for side in (node.reads, node.writes))
            line += f"  {writes} <- {reads}" if reads else f"  {writes}"
        is_last = node is nodes[-1]
        yield margin + ("└─ " if is_last else "├─ ") + line
        yield from _outline(node.children, margin + ("   " if is_last else "│  "))


def _history(last: Derivation) -> str:
    """The steps that led to a loop, from the last one back, each with the loops that it replaced."""
    steps = [last]
    for step in steps:
        for loop in step.sources:
            if loop.made_by and all(loop.made_by is not listed for listed in steps):
                steps.append(loop.made_by)
    return ", ".join(f"{s.step}({', '.join(f'{loop.name}: {loop.extent}' for loop in s.sources)})" for s in steps)


class _Drawing:
    """Adds one function to `dot`: solid arrows for nesting, dashed ones for history, and coloured ones for data."""

    def __init__(self, dot: Dot, function: FunctionNode, title: str) -> None:
        self._dot = dot
        self._steps: dict[int, str] = {}
        root = dot.node([title], fillcolor="#334155", fontcolor="white", ordering="out")
        self._buffers = {
            buffer: dot.node(
                [buffer.name, _buffer_type(buffer)],
                shape="cylinder",
                style="filled",
                fillcolor="#ffe4e6" if buffer.scope else "white",
            )
            for buffer in function.buffers
        }
        self._add(function.children, root)

    def _add(self, nodes: Sequence[Node], parent: str) -> None:
        for node in nodes:
            if isinstance(node, LoopNode):
                colour = _LOOP_COLOURS.get(node.kind, _THREAD_COLOUR)
                drawn = self._dot.node(_caption(node), fillcolor=colour, ordering="out")
                self._add_history(node, drawn)
            elif isinstance(node, BlockNode):
                drawn = self._dot.node(_caption(node), style="filled,bold", fillcolor="#bfdbfe")
                for buffer in node.reads:  # reversed, so that buffers lie below the blocks and out of the loops' way
                    self._dot.edge(drawn, self._buffers[buffer], color="#2563eb", dir="back")
                for buffer in node.writes:
                    self._dot.edge(drawn, self._buffers[buffer], color="#dc2626")
            else:
                drawn = self._dot.node(_caption(node), shape="hexagon", style="filled", fillcolor="white")
            self._dot.edge(parent, drawn, weight="20", penwidth="1.6")
            self._add(node.children, drawn)

    def _add_history(self, loop: LoopNode, drawn: str) -> None:
        if (step := loop.made_by) is None:
            return
        if step.number not in self._steps:
            self._steps[step.number] = self._dot.node([step.step], shape="ellipse", height="0.3", **_HISTORY)
            for source in step.sources:
                replaced = self._dot.node([f"{source.name}: {source.extent}"], height="0.3", **_HISTORY)
                self._dot.edge(replaced, self._steps[step.number], **_HISTORY)
                self._add_history(source, replaced)
        self._dot.edge(self._steps[step.number], drawn, **_HISTORY)

"""Statements, and the `PrimFunc` that they make up.

A body is a tuple of statements. `Let` and `Allocate` introduce a name for the rest of the body that they are in.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple, Self, TypeAlias

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.expr import TRUE, ZERO, Buffer, Expr, Var

Body: TypeAlias = tuple["Stmt", ...]

SCHEDULED = "scheduled_blocks"
"""The attribute that marks a function as scheduled by hand. It lists the blocks whose loops were changed."""

STRIDE_ALIGNMENT = "buffer_dim_align"
"""The block annotation that lists (output, axis, factor, offset): that stride is `offset` modulo `factor`."""

VIEW_EFFECTS = "view_effects"
"""The block annotation that says what foreign code does with each of its views: "r" only reads, "w" writes all of
it and ignores what was there, and "rw" may do anything. It comes from an intrinsic's description, and is trusted."""

TENSOR_INTRIN = "tensor_intrin"
"""The block annotation that names the intrinsic from which its `VIEW_EFFECTS` came."""


class Printable:
    """Something that prints as script. TVM's options for the printer's style are taken, and change nothing."""

    def script(self, *, wrap: bool = True, **options: Any) -> str:
        """The text, which `treadle.parse` reads back. Without `wrap`, a statement is one line however long."""
        from treadle.ir.printer import print_script

        return print_script(self, wrap=wrap)

    def show(self, style: str | None = None, black_format: bool | None = None, **options: Any) -> None:
        """Prints the script."""
        print(self.script())

    def __repr__(self) -> str:
        return self.script()

    def __deepcopy__(self, memo: object) -> Self:
        """It never changes, so it can stand for its copy."""
        return self


class Attributed(Printable):
    """A function or a module. These methods give a new one."""

    attrs: Mapping[str, Any]

    def with_attr(self, key: str | Mapping[str, Any], value: Any = None) -> Self:
        """A copy that has this attribute too or, as in TVM, each of those in a dict."""
        return self.with_attrs(key if isinstance(key, Mapping) else {key: value})

    def with_attrs(self, attr_map: Mapping[str, Any]) -> Self:
        """A copy that has these attributes too."""
        if not isinstance(attr_map, Mapping) or not all(isinstance(key, str) for key in attr_map):
            raise ScriptError("attributes must be a dict whose keys are strings")
        return self._with_only({**self.attrs, **attr_map})

    def without_attr(self, attr_key: str) -> Self:
        """A copy that lacks this attribute."""
        return self._with_only({key: value for key, value in self.attrs.items() if key != attr_key})

    def _with_only(self, attrs: Mapping[str, Any]) -> Self:
        return replace(self, attrs=attrs)  # type: ignore[type-var]


class Stmt(Printable):
    """Statements are immutable, and compare by identity."""


@dataclass(frozen=True, eq=False, repr=False)
class Store(Stmt):
    buffer: Buffer
    indices: tuple[Expr, ...]
    value: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Let(Stmt):
    """Names a value. A scalar that changes is a buffer with no dimensions."""

    var: Var
    value: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Allocate(Stmt):
    """Creates a buffer whose contents are undefined.

    Lowering gives a large buffer an `offset`: the bytes from the start of the function's workspace.
    """

    buffer: Buffer
    offset: Expr | None = None


@dataclass(frozen=True, eq=False, repr=False)
class Evaluate(Stmt):
    """Makes a call for its effect."""

    value: Expr


@dataclass(frozen=True, eq=False, repr=False)
class Assert(Stmt):
    """Ends the call with an `InputError` unless `condition` holds. The `{0}` in the message is `values[0]`."""

    condition: Expr
    message: str
    values: tuple[Expr, ...] = ()


@dataclass(frozen=True, eq=False, repr=False)
class If(Stmt):
    condition: Expr
    body: Body
    otherwise: Body = ()


@dataclass(frozen=True, eq=False, repr=False)
class While(Stmt):
    condition: Expr
    body: Body


class Bounds(NamedTuple):
    """A range, under TVM's names."""

    min: Expr
    extent: Expr


class ThreadAxis(NamedTuple):
    thread_tag: str


class LoopKind(StrEnum):
    SERIAL = "serial"
    PARALLEL = "parallel"
    VECTORIZED = "vectorized"
    UNROLLED = "unroll"
    THREAD = "thread_binding"


@dataclass(frozen=True, eq=False, repr=False)
class For(Stmt):
    """Runs its body for `var` in [start, start + extent). The variable is the loop's identity across rewrites."""

    var: Var
    extent: Expr
    body: Body
    kind: LoopKind = LoopKind.SERIAL
    start: Expr = ZERO
    thread: str | None = None
    annotations: Mapping[str, Any] = field(default_factory=dict)

    @property
    def loop_var(self) -> Var:
        return self.var

    @property
    def min(self) -> Expr:
        return self.start

    @property
    def thread_binding(self) -> ThreadAxis | None:
        return None if self.thread is None else ThreadAxis(self.thread)

    @property
    def is_concurrent(self) -> bool:
        """Whether iterations may run at the same time."""
        return self.kind not in (LoopKind.SERIAL, LoopKind.UNROLLED)


class AxisKind(StrEnum):
    SPATIAL = "spatial"
    REDUCE = "reduce"
    SCAN = "scan"
    OPAQUE = "opaque"


@dataclass(frozen=True, eq=False)
class Axis:
    """An iteration variable of a block: its domain, its kind, and its `value` in terms of the loops around."""

    var: Var
    extent: Expr
    kind: AxisKind
    value: Expr
    start: Expr = ZERO

    @property
    def dom(self) -> Bounds:
        return Bounds(self.start, self.extent)

    @property
    def iter_type(self) -> int:
        """TVM's number for the kind."""
        return {AxisKind.SPATIAL: 0, AxisKind.REDUCE: 2, AxisKind.SCAN: 3, AxisKind.OPAQUE: 4}[self.kind]


@dataclass(frozen=True, eq=False)
class Region:
    """A box of a buffer."""

    buffer: Buffer
    starts: tuple[Expr, ...]
    extents: tuple[Expr, ...]

    @property
    def region(self) -> tuple[Bounds, ...]:
        return tuple(map(Bounds, self.starts, self.extents))


@dataclass(frozen=True, eq=False)
class Match:
    """Names a region as a buffer of its own, whose dimensions are the region's last ones. The rest have extent 1."""

    buffer: Buffer
    source: Region


@dataclass(frozen=True, eq=False, repr=False)
class Block(Stmt):
    """The unit of scheduling: a computation at one point of its axes, skipped where `predicate` is false.

    `init` runs before `body` where every reduce axis is at its start. `declared_reads` and `declared_writes` are
    what a script said, if it did. They are checked and give buffers their order, but analysis goes by the body.
    `identity` stays the same across rewrites.
    """

    name: str
    axes: tuple[Axis, ...]
    body: Body
    init: Body = ()
    predicate: Expr = TRUE
    matches: tuple[Match, ...] = ()
    declared_reads: tuple[Region, ...] | None = None
    declared_writes: tuple[Region, ...] | None = None
    annotations: Mapping[str, Any] = field(default_factory=dict)
    identity: object = field(default_factory=object)

    @property
    def name_hint(self) -> str:
        return self.name

    @property
    def iter_vars(self) -> tuple[Axis, ...]:
        return self.axes

    @property
    def match_buffers(self) -> tuple[Match, ...]:
        return self.matches

    @property
    def alloc_buffers(self) -> tuple[Buffer, ...]:
        return tuple(stmt.buffer for stmt in self.body if isinstance(stmt, Allocate))

    @property
    def reads(self) -> tuple[Region, ...]:
        """The inputs, in the order in which primitives number them."""
        return self._known(self.declared_reads)

    @property
    def writes(self) -> tuple[Region, ...]:
        return self._known(self.declared_writes)

    def _known(self, regions: tuple[Region, ...] | None) -> tuple[Region, ...]:
        if regions is None:
            raise ScriptError(f'block "{self.name}" declares no regions; Schedule.get gives it with them inferred')
        return regions

    def axes_of(self, kind: AxisKind) -> list[Axis]:
        return [axis for axis in self.axes if axis.kind is kind]


@dataclass(frozen=True, eq=False, repr=False)
class PrimFunc(Attributed):
    """A function of loops and blocks. Its results are the buffers among its parameters that it writes.

    The body is the root block, and `annotations` are that block's.
    """

    params: tuple[Buffer | Var, ...]
    body: Body
    attrs: Mapping[str, Any] = field(default_factory=dict)
    annotations: Mapping[str, Any] = field(default_factory=dict)

    @cached_property
    def buffers(self) -> tuple[Buffer, ...]:
        """The parameters that are buffers."""
        return tuple(param for param in self.params if isinstance(param, Buffer))

    @property
    def buffer_map(self) -> dict[Buffer | Var, Buffer]:
        """TVM looks a buffer up by its parameter. Here the two are one."""
        return {buffer: buffer for buffer in self.buffers}

    @cached_property
    def implicit_sizes(self) -> tuple[Var, ...]:
        """The variables that a call binds from its arrays: each is a whole dimension, stride or offset of one."""
        explicit = {param for param in self.params if isinstance(param, Var)}
        sizes = (size for b in self.buffers for size in (*b.shape, *(b.strides or ()), b.elem_offset))
        return tuple(dict.fromkeys(size for size in sizes if isinstance(size, Var) and size not in explicit))

    @cached_property
    def sizes(self) -> tuple[Var, ...]:
        """The integer parameters, and then the implicit sizes."""
        explicit = (param for param in self.params if isinstance(param, Var) and param.dtype in dt.INTEGERS)
        return (*explicit, *self.implicit_sizes)

    @property
    def is_scheduled(self) -> bool:
        """Whether it is marked as scheduled by hand, by a primitive or in one of TVM's spellings."""
        return SCHEDULED in self.attrs or any(self.attrs.get(f"{ns}.is_scheduled") for ns in ("tir", "tirx"))

    def specialize(self, param_map: Mapping[Any, Any]) -> PrimFunc:
        """Fixes scalar parameters and sizes at numbers, and buffers at shapes. A key is one of those, or its name."""
        from treadle.ir.specializing import specialize

        return specialize(self, param_map)

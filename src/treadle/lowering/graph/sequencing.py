"""The statements of a graph's host function: launches, branches, loops, and the binding of sizes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from treadle import dtype as dt
from treadle.errors import ScriptError
from treadle.ir.expr import FALSE, ZERO, Address, Buffer, Call, Const, DataVar, Expr, Load, Text, Var, cast, select
from treadle.ir.graph import IN_PLACE, LARGEST_SIZE, Binding, Constant, Graph, IfCall, SizeCall, Value, WhileCall
from treadle.ir.stmt import Allocate, Assert, Body, Evaluate, If, Let, Stmt, Store, While
from treadle.lowering.graph.launches import Launch, Place, overflow_checks, size_checks
from treadle.lowering.graph.memory import greatest, plan_memory
from treadle.lowering.graph.updates import may_be_alike, plan_updates


class Sequencer:
    """Lowers a legalized graph. `given` has the arrays of its inputs and outputs, and `segments` hold the `weights`.

    Any other tensor is at an offset from the workspace. Each arena holds its tensors, and after them the scratch that
    its kernels use in turn.
    """

    def __init__(
        self,
        graph: Graph,
        launches: Sequence[Launch],
        given: Mapping[Value, Buffer],
        weights: Mapping[Constant, Place],
        segments: Sequence[Buffer],
    ) -> None:
        self._graph, self._weights, self._segments = graph, weights, segments
        self._launches = {launch.binding: launch for launch in launches}
        self._in_place = {launch.binding for launch in launches if launch.func.attrs.get(IN_PLACE)}
        self._owners, self._sources = plan_updates(graph, launches)
        self.plans = plan_memory(graph, self._owners)
        self.arena = Buffer("arena", (self.plans[None].size,), "uint8")
        self._bases = {size: ZERO if size is None else Var(f"{size.name}_arena") for size in self.plans}
        self._homes: dict[Value, Buffer | Expr] = {self._owners.get(v, v): buffer for v, buffer in given.items()}
        for size, plan in self.plans.items():
            self._homes.update({value: self._bases[size] + offset for value, offset in plan.offsets.items()})
        self._scratch: dict[Var | None, list[Expr]] = {size: [] for size in self.plans}
        for launch in launches:
            self._scratch[graph.last_size([launch.scratch])].append(launch.scratch)
        self._counts: dict[Var | None, list[Expr]] = {size: [] for size in self.plans}
        for tensor in dict.fromkeys(value.type for binding in graph.all_bindings for value in binding.results):
            self._counts[graph.last_size(tensor.shape)].append(tensor.size)

    def arena_bytes(self, size: Var | None) -> Expr:
        return self.plans[size].size + greatest(self._scratch[size])

    def lower(self, graph: Graph) -> tuple[list[Assert], list[Stmt]]:
        """The checks that come before the graph or one of its regions starts, and its statements."""
        checks = graph.by_last_size(size_checks(graph, self._launches, self._owners))
        body: list[Stmt] = []
        for binding in graph.bindings:
            call = binding.call
            if binding in self._in_place:
                name = self._launches[binding].name
                raise ScriptError(
                    f"kernel {name} works in place, so its first argument must be carried by a loop for it alone"
                )
            if binding in self._launches:
                body.append(self._launch(self._launches[binding]))
            elif isinstance(call, SizeCall):
                body += self._bind_size(call, checks[call.size])
            elif isinstance(call, IfCall):
                body += self._branch(binding, call)
            elif isinstance(call, WhileCall):
                body += self._loop(binding, call)
        return checks[None], body

    def source_of(self, output: Value) -> Value | None:
        """The input whose array an output may be."""
        source = self._sources.get(self._owners.get(output, output))
        return source if source is not None and may_be_alike(source.type, output.type) else None

    def offset(self, value: Value) -> Expr:
        """Of a tensor that is in an arena."""
        home = self._home(value)
        assert isinstance(home, Expr)
        return home

    def _home(self, value: Value) -> Buffer | Expr:
        return self._homes[self._owners.get(value, value)]

    def _address(self, arg: Value | Place) -> Expr:
        if isinstance(arg, Value) and isinstance(owner := self._owners.get(arg, arg), Constant):
            arg = self._weights[owner]
        if isinstance(arg, Place):
            return Address(self._segments[arg.segment], (Const(arg.offset),))
        home = self._home(arg)
        return Address(home, (ZERO,) * len(home.shape)) if isinstance(home, Buffer) else Address(self.arena, (home,))

    def _read(self, value: Value) -> tuple[Body, Expr]:
        """The only element of a tensor, after the statements that it needs."""
        if isinstance(owner := self._owners.get(value, value), Constant):
            return (), Const(owner.numpy().item(), value.dtype)
        home = self._home(value)
        if isinstance(home, Buffer):
            return (), Load(home, (ZERO,) * len(home.shape))
        scalar = Buffer(value.name, (), value.dtype)
        return (Allocate(scalar, home),), scalar[()]

    def _copy_to(self, flag: Buffer, value: Value) -> Body:
        setup, element = self._read(value)
        return (*setup, Store(flag, (), element))

    def _launch(self, launch: Launch) -> Stmt:
        func, arena = launch.func, self._graph.last_size([launch.scratch])
        operands: dict[Buffer | Var, Expr] = dict(
            [*zip(func.buffers, map(self._address, launch.tensors)), *launch.sizes.items()]
        )
        passed = [operands[param] for param in (*func.params, *func.implicit_sizes)]
        workspace = Address(self.arena, (self._bases[arena] + self.plans[arena].size,))
        return Evaluate(Call("call_kernel", (Text(launch.name), workspace, *passed), "int32"))

    def _bind_size(self, call: SizeCall, checks: Sequence[Assert]) -> Iterator[Stmt]:
        size, data, base = call.size, DataVar(f"{call.size.name}_data"), self._bases[call.size]
        assert isinstance(base, Var)
        setup, element = self._read(call.args[0])
        yield from setup
        yield Let(data, cast(element, dt.INDEX))
        message = f"the size {size.name} is {{0}}, but must be from 0 to {LARGEST_SIZE}"
        yield Assert((data >= 0) & (data <= LARGEST_SIZE), message, (data,))
        yield Let(size, data)
        lets = self.plans[size].lets
        amounts = [*self._counts[size], *(let.value for let in lets), *self._scratch[size]]
        yield from overflow_checks(self._graph, amounts)
        yield from (*checks, *lets)
        yield Let(base, Call("allocate_block", (Const(self._graph.data_sizes[size]), self.arena_bytes(size)), dt.INDEX))

    def _region(self, region: Graph, destinations: Sequence[Buffer | Expr]) -> Body:
        self._homes.update(zip((self._owners.get(value, value) for value in region.outputs), destinations))
        checks, body = self.lower(region)
        return (*checks, *body)

    def _branch(self, binding: Binding, call: IfCall) -> Body:
        # Even a constant goes through the flag: a back end numbers the launches that it emits, so it must emit all.
        flag, results = Buffer("condition", (), "bool"), list(map(self._home, binding.results))
        then, otherwise = (self._region(region, results) for region in call.regions)
        return Allocate(flag), *self._copy_to(flag, call.args[0]), If(flag[()], then, otherwise)

    def _loop(self, binding: Binding, call: WhileCall) -> Body:
        """Each carried tensor has two places. An iteration reads one and writes the other, so nothing is copied.

        One that is updated in place keeps to the first.
        """
        (region,), flag, is_odd = call.regions, Buffer("condition", (), "bool"), Buffer("is_odd", (), "bool")
        pairs = [(self.offset(start), self.offset(result)) for start, result in zip(call.args, binding.results)]
        updates = [each for each in region.bindings if each in self._in_place and region.replaces_param(each)]
        for update in updates:
            self._in_place.remove(update)
            position = region.outputs.index(update.results[0])
            pairs[position] = pairs[position][0], pairs[position][0]
        for param, result, (first, second) in zip(region.params, binding.results, pairs):
            self._homes[param] = self._homes[result] = select(is_odd[()], second, first)
        body = self._region(region, [select(is_odd[()], first, second) for first, second in pairs])
        turn = (*self._copy_to(flag, region.outputs[0]), Store(is_odd, (), ~is_odd[()]))
        start = Allocate(flag), Allocate(is_odd), Store(is_odd, (), FALSE), *self._copy_to(flag, call.args[0])
        return *start, While(flag[()], (*body, *turn))

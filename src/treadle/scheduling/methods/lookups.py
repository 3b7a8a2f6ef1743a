"""Steps that find blocks and loops, and change nothing."""

from treadle.analysis.accesses import footprint
from treadle.ir.stmt import Allocate, Block, Body
from treadle.ir.visit import blocks_in, walk
from treadle.scheduling.legality.dataflow import scope_footprint
from treadle.scheduling.state import ScheduleState, step
from treadle.scheduling.trace import BlockLike, BlockRV, LoopRV
from treadle.scheduling.tree import position_of


def _outermost_blocks(body: Body) -> list[Block]:
    nested = {inner for outer in blocks_in(body) for inner in blocks_in((*outer.init, *outer.body))}
    return [block for block in blocks_in(body) if block not in nested]


class LookupMethods(ScheduleState):
    @step
    def work_on(self, func_name: str) -> None:
        """Chooses the function in which blocks are looked for by name."""
        self._function = self._name(func_name)

    @step
    def get_block(self, name: str, func_name: str | None = None) -> BlockRV:
        """The block of this name. "root" is the whole function."""
        function = self._name(func_name)
        if name == "root" and all(block.name != name for block in self._blocks(function)):
            return BlockRV(function, None)
        return BlockRV(function, self._named_block(name, function).identity)

    get_sblock = get_block

    @step
    def enter_postproc(self) -> None:
        """Marks the steps from here on as those that a trace leaves out if it is given `remove_postproc`."""

    @step
    def get_loops(self, block: BlockLike) -> list[LoopRV]:
        """The loops around a block, the outermost first, up to any block around it."""
        function, found = self._statement(block)
        loops = position_of(self.mod[function], found).loops if found else []
        return [LoopRV(function, loop.var) for loop in loops]

    @step
    def get_child_blocks(self, block_or_loop: BlockLike | LoopRV) -> list[BlockRV]:
        """The outermost blocks inside a block or a loop."""
        function, owner = self._statement(block_or_loop)
        return [BlockRV(function, block.identity) for block in _outermost_blocks((owner or self.mod[function]).body)]

    @step
    def get_output_blocks(self, scope_block: BlockLike) -> list[BlockRV]:
        """The outermost blocks inside a block that write a buffer which it does not allocate."""
        function, scope = self._statement(scope_block)
        body = (scope or self.mod[function]).body
        own = {stmt.buffer for stmt in walk(body) if isinstance(stmt, Allocate)}
        writers = (
            block for block in _outermost_blocks(body) if not own.issuperset(footprint(block).outside(write=True))
        )
        return [BlockRV(function, block.identity) for block in writers]

    @step
    def get_producers(self, block: BlockLike) -> list[BlockRV]:
        """The earlier blocks of its scope that write what it reads."""
        return self._neighbours(block, producers=True)

    @step
    def get_consumers(self, block: BlockLike) -> list[BlockRV]:
        """The later blocks of its scope that read what it writes."""
        return self._neighbours(block, producers=False)

    def _neighbours(self, block: BlockLike, producers: bool) -> list[BlockRV]:
        function, found = self._block(block)
        accesses = scope_footprint(self.mod[function], position_of(self.mod[function], found).scope)
        identities = {}
        for mine in accesses.under(found):
            for other in accesses.by_buffer[mine.buffer]:
                write, read = (other, mine) if producers else (mine, other)
                owner = next((stmt for stmt in other.site.path if isinstance(stmt, Block)), found)
                if write.is_write and not read.is_write and write.position < read.position and owner is not found:
                    identities[owner.identity] = other.position
        return [BlockRV(function, identity) for identity in sorted(identities, key=identities.__getitem__)]

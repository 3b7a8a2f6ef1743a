"""Steps that make a choice at random. The trace records it as `decision=`, and so replays exactly."""

from collections.abc import Sequence

from treadle.scheduling.methods.lookups import LookupMethods
from treadle.scheduling.methods.placement import PlacementMethods
from treadle.scheduling.primitives import sampling
from treadle.scheduling.state import step
from treadle.scheduling.trace import AT_ROOT, INLINED, BlockLike, ExprRV, LoopRV
from treadle.scheduling.tree import Refusal


class SamplingMethods(LookupMethods, PlacementMethods):
    @step
    def sample_perfect_tile(
        self, loop: LoopRV, n: int, max_innermost_factor: int = 16, decision: Sequence[int] | None = None
    ) -> list[ExprRV]:
        """`n` factors for `split`, whose product is the loop's extent. If that is symbolic, the first is None.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            (i,) = sch.get_loops("B")
            sch.split(i, sch.sample_perfect_tile(i, 2, decision=[2, 4]))

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i_0, i_1 in T.grid(2, 4):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i_0 * 4 + i_1)
                        B[vi] = A[vi] * 2.0
        """
        self._decision = factors = sampling.perfect_tile(
            self._random, self._loop(loop), n, max_innermost_factor, decision
        )
        return [ExprRV(None if factor == sampling.INFERRED else factor) for factor in factors]

    @step
    def sample_categorical(
        self, candidates: Sequence[int], probs: Sequence[float], decision: int | None = None
    ) -> ExprRV:
        """One of the candidates, each as likely as its weight in `probs`. The decision is its position.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0

        Step::

            lanes = sch.sample_categorical([2, 4], [0.5, 0.5], decision=1)
            sch.split(sch.get_loops("B")[0], [None, lanes])

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), B: T.Buffer((8,))):
                for i_0, i_1 in T.grid(2, 4):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i_0 * 4 + i_1)
                        B[vi] = A[vi] * 2.0
        """
        self._decision = position = sampling.category(self._random, probs, len(candidates), decision)
        return ExprRV(candidates[position])

    @step
    def sample_compute_location(self, block: BlockLike, decision: int | None = None) -> LoopRV:
        """A place that `compute_at` accepts for a block.

        The decision is the position of a loop around its first consumer, or -1 to leave it, or -2 to inline it.

        Before::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                for i in range(8):
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0

        Step::

            sch.compute_at("B", sch.sample_compute_location("B", decision=0))

        After::

            @T.prim_func
            def main(A: T.Buffer((8,)), C: T.Buffer((8,))):
                B = T.alloc_buffer((8,))
                for i in range(8):
                    with T.block("B"):
                        vi = T.axis.spatial(8, i)
                        B[vi] = A[vi] * 2.0
                    with T.block("C"):
                        vi = T.axis.spatial(8, i)
                        C[vi] = B[vi] + 1.0
        """
        function, found = self._block(block)
        trial = self.copy()
        around = [loop for consumer in trial.get_consumers(block)[:1] for loop in trial.get_loops(consumer)]
        places = {-2: LoopRV(function, INLINED), -1: LoopRV(function, AT_ROOT), **dict(enumerate(around))}
        if decision is None:
            trial._handles.update(places.values())
            legal = [key for key, place in places.items() if trial._accepts(PlacementMethods.compute_at, block, place)]
            decision = self._random.choice(legal)
        if decision not in places:
            raise Refusal(f"there is no location {decision}", found, f"Give a decision from -2 to {len(around) - 1}.")
        self._decision = decision
        return places[decision]

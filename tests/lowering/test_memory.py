import itertools
import random

import pytest

from treadle.arith.analyzer import simplify
from treadle.ir.expr import Const, SizeVar, as_indices
from treadle.ir.graph import Binding, Graph, KernelCall, TensorType, Value
from treadle.ir.visit import substitute
from treadle.lowering.graph.memory import plan_memory, storage_owners
from treadle.ops.operator import OPERATORS

N = SizeVar("n")


def tensor(size):
    return Value("t", TensorType(as_indices([size]), "float32"))


def launch(size, *args):
    return Binding((tensor(size),), KernelCall("kernel", args))


@pytest.mark.parametrize("seed", range(20))
def test_tensors_alive_together_never_overlap(seed):
    rng = random.Random(seed)
    values, bindings, lives, storage = [tensor(N)], [], {}, {}
    for step in range(40):
        args = rng.choices(values[-6:], k=rng.randint(1, 2))
        if rng.random() < 0.2:
            binding = Binding((tensor(args[0].shape[0]),), OPERATORS["reshape"](args[0], args[0].shape))
            storage[binding.result] = storage.get(args[0], args[0])
        else:
            binding = launch(rng.choice([0, 1, 100, 70_000, N, N * 9, N * N]), *args)
            lives[binding.result] = {step}
            for arg in args:
                lives.get(storage.get(arg, arg), set()).add(step)
        bindings.append(binding)
        values.append(binding.result)
    graph = Graph((values[0],), tuple(bindings), (values[-1],), ("y",))
    plan = plan_memory(graph, storage_owners(graph))[None]
    assert plan.offsets.keys() == lives.keys() - {storage.get(values[-1], values[-1])}

    for n in (0, 3, 5000):
        known = {N: Const(n)}

        def number(expr, known=known):
            return int(simplify(substitute(expr, known)))

        for let in plan.lets:
            known[let.var] = Const(number(let.value))
        spans = {v: range(number(at), number(at + v.shape[0] * 4)) for v, at in plan.offsets.items()}
        assert all(span.start % 64 == 0 and span.stop <= number(plan.size) for span in spans.values())
        for a, b in itertools.combinations(spans, 2):
            if min(lives[a]) <= max(lives[b]) and min(lives[b]) <= max(lives[a]):
                assert max(spans[a].start, spans[b].start) >= min(spans[a].stop, spans[b].stop)


def test_a_long_chain_needs_two_tensors():
    start = tensor(256)
    bindings = [launch(256, start)]
    for _ in range(10_000):
        bindings.append(launch(256, bindings[-1].result))
    assert int(plan_memory(Graph((start,), tuple(bindings), (bindings[-1].result,), ("y",)), {})[None].size) == 2048

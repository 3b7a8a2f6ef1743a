"""The random graphs through the importer and the graph passes, and then interpreted, which is far quicker."""

import treadle as td
from fuzz.graphs import assert_right, grow, outcome, random_model


def _compare(g, outputs):
    model = random_model(g, outputs)
    with td.record_passes() as passes:
        td.get_pipeline()(td.from_onnx(model))
    mod = next(each.before for each in passes if each.name == "fuse_and_legalize")  # kernels are slow to interpret
    for call in range(g.calls):
        found = td.interpret(mod, *(g.tensors[each.name].values[call] for each in model.graph.input))
        assert_right(g, call, dict(zip(outputs, found if len(outputs) > 1 else [found], strict=True)))


def check(seed):
    g, outputs = grow(seed, most_moves=16, kinds=("any", "any", "image", "image", "sequence"))
    yield outcome(g, lambda: _compare(g, outputs))

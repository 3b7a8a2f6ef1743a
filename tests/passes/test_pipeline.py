import random
import time
from itertools import pairwise

import pytest
from support.graph_sketch import Sketch, assert_same_answers, kernels, legalized
from support.onnx_lookup import save_lookup

from treadle import driver
from treadle.errors import ScriptError, TargetError, UnsupportedError
from treadle.ir.equality import structural_equal
from treadle.ir.expr import SizeVar
from treadle.ir.graph import Binding, KernelCall, OpKind, Value
from treadle.ir.module import Module
from treadle.ir.visit import blocks_in
from treadle.passes.pipeline import get_pipeline
from treadle.passes.recording import record_passes


def test_kernels_are_named_for_each_call_and_shared_when_alike():
    s = Sketch()
    x = s.input(2, 3)
    mod = legalized(s.graph(s.dense(s.dense(x, 3), 3), s("add", x, x)))
    calls = [(binding.call.kernel, binding.sources) for binding in mod["main"].bindings]
    assert calls == [
        ("fused_matmul_add", ("node0", "node1")),
        ("fused_matmul_add_1", ("node2", "node3")),
        ("add", ("node4",)),
    ]
    assert mod["fused_matmul_add"] is mod["fused_matmul_add_1"]
    assert [block.name for block in blocks_in(mod["add"].body)] == ["T_add"]


def test_each_output_gets_memory_of_its_own():
    s = Sketch()
    x = s.input(2, 3)
    y = s("exp", x)
    mod = legalized(s.graph(x, s.weight(2), y, y, s("flatten", y), s("flatten", x)))
    assert kernels(mod) == ["exp", *["copy"] * 5]


def test_sizes_that_no_shape_gives_are_passed():
    s, n = Sketch(), SizeVar("n")
    mod = legalized(s.graph(s("exp", s("flatten", s.input(n, 2)))))
    assert mod["main"].bindings[-1].call.sizes == (n,)


def test_existing_kernels_are_left_alone():
    s = Sketch()
    x = s.input(2, 3)
    func = legalized(s.graph(s("sin", x)))["sin"]
    y = Value("y", x.type)
    s.bindings.append(Binding((y,), KernelCall("exp", (s("exp", x),))))
    before = Module({"exp": func, "unused": func, "main": s.graph(s("abs", y))})
    after = get_pipeline()(before)
    assert [binding.call.kernel for binding in after["main"].bindings] == ["exp_1", "exp", "abs"]
    assert after["exp"] is after["unused"] is func


def test_passes_are_recorded():
    s = Sketch()
    before = Module({"main": s.graph(s("exp", s.input(2)))})
    with record_passes() as passes:
        after = get_pipeline()(before)
    get_pipeline()(before)
    assert passes[0].before is before and passes[-1].after is after
    assert all(a.after is b.before and a.seconds >= 0 for a, b in pairwise(passes))
    assert "choose_layout" in [each.name for each in passes]


def test_the_compile_cache_hides_no_pass(tmp_path):
    save_lookup(tmp_path / "m.onnx")
    driver.compile(tmp_path / "m.onnx", shapes={"ids": (1, 2)})
    with record_passes() as passes:
        driver.compile(tmp_path / "m.onnx", shapes={"ids": (1, 2)})
    assert passes


def test_bad_options_are_refused():
    with pytest.raises(UnsupportedError, match="int4"):
        get_pipeline(precision="int4")
    with pytest.raises(TargetError, match="abacus"):
        get_pipeline("abacus")


def test_a_long_graph_takes_linear_time():
    def seconds(layers):
        s = Sketch()
        x = s.input(2, 2)
        for _ in range(layers):
            x = s("add", s("permute_dims", s("tanh", x)), x)
        start = time.process_time()
        get_pipeline()(Module({"main": s.graph(x)}))
        return time.process_time() - start

    assert seconds(1600) < 24 * max(seconds(200), 0.05)


def random_graph(seed):
    """Small sizes that often coincide, so that many calls fit and a mixed-up axis still passes the shape rules."""
    choose, s = random.Random(seed), Sketch(seed)
    values = [s.input(choose.choice([1, 2]), 4, choose.choice([2, 4]), 4)]

    def axis(x):
        return choose.randrange(-len(x.shape), len(x.shape))

    def operand(x):
        shape = x.type.static_shape[choose.randrange(len(x.shape)) :]
        return choose.choice([*values[-4:], s.weight(*(choose.choice([1, size]) for size in shape))])

    steps = [
        lambda x: s(choose.choice(["tanh", "nn.relu", "negative"]), x),
        lambda x: s(choose.choice(["add", "multiply", "maximum"]), *choose.sample([x, operand(x)], 2)),
        lambda x: s(choose.choice(["add", "multiply"]), x, operand(x)),
        lambda x: s.conv(x, 4, choose.choice([1, 3]), bias=choose.random() < 0.5),
        lambda x: s.conv(x, 2),
        lambda x: s.batch_norm(x),
        lambda x: s.dense(x, choose.choice([2, 4])),
        lambda x: s("matmul", x, choose.choice(values)),
        lambda x: s("nn.max_pool2d", x, 3, padding=1),
        lambda x: s("permute_dims", x, choose.sample(range(len(x.shape)), len(x.shape))),
        lambda x: s("permute_dims", x, choose.choice([(0, 2, 3, 1), (0, 3, 1, 2)])),
        lambda x: s("reshape", x, choose.choice([(-1, 4), (2, -1, 2), (1, 4, -1), (-1, 2, 2, 2), (1, 4, -1, 4)])),
        lambda x: s(choose.choice(["mean", "max"]), x, choose.choice([-1, axis(x)]), choose.random() < 0.7),
        lambda x: s("nn.softmax", x, axis(x)),
        lambda x: s("concat", [x, choose.choice(values)], axis(x)),
        lambda x: choose.choice(s("split", x, 2, axis(x))),
    ]
    while len(values) < 16:
        x = choose.choice(values[-2:])
        try:
            y = choose.choice(steps)(x)
        except ScriptError:
            continue
        if len(y.shape) > 1 and 0 < int(y.type.size) <= 256:
            values.append(y)
    return s.graph(values[-1], values[-2], choose.choice(values))


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_keep_their_answers_and_a_second_run_changes_nothing(seed):
    graph = random_graph(seed)
    mod = get_pipeline()(Module({"main": graph}))
    assert_same_answers(graph, mod)
    calls = [binding.call for binding in mod["main"].bindings]
    assert all(isinstance(call, KernelCall) or call.op.kind is OpKind.RESHAPE for call in calls)
    assert all(sum(map(kernel.split().count, ["conv2d", "matmul", "max_pool2d"])) <= 1 for kernel in kernels(mod))
    assert structural_equal(get_pipeline()(mod), mod)

"""What is printed parses back to the same IR, and then prints the same."""

import gc
import random
import runpy
import struct

import numpy as np
import pytest

from treadle import dtype as dt
from treadle import ops, schedules, te
from treadle.driver.checking import Schedule
from treadle.errors import ScriptError
from treadle.ir import expr as ex
from treadle.ir import stmt as st
from treadle.ir.builder import GraphBuilder
from treadle.ir.equality import fingerprint, structural_equal
from treadle.ir.expr import Address, Binary, Buffer, Call, Cast, Const, Select, SizeVar, Text, Var, as_indices
from treadle.ir.graph import Binding, Constant, Graph, KernelCall, TensorType, Value
from treadle.ir.module import Module
from treadle.ir.printer import print_script
from treadle.lowering.pipeline import lower
from treadle.ops.operator import OPERATORS
from treadle.passes.pipeline import get_pipeline
from treadle.script import I, R
from treadle.script.parser import parse

HOSTILE = ["a/b:0", "int", 'x"; //', "for", "T", "R", "range", "float", "cls", "Module", "", "0", "é\n'\\", "__x", "i"]


def round_trip(node):
    text = node.script()
    parsed = parse(text)
    assert structural_equal(parsed, node), text
    assert parsed.script() == text
    return parsed


def tensor(name, shape, dtype="float32"):
    return Value(name, TensorType(as_indices(shape), dtype))


def every_statement():
    n, stride, offset, count = SizeVar("n"), SizeVar("s"), SizeVar("o"), SizeVar("count")
    scale, pointer, signed = Var("scale", "float32"), Var("p", "handle"), Var("signed", "int32")
    a = Buffer("A", (n, Const(8)), strides=(stride, Const(1)), elem_offset=offset)
    out, total = Buffer("out", (Const(8),), "float16", "shared"), Buffer("total", (), "int32", "local")
    row = Buffer("row", (Const(4),), elem_offset=SizeVar("row_offset"))
    i, j, vi, vj, vk, x = Var("i"), Var("j"), Var("vi"), Var("vj"), Var("vk"), Var("x", "float32")
    region = st.Region(a, (vi, vj + 1), (Const(1), Const(4)))
    axes = (
        st.Axis(vi, n - 2, st.AxisKind.SCAN, i, Const(2)),
        st.Axis(vj, Const(3), st.AxisKind.REDUCE, j),
        st.Axis(vk, Const(1), st.AxisKind.OPAQUE, Const(0)),
    )
    store = st.Store(out, (vk,), (x * scale).astype("float16"))
    block = st.Block(
        'a "block"',
        axes,
        (st.Let(x, row[vj]), store),
        init=(st.Store(out, (vk,), Const(0, "float16")),),
        predicate=(i + j < n) & ~(j == 1),
        matches=(st.Match(row, region),),
        declared_reads=(region, st.Region(row, (Const(0),), (Const(4),))),
        declared_writes=(),
        annotations={"hint": (1, "two", 3.5)},
    )
    threads, thread = Call("thread_count", (), "int64"), Call("thread_index", (), "int64")
    calls = (
        Call("call_extern", (Text("f"), Address(a, (n - 1, Const(0))), pointer, scale, Const(1, "int32")), "float64"),
        Call("call_kernel", (Text("k"), pointer, count), "int32"),
        Call("prefetch", (Address(total, ()), Const(64)), "handle"),
        Const(0),
    )
    inner = st.For(j, Const(3), (block,), st.LoopKind.UNROLLED, annotations={"pragma": Const(4, "int32")})
    body = (
        st.Allocate(total, thread * 64),
        st.Assert(count < n, "{0} is not below {1}", (count, n)),
        st.Assert(ex.TRUE, "never"),
        st.For(i, n - 2, (inner,), st.LoopKind.THREAD, Const(2), "threadIdx.x"),
        st.For(i, count, (), st.LoopKind.PARALLEL),
        st.While(total[()] < signed, (st.Store(total, (), total[()] + 1),)),
        st.If(n > 1, (), (st.If(ex.FALSE, tuple(map(st.Evaluate, calls)), (st.Let(Var("y"), Const(3)),)),)),
        st.Block("root", (), ()),
    )
    attrs = {"workspace": threads * n, "fused_ops": ("add",), "limit": float("-inf"), "nested": {"none": None}}
    return st.PrimFunc((a, out, scale, pointer, count, signed), body, attrs, {"unroll": 16})


def test_every_kind_of_statement():
    func = every_statement()
    parsed = round_trip(func)
    assert fingerprint(parsed) == fingerprint(func)
    assert parsed.attrs["fused_ops"] == ("add",)


def test_printed_text_is_also_python(tmp_path):
    x = tensor("a/b", (SizeVar("n"), 4))
    builder = GraphBuilder([x])
    graph = builder.finish([builder.emit(OPERATORS["exp"](x))], ["y:0"])
    module = Module({"a/kernel": every_statement(), "main": graph}, {"source_files": ("w.bin",)})
    path = tmp_path / "printed.py"
    path.write_text(f"from treadle.script import I, R, T\n{module.script()}\n")
    assert runpy.run_path(str(path))["Module"].script() == module.script()


def random_expr(rng, dtype, depth, leaves):
    """Built from the classes, so that it holds nodes that the usual spellings would fold."""

    def operand(type=dtype):
        return random_expr(rng, type, depth - 1, leaves)

    if depth == 0 or rng.random() < 0.1:
        number = rng.choice([0, 1, -1, 7, -(2**63), 2**40, *([0.1, -0.0, 1e-40] if dtype in dt.FLOATS else [])])
        return leaves[dtype] if rng.random() < 0.5 else Const(number, dtype)
    other = rng.choice([type for type in leaves if type != dtype])
    makers = [lambda: Cast(operand(other), dtype), lambda: Select(operand("bool"), operand(), operand())]
    if dtype == "bool":
        operators, unary = ex.LOGICAL | {"==", "!="}, ["not"]
        makers.append(lambda: Binary(rng.choice(sorted(ex.COMPARISONS)), operand(other), operand(other)))
    elif dtype in dt.FLOATS:
        operators, unary = ex.ARITHMETIC, ["neg", "abs", "exp", "round"]
        makers.append(lambda: Call("pow", (operand(), operand()), dtype))
    else:
        operators, unary = (ex.ARITHMETIC - {"/"}) | ex.BITWISE | ex.INTEGER_DIVISIONS, ["neg", "abs", "not"]
    if dtype == "int64":
        makers.append(lambda: ex.reinterpret(operand("float64"), dtype))
    makers.append(lambda: Call(rng.choice(unary), (operand(),), dtype))
    makers += [lambda: Binary(rng.choice(sorted(operators)), operand(), operand())] * 4
    return rng.choice(makers)()


def test_random_expressions_come_back_as_the_same_nodes():
    rng = random.Random(0)
    leaves = {type: Var("x", type) for type in ("bool", "uint8", "int32", "int64", "bfloat16", "float32", "float64")}
    for _ in range(300):
        dtype = rng.choice(list(leaves))
        out = Buffer("out", (), dtype)
        round_trip(st.PrimFunc((out, *leaves.values()), (st.Store(out, (), random_expr(rng, dtype, 4, leaves)),)))


@pytest.mark.parametrize("dtype", list(dt.FLOATS))
@pytest.mark.filterwarnings("ignore:invalid value")
def test_floats_keep_their_bits(dtype):
    type, rng = dt.to_numpy(dtype), np.random.default_rng(0)
    special = np.array([np.inf, -np.inf, np.nan, -np.nan, -0.0, 0.1, *dt.limits(dtype)], type)
    payloads = (special[:4].view(f"uint{dt.BITS[dtype]}") + 1).view(type)
    data = np.concatenate([special, payloads, rng.integers(0, 256, 148 * type.itemsize, np.uint8).view(type)])
    out = Buffer("out", (), dtype)
    func = st.PrimFunc((out,), tuple(st.Store(out, (), Const(value, dtype)) for value in data))
    for before, after in zip(func.body, parse(func.script()).body):
        assert struct.pack("d", before.value.value) == struct.pack("d", after.value.value)
    constants = tuple(Constant.of(row) for row in data.reshape(-1, 2, 8))
    parsed = parse(Graph((), (), constants, tuple(f"c{i}" for i in range(len(constants)))).script())
    assert b"".join(output.numpy().tobytes() for output in parsed.outputs) == data.tobytes()


def test_hostile_names_in_a_kernel():
    buffers = [Buffer(name, (SizeVar(name),)) for name in HOSTILE]
    loops = [Var(name) for name in HOSTILE]
    body = tuple(st.Block(b.name, (), (st.Store(b, (sum(loops),), Const(np.inf, "float32")),)) for b in buffers)
    for var in loops:
        body = (st.For(var, Const(2), body),)
    parsed = round_trip(st.PrimFunc(tuple(buffers), body, {"global_symbol": "a b", "x": float("nan")}))
    assert parsed.attrs["global_symbol"] == "a b"


def test_names_that_matter_survive_in_a_module():
    n = SizeVar("batch size")
    params = tuple(tensor(name, (n, 2)) for name in HOSTILE)
    a = te.placeholder((te.var("n"), 2))
    kernel = te.create_prim_func([a, te.compute(a.shape, lambda i, j: a[i, j], name='x"; //')])
    results = [tensor(name, (n, 2)) for name in HOSTILE]
    bindings = tuple(Binding((y,), KernelCall(x.name, (x,)), (x.name, "b")) for x, y in zip(params, results))
    graph = Graph(params, bindings, (*results, params[0], results[0]), (*HOSTILE, "in", HOSTILE[0]))
    module = Module({**dict.fromkeys(HOSTILE, kernel), "main": graph})
    parsed = round_trip(module)
    assert list(parsed) == list(module)
    assert [param.name for param in parsed["main"].params] == HOSTILE
    assert parsed["main"].output_names == graph.output_names
    assert [binding.sources for binding in parsed["main"].bindings] == [binding.sources for binding in bindings]
    round_trip(graph)


def test_graph_with_sizes_tuples_constants_and_requirements():
    n, m = SizeVar("n"), SizeVar("m")
    x, y = tensor("x", (n, 6)), tensor("y", (m, n * 2))
    builder = GraphBuilder([x, y])
    builder.require(n <= m, "n is {0}", n)
    left, right = builder.emit_all(OPERATORS["split"](x, 2, axis=1))
    joined = builder.emit(OPERATORS["concat"]([left, right, left], axis=1))
    weight = Constant.of(np.arange(90, dtype="float32").reshape(9, 10), "w")
    flat = builder.emit(OPERATORS["reshape"](builder.emit(OPERATORS["matmul"](joined, weight)), (n * 10,)))
    results = (tensor("u", (m,)), tensor("v", (), "bool"))
    builder.bindings.append(Binding(results, KernelCall("k", (flat, Constant.of(np.zeros((0, 3)))), (m, Const(2)))))
    round_trip(builder.finish([*results, weight, Constant.of(True)], "abcd"))


def test_a_large_constant_is_a_reference_to_a_live_one():
    graph = Graph((), (), (Constant.of(np.arange(1000) + 0.25),), ("c",))
    text = graph.script()
    assert len(text) < 400
    assert parse(text).outputs[0] is graph.outputs[0]
    del graph
    gc.collect()
    with pytest.raises(ScriptError, match="does not hold its data"):
        parse(text)


def test_named_constants_are_never_fetched():
    constant = Constant("w", TensorType((), "float32"), pytest.fail)
    graph = Graph((), (), (constant,), ("c",))
    parsed = parse(print_script(graph, name_constant=lambda _: "w/0"), constants={"w/0": constant})
    assert structural_equal(parsed, graph)


def test_shared_parts_print_once():
    x, out = Var("x", "float32"), Buffer("out", ())
    value = x
    for _ in range(60):
        value = ex.select(value > 0, value, value * value)
    func = st.PrimFunc((x, out), (st.Store(out, (), value),))
    assert len(func.script(wrap=False)) < 10_000
    assert fingerprint(round_trip(func)) == fingerprint(func)


def test_library_kernels():
    x, w = te.placeholder((te.var("n"), 3, 8, 8), "float16"), te.placeholder((4, 3, 3, 3), "float16")
    round_trip(te.create_prim_func([x, w, ops.conv2d(x, w, padding=1)]))


def test_a_free_variable_is_not_named_like_an_earlier_local():
    local = st.If(ex.TRUE, (st.Let(Var("n"), Const(1)),))
    round_trip(st.PrimFunc((), (local, st.Evaluate(SizeVar("n")))))


def test_every_stage_of_a_model():
    @I.ir_module
    class Model:
        @R.function
        def main(x: R.Tensor(("n", 3, 6, 6), "float32"), w: R.Tensor((5, 3, 3, 3), "float32")):
            return R.nn.softmax(R.nn.relu(R.nn.conv2d(x, w, padding=1)), axis=1)

    for func in round_trip(get_pipeline()(round_trip(Model))).functions.values():
        if isinstance(func, st.PrimFunc):
            sch = Schedule(func)
            schedules.apply(sch, "cpu")
            round_trip(lower(round_trip(sch.mod["main"])))


def test_empty_things():
    for node in (Module({}), st.PrimFunc((), ()), Graph((), (), (), ())):
        round_trip(node)

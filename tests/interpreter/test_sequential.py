"""The meaning of each statement and expression, against values worked out from their definitions."""

import math

import numpy as np
import pytest

from treadle import dtype as dt
from treadle import te
from treadle.errors import InputError, ScriptError, UnsupportedError
from treadle.interpreter import interpret
from treadle.ir.expr import (
    ONE,
    ZERO,
    Address,
    Buffer,
    Call,
    Const,
    SizeVar,
    Text,
    Var,
    as_indices,
    binary,
    call,
    cast,
    reinterpret,
    select,
)
from treadle.ir.module import Module
from treadle.ir.stmt import (
    Allocate,
    Assert,
    Axis,
    AxisKind,
    Block,
    Evaluate,
    For,
    If,
    Let,
    Match,
    PrimFunc,
    Region,
    Store,
    While,
)


def buffer(name, *shape, dtype="int64", **fields):
    return Buffer(name, as_indices(shape), dtype, **fields)


def value_of(function, dtype, *operands):
    """`function` of operands that are read from memory, so that nothing is folded first."""
    a = buffer("a", len(operands), dtype=dtype)
    expr = function(*(a[i] for i in range(len(operands))))
    result, out = buffer("result", dtype=expr.dtype), np.empty((), dt.to_numpy(expr.dtype))
    interpret(PrimFunc((a, result), (Store(result, (), expr),)), np.array(operands, dt.to_numpy(dtype)), out)
    return out.item()


@pytest.mark.parametrize(
    ("op", "dtype", "a", "b", "wanted"),
    [
        ("//", "int32", -7, 2, -4), ("%", "int32", -7, 2, 1),
        ("truncdiv", "int32", -7, 2, -3), ("truncmod", "int32", -7, 2, -1),
        *((op, "int64", 5, 0, 0) for op in ("//", "%", "truncdiv", "truncmod")),
        ("truncdiv", "int64", -(2**63), -1, -(2**63)), ("%", "int64", -(2**63), -1, 0),
        ("+", "int8", 127, 1, -128), ("-", "uint8", 0, 1, 255), ("*", "int64", 2**62, 4, 0),
        ("<<", "int32", 1, 32, 0), (">>", "int32", -8, 40, -1), (">>", "uint64", 2**63, 64, 0),
        ("<<", "int8", 1, -1, 0),
        ("+", "float16", 2048, 1, 2048), ("+", "bfloat16", 256, 1, 256), ("+", "float32", 2**24, 1, 2**24),
        ("/", "float32", -1, 0, -math.inf), ("max", "float32", 1, math.nan, math.nan),
        ("min", "bfloat16", math.nan, 1, math.nan), ("!=", "float64", math.nan, math.nan, True),
        ("and", "bool", True, False, False), ("<", "uint64", 1, 2**63, True),
    ],
)  # fmt: skip
def test_operators(op, dtype, a, b, wanted):
    np.testing.assert_equal(value_of(lambda x, y: binary(op, x, y), dtype, a, b), wanted)


@pytest.mark.parametrize(
    ("function", "dtype", "x", "wanted"),
    [
        (lambda x: call("round", x), "float32", 2.5, 2),
        (lambda x: call("erf", x), "float64", 0.5, math.erf(0.5)),
        (lambda x: call("exp", x), "bfloat16", 1, 2.71875),
        (lambda x: call("pow", x, 3), "float16", -2, -8),
        (lambda x: ~x, "uint8", 1, 254),
        (lambda x: ~x, "bool", True, False),
        (abs, "int8", -128, -128),
        (lambda x: cast(x, "int32"), "float32", -1.9, -1),
        (lambda x: cast(x, "int8"), "int32", 200, -56),
        (lambda x: cast(cast(x, "bool"), "float32"), "float32", 2.5, 1),
        (lambda x: reinterpret(x, "uint32"), "float32", 1, 0x3F800000),
        (lambda x: reinterpret(x, "uint16"), "bfloat16", 1, 0x3F80),
        (lambda x: reinterpret(x, "bfloat16"), "uint16", 0x3F80, 1),
        (lambda x: x + Call("thread_count", (), "int64") * 10 + Call("thread_index", (), "int64"), "int64", 0, 10),
    ],
)
def test_functions_and_casts(function, dtype, x, wanted):
    assert value_of(function, dtype, x) == wanted


def test_a_shared_part_is_computed_once():
    def doubled(x):
        for _ in range(60):
            x = x + x
        return x

    assert value_of(doubled, "int64", 1) == 2**60


n, i, j = SizeVar("n"), Var("i"), Var("j")
A, B = buffer("A", n), buffer("B", n)


def run(*body, a=(1, 2, 3)):
    out = np.zeros(len(a), "int64")
    interpret(Module({"f": PrimFunc((A, B), body)}), np.array(a), out)
    return out.tolist()


def test_only_the_chosen_side_of_a_select_is_read():
    assert run(For(i, n, (Store(B, (i,), select(i > 0, A[i - 1], 9)),))) == [9, 1, 2]


@pytest.mark.parametrize("stmt", [Store(B, (ZERO,), A[n]), Store(B, (ZERO,), A[-1]), Store(B, (n - 4,), ONE)])
def test_an_access_out_of_range_is_an_error(stmt):
    with pytest.raises(InputError, match=r"out of range for [AB], of shape \[3\]"):
        run(stmt)


def test_control_flow_and_scalar_locals():
    x = buffer("x")
    step = If(x[()] % 2 == 0, (Store(x, (), x[()] // 2),), (Store(x, (), x[()] * 3 + 1),))
    collatz = (Let(j, A[i]), Allocate(x), Store(x, (), j), While(x[()] != 1, (step, Store(B, (i,), B[i] + 1))))
    assert run(For(i, n - 1, collatz, start=ONE), a=(9, 6, 27)) == [0, 8, 111]


def test_init_runs_at_the_start_of_the_reduction_and_the_predicate_skips():
    k = Var("k")
    axes = (Axis(k, n - 1, AxisKind.REDUCE, i * 2 + j + 1, start=ONE),)
    total = Block("sum", axes, (Store(B, (ZERO,), B[0] + A[k]),), (Store(B, (ZERO,), Const(100)),), i * 2 + j + 1 < n)
    assert run(For(i, Const(2), (For(j, Const(2), (total,)),)), a=(1, 2, 3, 4)) == [109, 0, 0, 0]


def test_a_match_is_a_view_and_binds_its_strides_and_offset():
    stride, offset = Var("stride"), Var("offset")
    whole, tile = buffer("whole", 2, 3, 4), buffer("tile", 2, 2, strides=(stride, ONE), elem_offset=offset)
    body = (Store(tile, (ZERO, ZERO), stride), Store(tile, (ONE, ONE), offset))
    block = Block("b", (), body, matches=(Match(tile, Region(whole, as_indices((1, 1, 2)), as_indices((1, 2, 2)))),))
    out = np.zeros((2, 3, 4), "int64")
    interpret(PrimFunc((whole,), (block,)), out)
    assert (out[1, 1, 2], out[1, 2, 3], out.sum()) == (4, 18, 22)


def test_each_allocation_is_undefined_afresh():
    scratch = buffer("scratch", 1)
    out = run(For(i, n, (Allocate(scratch), Store(B, (i,), scratch[0]), Store(scratch, (ZERO,), ZERO))))
    assert min(out) > 2**60


def test_assertions_and_effects():
    assert run(Evaluate(Call("prefetch", (Address(A, (n + 9,)), ZERO), "int32")), Assert(n == 3, "")) == [0, 0, 0]
    with pytest.raises(InputError, match="3 is not 1"):
        run(Assert(n == 1, "{0} is not {1}", (n, A[0])))
    with pytest.raises(UnsupportedError):
        run(Evaluate(Call("call_extern", (Text("puts"),), "int32")))
    with pytest.raises(ScriptError, match="i is used where it is not defined"):
        run(For(i, n, ()), Store(B, (i,), ONE))


def test_strides_and_scalars_are_bound_from_the_arguments():
    stride, scale = Var("stride"), Var("scale", "float32")
    a, out = buffer("a", n, strides=(stride,)), np.zeros(1, "float32")
    result = buffer("result", 1, dtype="float32")
    interpret(PrimFunc((a, scale, result), (Store(result, (ZERO,), stride * scale),)), np.arange(9)[::3], 0.5, out)
    assert out[0] == 1.5


def test_arguments_are_checked():
    a = te.placeholder((te.var("n"),), name="a")
    func = te.create_prim_func([a, te.compute((a.shape[0] * 2,), lambda i: a[i // 2], "b")])
    x, y = np.ones(2, "float32"), np.empty(4, "float32")
    interpret(func, x.astype(">f4"), y)
    assert y.tolist() == [1] * 4
    for args, message in [
        ((x,), "expected 2"),
        (([1.0, 1.0], y), "not list"),
        ((x.astype("float64"), y), "must be float32"),
        ((x[None], y), "must have shape"),
        ((x, y[:3]), "dimension 0 of b must be 4"),
        ((x, np.broadcast_to(y, 4)), "read-only"),
        ((y[:2], y), "overlap"),
    ]:
        with pytest.raises(InputError, match=message):
            interpret(func, *args)

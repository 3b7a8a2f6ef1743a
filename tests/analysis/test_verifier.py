"""What a function declares about itself is checked, not trusted."""

import textwrap
from dataclasses import replace

import pytest
from support.schedule_programs import PROGRAMS, matmul, program

import treadle as td
from treadle.ir.expr import Buffer, Const, Var
from treadle.ir.stmt import Allocate, For, If, PrimFunc, Store


@pytest.mark.parametrize("name", PROGRAMS)
def test_sound_programs_pass(name):
    td.verify(program(*PROGRAMS[name]))


def in_block(loop, *lines):
    return "\n".join([f"for i in {loop}:", "    with T.block('B'):", *(f"        {line}" for line in lines)])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("block B(i: 7) S: T.reads(A[vi]); B[vi] = A[vi + 1]", "reads more of A than T.reads says"),
        ("block B(i: 7) S: T.reads(); B[vi] = A[vi]", "reads more of A"),
        ("block B(i: 7) S: T.writes(B[0:4]); B[vi] = A[vi]", "writes more of B than T.writes says"),
        ("block B(i: 8) R: init B[vi] = 0; B[vi] += A[vi]", "indexes its result by a reduce axis"),
        (in_block("range(8)", "v = T.axis.spatial(4, i)", "B[v] = 0"), "leaves its domain"),
        (in_block("T.parallel(8)", "v = T.axis.spatial(8, i)", "B[0] += A[v]"), "loop i is parallel, but"),
        ("for i in T.vectorized(7): A[i + 1] = A[i]", "loop i is vectorized, but"),
        ("for i in T.parallel(8): B[T.Cast('int64', A[i])] = 1", "may write the same"),
    ],
)
def test_false_declarations(body, message):
    func = program("A[8] B[8]", "", body)
    for use in (td.verify, td.build, lambda func: td.Schedule(func).get_block("root")):
        with pytest.raises(td.ScriptError, match=message) as caught:
            use(func)
        assert "^^^" in str(caught.value)


def test_a_triangular_nest_is_not_said_to_leave_its_domain():
    inner = in_block("range(j + 1)", "v = T.axis.spatial(8, j - i)", "B[v] = 1")
    td.verify(program("B[8]", "", "for j in range(8):\n" + textwrap.indent(inner, "    ")))


A, OTHER, i, zero = Buffer("A", (Const(4),), "int64"), Buffer("X", (Const(4),), "int64"), Var("i"), Const(0)
STORE = Store(A, (i,), zero)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ((STORE,), "i is used where it is not defined"),
        ((For(i, Const(4), (STORE,)), STORE), "i is used where it is not defined"),
        ((For(i, Const(4), (STORE,)),) * 2, "i is defined twice"),
        ((Store(OTHER, (zero,), zero), Allocate(OTHER)), "X is used where it is not defined"),
        ((Store(A, (zero, zero), zero),), "A needs 1 indices"),
        ((Store(A, (zero,), Const(1, "float32")),), "A holds int64, not float32"),
        ((If(zero, (Store(A, (zero,), zero),)),), "the condition is int64"),
    ],
)
def test_malformed_trees(body, message):
    with pytest.raises(td.ScriptError, match=message):
        td.verify(PrimFunc((A,), body))


def test_malformed_signatures():
    with pytest.raises(td.ScriptError, match="same parameter twice"):
        td.verify(PrimFunc((A, A), ()))
    with pytest.raises(td.ScriptError, match="i, in the shape of A, must also be a parameter"):
        td.verify(PrimFunc((replace(A, shape=(i * 2,)),), ()))


@pytest.mark.parametrize(
    ("kernel", "message"),
    [
        (matmul(), "must be a PrimFunc of 2 buffers"),
        (program("A[5] B[4]", "", "B[0] = A[0]"), "takes A: int32"),
        (program("A[4] B[4]", "", "A[0] = B[0]"), "writes its argument A"),
    ],
)
def test_a_graph_must_call_its_kernel_as_it_is(kernel, message):
    mod = td.parse("""
@I.ir_module
class Model:
    @T.prim_func
    def kernel(A: T.Buffer((4,), "int32"), B: T.Buffer((4,), "int32")):
        B[0] = A[0]

    @R.function
    def main(x: R.Tensor((4,), "int32")):
        return R.call_tir(Model.kernel, (x,), out_sinfo=R.Tensor((4,), "int32"))
""")
    td.verify(mod)
    with pytest.raises(td.ScriptError, match=message):
        td.verify(td.Module({**mod.functions, "kernel": kernel}))

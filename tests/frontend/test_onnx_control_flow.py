"""Branches, loops, sequences and functions, compiled once and run against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from support.onnx_models import assert_agrees, assert_same, written

import treadle as td

X = np.arange(-3, 9, dtype="float32").reshape(4, 3)
YES, NO = np.array(True), np.array(False)
CONSTANTS = {"zero": 0, "one": 1, "two": 2, "first": [0], "second": [1], "half": 0.5, "fifty": 50.0, "yes": True}


def check(text, *calls):
    return assert_agrees(written(text, **CONSTANTS), *calls)


def test_a_branch_reads_outer_tensors_and_its_arms_may_differ_in_size():
    text = """(bool c, float[n, 3] x) => (y, z) {
        h = Relu(x)
        y, z = If(c) <
            then_branch = a () => (p, q) { p = Add(h, x) q = Concat<axis = 0>(x, h) },
            else_branch = b () => (r, s) { r = Neg(x) s = Identity(h) }>
    }"""
    check(text, [YES, X], [NO, X], [YES, X[:0]], [NO, X[:1]])


def test_an_arm_whose_shapes_depend_on_data():
    text = """(bool c, float[n, 3] x) => (y) {
        y = If(c) <
            then_branch = a () => (p) { h = Relu(x) p = NonZero(h) },
            else_branch = b () => (q) { q = Cast<to = 7>(x) }>
    }"""
    check(text, [YES, X], [NO, X], [YES, -abs(X)])


BY_SHAPE = """(float[n, 3] x) => (y) {
    rows = Shape<end = 1>(x)
    c = Equal(rows, second)
    y = If(c) <then_branch = a () => (p) { p = %s }, else_branch = b () => (q) { q = Neg(x) }>
}"""


def test_a_branch_decided_by_shapes():
    check(BY_SHAPE % "Transpose(x)", [X], [X[:1]])
    model = written(BY_SHAPE % "Squeeze(x, first)", **CONSTANTS)
    assert_same(td.compile(model, shapes={"x": (1, 3)})(X[:1]), [X[0]])
    assert_same(td.compile(model)(X), [-X])
    with pytest.raises(td.InputError, match="other branch"):
        td.compile(model)(X[:1])


def test_a_counted_loop_stacks_its_rows_in_place():
    text = """(int64 count, float[n, 3] x) => (y, rows, steps) {
        y, rows, steps = Loop(count, , x) <body = b (int64 i, bool c, float[n, 3] h) => (more, next, row, step) {
            more = Identity(c) row = Mul(h, half) next = Add(row, x) step = Identity(i)
        }>
    }"""
    model = check(text, [np.array(5), X], [np.array(1), X[:1]], [np.array(2), X[:0]])
    assert [x.shape for x in model(np.array(0), X)] == [(4, 3), (0, 4, 3), (0,)]
    assert sum(bool(kernel.func.attrs.get("in_place")) for kernel in model.kernels) == 2
    assert_same(td.interpret(model.mod, np.array(3), X), list(model(np.array(3), X)))


def test_a_loop_that_ends_by_its_condition():
    text = """(int64 most, bool start, float x) => (y, rows) {
        y, rows = Loop(most, start, x) <body = b (int64 i, bool c, float h) => (more, next, float row) {
            next = Add(h, h) more = Less(next, fifty) row = Neg(h)
        }>
    }"""
    three = np.array(3, "float32")
    check(text, [np.array(2**63 - 1), YES, three], [np.array(2), YES, three], [np.array(9), NO, three])


@pytest.mark.parametrize("count", ["count", "two"])
def test_a_carried_tensor_may_grow(count):
    text = f"""(int64 count, float[n, 3] x) => (y, sums) {{
        y, sums = Loop({count}, yes, x) <body = b (int64 i, bool c, h) => (more, next, total) {{
            more = Identity(c) total = ReduceMean(h, first) scaled = Mul(total, half)
            next = Concat<axis = 0>(h, scaled)
        }}>
    }}"""
    check(text, [np.array(1), X], [np.array(45), X[:1]])


def test_loops_and_branches_nest():
    text = """(int64 count, float[n, 3] x) => (y) {
        y = Loop(count, , x) <body = b (int64 i, bool c, float[n, 3] h) => (more, next) {
            more = Identity(c)
            next = Loop(i, , h) <body = b (int64 j, bool d, float[n, 3] g) => (again, float[n, 3] new) {
                again = Identity(d) odd = Mod(j, two) flag = Cast<to = 9>(odd)
                new = If(flag) <
                    then_branch = t () => (p) { row = Gather(x, j) p = Add(g, row) },
                    else_branch = e () => (q) { q = Mul(g, half) }>
            }>
        }>
    }"""
    model = check(text, [np.array(5), X], [np.array(0), X])
    with pytest.raises(td.InputError, match="out of"):
        model(np.array(7), X)


def test_scan_with_axes_and_directions():
    text = """(float[3] start, float[n, 3] x, float[3, n] z) => (y, forward, backward) {
        y, forward, backward = Scan(start, x, z) <
            num_scan_inputs = 2, scan_input_axes = [0, -1], scan_input_directions = [0, 1],
            scan_output_axes = [1, 0], scan_output_directions = [0, 1],
            body = b (float[3] h, float[3] a, float[3] b) => (float[3] next, float[3] p, float[3] q) {
                p = Mul(a, b) next = Add(h, p) q = Neg(next)
            }>
    }"""
    check(text, [X[0], X, X.T + 1], [X[0], X[:1], X.T[:, :1]])


@pytest.mark.parametrize("shape", ["4", "n"])
def test_a_list_that_a_loop_appends_to(shape):
    text = f"""(float[{shape}, 3] x) => (joined, stacked) {{
        parts = SplitToSequence<keepdims = 0>(x) count = SequenceLength(parts) empty = SequenceEmpty()
        all = Loop(count, yes, empty) <body = b (int64 i, bool c, seq(float[3]) list) => (more, longer) {{
            more = Identity(c) part = SequenceAt(parts, i) new = Relu(part) longer = SequenceInsert(list, new)
        }}>
        joined = ConcatFromSequence<axis = 0>(all)
        stacked = ConcatFromSequence<axis = -1, new_axis = 1>(all)
    }}"""
    check(text, [X], [-X])


def test_sequences_and_optionals_vanish():
    text = """(float[4, 3] x, int64 place) => (y, has, picked) {
        parts = SplitToSequence<axis = 1>(x, two)
        more = SequenceInsert(parts, x, zero)
        fewer = SequenceErase(more, one)
        mapped = SequenceMap(fewer) <body = b (float[4, k] item) => (float[4, k] out) { out = Neg(item) }>
        held = Optional(mapped) has = OptionalHasElement(held) taken = OptionalGetElement(held)
        y = ConcatFromSequence<axis = 1>(taken)
        pair = SequenceConstruct(x, x) picked = SequenceAt(pair, place)
    }"""
    check(text, [X, np.array(-1)])
    with pytest.raises(td.UnsupportedError, match="'parts' is a sequence"):
        td.from_onnx(written(text, **CONSTANTS), outputs=["parts"])


def with_functions(body, *functions):
    header = '<domain: "my", opset_import: ["": 12, "my": 1]>'
    return onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": 12, "my": 1]> g (float[n, 3] x) => (y) {{ {body} }}'
        + "".join(header + function for function in functions)
    )


def test_functions_take_attributes_and_optional_inputs():
    model = with_functions(
        "h = my.outer<slope = 0.25>(x) y = my.inner(h, x)",
        "outer <slope> (a) => (b) { b = my.inner<alpha: float = @slope>(a) }",
        """inner <alpha: float = 2.0> (a, more) => (b) {
            h = LeakyRelu<alpha: float = @alpha>(a) b = Softmax<axis = 0>(h)
        }""",
    )
    assert_agrees(model, [X])


def test_functions_that_never_end_are_refused():
    with pytest.raises(td.ModelError, match="calls itself"):
        td.from_onnx(with_functions("y = my.f(x)", "f (a) => (b) { h = my.f(a) b = my.f(h) }"))
    doubling = [f"f{i} (a) => (b) {{ h = my.f{i + 1}(a) b = my.f{i + 1}(h) }}" for i in range(30)]
    with pytest.raises(td.UnsupportedError, match="the limit is 1000000"):
        td.from_onnx(with_functions("y = my.f0(x)", *doubling, "f30 (a) => (b) { b = Neg(a) }"))


@pytest.mark.parametrize(
    "invalid",
    [
        "r = Reshape(x, five)",
        "r = MatMul(x, x)",
        "r = Gather(five, one)",
        "r = Gather(table, far)",
        "r = Gather(table, many)",
        "r = If(c) <then_branch = d () => (u) { u = MatMul(x, x) }, else_branch = e () => (v) { v = Det(x) }>",
    ],
)
@pytest.mark.parametrize("valid", ["then", "else"])
def test_a_branch_that_is_invalid_at_these_shapes_fails_only_when_taken(invalid, valid):
    other = "else" if valid == "then" else "then"
    text = f"""(bool c, float[4, 3] x) => (y) {{
        y = If(c) <{valid}_branch = a () => (p) {{ p = Neg(x) }}, {other}_branch = b () => (r) {{ {invalid} }}>
    }}"""
    constants = {"five": [5], "one": 1, "table": np.ones((500, 3), "float32"), "far": [500], "many": np.arange(2000)}
    model = td.compile(written(text, **constants))
    np.testing.assert_array_equal(model(np.array(valid == "then"), X), -X)
    with pytest.raises(td.InputError, match=r"Reshape|MatMul|Gather|Det"):
        model(np.array(valid != "then"), X)


@pytest.mark.parametrize(
    "arms", [("p = MatMul(x, x)", "r = Det(x)"), ("p = Neg(x)", "r = Neg(x, x)"), ("p = Neg(x)", "r = Neg(nothing)")]
)
def test_a_malformed_branch_or_two_invalid_ones_are_refused_at_import(arms):
    text = f"""(bool c, float[4, 3] x) => (y) {{
        y = If(c) <then_branch = a () => (p) {{ {arms[0]} }}, else_branch = b () => (r) {{ {arms[1]} }}>
    }}"""
    with pytest.raises(td.ModelError):
        td.from_onnx(written(text))

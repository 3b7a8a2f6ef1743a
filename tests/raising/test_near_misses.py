"""Definitions changed in one small way: whatever they are raised to must give the changed answer."""

import warnings
from dataclasses import replace

import numpy as np
import pytest
from support.raised_graphs import arguments, both_answers, raised

import treadle as td
from treadle import ops, te
from treadle.ir.expr import Binary, Call, Const, Load, Select, binary, maximum, minimum
from treadle.ir.stmt import Block, For, Store
from treadle.ir.visit import bottom_up, map_own_expressions, map_statements, subexpressions, walk

DEFINITIONS = [
    (lambda a, b, c: ops.add(ops.matmul(a, b), c), (3, 3), (3, 3), (3,)),
    (lambda a, b: ops.matmul(a, ops.permute_dims(b, (0, 2, 1))), (2, 2, 2), (2, 2, 2)),
    (lambda x, w: ops.conv2d(x, w, strides=2, padding=1), (1, 2, 4, 4), (2, 2, 2, 2)),
    (lambda x, w: ops.conv2d(x, w, dilation=(2, 1), groups=2), (1, 4, 4, 3), (4, 2, 2, 2)),
    (lambda x, w: ops.conv2d(x, w, padding=(1, 0), groups=2, data_layout="NHWC"), (2, 3, 3, 2), (2, 1, 2, 2)),
    (lambda x: ops.max_pool2d(x, 2, 2, padding=1), (1, 2, 4, 4)),
    (lambda x: ops.avg_pool2d(x, 3, 2, padding=1), (1, 2, 4, 4)),
    (lambda x: ops.avg_pool2d(x, 2, layout="NHWC"), (2, 3, 3, 3)),
    (lambda x: ops.softmax(x, 1), (3, 3, 3)),
    (ops.layer_norm, (3, 3), (3,), (3,)),
    (lambda x: ops.gelu(ops.mean(x, (0, 2))), (2, 3, 2)),
    (lambda x: ops.reshape(ops.permute_dims(ops.reshape(x, (2, 2, 4)), (1, 2, 0)), (4, 4)), (4, 4)),
    (lambda x, y: ops.strided_slice(ops.concat([ops.pad(x, (1, 0, 0, 1)), y]), [0], [5], [0], [-2]), (3, 2), (3, 3)),
]
SWAPS = {
    "+": ["-", "max", "*"],
    "-": ["+"],
    "*": ["+", "min"],
    "/": ["*"],
    "max": ["min", "+"],
    "<": ["<="],
    "<=": ["<"],
}


def changes(expr, variables):
    """Expressions that are nearly `expr`."""
    match expr:
        case Load(buffer, indices):
            for place, (index, size) in enumerate(zip(indices, buffer.shape)):
                shifted = [(index + 1) % size, maximum(index - 1, 0), minimum(index * 2, size - 1), size - 1 - index]
                for other in (*shifted, index + 1, index // 2, Const(0), *(var % size for var in variables)):
                    yield Load(buffer, (*indices[:place], other, *indices[place + 1 :]))
            yield from [Load(buffer, indices[::-1]), expr.astype("float16").astype(expr.dtype), expr * expr] * 3
        case Binary("and", a, b):
            yield from (a, b, a | b)
        case Binary(op, a, b):
            yield from (binary(op, b, a), *(binary(other, a, b) for other in SWAPS.get(op, ())))
        case Const(value) if expr.dtype != "bool":
            yield from (Const(other, expr.dtype) for other in (value + 1, value - 1, 0, -1))
        case Select(condition, then, otherwise):
            yield Select(condition, then, otherwise + 1)
        case Call("exp", (operand,)):
            yield te.exp(-operand)


def mutated(func, rng):
    def pick(options):
        return options[rng.integers(len(options))]

    block = pick([stmt for stmt in walk(func.body) if isinstance(stmt, Block)])
    if rng.random() < 0.1:  # part of the domain
        loop = pick([stmt for stmt in walk(func.body) if isinstance(stmt, For) and int(stmt.extent) > 1])
        old, new = loop.var, lambda stmt: replace(stmt, extent=stmt.extent - 1)
        body = map_statements(func.body, lambda stmt: new(stmt) if getattr(stmt, "var", None) is old else stmt)
        return replace(func, body=body)
    store = pick([stmt for stmt in walk([block]) if isinstance(stmt, Store)][::-1] + [block.body[0]] * 2)
    variables = [axis.var for axis in block.axes]
    old = pick([part for part in subexpressions(store.value) if list(changes(part, variables))])
    new = pick(list(changes(old, variables)))
    rewrite = bottom_up(lambda expr: new if expr is old else expr)

    def change(stmt):
        return replace(stmt, value=map_own_expressions(stmt, rewrite).value) if stmt is store else stmt

    return replace(func, body=map_statements(func.body, change))


def check_a_near_miss(seed):
    """Whether the change left a function with an answer, which the raised module then has too."""
    define, *shapes = DEFINITIONS[seed % len(DEFINITIONS)]
    inputs = [te.placeholder(shape) for shape in shapes]
    func = mutated(te.create_prim_func([*inputs, define(*inputs)]), np.random.default_rng(seed))
    with warnings.catch_warnings(action="ignore"):
        mod = td.raise_to_graph(func)
    td.verify(mod)
    arrays = arguments(func, seed=seed)
    if len(mod["main"].params) > len(inputs):  # it now reads its result before writing it
        arrays[-1] += 1
        found = td.interpret(mod, *arrays)
        td.interpret(func, *arrays)
        np.testing.assert_allclose(found, arrays[-1], rtol=1e-4, atol=1e-4)
        return True
    try:
        td.interpret(func, *arguments(func, seed=seed))
    except td.InputError:
        with pytest.raises(td.InputError):
            td.interpret(mod, *arrays[:-1])
        return False
    ((found, wanted),) = both_answers(func, mod, arrays)
    defined = np.isfinite(wanted)  # the interpreter reads what nothing has written as NaN
    np.testing.assert_allclose(found[defined], wanted[defined], rtol=1e-4, atol=1e-4, err_msg=f"{func}\n{mod}")
    return defined.any()


@pytest.mark.parametrize("definition", range(len(DEFINITIONS)))
def test_a_near_miss_keeps_its_own_answer(definition):
    assert sum(check_a_near_miss(definition + len(DEFINITIONS) * trial) for trial in range(10)) >= 5


@pytest.mark.parametrize("shape", [(1, 2, 5, 4), (2, 5)])
def test_an_infinite_weight_does_not_reach_a_pixel_that_skips_it(shape):
    x, w, r = te.placeholder(shape), te.placeholder((3,)), te.reduce_axis((0, 3))

    def element(*index):
        place = index[-1] + r - 1
        return te.sum(x[(*index[:-1], place)] * w[r], r, where=te.all(place >= 0, place < shape[-1]))

    func = te.create_prim_func([x, w, te.compute(shape, element)])
    arrays = [np.ones(shape, "float32"), np.float32([np.inf, 1, 2]), np.empty(shape, "float32")]
    ((found, wanted),) = both_answers(func, raised(func), arrays, native=True)
    assert (wanted[..., 0] == 3).all()
    np.testing.assert_array_equal(found, wanted)


@pytest.mark.parametrize("rank", [1, 2])
def test_a_negative_index_that_is_data_stays_an_error(rank):
    table, places = te.placeholder((4,) * rank), te.placeholder((3,), "int64")
    model = td.compile(raised([table, places, te.compute((3,), lambda i: table[(places[i],) * rank])]))
    with pytest.raises(td.InputError):
        model(np.ones((4,) * rank, "float32"), np.array([0, -1, 2]))

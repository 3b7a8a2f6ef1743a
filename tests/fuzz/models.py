"""Mutated ONNX models. Each is refused or runs; and if it is still valid, it agrees with ONNX Runtime."""

import multiprocessing
import os
import signal
import tempfile
from contextlib import suppress
from pathlib import Path
from random import Random

import numpy as np
import onnx
from google.protobuf.message import Message
from support.native_runs import guarded
from support.onnx_models import expected, written
from support.random_nodes import MAKERS, Dice, symbolic

import treadle as td
from fuzz.graphs import grow, random_model
from fuzz.mutation import mutated_bytes, showing, some_number

_TEXTS = (
    """(int64 count, bool go, float[n, 3] x) => (y, rows) {
        y, rows = Loop(count, go, x) <body = g (int64 i, bool c, float[n, 3] v) => (more, w, row) {
            more = Identity(c) w = Mul(v, half) row = ReduceSum(w, first) }> }""",
    """(float[n, 3] x) => (y, rows) {
        start = Gather(x, zero)
        y, rows = Scan(start, x) <num_scan_inputs = 1, scan_input_directions = [1],
            body = g (float[3] s, float[3] v) => (t, u) { t = Add(s, v) u = Relu(t) }> }""",
    """(float[n, 3] x) => (y, z) {
        list = SplitToSequence<axis = 1>(x) longer = SequenceInsert(list, x, zero)
        y = ConcatFromSequence<axis = 1>(longer) z = SequenceAt(longer, one) }""",
    """(int64 count, float[n, 3] x) => (y, z, w) {
        big = Greater(x, half) y = NonZero(big) steps = Range(zero, count, one) flat = Reshape(x, any)
        z = Gather(flat, steps) shape = Shape(y) w = ConstantOfShape<value = float[1] {2}>(shape) }""",
)
_CONSTANTS = {"zero": 0, "one": 1, "first": [0], "any": [-1], "half": 0.5}
_OPERATORS = sorted({schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain})
_MUTANTS, _MOST_COMPILED, _MOST_ELEMENTS = 40, 2, 1_000_000


def _original(random, seed):
    if seed % 8 == 7:
        return written(random.choice(_TEXTS), **_CONSTANTS)
    if seed % 2:
        return random_model(*grow(seed, most_moves=4, kinds=["tiny"]))
    model, _, axes = random.choice(list(MAKERS.values()))(Dice(seed))
    return symbolic(model, axes) if seed % 4 else model


def _fields(message):
    for field, value in message.ListFields():
        yield message, field
        for child in [value] if isinstance(value, Message) else value if field.message_type else ():
            yield from _fields(child)


def _other(random, value, field, model):
    if isinstance(value, int):
        return random.randint(0, 26) if field.name.endswith(("type", "version")) else some_number(random)
    if isinstance(value, float):
        return random.choice([0.0, -1.0, 0.5, 1e30, np.inf, np.nan])
    if field.name == "op_type":
        return random.choice(_OPERATORS)
    alike = [getattr(owner, each.name) for owner, each in _fields(model) if each.type == field.type]
    return random.choice([value[:0], *(x for y in alike for x in ([y] if isinstance(y, str | bytes) else y))])


def _mutate(random, model):
    fields = list(_fields(model))
    favoured = [pair for pair in fields if pair[1].name in ("i", "ints", "f", "raw_data", "dim_value", "dims", "input")]
    owner, field = random.choice(random.choice([fields, favoured or fields]))
    value = getattr(owner, field.name)
    if field.name == "raw_data" and value and random.random() < 0.9:
        array = onnx.numpy_helper.to_array(owner).flatten()
        number = random.choice([some_number(random), 0.5 if array.dtype.kind == "f" else 1])
        array[random.randrange(array.size)] = np.array(number).astype(array.dtype)
        if random.random() < 0.2:
            array = np.resize(array, array.size + random.choice([-1, 1]))
            owner.dims[:] = array.shape
        owner.raw_data = array.tobytes()
    elif isinstance(value, Message) or random.random() < 0.1:
        owner.ClearField(field.name)
    elif isinstance(value, int | float | str | bytes):
        setattr(owner, field.name, _other(random, value, field, model))
    elif field.message_type or random.random() < 0.3:
        place = random.randrange(len(value))
        value.append(value[place]) if random.random() < 0.5 else value.pop(place)
    else:
        place = random.randrange(len(value))
        value[place] = _other(random, value[place], field, model)


def _oracle(model, feeds):
    """None unless the model is valid and runs. ONNX's own tools crash on some, so they get a process."""
    reader, writer = multiprocessing.Pipe(duplex=False)
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
            signal.signal(signal.SIGPROF, signal.SIG_DFL)
            signal.setitimer(signal.ITIMER_PROF, 2)
            onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
            writer.send(expected(model, feeds))
        finally:
            os._exit(0)
    writer.close()
    try:
        return reader.recv()
    except EOFError:
        return None
    finally:
        os.waitpid(child, 0)


def _run(path):
    model, rng, feeds = td.compile(path, threads=2), np.random.default_rng(0), {}
    sizes = [[6 if isinstance(size, str) else size for size in each.shape] for each in (*model.inputs, *model.outputs)]
    if max(np.prod(shape, dtype=float) for shape in sizes) > _MOST_ELEMENTS:
        return "compiled"
    for each, shape in zip(model.inputs, sizes):
        array = rng.standard_normal(shape) if "float" in each.dtype else rng.integers(1, 3, shape)
        feeds[each.name] = guarded(np.asarray(array).astype(each.dtype))
    if not (wanted := _oracle(proto := onnx.load(path), feeds)) and any(n.op_type == "Loop" for n in proto.graph.node):
        return "compiled"  # it may rightly never end
    found = model.run(feeds)
    for output, want in zip(proto.graph.output, wanted or ()):
        if want.dtype.kind == "f" and not (np.abs(want) < 1e5).all():
            return "ran"
        allowed = (2e-2 if want.dtype == "float16" else 1e-3) * np.abs(want).max(initial=1) * (want.dtype.kind == "f")
        np.testing.assert_allclose(found[output.name], want, rtol=0, atol=allowed, strict=True)
    return "right" if wanted else "ran"


class _Text:
    def __init__(self, path):
        self.path = path

    def __repr__(self):
        with suppress(Exception):
            model = onnx.load(self.path)
            for tensor in model.graph.initializer:
                tensor.raw_data = tensor.raw_data if len(tensor.raw_data) <= 64 else b""
            return f"{list(model.opset_import)} {onnx.printer.to_text(model.graph)}"
        return "a file that ONNX cannot print"


def check(seed):
    random, compiled = Random(seed), 0
    data = _original(random, seed).SerializeToString()
    with tempfile.TemporaryDirectory() as folder:
        for number in range(_MUTANTS):
            model, path = onnx.load_from_string(data), Path(folder, f"{number}.onnx")
            with suppress(IndexError, TypeError, ValueError):  # nothing is left, or protobuf refuses the value
                for _ in range(random.choice([1, 1, 2])):
                    _mutate(random, model)
            path.write_bytes(model.SerializeToString() if number % 8 else mutated_bytes(random, data))
            with showing(_Text(path)):
                try:
                    td.get_pipeline()(td.from_onnx(path))
                    is_chosen = compiled < _MOST_COMPILED and path.read_bytes() != data and number % 8
                    compiled += bool(is_chosen)
                    yield _run(path) if is_chosen else "imported"
                except td.TreadleError:
                    yield "refused"

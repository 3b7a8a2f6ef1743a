"""Bad script is refused with its line, and text is never executed."""

import inspect
import random
import re

import pytest

from treadle.errors import ScriptError
from treadle.script import T
from treadle.script.parser import parse
from treadle.script.source import MAX_CHARACTERS

KERNEL = (
    '@T.prim_func\ndef f(A: T.Buffer((4, 4), "float32"), h: T.handle):\n    total = A[0, 0]\n    for i in range(4):\n'
)
GRAPH = '@R.function\ndef f(x: R.Tensor(("n", 4), "float32")):\n    n = T.int64()\n    with R.dataflow():\n'


def underlined(error):
    *_, line, carets = str(error.value).splitlines()
    return line[carets.index("^") : len(carets)]


@pytest.mark.parametrize(
    ("statement", "message", "culprit"),
    [
        ("A[i, 0] = B[i] + 1", "B is not defined", "B[i]"),
        ("A[i, 0] = 1 + A[i]", "2 dimensions", "A[i]"),
        ("A[i, 0.5] = 1", "must be an integer", "A[i, 0.5]"),
        ("A[i, 0] = len('é') + T.sqr(2)", "did you mean T.sqrt", "T.sqr"),
        ("A[i, 0:2] = 1", "only one element", "A[i, 0:2]"),
        ("h = A[i, 0]", "cannot be updated", "h = A[i, 0]"),
        ("total += T.float64(i)", "cannot hold a float64", "total += T.float64(i)"),
        ("T.where(i < 2)", "belongs directly inside", "T.where(i < 2)"),
        ("B = T.alloc_buffer((4,), 'float8')", "not supported", "T.alloc_buffer((4,), 'float8')"),
        ("B = T.match_buffer(i, (4,))", "not a T.handle", "B = T.match_buffer(i, (4,))"),
        ("for j, k in T.grid(2, 2, 2): pass", "2 names here for 3", "j, k"),
        ("for j in [1, 2]: pass", "a loop runs over", "[1, 2]"),
        ("with T.block(): v = T.axis.remap('S', [i + 1])", "loop variables", "v = T.axis.remap('S', [i + 1])"),
        ("A[i, 0] + 1", "does nothing", "A[i, 0] + 1"),
        ("return 1", "returns nothing", "return 1"),
        ("A[i, 0] = = 1", "invalid syntax", "="),
    ],
)
def test_kernel_errors(statement, message, culprit):
    with pytest.raises(ScriptError, match=f"^<script>:5: .*{re.escape(message)}") as error:
        parse(f"{KERNEL}        {statement}")
    assert underlined(error) == culprit


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("y = R.matmul(x, x)", "cannot multiply"),
        ("y = R.nn.rellu(x)", "did you mean R.nn.relu"),
        ("y = R.sum(x, axes=1)", "its attributes are"),
        ("y: R.Tensor((n, 5), 'float32') = R.exp(x)", "annotation is wrong"),
        ("y: R.Tensor(('n +', 4), 'float32') = R.exp(x)", "in the size 'n +'"),
        ("y = R.astype(x, 'int32') * 0.5", "R.const(0.5"),
        ("y = R.call_tir('k', x, R.Tensor(ndim=2))", "needs a shape"),
        ("y = R.exp('x')", "expected a tensor"),
        ("if n > 1: y = x", "cannot branch"),
    ],
)
def test_graph_errors(statement, message):
    with pytest.raises(ScriptError, match=f"^<script>:5: .*{re.escape(message)}"):
        parse(f"{GRAPH}        {statement}\n    return y")


def test_a_decorator_points_into_the_file():
    with pytest.raises(ScriptError) as error:
        line = inspect.currentframe().f_lineno

        @T.prim_func
        def kernel(A: T.Buffer((4,))):
            A[0, 0] = 1

    assert str(error.value).startswith(f"{__file__}:{line + 4}: ")
    assert underlined(error) == "A[0, 0]"


@pytest.mark.parametrize(
    "code",
    [
        "open(PATH, 'w')",
        "__import__('pathlib').Path(PATH).touch()",
        "pathlib.Path(PATH).touch()",
        "eval('open(PATH, \"w\")')",
        "(lambda: open(PATH, 'w'))()",
        "().__class__.__base__",
        "T._members",
        "T.__class__",
        "T.exp.__globals__",
        "T.float32.format",
        "A.__class__",
        "R.const(1).numpy().tofile(PATH)",
        "T.prim_func(T.exp)",
        "f'{A}'",
    ],
)
def test_text_is_never_executed(code, tmp_path):
    path = tmp_path / "written"
    for text in (f"{KERNEL}        x = {code}", f"x = {code}\n{KERNEL}        pass", f"@{code}\ndef f(): pass"):
        with pytest.raises(ScriptError):
            parse(f"import pathlib\nPATH = {str(path)!r}\n{text}")
    assert not path.exists()


@pytest.mark.parametrize(
    "statement",
    [
        "x = 10 ** 10 ** 10",
        "x = 1 << 10 ** 12",
        "x = 'a' * 10 ** 12",
        "x = '%999999999999d' % 1",
        "x = [j for j in range(10 ** 12)]",
        "x = [0 for j in range(999) for k in range(999) for m in range(999)]",
        "x = (1,)" + "; x = (x, x)" * 60,
        "x = 3" + "; x = x * x" * 60,
        "x = " + "(" * 5000 + "1" + ")" * 5000,
        "x = " + "-" * 100_000 + "i",
        "x = i" + " + i" * 100_000,
        "x = i" + " + i" * 1000,
        "x = i" + "; x = T.meta_var(x * i)" * 1000,
        "x = T.all(" + "i < 2, " * 5000 + ")",
        "x = '\0'",
    ],
    ids=lambda statement: repr(statement[:24]),
)
def test_limits(statement):
    with pytest.raises(ScriptError) as error:
        parse(f"{KERNEL}        {statement}")
    assert len(str(error.value)) < 600


def test_too_long_or_empty():
    for text in ("#" * (MAX_CHARACTERS + 1), "", b"", "def f(): pass"):
        with pytest.raises(ScriptError):
            parse(text)


def test_mutated_text_gives_ir_or_a_script_error():
    kernel = f"""{KERNEL}        with T.block("b"):
            v = T.axis.spatial((0, 4), i)
            T.reads(A[v, 0:4])
            T.block_attr({{"a": [1, 2.5]}})
            B = T.match_buffer(A[v, 0:4], (4,), strides=[1])
            assert v < 4, ("{{0}}", v)
            A[v, 0] = T.if_then_else(v > 0 and B[1] < 2, T.exp(total), T.float32("inf"))"""
    graph = f"""{GRAPH}        y: R.Tensor((n, 4), "float32") = R.add(x, R.const([1], "float32"), sources=["a"])
        a, b = R.split(y, 2, axis=1)
        z = R.call_tir("k", (a, b), R.Tensor((n,), "int8"), R.shape([n]))
    return z, R.sum(y, axis=[0])"""
    rng = random.Random(0)
    for text in (kernel, graph):
        parse(text)
        tokens = re.findall(r'"[^"]*"|[\w.]+|\s+|.', text)
        words = [position for position, token in enumerate(tokens) if re.match(r'[\w"]', token)]
        for _ in range(400):
            mutant = list(tokens)
            mutant[rng.choice(words)] = rng.choice([tokens[rng.choice(words)], rng.choice(["None", "()", "-1", "T"])])
            try:
                parsed = parse("".join(mutant))
            except ScriptError:
                continue
            parsed.script()

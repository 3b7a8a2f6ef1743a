import shutil
from xml.etree import ElementTree

import pytest
from onnx import helper
from support.small_models import make_model, perceptron

import treadle as td
from treadle import te

HOSTILE = ['x"; //', "a\\", "\\N\\l", "<b>&amp;</b>", '"] ; z -> z [label="', "line\nbreak\x1b[31m", "{a|b}é"]
needs_graphviz = pytest.mark.skipif(not shutil.which("dot"), reason="Graphviz is not installed")


def addition(names="abc"):
    a, b = (te.placeholder((160, 640), name=name) for name in names[:2])
    return te.create_prim_func([a, b, te.compute(a.shape, lambda i, j: a[i, j] + b[i, j], names[2])])


def tiled(func, block, rows=16):
    sch = td.Schedule(func)
    i, j = sch.get_loops(block)
    (i0, i1), (j0, j1) = sch.split(i, [None, rows]), sch.split(j, [None, 32])
    sch.reorder(i0, j0, i1, j1)
    return sch, (i0, j0, i1, j1)


def drawn_text(picture):
    return [text.text for text in ElementTree.fromstring(picture.to_svg()).findall(".//{*}text")]


def test_a_tree_has_loops_their_history_blocks_and_buffers():
    sch, (i0, j0, i1, j1) = tiled(addition(), "c")
    sch.reverse_compute_at(sch.cache_write("c", 0, "local"), j0)
    sch.parallel(sch.fuse(i0, j0))
    sch.unroll(i1)
    sch.vectorize(j1)
    steps, tree = len(sch.trace), td.schedule_tree(sch)
    assert len(sch.trace) == steps
    assert [(loop.extent, loop.kind) for loop in tree.loops[:3]] == [
        (200, "parallel"),
        (16, "unrolled"),
        (32, "vectorized"),
    ]
    for text in (
        "fuse(i_0: 10, j_0: 20), split(i: 160), split(j: 640)",
        "c_local <- a, b",
        "float32[160, 640], allocated in local",
    ):
        assert text in str(tree)
    assert (tree.to_dot().count('"split"'), tree.to_dot().count('"fuse"')) == (2, 1)
    assert "split" not in str(td.schedule_tree(sch.mod))


def test_a_kernel_of_a_graph_has_the_tree_of_the_same_schedule_by_hand():
    inputs = dict.fromkeys("xy", ("float32", (160, 640)))
    model = td.compile(make_model([helper.make_node("Add", ["x", "y"], ["z"])], inputs, ["z"]))
    on_kernel, _ = tiled(model.kernels["add"].func, "T_add")
    tree = td.schedule_tree(model.with_kernel("add", on_kernel).kernels["add"])
    assert [loop.extent for loop in tree.loops] == [10, 20, 16, 32]
    assert tree.to_dot() == td.schedule_tree(on_kernel).to_dot()
    assert tree == td.schedule_tree(tiled(addition(), "c")[0])
    assert tree != td.schedule_tree(tiled(addition(), "c", rows=8)[0])


def test_a_module_shows_the_function_that_is_worked_on():
    mod = td.get_pipeline()(td.from_onnx(perceptron(layers=2)[0]))
    assert str(td.schedule_tree(mod)).count("block matmul") == 2
    assert td.schedule_tree(mod, "fused_matmul_relu").loops[0].extent == "n"
    sch = td.Schedule(mod)
    sch.work_on("fused_matmul_relu_1")
    sch.tile(sch.get_loops("T_relu"), [2, 5])
    assert str(td.schedule_tree(sch)).count("block matmul") == 1
    assert "tile(ax0: n, ax1: 50)" in str(td.schedule_tree(sch))


def test_a_graph_is_drawn_before_and_after_compiling():
    proto, _ = perceptron(layers=2)
    graph = td.dataflow_graph(td.from_onnx(proto))
    assert [node.name for node in graph.nodes] == ["x", "matmul", "nn.relu", "matmul", "nn.relu", "y"]
    assert graph.to_dot().count("->") == 5
    assert "%2 = fused_matmul_relu_1(%1, float32[50, 50]): float32[n, 50]" in str(td.dataflow_graph(td.compile(proto)))


@needs_graphviz
def test_regions_are_framed():
    mod = td.parse("""
@I.ir_module
class Module:
    @R.function
    def main(c: R.Tensor((), "bool"), x: R.Tensor((3,), "float32")):
        while c:
            if c:
                x = R.exp(x)
            else:
                x = R.negative(x)
            c = R.logical_not(c)
        return x
""")
    assert {"while", "body", "if", "then", "else", "exp", "end while"} <= set(drawn_text(td.dataflow_graph(mod)))


@needs_graphviz
@pytest.mark.parametrize("name", HOSTILE)
def test_names_stay_text(name):
    shown = name.replace("\n", "\\n").replace("\x1b", "\\x1b")
    proto = make_model([helper.make_node("Relu", [name], ["y"], name)], {name: ("float32", (2,))}, ["y"])
    assert {shown, f"from {shown}"} <= set(drawn_text(td.dataflow_graph(td.from_onnx(proto))))
    tree = td.schedule_tree(addition(["a", "b", name]))
    assert {shown, f"block {shown}"} <= set(drawn_text(tree))
    assert "\x1b" not in str(tree)


@needs_graphviz
def test_pictures_are_saved_and_show_in_notebooks(tmp_path):
    tree = td.schedule_tree(addition())
    for suffix, start in {"dot": b"digraph", "svg": b"<?xml", "png": b"\x89PNG"}.items():
        tree.save(tmp_path / f"tree.{suffix}")
        assert (tmp_path / f"tree.{suffix}").read_bytes().startswith(start)
    assert "<svg" in tree._repr_mimebundle_()["image/svg+xml"]


def test_without_graphviz_dot_works_and_the_rest_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    tree = td.schedule_tree(addition())
    tree.save(tmp_path / "tree.dot")
    with pytest.raises(td.TreadleError, match="apt install graphviz"):
        tree.save(tmp_path / "tree.svg")
    assert [path.name for path in tmp_path.iterdir()] == ["tree.dot"]
    assert tree._repr_svg_() is None and "apt install graphviz" in tree._repr_mimebundle_()["text/plain"]


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        (lambda: td.schedule_tree("main"), "model.kernels"),
        (lambda: td.schedule_tree(addition(), "other"), "main"),
        (lambda: td.schedule_tree(td.from_onnx(perceptron()[0])), "get_pipeline"),
        (lambda: td.schedule_tree(addition()).save("tree.txt"), ".svg"),
        (lambda: td.schedule_tree(addition()).save("absent/tree.dot"), "absent"),
        (lambda: td.dataflow_graph(addition()), "schedule_tree"),
    ],
)
def test_mistakes_are_explained(mistake, advice):
    with pytest.raises(td.TreadleError, match=advice):
        mistake()

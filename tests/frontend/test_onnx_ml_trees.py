"""Tree ensembles: against ONNX Runtime, at the edges of floats, and malformed."""

import operator

import numpy as np
import pytest
from onnx import numpy_helper
from support.ml_models import assert_agrees, model_of

import treadle as td
from treadle.frontend.onnx.ml.forests import MEMBER, MODES

EDGES = np.array([-np.inf, -1, -1e-45, -0.0, 0, 1e-45, 0.1, 1, 1 + 1e-10, 1e39, np.inf, np.nan, -np.nan])
TESTS = operator.le, operator.lt, operator.ge, operator.gt, operator.eq, operator.ne
slow = pytest.mark.slow


def rows(dtype="float32", count=300):
    rng = np.random.default_rng(1)
    return np.where(rng.random((count, 5)) < 0.1, np.nan, rng.integers(-2, 3, (count, 5))).astype(dtype)


def random_trees(prefix, targets_of, count=11, low=-1.0):
    """Uneven trees with every mode, whose nodes are numbered out of order. `targets_of(tree)` are a leaf's."""
    rng, nodes, votes = np.random.default_rng(0), [], []

    def grow(tree, number, depth):
        if depth > 6 or rng.random() < 0.2:
            nodes.append((tree, number, 0, 0.0, "LEAF", 0, 0, 0))
            votes.extend((tree, number, target, rng.uniform(low, 1) / count) for target in targets_of(tree))
            return
        test = rng.integers(5), float(rng.integers(-2, 3)), MODES[rng.integers(MEMBER)], rng.integers(2)
        nodes.append((tree, number, *test, 2 * number + 2, 2 * number + 1))
        grow(tree, 2 * number + 1, depth + 1)
        grow(tree, 2 * number + 2, depth + 1)

    for tree in range(count):
        grow(tree, 0, 0)
    fields = "treeids nodeids featureids values modes missing_value_tracks_true truenodeids falsenodeids"
    names = [f"nodes_{name}" for name in fields.split()]
    names += [f"{prefix}_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
    return dict(zip(names, (*zip(*nodes), *zip(*votes))))


def stumps(modes, splits, is_missing_true, **more):
    """A `TreeEnsemble` with a target for each test, which is 1 where the test holds."""
    count, tensor = len(modes), numpy_helper.from_array
    attributes = {
        "n_targets": count,
        "tree_roots": range(count),
        "nodes_modes": tensor(np.uint8(modes)),
        "nodes_splits": tensor(splits),
        "nodes_featureids": [0] * count,
        "nodes_missing_value_tracks_true": is_missing_true,
        "nodes_trueleafs": [1] * count,
        "nodes_falseleafs": [1] * count,
        "nodes_truenodeids": range(count),
        "nodes_falsenodeids": range(count, 2 * count),
        "leaf_targetids": [*range(count)] * 2,
        "leaf_weights": tensor(np.repeat([1, 0], count).astype(splits.dtype)),
    }
    return attributes | more


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_test_is_exact_at_the_edges_of_floats(dtype):
    modes, splits, missing = (each.ravel() for each in np.meshgrid(range(MEMBER), EDGES, (0, 1)))
    with np.errstate(over="ignore"):
        x = EDGES.astype(dtype)[:, None]
    found = td.compile(model_of("TreeEnsemble", [x], **stumps(modes, splits, missing.tolist())))(x)
    wanted = [TESTS[mode](x, split) | (np.isnan(x) & bool(flag)) for mode, split, flag in zip(modes, splits, missing)]
    np.testing.assert_array_equal(found, np.hstack(wanted).astype(dtype), strict=True)


def test_sets():
    x, nan = np.float32([[0], [1], [2], [7], [np.nan]]), np.nan
    members = numpy_helper.from_array(np.float32([7, 1, 2, nan, 0, nan, nan, 1, 7, nan]))
    attributes = stumps([MEMBER] * 4, np.zeros(4, "float32"), [0, 0, 0, 1], membership_values=members)
    found = td.compile(model_of("TreeEnsemble", [x], **attributes))(x)
    np.testing.assert_array_equal(found.T, [[0, 1, 1, 1, 0], [1, 0, 0, 0, 0], [0] * 5, [0, 1, 0, 1, 1]])


@pytest.mark.parametrize(
    ("aggregate", "transform", "targets_of", "dtype"),
    [
        ("MIN", "NONE", lambda tree: [tree % 2 * 2], "float32"),
        pytest.param("SUM", "SOFTMAX_ZERO", lambda tree: [0, 2], "float32", marks=slow),
        pytest.param("AVERAGE", "LOGISTIC", lambda tree: [tree % 3], "float64", marks=slow),
        pytest.param("MAX", "SOFTMAX", lambda tree: range(tree % 4), "float32", marks=slow),
    ],
)
def test_regressors(aggregate, transform, targets_of, dtype):
    attributes = {"aggregate_function": aggregate, "post_transform": transform, "base_values": [0.5, 0, -2]}
    model = model_of(
        "TreeEnsembleRegressor", [rows(dtype)], n_targets=3, **attributes, **random_trees("target", targets_of)
    )
    assert_agrees(model, [rows(dtype)])


@pytest.mark.parametrize(
    ("low", "transform", "base"),
    [
        (0, "NONE", None),
        pytest.param(-1, "NONE", [0.01], marks=slow),
        pytest.param(-1, "LOGISTIC", None, marks=slow),
    ],
)
def test_binary_classifiers_have_one_weight_in_a_leaf(low, transform, base):
    attributes = {"classlabels_int64s": [5, 3], "post_transform": transform, "base_values": base}
    trees = random_trees("class", lambda tree: [0], low=low)
    labels, _ = assert_agrees(model_of("TreeEnsembleClassifier", [rows()], **attributes, **trees), [rows()])
    assert set(labels) == {3, 5}


@slow
def test_a_logistic_label_follows_its_probability_though_no_weight_is_negative():
    attributes = {"classlabels_int64s": [0, 1], "post_transform": "LOGISTIC", "base_values": [-0.5]}
    model = model_of("TreeEnsembleClassifier", [rows()], **attributes, **random_trees("class", lambda tree: [0], low=0))
    labels, probabilities = td.compile(model)(rows())
    assert set(labels) == {0, 1}
    np.testing.assert_array_equal(labels, probabilities.argmax(1))


def test_the_rule_gives_the_same_bits_for_any_threads_and_rows():
    x, trees = rows(count=1000), random_trees("target", lambda tree: [0, 1], count=30)
    model = model_of("TreeEnsembleRegressor", [x], n_targets=2, **trees)
    one, three = (td.compile(model, threads=threads) for threads in (1, 3))
    kernel = one.kernels[0]
    assert kernel.rule == "trees" and not kernel.warnings and "parallel" in str(kernel.trace)
    assert td.structural_equal(td.parse(kernel.func.script()), kernel.func)
    for count in (0, 1, 129, 1000):
        np.testing.assert_array_equal(three(x[:count]), one(x)[:count], strict=True)
    np.testing.assert_array_equal(td.interpret(td.from_onnx(model), x[:3]), one(x[:3]))


def chain(count):
    """One tree, which counts the whole numbers below its feature."""
    branches, leaves = range(count), range(count, 2 * count + 1)
    return {
        "n_targets": 1,
        "nodes_treeids": [0] * (2 * count + 1),
        "nodes_nodeids": [*branches, *leaves],
        "nodes_featureids": [0] * (2 * count + 1),
        "nodes_values": [*map(float, branches), *[0.0] * (count + 1)],
        "nodes_modes": ["BRANCH_LEQ"] * count + ["LEAF"] * (count + 1),
        "nodes_truenodeids": [*leaves[:-1], *[0] * (count + 1)],
        "nodes_falsenodeids": [*branches[1:], leaves[-1], *[0] * (count + 1)],
        "target_treeids": [0] * (count + 1),
        "target_nodeids": leaves,
        "target_ids": [0] * (count + 1),
        "target_weights": [*map(float, range(count + 1))],
    }


@slow
def test_a_tree_of_any_depth_has_a_kernel_of_one_size():
    x, lines = np.float32([[0], [2], [1e9]]), []
    for count in (3, 50_000):
        model = td.compile(model_of("TreeEnsembleRegressor", [x], **chain(count)))
        np.testing.assert_array_equal(model(x), [[0], [2], [count]])
        lines.append(model.kernels[0].source("llvm").count("\n"))
    assert lines[0] == lines[1]


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("nodes_falsenodeids", 2, 1, "cycle"),
        ("nodes_falsenodeids", 1, 1, "cycle"),
        ("nodes_truenodeids", 2, 0, "cycle"),
        ("nodes_truenodeids", 1, 99, "tree 0 has no node 99, which is a child"),
        ("nodes_nodeids", 4, 3, "two nodes numbered 3"),
        ("nodes_featureids", 1, 5, "tests feature 5, but its input has 5 features"),
        ("nodes_featureids", 1, -1, "feature -1, which is out of range"),
        ("nodes_modes", 1, "BRANCH_MEMBER", "mode 'BRANCH_MEMBER'"),
        ("nodes_values", slice(3, None), [], "'nodes_values' has 3 elements, but needs 7"),
        ("target_nodeids", 0, 12, "no node 12, which has a weight"),
        ("target_ids", 0, 1, "target 1, but there are 1"),
    ],
)
def test_a_malformed_tree_is_refused_at_import(name, place, value, message):
    attributes = chain(3)
    attributes[name] = list(attributes[name])
    attributes[name][place] = value
    with pytest.raises(td.ModelError, match=message):
        td.from_onnx(model_of("TreeEnsembleRegressor", [rows()], **attributes))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"nodes_trueleafs": [0, 0], "nodes_truenodeids": [1, 0]}, td.ModelError, "cycle"),
        ({"nodes_truenodeids": [0, 4]}, td.ModelError, "no child numbered 4"),
        ({"tree_roots": [-1]}, td.ModelError, "no root numbered -1"),
        ({"nodes_modes": numpy_helper.from_array(np.uint8([0, MEMBER]))}, td.ModelError, "0 sets for 1 nodes"),
        ({"n_targets": 2**40}, td.UnsupportedError, "the limit is"),
    ],
)
def test_a_malformed_ensemble_is_refused_at_import(change, error, message):
    with pytest.raises(error, match=message):
        td.from_onnx(model_of("TreeEnsemble", [rows()], **stumps([0, 1], np.zeros(2, "float32"), [0, 0], **change)))

"""The operators of `ai.onnx.ml`, against ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import assert_matches_runtime, one_node, run

import tilework as tw

RNG = np.random.default_rng(0)
X = RNG.integers(-4, 5, (40, 4)).astype(np.float32) / 4
GAPS = np.where(RNG.random(X.shape) < 0.2, np.nan, X)
WHOLE = (X * 4).astype(np.int64)
MODES = ["BRANCH_" + mode for mode in ("LEQ", "LT", "GTE", "GT", "EQ", "NEQ")]


def floats(count, low=-1.0):
    return RNG.uniform(low, 1, count).tolist()


def forest(prefix, columns, low=-1.0):
    """Three trees of seven nodes, whose second has a leaf near its root."""
    shapes = [
        {0: (1, 2), 1: (3, 4), 2: (5, 6)},
        {0: (1, 2), 2: (3, 4), 4: (5, 6)},
        {0: (2, 1), 1: (3, 4), 3: (6, 5)},
    ]
    nodes = [(tree, node, shapes[tree].get(node)) for tree in range(3) for node in range(7)]
    leaves = [(tree, node, c) for tree, node, to in nodes if not to for c in columns]
    return {
        "nodes_treeids": [tree for tree, _, _ in nodes],
        "nodes_nodeids": [node for _, node, _ in nodes],
        "nodes_featureids": RNG.integers(0, 4, 21).tolist(),
        "nodes_values": (RNG.integers(-2, 3, 21) / 4).tolist(),
        "nodes_modes": [MODES[(2 * tree + node) % 6] if to else "LEAF" for tree, node, to in nodes],
        "nodes_truenodeids": [to[0] if to else 0 for *_, to in nodes],
        "nodes_falsenodeids": [to[1] if to else 0 for *_, to in nodes],
        "nodes_missing_value_tracks_true": RNG.integers(0, 2, 21).tolist(),
        **{
            f"{prefix}_{key}": [x[at] for x in leaves]
            for at, key in enumerate(["treeids", "nodeids", "ids"])
        },
        f"{prefix}_weights": [x / 3 for x in floats(len(leaves), low)],
    }


def cases():
    yield "Scaler", [X], {"offset": floats(4), "scale": floats(4)}
    for norm in ("MAX", "L1", "L2"):
        yield "Normalizer", [X], {"norm": norm}
    yield "Binarizer", [X], {"threshold": 0.25}
    yield "Imputer", [GAPS], {"imputed_value_floats": floats(4), "replaced_value_float": np.nan}
    yield "Imputer", [WHOLE], {"imputed_value_int64s": [9], "replaced_value_int64": 2}
    yield "ArrayFeatureExtractor", [X, np.int64([3, 0])], {}
    yield "ArrayFeatureExtractor", [X[0], np.int64([[3], [0]])], {}
    yield "FeatureVectorizer", [X, X + 1], {"inputdimensions": [3, 6]}
    yield "OneHotEncoder", [WHOLE], {"cats_int64s": [2, -1, 0]}
    yield (
        "LabelEncoder",
        [WHOLE],
        {"keys_int64s": [2, -1], "values_floats": [0.5, 7.0], "default_float": 3.0},
    )
    yield "LabelEncoder", [X], {"keys_floats": [0.5, -1.0], "values_int64s": [5, 7]}
    three, two = [3, 5, 9], [4, 7]
    linear = {"coefficients": floats(12), "intercepts": floats(3)}
    yield "LinearRegressor", [X], {"targets": 3, **linear}
    for transform in ("NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO"):
        after = {"post_transform": transform, "outputs": 2}
        yield "LinearClassifier", [X], {"classlabels_ints": three, **linear, **after}
        yield (
            "LinearClassifier",
            [X],
            {"classlabels_ints": two, "coefficients": floats(4), "intercepts": [0.1], **after},
        )
        trees = forest("class", range(3)) | {"base_values": floats(3)}
        yield "TreeEnsembleClassifier", [GAPS], {"classlabels_int64s": three, **trees, **after}
    two_classes = {"classlabels_int64s": two, "outputs": 2}
    yield "TreeEnsembleClassifier", [X], two_classes | forest("class", [0], low=0)
    for more in ({}, {"base_values": [0.1]}):
        for transform in ("NONE", "LOGISTIC"):
            yield (
                "TreeEnsembleClassifier",
                [X],
                two_classes | forest("class", [0]) | more | {"post_transform": transform},
            )
    for function in ("SUM", "AVERAGE", "MIN", "MAX"):
        settings = {"n_targets": 2, "aggregate_function": function, "base_values": floats(2)}
        yield "TreeEnsembleRegressor", [GAPS], forest("target", range(2)) | settings
    yield "TreeEnsembleRegressor", [X.astype(np.float64)], forest("target", [0]) | {"n_targets": 1}
    yield "TreeEnsembleRegressor", [X], forest("target", [0, 0]) | {"n_targets": 1}
    for kernel in ("LINEAR", "POLY", "RBF", "SIGMOID"):
        machine = {
            "kernel_type": kernel,
            "kernel_params": [0.5, 0.25, 3.0],
            "support_vectors": floats(24),
        }
        yield (
            "SVMRegressor",
            [X],
            machine | {"n_supports": 6, "coefficients": floats(6), "rho": [0.1]},
        )
        for labels, counts in ((three, [1, 3, 2]), (two, [2, 4])):
            pairs = {
                "coefficients": floats(6 * len(labels) - 6),
                "rho": floats(2 * len(labels) - 3),
            }
            yield (
                "SVMClassifier",
                [X],
                machine
                | pairs
                | {"classlabels_ints": labels, "vectors_per_class": counts, "outputs": 2},
            )
    for labels, counts in ((three, [1, 3, 2]), (two, [2, 4])):
        count = 2 * len(labels) - 3
        pairs = {key: floats(count) for key in ("rho", "prob_a", "prob_b")}
        pairs |= {"coefficients": floats(6 * len(labels) - 6), "vectors_per_class": counts}
        yield "SVMClassifier", [X], machine | pairs | {"classlabels_ints": labels, "outputs": 2}


CASES = {
    f"{name}-{at}": one_node(f"ai.onnx.ml.{name}", *inputs, **settings)
    for at, (name, inputs, settings) in enumerate(cases())
}
CASES["CDist"] = one_node("com.microsoft.CDist", X, X[:5] + 0.125, metric="euclidean")


@pytest.mark.parametrize("name", CASES)
def test_on_the_reference(name):
    assert_matches_runtime(*CASES[name])


def test_trees_on_the_device(device):
    assert_matches_runtime(*next(x for name, x in CASES.items() if "Tree" in name), device)


@pytest.mark.slow
def test_probabilities_on_the_device(device):
    assert_matches_runtime(*[x for name, x in CASES.items() if "SVMC" in name][-2], device)


def test_a_tree_with_a_cycle_is_refused():
    trees = forest("target", [0])
    trees["nodes_truenodeids"][1] = 0
    with pytest.raises(tw.ModelError, match="cycle"):
        run(*one_node("ai.onnx.ml.TreeEnsembleRegressor", X, n_targets=1, **trees))


def test_labels_that_are_strings_say_what_to_do():
    settings = {"classlabels_strings": ["a", "b"], "coefficients": floats(8), "outputs": 2}
    with pytest.raises(tw.UnsupportedError, match="numbered labels"):
        run(*one_node("ai.onnx.ml.LinearClassifier", X, **settings))

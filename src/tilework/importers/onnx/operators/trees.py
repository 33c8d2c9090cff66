"""The tree ensembles of `ai.onnx.ml`. Every sample descends all trees together, level by level."""

from typing import Any, Literal, NamedTuple

import numpy as np

from tilework.core.errors import InputError, ModelError
from tilework.core.types import BOOL, FLOAT32, INT32, Array
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Ints, Strings
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.estimators import Transform, labelled, transformed
from tilework.importers.onnx.operators.features import either, rows_of
from tilework.importers.onnx.registry import ML, operator
from tilework.importers.tracing import count_generated, count_layers

# For each mode, a bit for each outcome that takes the true branch.
_BELOW, _EQUAL, _ABOVE, _MISSING = 1, 2, 4, 8
_MODES = {
    "BRANCH_LEQ": _BELOW | _EQUAL,
    "BRANCH_LT": _BELOW,
    "BRANCH_GTE": _ABOVE | _EQUAL,
    "BRANCH_GT": _ABOVE,
    "BRANCH_EQ": _EQUAL,
    "BRANCH_NEQ": _BELOW | _ABOVE | _MISSING,
    "LEAF": 0,
}


class _Forest(NamedTuple):
    """The attributes that both operators have for their nodes."""

    trees: Ints
    nodes: Ints
    features: Ints
    modes: Strings
    thresholds: Array
    if_true: Ints
    if_false: Ints
    missing_is_true: Ints

    def places(self, *named: tuple[Any, Any]) -> list[Array]:
        """Where the nodes of some lists of trees and of node numbers are in the attributes."""
        found = {key: place for place, key in enumerate(zip(self.trees, self.nodes, strict=True))}
        return [np.array([found[key] for key in zip(*pair, strict=True)], INT32) for pair in named]

    def leaves(self, x: Value) -> Value:
        """`[sample, tree]`: the place of the leaf that is reached. A leaf leads to itself."""
        rows, tests = g.as_real(rows_of(x)), np.array([_MODES[mode] for mode in self.modes])
        is_leaf = tests == 0
        features = np.where(is_leaf, 0, self.features)
        if features.min() < 0 or features.max() >= rows.shape[1]:
            raise InputError(f"the trees read the feature {features.max()} of {x.shape}")
        branches = (
            np.where(is_leaf, self.nodes, to).tolist() for to in (self.if_false, self.if_true)
        )
        children = np.stack(self.places(*((self.trees, to) for to in branches)), 1)
        tests |= _MISSING * np.array(self.missing_is_true or 0, BOOL)
        roots = np.unique(self.trees, return_index=True)[1]
        feature, test, child = (g.constant(t.ravel(), INT32) for t in (features, tests, children))
        threshold = g.constant(self.thresholds, rows.dtype)
        starts = g.expand_dims(g.iota(rows.shape[0]), 1) * rows.shape[1]
        place = g.broadcast_to(g.constant(roots, INT32), (rows.shape[0], roots.size))
        for _ in range(_depth(roots, children, is_leaf)):
            value = g.take_clamped(
                g.reshape(rows, (rows.size,)), starts + g.take_clamped(feature, place)
            )
            bound = g.take_clamped(threshold, place)
            outcome = g.convert(value > bound, INT32) * _ABOVE + g.convert(value < bound, INT32)
            outcome = g.where(g.equal(value, bound), _EQUAL, outcome)
            outcome = g.where(g.elementwise("isnan", value), _MISSING, outcome)
            holds = (g.take_clamped(test, place) & outcome) > 0
            place = g.take_clamped(child, place * 2 + g.convert(holds, INT32))
        return place

    def table(self, trees: Ints, nodes: Ints, columns: Any, weights: Any, width: int) -> Array:
        """`[node, column]`: the sum of the weights that each leaf has for each column."""
        count_generated(len(self.nodes) * width)
        if min(columns, default=0) < 0:
            raise ModelError("a class or a target is negative")
        table = np.zeros((len(self.nodes), width), FLOAT32)
        np.add.at(table, (*self.places((trees, nodes)), np.array(columns, INT32)), weights)
        return table


def _depth(roots: Array, children: Array, is_leaf: Array) -> int:
    level = roots
    for depth in range(is_leaf.size):
        if not (level := level[~is_leaf[level]]).size:
            return depth
        count_layers(10)
        level = np.unique(children[level])
    raise ModelError("a tree has a cycle")


@operator("TreeEnsembleRegressor", domain=ML)
def tree_regressor(
    x: Value,
    *,
    aggregate_function: Literal["SUM", "AVERAGE", "MIN", "MAX"] = "SUM",
    base_values: Floats = (),
    base_values_as_tensor: Value | None = None,
    n_targets: int = 1,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Value | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings,
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Value | None = None,
    post_transform: Transform = "NONE",
    target_ids: Ints,
    target_nodeids: Ints,
    target_treeids: Ints,
    target_weights: Floats = (),
    target_weights_as_tensor: Value | None = None,
) -> Value:
    forest = _Forest(
        *(nodes_treeids, nodes_nodeids, nodes_featureids, nodes_modes),
        either(nodes_values_as_tensor, nodes_values),
        *(nodes_truenodeids, nodes_falsenodeids, nodes_missing_value_tracks_true),
    )
    leaves, targets = forest.leaves(x), (target_treeids, target_nodeids, target_ids)
    weights = either(target_weights_as_tensor, target_weights)
    table = forest.table(*targets, weights, n_targets)
    if n_targets == 1:
        # ONNX Runtime then reads only a leaf's first weight, and skl2onnx repeats some.
        places, first = np.unique(forest.places(targets[:2])[0], return_index=True)
        table[places, 0] = weights[first]
    if aggregate_function in ("SUM", "AVERAGE"):
        scores = g.reduce("sum", g.take_clamped(g.constant(table), leaves), 1)
        scores = scores / leaves.shape[1] if aggregate_function == "AVERAGE" else scores
    else:
        # A leaf that says nothing about a target takes no part.
        absent = np.inf if aggregate_function == "MIN" else -np.inf
        table = np.where(forest.table(*targets, 1, n_targets), table, absent)
        values = g.take_clamped(g.constant(table, FLOAT32), leaves)
        scores = g.reduce("min" if absent > 0 else "max", values, 1)
        scores = g.where(g.equal(scores, absent), 0, scores)
    base = either(base_values_as_tensor, base_values)
    return transformed(scores + base if base.size else scores, post_transform)


@operator("TreeEnsembleClassifier", domain=ML)
def tree_classifier(
    x: Value,
    *,
    base_values: Floats = (),
    base_values_as_tensor: Value | None = None,
    class_ids: Ints,
    class_nodeids: Ints,
    class_treeids: Ints,
    class_weights: Floats = (),
    class_weights_as_tensor: Value | None = None,
    classlabels_int64s: Ints,
    nodes_falsenodeids: Ints,
    nodes_featureids: Ints,
    nodes_hitrates: Floats = (),
    nodes_hitrates_as_tensor: Value | None = None,
    nodes_missing_value_tracks_true: Ints = (),
    nodes_modes: Strings,
    nodes_nodeids: Ints,
    nodes_treeids: Ints,
    nodes_truenodeids: Ints,
    nodes_values: Floats = (),
    nodes_values_as_tensor: Value | None = None,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    forest = _Forest(
        *(nodes_treeids, nodes_nodeids, nodes_featureids, nodes_modes),
        either(nodes_values_as_tensor, nodes_values),
        *(nodes_truenodeids, nodes_falsenodeids, nodes_missing_value_tracks_true),
    )
    labels, weights = classlabels_int64s, either(class_weights_as_tensor, class_weights)
    is_binary = len(labels) == 2 and len(set(class_ids)) == 1
    columns, width = ([0] * len(class_ids), 1) if is_binary else (class_ids, len(labels))
    table = forest.table(class_treeids, class_nodeids, columns, weights, width)
    scores = g.reduce("sum", g.take_clamped(g.constant(table), forest.leaves(x)), 1)
    base = either(base_values_as_tensor, base_values)
    scores = scores + base[-width:] if base.size else scores
    if not is_binary:
        return labelled(g.reduce("argmax", scores, 1), labels), transformed(scores, post_transform)
    # The one score is the second class's: its probability, or else its margin.
    is_share = weights.min() >= 0 and post_transform != "LOGISTIC"
    best = labelled(at(scores, 1, 0) > (0.5 if is_share else 0), labels)
    both = g.concat([1 - scores if is_share else -scores, scores], 1)
    is_transformed = post_transform in ("LOGISTIC", "PROBIT")
    return best, transformed(both, post_transform) if is_transformed else both

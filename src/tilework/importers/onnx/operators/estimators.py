"""The linear models and support-vector machines of `ai.onnx.ml`."""

import itertools
import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import FLOAT32, INT32, INT64, Array
from tilework.graph import build as g
from tilework.graph import loops
from tilework.graph.build import activation
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Ints
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.features import distances, rows_of
from tilework.importers.onnx.registry import ML, operator
from tilework.importers.tracing import count_question, retraceable

Transform = Literal["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
Kernel = Literal["LINEAR", "POLY", "RBF", "SIGMOID"]

# The constant of Winitzki's approximation to the inverse error function, as ONNX Runtime has it.
_WINITZKI = 0.147
_MOST_SWEEPS = 100


def transformed(scores: Value, transform: Transform) -> Value:
    if transform == "LOGISTIC":
        return activation.sigmoid(scores)
    if transform == "SOFTMAX":
        return g.softmax(scores)
    if transform == "SOFTMAX_ZERO":
        powers = g.softmax(scores)
        powers = g.where(g.elementwise("abs", scores) > 1e-7, powers, 0)
        return powers / g.reduce("sum", powers, -1, keepdims=True)
    if transform == "PROBIT":
        centred = scores * 2 - 1
        log = g.elementwise("log", (1 - centred) * (1 + centred))
        middle = log / 2 + 2 / (math.pi * _WINITZKI)
        square = g.elementwise("sqrt", middle * middle - log / _WINITZKI) - middle
        size = g.elementwise("sqrt", g.relu(square) * 2)
        return g.where(centred < 0, -size, size)
    return scores


def labelled(places: Value, labels: Ints) -> Value:
    return g.take_clamped(g.constant(labels, INT64), g.convert(places, INT32))


@operator("LinearRegressor", domain=ML)
def linear_regressor(
    x: Value,
    *,
    coefficients: Floats,
    intercepts: Floats = (),
    post_transform: Transform = "NONE",
    targets: int = 1,
) -> Value:
    scores = g.matmul(_samples(x), g.transpose(_matrix(coefficients, targets)))
    return transformed(scores + np.array(intercepts or 0), post_transform)


@operator("LinearClassifier", domain=ML)
def linear_classifier(
    x: Value,
    *,
    classlabels_ints: Ints,
    coefficients: Floats,
    intercepts: Floats = (),
    multi_class: int = 0,
    post_transform: Transform = "NONE",
) -> tuple[Value, Value]:
    count = len(intercepts or classlabels_ints)
    scores = linear_regressor(x, coefficients=coefficients, intercepts=intercepts, targets=count)
    if count == 1 and len(classlabels_ints) == 2:
        second = activation.sigmoid(scores) if post_transform == "LOGISTIC" else scores
        return labelled(at(scores, 1, 0) > 0, classlabels_ints), g.concat([1 - second, second], 1)
    best = labelled(g.reduce("argmax", scores, 1), classlabels_ints)
    return best, transformed(scores, post_transform)


@operator("SVMRegressor", domain=ML)
def svm_regressor(
    x: Value,
    *,
    coefficients: Floats,
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: Kernel = "LINEAR",
    n_supports: int = 0,
    one_class: bool = False,
    post_transform: Literal["NONE"] = "NONE",
    rho: Floats,
    support_vectors: Floats = (),
) -> Value:
    if n_supports:
        x = _kernel(_samples(x), _matrix(support_vectors, n_supports), kernel_type, kernel_params)
    scores = linear_regressor(x, coefficients=coefficients, intercepts=rho[:1])
    return g.convert(scores > 0, FLOAT32) * 2 - 1 if one_class else scores


@operator("SVMClassifier", domain=ML)
def svm_classifier(
    x: Value,
    *,
    classlabels_ints: Ints,
    coefficients: Floats,
    kernel_params: Floats = (0.0, 0.0, 0.0),
    kernel_type: Kernel = "LINEAR",
    post_transform: Literal["NONE"] = "NONE",
    prob_a: Floats = (),
    prob_b: Floats = (),
    rho: Floats,
    support_vectors: Floats = (),
    vectors_per_class: Ints = (),
) -> tuple[Value, Value]:
    """Each pair of classes has a score, which is a vote for one of the two."""
    if not support_vectors:
        raise UnsupportedError("a classifier with no support vectors")
    classes, count = len(classlabels_ints), sum(vectors_per_class)
    if len(vectors_per_class) != classes or len(rho) != classes * (classes - 1) // 2:
        raise ModelError(f"its vectors and offsets do not suit {classes} classes")
    products = _kernel(_samples(x), _matrix(support_vectors, count), kernel_type, kernel_params)
    duals, owners = (
        np.reshape(coefficients, (-1, count)),
        np.repeat(range(classes), vectors_per_class),
    )
    pairs = np.array(list(itertools.combinations(range(classes), 2)))
    weights = [duals[b - 1] * (owners == a) + duals[a] * (owners == b) for a, b in pairs]
    scores = g.matmul(products, g.constant(np.transpose(weights), FLOAT32)) + np.array(rho)
    winners = g.where(scores > 0, g.constant(pairs[:, 0], INT32), pairs[:, 1])
    votes = g.reduce("sum", g.equal(g.expand_dims(winners, -1), g.iota(classes)), 1)
    best = labelled(g.reduce("argmax", votes, 1), classlabels_ints)
    if prob_a:
        wins = activation.sigmoid(-(scores * np.array(prob_a) + np.array(prob_b)))
        return best, _coupled(g.clip(wins, 1e-7, 1 - 1e-7), pairs, classes)
    return best, g.concat([-scores, scores], 1) if classes == 2 else scores


def _coupled(wins: Value, pairs: Array, classes: int) -> Value:
    """The classes' probabilities from those of each pair, by libsvm's iteration.

    It minimises `p @ form @ p`. Each sample stops as soon as libsvm's would, to give its numbers.
    """
    places = np.full((classes, classes), 2 * len(pairs))
    places[tuple(pairs.T)], places[tuple(pairs.T[::-1])] = np.arange(2 * len(pairs)).reshape(2, -1)
    odds = g.take_clamped(
        g.pad_axis(g.concat([wins, 1 - wins], 1), 1, 0, 1), g.constant(places, INT32), 1
    )
    against, unit = g.move_axis(odds, 1, 2), np.eye(classes)
    own = g.reduce("sum", against * against, 2, keepdims=True)
    form = own * unit - odds * against

    def slopes(p: Value, form: Value) -> Value:
        pull = g.reduce("sum", form * g.expand_dims(p, 1), 2)
        return g.reduce("sum", p * pull, 1, keepdims=True) - pull

    def sweep(_: Value, carried: Sequence[Value], captured: Sequence[Value]) -> loops.Trip:
        (start,), (form, own) = carried, captured
        worst = g.reduce("max", g.elementwise("abs", slopes(start, form)), 1, keepdims=True)
        p, moving = start, worst >= 0.005 / classes
        for index in range(classes):
            step = g.slice_axis(slopes(p, form), 1, index, index + 1) / at(own, 1, index)
            p = (p + step * unit[index]) / (1 + step)
        return loops.Trip(g.reduce("max", moving), [g.where(moving, p, start)])

    even = g.full((wins.shape[0], classes), 1 / classes, FLOAT32)
    (p,), _ = loops.repeat(
        retraceable(sweep),
        [even],
        [form, own],
        most=g.constant(_MOST_SWEEPS),
        going=g.constant(True),
        count_question=count_question,
    )
    return p


def _kernel(x: Value, vectors: Value, kind: Kernel, parameters: Floats) -> Value:
    gamma, offset, degree = parameters
    if kind == "RBF":
        return g.elementwise("exp", distances(x, vectors) * -gamma)
    products = g.matmul(x, g.transpose(vectors))
    if kind == "POLY":
        return g.power(products * gamma + offset, degree)
    return products if kind == "LINEAR" else g.elementwise("tanh", products * gamma + offset)


def _samples(x: Value) -> Value:
    return g.convert(rows_of(x), FLOAT32)


def _matrix(numbers: Floats, rows: int) -> Value:
    return g.constant(np.reshape(numbers, (rows, -1)), FLOAT32)

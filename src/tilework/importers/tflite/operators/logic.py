"""Comparisons, Boolean and bitwise operators, and selection."""

from collections.abc import Callable
from operator import ge, gt, le, lt

import numpy as np

from tilework.core.errors import ModelError
from tilework.core.types import INT16, INT32
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.limits import check_limit
from tilework.importers.tflite.geometry import MAX_LISTED
from tilework.importers.tflite.model import Node, Tensor
from tilework.importers.tflite.registry import (
    BOOLEAN,
    CODES,
    FLOAT,
    INDICES,
    INTEGERS,
    REAL,
    SIXTEEN,
    operator,
)

_COMPARISONS: dict[str, Callable[[Value, Value], Value]] = {
    "EQUAL": g.equal,
    "NOT_EQUAL": lambda a, b: ~g.equal(a, b),
    "LESS": lt,
    "LESS_EQUAL": le,
    "GREATER": gt,
    "GREATER_EQUAL": ge,
}


def compare(node: Node, a: Value, b: Value) -> Value:
    # LiteRT orders int16 codes as they are, whatever their scales.
    is_raw = a.dtype == INT16 and node.operator not in ("EQUAL", "NOT_EQUAL")
    if node.input(0).is_coded and node.input(1).is_coded and not is_raw:
        a, b = _comparable(a, node.input(0)), _comparable(b, node.input(1))
    return _COMPARISONS[node.operator](a, b)


for _name in _COMPARISONS:
    operator(_name, FLOAT + CODES + SIXTEEN + INDICES + BOOLEAN)(compare)


@operator("LOGICAL_AND", BOOLEAN)
def logical_and(node: Node, a: Value, b: Value) -> Value:
    return a & b


@operator("LOGICAL_OR", BOOLEAN)
def logical_or(node: Node, a: Value, b: Value) -> Value:
    return a | b


@operator("LOGICAL_NOT", BOOLEAN)
def logical_not(node: Node, x: Value) -> Value:
    return ~x


@operator("BITWISE_XOR", INTEGERS)
def bitwise_xor(node: Node, a: Value, b: Value) -> Value:
    return a ^ b


@operator("RIGHT_SHIFT", INTEGERS)
def right_shift(node: Node, x: Value, count: Value) -> Value:
    return x >> g.clip(count, 0, 8 * x.dtype.itemsize - 1)


@operator("SELECT", REAL, typed_by=1)
def select(node: Node, condition: Value, a: Value, b: Value) -> Value:
    """A vector chooses between the slices along the first axis."""
    if condition.size == 1:
        condition = g.reshape(condition, ())
    elif condition.ndim == 1:
        condition = g.expand_dims(condition, range(1, a.ndim))
    return g.where(condition, a, b)


@operator("SELECT_V2", REAL, typed_by=1)
def select_v2(node: Node, condition: Value, a: Value, b: Value) -> Value:
    return g.where(condition, a, b)


@operator("BUCKETIZE", (*FLOAT, "int32"))
def bucketize(node: Node, x: Value) -> Value:
    bounds = np.array(node.options.boundaries or ())
    check_limit(bounds.size, MAX_LISTED, "boundaries")
    if np.any(bounds[1:] < bounds[:-1]):
        raise ModelError("its boundaries are not in rising order")
    if x.dtype == INT32:
        x = g.convert(x, "float32")
    return g.reduce("sum", ~(g.expand_dims(x, -1) < bounds), -1)


def _comparable(codes: Value, tensor: Tensor) -> Value:
    """LiteRT compares real values in steps of 1/256, so codes that are closer are equal."""
    if not tensor.is_quantized:
        return g.convert(codes, INT32)
    return g.rescale(g.centre(codes, tensor.zero) * 256, tensor.scale)

"""Operator sets before 7. Most of their operators differ from its only in hints."""

import math
from collections.abc import Callable

from onnx import NodeProto

from tilework.core.errors import UnsupportedError
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, along
from tilework.importers.onnx.registry import HANDLERS, OLDEST_OPSET, Handler, find_handler

_BINARY = ("Add", "Sub", "Mul", "Div", "Pow", "And", "Or", "Xor", "Equal", "Greater", "Less")
# Before these operator sets, these operators had other inputs or defaults. No runtime has those.
_SINCE = {"Cast": 6, "Concat": 4, "GlobalLpPool": 2, "LpPool": 2, "Selu": 6, "Split": 2, "Tile": 6}
_HINTS = ("consumed_inputs", "output_sequence", "broadcast")


def upgraded(node: NodeProto, opset: int) -> tuple[NodeProto, Handler | None]:
    """The node without its hints, and what builds it."""
    name, plain = node.op_type, NodeProto()
    if opset < _SINCE.get(name, 0):
        raise UnsupportedError(f"its form of operator set {opset}")
    plain.CopyFrom(node)
    for attribute in list(plain.attribute):
        if attribute.name in _HINTS or (attribute.name == "is_test" and attribute.i):
            plain.attribute.remove(attribute)
    if name in _BINARY:
        return plain, Handler(1, _from_axis(_later(name)))
    if name == "PRelu":
        return plain, Handler(1, _prelu)
    if name == "Reshape" and opset < 5:
        return plain, Handler(1, _reshape)
    return plain, find_handler("", name, OLDEST_OPSET)


def _later(name: str) -> Callable[..., Value]:
    return HANDLERS["", name][0].build


def _from_axis(later: Callable[..., Value]) -> Callable[..., Value]:
    def build(a: Value, b: Value, *, axis: int | None = None) -> Value:
        if axis is not None and math.prod(b.shape) != 1:
            following = a.ndim - g.axis_index(axis, a.ndim) - b.ndim
            b = g.reshape(b, (*b.shape, *[1] * following))
        return later(a, b)

    return build


def _prelu(x: Value, slope: Value) -> Value:
    return _later("PRelu")(x, along(slope, 1, x.ndim) if slope.ndim == 1 < x.ndim else slope)


def _reshape(x: Value, *, shape: Ints) -> Value:
    return _later("Reshape")(x, g.constant(shape, "int64"))

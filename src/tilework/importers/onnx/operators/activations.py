"""Activation functions."""

from tilework.graph import build as g
from tilework.graph.build import activation
from tilework.graph.value import Value
from tilework.importers.onnx.registry import operator


@operator("Relu")
def relu(x: Value) -> Value:
    return g.relu(x)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return activation.hard_swish(x)


@operator("Softmax", since=13)
def softmax(x: Value, *, axis: int = -1) -> Value:
    return g.softmax(x, axis)

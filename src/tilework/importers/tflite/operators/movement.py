"""Operators that rearrange one tensor's axes."""

from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite.geometry import integers
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import movement


@movement("RESHAPE")
def reshape(node: Node, x: Value, shape: Value | None = None) -> Value:
    if shape is not None and shape.ndim == 1:
        return g.reshape(x, integers(shape))
    # Old files give the shape as an option, and a scalar's as [0].
    sizes = node.options.new_shape or ()
    return g.reshape(x, () if sizes == (0,) else sizes)


@movement("SQUEEZE")
def squeeze(node: Node, x: Value) -> Value:
    axes = {g.axis_index(axis, x.ndim) for axis in node.options.squeeze_dims or ()}
    return g.squeeze(x, axes or None)

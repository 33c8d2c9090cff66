"""Operators that collapse axes."""

import math

from tilework.core.fixed_point import quantize_multiplier
from tilework.core.types import BYTES, FLOAT32
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import rounding
from tilework.importers.tflite.geometry import integers
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, INDICES, operator


@operator("MEAN", FLOAT + CODES + INDICES)
def mean(node: Node, x: Value, axes: Value) -> Value:
    collapsed = _axes(x, axes)
    count = math.prod(x.shape[axis] for axis in collapsed)
    if x.dtype == FLOAT32:
        return g.mean(x, collapsed, keepdims=node.options.keep_dims)
    if x.dtype in BYTES:
        return _quantized_sum(node, x, collapsed, divisor=max(count, 1))
    return g.reduce("sum", x, collapsed, keepdims=node.options.keep_dims) / count


@operator("SUM", FLOAT + CODES + INDICES)
def total(node: Node, x: Value, axes: Value) -> Value:
    if x.dtype in BYTES:
        return _quantized_sum(node, x, _axes(x, axes), divisor=1)
    return g.reduce("sum", x, _axes(x, axes), keepdims=node.options.keep_dims)


def _axes(x: Value, axes: Value) -> list[int]:
    """An axis may be named twice, and a scalar ignores them all."""
    return sorted({g.axis_index(axis, x.ndim) for axis in integers(axes)} if x.ndim else ())


def _quantized_sum(node: Node, x: Value, axes: list[int], divisor: int) -> Value:
    """The divisor goes into the multiplier, by an integer division that truncates."""
    source, output = node.input(), node.output
    multiplier, shift = map(int, quantize_multiplier(float(source.scale) / float(output.scale)))
    headroom = min(divisor.bit_length() - 1, 31 - shift)
    codes = g.reduce("sum", x, axes, keepdims=node.options.keep_dims)
    acc = codes - source.zero * math.prod(x.shape[axis] for axis in axes)
    steps = g.scale_fixed(acc, (multiplier << headroom) // divisor, shift + headroom)
    return rounding.to_codes(steps, output)

"""Pooling. Codes keep their input's quantization."""

import math
from dataclasses import replace

from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32, Shape
from tilework.graph import build as g
from tilework.graph.build import Value, totals
from tilework.importers.limits import check_shape
from tilework.importers.tflite import rounding
from tilework.importers.tflite.geometry import window
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, operator
from tilework.importers.tracing import count_generated


@operator("MAX_POOL_2D", (*FLOAT, *CODES, "int16"))
def max_pool_2d(node: Node, x: Value) -> Value:
    return _activate(node, g.max_pool(x, _window(node, x)))


@operator("AVERAGE_POOL_2D", (*FLOAT, *CODES, "int16"))
def average_pool_2d(node: Node, x: Value) -> Value:
    geometry = _window(node, x)
    if x.dtype == FLOAT32:
        return _activate(node, g.average_pool(x, geometry))
    total = totals.window_sums(x, geometry)
    cells = g.as_value(math.prod(geometry.size), total.dtype)
    if geometry.is_padded:
        cells = g.convert(geometry.overlap(x.shape[1:3]), total.dtype)
    half = cells >> 1
    return _activate(node, g.convert((total + g.where(total > 0, half, -half)) / cells, x.dtype))


@operator("L2_POOL_2D", FLOAT)
def l2_pool_2d(node: Node, x: Value) -> Value:
    return _activate(node, g.elementwise("sqrt", g.average_pool(x * x, _window(node, x))))


def _window(node: Node, x: Value) -> g.Window:
    options = node.options
    size = options.filter_height, options.filter_width
    geometry = window(options.padding, x, size, (options.stride_h, options.stride_w))
    geometry = _trimmed(geometry, x.shape[1:3])
    cells = g.windows(x, geometry).shape
    check_shape(cells)
    if node.operator != "MAX_POOL_2D" and geometry.is_padded:
        count_generated(cells[1] * (cells[2] + cells[3]) + cells[2] * cells[4])
    return geometry


def _trimmed(geometry: g.Window, image: Shape) -> g.Window:
    """Without the cells that lie in the padding at every place, which a pool ignores."""
    sizes, padding = [], []
    for length, size, (before, after) in zip(image, geometry.size, geometry.padding, strict=True):
        # An open length needs every cell at some size.
        cut_before = cut_after = 0
        if not is_open(length):
            cut_before = min(max(size - length - after, 0), before)
            cut_after = min(max(size - length - before, 0), after)
        sizes.append(size - cut_before - cut_after)
        padding.append((before - cut_before, after - cut_after))
    return replace(geometry, size=tuple(sizes), padding=tuple(padding))


def _activate(node: Node, x: Value) -> Value:
    bounds = rounding.fused_bounds(node)
    if x.dtype == FLOAT32 or bounds == rounding.UNBOUNDED:
        return g.clip(x, *bounds)
    return g.clip(x, *rounding.code_limits(node.output, bounds))

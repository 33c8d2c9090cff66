"""Copies a model's input to where matrix units can fetch it: as halves, in long runs.

Otherwise a product gathers each of a photo's pixels once for every window and every tile.
"""

import math

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint
from tilework.graph import build as g
from tilework.graph.fused import behind_views, is_view
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.halves import CHUNK
from tilework.graph.value import Value, apply
from tilework.ops.contraction import Conv, MatMul
from tilework.ops.elementwise import Store
from tilework.ops.movement import Transpose

_COLOURS = 4
# Larger weights are laid out alike in all plans, so the image's size must not decide for them.
_MANY_WEIGHTS = 1 << 15
_GATHERS_OF_A_LAUNCH = 50_000


def unfold_inputs(graph: Graph, capabilities: Capabilities, precision: str) -> Graph:
    if precision != "fp16" or not capabilities.has_wide_units:
        return graph

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        op, (x, weights) = node.op, inputs
        if x.dtype.kind != "f" or not weights.is_constant or getattr(op, "groups", 1) > 1:
            return None
        if not isinstance(op, Conv) or weights.shape[3] > _COLOURS:
            # The product would make such a copy itself, but in floats.
            is_copied = _is_turned(x) and behind_views(x) in graph.inputs
            return apply(op, _stored(x), weights) if is_copied else None
        size = weights.shape[1:3]
        if weights.size > _MANY_WEIGHTS:
            are_apart = all(n <= step for n, step in zip(size, op.stride, strict=True))
            return _in_patches(op, x, weights) if are_apart else None
        gathers, copied = math.prod(weights.shape[1:]), op.stride[0] * size[1] * x.shape[3]
        saved = hint(math.prod(node.shape[:3])) * (gathers - 2 * copied)
        repays = saved > _GATHERS_OF_A_LAUNCH * capabilities.compute_units
        return _in_strips(op, x, weights) if repays else None

    return rewrite(graph, rule, Conv | MatMul)


def _in_patches(op: Conv, x: Value, weights: Value) -> Value:
    """A plain product, whose rows are whole windows."""
    windows = g.windows(x, g.Window(weights.shape[1:3], op.stride, op.padding, op.dilation))
    if _is_turned(x):
        windows, weights = g.move_axis(windows, -1, -3), g.move_axis(weights, -1, -3)
    return g.matmul(_stored(_joined(windows, 3)), g.transpose(_joined(weights, 1)))


def _in_strips(op: Conv, x: Value, weights: Value) -> Value:
    """A convolution down the image, whose channels are one row of a window."""
    across = g.Window(
        (1, weights.shape[2]), (1, op.stride[1]), ((0, 0), op.padding[1]), (1, op.dilation[1])
    )
    down = Conv((op.stride[0], 1), (op.padding[0], (0, 0)), (op.dilation[0], 1))
    strips = _stored(_joined(g.windows(x, across), 3))
    return apply(down, strips, g.expand_dims(_joined(weights, 2), 2))


def _joined(x: Value, kept: int) -> Value:
    """The axes after the first `kept` as one, of whole accesses."""
    length = math.prod(x.shape[kept:])
    return g.pad_axis(g.reshape(x, (*x.shape[:kept], length)), -1, 0, -length % CHUNK)


def _stored(x: Value) -> Value:
    return apply(Store(x.dtype), x)


def _is_turned(x: Value) -> bool:
    """Whether it is a view whose channels are not neighbours in memory."""
    while not x.is_constant and is_view(x):
        if isinstance(x.op, Transpose):
            return x.op.axes[-1] != x.ndim - 1
        x = x.inputs[0]
    return False

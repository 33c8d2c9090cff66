"""Gives each matrix product and convolution the form that a kernel computes fastest."""

import functools
from dataclasses import replace

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_multiple, same
from tilework.core.types import FLOAT16, FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.fused import behind_widening
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, apply, at_run_time
from tilework.ops.contraction import Conv, MatMul
from tilework.ops.elementwise import Convert, Store
from tilework.ops.movement import Concat, Reshape, Slice, Transpose

# The depthwise kernel unrolls its window.
_UNROLLED_TAPS = 81
_BYTES_PER_WORD = 4
_MANY_WEIGHTS, _MANY_COLUMNS = 8192, 32


def shape_products(graph: Graph, capabilities: Capabilities) -> Graph:
    in_floats = functools.cache(_stored_in_floats)

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if capabilities.broadcasts_loads and _reuses_halves(node):
            inputs = in_floats(inputs[0]), inputs[1]
        if not isinstance(node.op, Conv):
            return _matmul(*inputs)
        if _has_one_long_filter(inputs[1], capabilities):
            return _window_sums(node.op, *inputs, over_channels=True)
        return _conv(node, node.op, *inputs)

    return rewrite(graph, rule, MatMul | Conv)


def _reuses_halves(product: Value) -> bool:
    x, weights = product.inputs
    if x.dtype != FLOAT16 or x.is_constant or not _is_packed(weights, product.shape[-1]):
        return False
    is_grouped = isinstance(product.op, Conv) and product.op.groups > 1
    return not is_grouped and not same(product.size, product.shape[-1])


def _stored_in_floats(x: Value) -> Value:
    """Widening a half for each tile that reads it takes a CPU almost as long as multiplying."""
    if isinstance(x.op, Reshape | Transpose):
        return apply(x.op, _stored_in_floats(x.inputs[0]))
    if (rolled := _rolled(x)) is not None:
        floats = _stored_in_floats(rolled)
        return apply(x.op, *(apply(part.op, floats) for part in x.inputs))
    with g.layer(*x.layers):
        return apply(Store(FLOAT32), x)


def _rolled(x: Value) -> Value | None:
    """The tensor whose slices `x` joins again."""
    if not isinstance(x.op, Concat) or not all(isinstance(y.op, Slice) for y in x.inputs):
        return None
    source, *others = {y.inputs[0] for y in x.inputs}
    return source if not others and same(source.shape, x.shape) else None


def _matmul(a: Value, b: Value) -> Value:
    if same(a.shape[-1], 1):
        # An outer product, as of positions and rotary frequencies, has nothing to add up.
        return _widened(a) * _widened(b)
    one_row = same(a.shape[-2], 1) and (b.ndim > 2 or same(a.size, a.shape[-1]))
    if _is_packed(b, b.shape[-1]) or not (one_row or same(b.shape[-1], 1)):
        return apply(MatMul(), _in_words(a, -1), _in_words(b, -2))
    # With a vector on one side nothing is reused: it is a reduction, at the speed of memory.
    left = g.expand_dims(_widened(a), -2)
    right = g.expand_dims(_widened(g.move_axis(b, -1, -2)), -3)
    return g.reduce("sum", left * right, -1)


def _conv(node: Value, op: Conv, x: Value, weights: Value) -> Value:
    filters, height, width, depth = weights.shape
    has_one_window = same((x.shape, op.padding), ((1, height, width, depth), ((0, 0), (0, 0))))
    if op.groups == 1 and has_one_window and not _is_packed(weights, filters):
        columns = g.transpose(g.reshape(weights, (filters, -1)))
        return g.reshape(_matmul(g.reshape(x, (1, -1)), columns), node.shape)
    if depth == 1 and 1 < op.groups < filters:
        copies = g.broadcast_to(g.expand_dims(x, -1), (*x.shape, filters // op.groups))
        x, op = g.reshape(copies, (*x.shape[:3], filters)), replace(op, groups=filters)
    if not op.is_depthwise(weights.form):
        if depth % _BYTES_PER_WORD:
            grouped = _in_words(g.reshape(x, (*x.shape[:3], op.groups, depth)), -1)
            x = g.reshape(grouped, (*x.shape[:3], -1))
        return apply(op, x, _in_words(weights, -1))
    if height * width <= _UNROLLED_TAPS:
        return apply(op, x, weights)
    return _window_sums(op, x, weights, over_channels=False)


def _has_one_long_filter(weights: Value, device: Capabilities) -> bool:
    """A tile's vectors run across filters, so one filter fills more lanes along its channels."""
    is_whole = weights.dtype.kind == "f" and is_multiple(weights.shape[3], device.vector_lanes)
    return same(weights.shape[0], 1) and is_whole and not device.fast_local_memory


def _window_sums(op: Conv, x: Value, weights: Value, *, over_channels: bool) -> Value:
    """As a reduction, a convolution that has one filter, or else one for each channel."""
    window = g.Window(weights.shape[1:3], op.stride, op.padding, op.dilation)
    taps = g.squeeze(weights, 0) if over_channels else g.move_axis(g.squeeze(weights, 3), 0, -1)
    terms = _widened(g.windows(x, window, op.fill)) * _widened(taps)
    if over_channels:
        return g.expand_dims(g.reduce("sum", terms, (*window.axes, terms.ndim - 1)), -1)
    return g.reduce("sum", terms, window.axes)


def _is_packed(weights: Value, columns: int) -> bool:
    """Large weights go to the contract core even with one row, so that all plans share a copy."""
    is_constant = behind_widening(weights).is_constant
    return is_constant and weights.size >= _MANY_WEIGHTS and columns >= _MANY_COLUMNS


def _in_words(x: Value, axis: int) -> Value:
    """Bytes are multiplied four at a time, so their contracted axis is padded with zeros."""
    missing = -x.shape[axis] % _BYTES_PER_WORD if x.dtype.itemsize == 1 else 0
    return g.pad_axis(x, axis, 0, missing)


def _widened(x: Value) -> Value:
    """In the accumulator's type. Weights stay narrow in memory."""
    dtype = FLOAT32 if x.dtype.kind == "f" else INT32
    return x if x.dtype == dtype else at_run_time(Convert(dtype), x)

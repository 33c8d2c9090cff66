"""Work that need not be done when the graph runs."""

import math
from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

import numpy as np

from tilework.core.symbols import same
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.graph import Graph, Readers, rewrite
from tilework.graph.magnitudes import magnitudes
from tilework.graph.passes.regions import keeps_shape
from tilework.graph.value import Value, apply, layer
from tilework.ops.contraction import Contraction, Conv
from tilework.ops.elementwise import Elementwise, broadcast_shapes
from tilework.ops.movement import Pad, Reshape, Slice, Transpose

# Regrouping a sum changes it by a few units in the last place of its largest term. That is within
# the tolerance if no term is this many times the total, and if none is large in itself.
_MOST_CANCELLED, _LARGEST_BIAS = 32, 2.0**10
_LOOKAHEAD = 8
# Weights that are scaled into this range keep the digits of those near their peak.
_LEAST_WEIGHT, _LARGEST_WEIGHT = 2.0**-60, 2.0**60


def share_common(graph: Graph) -> Graph:
    """Computes each distinct value once."""
    seen: dict[Hashable, Value] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value:
        key = (node.op, *[x.digest or x for x in inputs])
        return seen.setdefault(key, node if inputs == node.inputs else node.reading(inputs))

    return rewrite(graph, rule)


def fold_into_contractions(graph: Graph) -> Graph:
    """Folds padding into convolutions, and batch norm into weights and one bias."""
    readers = graph.readers()
    # The new values that have one reader, and so may be changed to suit it.
    private: set[Value] = set()

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        pairs = zip(node.inputs, inputs, strict=True)
        private.update([new for old, new in pairs if len(readers[old]) == 1])
        if isinstance(node.op, Conv):
            return _with_padding(node.op, *inputs)
        if not isinstance(node.op, Elementwise) or len(inputs) != 2:
            return None
        side = int(inputs[0].is_constant and node.op.function in ("add", "multiply"))
        x, amount = inputs[side], inputs[1 - side]
        if not (amount.is_constant and x in private and keeps_shape(node, x)):
            return None
        if node.op.function == "add" and (cropped := _before_crop(x, amount)) is not None:
            return cropped
        if node.op.function in ("add", "subtract"):
            shift = amount if node.op.function == "add" else -amount
            return _shifted(x, shift, partial(_is_plain_bias, node, readers))
        if node.op.function == "multiply" and x.dtype == FLOAT32:
            return _scaled(x, amount, private, partial(_is_plain_bias, node, readers))
        return None

    return rewrite(graph, rule, Conv | Elementwise)


def _with_padding(op: Conv, x: Value, weights: Value) -> Value | None:
    x = _padded_last(x)
    if not isinstance(x.op, Pad) or x.is_constant or not x.inputs[1].is_constant:
        return None
    batch, *image, channels = x.op.widths
    fill = g.known(x.inputs[1]).item()
    fills_alike = fill == op.fill or (x.dtype.kind != "f" and same(op.padding, ((0, 0), (0, 0))))
    if not same(batch + channels, (0,) * 4) or not fills_alike:
        return None
    padding = tuple((a + c, b + d) for (a, b), (c, d) in zip(image, op.padding, strict=True))
    return apply(replace(op, padding=padding, fill=int(fill)), x.inputs[0], weights)


def _padded_last(x: Value) -> Value:
    """Moves a padding past the transpose, and the new axis of a signal, that follow it."""
    if x.is_constant or not isinstance(x.op, Transpose | Reshape):
        return x
    padded = _padded_last(x.inputs[0])
    if padded.is_constant or not isinstance(padded.op, Pad):
        return x
    (source, fill), widths = padded.inputs, list(padded.op.widths)
    if isinstance(x.op, Transpose):
        return g.pad(g.transpose(source, x.op.axes), [widths[axis] for axis in x.op.axes], fill)
    for axis in range(x.ndim):
        if same(x.shape, (*padded.shape[:axis], 1, *padded.shape[axis:])):
            widths.insert(axis, (0, 0))
            return g.pad(g.expand_dims(source, axis), widths, fill)
    return x


def _before_crop(x: Value, bias: Value) -> Value | None:
    """A transposed convolution takes its bias as an epilogue, and its crop is then only a view."""
    if not isinstance(x.op, Slice) or not isinstance(behind_reshapes(x.inputs[0]).op, Conv):
        return None
    whole = x.inputs[0]
    keeps_channels = same(x.op.spans[-1], (0, whole.shape[-1], 1))
    if not (keeps_channels and math.prod(bias.shape[:-1]) == 1):
        return None
    return apply(x.op, whole + bias)


def _biased(x: Value) -> tuple[Value, Value] | None:
    if x.op == Elementwise("add") and x.inputs[1].is_constant and keeps_shape(x, x.inputs[0]):
        return x.inputs[0], x.inputs[1]
    return None


def _shifted(x: Value, amount: Value, is_plain: Callable[..., bool]) -> Value | None:
    parts = _biased(x)
    # Int32 sums may be regrouped freely; of floats, only the bias of a sum that is rounded anyway.
    if parts and (x.dtype == INT32 or isinstance(parts[0].op, Contraction)):
        bias = parts[1] + amount
        is_small = bias.size <= max(parts[1].size, amount.size)
        if is_small and (x.dtype == INT32 or is_plain(bias, parts[1], amount)):
            return parts[0] + bias
    return x + amount if x.dtype in (FLOAT32, INT32) else None


def _is_plain_bias(node: Value, readers: Readers, bias: Value, *terms: Value) -> bool:
    """Whether `node` may be a product plus `bias`, the sum of `terms`.

    A term that is huge, or that is taken off again, is there for the rounding that it causes.
    """
    if any(map(is_huge, (bias, *terms))):
        return False
    largest = max(magnitudes(x).peak for x in (bias, *terms))
    for _ in range(_LOOKAHEAD):
        if largest > _MOST_CANCELLED * magnitudes(bias).peak:
            return False
        later = next((x for x in readers[node] if x is not None and _is_affine(x, node)), None)
        if later is None:
            return True
        amount = later.inputs[later.inputs[0] is node]
        if math.prod(broadcast_shapes(bias.shape, amount.shape)) > max(bias.size, amount.size):
            return True
        node, bias = later, apply(later.op, *(bias if x is node else x for x in later.inputs))
        largest = max(magnitudes(bias).peak, 0 if later.op.name == "multiply" else largest)
    return True


def is_huge(constant: Value) -> bool:
    return magnitudes(constant).peak >= _LARGEST_BIAS


def cancel(a: Value, b: Value) -> bool:
    """Whether the sum of two constants hides most of the rounding that each would cause."""
    return max(magnitudes(a).peak, magnitudes(b).peak) > _MOST_CANCELLED * magnitudes(a + b).peak


def _is_affine(node: Value, source: Value) -> bool:
    is_arithmetic = node.op.name in ("add", "subtract", "multiply")
    return is_arithmetic and node.inputs[node.inputs[0] is source].is_constant


def _scaled(
    x: Value, factor: Value, private: set[Value], is_plain: Callable[..., bool]
) -> Value | None:
    product, bias = _biased(x) or (x, None)
    if not isinstance(product.op, Conv) or product not in private:
        return None
    images, weights = product.inputs
    per_filter = factor.size == 1 or factor.size == factor.shape[-1]
    if not (weights.is_constant and weights.dtype == FLOAT32 and per_filter):
        return None
    if not np.isfinite(g.known(factor)).all():
        return None
    if not _LEAST_WEIGHT < magnitudes(weights).peak * magnitudes(factor).peak < _LARGEST_WEIGHT:
        return None
    if bias is not None and (is_huge(bias) or not is_plain(bias * factor)):
        return None
    with layer(*product.layers):
        folded = apply(product.op, images, weights * g.reshape(factor, (-1, 1, 1, 1)))
    private.add(folded)
    return folded if bias is None else folded + bias * factor

"""Operators that collapse axes."""

import math
from typing import Literal

import numpy as np

from tilework.core.errors import UnsupportedError
from tilework.core.fixed_point import quantize_multiplier
from tilework.core.symbols import maximum, minimum
from tilework.core.types import BYTES, FLOAT32, INT64, extremes
from tilework.graph import build as g
from tilework.graph.build import Value, quantized, scan, sorting, totals
from tilework.importers.tflite import rounding
from tilework.importers.tflite.geometry import integer, integers
from tilework.importers.tflite.model import Node, Tensor
from tilework.importers.tflite.registry import (
    BOOLEAN,
    CODES,
    FLOAT,
    INDICES,
    NUMBERS,
    REAL,
    SIXTEEN,
    operator,
)
from tilework.importers.tracing import count_layers


@operator("MEAN", FLOAT + CODES + INDICES + SIXTEEN)
def mean(node: Node, x: Value, axes: Value) -> Value:
    collapsed = _axes(x, axes)
    count = math.prod(x.shape[axis] for axis in collapsed)
    if x.dtype == FLOAT32:
        return g.mean(x, collapsed, keepdims=node.options.keep_dims)
    if node.input().is_coded:
        return _quantized_sum(node, x, collapsed, divisor=maximum(count, 1))
    average = totals.whole_mean(x, collapsed)
    return average if node.options.keep_dims else g.squeeze(average, collapsed)


@operator("SUM", FLOAT + CODES + INDICES + SIXTEEN)
def total(node: Node, x: Value, axes: Value) -> Value:
    if node.input().is_coded:
        return _quantized_sum(node, x, _axes(x, axes), divisor=1)
    return g.convert(g.reduce("sum", x, _axes(x, axes), keepdims=node.options.keep_dims), x.dtype)


@operator("REDUCE_PROD", (*FLOAT, "int8", *INDICES))
def product(node: Node, x: Value, axes: Value) -> Value:
    if x.dtype in BYTES:
        return _quantized_product(node, x, _axes(x, axes))
    return g.reduce("prod", x, _axes(x, axes), keepdims=node.options.keep_dims)


@operator("REDUCE_ANY", BOOLEAN)
@operator("REDUCE_MAX", REAL)
def largest(node: Node, x: Value, axes: Value) -> Value:
    return _extremum(node, "max", x, _axes(x, axes))


@operator("REDUCE_ALL", BOOLEAN)
@operator("REDUCE_MIN", REAL)
def smallest(node: Node, x: Value, axes: Value) -> Value:
    return _extremum(node, "min", x, _axes(x, axes))


@operator("ARG_MAX", REAL)
def arg_max(node: Node, x: Value, axis: Value) -> Value:
    return _index(node.output, g.reduce("argmax", x, integer(axis)))


@operator("ARG_MIN", REAL)
def arg_min(node: Node, x: Value, axis: Value) -> Value:
    return _index(node.output, g.reduce("argmin", x, integer(axis)))


@operator("TOPK_V2", NUMBERS)
def top_k(node: Node, x: Value, k: Value) -> tuple[Value, Value]:
    values, indices = sorting.top_k(x, integer(k))
    return values, _index(node.outputs[1], indices)


@operator("CUMSUM", FLOAT + INDICES)
def cumulative_sum(node: Node, x: Value, axis: Value) -> Value:
    exclusive, reverse = node.options.exclusive, node.options.reverse
    return scan.cumulative("sum", x, integer(axis), exclusive=exclusive, reverse=reverse)


def _index(output: Tensor, indices: Value) -> Value:
    return g.convert(indices, output.dtype) if output.type in ("int16", "int64") else indices


def _extremum(node: Node, monoid: Literal["max", "min"], x: Value, axes: list[int]) -> Value:
    """Over nothing, it is the type's furthest finite value."""
    for axis in axes:
        if not x.shape[axis]:
            neutral = np.nan_to_num(np.array(extremes(x.dtype)[monoid == "min"], x.dtype))
            x = g.pad_axis(x, axis, 0, 1, neutral)
    return g.reduce(monoid, x, axes, keepdims=node.options.keep_dims)


def _axes(x: Value, axes: Value) -> list[int]:
    """An axis may be named twice, and a scalar ignores them all."""
    return sorted({g.axis_index(axis, x.ndim) for axis in integers(axes)} if x.ndim else ())


def _quantized_sum(node: Node, x: Value, axes: list[int], divisor: int) -> Value:
    """The divisor goes into the multiplier, by an integer division that truncates."""
    source, output = node.input(), node.output
    multiplier, shift = map(int, quantize_multiplier(source.step / output.step))
    headroom = minimum(divisor.bit_length() - 1, 31 - shift)
    count = math.prod(x.shape[axis] for axis in axes)
    codes = totals.exact_sum(x, axes)
    codes = codes if node.options.keep_dims else g.squeeze(codes, axes)
    # LiteRT's sum overflows beyond 32 bits, and is matched wherever it does not.
    whole = totals.accumulator("sum", g.centre(x, source.zero), count)
    acc = g.convert(codes, INT64) if whole == INT64 else codes
    acc, fixed = acc - source.zero * count, ((multiplier << headroom) // divisor, shift + headroom)
    if acc.dtype != INT64:
        return rounding.to_codes(g.scale_fixed(acc, *fixed), output)
    real = source.step / output.step / divisor
    return rounding.to_codes(quantized.staged(acc, real, *fixed), output)


def _quantized_product(node: Node, x: Value, axes: list[int]) -> Value:
    """In order, rescaling after each factor by a multiplier of 15 bits that rounds once."""
    source, output = node.input(), node.output
    count = math.prod(x.shape[axis] for axis in axes)
    count_layers(count)
    real = source.step / output.step ** (1 / max(count, 1))
    multiplier, shift = map(int, quantize_multiplier(real))
    if not count or shift < -7:
        raise UnsupportedError("a product of no codes, or one that rescales by over 128")
    short, raised = min((multiplier + 2**15) >> 16, 2**15 - 1), max(-shift, 0)

    def rescaled(acc: Value) -> Value:
        high, low = (acc >> 15) * short, (acc & 2**15 - 1) * short
        if shift <= 0:
            return (high << raised) + ((low + 2 ** (14 - raised)) >> 15 - raised)
        return (((high + (low >> 15)) >> shift - 1) + 1) >> 1

    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    rows = g.reshape(g.transpose(g.centre(x, source.zero), axes + others), (count, *shape))
    acc, *factors = (g.squeeze(g.slice_axis(rows, 0, n, n + 1), 0) for n in range(count))
    for factor in factors:
        fits = g.elementwise("abs", acc) < 2 ** (23 - raised)
        acc = rescaled(g.require(acc, fits, "a product of codes leaves 32 bits") * factor)
    codes = rounding.to_codes(rescaled(acc), output)
    return codes if node.options.keep_dims else g.squeeze(codes, axes)

"""Operators that make a tensor from attributes and sizes alone."""

import math

import numpy as np

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.guards import LARGEST
from tilework.core.symbols import is_open, maximum, minimum
from tilework.core.types import BOOL, FLOAT32, INT64, DType
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.shape_arithmetic import ShapeArithmetic
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Ints, floats, one_int, scalar, shape_of
from tilework.importers.onnx.registry import operator
from tilework.importers.tracing import count_generated
from tilework.ops.elementwise import Convert

# What an element counts as if it is worked out in float64, through several temporaries.
_FLOAT64_COST = 4
# A float32 holds every whole number up to here, and the difference of any two.
_EXACT = 2**23


@operator("Constant")
def constant(
    *,
    value: Value | None = None,
    sparse_value: Value | None = None,
    value_float: float | None = None,
    value_floats: Floats | None = None,
    value_int: int | None = None,
    value_ints: Ints | None = None,
) -> Value:
    given = [
        *(tensor for tensor in (value, sparse_value) if tensor is not None),
        *(g.constant(real, FLOAT32) for real in (value_float, value_floats) if real is not None),
        *(g.constant(whole, INT64) for whole in (value_int, value_ints) if whole is not None),
    ]
    if len(given) != 1:
        raise ModelError(f"it has {len(given)} values")
    return given[0]


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Value | None = None) -> Value:
    fill = g.constant(0, FLOAT32) if value is None else scalar(value)
    return g.broadcast_to(fill, shape_of(shape))


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: DType = FLOAT32) -> Value:
    first, step = g.widen(scalar(start)), g.widen(scalar(delta))
    # Only the length is a shape: a start that moves from run to run needs no new plan.
    count, stride = _count(first, g.widen(scalar(limit)), step)
    count = count if count >= 0 else 0
    origin = _size(first) if stride == 1 and first.dtype.kind == "i" else None
    if origin is not None and -LARGEST <= origin <= LARGEST - count:
        return g.convert(counting(count, start=origin), start.dtype)
    offsets = g.convert(counting(count), step.dtype)
    return g.convert(first + (offsets if stride == 1 else offsets * step), start.dtype)


def _count(first: Value, last: Value, step: Value) -> tuple[int, float]:
    """The length of a range, and its step."""
    stride, low, high = g.known(step).item(), _whole(first), _whole(last)
    if stride and stride % 1 == 0 and low is not None and high is not None:
        return -(-_distance(low, high) // int(stride)), stride
    span = g.known(last - first).item()
    if not stride or not math.isfinite(span / stride):
        raise InputError(f"a range over {span} in steps of {stride} has no length")
    return math.ceil(span / stride), stride


def _whole(bound: Value) -> Value | None:
    """An integer, or the integer that a float was made from, as exporters do with a size."""
    if bound.dtype.kind != "f":
        return bound
    if bound.is_constant:
        number = g.known(bound).item()
        return g.constant(number, INT64) if number % 1 == 0 and abs(number) <= _EXACT else None
    source = behind_reshapes(bound)
    if not isinstance(source.op, Convert) or source.inputs[0].dtype != INT64:
        return None
    size = _size(source.inputs[0])
    return scalar(source.inputs[0]) if size is not None and abs(size) <= _EXACT else None


def _size(x: Value) -> int | None:
    """The one integer in `x`, unless it depends on the data."""
    entries = ShapeArithmetic(g.known).of(x)
    return None if entries is None else entries.item()


def _distance(first: Value, last: Value) -> int:
    """It may be more than their type holds."""
    if first.is_constant and last.is_constant:
        return g.known(last).item() - g.known(first).item()
    return one_int(g.convert(last, INT64) - g.convert(first, INT64))


def counting(length: int, trailing: int = 0, start: int = 0) -> Value:
    """Int32 numbers from `start` along an axis that has `trailing` axes after it."""
    if not is_open(length):
        count_generated(length)
    return g.reshape(g.iota(length, start), (length, *[1] * trailing))


@operator("EyeLike")
def eye_like(x: Value, *, dtype: DType | None = None, k: int = 0) -> Value:
    rows, columns = x.shape
    diagonal = g.equal(counting(columns) - counting(rows, 1), maximum(minimum(k, columns), -rows))
    return g.convert(diagonal, dtype or x.dtype)


@operator("HannWindow")
def hann_window(size: Value, *, output_datatype: DType = FLOAT32, periodic: bool = True) -> Value:
    return _cosine_window(size, (0.5, -0.5), periodic, output_datatype)


@operator("BlackmanWindow")
def blackman_window(
    size: Value, *, output_datatype: DType = FLOAT32, periodic: bool = True
) -> Value:
    return _cosine_window(size, (0.42, -0.5, 0.08), periodic, output_datatype)


@operator("HammingWindow", since=17)
def hamming_window_17(
    size: Value, *, output_datatype: DType = FLOAT32, periodic: bool = True
) -> Value:
    return _cosine_window(size, (25 / 46, -21 / 46), periodic, output_datatype)


@operator("HammingWindow", since=29)
def hamming_window(
    size: Value,
    *,
    alpha: float = 0.54,
    beta: float = 0.46,
    output_datatype: DType = FLOAT32,
    periodic: bool = True,
) -> Value:
    return _cosine_window(size, (alpha, -beta), periodic, output_datatype)


def _cosine_window(size: Value, terms: Floats, periodic: bool, dtype: DType) -> Value:
    length = one_int(size)
    count_generated(_FLOAT64_COST * length)
    angles = g.known(counting(length)) * (2 * np.pi / max(length if periodic else length - 1, 1))
    return g.constant(sum(term * np.cos(k * angles) for k, term in enumerate(terms)), dtype)


@operator("MelWeightMatrix")
def mel_weight_matrix(
    num_mel_bins: Value,
    dft_length: Value,
    sample_rate: Value,
    lower_edge_hertz: Value,
    upper_edge_hertz: Value,
    *,
    output_datatype: DType = FLOAT32,
) -> Value:
    bands, length = one_int(num_mel_bins), one_int(dft_length)
    count_generated(_FLOAT64_COST * (abs(bands) + 2) * (abs(length) + 1))
    low, high = 2595 * np.log10(
        1 + np.array(floats(lower_edge_hertz) + floats(upper_edge_hertz)) / 700
    )
    hertz = 700 * (10 ** (np.linspace(low, high, bands + 2, endpoint=False) / 2595) - 1)
    edges = (length + 1) * hertz // one_int(sample_rate)
    left, peak, right = edges[:-2], edges[1:-1], edges[2:]
    bins = np.arange(length // 2 + 1)[:, None]
    rising = (bins - left) / np.maximum(peak - left, 1)
    falling = (right - bins) / np.maximum(right - peak, 1)
    triangles = np.where(bins == peak, 1, np.maximum(np.where(bins < peak, rising, falling), 0))
    return g.constant(triangles, output_datatype)


@operator("Dropout", since=7)
def dropout_7(data: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return data, g.full(data.shape, 1, data.dtype)


@operator("Dropout", since=10)
def dropout_10(data: Value, *, ratio: float = 0.5) -> tuple[Value, Value]:
    return dropout(data)


@operator("Dropout", since=12)
def dropout(
    data: Value, ratio: Value | None = None, training_mode: Value | None = None, *, seed: int = 0
) -> tuple[Value, Value]:
    if training_mode is not None and one_int(training_mode) and floats(ratio) != (0,):
        raise UnsupportedError("training mode")
    return data, g.full(data.shape, True, BOOL)

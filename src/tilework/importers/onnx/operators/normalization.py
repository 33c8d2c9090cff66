"""Normalisations. They compute in float32 or float64, whatever `stash_type` asks for."""

import math
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.symbols import is_multiple, same
from tilework.core.types import FLOAT32, DType
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, along
from tilework.importers.onnx.operators.reductions import norm_1, norm_2
from tilework.importers.onnx.registry import operator
from tilework.ops.movement import Reshape


@operator("BatchNormalization", since=7)
def batch_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    spatial: bool = True,
    training_mode: bool = False,
    output_count: int,
) -> tuple[Value, ...]:
    if output_count > 1 and not training_mode:
        raise UnsupportedError("the statistics of training before operator set 14")
    running: tuple[Value, ...] = ()
    if training_mode:
        measured = _moments(g.widen(x), (0, *range(2, x.ndim)))
        old, (mean, variance) = (mean, variance), (g.reshape(m, mean.shape) for m in measured)
        running = tuple(
            g.convert(g.convert(before, now.dtype) * momentum + now * (1 - momentum), before.dtype)
            for before, now in zip(old, (mean, variance), strict=True)
        )
    wide, *vectors = g.as_reals(x, scale, bias, mean, variance)
    scale, bias, mean, variance = (_by_channel(v, x) if spatial else v for v in vectors)
    return g.convert(g.batch_norm(wide, scale, bias, mean, variance, epsilon), x.dtype), *running


@operator("InstanceNormalization", since=6)
def instance_normalization(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    groups = _unflattened(x)
    normal = g.standardize(groups, range(2, groups.ndim), epsilon)
    per_channel = _by_channel(scale, groups), _by_channel(bias, groups)
    scaled = affine(normal, *per_channel, x.dtype)
    # PyTorch spells a group norm so, and scales each channel afterwards.
    if _is_all(scale, 1) and _is_all(bias, 0) and same(scaled.shape, normal.shape):
        scaled = g.convert(normal, x.dtype)
    return g.reshape(scaled, x.shape)


@operator("GroupNormalization", since=18)
def group_normalization_18(
    x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5, num_groups: int
) -> Value:
    groups = _grouped(x, num_groups)
    return g.reshape(instance_normalization(groups, scale, bias, epsilon=epsilon), x.shape)


@operator("GroupNormalization", since=21)
def group_normalization(
    x: Value,
    scale: Value,
    bias: Value,
    *,
    epsilon: float = 1e-5,
    num_groups: int,
    stash_type: DType = FLOAT32,
) -> Value:
    groups = _unflattened(_grouped(x, num_groups))
    normal = g.reshape(g.standardize(groups, range(2, groups.ndim), epsilon), x.shape)
    return affine(normal, _by_channel(scale, x), _by_channel(bias, x), x.dtype)


# ONNX Runtime's optimiser writes this operator into files of any operator set.
@operator("LayerNormalization")
def layer_normalization(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: DType = FLOAT32,
    output_count: int,
) -> tuple[Value, ...]:
    axes = _axes_from(axis, x)
    y = affine(g.standardize(x, axes, epsilon), scale, bias, x.dtype)
    if output_count == 1:
        return (y,)
    mean, variance = _moments(g.widen(x), axes)
    statistics = (mean, 1 / g.elementwise("sqrt", variance + epsilon))
    return y, *(g.convert(value, stash_type) for value in statistics)


@operator("RMSNormalization")
def rms_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> Value:
    wide = g.widen(x)
    power = g.mean(wide * wide, _axes_from(axis, x), keepdims=True)
    return affine(wide / g.elementwise("sqrt", power + epsilon), scale, None, scale.dtype)


@operator("SimplifiedLayerNormalization")
def simplified_layer_normalization(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: DType = FLOAT32
) -> tuple[Value, Value]:
    power = g.mean(g.widen(x) * g.widen(x), _axes_from(axis, x), keepdims=True)
    inverse = g.convert(1 / g.elementwise("sqrt", power + epsilon), stash_type)
    return rms_normalization(x, scale, axis=axis, epsilon=epsilon), inverse


@operator("MeanVarianceNormalization")
def mean_variance_normalization_1(
    x: Value, *, across_channels: bool = False, normalize_variance: bool = True
) -> Value:
    axes = (0, *range(1 if across_channels else 2, x.ndim))
    if normalize_variance:
        return mean_variance_normalization(x, axes=axes)
    return g.convert(g.widen(x) - g.mean(g.widen(x), axes, keepdims=True), x.dtype)


@operator("MeanVarianceNormalization", since=9)
def mean_variance_normalization(
    x: Value, *, axes: Ints = (0, 2, 3), epsilon: float = 1e-9
) -> Value:
    mean, variance = _moments(g.widen(x), axes or tuple(range(x.ndim)))
    return g.convert((g.widen(x) - mean) / (g.elementwise("sqrt", variance) + epsilon), x.dtype)


@operator("LpNormalization")
def lp_normalization(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    norm = (norm_1 if p == 1 else norm_2)(x, (axis,))
    return g.convert(g.where(g.equal(norm, 0), 0, g.widen(x) / norm), x.dtype)


@operator("LRN")
def local_response_normalization(
    x: Value, *, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0, size: int
) -> Value:
    wide = g.channels_last(g.widen(x))
    before, after = (min(reach, x.shape[1]) for reach in ((size - 1) // 2, size // 2))
    window = g.Window((before + 1 + after,), (1,), ((before, after),), (1,))
    sums = g.sum_pool(g.reshape(wide * wide, (-1, x.shape[1], 1)), window)
    divisor = g.power(g.reshape(sums, wide.shape) * (alpha / size) + bias, beta)
    return g.channels_first(g.convert(wide / divisor, x.dtype))


def affine(normal: Value, scale: Value, bias: Value | None, dtype: DType) -> Value:
    scaled = g.elementwise("multiply", *g.as_reals(normal, scale))
    return g.convert(scaled if bias is None else scaled + g.convert(bias, scaled.dtype), dtype)


def _is_all(x: Value, number: int) -> bool:
    return x.is_constant and bool((g.known(x) == number).all())


def _unflattened(x: Value) -> Value:
    """Flat groups of channels, with their image's axes again, so that channels may stay last."""
    if x.ndim != 3 or not isinstance(x.op, Reshape) or x.inputs[0].ndim < 3:
        return x
    (batch, groups, _), (count, channels, *image) = x.shape, x.inputs[0].shape
    if not (same(batch, count) and is_multiple(channels, groups)):
        return x
    return g.reshape(x, (batch, groups, channels // groups, *image))


def _grouped(x: Value, groups: int) -> Value:
    if groups < 1 or x.shape[1] % groups:
        raise InputError(f"{x.shape[1]} channels do not make {groups} groups")
    return g.reshape(x, (x.shape[0], groups, math.prod(x.shape[1:]) // groups))


def _by_channel(vector: Value, x: Value) -> Value:
    return along(vector, 1, x.ndim)


def _axes_from(axis: int, x: Value) -> Ints:
    return tuple(range(g.axis_index(axis, x.ndim), x.ndim))


def _moments(x: Value, axes: Ints) -> tuple[Value, Value]:
    mean = g.mean(x, axes, keepdims=True)
    centred = x - mean
    return mean, g.mean(centred * centred, axes, keepdims=True)

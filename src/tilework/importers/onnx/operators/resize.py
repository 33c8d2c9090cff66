"""Resizing, one axis at a time."""

import math
from fractions import Fraction
from functools import cmp_to_key
from typing import Literal

import numpy as np

from tilework.core.errors import InputError
from tilework.core.symbols import gcd, maximum, same
from tilework.core.types import FLOAT64
from tilework.graph import build as g
from tilework.graph.build.resize import Coordinates, Rounding, interpolate, pick
from tilework.graph.value import Value
from tilework.importers.limits import check_shape
from tilework.importers.onnx.arguments import Floats, Ints, along, as_exact_real, floats, shape_of
from tilework.importers.onnx.registry import operator
from tilework.importers.tracing import count_generated

Transformation = Literal[
    "half_pixel",
    "half_pixel_symmetric",
    "pytorch_half_pixel",
    "align_corners",
    "asymmetric",
    "tf_half_pixel_for_nn",
    "tf_crop_and_resize",
]
Policy = Literal["stretch", "not_larger", "not_smaller"]
OldMode = Literal["nearest", "linear", "bilinear"]

#: A scale's numerator and denominator, which may be open.
Ratio = tuple[int, int]

# Up to four taps for each cell of either side, worked out in float64.
_TAPS_COST = 16
_SIMPLE_DENOMINATOR = 4096


@operator("Upsample", since=7)
def upsample_7(x: Value, *, mode: OldMode = "nearest", scales: Floats) -> Value:
    return resize_10(x, g.constant(scales, "float32"), mode=mode)


@operator("Upsample", since=9)
@operator("Resize", since=10)
def resize_10(x: Value, scales: Value, *, mode: OldMode = "nearest") -> Value:
    if scales.size != x.ndim:
        raise InputError(f"{scales.size} scales do not suit the shape {x.shape}")
    y = x if mode == "nearest" else as_exact_real(x)
    for axis, scale in enumerate(floats(scales)):
        y = resize(
            y,
            scales=g.constant([scale], "float32"),
            axes=(axis,),
            coordinate_transformation_mode="asymmetric",
            mode="nearest" if mode == "nearest" else "linear",
            nearest_mode="ceil" if scale < 1 else "floor",
        )
    return _like(y, x)


@operator("Resize", since=11)
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    antialias: bool = False,
    axes: Ints = (),
    coordinate_transformation_mode: Transformation = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: bool = False,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: Policy = "stretch",
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    nearest_mode: Rounding = "round_prefer_floor",
) -> Value:
    chosen = g.axis_indices(axes or None, x.ndim, "axes")
    targets = _targets([x.shape[axis] for axis in chosen], scales, sizes, keep_aspect_ratio_policy)
    counts = {axis: count for axis, (_, count) in zip(chosen, targets, strict=True)}
    shape = [counts.get(axis, length) for axis, length in enumerate(x.shape)]
    check_shape(shape)
    if 0 in shape:
        return g.full(shape, 0, x.dtype)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    bounds = np.reshape(floats(roi) if crops else np.repeat([0, 1], len(chosen)), (2, -1)).T

    y, outside = x, []
    for axis, (scale, count), (start, end) in zip(chosen, targets, bounds, strict=True):
        length = x.shape[axis]
        if same((*scale, count), (1, 1, length)) and (start, end) == (0, 1):
            continue
        count_generated(_TAPS_COST * (count + length))
        if crops:
            real = _cropped(length, count, float(start), float(end))
            is_inside = (real >= 0) & (real <= length - 1)
            outside.append(along(~is_inside, axis, x.ndim))
            places = Coordinates.at(g.where(is_inside, real, 0))
        else:
            places = _coordinates(coordinate_transformation_mode, length, count, scale)
        if mode == "nearest":
            y = pick(y, axis, places.rounded(nearest_mode))
            continue
        y = interpolate(
            as_exact_real(y),
            axis,
            places,
            mode,
            stretch=scale[::-1] if antialias else (1, 1),
            cubic_coefficient=cubic_coeff_a,
            exclude_outside=exclude_outside,
        )
    y = _like(y, x)
    for mask in outside:
        y = g.where(mask, _like(g.constant(extrapolation_value, "float32"), x), y)
    return y


def _targets(
    lengths: list[int], scales: Value | None, sizes: Value | None, policy: Policy
) -> list[tuple[Ratio, int]]:
    """The scale and the new length of each axis."""
    wanted = shape_of(sizes) if sizes is not None and sizes.size else ()
    given = wanted or floats(scales)
    if len(given) != len(lengths):
        raise InputError(f"either scales or sizes must have {len(lengths)} values")
    if not wanted:
        ratios = [_simplest(scale).as_integer_ratio() for scale in given]
        return [(r, n * r[0] // r[1]) for r, n in zip(ratios, lengths, strict=True)]
    ratios = [_reduced(n, length or 1) for n, length in zip(wanted, lengths, strict=True)]
    if policy == "stretch":
        return list(zip(ratios, wanted, strict=True))
    ratios.sort(key=cmp_to_key(_compared))
    up, down = ratios[0 if policy == "not_larger" else -1]
    return [((up, down), (2 * up * length + down) // (2 * down)) for length in lengths]


def _compared(a: Ratio, b: Ratio) -> int:
    return a[0] * b[1] - b[0] * a[1]


def _reduced(up: int, down: int) -> Ratio:
    shared = gcd(up, down)
    return up // shared, down // shared


def _simplest(scale: float) -> Fraction:
    """A file can only hold a third as the float32 nearest to it."""
    if not 0 < scale < math.inf:
        raise InputError(f"the scale {scale} must be positive")
    simple = Fraction(scale).limit_denominator(_SIMPLE_DENOMINATOR)
    return simple if np.float32(float(simple)) == scale else Fraction(scale)


def _coordinates(mode: Transformation, length: int, count: int, scale: Ratio) -> Coordinates:
    up, down = scale
    if mode == "align_corners":
        return Coordinates.spaced(count, 0, length - 1, maximum(count - 1, 1))
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and count == 1):
        return Coordinates.spaced(count, 0, down, up)
    shift = {"tf_half_pixel_for_nn": 0, "half_pixel_symmetric": (length - 1) * up - count * down}
    return Coordinates.spaced(count, down + shift.get(mode, -up), 2 * down, 2 * up)


def _cropped(length: int, count: int, start: float, end: float) -> Value:
    """In float64, which keeps a coordinate that lies on the edge inside."""
    cells, last = g.convert(g.iota(count), FLOAT64), g.as_value(length - 1, FLOAT64)
    if count == 1:
        return cells + (start + end) * last / 2
    return start * last + cells * (end - start) * last / (count - 1)


def _like(y: Value, x: Value) -> Value:
    if y.dtype == x.dtype or x.dtype.kind not in "iu":
        return g.convert(y, x.dtype)
    whole = g.elementwise("round_even", y)
    return g.saturate(whole, 0, x.dtype) if x.dtype.itemsize < 4 else g.convert(whole, x.dtype)

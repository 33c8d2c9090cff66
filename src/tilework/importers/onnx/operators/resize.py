"""Resizing, one axis at a time.

Source coordinates are quotients of whole numbers, so one that lies exactly on a cell, or halfway
between two, is never rounded to the wrong side.
"""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import Literal

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import Array
from tilework.graph import build as g
from tilework.graph.build.resize import interpolation_taps, pick, resample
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
Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]
Policy = Literal["stretch", "not_larger", "not_smaller"]
OldMode = Literal["nearest", "linear", "bilinear"]

_ROUNDINGS: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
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
        if (scale, count, start, end) == (1, length, 0, 1):
            continue
        count_generated(_TAPS_COST * (count + length))
        places = _coordinates(coordinate_transformation_mode, length, count, scale, start, end)
        if crops:
            outside.append(
                along(g.constant(~((places >= 0) & (places <= length - 1))), axis, x.ndim)
            )
            places = np.nan_to_num(places).clip(0, length - 1)
        if mode == "nearest":
            y = pick(y, axis, _ROUNDINGS[nearest_mode](places))
            continue
        taps = interpolation_taps(
            places,
            length,
            mode,
            stretch=float(1 / scale) if antialias else 1,
            cubic_coefficient=cubic_coeff_a,
            exclude_outside=exclude_outside,
        )
        y = resample(as_exact_real(y), axis, taps)
    y = _like(y, x)
    for mask in outside:
        y = g.where(mask, _like(g.constant(extrapolation_value, "float32"), x), y)
    return y


def _targets(
    lengths: list[int], scales: Value | None, sizes: Value | None, policy: Policy
) -> list[tuple[Fraction, int]]:
    """The scale and the new length of each axis."""
    wanted = shape_of(sizes) if sizes is not None and sizes.size else ()
    given = wanted or floats(scales)
    if len(given) != len(lengths):
        raise InputError(f"either scales or sizes must have {len(lengths)} values")
    if not wanted:
        ratios = list(map(_simplest, given))
        return [(r, math.floor(r * length)) for r, length in zip(ratios, lengths, strict=True)]
    ratios = [Fraction(n, length or 1) for n, length in zip(wanted, lengths, strict=True)]
    if policy == "stretch":
        return list(zip(ratios, wanted, strict=True))
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [(ratio, math.floor(ratio * length + Fraction(1, 2))) for length in lengths]


def _simplest(scale: float) -> Fraction:
    """A file can only hold a third as the float32 nearest to it."""
    if not 0 < scale < math.inf:
        raise InputError(f"the scale {scale} must be positive")
    simple = Fraction(scale).limit_denominator(_SIMPLE_DENOMINATOR)
    return simple if np.float32(float(simple)) == scale else Fraction(scale)


def _coordinates(
    mode: Transformation, length: int, count: int, scale: Fraction, start: float, end: float
) -> Array:
    cells = np.arange(count, dtype=np.float64)
    up, down = float(scale.numerator), float(scale.denominator)
    if mode == "tf_crop_and_resize" and count == 1:
        return cells + (start + end) * (length - 1) / 2
    if mode in ("align_corners", "tf_crop_and_resize"):
        return start * (length - 1) + cells * (end - start) * (length - 1) / max(count - 1, 1)
    if mode == "asymmetric" or (mode == "pytorch_half_pixel" and count == 1):
        return cells * down / up
    shift = {"tf_half_pixel_for_nn": 0, "half_pixel_symmetric": (length - 1) * up - count * down}
    return ((2 * cells + 1) * down + shift.get(mode, -up)) / (2 * up)


def _like(y: Value, x: Value) -> Value:
    if y.dtype == x.dtype or x.dtype.kind not in "iu":
        return g.convert(y, x.dtype)
    whole = g.elementwise("round_even", y)
    return g.saturate(whole, 0, x.dtype) if x.dtype.itemsize < 4 else g.convert(whole, x.dtype)

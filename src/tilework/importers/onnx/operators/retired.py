"""Experimental operators that ONNX dropped after operator set 9. Old converters wrote them."""

from tilework.core.errors import InputError
from tilework.core.types import real_type
from tilework.graph import build as g
from tilework.graph.build import activation
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Ints, along
from tilework.importers.onnx.operators.shapes import slice_10
from tilework.importers.onnx.registry import operator


@operator("Affine")
def affine(x: Value, *, alpha: float = 1.0, beta: float = 0.0) -> Value:
    return g.convert(g.widen(x) * alpha + beta, x.dtype)


@operator("Scale")
def scale_(x: Value, *, scale: float = 1.0) -> Value:
    return g.convert(g.widen(x) * scale, x.dtype)


@operator("ImageScaler")
def image_scaler(x: Value, *, bias: Floats = (0.0,), scale: float = 1.0) -> Value:
    return g.convert(
        g.widen(x) * scale + along(g.constant(bias, real_type(x.dtype)), 1, x.ndim), x.dtype
    )


@operator("ScaledTanh")
def scaled_tanh(x: Value, *, alpha: float, beta: float) -> Value:
    return g.convert(g.elementwise("tanh", g.widen(x) * beta) * alpha, x.dtype)


@operator("ParametricSoftplus")
def parametric_softplus(x: Value, *, alpha: float, beta: float) -> Value:
    return g.convert(activation.softplus(g.widen(x) * beta) * alpha, x.dtype)


@operator("Crop")
def crop(x: Value, *, border: Ints, scale: Ints = ()) -> Value:
    """`scale` is the result's height and width, in place of the right and bottom borders."""
    (_, _, height, width), (left, top, right, bottom) = x.shape, border
    rows, columns = scale or (height - top - bottom, width - left - right)
    if min(*border, rows, columns) < 0 or top + rows > height or left + columns > width:
        raise InputError(f"the border {list(border)} does not suit the shape {x.shape}")
    return g.slice_axis(g.slice_axis(x, 2, top, top + rows), 3, left, left + columns)


@operator("DynamicSlice")
def dynamic_slice(data: Value, starts: Value, ends: Value, axes: Value | None = None) -> Value:
    return slice_10(data, starts, ends, axes)

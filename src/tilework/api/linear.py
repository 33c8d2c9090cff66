"""Matrix products, fully connected layers and convolutions, in floats, integers or codes."""

import math
from typing import Any

import numpy as np

from tilework.api.arguments import (
    Padding,
    Pair,
    from_nhwc,
    is_integer,
    one_of,
    pair,
    to_nhwc,
    window,
)
from tilework.api.dispatch import call
from tilework.api.promotion import floating, int32_operand, promoted, stored_type
from tilework.api.quantization import channel_axis, check_quant, per_tensor, zero_code
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.spec import Form, Quant
from tilework.core.types import BOOL, BYTES, FLOAT32, INT32, Array, extremes
from tilework.graph import build as g
from tilework.graph.build import convolution, deep
from tilework.graph.value import placeholder

_CEILINGS = {None: None, "relu": None, "relu6": 6}


def matmul(a: TensorLike, b: TensorLike, *, out_quant: Quant | None = None) -> Tensor:
    """NumPy's `matmul`. Quantized operands need `out_quant`; `b` may have a scale per column."""
    return call("matmul", _matmul, {"a": a, "b": b}, out_quant=out_quant)


def matmul_integer(
    a: TensorLike, b: TensorLike, a_zero_point: TensorLike = 0, b_zero_point: TensorLike = 0
) -> Tensor:
    """`(a - a_zero_point) @ (b - b_zero_point)` of int8 or uint8 operands, exactly, in int32.

    A zero point is an integer, or has one for each row of `a` or column of `b`.
    """
    operands = {"a": a, "b": b}
    for side, zero_point in (("a", a_zero_point), ("b", b_zero_point)):
        name, dtype = f"{side}_zero_point", stored_type(operands[side], side)
        if dtype not in BYTES:
            raise InputError(f"{side} must be int8 or uint8, not {dtype}")
        zero = int32_operand(zero_point, name, extremes(dtype))
        if isinstance(zero, Tensor) or zero.ndim or zero:
            operands[name] = zero
    return call("matmul_integer", _matmul_integer, operands, names=tuple(operands))


def fully_connected(
    x: TensorLike,
    weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    activation: str | None = None,
    out_quant: Quant | None = None,
) -> Tensor:
    """`x @ weights.T + bias`, with `weights` as `[out, in]`.

    Contracts the last axis of `x` if that is `in` long, else all the axes after its first.
    """
    options = {"activation": activation, "out_quant": out_quant}
    return call("fully_connected", _fully_connected, _operands(x, weights, bias), **options)


def conv2d(
    x: TensorLike,
    weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    layout: str = "NHWC",
    out_quant: Quant | None = None,
) -> Tensor:
    """A two-dimensional convolution. Weights are OHWI for NHWC images and OIHW for NCHW."""
    return call(
        "conv2d",
        _conv2d,
        _operands(x, weights, bias),
        stride=stride,
        padding=padding,
        dilation=dilation,
        groups=groups,
        activation=activation,
        layout=layout,
        out_quant=out_quant,
    )


def conv_transpose(
    x: TensorLike,
    weights: TensorLike,
    bias: TensorLike | None = None,
    *,
    stride: Pair = 1,
    padding: Padding = 0,
    dilation: Pair = 1,
    groups: int = 1,
    activation: str | None = None,
    layout: str = "NHWC",
) -> Tensor:
    """A two-dimensional transposed convolution of floats. `padding` is cropped from the result.

    Weights are `[in, KH, KW, out / groups]` for NHWC and `[in, out / groups, KH, KW]` for NCHW:
    those of the `conv2d` that this is the transpose of. With "same", the result is `stride` times
    the size of `x`.
    """
    geometry = {"stride": stride, "padding": padding, "dilation": dilation, "groups": groups}
    options = {"activation": activation, "layout": layout, **geometry}
    return call("conv_transpose", _conv_transpose, _operands(x, weights, bias), **options)


class _Product:
    """The checks and the output stage that the operators share. Channels are the last axis."""

    def __init__(
        self, operands: dict[str, Term], weights_axis: int | None, out_quant: Quant | None
    ) -> None:
        (x_name, x), (weights_name, weights) = operands.items()
        both = f"{x_name} and {weights_name}"
        self._out_quant = out_quant
        self._scale: Array | None = None
        self._dtype = promoted(x.value.dtype, weights.value.dtype)
        self.x, self.weights = x.value, weights.value
        self.x_zero, self.weight_zero = zero_code(x, x_name), np.zeros((), INT32)
        self.on_bytes = x.value.dtype in BYTES and weights.value.dtype in BYTES
        self._on_words = all(
            term.value.dtype.kind != "f" and term.value.dtype.itemsize <= 2 for term in (x, weights)
        )
        if x.quant and weights.quant:
            if not self.on_bytes:
                raise InputError(f"quantized {both} must be int8 or uint8")
            if out_quant is None:
                raise InputError(f"out_quant is needed, because {both} are quantized")
            if channel_axis(weights) not in (None, weights_axis):
                raise InputError(f"{weights_name} may have a scale only for each output channel")
            scale, self.weight_zero = weights.quant.arrays(1)
            self._scale, self._dtype = scale * x.quant.scale, x.value.dtype
        elif x.quant or weights.quant:
            raise InputError(f"{both} must both be quantized, or neither; see tw.dequantize")
        elif out_quant is not None:
            raise InputError(f"out_quant is for quantized operands, and {both} are not")
        elif self._dtype == BOOL:
            raise InputError(f"{both} must be numbers, not bool")
        elif not self.on_bytes:
            self.x, self.weights = (
                value if value.dtype.kind == "f" else g.convert(value, self._dtype)
                for value in (x.value, weights.value)
            )

    def multiply(self, a: g.Value, b: g.Value) -> g.Value:
        if not self.on_bytes:
            return deep.matmul_words(a, b) if self._on_words else g.matmul(a, b)
        return deep.matmul_integer(a, b, self.x_zero, self.weight_zero)

    def convolve(self, x: g.Value, filters: g.Value, sliding: g.Window, groups: int) -> g.Value:
        if not self.on_bytes:
            return g.conv(x, filters, sliding, groups)
        return deep.conv_integer(x, filters, sliding, groups, self.x_zero, self.weight_zero)

    def finish(self, total: g.Value, bias: Term | None, activation: str | None) -> Term:
        one_of(activation, tuple(_CEILINGS), "activation")
        ceiling: Any = _CEILINGS[activation]
        if bias is not None:
            total = total + self._bias(bias, total)
        if self._scale is None:
            total = g.clip(total, 0, ceiling) if activation else total
            return Term(g.convert(total, self._dtype) if self._dtype.kind == "f" else total)
        quant = check_quant(self._out_quant, total.shape, self._dtype, "out_quant")
        per_tensor(Term(total, quant), "out_quant")
        scale, zero = (part.item() for part in quant.arrays(0))
        lowest, highest = map(int, extremes(self._dtype))
        if ceiling:
            highest = int(min(highest, zero + np.floor(ceiling / scale + 0.5)))
        limits = (zero if activation else lowest, highest)
        return Term(
            g.saturate(g.rescale(total, self._scale / scale), zero, self._dtype, limits), quant
        )

    def _bias(self, bias: Term, total: g.Value) -> g.Value:
        value = bias.value
        if value.shape != total.shape[-1:]:
            raise InputError(f"bias must have the shape {total.shape[-1:]}, not {value.shape}")
        if bias.quant is not None:
            scale, zero = bias.quant.arrays(1)
            if self._scale is None or zero.any() or not np.allclose(scale, self._scale, 1e-5, 0):
                raise InputError(
                    "bias must have the scale of x times that of weights, and no zero point"
                )
        wanted = INT32 if self._on_words else total.dtype
        if wanted.kind != "f" and value.dtype != wanted:
            raise InputError(f"bias must be {wanted} for these operands, not {value.dtype}")
        return g.convert(value, total.dtype)


def _operands(x: TensorLike, weights: TensorLike, bias: TensorLike | None) -> dict[str, TensorLike]:
    return {"x": x, "weights": weights} | ({} if bias is None else {"bias": bias})


def _matmul(a: Term, b: Term, *, out_quant: Quant | None) -> Term:
    product = _Product({"a": a, "b": b}, b.value.ndim - 1 if b.value.ndim > 1 else None, out_quant)
    return product.finish(product.multiply(product.x, product.weights), None, None)


def _matmul_integer(*terms: Term, names: tuple[str, ...]) -> g.Value:
    values = {name: term.value for name, term in zip(names, terms, strict=True)}
    a, b = values["a"], values["b"]
    a_zero = _zero_point(values.get("a_zero_point"), a, -1, "a_zero_point")
    b_zero = _zero_point(values.get("b_zero_point"), b, -2, "b_zero_point")
    return g.matmul_integer(a, b, a_zero, b_zero)


def _zero_point(zero: g.Value | None, matrix: g.Value, depth: int, argument: str) -> g.Operand:
    """`zero`, shaped to broadcast against `matrix` and constant along its `depth` axis."""
    if zero is None or zero.size == 1:
        return 0 if zero is None else g.reshape(zero, ())
    if matrix.ndim > 1 and zero.ndim:
        shaped = g.expand_dims(zero, depth) if zero.ndim == 1 else zero
        wanted = list(matrix.shape)
        wanted[depth] = 1
        if shaped.shape in (tuple(wanted), tuple(wanted[-2:])):
            return shaped
    raise InputError(f"{argument} of shape {zero.shape} does not suit the shape {matrix.shape}")


def _fully_connected(
    x: Term,
    weights: Term,
    bias: Term | None = None,
    *,
    activation: str | None,
    out_quant: Quant | None,
) -> Term:
    if weights.value.ndim != 2:
        raise InputError(f"weights must be [out, in], not of shape {weights.value.shape}")
    product = _Product({"x": x, "weights": weights}, 0, out_quant)
    rows, depth = product.x, weights.value.shape[1]
    if rows.shape[-1:] != (depth,):
        if rows.ndim < 2 or math.prod(rows.shape[1:]) != depth:
            raise InputError(f"x {rows.shape} does not suit weights that take {depth} inputs")
        rows = g.reshape(rows, (rows.shape[0], depth))
    return product.finish(product.multiply(rows, g.transpose(product.weights)), bias, activation)


def _conv2d(
    x: Term,
    weights: Term,
    bias: Term | None = None,
    *,
    groups: int,
    activation: str | None,
    layout: str,
    out_quant: Quant | None,
    **geometry: Any,
) -> Term:
    count = _group_count(groups)
    product = _Product({"x": x, "weights": weights}, 0, out_quant)
    images, filters = to_nhwc(product.x, layout), to_nhwc(product.weights, layout, "weights")
    sliding = window(images, _kernel(filters), **geometry)
    total = product.convolve(images, filters, sliding, count)
    result, quant = product.finish(total, bias, activation)
    return Term(from_nhwc(result, layout), quant)


def _conv_transpose(
    x: Term,
    weights: Term,
    bias: Term | None = None,
    *,
    groups: int,
    activation: str | None,
    layout: str,
    **geometry: Any,
) -> Term:
    count = _group_count(groups)
    product = _Product({"x": Term(floating(x)), "weights": Term(floating(weights))}, 0, None)
    images, filters = to_nhwc(product.x, layout), to_nhwc(product.weights, layout, "weights")
    inputs, size, outputs = filters.shape[0], _kernel(filters), filters.shape[3]
    if inputs != images.shape[3] or inputs % count:
        raise InputError(f"weights and groups do not suit the {images.shape[3]} channels of x")
    steps = pair(geometry["stride"], "stride")
    scaled = tuple(n * step for n, step in zip(images.shape[1:3], steps, strict=True))
    sliding = window(placeholder(Form((1, *scaled, 1), FLOAT32)), size, **geometry)
    image = [
        (n - 1) * step + (taps - 1) * gap + 1 - sum(sides)
        for n, step, taps, gap, sides in zip(
            images.shape[1:3], steps, size, sliding.dilation, sliding.padding, strict=True
        )
    ]
    if any(n < 1 for n in image):
        raise InputError(f"padding {geometry['padding']} leaves nothing of the result")
    grouped = g.reshape(filters, (count, inputs // count, *size, outputs))
    swapped = g.reshape(g.transpose(grouped, (0, 4, 2, 3, 1)), (-1, *size, inputs // count))
    crop = [before for before, _ in sliding.padding]
    image = list(scaled) if geometry["padding"] == "same" else image
    total = convolution.conv_transpose(images, swapped, steps, sliding.dilation, crop, image, count)
    return Term(from_nhwc(product.finish(total, bias, activation).value, layout))


def _kernel(filters: g.Value) -> list[int]:
    """A window's size is never left open."""
    return [int(size) for size in filters.shape[1:3]]


def _group_count(groups: Any) -> int:
    if not is_integer(groups) or groups < 1:
        raise InputError(f"groups must be a positive integer, not {groups!r}")
    return int(groups)

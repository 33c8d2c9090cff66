"""The operators that ONNX Runtime's quantizers write into the `com.microsoft` domain."""

from collections.abc import Callable
from typing import Any

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.types import DType
from tilework.graph import build as g
from tilework.graph.build import activation
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, scalar
from tilework.importers.onnx.operators import coded, fused, pooling
from tilework.importers.onnx.operators.geometry import AutoPad
from tilework.importers.onnx.operators.quantized import dynamic_quantize_linear, qlinear_conv
from tilework.importers.onnx.registry import MICROSOFT, operator


def _real(codes: Value, scale: Value, zero: Value | None) -> Value:
    return g.dequantize(codes, scalar(scale), 0 if zero is None else scalar(zero))


def _codes(real: Value, scale: Value, zero: Value | None, dtype: DType) -> Value:
    return g.quantize(real, scalar(scale), 0 if zero is None else scalar(zero), dtype)


def _binary(function: str) -> Callable[..., Value]:
    def build(
        a: Value,
        a_scale: Value,
        a_zero_point: Value | None,
        b: Value,
        b_scale: Value,
        b_zero_point: Value | None,
        c_scale: Value,
        c_zero_point: Value | None = None,
    ) -> Value:
        left, right = _real(a, a_scale, a_zero_point), _real(b, b_scale, b_zero_point)
        return _codes(coded.exactly(function, left, right), c_scale, c_zero_point, a.dtype)

    return build


operator("QLinearAdd", domain=MICROSOFT)(_binary("add"))
operator("QLinearMul", domain=MICROSOFT)(_binary("multiply"))


def _unary(function: Callable[[Value], Value], x: Value, *quants: Value) -> Value:
    """`quants` are the scale and zero point of `x`, and then those of the result."""
    x_scale, x_zero, y_scale, *y_zero = quants
    real = function(_real(x, x_scale, x_zero))
    return _codes(real, y_scale, y_zero[0] if y_zero else None, x.dtype)


@operator("QLinearSigmoid", domain=MICROSOFT)
def qlinear_sigmoid(x: Value, *quants: Value) -> Value:
    return _unary(activation.sigmoid, x, *quants)


@operator("QLinearLeakyRelu", domain=MICROSOFT)
def qlinear_leaky_relu(x: Value, *quants: Value, alpha: float = 0.01) -> Value:
    return _unary(lambda real: activation.leaky_relu(real, alpha), x, *quants)


@operator("QLinearSoftmax", domain=MICROSOFT)
def qlinear_softmax(x: Value, *quants: Value, axis: int = -1, opset: int) -> Value:
    first = g.axis_index(axis, x.ndim)
    axes = range(first, x.ndim if opset < 13 else first + 1)
    return _unary(lambda real: g.softmax(real, axes), x, *quants)


@operator("QLinearGlobalAveragePool", domain=MICROSOFT)
def qlinear_global_average_pool(x: Value, *quants: Value, channels_last: bool = False) -> Value:
    y = _unary(pooling.global_average_pool, g.channels_first(x) if channels_last else x, *quants)
    return g.channels_last(y) if channels_last else y


@operator("QLinearAveragePool", domain=MICROSOFT)
def qlinear_average_pool(
    x: Value,
    *quants: Value,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    channels_last: bool = False,
    count_include_pad: bool = False,
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    def pool(real: Value) -> Value:
        return pooling.average_pool(
            real,
            auto_pad=auto_pad,
            ceil_mode=ceil_mode,
            count_include_pad=count_include_pad,
            kernel_shape=kernel_shape,
            pads=pads,
            strides=strides,
        )

    y = _unary(pool, g.channels_first(x) if channels_last else x, *quants)
    return g.channels_last(y) if channels_last else y


@operator("NhwcMaxPool", domain=MICROSOFT)
def nhwc_max_pool(
    x: Value,
    *,
    auto_pad: AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: Ints = (),
    kernel_shape: Ints,
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    (y,) = pooling.max_pool(
        g.channels_first(x),
        auto_pad=auto_pad,
        ceil_mode=ceil_mode,
        dilations=dilations,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
        output_count=1,
    )
    return g.channels_last(y)


@operator("QLinearConv", domain=MICROSOFT)
def qlinear_conv_in_a_layout(
    x: Value,
    *others: Value,
    auto_pad: AutoPad = "NOTSET",
    channels_last: bool = False,
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    y = qlinear_conv(
        g.channels_first(x) if channels_last else x,
        *others,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return g.channels_last(y) if channels_last else y


@operator("QLinearConcat", domain=MICROSOFT)
def qlinear_concat(y_scale: Value, y_zero_point: Value, *inputs: Value, axis: int) -> Value:
    triples = zip(inputs[::3], inputs[1::3], inputs[2::3], strict=True)
    parts = [_codes(_real(*part), y_scale, y_zero_point, y_zero_point.dtype) for part in triples]
    return g.concat(parts, axis)


@operator("QLinearWhere", domain=MICROSOFT)
def qlinear_where(condition: Value, *inputs: Value) -> Value:
    x, y, (z_scale, z_zero_point) = inputs[:3], inputs[3:6], inputs[6:]
    return _codes(g.where(condition, _real(*x), _real(*y)), z_scale, z_zero_point, x[0].dtype)


@operator("QGemm", domain=MICROSOFT)
def qgemm(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    c: Value | None = None,
    y_scale: Value | None = None,
    y_zero_point: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    if (y_scale is None) != (y_zero_point is None):
        raise InputError("y_scale and y_zero_point must be given together")
    left = coded.coded(g.transpose(a) if transA else a, a_scale * alpha, a_zero_point, -2)
    right = coded.coded(g.transpose(b) if transB else b, b_scale, b_zero_point)
    total, scale = coded.product(left, right)
    total = total if c is None else total + c
    if y_scale is None or y_zero_point is None:
        return coded.to_real(total, scale)
    return coded.requantize(total, scale, y_scale, y_zero_point)


@operator("MatMulIntegerToFloat", domain=MICROSOFT)
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero_point: Value | None = None,
    b_zero_point: Value | None = None,
    bias: Value | None = None,
) -> Value:
    if a_zero_point is not None and a_zero_point.size > 1:
        raise UnsupportedError("a zero point for each column of A")
    left, right = coded.coded(a, a_scale, a_zero_point), coded.coded(b, b_scale, b_zero_point)
    return g.convert(coded.to_real(*coded.product(left, right), bias), b_scale.dtype)


@operator("DynamicQuantizeMatMul", domain=MICROSOFT)
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero_point: Value | None = None, bias: Value | None = None
) -> Value:
    codes, scale, zero = dynamic_quantize_linear(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero_point, bias)


@operator("QEmbedLayerNormalization", domain=MICROSOFT)
def quantized_embed_layer_normalization(
    input_ids: Value, segment_ids: Value | None, *inputs: Any, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    """`inputs` are five tables of codes, the mask, and the tables' scales and zero points."""
    tables, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    words, positions, segments, gamma, beta = (
        None if parts[0] is None else _real(*parts)
        for parts in zip(tables, scales, zeros, strict=True)
    )
    if words is None or positions is None or gamma is None or beta is None:
        raise ModelError("a table is missing")
    return fused.embed_layer_normalization(
        input_ids, segment_ids, words, positions, segments, gamma, beta, mask, epsilon=epsilon
    )[:2]

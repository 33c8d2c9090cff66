"""ONNX's own operators on quantized tensors."""

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT16, FLOAT32, INT32, UINT8, DType
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, TypeCode, along
from tilework.importers.onnx.narrow import NARROW, PACKED, rounded, saturated
from tilework.importers.onnx.operators import coded
from tilework.importers.onnx.operators.blocks import blocked_matrix
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.convolution import kernel_of
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.geometry import AutoPad, window_of
from tilework.importers.onnx.registry import MICROSOFT, operator
from tilework.importers.onnx.tensors import tensor_type


@operator("QuantizeLinear")
@operator("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    x: Value,
    y_scale: Value,
    y_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: TypeCode | None = None,
    precision: DType | None = None,
    saturate: bool = True,
    narrow: dict[int, int],
) -> Value:
    code = output_dtype if y_zero_point is None else narrow.get(2)
    scale, zero = _parameters(x, y_scale, y_zero_point, axis, block_size)
    if code is not None and code in NARROW:
        return rounded(coded.exactly("divide", *g.as_reals(x, scale)), code, saturate)
    if code:
        dtype = PACKED[code][0] if code in PACKED else tensor_type(code)
    else:
        dtype = UINT8 if y_zero_point is None else y_zero_point.dtype
    if dtype.kind not in "iu":
        raise UnsupportedError(f"codes of type {dtype}")
    if (precision or y_scale.dtype) == FLOAT16:
        dividend, divisor = (g.widen(g.cast(part, FLOAT16)) for part in (x, scale))
        steps = g.cast(coded.exactly("divide", dividend, divisor), FLOAT16)
        codes = g.saturate(g.elementwise("round_even", steps), zero, dtype)
    else:
        codes = g.quantize(x, scale, zero, dtype)
    return saturated(codes, code) if code and code in PACKED else codes


@operator("DequantizeLinear")
@operator("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    x: Value,
    x_scale: Value,
    x_zero_point: Value | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: DType | None = None,
    narrow: dict[int, int],
) -> Value:
    nibbles = narrow.get(0) in PACKED
    if 0 in narrow and not nibbles:
        scale, zero = _parameters(x, x_scale, x_zero_point, axis, block_size)
        return g.convert((x - zero) * g.widen(scale), output_dtype or x_scale.dtype)
    if x.dtype.kind not in "iu":
        raise InputError(f"codes must be integers, not {x.dtype}")
    real = blocked_matrix(x, x_scale, x_zero_point, axis, block_size, nibbles)
    if real is None:
        real = g.dequantize(x, *_parameters(x, x_scale, x_zero_point, axis, block_size))
    return g.convert(real, output_dtype or x_scale.dtype)


def _parameters(
    x: Value, scale: Value, zero: Value | None, axis: int, block_size: int
) -> tuple[Value, g.Operand]:
    def spread(part: Value) -> Value:
        if part.size == 1:
            return along(part, axis, x.ndim)
        length = x.shape[g.axis_index(axis, x.ndim)]
        if block_size > 0 and part.ndim == x.ndim and part.shape[axis] == -(-length // block_size):
            return g.broadcast_to(
                g.take_clamped(part, counting(length) / block_size, axis), x.shape
            )
        if block_size or part.shape != (length,):
            raise InputError(f"parameters {part.shape} do not suit axis {axis} of {x.shape}")
        return along(part, axis, x.ndim)

    return spread(scale), 0 if zero is None else spread(zero)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> tuple[Value, Value, Value]:
    real = g.convert(x, FLOAT32) if x.size else g.constant(0, FLOAT32)
    # One step finds both the scale and the zero point. They and the range's ends are stored as
    # integers, which are never rounded to halves, and are in the same order as positive floats.
    ends = (g.reduce("max", g.bitcast(g.relu(side), INT32)) for side in (-real, real))
    below, above = (g.broadcast_to(g.bitcast(end, FLOAT32), (2,)) for end in ends)
    scale = g.where(g.equal(below + above, 0), 1, coded.exactly("divide", below + above, 255))
    words = g.bitcast(scale, INT32), g.convert(_codes(below, scale, 0), INT32)
    pair = g.where(g.constant([True, False]), *words)
    scale, zero = g.bitcast(at(pair, 0, 0), FLOAT32), at(pair, 0, 1)
    codes = _codes(x, scale, g.convert(zero, FLOAT32))
    return g.convert(codes, UINT8), scale, g.convert(zero, UINT8)


def _codes(real: Value, scale: Value, zero: g.Operand) -> Value:
    steps = g.elementwise("round_even", coded.exactly("divide", g.widen(real), scale))
    return g.clip(steps + zero, 0, 255)


@operator("MatMulInteger")
def matmul_integer(
    a: Value, b: Value, a_zero_point: Value | None = None, b_zero_point: Value | None = None
) -> Value:
    left, right = coded.coded(a, None, a_zero_point, -2), coded.coded(b, None, b_zero_point)
    return coded.product(left, right)[0]


@operator("QLinearMatMul")
def qlinear_matmul(
    a: Value,
    a_scale: Value,
    a_zero_point: Value,
    b: Value,
    b_scale: Value,
    b_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
) -> Value:
    left, right = coded.coded(a, a_scale, a_zero_point, -2), coded.coded(b, b_scale, b_zero_point)
    return coded.requantize(*coded.product(left, right), y_scale, y_zero_point)


@operator("ConvInteger")
def conv_integer(
    x: Value,
    w: Value,
    x_zero_point: Value | None = None,
    w_zero_point: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x.shape[2:], kernel_of(w, kernel_shape), auto_pad, pads, strides, dilations)
    image, weights = coded.coded(x, None, x_zero_point), coded.coded(w, None, w_zero_point, 0)
    return g.channels_first(coded.convolution(image, weights, window, group)[0])


@operator("QLinearConv")
def qlinear_conv(
    x: Value,
    x_scale: Value,
    x_zero_point: Value,
    w: Value,
    w_scale: Value,
    w_zero_point: Value,
    y_scale: Value,
    y_zero_point: Value,
    b: Value | None = None,
    *,
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    window = window_of(x.shape[2:], kernel_of(w, kernel_shape), auto_pad, pads, strides, dilations)
    image, weights = coded.coded(x, x_scale, x_zero_point), coded.coded(w, w_scale, w_zero_point, 0)
    total, scale = coded.convolution(image, weights, window, group)
    total = total if b is None else total + b
    return g.channels_first(coded.requantize(total, scale, y_scale, y_zero_point))

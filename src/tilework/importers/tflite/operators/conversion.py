"""Changes of type and of quantization."""

import numpy as np

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.fixed_point import round_away
from tilework.core.types import FLOAT32, INT32, DType, extremes
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import rounding
from tilework.importers.tflite.model import PACKED, Node
from tilework.importers.tflite.registry import ANY, CODES, FLOAT, OPERATORS, REAL, Complex, operator
from tilework.importers.tflite.weights import real_weights


@operator("QUANTIZE", (*FLOAT, *CODES, "int16", "int32"))
def quantize(node: Node, x: Value) -> Value:
    source, output = node.input(), node.output
    if x.dtype == FLOAT32:
        return rounding.quantize(x, *output.quant.arrays(x.ndim), output.dtype)
    steps = g.centre(x, source.zero)
    return rounding.requantize(steps, source.step / output.step, output)


@operator("DEQUANTIZE", ("float16", *CODES, *PACKED, "int16"))
def dequantize(node: Node, x: Value) -> Value:
    if x.dtype.kind == "f":
        return g.convert(x, FLOAT32)
    if node.input().blocks:
        return real_weights(node, 0, x)
    return g.dequantize(x, *node.input().quant.arrays(x.ndim))


@operator("CAST", (*ANY, *PACKED))
def cast(node: Node, x: Value | Complex) -> Value | Complex:
    if node.output.type != "complex64":
        real, dtype = x.real if isinstance(x, Complex) else x, node.output.dtype
        if node.output.type in PACKED:
            half = 2 ** (PACKED[node.output.type] - 1)
            return _saturated(g.convert(real, FLOAT32), dtype, -half, half - 1)
        if real.dtype.kind == "f" and dtype.kind in "iu":
            return _saturated(real, dtype, *map(int, extremes(dtype)))
        return g.cast(real, dtype)
    if isinstance(x, Complex):
        return x
    return Complex(g.convert(x, FLOAT32), g.full(x.shape, 0, FLOAT32))


@operator("BITCAST", (*FLOAT, *CODES, "int16", "uint16", "int32", "uint32"))
def bitcast(node: Node, x: Value) -> Value:
    """Between types of two sizes, a last axis runs through the parts of a word, lowest first."""
    dtype = node.output.dtype
    if node.output.type not in OPERATORS["BITCAST"].types:
        raise UnsupportedError(f"an output of type {node.output.type}")
    source_bits, bits = 8 * x.dtype.itemsize, 8 * dtype.itemsize
    words = g.bitcast(x, INT32) if source_bits == 32 else g.convert(x, INT32) & 2**source_bits - 1
    if source_bits > bits:
        words = g.expand_dims(words, -1) >> np.arange(0, source_bits, bits)
    elif source_bits < bits:
        if x.shape[-1:] != (bits // source_bits,):
            raise InputError(f"the last axis of {x.form} does not make one {dtype}")
        words = g.reduce("sum", words << np.arange(0, bits, source_bits), -1)
    return g.bitcast(words, dtype) if bits == 32 else g.convert(words, dtype)


@operator("FAKE_QUANT", FLOAT)
def fake_quant(node: Node, x: Value) -> Value:
    options = node.options
    if options.narrow_range or not 2 <= options.num_bits <= 16:
        raise UnsupportedError(f"a narrow range, or {options.num_bits} bits")
    if not -np.inf < options.min < options.max < np.inf:
        raise ModelError(f"its range, {options.min} to {options.max}, is empty or endless")
    levels, bottom = np.float32(2**options.num_bits - 1), np.float32(options.min)
    scale = (np.float32(options.max) - bottom) / levels
    zero = np.float32(np.clip(round_away(-bottom / scale), 0, levels))
    lowest, highest = -zero * scale, (levels - zero) * scale
    above = g.elementwise("add_exactly", g.clip(x, lowest, highest), -lowest)
    steps = g.elementwise("round_away", g.elementwise("multiply_exactly", above, 1 / scale))
    return g.elementwise("add_exactly", g.elementwise("multiply_exactly", steps, scale), lowest)


@operator("DENSIFY", REAL)
def densify(node: Node, x: Value) -> Value:
    """Sparse constants are expanded as they are read."""
    return x


def _saturated(x: Value, dtype: DType, lowest: int, highest: int) -> Value:
    """Floats, truncated. Unlike an integer they do not wrap, and NaN becomes the highest value."""
    if dtype.itemsize >= 4:
        whole = g.convert(x, dtype)
    else:
        whole = g.clip(g.convert(x, INT32), lowest, highest)
    return g.convert(g.where(g.elementwise("isnan", x), highest, whole), dtype)

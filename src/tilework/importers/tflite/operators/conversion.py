"""Changes of type and of quantization."""

from tilework.core.errors import UnsupportedError
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import rounding
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import ANY, CODES, FLOAT, REAL, Complex, operator


@operator("QUANTIZE", (*FLOAT, *CODES, "int16", "int32"))
def quantize(node: Node, x: Value) -> Value:
    source, output = node.input(), node.output
    if output.type == "int4":
        raise UnsupportedError("an output of type int4")
    if x.dtype == FLOAT32:
        return rounding.quantize(x, *output.quant.arrays(x.ndim), output.dtype)
    steps = g.centre(x, source.zero)
    if source.scale == output.scale:
        return rounding.to_codes(steps, output)
    return rounding.requantize(steps, float(source.scale) / float(output.scale), output)


@operator("DEQUANTIZE", ("float16", *CODES, "int4", "int16"))
def dequantize(node: Node, x: Value) -> Value:
    if x.dtype.kind == "f":
        return g.convert(x, FLOAT32)
    return g.dequantize(x, *node.input().quant.arrays(x.ndim))


@operator("CAST", (*ANY, "int4"))
def cast(node: Node, x: Value | Complex) -> Value | Complex:
    if node.output.type != "complex64":
        return g.cast(x.real if isinstance(x, Complex) else x, node.output.dtype)
    if isinstance(x, Complex):
        return x
    return Complex(g.convert(x, FLOAT32), g.full(x.shape, 0, FLOAT32))


@operator("DENSIFY", REAL)
def densify(node: Node, x: Value) -> Value:
    """Sparse constants are expanded as they are read."""
    return x

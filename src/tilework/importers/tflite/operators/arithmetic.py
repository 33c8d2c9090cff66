"""Element-wise operators of two or more tensors."""

from tilework.core.types import BYTES
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import rounding
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import CODES, FLOAT, INDICES, operator

_SUM_HEADROOM = 20


@operator("ADD", FLOAT + CODES + INDICES)
def add(node: Node, a: Value, b: Value) -> Value:
    return _add_or_subtract(node, "add", a, b)


@operator("SUB", FLOAT + CODES + INDICES)
def subtract(node: Node, a: Value, b: Value) -> Value:
    return _add_or_subtract(node, "subtract", a, b)


def _add_or_subtract(node: Node, function: str, a: Value, b: Value) -> Value:
    if a.dtype not in BYTES:
        return rounding.activate(node, g.elementwise(function, a, b))
    a, b, scale = _aligned(node, a, b, _SUM_HEADROOM)
    acc, real = g.elementwise(function, a, b), scale / float(node.output.scale)
    return rounding.requantize(acc, real, node.output, rounding.fused_bounds(node))


def _aligned(node: Node, a: Value, b: Value, headroom: int) -> tuple[Value, Value, float]:
    """Both inputs in steps of one finer scale, and that scale."""
    common = 2 * float(max(node.input(0).scale, node.input(1).scale))

    def aligned(x: Value, position: int) -> Value:
        tensor = node.input(position)
        steps, ratio = g.centre(x, tensor.zero), float(tensor.scale) / common
        if ratio == 0.5:
            return steps * 2 ** (headroom - 1)
        return g.rescale(steps * 2**headroom, ratio)

    return aligned(a, 0), aligned(b, 1), common / 2**headroom

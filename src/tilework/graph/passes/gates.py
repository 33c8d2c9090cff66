"""Makes squeeze-and-excite's last layer and its product with the image one step."""

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, ancestry, apply
from tilework.ops.contraction import Conv, MatMul
from tilework.ops.elementwise import Elementwise, Pointwise
from tilework.ops.movement import Reshape

# A compute unit takes no longer for so many products than a launch does.
_PRODUCTS_OF_A_LAUNCH = 1 << 16


def spread_gates(graph: Graph, capabilities: Capabilities) -> Graph:
    """A wide GPU that has little to do computes the gate anew for each pixel."""
    if not capabilities.is_wide:
        return graph
    most, readers = _PRODUCTS_OF_A_LAUNCH * capabilities.compute_units, graph.readers()

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node.op.name != "multiply" or node.ndim != 4 or is_open(node.size):
            return None
        side = int(inputs[0].shape != node.shape)
        image, gate = inputs[side], inputs[1 - side]
        batch, height, width, channels = node.shape
        if gate.shape != (batch, 1, 1, channels) or height * width == 1:
            return None
        found = _layer_before(gate)
        if found is None or len(readers[node.inputs[1 - side]]) > 1:
            return None
        product, *activation = found
        x, weights = product.inputs
        depth = x.shape[-1]
        if node.size * depth > most:
            return None
        rows = g.broadcast_to(g.reshape(x, (batch, 1, 1, depth)), (batch, height, width, depth))
        if isinstance(product.op, Conv):
            weights = g.transpose(g.reshape(weights, (channels, depth)))
        with g.layer(*product.layers):
            spread = {product: g.matmul(rows, weights)}
        for y in activation:
            operands = [g.reshape(z, (-1,)) if z.is_constant else spread[z] for z in y.inputs]
            with g.layer(*y.layers):
                spread[y] = operands[0] if isinstance(y.op, Reshape) else apply(y.op, *operands)
        return spread[gate] * image

    return rewrite(graph, rule, Elementwise)


def _layer_before(gate: Value) -> list[Value] | None:
    """The dense layer that gives a gate for each channel, and then the operators after it."""

    def is_first(x: Value) -> bool:
        return x.is_constant or not isinstance(x.op, Pointwise | Reshape)

    if gate.is_constant:
        return None
    product, *rest = (x for x in ancestry([gate], is_first) if not x.is_constant)
    if not isinstance(product.op, Conv | MatMul) or product.dtype != FLOAT32:
        return None
    (x, weights), (batch, *_, channels) = product.inputs, gate.shape
    is_dense = x.size == batch * x.shape[-1] and weights.size == channels * x.shape[-1]
    if not (
        is_dense and weights.is_constant and (isinstance(product.op, Conv) or weights.ndim == 2)
    ):
        return None
    if isinstance(product.op, Conv) and (
        product.op.groups > 1 or product.op.padding != ((0, 0),) * 2
    ):
        return None
    for y in (product, *rest):
        long_axes = [size for size in y.shape if size > 1]
        if long_axes != [size for size in gate.shape if size > 1] or (y in rest and is_first(y)):
            return None
        constants = [z for z in y.inputs if z.is_constant and z.size > 1 and y is not product]
        if not all(_is_by_channel(z, y, channels) for z in constants):
            return None
    return [product, *rest]


def _is_by_channel(constant: Value, result: Value, channels: int) -> bool:
    """Whether it runs along the last long axis of `result`."""
    long_axes = [axis - result.ndim for axis, size in enumerate(result.shape) if size > 1]
    last = long_axes[-1]
    return constant.size == channels and constant.ndim >= -last and constant.shape[last] == channels

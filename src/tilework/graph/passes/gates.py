"""Makes squeeze-and-excite two steps: one with its mean, and one with its product."""

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.matching import number_of, operands_of
from tilework.graph.value import Value, ancestry, apply
from tilework.ops.contraction import Conv, MatMul
from tilework.ops.elementwise import Elementwise, Pointwise
from tilework.ops.movement import Reshape
from tilework.ops.reduction import Reduce

# A compute unit takes no longer for so many products than a launch does.
_PRODUCTS_OF_A_LAUNCH = 1 << 16
# One group of work-items sums so many in that time.
_TERMS_OF_A_LAUNCH = 140_000


def join_squeezes(graph: Graph, capabilities: Capabilities) -> Graph:
    """A wide GPU that has little to do sums the whole image for each of a dense layer's results."""
    if not capabilities.is_wide:
        return graph
    readers = graph.readers()

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        match operands_of(inputs[0], "divide"):
            case (total, count) if number_of(count) and _is_dense(node):
                total, weights = behind_reshapes(total), inputs[1]
            case _:
                return None
        if total.op != Reduce("sum", (1, 2)) or len(readers[node.inputs[0]]) > 1:
            return None
        (image,), channels = total.inputs, inputs[0].shape[-1]
        if is_open(image.size) or image.shape[3:] != (channels,):
            return None
        rows = g.reshape(image, (image.shape[0], 1, -1, channels))
        if rows.size > _TERMS_OF_A_LAUNCH * rows.shape[0] or node.size > capabilities.compute_units:
            return None
        filters = weights if isinstance(node.op, Conv) else g.transpose(weights)
        with g.layer(*dict.fromkeys((*total.layers, *node.layers))):
            terms = rows * g.widen(g.reshape(filters, (-1, 1, channels)))
            return g.reshape(g.reduce("sum", terms, (2, 3)) / g.reshape(count, ()), node.shape)

    return rewrite(graph, rule, Conv | MatMul)


def _is_dense(product: Value) -> bool:
    """Whether it multiplies each row of floats by one constant matrix."""
    op, (x, weights) = product.op, product.inputs
    if product.dtype != FLOAT32 or not weights.is_constant or is_open(x.size):
        return False
    if not isinstance(op, Conv):
        return weights.ndim == 2
    is_pointwise = weights.shape[1:3] == x.shape[1:3] == (1, 1) and op.padding == ((0, 0),) * 2
    return is_pointwise and op.groups == 1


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
    if not (isinstance(product.op, Conv | MatMul) and _is_dense(product)):
        return None
    batch, *_, channels = gate.shape
    if (product.size, product.shape[-1]) != (batch * channels, channels):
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

"""Joins a small convolution to the depthwise one after it: a launch costs more than either."""

import math

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint, same
from tilework.graph.fused import Fused, behind_widening, table_of
from tilework.graph.graph import Graph, rewrite, substitute
from tilework.graph.passes.regions import MAX_OPERATORS
from tilework.graph.value import Value, apply, layer
from tilework.ops.contraction import Conv

# The joined kernel multiplies far more slowly than the contract core, each sum in one work-item.
_PRODUCTS_FOR_EACH_UNIT = 400_000
_MAX_DEPTH = 192
# The pixels under a window must fit the least local memory.
_MAX_REACH, _MAX_STRIDE = 7, 2


def pair_convolutions(graph: Graph, capabilities: Capabilities) -> Graph:
    """Takes a graph of steps."""
    if not capabilities.fast_local_memory:
        return graph
    readers, most = graph.readers(), _PRODUCTS_FOR_EACH_UNIT * capabilities.compute_units

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not _is_small_depthwise(node) or len(readers[node.inputs[0]]) > 1:
            return None
        (before,) = inputs
        if not _is_small_dense(before, most):
            return None
        assert isinstance(node.op, Fused) and isinstance(before.op, Fused)
        if len(node.op.nodes) + len(before.op.nodes) > MAX_OPERATORS:
            return None
        root = substitute(node.op.root, {node.op.parameters[0]: before.op.root})
        with layer(*dict.fromkeys((*before.layers, *node.layers))):
            return apply(Fused(before.op.parameters, root, node.op.is_watched), *before.inputs)

    return rewrite(graph, rule)


def _convolution_of(step: Value) -> Value | None:
    """The one anchor of a step that reads one tensor, if that convolves it with constants."""
    if not isinstance(step.op, Fused) or len(step.inputs) != 1 or len(step.op.anchors) != 1:
        return None
    (anchor,) = step.op.anchors
    if not isinstance(anchor.op, Conv) or anchor.shape[3] % 4 or any(map(table_of, step.op.nodes)):
        return None
    return anchor if behind_widening(anchor.inputs[1]).is_constant else None


def _is_small_depthwise(step: Value) -> bool:
    anchor = _convolution_of(step)
    if anchor is None:
        return False
    assert isinstance(step.op, Fused) and isinstance(anchor.op, Conv)
    (image, weights), (source,) = anchor.inputs, step.op.parameters
    # The epilogue must not read the image too: only the window has it.
    readers = Graph((source,), (step.op.root,)).readers()
    is_direct = (
        behind_widening(image) is source and len(readers[source]) == len(readers[image]) == 1
    )
    sides = zip(weights.shape[1:3], anchor.op.dilation, strict=True)
    reach = max((size - 1) * gap + 1 for size, gap in sides)
    is_near = reach <= _MAX_REACH and max(anchor.op.stride) <= _MAX_STRIDE
    return is_direct and is_near and anchor.op.is_depthwise(weights.form)


def _is_small_dense(step: Value, most_products: int) -> bool:
    anchor = _convolution_of(step)
    if anchor is None or not same(step.shape, anchor.shape):
        return False
    assert isinstance(anchor.op, Conv)
    depth = math.prod(anchor.inputs[1].shape[1:])
    is_small = depth <= _MAX_DEPTH and hint(anchor.size) * depth <= most_products
    return anchor.op.groups == 1 and is_small

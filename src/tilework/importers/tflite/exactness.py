"""Which float operators must round as LiteRT's do, because an integer depends on their last bit.

The others may be fused with their neighbours, and use the driver's own division.
"""

from collections.abc import Sequence

from tilework.importers.tflite.model import Node, Tensor
from tilework.importers.tflite.registry import OPERATORS

_DECIDING = {
    *("QUANTIZE", "FAKE_QUANT", "CAST", "FLOOR", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD"),
    *("ARG_MAX", "ARG_MIN", "TOPK_V2", "BUCKETIZE", "SIGN"),
    *("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"),
}
# Behind any other operator, such as a float convolution, the last bit is already lost.
_FAITHFUL = {
    *("ADD", "ADD_N", "SUB", "MUL", "DIV", "SQRT", "RSQRT", "SQUARE", "SQUARED_DIFFERENCE"),
    *("NEG", "ABS", "MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "MAX_POOL_2D"),
    *("RELU", "RELU6", "RELU_N1_TO_1", "RELU_0_TO_1", "LEAKY_RELU", "PRELU"),
    *("SELECT", "SELECT_V2", "PAD", "PADV2", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
}


def exact_tensors(nodes: Sequence[Node]) -> set[Tensor]:
    """A file lists its operators in the order that they run, so one backward pass finds all."""
    exact: set[Tensor] = set()
    for node in reversed(nodes):
        moves = node.operator in OPERATORS and OPERATORS[node.operator].moves
        passes_on = (moves or node.operator in _FAITHFUL) and not exact.isdisjoint(node.outputs)
        if passes_on or node.operator in _DECIDING:
            exact.update(filter(None, node.inputs))
    return exact

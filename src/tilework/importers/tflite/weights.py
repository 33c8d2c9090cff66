"""The real values of a float layer's weights, which a dynamic-range file stores as codes."""

import numpy as np

from tilework.core.errors import UnsupportedError
from tilework.core.types import FLOAT32, INT8, UINT8
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.graph.build.blocks import block_rows
from tilework.importers.tflite.model import PACKED, Node

# Before the format had int8, converters stored the symmetric weights of these layers as signed
# bytes in a uint8 tensor with a zero point of 0. LiteRT still reads them so.
_OLDER_THAN_INT8 = {
    *("CONV_2D", "FULLY_CONNECTED", "EMBEDDING_LOOKUP"),
    *("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN", "BIDIRECTIONAL_SEQUENCE_RNN"),
    *("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM", "BIDIRECTIONAL_SEQUENCE_LSTM"),
}


def real_weights(node: Node, position: int, weights: Value, rows: Value | None = None) -> Value:
    """The input at `position` in float32. With `rows`, only those are gathered and dequantized."""

    def chosen(table: Value) -> Value:
        return table if rows is None else g.take_clamped(table, rows)

    if weights.dtype.kind == "f":
        return g.convert(chosen(weights), FLOAT32)
    tensor = node.input(position)
    if tensor.blocks:
        size, block_scales = tensor.blocks
        bits = PACKED.get(tensor.type, 8)
        matrix = g.block_quantized(weights, g.constant(block_scales), bits=bits, block=size)
        return matrix if rows is None else block_rows(matrix, rows)
    if weights.dtype.itemsize > 2:
        raise UnsupportedError(f"weights of type {tensor.type} under float activations")
    scale, zero = tensor.quant.arrays(weights.ndim)
    if weights.dtype == UINT8 and node.operator in _OLDER_THAN_INT8 and not np.any(zero):
        weights = g.convert(weights, INT8)
    scales, zeros = g.constant(scale, FLOAT32), g.constant(zero)
    matrix = g.dequantize(weights, scales, zeros)
    if rows is None:
        return matrix
    if g.is_block_quantized(matrix):
        return block_rows(matrix, rows)
    if tensor.quant.axis == 0:
        scales, zeros = chosen(scales), chosen(zeros) if zeros.ndim else zeros
    return g.dequantize(chosen(weights), scales, zeros)

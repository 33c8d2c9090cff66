"""`SVDF`, the layer of keyword spotters. After its output it gives the memory that it ends with."""

import math

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32, INT16, INT32
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import rounding
from tilework.importers.tflite.consistency import check_symmetric
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import FLOAT, operator
from tilework.importers.tflite.weights import real_weights

_RELU = 1


@operator("SVDF", (*FLOAT, "int8"))
def svdf(
    node: Node, x: Value, features: Value, times: Value, bias: Value | None, memory: Value
) -> tuple[Value, Value]:
    """Each filter remembers its latest features, and `rank` filters add up to a unit."""
    rank, (filters, length) = node.options.rank, times.shape
    if x.ndim != 2 or rank < 1 or filters % rank:
        raise InputError(f"{filters} filters of rank {rank} do not suit the shape {x.shape}")
    is_real, stored = x.dtype == FLOAT32, node.input(4)
    if is_real:
        newest = g.matmul(x, g.transpose(real_weights(node, 1, features)))
        times = real_weights(node, 2, times)
    else:
        if stored.dtype != INT16 or node.options.fused_activation_function != _RELU:
            raise UnsupportedError("codes without an int16 memory and RELU")
        check_symmetric(*node.inputs[1:])
        acc = g.matmul_integer(x, g.transpose(features), node.input().zero)
        real = node.input().step * node.input(1).step / stored.step
        newest, times = g.saturate(g.rescale(acc, real), 0, INT16), g.convert(times, INT32)
    shape = x.shape[0], filters, length
    older = g.slice_axis(g.reshape(memory, shape), 2, 1, length)
    held = g.concat([older, g.expand_dims(newest, 2)], 2)
    terms = g.reshape(g.widen(held) * times, (shape[0], filters // rank, rank * length))
    total = g.reduce("sum", terms, 2) if bias is None else g.reduce("sum", terms, 2) + bias
    ended = g.reshape(held, (shape[0], math.prod(shape[1:])))
    if is_real:
        return rounding.activate(node, total), ended
    # LiteRT asks for RELU, and leaves it to the output's range.
    real = stored.step * node.input(2).step / node.output.step
    return rounding.requantize(total, real, node.output), ended

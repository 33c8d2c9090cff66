"""Operators that draw random numbers. They have LiteRT's distributions, but not its values."""

from tilework.core.errors import InputError
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.build import Value, random
from tilework.importers.streams import stream_for
from tilework.importers.tflite.geometry import integer, shape_of
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import FLOAT, INDICES, operator


@operator("RANDOM_UNIFORM", INDICES)
@operator("RANDOM_STANDARD_NORMAL", INDICES)
def draw(node: Node, sizes: Value) -> Value:
    distribution = random.uniform if node.operator == "RANDOM_UNIFORM" else random.normal
    return distribution(_stream(node, shape := shape_of(sizes)), shape)


@operator("MULTINOMIAL", FLOAT)
def multinomial(node: Node, logits: Value, count: Value) -> Value:
    if logits.ndim != 2:
        raise InputError(f"the logits {logits.shape} must have two axes")
    shape = logits.shape[0], integer(count), logits.shape[1]
    scores = g.expand_dims(logits - g.reduce("max", logits, 1, keepdims=True), 1)
    best = g.reduce("argmax", scores + random.gumbel(_stream(node, shape), shape), 2)
    return g.convert(best, node.output.dtype)


def _stream(node: Node, shape: Shape) -> random.Stream:
    """Two seeds of 0 are none."""
    seeds = node.options.seed, node.options.seed2
    return stream_for(shape, seeds if any(seeds) else None, node.name)

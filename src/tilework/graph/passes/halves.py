"""`precision="fp16"`: weights, and the tensors that pass between steps, are stored as halves."""

import numpy as np

from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_reshapes
from tilework.graph.graph import Graph, rewrite, substitute
from tilework.graph.value import Value, apply, at_run_time, placeholder
from tilework.ops.base import Host
from tilework.ops.contraction import Contraction, Conv
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Take
from tilework.ops.reduction import Reduce

_LARGEST = float(np.finfo(FLOAT16).max)
# Below this, most weights would be denormal halves, with few digits.
_SMALLEST_PEAK = 2.0**-11
_SMALLEST_TABLE = 4096
_LARGEST_GAIN = 10
# After these, a value's size no longer follows from that of their inputs.
_BOUNDED = {"exp", "sigmoid", "tanh", "erf", "sin", "cos", "matmul", "conv", "attention"}


def store_halves(graph: Graph) -> Graph:
    """Takes a graph of steps. Inside a step, nothing is rounded."""
    steps = [node for node in graph.nodes() if isinstance(node.op, Fused)]
    hosts = [node for node in graph.nodes() if isinstance(node.op, Host)]
    seen = [*graph.outputs, *(x for node in hosts for x in node.inputs)]
    amplifiers = set(filter(_amplifies, steps))
    amplified = _producers(amplifiers) | _producers(_producers(amplifiers))
    wide = {
        *map(behind_reshapes, seen),
        *_beyond_range(steps),
        *_unfinished_sums(steps),
        *amplified,
    }

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not isinstance(node.op, Fused):
            return None
        parameters = tuple(placeholder(x.form) for x in inputs)
        pairs = zip(node.op.parameters, parameters, strict=True)
        changes = {old: g.convert(new, old.dtype) for old, new in pairs}
        for weights in [] if node in amplifiers or node in amplified else _weights(node.op):
            changes[weights] = at_run_time(Convert(FLOAT32), g.convert(weights, FLOAT16))
        root = substitute(node.op.root, changes)
        if node.dtype == FLOAT32 and node not in wide:
            root = g.convert(root, FLOAT16)
        return apply(Fused(parameters, root), *inputs)

    return rewrite(graph, rule)


def _amplifies(step: Value) -> bool:
    """Batch norm over a nearly constant channel gives a filter that magnifies earlier rounding."""
    assert isinstance(step.op, Fused)
    for anchor in step.op.anchors:
        filters = anchor.inputs[-1]
        if (
            isinstance(anchor.op, Conv)
            and anchor.op.is_depthwise(filters.form)
            and filters.is_constant
        ):
            squares = np.square(g.known(filters), dtype=np.float64).sum() / filters.shape[0]
            return bool(squares > _LARGEST_GAIN**2)
    return False


def _producers(steps: set[Value]) -> set[Value]:
    return {behind_reshapes(source) for step in steps for source in step.inputs}


def _weights(step: Fused) -> list[Value]:
    """The constants that are worth narrowing, and that halves can hold."""
    found = []
    for node in step.nodes:
        if isinstance(node.op, Contraction):
            found.append(node.inputs[1])
        elif isinstance(node.op, Take):
            found += [x for x in node.inputs[:1] if x.ndim > 1 and x.size >= _SMALLEST_TABLE]
        elif isinstance(node.op, Reduce) and node.inputs[0].op.name == "multiply":
            found += [x for x in node.inputs[0].inputs if x.size >= _SMALLEST_TABLE]
    return [x for x in found if x.is_constant and x.dtype == FLOAT32 and _suits_halves(x)]


def _suits_halves(weights: Value) -> bool:
    array = g.known(weights)
    return bool(_SMALLEST_PEAK <= max(array.max(), -array.min()) <= _LARGEST)


def _is_huge(constant: Value) -> bool:
    array = g.known(constant)
    if array.min() >= -_LARGEST and array.max() <= _LARGEST:
        return False
    return bool(np.any(np.isfinite(array) & (np.abs(array) > _LARGEST)))


def _beyond_range(steps: list[Value]) -> set[Value]:
    """The steps whose results derive from constants or integers too large for a half."""
    huge: set[Value] = set()
    for step in steps:
        assert isinstance(step.op, Fused)
        pairs = zip(step.op.parameters, step.inputs, strict=True)
        inside = {parameter for parameter, given in pairs if behind_reshapes(given) in huge}
        for node in step.op.nodes:
            if node.dtype != FLOAT32 or node.op.name in _BOUNDED:
                continue
            # A clamp's bound is often the largest float, and seldom its result.
            bounds = node.op.name in ("maximum", "minimum")
            constants = (x for x in node.inputs if x.is_constant and x.dtype == FLOAT32)
            if not inside.isdisjoint(node.inputs) or (not bounds and any(map(_is_huge, constants))):
                inside.add(node)
        if step.op.root in inside or _counts(step.op.root):
            huge.add(step)
    return huge


def _counts(value: Value) -> bool:
    """Whether a float holds a wide integer, such as a position or an accumulator."""
    return isinstance(value.op, Convert) and value.inputs[0].dtype.itemsize > 1


def _unfinished_sums(steps: list[Value]) -> set[Value]:
    """Sums and statistics are small, and may be far larger than what is made from them."""
    return {
        step
        for step in steps
        if isinstance(step.op, Fused)
        for anchor in step.op.anchors
        if anchor.op.name in ("sum", "prod") and anchor.size == step.size
    }

"""`precision="fp16"`: weights, and the tensors that pass between steps, are stored as halves."""

import math

from tilework.core.symbols import hint, same
from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_reshapes
from tilework.graph.graph import Graph, rewrite, substitute
from tilework.graph.magnitudes import magnitudes
from tilework.graph.passes.sensitivity import LARGEST_HALF, Sensitivity
from tilework.graph.recurrence import Recurrence
from tilework.graph.value import Value, apply, at_run_time, placeholder
from tilework.ops.base import Host
from tilework.ops.contraction import Contraction, Conv
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Take
from tilework.ops.reduction import Reduce

#: Halves in one access.
CHUNK = 8
# Below this, most weights would be denormal halves, with few digits.
_SMALLEST_PEAK = 2.0**-11
_FEW_WEIGHTS = 4096
_LARGEST_GAIN = 10
_VOCODER_STRETCH, _SMALL_SHARE = 32, 1 / 16


#: No layer has this name.
EVERY_LAYER = frozenset(["\0"])


def layer_of(layers: tuple[str, ...]) -> str:
    """The name by which a step's result is known in the plans of all input shapes."""
    return layers[-1] if layers else ""


def store_halves(graph: Graph, widened: frozenset[str]) -> Graph:
    """Takes a graph of steps. Inside a step, nothing is rounded.

    Whether a tensor is within a half's range is for the data to show: each step is watched, until
    its layer is among the `widened`.
    """
    steps = [node for node in graph.nodes() if isinstance(node.op, Fused)]
    hosts = [node for node in graph.nodes() if isinstance(node.op, Host)]
    seen = [*graph.outputs, *(x for node in hosts for x in node.inputs)]
    sensitivity = Sensitivity(steps)
    amplifiers = set(filter(_amplifies, steps))
    amplified = _producers(amplifiers) | _producers(_producers(amplifiers))
    amplified |= _stretched(steps)
    # A network that magnifies rounding does it most to that of its first, small filters.
    fewest = _FEW_WEIGHTS if amplifiers else 0
    wide = {*map(behind_reshapes, seen), *_unfinished_sums(steps), *amplified}
    # A recurrence's result is also the state that its next launch starts from.
    wide |= {x for x in steps if isinstance(x.op, Fused) and isinstance(x.op.root.op, Recurrence)}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if not isinstance(node.op, Fused):
            return None
        parameters = tuple(placeholder(x.form) for x in inputs)
        pairs = zip(node.op.parameters, parameters, strict=True)
        changes = {old: g.convert(new, old.dtype) for old, new in pairs}
        is_widened = widened == EVERY_LAYER or layer_of(node.layers) in widened
        is_watched = not (is_widened or sensitivity.is_out_of_range(node.op.root))
        for weights in (
            [] if node in amplified else _weights(node.op, sensitivity, fewest, is_watched)
        ):
            changes[weights] = at_run_time(Convert(FLOAT32), g.convert(weights, FLOAT16))
        root = substitute(node.op.root, changes)
        is_spared = node in wide or sensitivity.is_exacting(node.op.root)
        if node.dtype == FLOAT32 and is_watched and not is_spared:
            root = g.convert(root, FLOAT16)
        return apply(Fused(parameters, root, is_watched), *inputs)

    return rewrite(graph, rule)


def _is_depthwise(node: Value) -> bool:
    return isinstance(node.op, Conv) and node.op.is_depthwise(node.inputs[1].form)


def _amplifies(step: Value) -> bool:
    """Batch norm over a nearly constant channel gives a filter that magnifies earlier rounding."""
    assert isinstance(step.op, Fused)
    filters = (anchor.inputs[1] for anchor in step.op.anchors if _is_depthwise(anchor))
    return any(
        x.is_constant and x.dtype == FLOAT32 and magnitudes(x).gain > _LARGEST_GAIN for x in filters
    )


def _stretched(steps: list[Value]) -> set[Value]:
    """A vocoder's small steps cost little, and each element sets the phase of many samples."""
    shortest = math.inf
    for anchor in (x for step in steps if isinstance(step.op, Fused) for x in step.op.anchors):
        if isinstance(anchor.op, Conv) and anchor.shape[1] == 1 < anchor.shape[2]:
            length = hint(anchor.shape[2])
            shortest = min(shortest, length)
            if length >= _VOCODER_STRETCH * shortest:
                largest = max(hint(step.size) for step in steps)
                return {step for step in steps if hint(step.size) < _SMALL_SHARE * largest}
    return set()


def _producers(steps: set[Value]) -> set[Value]:
    return {behind_reshapes(source) for step in steps for source in step.inputs}


def _weights(step: Fused, sensitivity: Sensitivity, fewest: int, is_watched: bool) -> list[Value]:
    """The constants that are worth narrowing, and that halves can hold."""
    found = []
    for node in step.nodes:
        # A depthwise filter has so few taps that their errors do not average out.
        if sensitivity.is_exacting(node) or _is_depthwise(node):
            continue
        if isinstance(node.op, Contraction):
            is_safe = is_watched or not may_round_input(node)
            found += [node.inputs[1]] if hint(node.inputs[1].size) >= fewest and is_safe else []
        elif isinstance(node.op, Take):
            found += [x for x in node.inputs[:1] if x.ndim > 1 and hint(x.size) >= _FEW_WEIGHTS]
        elif isinstance(node.op, Reduce) and node.inputs[0].op.name == "multiply":
            found += [x for x in node.inputs[0].inputs if hint(x.size) >= _FEW_WEIGHTS]
    return [x for x in found if x.is_constant and x.dtype == FLOAT32 and suits_halves(x)]


def may_round_input(product: Value) -> bool:
    """Given halves for weights, matrix units take a photo as halves too."""
    op = product.op
    return isinstance(op, Conv) and product.inputs[0].shape[-1] <= 4 * op.groups


def suits_halves(weights: Value) -> bool:
    return _SMALLEST_PEAK <= magnitudes(weights).peak <= LARGEST_HALF


def _unfinished_sums(steps: list[Value]) -> set[Value]:
    """Sums and statistics are small, and may be far larger than what is made from them."""
    return {
        step
        for step in steps
        if isinstance(step.op, Fused)
        for anchor in step.op.anchors
        if anchor.op.name in ("sum", "prod") and same(anchor.size, step.size)
    }

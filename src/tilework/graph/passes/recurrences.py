"""Cuts a long recurrence into several launches, each of which starts where the last one ended."""

from tilework.core.capabilities import BURST_SECONDS, MAX_LOOP_ITERATIONS, Capabilities
from tilework.core.symbols import hint
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.recurrence import Recurrence, last_step
from tilework.graph.value import Value, apply

#: Where a work-group's items run side by side, there are at least so many. Each takes a vector of
#: so many columns of a product, and so many of its terms in one iteration.
LEAST_GROUP, LANES, UNROLLED_TERMS = 128, 4, 16
# One work-group is far from its compute unit's speed, however fast that is.
_MOST_TERMS = 2**28


def split_recurrences(graph: Graph, capabilities: Capabilities) -> Graph:
    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        assert isinstance(node.op, Recurrence)
        (sequence, start), steps = inputs, node.shape[0]
        most_bytes = capabilities.max_buffer_bytes
        count = _launches(node.op, steps, capabilities) if capabilities.limits_loops else 1
        # The steps of one launch must also fit a buffer.
        widest = max(hint(x.form.nbytes) for x in (node, sequence)) // hint(steps)
        while hint(steps) >= 2 * count and -(-hint(steps) // count) * widest > most_bytes:
            count *= 2
        if count == 1:
            return None
        parts: list[Value] = []
        for number in range(count):
            part = g.slice_axis(sequence, 0, steps * number // count, steps * (number + 1) // count)
            parts.append(apply(node.op, part, last_step(parts[-1]) if parts else start))
        return g.concat(parts, 0)

    return rewrite(graph, rule, Recurrence)


def _launches(op: Recurrence, steps: int, device: Capabilities) -> int:
    """A power of two, so that one plan serves many lengths."""
    group = min(LEAST_GROUP, device.max_group_size)
    iterations = 1 + sum(-(-x.shape[-1] // group) + 3 for x in op.stored if x not in op.products)
    for product in op.products:
        vectors = -(-product.shape[-1] // (LANES * group))
        iterations += 1 + vectors * (product.inputs[0].shape[-1] // UNROLLED_TERMS + 2)
    # The rows need no thought, because a launch of many groups is split by its grid.
    most_terms = min(int(BURST_SECONDS * device.operations_rate / 2) or _MOST_TERMS, _MOST_TERMS)
    most_steps = min(MAX_LOOP_ITERATIONS // iterations, max(most_terms // max(op.terms, 1), 2))
    count = 1
    while steps > count * most_steps:
        count *= 2
    return count

"""Attention for one query: a GPU's choices and their costs, and the merging of its splits."""

import itertools
import math
from collections.abc import Iterator
from functools import reduce

from tilework.core.capabilities import MAX_LOOP_ITERATIONS, Capabilities
from tilework.core.spec import Form
from tilework.core.symbols import hint
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import substitute
from tilework.graph.passes.attention import MAX_KEYS
from tilework.graph.value import Value
from tilework.kernels.attention.choice import QUAD, AttentionChoice
from tilework.kernels.family import Family, ceil_div, spill_factor, upper_bound
from tilework.kernels.map.family import MapFamily
from tilework.ops.contraction import Attention

_SPLITS = (1, 2, 4, 8, 16)
# In cycles: a wait for memory, and a second launch.
_LATENCY, _MERGING = 1500, 6000


def choices(anchor: Value, device: Capabilities) -> Iterator[AttentionChoice]:
    length, depth = anchor.inputs[1].shape[2:]
    quads = ceil_div(int(depth), QUAD), int(anchor.shape[3]) // QUAD
    sizes = device.group_sizes(32, serial=[])
    for vectors, rounds, size, splits in itertools.product((1, 2), (2, 4), sizes, _SPLITS):
        members = 1 << (max(quads) // vectors - 1).bit_length()
        if math.gcd(*quads) % vectors or members > size:
            continue
        lines = size // members
        local = 8 * rounds * (size + members) + 16 * vectors * size + 8 * lines
        iterations = ceil_div(upper_bound(length, MAX_KEYS), splits * lines * rounds) + 2
        if local <= device.local_memory_bytes and iterations * members < MAX_LOOP_ITERATIONS:
            yield AttentionChoice(QUAD, members, size, vectors, rounds, True, splits=splits)


def cost(choice: AttentionChoice, anchor: Value, length: int, device: Capabilities) -> float:
    """The cycles of the busiest compute unit."""
    lines, rounds, vectors = choice.group_size // choice.members, choice.rounds, choice.vectors
    groups = hint(anchor.shape[0] * anchor.shape[2]) * choice.splits
    items = ceil_div(groups, device.compute_units) * choice.group_size
    iterations = ceil_div(length, choice.splits * lines * rounds) + 1
    instructions = rounds * (20 * vectors + 25) + choice.members * (1 + rounds) + 30
    issued = (iterations * instructions + 2 * lines + 100) * items / 128
    waited = (iterations * _LATENCY + 20 * lines) * ceil_div(items, 1024)
    spills = spill_factor(rounds * (8 * vectors + 5) + 8 * vectors + 24, device)
    return (issued + waited + (_MERGING + 40 * choice.splits) * (choice.splits > 1)) * spills


def partial_form(anchor: Value, choice: AttentionChoice) -> Form:
    """Each split's weighted sums are followed by its peak and the total of its shares."""
    return Form((*anchor.shape[:3], choice.splits, anchor.shape[3] + QUAD), FLOAT32)


def merged(family: Family, partial: Value) -> Value:
    """The launch that weighs the splits by their peaks, and applies the rest of the step."""
    step, (anchor,) = family.step, family.step.anchors
    assert isinstance(anchor.op, Attention)
    width, splits = anchor.shape[3], range(partial.shape[3])

    def parts(first: int, end: int) -> list[Value]:
        channels = g.slice_axis(partial, 4, first, end)
        shape = (*anchor.shape[:3], end - first)
        return [g.reshape(g.slice_axis(channels, 3, i, i + 1), shape) for i in splits]

    peaks = parts(width, width + 1)
    level = reduce(g.maximum, peaks)
    factors = [g.elementwise("exp", peak - level) for peak in peaks]
    mixed, total = (
        reduce(Value.__add__, map(Value.__mul__, terms, factors))
        for terms in (parts(0, width), parts(width + 1, width + 2))
    )
    mean = g.where(total > 0, mixed / total, 0) if anchor.op.drops_nans else mixed / total
    root = substitute(step.root, {anchor: mean})
    return MapFamily(Fused(step.parameters, root), family.capabilities).build_default()

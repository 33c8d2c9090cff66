"""What a value asks of memory, and the halving that brings that down with the least traffic."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilework.core.symbols import hint
from tilework.graph.fused import is_anchor, widens_halves
from tilework.graph.graph import substitute
from tilework.graph.parts.boxes import is_read, parts_of
from tilework.graph.parts.halving import Partials, can_halve, halved, partials_of
from tilework.graph.recurrence import Recurrence
from tilework.graph.value import Value, ancestry, placeholder
from tilework.ops.growth import Overwrite
from tilework.ops.movement import Broadcast, Reshape

# Outer axes are preferred by this much each, so that neighbouring steps cut their tensors alike.
_AXIS_BIAS = 0.05


class Halves(NamedTuple):
    values: list[Value]
    axis: int


class Inner(NamedTuple):
    """One of a value's operators is computed apart."""

    node: Value
    partials: Partials


def held_bytes(constant: Value) -> int:
    """On the device, a constant is neither repeated nor widened."""
    while isinstance(constant.op, Broadcast):
        constant = constant.inputs[0]
    while isinstance(constant.op, Reshape) or widens_halves(constant):
        constant = constant.inputs[0]
    return constant.form.nbytes


def operators_of(root: Value) -> list[Value]:
    return [x for x in ancestry([root], _is_given) if not _is_given(x)]


def demands(root: Value) -> Iterator[tuple[Value, int]]:
    """What a step for `root` needs in one buffer each, and its bytes at the present sizes."""
    for x in ancestry([root], _is_given):
        if x is root or is_read(x) or is_anchor(x) or isinstance(x.op, Recurrence | Overwrite):
            yield x, hint(x.form.nbytes)
        elif x.is_constant:
            yield x, held_bytes(x)


def excess(root: Value, most_bytes: int) -> int:
    return sum(nbytes for _, nbytes in demands(root) if nbytes > most_bytes)


def best_way(root: Value, most_bytes: int) -> Halves | Inner | None:
    """`None` if no halving makes anything smaller that is too large."""

    def helps(values: list[Value], original: Value) -> bool:
        return min(excess(x, most_bytes) for x in values) < excess(original, most_bytes)

    def cost(values: list[Value]) -> float:
        # What is still too large counts for more, and so does what is copied from many parts.
        return sum(
            nbytes * max(nbytes / most_bytes, 1) * (1 + math.log2(len(parts_of(x))))
            for value in values
            for x, nbytes in demands(value)
        )

    ways: list[tuple[float, Halves | Inner]] = []
    for axis, size in enumerate(root.shape):
        if can_halve(size) and helps(values := halved(root, axis), root):
            ways.append((cost(values) * (1 + _AXIS_BIAS * len(ways)), Halves(values, axis)))
    for node in operators_of(root):
        for number, partials in enumerate(partials_of(node)):
            if helps(partials.values, node):
                rest = substitute(root, {node: placeholder(node.form)})
                total = cost([*partials.values, rest]) * (1 + _AXIS_BIAS * number)
                ways.append((total, Inner(node, partials)))
    return min(ways, key=lambda way: way[0])[1] if ways else None


def _is_given(x: Value) -> bool:
    return x.is_constant or is_read(x)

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
# Weights of over this share of a buffer are worth so many times the traffic to keep whole.
_SMALL_SHARE, _WEIGHTS_BIAS = 64, 4


class Halves(NamedTuple):
    values: list[Value]
    axis: int


class Inner(NamedTuple):
    """One of a value's operators is computed apart."""

    node: Value
    partials: Partials


class _Option(NamedTuple):
    way: Halves | Inner
    #: All that is then to be computed.
    values: list[Value]
    #: The length of the axis that is halved, and how many others lie outside it.
    length: int
    order: int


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
    """`None` if no halving makes anything smaller that is too large.

    A model's plans share the weights that they cut alike. So those that are too large are halved
    first, along their longest axes, and the others are best left whole.
    """
    weights = [x for x in _constants([root]) if held_bytes(x) > most_bytes // _SMALL_SHARE]

    def rank(option: _Option) -> tuple[int, float]:
        kept = {x.digest for x in _constants(option.values)}
        changed = [x for x in weights if x.digest not in kept]
        is_due = any(held_bytes(x) > most_bytes for x in changed)
        # What is still too large counts for more, and so does what is copied from many parts.
        traffic = sum(
            nbytes * max(nbytes / most_bytes, 1) * (1 + math.log2(len(parts_of(x))))
            for value in option.values
            for x, nbytes in demands(value)
        )
        bias = (1 + _AXIS_BIAS * option.order) * (_WEIGHTS_BIAS if changed else 1)
        return -option.length * is_due, traffic * bias

    best = min(_options(root, most_bytes), key=rank, default=None)
    return best and best.way


def _options(root: Value, most_bytes: int) -> Iterator[_Option]:
    def helps(values: list[Value], original: Value) -> bool:
        return min(excess(x, most_bytes) for x in values) < excess(original, most_bytes)

    axes = [axis for axis, size in enumerate(root.shape) if can_halve(size)]
    for order, axis in enumerate(axes):
        if helps(values := halved(root, axis), root):
            yield _Option(Halves(values, axis), values, root.shape[axis], order)
    for node in operators_of(root):
        for order, partials in enumerate(partials_of(node)):
            if helps(partials.values, node):
                values = [*partials.values, substitute(root, {node: placeholder(node.form)})]
                yield _Option(Inner(node, partials), values, partials.length, order)


def _constants(values: list[Value]) -> list[Value]:
    return [x for x in ancestry(values, _is_given) if x.is_constant]


def _is_given(x: Value) -> bool:
    return x.is_constant or is_read(x)

"""Keeps every kernel small enough to compile: a compiler's time and memory outgrow its input."""

from contextlib import suppress
from typing import NamedTuple

from tilework.core.errors import DeviceError
from tilework.graph.fused import Fused
from tilework.graph.graph import substitute
from tilework.graph.passes.regions import is_free
from tilework.graph.value import Value, ancestry, placeholder
from tilework.kernels.catalogue import family_of
from tilework.kernels.codegen.signature import Kernel
from tilework.kernels.family import Choice, Family
from tilework.kernels.size import code_size

#: The largest `code_size` of a kernel. CPU drivers compile that much in a few seconds.
MAX_CODE = 16384


class Bounded(NamedTuple):
    #: The choice that was asked for, or the one that took its place.
    choice: Choice
    launches: Value


def bounded(family: Family, choice: Choice) -> Bounded:
    """Builds a choice. If that is too much code, the best one that unrolls less takes its place.

    Where even the least is too much, the step is computed in two parts.
    """
    while largest_kernel(launches := family.build(choice)) > MAX_CODE:
        limit = family.unrolled(choice)
        smaller = [x for x in family.space() if family.unrolled(x) < limit]
        if not smaller:
            return Bounded(choice, _in_parts(family, launches))
        choice = min(smaller, key=family.cost)
    return Bounded(choice, launches)


def largest_kernel(launches: Value) -> int:
    nodes = ancestry([launches], lambda value: value.is_constant)
    return max(code_size(node.op.text) for node in nodes if isinstance(node.op, Kernel))


def _in_parts(family: Family, whole: Value) -> Value:
    """`whole` stays only if no value inside the step can be stored."""

    def build(root: Value) -> Value:
        part = family_of(Fused(family.step.parameters, root), family.capabilities)
        return bounded(part, part.default()).launches

    for cut in _cuts(family.step):
        # The second part may have no buffer to spare for the first one's result.
        with suppress(DeviceError):
            family_of(_after(family.step, cut), family.capabilities).build_default()
            return build(substitute(family.step.root, {cut: build(cut)}))
    return whole


def _cuts(step: Fused) -> list[Value]:
    """The values that could be stored. The best repeat no loop, and halve the step."""
    largest = max(value.size for value in (step.root, *step.parameters))
    ranks = {}
    for node in step.nodes:
        if node is step.root or isinstance(node.op, Kernel) or is_free(node) or node.size > largest:
            continue
        first, second = Fused(step.parameters, node), _after(step, node)
        # A family gives its one anchor's elements, or else those of the whole step.
        if [x.size for x in first.anchors] in ([], [node.size]) or node.size == step.root.size:
            loops = len(first.anchors) + len(second.anchors)
            ranks[node] = loops, max(len(first.nodes), len(second.nodes))
    return sorted(ranks, key=ranks.__getitem__)


def _after(step: Fused, cut: Value) -> Fused:
    stored = placeholder(cut.form)
    return Fused((*step.parameters, stored), substitute(step.root, {cut: stored}))

"""Keeps the roundings in a chain of float sums, which may be what the chain is there for.

`(x + k) - k` rounds to the grid of a large `k`, and `(a + b) - a` finds what a sum has lost.
"""

import itertools
from dataclasses import dataclass
from functools import partial

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint
from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.folding import cancel, is_huge
from tilework.graph.value import Value, apply
from tilework.ops.elementwise import Convert, Elementwise
from tilework.ops.movement import Broadcast, Reshape, Slice, Transpose

_SUMS = ("add", "subtract")
# A sum that is added to itself has twice the terms, so only its latest are looked at.
_LATEST_TERMS = 16


@dataclass(frozen=True)
class Rounded(Elementwise):
    """An exact function under the plain one's name, so that a step keeps its tuned choice."""

    @property
    def name(self) -> str:
        return self.function.removesuffix("_exactly")


def keep_roundings(graph: Graph, capabilities: Capabilities) -> Graph:
    """Takes a graph of steps, and hides from the driver's compiler the sums that it could spoil."""
    regroups = "ordered_sums" not in capabilities.features

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        assert isinstance(node.op, Fused)
        fragile = _fragile_sums(node.op, regroups)
        if not fragile:
            return None
        body = Graph(node.op.parameters, (node.op.root,))
        (root,) = rewrite(body, partial(_rounded, fragile), Elementwise).outputs
        return apply(Fused(node.op.parameters, root), *inputs)

    return rewrite(graph, rule, Fused)


def _rounded(fragile: set[Value], node: Value, inputs: tuple[Value, ...]) -> Value | None:
    return apply(Rounded(f"{node.op.name}_exactly"), *inputs) if node in fragile else None


def _fragile_sums(step: Fused, regroups: bool) -> set[Value]:
    terms: dict[Value, list[Value]] = {}
    kept: set[Value] = set()
    for node in filter(_is_sum, step.nodes):
        sources = list(map(_behind_signs_and_moves, node.inputs))
        inner = [x for x in sources if x in terms]
        found = [term for x in sources for term in terms.get(x, [x])]
        terms[node] = found[-_LATEST_TERMS:]
        # Any compiler may fuse a product into one of its sums and round it for the other.
        products = [x for x in found if x.op.name == "multiply" and not x.is_constant]
        if inner and (_repeats(products) or (regroups and not _is_plain(node, inner, found))):
            kept.update([node, *inner])
    return kept


def _is_sum(node: Value) -> bool:
    return node.op.name in _SUMS and node.dtype in (FLOAT32, FLOAT16)


def _is_plain(node: Value, inner: list[Value], terms: list[Value]) -> bool:
    """Residuals, one bias and small numbers that do not cancel, as in a hard swish."""
    sources = [x for total in (node, *inner) for x in total.inputs]
    if any(x.op.name in ("subtract", "negative") for x in (node, *inner, *sources)):
        return False
    constants = [x for x in terms if x.is_constant]
    # A compiler gathers the terms that many elements share.
    shared = [x for x in terms if hint(x.size) < hint(node.size) and not x.is_constant]
    if _repeats(terms) or (shared and len(shared + constants) > 1):
        return False
    if sum(x.size > 1 for x in constants) > 1 or any(map(is_huge, constants)):
        return False
    pairs = itertools.combinations([g.convert(x, FLOAT32) for x in constants], 2)
    return not any(itertools.starmap(cancel, pairs))


def _repeats(terms: list[Value]) -> bool:
    return len(set(terms)) < len(terms)


def _behind_signs_and_moves(x: Value) -> Value:
    while not x.is_constant and (
        isinstance(x.op, Reshape | Transpose | Slice | Broadcast)
        or x.op.name == "negative"
        or (isinstance(x.op, Convert) and x.inputs[0].dtype in (FLOAT32, FLOAT16))
    ):
        x = x.inputs[0]
    return x

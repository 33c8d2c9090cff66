"""Decides which values are stored. All the others are computed inside the steps that read them."""

from collections import defaultdict
from collections.abc import Hashable
from typing import NamedTuple

from tilework.core.symbols import hint
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_reshapes, behind_views, table_of
from tilework.graph.graph import Graph, rewrite, substitute
from tilework.graph.passes.regions import (
    MAX_OPERATORS,
    MAX_SOURCES,
    Sources,
    behind_free,
    find_regions,
    is_free,
    keeps_position,
    sources_of,
)
from tilework.graph.recurrence import Recurrence
from tilework.graph.value import Value, ancestry, apply, layer, placeholder
from tilework.ops.base import Host, Input
from tilework.ops.contraction import Contraction
from tilework.ops.elementwise import Convert, Where
from tilework.ops.growth import Overwrite
from tilework.ops.movement import (
    Broadcast,
    Concat,
    Movement,
    Pad,
    Reorder,
    Reshape,
    Sample,
    Take,
    Windows,
)
from tilework.ops.reduction import Reduce

#: For each value of a region, the region's last.
Regions = dict[Value, Value]

_MOST_MOVES = 6


class _Use(NamedTuple):
    """How a step reads a value."""

    #: Equal for reads of the same elements at the same moment of the same step.
    path: int
    #: Elements are read more than once, so computing them in place would repeat the work.
    repeats: bool = False
    #: By a contraction, whose loaders read only memory.
    multiplied: bool = False
    #: Through this many moves, each of which makes the index longer.
    moves: int = 0


def split_wide_concats(graph: Graph, most_sources: int) -> Graph:
    """Joins no more parts at once than a launch has buffers for."""

    def joined(parts: list[Value], axis: int) -> Value:
        if len(sources_of(parts)) <= most_sources and len(parts) <= 2 * most_sources:
            return g.concat(parts, axis)
        share = -(-len(parts) // most_sources)
        return g.concat(
            [joined(parts[i : i + share], axis) for i in range(0, len(parts), share)], axis
        )

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        assert isinstance(node.op, Concat)
        return joined(list(inputs), node.op.axis)

    return rewrite(graph, rule, Concat)


def fuse(graph: Graph, most_sources: int = MAX_SOURCES) -> Graph:
    nodes = graph.nodes()
    hosts = [node for node in nodes if isinstance(node.op, Host)]
    seen_by_host = [*graph.outputs, *hosts, *(x for node in hosts for x in node.inputs)]
    kept = set(map(behind_reshapes, seen_by_host))
    kept |= {node for node in nodes if isinstance(node.op, Recurrence)}
    regions = find_regions(graph, kept, most_sources)
    kept |= {region[-1] for region in regions}
    bound = {node: region[-1] for region in regions for node in region}
    shared = {value for value, readers in graph.readers().items() if len(readers) > 1}
    while True:
        stored = _stored(nodes, kept, bound, shared) | set(graph.inputs)
        roots = (root for root in nodes if root in stored)
        cuts = {cut for root in roots for cut in _cuts(root, stored, bound, most_sources)}
        if not cuts:
            return _steps(graph, stored)
        kept |= cuts


def _stored(nodes: list[Value], kept: set[Value], bound: Regions, shared: set[Value]) -> set[Value]:
    uses: dict[Value, set[_Use]] = defaultdict(set)
    paths: dict[Hashable, int] = {}
    stored = set()

    def stays_inside(node: Value) -> bool:
        if node in bound or isinstance(node.op, Reshape | Reorder):
            return True
        if any(use.moves >= _MOST_MOVES for use in uses[node]) and _moves_without_growing(node):
            return False
        if any(use.multiplied for use in uses[node]):
            base = behind_views(node)
            in_memory = base in kept or base in shared or base.is_constant or not base.inputs
            return base is not node and in_memory
        return is_free(node) or (len(uses[node]) == 1 and not next(iter(uses[node])).repeats)

    for node in reversed(nodes):
        if node in kept or not stays_inside(node):
            stored.add(node)
            uses[node] = {_Use(paths.setdefault(node, len(paths)))}
        elif node in bound:
            uses[node] = {_Use(paths[bound[node]])}
        # A step that rewrites whole rows computes their elements again in each of its passes.
        is_pass = node in bound and isinstance(node.op, Reduce) and _grows(node, bound[node])
        for source in node.inputs:
            for use in uses[node]:
                if not (is_pass or keeps_position(node, source)):
                    is_placed = isinstance(node.op, Pad | Concat | Overwrite) or _is_sampled_at(
                        node, source
                    )
                    # Samples may fall on one pixel any number of times.
                    is_sampled = isinstance(node.op, Sample)
                    grows = (is_sampled or _grows(source, node)) and not is_placed
                    use = _Use(
                        paths.setdefault((use.path, node, source), len(paths)),
                        use.repeats or grows,
                        use.multiplied or isinstance(node.op, Contraction),
                        use.moves + isinstance(node.op, Movement),
                    )
                uses[source].add(use)
    return stored


def _is_sampled_at(node: Value, source: Value) -> bool:
    """Whether `source` has indices that are better computed beside the reads than stored."""
    if not isinstance(node.op, Take) or source is not node.inputs[1]:
        return False
    return isinstance(node.op, Sample) or (
        node.op.axis < node.ndim - source.ndim and _wraps(source)
    )


def _wraps(indices: Value) -> bool:
    """Whether they are an input's, such as tokens, with the negative ones counted from the end."""
    if not isinstance(indices.op, Where):
        return False
    *changes, given = indices.inputs
    is_direct = all(x is given or x.is_constant for change in changes for x in change.inputs)
    return is_direct and all(isinstance(x.op, Input | Convert | Reshape) for x in ancestry([given]))


def _grows(source: Value, result: Value) -> bool:
    return hint(source.size) < hint(result.size)


def _moves_without_growing(node: Value) -> bool:
    return isinstance(node.op, Movement) and not isinstance(node.op, Broadcast | Windows)


def _body(root: Value, stored: set[Value]) -> tuple[list[Value], list[Value]]:
    """The operators of the step that makes `root`, and the stored values that they read."""

    def is_leaf(value: Value) -> bool:
        return value.is_constant or (value in stored and value is not root)

    order = ancestry([root], is_leaf)
    leaves = [value for value in order if is_leaf(value) and not value.is_constant]
    return [value for value in order if not is_leaf(value)], leaves


def _cuts(root: Value, stored: set[Value], bound: Regions, most_sources: int) -> set[Value]:
    """Further values to store, so that a step keeps within its buffers and its length.

    What a family binds besides is not known here: `kernels/bound.py` splits what still exceeds.
    """
    if isinstance(root.op, Host):
        return set()
    cuts: set[Value] = set()
    needs: dict[Value, tuple[Sources, frozenset[Value]]] = {}

    def measure(node: Value) -> None:
        sources: Sources = frozenset()
        operators = frozenset([node])
        for x in node.inputs:
            if x in needs and x not in cuts:
                sources, operators = sources | needs[x][0], operators | needs[x][1]
            else:
                is_packed = x.is_constant and table_of(node) is None
                sources |= sources_of([x]) if is_packed else {x}
        needs[node] = sources, operators

    def fits(node: Value) -> bool:
        return len(needs[node][0]) <= most_sources and len(needs[node][1]) <= MAX_OPERATORS

    def worth_storing(node: Value) -> tuple[bool, int, int]:
        return len(needs[node][0]) > 1, -hint(node.size), len(needs[node][1])

    body = _body(root, stored)[0]
    for position, node in enumerate(body):
        measure(node)
        while not fits(node):
            inside = [x for x in body[: position + 1] if x in needs[node][1]]
            edges = (behind_free(x) for y in inside if y is node or y in bound for x in y.inputs)
            options = [x for x in edges if x in needs[node][1] and x not in bound]
            if not options:
                break
            cuts.add(max(options, key=worth_storing))
            for changed in inside:
                measure(changed)
    return cuts


def _steps(graph: Graph, stored: set[Value]) -> Graph:
    made: dict[Value, Value] = {value: value for value in graph.inputs}

    def result(value: Value) -> Value:
        return value if value.is_constant else g.reshape(made[behind_reshapes(value)], value.shape)

    for root in graph.nodes():
        if root not in stored:
            continue
        if isinstance(root.op, Host):
            with layer(*root.layers):
                made[root] = apply(root.op, *map(result, root.inputs))
            continue
        body, leaves = _body(root, stored)
        parameters = {leaf: placeholder(leaf.form) for leaf in leaves}
        step = Fused(tuple(parameters.values()), substitute(root, parameters))
        with layer(*dict.fromkeys(name for node in body for name in node.layers)):
            made[root] = apply(step, *(made[leaf] for leaf in leaves))
    # A constant output is written by a step of its own, so that it too can stay on the device.
    outputs = (
        apply(Fused((), value)) if value.is_constant else result(value) for value in graph.outputs
    )
    return Graph(graph.inputs, tuple(outputs))

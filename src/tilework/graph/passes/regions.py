"""Finds the element-wise work that each contraction and reduction takes as its epilogue."""

import heapq
import math
from collections import Counter
from collections.abc import Hashable, Iterable

from tilework.core.capabilities import MAX_BUFFERS
from tilework.core.symbols import hint, same
from tilework.graph.fused import is_anchor
from tilework.graph.graph import Graph
from tilework.graph.value import Value
from tilework.ops.contraction import Contraction
from tilework.ops.elementwise import Bitcast, Convert, Pointwise, Store, fills
from tilework.ops.movement import (
    Broadcast,
    Pad,
    Reorder,
    Reshape,
    Sample,
    Slice,
    Take,
    Transpose,
    Windows,
)
from tilework.ops.reduction import Reduce
from tilework.ops.sizes import Iota

#: The buffers that a step may read on any device. Its constants share one, which `None` stands for.
MAX_SOURCES = MAX_BUFFERS - 1
#: The most operators in a step: longer kernels compile slowly and run out of registers.
MAX_OPERATORS = 100
#: The longest row that one group of work-items normalises alone.
MAX_ROW = 8192

Sources = frozenset[Hashable]


def is_free(node: Value) -> bool:
    """Whether an operator is cheaper to repeat in each reader than to store."""
    if isinstance(node.op, Convert):
        return node.dtype.itemsize >= node.inputs[0].dtype.itemsize and not isinstance(
            node.op, Store
        )
    if isinstance(node.op, Pad):
        return node.inputs[1].is_constant
    moves = Reshape | Transpose | Slice | Broadcast | Windows | Reorder
    return isinstance(node.op, Bitcast | Iota | moves)


def keeps_position(node: Value, source: Value) -> bool:
    """Whether each element of `node` needs just the element of `source` at the same place."""
    if isinstance(node.op, Sample):
        return source is not node.inputs[0] and same(source.shape, node.shape)
    if isinstance(node.op, Take):
        return node.inputs[0].ndim == 1 and source is not node.inputs[0]
    if isinstance(node.op, Pointwise):
        return fills(source.shape, node.shape)
    return isinstance(node.op, Reshape)


def keeps_shape(node: Value, source: Value) -> bool:
    """Whether an element-wise `node` has the shape of this one of its inputs."""
    return source.ndim == node.ndim and source.shape == node.shape


def behind_free(value: Value) -> Value:
    while not value.is_constant and is_free(value):
        value = value.inputs[0]
    return value


def sources_of(values: Iterable[Value]) -> Sources:
    """The buffers that reading these values takes, if each is stored. Scalars are arguments."""
    found = map(behind_free, values)
    return frozenset(None if x.is_constant else x for x in found if not x.is_constant or x.size > 1)


def find_regions(graph: Graph, kept: set[Value], most_sources: int) -> list[list[Value]]:
    """Each region starts with an anchor, and only its last value is read outside it.

    `kept` are the values that must be in memory.
    """
    finder = _Finder(graph, kept, most_sources)
    anchors = [node for node in finder.order if is_anchor(node)]
    rows = [finder.claim(anchor, whole_rows=True) for anchor in anchors if _reduces_rows(anchor)]
    # Where two anchors meet, the later takes the sum: the other's result is ready by then.
    epilogues = [finder.claim(anchor, whole_rows=False) for anchor in reversed(anchors)]
    return [region for region in rows + epilogues if region]


def _reduces_rows(node: Value) -> bool:
    if not isinstance(node.op, Reduce) or node.op.gives_index or not node.op.axes:
        return False
    trailing = node.op.axes == tuple(range(node.op.axes[0], node.ndim))
    return trailing and 1 < hint(_terms(node)) <= MAX_ROW


def _terms(reduction: Value) -> int:
    assert isinstance(reduction.op, Reduce)
    return math.prod(reduction.inputs[0].shape[axis] for axis in reduction.op.axes)


class _Finder:
    def __init__(self, graph: Graph, kept: set[Value], most_sources: int) -> None:
        self.order = graph.nodes()
        self._rank = {node: rank for rank, node in enumerate(self.order)}
        self._readers = graph.readers()
        self._kept, self._most_sources = kept, most_sources
        self._claimed: set[Value] = set()

    def claim(self, anchor: Value, *, whole_rows: bool) -> list[Value]:
        """With `whole_rows`, the region goes on to the rows themselves, as a softmax does."""
        if anchor in self._claimed:
            return []
        region = self._grow(anchor, whole_rows)
        # The guard on an open row is made only where the row is in fact fused.
        if region and whole_rows and not 1 < _terms(anchor) <= MAX_ROW:
            return []
        self._claimed.update(region)
        return region

    def _grow(self, anchor: Value, whole_rows: bool) -> list[Value]:
        members: dict[Value, None] = {}
        sources = _anchor_sources(anchor)
        unread: Counter[Value] = Counter()
        waiting, length = [self._rank[anchor]], 0
        while waiting and len(members) < MAX_OPERATORS:
            node = self.order[heapq.heappop(waiting)]
            if node in members:
                continue
            inner = [x for x in node.inputs if x in members]
            if node is not anchor:
                sources |= sources_of(x for x in node.inputs if x not in members)
                fits = _stays_in_rows(node, anchor, inner) if whole_rows else _follows(node, inner)
                if node in self._claimed or len(sources) > self._most_sources or not fits:
                    break
            unread -= Counter(inner)
            members[node] = None
            if not unread and self._may_end(node, anchor, whole_rows):
                length = len(members)
            if node in self._kept:
                break
            unread[node] = len(self._readers[node])
            for reader in self._readers[node]:
                if reader is None:
                    return list(members)[:length]
                heapq.heappush(waiting, self._rank[reader])
        return list(members)[:length]

    def _may_end(self, node: Value, anchor: Value, whole_rows: bool) -> bool:
        if whole_rows and not same(node.shape, anchor.inputs[0].shape):
            return False
        readers = (reader for reader in self._readers[node] if reader is not None)
        multiplied = any(isinstance(reader.op, Contraction) for reader in readers)
        needed = node in self._kept or (multiplied and not isinstance(node.op, Reshape))
        return needed or not is_free(node)


def _anchor_sources(anchor: Value) -> Sources:
    source = behind_free(anchor.inputs[0])
    # The terms of a matrix-vector product must never be stored.
    if isinstance(anchor.op, Reduce) and source.op.name == "multiply" and not source.is_constant:
        return sources_of(source.inputs)
    return sources_of(anchor.inputs)


def _follows(node: Value, inner: list[Value]) -> bool:
    return all(keeps_position(node, source) for source in inner)


def _stays_in_rows(node: Value, anchor: Value, inner: list[Value]) -> bool:
    rows = anchor.inputs[0].shape
    if isinstance(node.op, Reduce):
        is_alike = same((node.inputs[0].shape, node.shape), (rows, anchor.shape))
        return is_alike and _reduces_rows(node)
    computes = isinstance(node.op, Pointwise) or _follows(node, inner)
    return computes and (same(node.shape, rows) or same(node.shape, anchor.shape))

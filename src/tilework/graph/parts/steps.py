"""Replaces each step that has too large a tensor by steps for its parts.

A step is halved until all that it reads and writes fits. Its result is then `Joined` from the
parts, and each later step reads just the boxes that it needs. A box that spans several parts, as a
convolution's does, is first copied into a tensor of its own.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from tilework.core.capabilities import MAX_INDEX, Capabilities
from tilework.core.errors import DeviceError
from tilework.core.spec import Form
from tilework.core.symbols import has_open_sizes, hint
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_reshapes
from tilework.graph.graph import Graph, substitute
from tilework.graph.parts.boxes import (
    Joined,
    boxes_of,
    in_slabs,
    is_read,
    is_stored,
    joined,
    parts_of,
)
from tilework.graph.parts.choosing import (
    Halves,
    best_way,
    demands,
    excess,
    held_bytes,
    operators_of,
)
from tilework.graph.parts.cutting import cut, narrowed
from tilework.graph.parts.hosting import OnSlabs
from tilework.graph.parts.reshapes import spreads_parts
from tilework.graph.passes import Lowered
from tilework.graph.passes.fusion import fuse, split_wide_concats
from tilework.graph.value import Value, ancestry, at_run_time, layer, placeholder
from tilework.ops.base import Host, Input
from tilework.ops.movement import Reshape

#: Of one step. Planning takes some milliseconds for each.
MAX_PARTS = 1024


class OpenSizeError(Exception):
    """The parts would depend on a size that is open."""


class Parted(NamedTuple):
    """An input or output in slabs has its first in its own place, and the others after the rest."""

    lowered: Lowered
    #: The outputs that are in slabs, by their positions.
    wholes: Mapping[int, Form]


def in_parts(lowered: Lowered, device: Capabilities, most_bytes: int) -> Parted:
    """No step has a tensor of over `most_bytes`, unless it fits the device and cannot be split."""
    graph, refusals = lowered
    tensors = (*graph.inputs, *graph.nodes())
    if not any(_is_affected(x, most_bytes) for x in tensors):
        return Parted(lowered, {})
    for x in tensors:
        if hint(x.size) > MAX_INDEX:
            raise DeviceError(f"a tensor of {x.form} has more elements than 32-bit indices reach")
        if hint(x.form.nbytes) > most_bytes and has_open_sizes(x.shape):
            raise OpenSizeError
    splitter, limit = _Splitter(device, most_bytes), device.max_buffer_bytes
    given = [in_slabs(x.form, limit) if x.form.nbytes > limit else x for x in graph.inputs]
    outputs = splitter.results(graph, given)
    results = [list(map(splitter.tensor, splitter.slabs(x))) for x in outputs]
    count = len(results) - len(refusals)
    parted = Graph(
        _in_order(list(map(parts_of, given))),
        (*_in_order(results[:count]), *_in_order(results[count:])),
    )
    wholes = {i: x.form for i, x in enumerate(outputs) if len(results[i]) > 1}
    return Parted(Lowered(parted, refusals), wholes)


def _in_order(slabs: list[list[Value]]) -> tuple[Value, ...]:
    return (*(parts[0] for parts in slabs), *(x for parts in slabs for x in parts[1:]))


def _is_affected(x: Value, most_bytes: int) -> bool:
    if hint(x.form.nbytes) > most_bytes:
        return True
    operands = (y for node in x.op.nodes for y in node.inputs) if isinstance(x.op, Fused) else ()
    return any(
        y.is_constant and most_bytes < y.size * 8 and most_bytes < held_bytes(y) for y in operands
    )


class _Splitter:
    """It works on small graphs of operators, whose inputs stand for the results of its steps."""

    def __init__(self, device: Capabilities, most_bytes: int) -> None:
        self._limit, self._most = device.max_buffer_bytes, most_bytes
        self._sources = device.max_buffers - 1
        self._steps: dict[Value, Value] = {}
        self._copies: dict[Value, Value] = {}
        #: Of the step that is being split.
        self._is_watched, self._count = False, 0

    def results(self, graph: Graph, given: list[Value]) -> list[Value]:
        """The outputs of a graph of steps, for these inputs."""
        made = dict(zip(graph.inputs, given, strict=True))
        for node in graph.nodes():
            sources = [made.get(x, x) for x in node.inputs]
            with layer(*node.layers):
                if isinstance(node.op, Reshape):
                    made[node] = g.reshape(sources[0], node.shape)
                elif isinstance(node.op, Host):
                    made[node] = self._on_host(node.op, sources)
                else:
                    assert isinstance(node.op, Fused)
                    self._is_watched, self._count = node.op.is_watched, 0
                    splits = any(_is_affected(x, self._most) for x in (node, *sources))
                    made[node] = self._step(node.op, sources, splits)
        return [made[x] for x in graph.outputs]

    def slabs(self, x: Value) -> list[Value]:
        """`x` in memory, as a caller or the host takes it."""
        if x.is_constant:
            return [x]
        with layer(*behind_reshapes(x).layers):
            if hint(x.form.nbytes) <= self._limit:
                return [self._stored(x)]
            return [self._stored(cut(x, box)) for box in boxes_of(in_slabs(x.form, self._limit))]

    def tensor(self, x: Value) -> Value:
        """What a stored value stands for."""
        step = self._steps.get(behind_reshapes(x))
        return x if step is None else g.reshape(step, x.shape)

    def _standing_for(self, op: Fused | Host, sources: list[Value]) -> Value:
        step = at_run_time(op, *map(self.tensor, sources))
        self._steps[value := placeholder(step.form)] = step
        return value

    def _on_host(self, op: Host, sources: list[Value]) -> Value:
        slabs = list(map(self.slabs, sources))
        if hint(op.form.nbytes) <= self._limit and all(len(x) == 1 for x in slabs):
            return self._standing_for(op, [x for (x,) in slabs])
        if has_open_sizes((op.form, *(x.shape for x in sources))):
            raise OpenSizeError
        result = in_slabs(op.form, self._limit)
        operands = tuple((x.shape, len(parts)) for x, parts in zip(sources, slabs, strict=True))
        parts = {}
        for part, box in zip(parts_of(result), boxes_of(result), strict=True):
            host = Host(op.label, OnSlabs(op.function, operands, op.form.shape, box), part.form)
            parts[part] = self._standing_for(host, [x for each in slabs for x in each])
        return substitute(result, parts)

    def _step(self, step: Fused, sources: list[Value], splits: bool) -> Value:
        large = [x for x in sources if hint(x.form.nbytes) > self._most]
        # The statistics of a large tensor's rows stay in parts, so that it is never all alive.
        cuts = [x.op for x in large if isinstance(x.op, Joined)]
        sources = [x if x in large or x.op in cuts else self._stored(x) for x in sources]
        if not splits and all(map(is_stored, sources)):
            return self._standing_for(step, sources)
        root = substitute(step.root, dict(zip(step.parameters, sources, strict=True)))
        regrouped = filter(spreads_parts, operators_of(root))
        root = substitute(root, {x: self._computed(narrowed(x)) for x in regrouped})
        return self._computed(narrowed(root))

    def _computed(self, root: Value) -> Value:
        """`root` as parts that are in memory."""
        if is_read(root):
            return root
        if not excess(root, self._most):
            return self._fused(root, self._most)
        if (way := best_way(root, self._most)) is None:
            return self._without_halving(root)
        self._count += 1
        if self._count >= MAX_PARTS:
            raise DeviceError(self._refusal(root, f"would take over {MAX_PARTS} parts"))
        if isinstance(way, Halves):
            return joined(list(map(self._computed, way.values)), way.axis)
        values, combine, _ = way.partials
        return self._computed(substitute(root, {way.node: combine(*map(self._computed, values))}))

    def _without_halving(self, root: Value) -> Value:
        """An operator that cannot be halved may still have operands that can."""
        operands = (x for x in root.inputs if not (x.is_constant or is_read(x)))
        if apart := {x: self._computed(x) for x in operands if excess(x, self._most)}:
            return self._computed(substitute(root, apart))
        if any(has_open_sizes(x.shape) for x, _ in demands(root)):
            raise OpenSizeError
        if excess(root, self._limit):
            raise DeviceError(self._refusal(root, "cannot be computed in parts"))
        return self._fused(root, self._limit)

    def _refusal(self, root: Value, reason: str) -> str:
        largest, _ = max(demands(root), key=lambda demand: demand[1])
        return (
            f"a tensor of {largest.form} exceeds the device's largest buffer, "
            f"{self._limit} bytes, and its {root.op.name} {reason}"
        )

    def _fused(self, root: Value, most_bytes: int) -> Value:
        """The steps for a value whose demands all fit."""
        spanning = (x for x, _ in demands(root) if isinstance(x.op, Joined))
        root = substitute(root, {x: self._stored(x) for x in spanning})
        return self._emitted(root, self._is_watched, most_bytes)

    def _stored(self, x: Value) -> Value:
        """Copies what only moves its parts into one buffer."""
        if not is_stored(x) and x not in self._copies:
            self._copies[x] = self._emitted(x, False, self._limit)
        return self._copies.get(x, x)

    def _emitted(self, root: Value, is_watched: bool, most_bytes: int) -> Value:
        """Fusion may store a value that is too large, which is then split in its turn."""
        values = ancestry([root], lambda x: x.is_constant)
        graph = Graph(tuple(x for x in values if isinstance(x.op, Input)), (root,))
        graph = fuse(split_wide_concats(graph, self._sources), self._sources)
        made: dict[Value, Value] = {}
        for node in graph.nodes():
            sources = [made.get(x, x) for x in node.inputs]
            if isinstance(node.op, Fused):
                step = replace(node.op, is_watched=is_watched)
                made[node] = self._step(step, sources, hint(node.form.nbytes) > most_bytes)
            else:
                made[node] = g.reshape(sources[0], node.shape)
        (result,) = (made.get(x, x) for x in graph.outputs)
        return result if is_read(result) else self._computed(narrowed(result))

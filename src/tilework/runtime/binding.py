"""Where a plan's tensors lie on the device, and which launches have been told so."""

import operator
import weakref
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Launch, Region
from tilework.core.capabilities import ALIGNMENT
from tilework.core.expressions import compiled
from tilework.core.types import Array
from tilework.runtime.plan import Plan
from tilework.runtime.resident import Allocation, Binder, padded, pool_of
from tilework.runtime.sizing import distinct_sizes
from tilework.runtime.status import ROOM_BYTES
from tilework.runtime.workspace import Workspace

# A tensor of open size gets room to grow, so that most new sizes move nothing.
_HEADROOM, _MOST_HEADROOM_BYTES = 0.5, 16 << 20
# Inputs up to this size share a block, which one copy fills.
SMALL_BYTES = 64 << 10
_IS_POOLED = operator.attrgetter("is_pooled")


class _Staged(NamedTuple):
    """The one copy of the small inputs, if there are any, and each one's place in it."""

    region: Region | None
    content: Array
    places: dict[int, Array]


class Bindings:
    """The caller holds the device.

    Each mark is cleared before its bindings change, and set once they are all made, so an
    exception at any point costs only their being made again.
    """

    def __init__(self, workspace: Workspace, plan: Plan, launches: Sequence[Launch]) -> None:
        self._workspace, self._plan = workspace, plan
        self._weights = workspace.weights(plan.weights.values())
        results = (*plan.outputs, *(tensor for tensor, _ in plan.checks))
        #: The inputs and the results, which may lie in memory of the caller's.
        self.edges = list(dict.fromkeys(x.number for x in (*plan.inputs, *results)))
        self.regions: dict[int, Region] = {}
        self._edge_buffers: list[tuple[Launch, int, int]] = []
        self._inner_buffers: list[tuple[Launch, int, int]] = []
        calls, edges = (call for step in plan.steps for call in step.calls), set(self.edges)
        for call, launch in zip(calls, launches, strict=True):
            for index, tensor in enumerate(call.buffers):
                if tensor in plan.weights:
                    launch.bind(index, self._weights[plan.weights[tensor].digest].region)
                else:
                    kind = self._edge_buffers if tensor in edges else self._inner_buffers
                    kind.append((launch, index, tensor))
        self._distinct, self._choices = distinct_sizes(plan.nbytes)
        self._edge_choices = {self._choices[x] for x in self.edges}
        self._evaluate = compiled(self._distinct)
        #: For each distinct size: its bytes now, and the bytes that it may take.
        self._nbytes: list[int] = []
        self._limits: list[int] = []
        #: The bytes that each tensor may take.
        self._room: list[int] = []
        #: The inputs that share a block.
        self._small: frozenset[int] = frozenset()
        self._staged: _Staged | None = None
        #: The workspace's generation that the intermediates are bound to, if they are.
        self._generation: int | None = None
        #: The caller's memory that the edges are bound to, if they are.
        self._given: dict[int, Region] | None = None
        self._binders = pool_of(workspace.driver).binders
        self._reference: weakref.ref[Binder] = weakref.ref(self, self._binders.discard)
        # This takes its hash, which it could not give once dead.
        self._binders.add(self._reference)

    def nbytes(self, tensor: int) -> int:
        return self._nbytes[self._choices[tensor]]

    def largest_edge(self) -> int:
        """In bytes."""
        return max(map(self._nbytes.__getitem__, self._edge_choices), default=0)

    def resize(self, sizes: Sequence[int]) -> None:
        self._staged = None
        self._nbytes = nbytes = self._evaluate(sizes)
        if self._limits and all(map(operator.le, nbytes, self._limits)):
            return
        self._generation, self._given, self._limits = None, None, []
        limits = list(map(padded, nbytes))
        if opened := [i for i, size in enumerate(self._distinct) if not isinstance(size, int)]:
            most = self._workspace.driver.capabilities.max_buffer_bytes
            room = [limits[choice] for choice in self._choices]
            total = sum(self._plan.layout.places(room, most)[1]) + sum(room[x] for x in self.edges)
            growth = 1 + min(_HEADROOM, _MOST_HEADROOM_BYTES / total)
            for number in opened:
                limits[number] = min(padded(int(nbytes[number] * growth)), most)
        self._room = [limits[choice] for choice in self._choices]
        self._limits = limits

    def bind(self, given: Mapping[int, Allocation]) -> None:
        """Inputs and results that are not `given` lie in the workspace."""
        self._binders.discard(self._reference)
        theirs = {tensor: memory.region for tensor, memory in given.items()}
        if theirs == self._given and self._generation == self._workspace.generation:
            return
        self._given, self._small, self._staged, regions = None, frozenset(), None, theirs.copy()
        if missing := [pair for pair in enumerate(self.edges) if pair[1] not in given]:
            regions |= self._in_workspace(missing)
        if self._generation != self._workspace.generation:
            self._bind_arena()
        self.regions.update(regions)
        for launch, index, tensor in self._edge_buffers:
            launch.bind(index, regions[tensor])
        self._given = theirs

    def write(self, arrays: Sequence[tuple[int, Array]]) -> None:
        """Copies inputs that are bound to the workspace. They come in the plan's order."""
        driver = self._workspace.driver
        region, staged, places = self._staged or self._stage(arrays)
        for tensor, array in arrays:
            if tensor in places:
                places[tensor][...] = array
            else:
                driver.write(self.regions[tensor], array)
        if region:
            driver.write(region, staged)

    def release(self, given: Mapping[int, Allocation]) -> None:
        """A plan must not keep the caller's tensors alive, but the pool's buffers live anyway."""
        self._binders.add(self._reference)
        if not all(map(_IS_POOLED, given.values())):
            self.unbind({tensor for tensor, memory in given.items() if not memory.is_pooled})

    def unbind(self, tensors: Collection[int] = ()) -> None:
        """Some edges, or else all."""
        self._given = None
        for launch, index, tensor in self._edge_buffers:
            if not tensors or tensor in tensors:
                launch.bind(index, None)
        for tensor in tensors or self.edges:
            self.regions.pop(tensor, None)

    def vacate(self) -> None:
        """Lets go of the workspace's blocks."""
        self._generation = self._given = self._staged = None
        for launch, index, _ in self._edge_buffers + self._inner_buffers:
            launch.bind(index, None)
        self.regions.clear()

    def _stage(self, arrays: Sequence[tuple[int, Array]]) -> _Staged:
        small = [(x, self.regions[x], array) for x, array in arrays if x in self._small]
        ends = (region.offset + array.nbytes for _, region, array in small)
        content = np.empty(max(ends, default=0), np.uint8)
        places = {x: np.ndarray(y.shape, y.dtype, content, at.offset) for x, at, y in small}
        region = Region(small[0][1].buffer, 0, content.size) if small else None
        staged = _Staged(region, content, places)
        # A model keeps dozens of plans.
        self._staged = staged if content.size <= ROOM_BYTES else None
        return staged

    def _in_workspace(self, edges: Sequence[tuple[int, int]]) -> dict[int, Region]:
        """For tensors with their positions among the edges."""
        workspace, room, inputs = self._workspace, self._room, len(self._plan.inputs)
        small = [x for position, x in edges if position < inputs and room[x] <= SMALL_BYTES]
        total, regions, used = sum(room[x] for x in small), {}, 0
        if len(small) > 1 and total <= workspace.driver.capabilities.max_buffer_bytes:
            block = workspace.reserve("inputs", total, is_input=True)
            for tensor, end in zip(small, accumulate(room[x] for x in small), strict=True):
                regions[tensor] = Region(block, end - room[tensor], room[tensor])
        self._small = frozenset(regions)
        for position, tensor in edges:
            size = room[tensor]
            if position >= inputs and used + size <= ROOM_BYTES:
                regions[tensor] = Region(workspace.status.buffer, ALIGNMENT + used, size)
                used += size
            elif tensor not in regions:
                is_input = position < inputs
                block = workspace.reserve(("edge", position, is_input), size, is_input=is_input)
                regions[tensor] = Region(block, 0, size)
        return regions

    def _bind_arena(self) -> None:
        workspace = self._workspace
        limit = workspace.driver.capabilities.max_buffer_bytes
        places, sizes = self._plan.layout.places(self._room, limit)
        blocks = [workspace.reserve(*block) for block in enumerate(sizes)]
        workspace.users.add(self)
        for tensor, (block, offset) in places.items():
            self.regions[tensor] = Region(blocks[block], offset, self._room[tensor])
        for launch, index, tensor in self._inner_buffers:
            launch.bind(index, self.regions[tensor])
        self._generation = workspace.generation

"""Where a plan's tensors lie on the device, and which launches have been told so."""

from collections.abc import Mapping, Sequence

from tilework.backends.device import Launch, Region
from tilework.core.capabilities import ALIGNMENT
from tilework.runtime.plan import Plan
from tilework.runtime.resident import Allocation, padded
from tilework.runtime.status import ROOM_BYTES
from tilework.runtime.workspace import Workspace

# A tensor of open size gets room to grow, so that most new sizes move nothing.
_HEADROOM, _MOST_HEADROOM_BYTES = 0.5, 16 << 20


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
        self._open = [i for i, size in enumerate(plan.nbytes) if not isinstance(size, int)]
        #: The bytes that each tensor may take.
        self._room: list[int] = []
        #: The workspace's generation that the intermediates are bound to, if they are.
        self._generation: int | None = None
        #: The other buffers are bound as a run from arrays to arrays needs them.
        self._takes_arrays = False

    def resize(self, nbytes: Sequence[int]) -> None:
        room = self._room
        if room and all(nbytes[tensor] <= room[tensor] for tensor in self._open):
            return
        self._generation, self._takes_arrays = None, False
        room = list(map(padded, nbytes))
        if self._open:
            limit = self._workspace.driver.capabilities.max_buffer_bytes
            total = sum(self._plan.layout.places(room, limit)[1]) + sum(room[x] for x in self.edges)
            growth = 1 + min(_HEADROOM, _MOST_HEADROOM_BYTES / total)
            for tensor in self._open:
                room[tensor] = min(padded(int(nbytes[tensor] * growth)), limit)
        self._room = room

    def bind(self, given: Mapping[int, Allocation]) -> None:
        """Inputs and results that are not `given` lie in the workspace."""
        workspace, regions, used = self._workspace, {}, 0
        if self._takes_arrays and self._generation == workspace.generation and not given:
            return
        self._takes_arrays = False
        for position, tensor in enumerate(self.edges):
            size = self._room[tensor]
            if tensor in given:
                regions[tensor] = given[tensor].region
            elif position >= len(self._plan.inputs) and used + size <= ROOM_BYTES:
                regions[tensor] = Region(workspace.status.buffer, ALIGNMENT + used, size)
                used += size
            else:
                regions[tensor] = Region(workspace.reserve(("edge", position), size), 0, size)
        if self._generation != workspace.generation:
            self._bind_arena()
        self.regions.update(regions)
        for launch, index, tensor in self._edge_buffers:
            launch.bind(index, regions[tensor])
        self._takes_arrays = not given

    def release(self, given: Mapping[int, Allocation]) -> None:
        """A plan must not keep the caller's tensors alive."""
        self._takes_arrays = False
        for launch, index, tensor in self._edge_buffers:
            if tensor in given:
                launch.bind(index, None)
        for tensor in given:
            self.regions.pop(tensor, None)

    def vacate(self) -> None:
        """Lets go of the workspace's blocks."""
        self._generation = None
        for launch, index, _ in self._edge_buffers + self._inner_buffers:
            launch.bind(index, None)
        self.regions.clear()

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

"""Launches bound to planned memory. Replaying them only copies inputs, launches and reads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Launch, R, Region
from tilework.core.capabilities import ALIGNMENT, MAX_INDEX
from tilework.core.errors import DeviceError, InputError
from tilework.core.types import Array
from tilework.graph.evaluate import evaluate, known
from tilework.graph.fused import Fused, behind_reshapes
from tilework.graph.passes import Lowered
from tilework.graph.value import Value
from tilework.ops.base import Host
from tilework.ops.movement import Reshape
from tilework.ops.reduction import Reduce
from tilework.runtime.arena import Arena, Life
from tilework.runtime.resident import (
    Data,
    Lease,
    Resident,
    check_fits,
    check_inputs,
    padded,
    pool_of,
)
from tilework.runtime.routines import Repertoire, Routine, working_routines
from tilework.runtime.status import ROOM_BYTES
from tilework.runtime.workspace import Workspace


class NotFiniteError(Exception):
    """A watched step of this run wrote an infinity or a NaN."""


class Step(NamedTuple):
    """A node of the lowered graph. One that runs on the host has no routine and no launches."""

    node: Value
    routine: Routine | None
    launches: list[Launch]


def make_plan(workspace: Workspace, lowered: Lowered, repertoire: Repertoire) -> Plan:
    driver = workspace.driver
    nodes = [node for node in lowered.graph.nodes() if node.size]
    for value in (*lowered.graph.inputs, *nodes):
        check_fits(value.form, driver.capabilities)
        if isinstance(value.op, Fused):
            _check_indices(value.op)
    routines = repertoire.routines([node for node in nodes if isinstance(node.op, Fused)])
    return driver.holding(lambda: Plan(workspace, lowered, working_routines(driver, routines)))


def _check_indices(step: Fused) -> None:
    """A value that is never stored may be larger than any buffer, if no index runs through it."""
    for value in step.nodes:
        reach = max(value.shape, default=0)
        if isinstance(value.op, Reshape):
            reach = value.size
        elif isinstance(value.op, Reduce):
            reach = value.inputs[0].size // max(value.size, 1)
        if reach > MAX_INDEX:
            raise DeviceError(f"{value.op.name} spans more elements than 32-bit indices can reach")


class Plan:
    def __init__(self, workspace: Workspace, lowered: Lowered, routines: Sequence[Routine]) -> None:
        """The routines are compiled, and the caller holds the device."""
        self.workspace, self.driver, self.status = workspace, workspace.driver, workspace.status
        self._graph, self._refusals = lowered
        by_node = {routine.step: routine for routine in routines}
        self.steps = [
            self._prepare(node, by_node.get(node))
            for node in self._graph.nodes()
            if node in by_node or isinstance(node.op, Host)
        ]
        self._results = [behind_reshapes(value) for value in self._graph.outputs]
        self._edges = dict.fromkeys([*self._graph.inputs, *self._results])
        calls = (call for routine in routines for call in routine.calls)
        self._weights = workspace.weights(
            x for call in calls for x in call.tensors if x.is_constant
        )
        self._edge_buffers: list[tuple[Launch, int, Value]] = []
        self._inner_buffers: list[tuple[Launch, int, Value]] = []
        self._read: set[Value] = set(self._results)
        self.arena = Arena(self._bind_weights(), self.driver.capabilities.max_buffer_bytes)
        self._regions: dict[Value, Region] = {}
        #: The workspace's generation that the intermediates are bound to, if they are.
        self._generation: int | None = None
        #: The other buffers are bound as a run from arrays to arrays needs them.
        self._takes_arrays = False
        self.is_watched = any(routine.family.step.is_watched for routine in routines)
        #: Whether even a run with resident results has to wait for the device.
        self.waits = bool(self._refusals) or any(step.routine is None for step in self.steps)
        # Neighbouring steps on the device are queued in one call.
        self._stretches: list[Value | list[Launch]] = []
        for on_host, steps in groupby(self.steps, lambda step: step.routine is None):
            if on_host:
                self._stretches += [step.node for step in steps]
            else:
                self._stretches.append([launch for step in steps for launch in step.launches])

    def run(
        self,
        inputs: Sequence[Data],
        resident: bool,
        *,
        examine: Callable[[], None] | None = None,
        heeds_alarm: bool = True,
    ) -> list[Data]:
        """A watched plan raises `NotFiniteError`, unless `examine` is to look into that later."""
        heeds_alarm &= self.is_watched and examine is None
        results = self.driver.holding(partial(self._run, inputs, resident, examine, heeds_alarm))
        if not resident:
            check_inputs(inputs)
        return results

    def with_inputs(
        self,
        inputs: Sequence[Data],
        action: Callable[[], R],
        leases: dict[Value, Lease] | None = None,
    ) -> R:
        """Calls `action` with every buffer bound. The caller holds the device.

        Inputs and results that have no lease lie in the workspace.
        """
        leases = {} if leases is None else leases
        given = list(zip(self._graph.inputs, inputs, strict=True))
        for value, data in given:
            if isinstance(data, Resident) and isinstance(data.memory, Lease):
                leases[value] = data.memory
        try:
            self._bind(leases)
            for value, data in given:
                if value in self._read and not isinstance(data, Resident):
                    self.driver.write(self._regions[value], data)
            return action()
        finally:
            if leases:
                self._release(leases)

    def launch(self, launches: Sequence[Launch]) -> None:
        self.status.is_armed |= self.is_watched
        self.status.launch(launches)

    def time(self, launches: Sequence[Launch]) -> list[float]:
        self.status.is_armed |= self.is_watched
        return self.status.time(launches)

    def region(self, value: Value) -> Region:
        return self._regions[behind_reshapes(value)]

    def read(self, value: Value) -> Array:
        """A tensor of the graph, within `with_inputs` and while the tensor is alive."""
        return self._fetch([value])[0]

    def run_on_host(self, node: Value, heeds_alarm: bool = False) -> None:
        sources = [source for source in node.inputs if not source.is_constant]
        feeds = dict(zip(sources, self._fetch(sources, heeds_alarm), strict=True))
        self.driver.write(self._regions[node], np.ascontiguousarray(evaluate([node], feeds)[0]))

    def vacate(self) -> None:
        self._generation = None
        for launch, index, _ in self._edge_buffers + self._inner_buffers:
            launch.bind(index, None)
        self._regions.clear()

    def _run(
        self,
        inputs: Sequence[Data],
        resident: bool,
        examine: Callable[[], None] | None,
        heeds_alarm: bool,
    ) -> list[Data]:
        status = self.status
        if heeds_alarm and status.is_armed:
            # So that an alarm can only be this run's.
            status.read([])
        replay = partial(self._replay, resident, heeds_alarm)
        if not resident:
            return self.with_inputs(inputs, replay)
        pairs = zip(self._graph.inputs, inputs, strict=True)
        given = {value: data for value, data in pairs if isinstance(data, Resident)}
        pool = pool_of(self.driver)
        leases = {x: pool.lease(x.form.nbytes) for x in self._edges if x not in given}
        self.with_inputs(inputs, replay, leases)
        own = status.receipt()
        if examine is not None:
            own = status.suspect(examine, sum(x.form.nbytes for x in self._graph.inputs))
        receipts = status.unsettled([own, *(x for data in given.values() for x in data.receipts)])
        wanted = self._graph.outputs[: len(self._results) - len(self._refusals)]
        homes = zip(wanted, self._results, strict=False)
        return [Resident(self.driver, value.form, leases[home], receipts) for value, home in homes]

    def _replay(self, resident: bool, heeds_alarm: bool) -> list[Data]:
        for stretch in self._stretches:
            if isinstance(stretch, list):
                self.launch(stretch)
            else:
                self.run_on_host(stretch, heeds_alarm)
        outputs, count = self._graph.outputs, len(self._results) - len(self._refusals)
        if resident and not (self._refusals or heeds_alarm):
            return []
        arrays = self._fetch(outputs[count:] if resident else outputs, heeds_alarm)
        conditions = arrays[len(arrays) - len(self._refusals) :]
        for holds, refusal in zip(conditions, self._refusals, strict=True):
            if not holds:
                raise InputError(refusal)
        return list(arrays[:count])

    def _fetch(self, values: Sequence[Value], heeds_alarm: bool = False) -> list[Array]:
        """In one wait for the device."""
        arrays = [known(x) if x.is_constant else np.empty(x.shape, x.dtype) for x in values]
        pairs = zip(values, arrays, strict=True)
        has_alarm = self.status.read([(self.region(x), to) for x, to in pairs if not x.is_constant])
        if has_alarm and heeds_alarm:
            raise NotFiniteError
        return arrays

    def _release(self, leases: dict[Value, Lease]) -> None:
        """A plan must not keep the caller's tensors alive."""
        self._takes_arrays = False
        for launch, index, value in self._edge_buffers:
            if value in leases:
                launch.bind(index, None)
        for value in leases:
            self._regions.pop(value, None)

    def _prepare(self, node: Value, routine: Routine | None) -> Step:
        if routine is None:
            return Step(node, None, [])
        launches = [
            self.driver.prepare(
                program, call.kernel.groups, call.kernel.arguments, self.status.buffer
            )
            for call, program in zip(routine.calls, routine.programs, strict=True)
        ]
        return Step(node, routine, launches)

    def _bind_weights(self) -> dict[Value, Life]:
        """Also sorts the other buffers by kind, and gives the lives of the intermediates."""
        uses: list[tuple[Value, ...]] = []
        for node, routine, launches in self.steps:
            if routine is None:
                uses.append((*map(behind_reshapes, node.inputs), node))
                continue
            for call, launch in zip(routine.calls, launches, strict=True):
                uses.append(call.tensors)
                for index, tensor in enumerate(call.tensors):
                    if tensor.is_constant:
                        launch.bind(index, self._weights[tensor.digest].region)
                    else:
                        kind = self._edge_buffers if tensor in self._edges else self._inner_buffers
                        kind.append((launch, index, tensor))
        lives: dict[Value, Life] = {}
        for moment, tensors in enumerate(uses):
            self._read.update(tensors)
            for tensor in tensors:
                if not tensor.is_constant and tensor not in self._edges:
                    check_fits(tensor.form, self.driver.capabilities)
                    first = lives[tensor].first if tensor in lives else moment
                    lives[tensor] = Life(first, moment, padded(tensor.form.nbytes))
        return lives

    def _bind(self, leases: dict[Value, Lease]) -> None:
        """Each mark is cleared before its bindings change, and set once they are all made."""
        workspace, regions, used = self.workspace, {}, 0
        if self._takes_arrays and self._generation == workspace.generation and not leases:
            return
        self._takes_arrays = False
        for number, value in enumerate(self._edges):
            if value in leases:
                regions[value] = leases[value].region
                continue
            size = padded(value.form.nbytes)
            if number >= len(self._graph.inputs) and used + size <= ROOM_BYTES:
                regions[value] = Region(self.status.buffer, ALIGNMENT + used, size)
                used += size
            else:
                regions[value] = Region(workspace.reserve(("edge", number), size), 0, size)
        if self._generation != workspace.generation:
            blocks = [workspace.reserve(*block) for block in enumerate(self.arena.blocks)]
            workspace.tenants.add(self)
            for value, (block, offset) in self.arena.places.items():
                self._regions[value] = Region(blocks[block], offset, self.arena.lives[value].nbytes)
            for launch, index, value in self._inner_buffers:
                launch.bind(index, self._regions[value])
            self._generation = workspace.generation
        self._regions.update(regions)
        for launch, index, value in self._edge_buffers:
            launch.bind(index, regions[value])
        self._takes_arrays = not leases

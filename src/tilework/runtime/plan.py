"""Launches bound to planned memory. Replaying them only copies inputs, launches and reads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Launch, Region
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
    MAX_INDEX,
    Data,
    Lease,
    Resident,
    check_fits,
    padded,
    pool_of,
)
from tilework.runtime.routines import Repertoire, Routine, working_routines
from tilework.runtime.workspace import Workspace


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
    with driver.lock():
        return Plan(workspace, lowered, working_routines(driver, routines))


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
        """The routines are compiled, and the caller holds the device's lock."""
        self.workspace, self.driver = workspace, workspace.driver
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
        #: The launches are bound as a run from arrays to arrays needs them.
        self._takes_arrays = False
        # Neighbouring steps on the device are queued in one call.
        self._stretches: list[Value | list[Launch]] = []
        for on_host, steps in groupby(self.steps, lambda step: step.routine is None):
            if on_host:
                self._stretches += [step.node for step in steps]
            else:
                self._stretches.append([launch for step in steps for launch in step.launches])

    def run(self, inputs: Sequence[Data], resident: bool) -> list[Data]:
        outputs = self._graph.outputs
        wanted = len(outputs) - len(self._refusals)
        with self.loaded(inputs, resident) as leases:
            for stretch in self._stretches:
                if isinstance(stretch, list):
                    self.driver.launch(stretch)
                else:
                    self.run_on_host(stretch)
            for condition, refusal in zip(outputs[wanted:], self._refusals, strict=True):
                if not self.read(condition):
                    raise InputError(refusal)
            if not resident:
                return [self.read(value) for value in outputs[:wanted]]
            pairs = zip(outputs[:wanted], self._results, strict=False)
            return [Resident(self.driver, value.form, leases[home]) for value, home in pairs]

    @contextmanager
    def loaded(
        self, inputs: Sequence[Data], resident: bool = False, into: Sequence[Resident] = ()
    ) -> Iterator[dict[Value, Lease]]:
        """Holds the device, with the inputs on it and every buffer bound.

        Resident results get memory of their own, or that of `into`; the caller gets the leases.
        """
        driver, leases = self.driver, {}
        given = [
            *zip(self._graph.inputs, inputs, strict=True),
            *zip(self._results, into, strict=False),
        ]
        for value, data in given:
            if isinstance(data, Resident) and isinstance(data.memory, Lease):
                leases[value] = data.memory
        with driver.lock():
            try:
                self._bind(leases, resident)
                for value, data in given:
                    if value in self._read and not isinstance(data, Resident):
                        driver.write(self._regions[value], data)
                yield leases
            finally:
                # A plan must not keep the caller's tensors alive.
                for launch, index, value in self._edge_buffers:
                    if value in leases:
                        launch.bind(index, None)
                for value in leases:
                    self._regions.pop(value, None)

    def region(self, value: Value) -> Region:
        return self._regions[behind_reshapes(value)]

    def read(self, value: Value) -> Array:
        """A tensor of the graph, while the plan is `loaded` and the tensor alive."""
        if value.is_constant:
            return known(value)
        array = np.empty(value.shape, value.dtype)
        self.driver.read(self.region(value), array)
        return array

    def run_on_host(self, node: Value) -> None:
        feeds = {source: self.read(source) for source in node.inputs if not source.is_constant}
        self.driver.write(self._regions[node], np.ascontiguousarray(evaluate([node], feeds)[0]))

    def vacate(self) -> None:
        for launch, index, _ in self._edge_buffers + self._inner_buffers:
            launch.bind(index, None)
        self._regions.clear()
        self._takes_arrays = False

    def _prepare(self, node: Value, routine: Routine | None) -> Step:
        if routine is None:
            return Step(node, None, [])
        launches = [
            self.driver.prepare(program, call.kernel.groups, call.kernel.arguments)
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

    def _bind(self, leases: dict[Value, Lease], resident: bool) -> None:
        if self._takes_arrays and not (leases or resident):
            return
        self._takes_arrays = False
        workspace, regions = self.workspace, {}
        for number, value in enumerate(self._edges):
            size = padded(value.form.nbytes)
            if resident and value not in leases:
                leases[value] = pool_of(self.driver).lease(size)
            if value in leases:
                regions[value] = leases[value].region
            else:
                regions[value] = Region(workspace.reserve(("edge", number), size), 0, size)
        if self not in workspace.tenants:
            blocks = [workspace.reserve(*block) for block in enumerate(self.arena.blocks)]
            for value, (block, offset) in self.arena.places.items():
                regions[value] = Region(blocks[block], offset, self.arena.lives[value].nbytes)
            for launch, index, value in self._inner_buffers:
                launch.bind(index, regions[value])
            workspace.tenants.add(self)
        self._regions.update(regions)
        for launch, index, value in self._edge_buffers:
            launch.bind(index, regions[value])
        self._takes_arrays = not leases

"""Launches, and recordings that keep their command buffers for as long as they serve."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from tilework.backends.device import Launch, Recording, Region
from tilework.backends.tables import Table
from tilework.backends.vulkan.barriers import Span
from tilework.backends.vulkan.commands import Commands, Dispatch
from tilework.backends.vulkan.memory import Memory, VulkanBuffer, span_of
from tilework.backends.vulkan.programs import Layout, VulkanProgram
from tilework.backends.vulkan.queue import Queue
from tilework.backends.vulkan.transfer import Transfer
from tilework.core.capabilities import ALIGNMENT
from tilework.core.errors import DeviceError
from tilework.core.types import UINT8, Array

# A command buffer cannot be bound to other buffers. A call on other tensors changes only a few
# launches, so a recording is cut into sections, and only theirs are recorded again.
SECTION_LAUNCHES = 64
# Results come from a pool, so the calls of a loop go through the same few buffers.
_KEPT_VERSIONS = 4
# Where they go through more, up to so many launches that keep changing get sections of their own.
_FEW_LAUNCHES = 4
_GRID_BYTES = 12


class Context(NamedTuple):
    """An open device."""

    queue: Queue
    memory: Memory
    transfer: Transfer
    layout: Layout
    #: A launch's arguments start at a multiple of so many words.
    unit: int


class _Integers:
    """The grids and arguments of some launches, in one buffer."""

    def __init__(self, context: Context, launches: Sequence[Launch]) -> None:
        self._transfer, self.table = context.transfer, Table(launches, context.unit)
        self._bytes = self.table.words.view(UINT8)
        self._region = Region(context.memory.allocate_input(self._bytes.size), 0, self._bytes.size)
        self.send()
        self._span = span_of(self._region)

    def send(self) -> None:
        """It takes its place in the queue, so launches before it keep what they had."""
        self._transfer.write(self._region, self._bytes)

    def arguments(self, index: int) -> Span:
        start, stop = self.table.starts[index : index + 2]
        # A descriptor cannot be empty.
        return self._span.part(4 * start, 4 * (stop - start) or 4)

    def grid(self, index: int) -> Span:
        return self._span.part(self.table.integers.nbytes + _GRID_BYTES * index, _GRID_BYTES)


class _Section:
    def __init__(self, launches: Sequence[VulkanLaunch] = ()) -> None:
        for position, launch in enumerate(launches):
            launch.section, launch.position = self, position
        #: For the launches as they are bound now, if that is known.
        self.commands: Commands | None = None
        #: The positions of the launches that have been bound anew since it was first recorded.
        self.varying: dict[int, None] = {}
        #: The same, since its last use.
        self.changed: set[int] = set()
        #: By the spans of the varying launches, from the oldest on.
        self.versions: dict[object, Commands] = {}


class VulkanLaunch(Launch):
    def __init__(
        self,
        context: Context,
        program: VulkanProgram,
        groups: int,
        arguments: Sequence[int],
        status: VulkanBuffer | None,
    ) -> None:
        self.groups, self.arguments = groups, arguments
        self._context, self._program, self._status = context, program, status
        self.section, self.position = _Section(), 0
        #: All but the buffers, once its integers have a place.
        self._unbound: Dispatch | None = None
        #: Each buffer's region, which keeps it alive, and its span.
        self._regions: dict[int, Region | None] = {}
        self._spans: list[Span | None] = []

    def bind(self, index: int, region: Region | None) -> None:
        if region != self._regions.get(index, ()):
            section, spans = self.section, self._spans
            section.varying[self.position] = section.commands = None
            section.changed.add(self.position)
            self._regions.pop(index, None)
            spans += [None] * (index + 1 - len(spans))
            spans[index] = region and span_of(region)
            self._regions[index] = region

    def place(self, integers: _Integers, index: int, is_open: bool) -> None:
        """The device reads an open grid from the integers too."""
        self._integers = integers
        grid = integers.grid(index) if is_open else integers.table.grids[index].tolist()
        status = span_of(Region(self._status, 0, ALIGNMENT)) if self._status else None
        program, arguments = self._program, integers.arguments(index)
        self._unbound = Dispatch(program.pipeline, grid, arguments, status, program.images)

    def spans(self) -> tuple[Span | None, ...]:
        return tuple(self._spans)

    def dispatch(self) -> Dispatch:
        if self._unbound is None:
            self.place(_Integers(self._context, [self]), 0, is_open=False)
        assert self._unbound
        spans = list(filter(None, self._spans))
        if not 0 < len(spans) == len(self._spans) <= self._context.layout.buffers:
            raise DeviceError(f"launching {self._program.name} failed: a buffer is not bound")
        return Dispatch(*self._unbound[:-1], spans)


class VulkanRecording(Recording):
    def __init__(
        self, context: Context, launches: Sequence[VulkanLaunch], open_grids: Collection[int]
    ) -> None:
        super().__init__(launches)
        self._context, self._integers = context, _Integers(context, launches)
        for index, launch in enumerate(launches):
            launch.place(self._integers, index, index in open_grids)
        self._launches, self._starts = list(launches), range(0, len(launches), SECTION_LAUNCHES)
        self._sections = _cut(launches, self._starts)

    def resize(self, groups: Array, arguments: Array) -> None:
        self._integers.table.fill(groups, arguments)
        self._integers.send()

    def command_buffers(self) -> list[int]:
        sections = self._sections = self._sections or _cut(self._launches, self._starts)
        handles = [(x.commands or self._found(x, launches)).handle for x, launches in sections]
        return handles if sections is self._sections else self.command_buffers()

    def _found(self, section: _Section, launches: Sequence[VulkanLaunch]) -> Commands:
        if not (versions := section.versions):
            section.varying.clear()
        key = tuple([launches[position].spans() for position in section.varying])
        commands = versions.pop(key, None) or recorded(self._context, launches)
        versions[key] = section.commands = commands
        changed, section.changed = section.changed, set()
        is_short = len(launches) <= _FEW_LAUNCHES
        while len(versions) > _KEPT_VERSIONS * (SECTION_LAUNCHES // 4 if is_short else 1):
            del versions[next(iter(versions))]
            self._isolate(section, launches, changed)
        return commands

    def _isolate(
        self, section: _Section, launches: Sequence[VulkanLaunch], positions: set[int]
    ) -> None:
        has_room = len(self._sections) < len(self._starts) + 2 * _FEW_LAUNCHES
        if has_room and 0 < len(positions) <= min(_FEW_LAUNCHES, len(launches) // 4):
            edges = (i for i in range(1, len(launches)) if (i in positions) != (i - 1 in positions))
            place, parts = self._sections.index((section, launches)), list(self._sections)
            # After an exception between these, the launches would tell sections that are not used.
            self._sections = []
            parts[place : place + 1] = _cut(launches, [0, *edges])
            self._sections = parts


def _cut(
    launches: Sequence[VulkanLaunch], starts: Sequence[int]
) -> list[tuple[_Section, Sequence[VulkanLaunch]]]:
    parts = (launches[start:stop] for start, stop in pairwise([*starts, len(launches)]))
    return [(_Section(part), part) for part in parts]


def recorded(
    context: Context, launches: Sequence[VulkanLaunch], clock: int | None = None
) -> Commands:
    return Commands(context.queue, context.layout, [x.dispatch() for x in launches], clock)

"""Launches of a chain's kernels, and the one launch that runs several of them in a row."""

import ctypes
from collections.abc import Sequence
from typing import cast

import numpy as np
import pyopencl as cl

from tilework.backends.device import Buffer, Launch, Region
from tilework.backends.opencl.calls import Sizes, failure, function, launching
from tilework.backends.opencl.dialect import LINK_HEAD, links_in_launch
from tilework.backends.opencl.programs import OpenCLBuffer, OpenCLProgram
from tilework.backends.process import Handles
from tilework.core.capabilities import MAX_BUFFERS
from tilework.core.errors import DeviceError
from tilework.core.types import Array

# Each of the two counts has a line of the cache to itself.
_COUNTS_BYTES = 256
# The columns of a table, and the parameters of a chain's kernel: see `chain.cl.jinja`.
_KERNEL, _FIRST, _END, _OFFSETS, _SLOTS = *range(4), 3 + MAX_BUFFERS
_TABLE, _COUNTS, _STATUS, _BUFFERS = range(4)
_UNKNOWN = object()


class Counts:
    """Of a device's tickets. One chain runs at a time, and leaves them at zero."""

    def __init__(self, context: cl.Context, units: int) -> None:
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.COPY_HOST_PTR
        self.memory = cl.Buffer(context, flags, hostbuf=np.zeros(_COUNTS_BYTES, np.uint8))
        #: The compute units that draw them.
        self.units = units


class Link(Launch, Handles):
    """Its integers and buffers go to the `Links` that it is one of."""

    def __init__(
        self,
        program: OpenCLProgram,
        position: int,
        groups: int,
        arguments: Sequence[int],
        status: OpenCLBuffer | None,
        counts: Counts,
    ) -> None:
        self.guard, self.groups, self.arguments = program.guard, groups, arguments
        self.program, self.position, self.status, self.counts = program, position, status, counts
        self.local_size = program.source.group_size, 1
        self._regions: list[object] = [None] * MAX_BUFFERS
        self._place: tuple[Links, int] | None = None

    @property
    def kernel(self) -> cl.Kernel:
        return self._placed()[0].kernel

    @property
    def call(self) -> tuple[object, ...]:
        """For a launch of this link alone."""
        links, row = self._placed()
        return links.call_for(row)

    @property
    def global_size(self) -> tuple[int, ...]:
        return tuple(self.call[3])  # type: ignore[arg-type]

    def join(self, links: "Links", row: int) -> None:
        for index, region in enumerate(self._regions):
            if isinstance(region, Region):
                links.bind(row, index, region)
        self._place = links, row

    def set_table(self, arguments: Array) -> None:
        links, row = self._placed()
        links.set_arguments(row, arguments[: len(self.arguments)])

    def bind(self, index: int, region: Region | None) -> None:
        if region == self._regions[index]:
            return
        self._regions[index] = _UNKNOWN
        if self._place:
            links, row = self._place
            links.bind(row, index, region)
        self._regions[index] = region

    def _placed(self) -> "tuple[Links, int]":
        return self._place or (Links([self]), 0)


class Links(Handles):
    """Neighbouring launches of one chain, as one. It does not keep them, since they keep it."""

    def __init__(self, links: Sequence[Link]) -> None:
        program, source = links[0].program, links[0].program.source
        self.guard, self._program = program.guard, program
        self._groups = [link.groups for link in links]
        self._units = links[0].counts.units
        rows, columns = links_in_launch(source.most_arguments), LINK_HEAD + source.most_arguments
        self._table: Array = np.zeros((rows, columns), np.int32)
        #: The row that the table selects, or `None` for all. The driver may not have it yet.
        self._selected: object = _UNKNOWN
        self._is_sent = False
        #: What the links are bound to, and the distinct ones of those, as the kernel takes them.
        self._buffers: list[Buffer | None] = [None] * (rows * MAX_BUFFERS)
        self._slots: list[object] = list(self._buffers)
        self._status = next((link.status for link in links if link.status), None)
        try:
            self.kernel = cl.Kernel(program.handle, source.name)
            self.kernel.set_arg(_COUNTS, links[0].counts.memory)
            self.kernel.set_arg(_STATUS, self._status.memory if self._status else None)
            for index in range(rows * MAX_BUFFERS):
                self.kernel.set_arg(_BUFFERS + index, None)
        except cl.Error as error:
            raise DeviceError(f"a chain of launches cannot be prepared: {error}") from None
        self._handle = ctypes.c_void_p(self.kernel.int_ptr)
        for row, link in enumerate(links):
            self._table[row, _KERNEL] = link.position
            self.set_arguments(row, link.arguments)
            link.join(self, row)

    @property
    def call(self) -> tuple[object, ...]:
        return self.call_for(None)

    def call_for(self, row: int | None) -> tuple[object, ...]:
        if row != self._selected:
            self._select(row)
        if not self._is_sent:
            table = ctypes.c_size_t(self._table.nbytes), ctypes.c_void_p(self._table.ctypes.data)
            if status := function("clSetKernelArg", is_brief=True)(self._handle, _TABLE, *table):
                raise failure("setting a chain's integers", status)
            self._is_sent = True
        return self._call

    def set_arguments(self, row: int, arguments: Sequence[int] | Array) -> None:
        self._is_sent = False
        self._table[row, LINK_HEAD : LINK_HEAD + len(arguments)] = arguments

    def bind(self, row: int, index: int, region: Region | None) -> None:
        """A buffer is passed once, however many links use it, since each costs at every launch.

        A slot is unknown while it changes, so that none keeps a buffer that is freed afterwards.
        """
        slots, words = self._slots, self._table.view(np.uint32)[row]
        self._buffers[row * MAX_BUFFERS + index] = region and region.buffer
        try:
            for unused in set(slots).difference(self._buffers, [None]):
                slots[slot := slots.index(unused)] = object()
                self.kernel.set_arg(_BUFFERS + slot, None)
                slots[slot] = None
            if region and region.buffer not in slots:
                slots[slot := slots.index(None)] = object()
                self.kernel.set_arg(_BUFFERS + slot, cast("OpenCLBuffer", region.buffer).memory)
                slots[slot] = region.buffer
        except cl.Error as error:
            raise DeviceError(f"a buffer cannot be bound: {error}") from None
        if region:
            places = (_OFFSETS, region.offset // 4), (_SLOTS, slots.index(region.buffer))
            for column, word in places:
                if words[column + index] != word:
                    self._is_sent = False
                    words[column + index] = word

    def _select(self, only: int | None) -> None:
        """The other rows get no tickets."""
        self._selected, self._is_sent = _UNKNOWN, False
        groups = np.zeros(len(self._table), np.int32)
        for row, count in enumerate(self._groups):
            groups[row] = count if only in (None, row) else 0
        self._table[:, _END] = np.cumsum(groups)
        self._table[:, _FIRST] = self._table[:, _END] - groups
        size = self._program.source.group_size
        # With more, one compute unit could draw two tickets of a link while another has none.
        grid = Sizes(min(int(groups.max()), self._units) * size, 1)
        self._call = launching(self._handle, grid, size)
        self._selected = only


def joined(links: Sequence[Link]) -> list[Links]:
    """In as few launches as hold them, of about equal lengths."""
    room = links_in_launch(links[0].program.source.most_arguments)
    length = -(-len(links) // -(-len(links) // room))
    return [Links(links[start : start + length]) for start in range(0, len(links), length)]

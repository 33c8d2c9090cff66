"""Binding a kernel's arguments once, and queueing it in as little host time as possible."""

import ctypes
import sys
import time
from collections.abc import Sequence
from itertools import groupby
from typing import cast

import numpy as np
import pyopencl as cl

from tilework.backends.common import fold_grid
from tilework.backends.device import Launch, Recording, Region
from tilework.backends.opencl.calls import Sizes, failure, function, launching
from tilework.backends.opencl.chains import Link, Links, joined
from tilework.backends.opencl.dialect import ARGUMENT_TABLE
from tilework.backends.opencl.images import Images
from tilework.backends.opencl.programs import OpenCLBuffer, OpenCLProgram
from tilework.backends.process import Handles
from tilework.backends.tables import Table
from tilework.core.capabilities import MAX_BUFFERS
from tilework.core.errors import DeviceError
from tilework.core.types import Array

# A kernel takes its buffers, their offsets in words, the status, and then its integers in vectors.
_Offsets = ctypes.c_uint32 * MAX_BUFFERS
_LANES = 8
_Vector = ctypes.c_int32 * _LANES
_UNKNOWN = object()
# Fewer are queued in about the time that another thread takes to wake up.
_MANY_LAUNCHES = 16


class OpenCLLaunch(Launch, Handles):
    """A kernel object of its own, so that a replay sets no argument."""

    def __init__(
        self,
        queue: cl.CommandQueue,
        program: OpenCLProgram,
        groups: int,
        arguments: Sequence[int],
        status: OpenCLBuffer | None,
    ) -> None:
        self.guard, self.groups, self.arguments = program.guard, groups, arguments
        self.kernel = cl.Kernel(program.handle, program.source.name)
        self._queue, self._program, self._status = queue, program, status
        self._handle = ctypes.c_void_p(self.kernel.int_ptr)
        self._set = function("clSetKernelArg", is_brief=True)
        self.local_size = program.source.group_size, 1
        columns, rows = fold_grid(groups)
        self.use_grid(Sizes(columns * self.local_size[0], rows))
        self.has_table = ARGUMENT_TABLE in program.source.text
        count = 1 if self.has_table else -(-len(arguments) // _LANES)
        images = program.source.images
        self._images = Images(self.kernel, queue.context, images) if images else None
        self._first_integers = self.kernel.num_args - len(images) - count
        buffers = self._first_integers - 1 - bool(status)
        if status:
            self.kernel.set_arg(buffers + 1, status.memory)
        if self.has_table:
            self.set_table(np.array(arguments, np.int32))
        else:
            for number in range(count):
                self._apply(self.setting(number, _Vector(*arguments[number * _LANES :][:_LANES])))
        # What the driver has been told. While a change is under way that is unknown.
        self._regions: list[object] = [None] * buffers
        self._offsets, self._has_offsets = _Offsets(), False
        self._offsets_setting = self._setting(buffers, self._offsets)

    @property
    def global_size(self) -> tuple[int, ...]:
        return tuple(self.call[3])

    def use_grid(self, grid: ctypes.Array[ctypes.c_size_t]) -> None:
        self.call = launching(self._handle, grid, self.local_size[0])

    def setting(self, number: int, vector: ctypes.Array[ctypes.c_int32]) -> tuple[object, ...]:
        """The arguments of the `clSetKernelArg` that passes one of the vectors of integers."""
        return self._setting(self._first_integers + number, vector)

    def set_table(self, arguments: Array) -> None:
        """One buffer stands for the vectors where those would be more than the device takes."""
        flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
        try:
            table = cl.Buffer(self._queue.context, flags, hostbuf=arguments)
            self.kernel.set_arg(self._first_integers, table)
        except cl.Error as error:
            raise DeviceError(f"a kernel's integers cannot be set: {error}") from None
        self._table = table

    def bind(self, index: int, region: Region | None) -> None:
        if region == self._regions[index]:
            return
        self._regions[index] = _UNKNOWN
        try:
            # Some drivers keep an argument's memory until it is replaced.
            self.kernel.set_arg(index, region and region.buffer.memory)  # type: ignore[attr-defined]
            if self._images:
                self._images.bind(index, region)
        except cl.Error as error:
            raise DeviceError(f"a buffer cannot be bound: {error}") from None
        if region and not (self._has_offsets and self._offsets[index] == region.offset // 4):
            self._has_offsets = False
            self._offsets[index] = region.offset // 4
            self._apply(self._offsets_setting)
            self._has_offsets = True
        self._regions[index] = region

    def _setting(self, index: int, value: ctypes.Array) -> tuple[object, ...]:
        return self._handle, index, ctypes.c_size_t(ctypes.sizeof(value)), value

    def _apply(self, setting: tuple[object, ...]) -> None:
        """pyopencl takes fifty times as long to find out that a value is plain bytes."""
        if status := self._set(*setting):
            raise failure("setting a kernel's integers", status)


class OpenCLRecording(Recording):
    """The launches read their grids from its arrays, and it tells them which integers changed.

    They are queued one by one: `cl_khr_command_buffer` made no call faster where it was measured.
    """

    def __init__(self, launches: Sequence[OpenCLLaunch | Link]) -> None:
        super().__init__(launches)
        self._launches = launches
        #: What the driver is given for a replay.
        self.queued: list[OpenCLLaunch | Link | Links] = []
        for chain, group in groupby(launches, lambda x: isinstance(x, Link) and x.program):
            neighbours = list(group)
            self.queued += joined(cast("list[Link]", neighbours)) if chain else neighbours
        self._table: Table | None = None
        #: The vectors that the driver has been told, if that is known.
        self._sent: Array | None = None

    def resize(self, groups: Array, arguments: Array) -> None:
        table = self._table or self._open_table()
        sent, self._sent = self._sent, None
        table.fill(groups, arguments)
        np.multiply(table.grids[:, :2], self._scales, out=self._grids, casting="unsafe")
        vectors, settings = table.integers.reshape(-1, _LANES), self._settings
        changed = range(len(vectors))
        if sent is not None:
            # Eight comparisons fill one 64-bit word.
            changed = (vectors != sent).view(np.uint64).nonzero()[0].tolist()
        set_argument = function("clSetKernelArg", is_brief=True)
        tables = set()
        for number in changed:
            if isinstance(setting := settings[number], int):
                tables.add(setting)
            elif status := set_argument(*setting):
                raise failure("setting a kernel's integers", status)
        for position in tables:
            self._launches[position].set_table(table.rows[position])
        self._sent = vectors.copy()

    def _open_table(self) -> Table:
        launches, table = self._launches, Table(self._launches, _LANES)
        self._scales = np.array([launch.local_size for launch in launches], np.int64)
        self._grids = (table.grids[:, :2] * self._scales).astype(np.uintp)
        self._sent = table.integers.reshape(-1, _LANES).copy()
        #: For each vector: how it is passed, or the position of the launch that takes a table.
        self._settings: list[tuple[object, ...] | int] = []
        for position, launch in enumerate(launches):
            vectors = table.rows[position].reshape(-1, _LANES)
            if isinstance(launch, OpenCLLaunch):
                launch.use_grid(Sizes.from_buffer(self._grids[position]))
            if isinstance(launch, Link) or launch.has_table:
                self._settings += [position] * len(vectors)
            else:
                shared = (_Vector.from_buffer(x.data) for x in vectors)
                self._settings += [launch.setting(*pair) for pair in enumerate(shared)]
        self._table = table
        return table


def enqueue(queue: ctypes.c_void_p, launches: Sequence[OpenCLLaunch | Link]) -> None:
    """Asks for no events: pyopencl always does, and that adds a quarter to a launch.

    Many launches take milliseconds, so other threads run meanwhile. A busy one would keep the GIL
    for a switch interval at each launch, so that ends after one interval.
    """
    call = brief = function("clEnqueueNDRangeKernel", is_brief=True)
    if len(launches) >= _MANY_LAUNCHES:
        call = function("clEnqueueNDRangeKernel")
        deadline = time.perf_counter() + sys.getswitchinterval()
    for launch in launches.queued if isinstance(launches, OpenCLRecording) else launches:
        if call is not brief and time.perf_counter() > deadline:
            call = brief
        if status := call(queue, *launch.call):
            raise failure(f"launching {launch.kernel.function_name}", status)

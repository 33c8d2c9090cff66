"""Binding a kernel's arguments once, and queueing it in as little host time as possible."""

import ctypes
import struct
from collections.abc import Sequence

import numpy as np
import pyopencl as cl

from tilework.backends.common import fold_grid
from tilework.backends.device import Launch, Region
from tilework.backends.opencl.calls import failure, function
from tilework.backends.opencl.dialect import ARGUMENT_TABLE
from tilework.backends.opencl.programs import OpenCLBuffer, OpenCLProgram
from tilework.backends.process import Handles
from tilework.core.capabilities import MAX_BUFFERS
from tilework.core.errors import DeviceError

# A kernel takes its buffers, their offsets in words, the status, and then its integers in vectors.
_OFFSETS = struct.Struct(f"{MAX_BUFFERS}I")
_LANES = 8
_Sizes = ctypes.c_size_t * 2
_UNKNOWN = object()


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
        self.guard = program.guard
        self.kernel = cl.Kernel(program.handle, program.source.name)
        self._queue, self._program, self._status = queue, program, status
        self._grid, self.local_size = _Sizes(), (program.source.group_size, 1)
        handles = ctypes.c_void_p(queue.int_ptr), ctypes.c_void_p(self.kernel.int_ptr)
        #: The arguments of `clEnqueueNDRangeKernel`.
        self.call = (*handles, 2, None, self._grid, _Sizes(*self.local_size), 0, None, None)
        self._has_table = ARGUMENT_TABLE in program.source.text
        count = 1 if self._has_table else -(-len(arguments) // _LANES)
        self._integers: list[object] = [_UNKNOWN] * count
        self._first_integers = self.kernel.num_args - count
        buffers = self._first_integers - 1 - bool(status)
        if status:
            self.kernel.set_arg(buffers + 1, status.memory)
        self.resize(groups, arguments)
        # What the driver has been told. While a change is under way that is unknown.
        self._regions: list[object] = [None] * buffers
        self._sent = b""
        self._offsets = [0] * MAX_BUFFERS

    @property
    def global_size(self) -> tuple[int, ...]:
        return tuple(self._grid)

    def resize(self, groups: int, arguments: Sequence[int]) -> None:
        columns, rows = fold_grid(groups)
        self._grid[:] = [columns * self.local_size[0], rows]
        try:
            for number, parameter in enumerate(self._parameters(arguments)):
                if self._has_table or parameter != self._integers[number]:
                    self._integers[number] = _UNKNOWN
                    self.kernel.set_arg(self._first_integers + number, parameter)
                    self._integers[number] = parameter
        except cl.Error as error:
            raise DeviceError(f"a kernel's integers cannot be set: {error}") from None

    def bind(self, index: int, region: Region | None) -> None:
        if region == self._regions[index]:
            return
        self._regions[index] = _UNKNOWN
        try:
            if region is None:
                # Some drivers keep an argument's memory until it is replaced.
                self.kernel.set_arg(index, None)
            else:
                assert isinstance(region.buffer, OpenCLBuffer)
                self.kernel.set_arg(index, region.buffer.memory)
                self._offsets[index] = region.offset // 4
                if (offsets := _OFFSETS.pack(*self._offsets)) != self._sent:
                    self._sent = b""
                    self.kernel.set_arg(len(self._regions), offsets)
                    self._sent = offsets
        except cl.Error as error:
            raise DeviceError(f"a buffer cannot be bound: {error}") from None
        self._regions[index] = region

    def _parameters(self, arguments: Sequence[int]) -> Sequence[bytes | cl.Buffer]:
        """Vectors, or one buffer where those would be more than the device takes."""
        if self._has_table:
            flags = cl.mem_flags.READ_ONLY | cl.mem_flags.COPY_HOST_PTR
            return [cl.Buffer(self._queue.context, flags, hostbuf=np.array(arguments, np.int32))]
        packed = struct.pack(f"{len(arguments)}i{-len(arguments) % _LANES * 4}x", *arguments)
        return [packed[at : at + 4 * _LANES] for at in range(0, len(packed), 4 * _LANES)]


def enqueue(launches: Sequence[OpenCLLaunch]) -> None:
    """Asks for no events: pyopencl always does, and that adds a quarter to a launch."""
    call = function("clEnqueueNDRangeKernel", is_brief=True)
    for launch in launches:
        if status := call(*launch.call):
            raise failure(f"launching {launch.kernel.function_name}", status)

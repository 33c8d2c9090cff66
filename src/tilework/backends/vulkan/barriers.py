"""Barriers, which stand only before a command that depends on one since the last."""

import ctypes
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.calls import vk

# Stages, and then kinds of access.
_INDIRECT, _COMPUTE, _TRANSFER, _HOST = 0x2, 0x800, 0x1000, 0x4000
_GRID_READ, _UNIFORM_READ, _SHADER_READ, _SHADER_WRITE = 0x1, 0x8, 0x20, 0x40
_TRANSFER_READ, _TRANSFER_WRITE, _HOST_READ = 0x800, 0x1000, 0x2000


def _barrier(after: int, before: int, written: int, wanted: int) -> tuple[object, ...]:
    """The arguments of `vkCmdPipelineBarrier` that follow the command buffer."""
    memory = s.MemoryBarrier(srcAccessMask=written, dstAccessMask=wanted)
    return after, before, 0, 1, ctypes.byref(memory), 0, None, 0, None


BETWEEN_LAUNCHES = _barrier(_COMPUTE, _COMPUTE, _SHADER_WRITE, _SHADER_READ | _SHADER_WRITE)
_COMPLETE = _barrier(
    _INDIRECT | _COMPUTE | _TRANSFER,
    _INDIRECT | _COMPUTE | _TRANSFER | _HOST,
    _SHADER_WRITE | _TRANSFER_WRITE,
    (_GRID_READ | _UNIFORM_READ | _SHADER_READ | _TRANSFER_READ | _HOST_READ)
    | (_SHADER_WRITE | _TRANSFER_WRITE),
)


class Span(NamedTuple):
    """Bytes of a `VkBuffer`."""

    buffer: int
    offset: int
    nbytes: int
    #: Of its first byte, among all the buffers that the process has had. Handles are used again.
    address: int

    def part(self, offset: int, nbytes: int) -> "Span":
        return Span(self.buffer, self.offset + offset, nbytes, self.address + offset)


class _Ranges(list[int]):
    """Where each of some disjoint ranges starts and ends, in order."""

    def meets(self, span: Span) -> bool:
        after = bisect_right(self, span.address)
        return after % 2 == 1 or (after < len(self) and self[after] < span.address + span.nbytes)

    def add(self, span: Span) -> None:
        start, stop = span.address, span.address + span.nbytes
        first, last = bisect_left(self, start), bisect_right(self, stop)
        self[first:last] = [start] * (first % 2 == 0) + [stop] * (last % 2 == 0)


class Accesses:
    """Those of one command buffer since its last barrier."""

    def __init__(self, commands: int, barrier: tuple[object, ...] = _COMPLETE) -> None:
        self._commands, self._barrier = commands, barrier
        self._read, self._written = _Ranges(), _Ranges()

    def add(self, reads: Sequence[Span], write: Span) -> None:
        """Comes before each command, and records a barrier if that needs one."""
        read, written = self._read, self._written
        if any(map(written.meets, reads)) or written.meets(write) or read.meets(write):
            self.separate()
        for span in reads:
            read.add(span)
        written.add(write)

    def separate(self) -> None:
        vk.CmdPipelineBarrier(self._commands, *self._barrier)
        self._read.clear()
        self._written.clear()


def end(commands: int) -> None:
    """Whatever follows this command buffer, the host included, sees what it wrote."""
    vk.CmdPipelineBarrier(commands, *_COMPLETE)
    vk.EndCommandBuffer(commands)

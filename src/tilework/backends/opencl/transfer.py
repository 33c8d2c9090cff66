"""Copies between host arrays and device buffers."""

import os
from collections.abc import Callable, Sequence
from typing import cast

import numpy as np
import pyopencl as cl

# `cl.enqueue_copy` takes longer to choose one of these than a small copy takes.
from pyopencl._cl import _enqueue_read_buffer, _enqueue_write_buffer

from tilework.core.capabilities import ALIGNMENT
from tilework.core.threads import mapped
from tilework.core.types import UINT8, Array

STAGING_BYTES = 32 << 20
CHUNK_BYTES = 5 << 19
_COPYING_THREADS = min(4, os.cpu_count() or 1)
_PENDING_WRITES = 256
# Up to here, copying an array aside takes less time than waiting for the driver to read it.
_QUEUED_BYTES = 128 << 10

#: A buffer, an offset in it, and the bytes to fill from there.
Copy = tuple[cl.Buffer, int, Array]


class DirectTransfer:
    """For a device that shares the host's memory, where the driver's copy is the only long one."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue
        # pyopencl waits for a copy when its event is dropped, so the events are kept until then.
        self._pending: list[cl.Event] = []

    def write(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        if data.size <= _QUEUED_BYTES and len(self._pending) < _PENDING_WRITES:
            event = _enqueue_write_buffer(self._queue, memory, data.copy(), offset, None, False)
            self._pending.append(event)
        else:
            _enqueue_write_buffer(self._queue, memory, data, offset)
            self._pending.clear()

    def read(self, copies: Sequence[Copy]) -> None:
        _read_all(self._queue, copies)
        self._pending.clear()

    def finish(self) -> None:
        self._queue.finish()
        self._pending.clear()


class MappedTransfer(DirectTransfer):
    """For an integrated GPU, whose driver may stage a copy, but maps its host buffers in place.

    pyopencl queues the end of a mapping as its array is dropped, even by an exception.
    """

    def write(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        if data.size <= _QUEUED_BYTES:
            return super().write(memory, offset, data)
        self._mapped(memory, offset, data.size, cl.map_flags.WRITE_INVALIDATE_REGION)[:] = data

    def read(self, copies: Sequence[Copy]) -> None:
        """Small ones take one command so, instead of two and a wait."""
        small = []
        for memory, offset, data in copies:
            if data.size <= _QUEUED_BYTES:
                small.append((memory, offset, data))
            else:
                data[:] = self._mapped(memory, offset, data.size, cl.map_flags.READ)
        super().read(small)

    def _mapped(self, memory: cl.Buffer, offset: int, nbytes: int, access: cl.map_flags) -> Array:
        return cl.enqueue_map_buffer(self._queue, memory, access, offset, (nbytes,), UINT8)[0]


class StagedTransfer:
    """For a device across a bus, which reaches pinned memory several times faster than an array.

    Writes fill the pinned buffer from front to back and do not wait. It starts over when it is
    full, or when a wait has shown that the queue is empty. One core copies more slowly than the
    bus, so a long copy is shared among threads, and each chunk leaves as soon as it is staged.
    """

    def __init__(
        self, queue: cl.CommandQueue, capacity: int = STAGING_BYTES, chunk: int = CHUNK_BYTES
    ) -> None:
        self._queue, self._chunk = queue, chunk
        flags = cl.mem_flags.READ_WRITE | cl.mem_flags.ALLOC_HOST_PTR
        self._pinned = cl.Buffer(queue.context, flags, capacity)
        access = cast("cl.map_flags", cl.map_flags.READ | cl.map_flags.WRITE)
        mapping = cl.enqueue_map_buffer(queue, self._pinned, access, 0, (capacity,), np.dtype("u1"))
        self._staging: Array = mapping[0]
        self._used = 0
        # pyopencl waits for a copy when its event is dropped, so the events are kept until then.
        self._pending: list[cl.Event] = []

    def write(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        for start in range(0, data.size, self._staging.size):
            self._write_part(memory, offset + start, data[start : start + self._staging.size])

    def read(self, copies: Sequence[Copy]) -> None:
        # The queue is in order, so the staged writes have left before a read overwrites them.
        # Should the reads be cut short, the next write waits for those that are queued.
        self._used = self._staging.size
        short: list[list[Copy]] = [[]]
        room = self._staging.size
        for memory, offset, data in copies:
            if data.size > self._chunk:
                for at in range(0, data.size, self._staging.size):
                    self._read_long(memory, offset + at, data[at : at + self._staging.size])
                continue
            if data.size > room:
                short.append([])
                room = self._staging.size
            short[-1].append((memory, offset, data))
            room -= _aligned(data.size)
        for together in short:
            self._read_short(together)
        self._start_over()

    def finish(self) -> None:
        self._queue.finish()
        self._start_over()

    def _write_part(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        if self._used + data.size > self._staging.size or len(self._pending) > _PENDING_WRITES:
            self.finish()
        staged = self._staging[self._used : self._used + data.size]
        self._used += _aligned(data.size)
        # Equal chunks, since a short last one would not repay its thread and its command.
        size = _aligned(-(-data.size // max(round(data.size / self._chunk), 1)))

        def send(start: int) -> None:
            chunk = staged[start : start + size]
            chunk[:] = data[start : start + size]
            event = _enqueue_write_buffer(self._queue, memory, chunk, offset + start, None, False)
            self._pending.append(event)
            self._queue.flush()

        _share(send, range(0, data.size, size))

    def _read_short(self, copies: Sequence[Copy]) -> None:
        staged, used = [], 0
        for memory, offset, data in copies:
            staged.append((memory, offset, self._staging[used : used + data.size]))
            used += _aligned(data.size)
        _read_all(self._queue, staged)
        for (_, _, data), (_, _, arrived) in zip(copies, staged, strict=True):
            data[:] = arrived

    def _read_long(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        staged, starts = self._staging[: data.size], range(0, data.size, self._chunk)
        arrivals = {
            at: _enqueue_read_buffer(
                self._queue, memory, staged[at : at + self._chunk], offset + at, None, False
            )
            for at in starts
        }

        def receive(start: int) -> None:
            arrivals[start].wait()
            data[start : start + self._chunk] = staged[start : start + self._chunk]

        _share(receive, starts)

    def _start_over(self) -> None:
        self._pending.clear()
        self._used = 0


def bring_up_to_date(queue: cl.CommandQueue, memory: cl.Buffer) -> None:
    """Queues what makes the host's memory under a buffer current, if the driver works on a copy.

    That is a mapping, whose end pyopencl queues as it is dropped. A read would copy onto itself.
    """
    shape = (memory.size,)
    cl.enqueue_map_buffer(queue, memory, cl.map_flags.READ, 0, shape, UINT8, is_blocking=False)


def _aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


def _read_all(queue: cl.CommandQueue, copies: Sequence[Copy]) -> None:
    """Waits only for the last. pyopencl would wait for another if its event were dropped."""
    if len(copies) == 1:
        ((memory, offset, data),) = copies
        _enqueue_read_buffer(queue, memory, data, offset)
        return
    events = [
        _enqueue_read_buffer(queue, memory, data, offset, None, number == len(copies))
        for number, (memory, offset, data) in enumerate(copies, 1)
    ]
    events.clear()


def _share(copy: Callable[[int], None], starts: Sequence[int]) -> None:
    """Calls `copy` for each start, here and on as many helpers as have two chunks each."""
    if len(starts) == 1:
        return copy(0)
    list(mapped(copy, starts, min(_COPYING_THREADS, 1 + len(starts) // 2)))

"""Copies between host arrays and device buffers."""

import os
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import cast

import numpy as np
import pyopencl as cl

# `cl.enqueue_copy` takes longer to choose one of these than a small copy takes.
from pyopencl._cl import _enqueue_read_buffer, _enqueue_write_buffer

from tilework.core.capabilities import ALIGNMENT
from tilework.core.threads import submit
from tilework.core.types import Array

STAGING_BYTES = 32 << 20
CHUNK_BYTES = 5 << 19
_COPYING_THREADS = 4
_PENDING_WRITES = 256


class DirectTransfer:
    """For a device that shares the host's memory, where the driver's copy is the only one."""

    def __init__(self, queue: cl.CommandQueue) -> None:
        self._queue = queue

    def write(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        _enqueue_write_buffer(self._queue, memory, data, offset)

    def read(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        _enqueue_read_buffer(self._queue, memory, data, offset)


class StagedTransfer:
    """For a device across a bus, which reaches pinned memory several times faster than an array.

    Writes fill the pinned buffer from front to back and do not wait. It starts over when it is
    full, or when a read has shown that the queue is empty. One core copies more slowly than the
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
        self._helpers = min(_COPYING_THREADS, os.cpu_count() or 1) - 1
        self._threads = ThreadPoolExecutor(max(self._helpers, 1), "tilework-copy")

    def write(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        for start in range(0, data.size, self._staging.size):
            self._write_part(memory, offset + start, data[start : start + self._staging.size])

    def read(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        for start in range(0, data.size, self._staging.size):
            self._read_part(memory, offset + start, data[start : start + self._staging.size])

    def _write_part(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        if self._used + data.size > self._staging.size or len(self._pending) > _PENDING_WRITES:
            cl.wait_for_events(self._pending)
            self._start_over()
        staged = self._staging[self._used : self._used + data.size]
        self._used += -(-data.size // ALIGNMENT) * ALIGNMENT

        def send(start: int) -> None:
            chunk = staged[start : start + self._chunk]
            chunk[:] = data[start : start + self._chunk]
            event = _enqueue_write_buffer(self._queue, memory, chunk, offset + start, None, False)
            self._pending.append(event)
            self._queue.flush()

        self._share(send, range(0, data.size, self._chunk))

    def _read_part(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        # The queue is in order, so the staged writes have left before this overwrites them.
        staged = self._staging[: data.size]
        if data.size <= self._chunk:
            _enqueue_read_buffer(self._queue, memory, staged, offset)
            data[:] = staged
        else:
            starts = range(0, data.size, self._chunk)
            arrivals = {
                at: _enqueue_read_buffer(
                    self._queue, memory, staged[at : at + self._chunk], offset + at, None, False
                )
                for at in starts
            }

            def receive(start: int) -> None:
                arrivals[start].wait()
                data[start : start + self._chunk] = staged[start : start + self._chunk]

            self._share(receive, starts)
        self._start_over()

    def _start_over(self) -> None:
        self._pending.clear()
        self._used = 0

    def _share(self, copy: Callable[[int], None], starts: Sequence[int]) -> None:
        """Calls `copy` for each start, here and on as many helpers as have two chunks each."""
        if len(starts) == 1:
            return copy(0)
        waiting = deque(starts)

        def drain() -> None:
            while True:
                try:
                    start = waiting.popleft()
                except IndexError:
                    return
                copy(start)

        helpers = [
            submit(self._threads, drain) for _ in range(min(self._helpers, len(starts) // 2))
        ]
        try:
            drain()
        finally:
            wait(helpers)
        for helper in helpers:
            helper.result()

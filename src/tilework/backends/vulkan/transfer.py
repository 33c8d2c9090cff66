"""Copies between host arrays and buffers: in place where they are mapped, and else staged."""

import os
from collections.abc import Sequence
from functools import cached_property
from typing import cast

from tilework.backends.device import Region
from tilework.backends.vulkan.memory import Block, Memory, VulkanBuffer, aligned, span_of
from tilework.backends.vulkan.queue import Queue
from tilework.core.threads import mapped
from tilework.core.types import Array

STAGING_BYTES = 32 << 20
# A part of a long copy crosses the bus while the next is staged.
_PARTS = 4
_SHARE_BYTES = 2 << 20
_COPYING_THREADS = min(4, os.cpu_count() or 1)
_MOST_UNSENT = 256


class Transfer:
    """The staging block is filled from front to back. It starts over when the queue is idle."""

    def __init__(self, queue: Queue, memory: Memory, capacity: int = STAGING_BYTES) -> None:
        self._queue, self._memory, self._capacity = queue, memory, capacity
        self._part = capacity // _PARTS
        self._used = 0

    def write(self, region: Region, data: Array) -> None:
        queue, buffer = self._queue, cast("VulkanBuffer", region.buffer)
        is_idle = queue.is_idle()
        if buffer.block.content is not None and (is_idle or buffer.is_unused):
            return write_in_place(region, data)
        if is_idle:
            self._used = 0
        staging, target = self._staging, span_of(region)
        assert staging.content is not None
        for start in range(0, data.size, self._part):
            part = data[start : start + self._part]
            if self._used + part.size > self._capacity:
                queue.finish()
                self._used = 0
            offset = self._take(part.size)
            _copy(staging.content, offset, part)
            staging.synchronize(offset, part.size, to_host=False)
            queue.add((staging.span.part(offset, part.size), target.part(start, part.size)))
            if part.size == self._part or len(queue.queued) >= _MOST_UNSENT:
                queue.submit()

    def read(self, copies: Sequence[tuple[Region, Array]]) -> None:
        """Waits once, unless what must be staged is more than the staging block holds."""
        queue, in_place = self._queue, []
        staged: list[tuple[Block, int, Array]] = []
        for region, data in copies:
            buffer = cast("VulkanBuffer", region.buffer)
            if buffer.block.is_readable:
                in_place.append((buffer.block, buffer.span.offset + region.offset, data))
                continue
            for start in range(0, data.size, self._part):
                part = data[start : start + self._part]
                if self._used + part.size > self._capacity:
                    self._receive(staged)
                    staged = []
                offset = self._take(part.size)
                source = span_of(region).part(start, part.size)
                queue.add((source, self._staging.span.part(offset, part.size)))
                staged.append((self._staging, offset, part))
        self._receive(staged + in_place)

    @cached_property
    def _staging(self) -> Block:
        return self._memory.staging(self._capacity)

    def _take(self, nbytes: int) -> int:
        offset = self._used
        self._used = offset + aligned(nbytes)
        return offset

    def _receive(self, copies: Sequence[tuple[Block, int, Array]]) -> None:
        self._queue.finish()
        self._used = 0
        for block, offset, data in copies:
            assert block.content is not None
            block.synchronize(offset, data.size, to_host=True)
            _copy(data, 0, block.content[offset : offset + data.size])


def write_in_place(region: Region, data: Array) -> None:
    """Into a mapped buffer that no queued work uses. Later submissions see it."""
    buffer = cast("VulkanBuffer", region.buffer)
    assert buffer.block.content is not None
    _copy(buffer.block.content, buffer.span.offset + region.offset, data)


def _copy(target: Array, offset: int, source: Array) -> None:
    """One core copies more slowly than a bus, so a long copy is shared among threads."""
    if source.size <= _SHARE_BYTES:
        target[offset : offset + source.size] = source
        return

    def share(start: int) -> None:
        _copy(target, offset + start, source[start : start + _SHARE_BYTES])

    list(mapped(share, range(0, source.size, _SHARE_BYTES), _COPYING_THREADS))

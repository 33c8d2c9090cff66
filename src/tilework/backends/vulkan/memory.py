"""Device memory. Small buffers share blocks, because a driver may allow only 4,096 allocations."""

import ctypes
import itertools
from bisect import bisect_left
from collections.abc import Sequence
from contextlib import suppress
from functools import partial

import numpy as np

from tilework.backends.device import Buffer, Region
from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.barriers import Span
from tilework.backends.vulkan.calls import OutOfMemoryError, create, vk
from tilework.backends.vulkan.physical import PhysicalDevice
from tilework.backends.vulkan.queue import Queue
from tilework.core.capabilities import ALIGNMENT
from tilework.core.errors import DeviceError
from tilework.core.types import Array

_LOCAL, _VISIBLE, _COHERENT, _CACHED = 1, 2, 4, 8
_MAPPED = _VISIBLE | _COHERENT
# The properties that are looked for, best first. An integrated GPU may call only a small part of
# the memory local, and reaches the rest as quickly.
_ON_A_CARD = (_LOCAL,)
_SHARED = (_LOCAL | _MAPPED | _CACHED, _LOCAL | _MAPPED, _LOCAL, _MAPPED | _CACHED, _MAPPED)
# A card's window for the host. It is quick to write, but slow to read, and often small.
_WINDOW = (_LOCAL | _MAPPED,)
_STAGING = (_MAPPED | _CACHED, _VISIBLE | _CACHED, _MAPPED)
# Copies from and to it, images, uniforms, storage and grids.
_USAGE = 0x1 | 0x2 | 0x4 | 0x10 | 0x20 | 0x100
_BLOCK_BYTES, _SMALL_BYTES = 16 << 20, 1 << 20
# A longer input is staged, so that its parts overlap, and the window is left to others.
_WINDOW_BYTES = 4 << 20

_addresses = itertools.count(0, 1 << 40)


def aligned(nbytes: int) -> int:
    return max(-(-nbytes // ALIGNMENT), 1) * ALIGNMENT


def _has_cached_memory(physical: PhysicalDevice) -> bool:
    """Without any, as on the Raspberry Pi, a staging block would be as slow to read."""
    kinds = physical.memory.memoryTypes[: physical.memory.memoryTypeCount]
    return any(kind.propertyFlags & _CACHED for kind in kinds)


class Block:
    """One allocation, with one `VkBuffer` over all of it."""

    def __init__(
        self, device: int, physical: PhysicalDevice, nbytes: int, wishes: Sequence[int]
    ) -> None:
        self._device, self._memory, self.wishes = device, 0, wishes
        buffer = create(vk.CreateBuffer, device, s.BufferCreateInfo(size=nbytes, usage=_USAGE))
        self.span = Span(buffer, 0, nbytes, next(_addresses))
        #: Its bytes, if the host may touch them.
        self.content: Array | None = None
        #: The start and the end of each free part, in order.
        self.gaps = [(0, nbytes)]
        try:
            self._memory, self._flags = self._allocated(physical, wishes)
            vk.BindBufferMemory(device, buffer, self._memory, 0)
            if wishes is _STAGING or (wishes is not _ON_A_CARD and self._flags & _COHERENT):
                self.content = self._mapped()
        except DeviceError:
            self.destroy()
            raise
        #: The host reads memory that it does not cache at a small part of a copy's speed.
        is_fast = bool(self._flags & _CACHED) or not _has_cached_memory(physical)
        self.is_readable = self.content is not None and wishes is not _WINDOW and is_fast

    def take(self, nbytes: int) -> int | None:
        """The offset of the first free part that is large enough."""
        for index, (start, stop) in enumerate(self.gaps):
            if stop - start >= nbytes:
                self.gaps[index : index + 1] = [(start + nbytes, stop)] * (stop - start > nbytes)
                return start
        return None

    def give_back(self, start: int, stop: int) -> None:
        gaps = self.gaps
        first = last = bisect_left(gaps, (start, stop))
        if first and gaps[first - 1][1] == start:
            first -= 1
            start = gaps[first][0]
        if last < len(gaps) and gaps[last][0] == stop:
            stop = gaps[last][1]
            last += 1
        gaps[first:last] = [(start, stop)]

    def synchronize(self, offset: int, nbytes: int, *, to_host: bool) -> None:
        """For memory whose cache the device does not see."""
        if not self._flags & _COHERENT:
            part = s.MappedMemoryRange(memory=self._memory, offset=offset, size=aligned(nbytes))
            function = vk.InvalidateMappedMemoryRanges if to_host else vk.FlushMappedMemoryRanges
            function(self._device, 1, ctypes.byref(part))

    def destroy(self) -> None:
        self.content = None
        vk.DestroyBuffer(self._device, self.span.buffer, None)
        vk.FreeMemory(self._device, self._memory, None)

    def _allocated(self, physical: PhysicalDevice, wishes: Sequence[int]) -> tuple[int, int]:
        needs, memory = s.MemoryRequirements(), physical.memory
        vk.GetBufferMemoryRequirements(self._device, self.span.buffer, ctypes.byref(needs))
        # Types with further properties are protected, or slow for debugging's sake.
        usable = {
            index: kind.propertyFlags
            for index, kind in enumerate(memory.memoryTypes[: memory.memoryTypeCount])
            if needs.memoryTypeBits >> index & 1
            and kind.propertyFlags < 2 * _CACHED
            and memory.memoryHeaps[kind.heapIndex].size >= needs.size
        }
        # A driver lists a type before those that have the same properties and more.
        suited = (i for wish in wishes for i, flags in usable.items() if flags & wish == wish)
        for index in dict.fromkeys(suited):
            info = s.MemoryAllocateInfo(allocationSize=needs.size, memoryTypeIndex=index)
            with suppress(OutOfMemoryError):
                return create(vk.AllocateMemory, self._device, info), usable[index]
        raise OutOfMemoryError(f"{physical.name} has no {needs.size} bytes of memory left")

    def _mapped(self) -> Array:
        address = ctypes.c_void_p()
        vk.MapMemory(self._device, self._memory, 0, 2**64 - 1, 0, ctypes.byref(address))
        content = (ctypes.c_uint8 * self.span.nbytes).from_address(address.value or 0)
        return np.frombuffer(memoryview(content), np.uint8)


class VulkanBuffer(Buffer):
    def __init__(self, block: Block, offset: int, nbytes: int) -> None:
        self.block, self.nbytes = block, nbytes
        #: With its padding.
        self.span = block.span.part(offset, aligned(nbytes))
        #: No command has named it yet, so the host may write it while others run.
        self.is_unused = True


def span_of(region: Region) -> Span:
    """For a command. It ends with the buffer, at the latest."""
    buffer, offset, nbytes = region
    assert isinstance(buffer, VulkanBuffer)
    buffer.is_unused = False
    whole = buffer.span
    if not offset and nbytes >= whole.nbytes:
        return whole
    return whole.part(offset, min(nbytes, whole.nbytes - offset))


class Memory:
    """The caller holds the device, except for `writable`."""

    def __init__(self, queue: Queue, physical: PhysicalDevice) -> None:
        self._queue, self._physical = queue, physical
        self._wishes = _SHARED if physical.shares_memory else _ON_A_CARD
        self._shared_blocks: list[Block] = []

    def allocate(self, nbytes: int) -> VulkanBuffer:
        self._queue.is_idle()
        try:
            return self._allocate(nbytes, self._wishes)
        except OutOfMemoryError:
            # Queued work holds on to what has been let go.
            self._queue.finish()
            return self._allocate(nbytes, self._wishes)

    def allocate_input(self, nbytes: int) -> VulkanBuffer:
        """In a card's window, if it has one with room."""
        if self._wishes is _ON_A_CARD and nbytes <= _WINDOW_BYTES:
            self._queue.is_idle()
            with suppress(OutOfMemoryError):
                return self._allocate(nbytes, _WINDOW)
        return self.allocate(nbytes)

    def writable(self, nbytes: int) -> VulkanBuffer | None:
        """A buffer that the host can fill without a command, if there is memory for one."""
        with suppress(OutOfMemoryError):
            buffer = self._alone(nbytes, _SHARED if self._physical.shares_memory else _WINDOW)
            return None if buffer.block.content is None else buffer
        return None

    def staging(self, nbytes: int) -> Block:
        return Block(self._queue.device, self._physical, nbytes, _STAGING)

    def _allocate(self, nbytes: int, wishes: Sequence[int]) -> VulkanBuffer:
        size = aligned(nbytes)
        if size > _SMALL_BYTES:
            return self._alone(nbytes, wishes)
        while True:
            for block in self._shared_blocks:
                if block.wishes is wishes and (offset := block.take(size)) is not None:
                    buffer = VulkanBuffer(block, offset, nbytes)
                    self._queue.dispose_of(buffer, partial(self._free, block, offset, size))
                    return buffer
            self._shared_blocks.append(
                Block(self._queue.device, self._physical, _BLOCK_BYTES, wishes)
            )

    def _alone(self, nbytes: int, wishes: Sequence[int]) -> VulkanBuffer:
        block = Block(self._queue.device, self._physical, aligned(nbytes), wishes)
        buffer = VulkanBuffer(block, 0, nbytes)
        self._queue.dispose_of(buffer, block.destroy)
        return buffer

    def _free(self, block: Block, offset: int, nbytes: int) -> None:
        block.give_back(offset, offset + nbytes)
        first = next(x for x in self._shared_blocks if x.wishes is block.wishes)
        if block.gaps == [(0, _BLOCK_BYTES)] and block is not first:
            self._shared_blocks.remove(block)
            block.destroy()

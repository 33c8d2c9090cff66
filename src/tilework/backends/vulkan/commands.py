"""Recording launches into a command buffer."""

import ctypes
from array import array
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.barriers import BETWEEN_LAUNCHES, Accesses, Span, end
from tilework.backends.vulkan.calls import create, vk
from tilework.backends.vulkan.images import image_set
from tilework.backends.vulkan.programs import STORAGE, UNIFORM, Layout
from tilework.backends.vulkan.queue import Queue
from tilework.core.kernel import Image

_COMPUTE, _LAST_STAGE = 1, 0x2000
_WRITE = s.WriteDescriptorSet().sType
# A `VkDescriptorBufferInfo` is the first three fields of a span.
_INFO_BYTES = 24


class Dispatch(NamedTuple):
    pipeline: int
    #: The groups along each axis, or where the device reads them.
    grid: list[int] | Span
    arguments: Span
    status: Span | None
    images: Sequence[Image]
    #: The last is written.
    buffers: Sequence[Span] = ()


class Commands:
    """A command buffer with its descriptors. Neither changes, so it can be queued at any time."""

    def __init__(
        self, queue: Queue, layout: Layout, dispatches: Sequence[Dispatch], clock: int | None = None
    ) -> None:
        """With a `clock`, which is a query pool, they run one by one between timestamps."""
        sets = self._descriptor_sets(queue, layout, dispatches)
        self.handle = commands = queue.begin(self)
        accesses, bound = Accesses(commands, BETWEEN_LAUNCHES), None
        if clock:
            vk.CmdResetQueryPool(commands, clock, 0, len(dispatches) + 1)
            vk.CmdWriteTimestamp(commands, _LAST_STAGE, clock, 0)
        for number, (pipeline, grid, _, _, images, buffers) in enumerate(dispatches):
            accesses.add(buffers[:-1], buffers[-1])
            if pipeline != bound:
                vk.CmdBindPipeline(commands, _COMPUTE, bound := pipeline)
            one = ctypes.byref(sets, 8 * number)
            vk.CmdBindDescriptorSets(commands, _COMPUTE, layout.of_pipelines, 0, 1, one, 0, None)
            if images:
                of_set, whole = layout.with_images(len(images))
                second = image_set(queue, self, of_set, images, buffers)
                vk.CmdBindDescriptorSets(commands, _COMPUTE, whole, 1, 1, second, 0, None)
            if isinstance(grid, Span):
                vk.CmdDispatchIndirect(commands, grid.buffer, grid.offset)
            else:
                vk.CmdDispatch(commands, *grid)
            if clock:
                vk.CmdWriteTimestamp(commands, _LAST_STAGE, clock, number + 1)
                accesses.separate()
        end(commands)

    def _descriptor_sets(
        self, queue: Queue, layout: Layout, dispatches: Sequence[Dispatch]
    ) -> ctypes.Array[ctypes.c_uint64]:
        device, count, stored = queue.device, len(dispatches), 1 + layout.buffers
        sizes = s.array("u", UNIFORM, count, STORAGE, count * stored)
        info = s.DescriptorPoolCreateInfo(maxSets=count, poolSizeCount=2, pPoolSizes=sizes)
        pool = create(vk.CreateDescriptorPool, device, info)
        queue.dispose_of(self, partial(vk.DestroyDescriptorPool, device, pool, None))
        sets, layouts = (ctypes.c_uint64 * count)(), s.array("h", *[layout.of_sets] * count)
        info = s.SetAllocateInfo(descriptorPool=pool, descriptorSetCount=count, pSetLayouts=layouts)
        vk.AllocateDescriptorSets(device, ctypes.byref(info), sets)
        fields: list[int] = []
        for _, _, arguments, status, _, buffers in dispatches:
            # Some drivers look at every descriptor, so those that a kernel lacks repeat its last.
            for span in (arguments, status or buffers[-1], *buffers):
                fields += span[:3]
            fields += buffers[-1][:3] * (layout.buffers - len(buffers))
        infos = array("Q", fields)
        address, writes = infos.buffer_info()[0], (s.WriteDescriptorSet * (2 * count))()
        for number, write in enumerate(writes):
            index, is_storage = divmod(number, 2)
            write.sType, write.dstSet, write.dstBinding = _WRITE, sets[index], is_storage
            # One write runs on through the following bindings of its type.
            write.descriptorType = STORAGE if is_storage else UNIFORM
            write.descriptorCount = stored if is_storage else 1
            write.pBufferInfo = address + (index * (1 + stored) + is_storage) * _INFO_BYTES
        vk.UpdateDescriptorSets(device, len(writes), writes, 0, None)
        return sets

"""Uniform texel buffers over the memory of a launch's buffers. They are its second set."""

import ctypes
from collections.abc import Sequence
from functools import partial

from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.barriers import Span
from tilework.backends.vulkan.calls import create, vk
from tilework.backends.vulkan.programs import TEXELS
from tilework.backends.vulkan.queue import Queue
from tilework.core.kernel import Image

# VK_FORMAT_R32_UINT, and those of two and of four such words.
_FORMATS = {1: 98, 2: 101, 4: 107}


def image_set(
    queue: Queue, owner: object, layout: int, images: Sequence[Image], buffers: Sequence[Span]
) -> ctypes.Array[ctypes.c_uint64]:
    """One descriptor set, which lasts as long as `owner`."""
    device, count = queue.device, len(images)
    views, sets = s.array("h", *[0] * count), s.array("h", 0)
    for number, image in enumerate(images):
        buffer, offset, nbytes, _ = buffers[image.buffer]
        info = s.BufferViewCreateInfo(
            buffer=buffer, format=_FORMATS[image.words], offset=offset, range=image.reach(nbytes)
        )
        views[number] = view = create(vk.CreateBufferView, device, info)
        queue.dispose_of(owner, partial(vk.DestroyBufferView, device, view, None))
    sizes = s.array("u", TEXELS, count)
    info = s.DescriptorPoolCreateInfo(maxSets=1, poolSizeCount=1, pPoolSizes=sizes)
    pool = create(vk.CreateDescriptorPool, device, info)
    queue.dispose_of(owner, partial(vk.DestroyDescriptorPool, device, pool, None))
    layouts = s.array("h", layout)
    info = s.SetAllocateInfo(descriptorPool=pool, descriptorSetCount=1, pSetLayouts=layouts)
    vk.AllocateDescriptorSets(device, ctypes.byref(info), sets)
    write = s.WriteDescriptorSet(
        dstSet=sets[0], descriptorCount=count, descriptorType=TEXELS, pTexelBufferView=views
    )
    vk.UpdateDescriptorSets(device, 1, ctypes.byref(write), 0, None)
    return sets

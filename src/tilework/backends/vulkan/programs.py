"""Compute pipelines, and the one layout that they all begin with."""

import ctypes
from contextlib import suppress
from functools import partial

from tilework.backends.common import Built
from tilework.backends.device import Program
from tilework.backends.glsl.dialect import SUBGROUPS
from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.calls import create, vk
from tilework.backends.vulkan.compiler import is_spirv, to_spirv
from tilework.backends.vulkan.physical import PhysicalDevice
from tilework.backends.vulkan.queue import Queue
from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelSource

TEXELS, UNIFORM, STORAGE = 4, 6, 7
_COMPUTE_STAGE, _FULL_SUBGROUPS = 0x20, 0x2


class Layout:
    """Binding 0 has the integer arguments and 1 the status. The kernel's buffers follow."""

    def __init__(self, device: int, buffers: int) -> None:
        self.buffers, self._device = buffers, device
        self.of_sets = self._of_set([UNIFORM, *[STORAGE] * (1 + buffers)])
        self.of_pipelines = self._of_pipeline(self.of_sets)
        self._with_images: dict[int, tuple[int, int]] = {}

    def with_images(self, count: int) -> tuple[int, int]:
        """The layout of a second set that has so many images, and that of its pipelines."""
        if count not in self._with_images:
            images = self._of_set([TEXELS] * count)
            self._with_images[count] = images, self._of_pipeline(self.of_sets, images)
        return self._with_images[count]

    def _of_set(self, kinds: list[int]) -> int:
        bindings = (s.SetLayoutBinding * len(kinds))()
        for number, (binding, kind) in enumerate(zip(bindings, kinds, strict=True)):
            binding.binding, binding.descriptorType = number, kind
            binding.descriptorCount, binding.stageFlags = 1, _COMPUTE_STAGE
        info = s.SetLayoutCreateInfo(bindingCount=len(kinds), pBindings=bindings)
        return create(vk.CreateDescriptorSetLayout, self._device, info)

    def _of_pipeline(self, *sets: int) -> int:
        info = s.PipelineLayoutCreateInfo(setLayoutCount=len(sets), pSetLayouts=s.array("h", *sets))
        return create(vk.CreatePipelineLayout, self._device, info)


class VulkanProgram(Program):
    def __init__(
        self, queue: Queue, layout: Layout, source: KernelSource, spirv: bytes, subgroup_size: int
    ) -> None:
        """A `subgroup_size` of 0 leaves that to the driver."""
        device, code = queue.device, ctypes.create_string_buffer(spirv)
        info = s.ShaderModuleCreateInfo(codeSize=len(spirv), pCode=code)
        module, handles = create(vk.CreateShaderModule, device, info), s.array("h", 0)
        try:
            size = s.RequiredSubgroupSize(requiredSubgroupSize=subgroup_size)
            full = {"pNext": size, "flags": _FULL_SUBGROUPS} if subgroup_size else {}
            stage = s.ShaderStageCreateInfo(
                stage=_COMPUTE_STAGE, module=module, pName=b"main", **full
            )
            count = len(source.images)
            whole = layout.with_images(count)[1] if count else layout.of_pipelines
            info = s.ComputePipelineCreateInfo(stage=stage, layout=whole)
            vk.CreateComputePipelines(device, 0, 1, ctypes.byref(info), None, handles)
        finally:
            vk.DestroyShaderModule(device, module, None)
        self.name, self.images, self.pipeline = source.name, source.images, handles[0]
        queue.dispose_of(self, partial(vk.DestroyPipeline, device, self.pipeline, None))


def build_program(
    queue: Queue,
    layout: Layout,
    physical: PhysicalDevice,
    limits: Capabilities,
    source: KernelSource,
    binary: bytes | None,
) -> Built:
    """Any thread may call it, without holding the device."""
    try:
        # A driver does not check its limits, and what it then does is undefined.
        size, most = limits.subgroup_size * (SUBGROUPS in source.text), limits.max_group_size
        most = min(most, size * physical.extensions.most_subgroups or most)
        if source.group_size > most:
            raise DeviceError(f"a group has at most {most} work-items")
        if binary is not None and is_spirv(binary):
            with suppress(DeviceError):
                return Built(VulkanProgram(queue, layout, source, binary, size))
        binary = to_spirv(source)
        return Built(VulkanProgram(queue, layout, source, binary, size), binary)
    except DeviceError as error:
        return Built(DeviceError(f"kernel {source.name} does not build: {error}"))

"""What a Vulkan device tells about itself without being opened, and opening it."""

import ctypes

from tilework.backends.common import MAX_GROUP_SIZE
from tilework.backends.families import family_of
from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.calls import VERSION_1_1, create, listed, vk
from tilework.backends.vulkan.extensions import Extensions
from tilework.core.capabilities import ALIGNMENT, MAX_BUFFERS, MOST_BUFFERS, Capabilities
from tilework.core.errors import DeviceError

_INTEGRATED, _CPU = 1, 4
_COMPUTE_QUEUE = 2
# As on GLES: a shader computes the offsets of its bytes in signed 32-bit integers.
_ADDRESSABLE_BYTES = 2**31 - 1


class PhysicalDevice:
    def __init__(self, instance: int, handle: int) -> None:
        self.handle, properties = handle, s.Properties()
        vk.GetPhysicalDeviceProperties(handle, ctypes.byref(properties))
        self.name: str = properties.deviceName.decode(errors="replace")
        self.limits, self.family = properties.limits, family_of(self.name)
        self.is_cpu: bool = properties.deviceType == _CPU
        self.shares_memory: bool = properties.deviceType in (_INTEGRATED, _CPU)
        if properties.apiVersion < VERSION_1_1:
            raise DeviceError(f"{self.name} cannot be used: it has Vulkan 1.0, and 1.1 is needed")
        # The device's status takes one more than the tensors do.
        if self.limits.maxPerStageDescriptorStorageBuffers <= MAX_BUFFERS:
            raise DeviceError(f"{self.name} cannot be used: its shaders bind too few buffers")
        self.queue_family, self.timestamp_bits = self._compute_queues()
        self.extensions = Extensions(instance, handle, self.is_cpu, self.family)
        ids = self.extensions.properties(s.IDProperties)
        driver = self.extensions.properties(s.DriverProperties, "VK_KHR_driver_properties")
        #: Equal for the entries of one device with one driver.
        self.key = bytes(ids.deviceUUID), bytes(ids.driverUUID), self.name
        self.driver_name = driver.driverName.decode(errors="replace") or hex(properties.vendorID)
        version = f"Vulkan {properties.apiVersion >> 22}.{properties.apiVersion >> 12 & 1023}"
        details = driver.driverInfo.decode(errors="replace") or hex(properties.driverVersion)
        self.driver_version = f"{version} | {self.driver_name} {details}"
        self.memory = s.MemoryProperties()
        vk.GetPhysicalDeviceMemoryProperties(handle, ctypes.byref(self.memory))

    def capabilities(self) -> Capabilities:
        limits, family = self.limits, self.family
        allocation = self.extensions.properties(s.Maintenance3Properties).maxMemoryAllocationSize
        largest = min(limits.maxStorageBufferRange, allocation, _ADDRESSABLE_BYTES)
        return family.member(
            max_group_size=min(
                limits.maxComputeWorkGroupInvocations,
                limits.maxComputeWorkGroupSize[0],
                MAX_GROUP_SIZE,
            ),
            local_memory_bytes=limits.maxComputeSharedMemorySize,
            max_buffer_bytes=largest // ALIGNMENT * ALIGNMENT,
            compute_units=self._compute_units() or family.typical.compute_units,
            # A card's reset loses the device. An integrated GPU's driver may kill just one job.
            stops_at_faults=not self.shares_memory,
            max_buffers=min(limits.maxPerStageDescriptorStorageBuffers - 1, MOST_BUFFERS),
            max_texels=limits.maxTexelBufferElements,
            subgroup_size=self.extensions.subgroup_size,
            matrix_shapes=self.extensions.matrix_shapes,
        )

    def open(self) -> int:
        """A logical device with one queue."""
        queues = s.DeviceQueueCreateInfo(
            queueFamilyIndex=self.queue_family, queueCount=1, pQueuePriorities=s.array("f", 1)
        )
        extras = self.extensions.requests()
        info = s.DeviceCreateInfo(queueCreateInfoCount=1, pQueueCreateInfos=queues, **extras)
        return create(vk.CreateDevice, self.handle, info)

    def _compute_queues(self) -> tuple[int, int]:
        """The first family that computes, and the bits of its clock."""
        function = vk.GetPhysicalDeviceQueueFamilyProperties
        for index, family in enumerate(listed(function, s.QueueFamilyProperties, self.handle)):
            if family.queueFlags & _COMPUTE_QUEUE:
                return index, family.timestampValidBits
        raise DeviceError(f"{self.name} cannot be used: it has no queue that computes")

    def _compute_units(self) -> int:
        """0 unless an extension tells."""
        nvidia = self.extensions.properties(s.SMBuiltinsPropertiesNV, "VK_NV_shader_sm_builtins")
        amd = self.extensions.properties(s.ShaderCorePropertiesAMD, "VK_AMD_shader_core_properties")
        arrays = amd.shaderEngineCount * amd.shaderArraysPerEngineCount
        return int(nvidia.shaderSMCount or arrays * amd.computeUnitsPerShaderArray)

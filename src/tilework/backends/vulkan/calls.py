"""The entry points of the system's Vulkan loader, as bare C functions."""

import ctypes
import os
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tilework.backends.vulkan.structures import TYPES, Structure
from tilework.core.errors import DeviceError

VERSION_1_1 = 1 << 22 | 1 << 12
LOST = "the GPU was reset, as after a kernel that ran too long; start the process again"

_OUT_OF_MEMORY, _DEVICE_LOST = (-1, -2, -10), -4
_CAUSES = {-3: "it cannot be initialised", -9: "no Vulkan 1.1 driver is installed"}
# Whether it gives a `VkResult`, a pointer or nothing, then the arguments' types.
_SIGNATURES = {
    "AllocateCommandBuffers": "r ppp",
    "AllocateDescriptorSets": "r ppp",
    "AllocateMemory": "r pppp",
    "BeginCommandBuffer": "r pp",
    "BindBufferMemory": "r phhq",
    "CmdBindDescriptorSets": "v puhuupup",
    "CmdBindPipeline": "v puh",
    "CmdCopyBuffer": "v phhup",
    "CmdDispatch": "v puuu",
    "CmdDispatchIndirect": "v phq",
    "CmdPipelineBarrier": "v puuuupupup",
    "CmdResetQueryPool": "v phuu",
    "CmdWriteTimestamp": "v puhu",
    "CreateBuffer": "r pppp",
    "CreateBufferView": "r pppp",
    "CreateCommandPool": "r pppp",
    "CreateComputePipelines": "r phuppp",
    "CreateDescriptorPool": "r pppp",
    "CreateDescriptorSetLayout": "r pppp",
    "CreateDevice": "r pppp",
    "CreateFence": "r pppp",
    "CreateInstance": "r ppp",
    "CreatePipelineLayout": "r pppp",
    "CreateQueryPool": "r pppp",
    "CreateShaderModule": "r pppp",
    "DestroyBuffer": "v php",
    "DestroyBufferView": "v php",
    "DestroyDescriptorPool": "v php",
    "DestroyPipeline": "v php",
    "DestroyQueryPool": "v php",
    "DestroyShaderModule": "v php",
    "EndCommandBuffer": "r p",
    "EnumerateDeviceExtensionProperties": "r pppp",
    "EnumerateInstanceExtensionProperties": "r ppp",
    "EnumeratePhysicalDevices": "r ppp",
    "FlushMappedMemoryRanges": "r pup",
    "FreeCommandBuffers": "v phup",
    "FreeMemory": "v php",
    "GetBufferMemoryRequirements": "v php",
    "GetDeviceQueue": "v puup",
    "GetFenceStatus": "r ph",
    "GetInstanceProcAddr": "p ps",
    "GetPhysicalDeviceFeatures2": "v pp",
    "GetPhysicalDeviceMemoryProperties": "v pp",
    "GetPhysicalDeviceProperties": "v pp",
    "GetPhysicalDeviceProperties2": "v pp",
    "GetPhysicalDeviceQueueFamilyProperties": "v ppp",
    "GetQueryPoolResults": "r phuuzpqu",
    "InvalidateMappedMemoryRanges": "r pup",
    "MapMemory": "r phqqup",
    "QueueSubmit": "r puph",
    "QueueWaitIdle": "r p",
    "ResetFences": "r pup",
    "UpdateDescriptorSets": "v pupup",
    "WaitForFences": "r pupuq",
}
# The others keep the GIL, which takes milliseconds to get back from a thread that is planning.
_SLOW = ("Memory", "Pipelines", "Device", "Devices", "Instance", "Idle", "ForFences", "Results")


class OutOfMemoryError(DeviceError):
    pass


class LostError(DeviceError):
    pass


def checked(result: int, function: Any, _: object) -> int:
    if result >= 0:
        return result
    if result == _DEVICE_LOST:
        raise LostError(LOST)
    if result in _OUT_OF_MEMORY:
        raise OutOfMemoryError(f"{function.__name__} failed: out of memory")
    raise DeviceError(f"{function.__name__} failed: {_CAUSES.get(result, f'error {result}')}")


def _loader_names() -> list[str]:
    if sys.platform != "darwin":
        return ["vulkan-1.dll" if sys.platform == "win32" else "libvulkan.so.1"]
    # macOS searches none of the places that the SDK, conda and Homebrew install into.
    roots = filter(None, [os.environ.get("VULKAN_SDK"), sys.prefix, "/opt/homebrew", "/usr/local"])
    folders = ["", *(f"{root}/lib/" for root in roots)]
    # MoltenVK also serves with no loader.
    return [x + name for name in ("libvulkan.1.dylib", "libMoltenVK.dylib") for x in folders]


class _Functions:
    """`vk.CreateBuffer` is `vkCreateBuffer`. A result that is an error is raised."""

    def __init__(self) -> None:
        for name in _loader_names():
            with suppress(OSError):
                self._slow, self._brief = ctypes.CDLL(name), ctypes.PyDLL(name)
                break
        else:
            raise DeviceError("the Vulkan loader is not installed")
        if not hasattr(self._slow, "vkEnumerateInstanceVersion"):
            raise DeviceError("the Vulkan loader is older than 1.1")

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name not in _SIGNATURES:
            raise AttributeError(name)
        result, arguments = _SIGNATURES[name].split()
        function = (self._slow if name.endswith(_SLOW) else self._brief)[f"vk{name}"]
        function.argtypes = [TYPES[letter] for letter in arguments]
        function.restype = {"r": ctypes.c_int, "p": ctypes.c_void_p, "v": None}[result]
        if result == "r":
            function.errcheck = checked  # type: ignore[assignment]
        setattr(self, name, function)
        return function


vk = _Functions()


def create(function: Callable[..., Any], parent: int, info: Structure) -> int:
    """The handle that one of the `vkCreate...` functions makes."""
    handle = ctypes.c_uint64()
    function(parent, ctypes.byref(info), None, ctypes.byref(handle))
    return handle.value


def of_instance(instance: int, name: str) -> Callable[..., Any]:
    """An extension's function that lists something of a device. The loader does not export it."""
    address = vk.GetInstanceProcAddr(instance, f"vk{name}".encode())
    if not address:
        raise DeviceError(f"the Vulkan loader does not find vk{name}")
    function: Any = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_void_p] * 3)(address)
    function.__name__, function.errcheck = f"vk{name}", checked
    return function


def listed(function: Callable[..., Any], element: Any, *owner: int | None) -> list[Any]:
    """What a function gives that is asked first for a count, and then for that many."""
    count = ctypes.c_uint32()
    function(*owner, ctypes.byref(count), None)
    elements = (element * count.value)()
    if issubclass(element, Structure):
        # One that can be extended must say what it is.
        elements[:] = [element() for _ in elements]
    function(*owner, ctypes.byref(count), elements)
    return list(elements[: count.value])

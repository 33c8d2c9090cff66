"""Listing the Vulkan devices, without opening any."""

import ctypes
import os
from typing import Any

from tilework.backends.families import SOFTWARE_SETTINGS
from tilework.backends.process import ForkGuard, environment
from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.calls import VERSION_1_1, listed, vk
from tilework.backends.vulkan.driver import VulkanDriver
from tilework.backends.vulkan.physical import PhysicalDevice
from tilework.core.errors import DeviceError

# Mesa's layer for choosing a device connects to the display, and complains if there is none.
_SETTINGS = SOFTWARE_SETTINGS | {"NODEVICE_SELECT": "1"}
_PORTABILITY, _LISTS_PORTABLE_DEVICES = b"VK_KHR_portability_enumeration", 1


def list_drivers(guard: ForkGuard) -> list[VulkanDriver | DeviceError]:
    found: dict[object, PhysicalDevice] = {}
    faults = []
    with environment({name: os.environ.get(name, x) for name, x in _SETTINGS.items()}):
        application = s.ApplicationInfo(pEngineName=b"Tilework", apiVersion=VERSION_1_1)
        info = s.InstanceCreateInfo(pApplicationInfo=application, **_portability())
        instance = ctypes.c_void_p()
        vk.CreateInstance(ctypes.byref(info), None, ctypes.byref(instance))
        for handle in listed(vk.EnumeratePhysicalDevices, ctypes.c_void_p, instance.value):
            try:
                device = PhysicalDevice(instance.value or 0, handle)
            except DeviceError as error:
                faults.append(error)
            else:
                # Two manifests for one driver list its devices twice.
                found.setdefault(device.key, device)
    cards_first = sorted(found.values(), key=lambda device: device.shares_memory)
    return [*(VulkanDriver(device, guard) for device in cards_first), *faults]


def _portability() -> dict[str, Any]:
    """Unless it is asked, the loader hides drivers that do not fully conform, such as MoltenVK."""
    found = listed(vk.EnumerateInstanceExtensionProperties, s.ExtensionProperties, None)
    if all(x.extensionName != _PORTABILITY for x in found):
        return {}
    return {
        "flags": _LISTS_PORTABLE_DEVICES,
        "enabledExtensionCount": 1,
        "ppEnabledExtensionNames": s.array("s", _PORTABILITY),
    }

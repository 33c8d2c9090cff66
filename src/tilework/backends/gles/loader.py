"""Listing the GLES devices. A device tells its name only to a context, so each gets one here."""

import ctypes
import os

from tilework.backends.gles.calls import EGL, egl
from tilework.backends.gles.context import Context
from tilework.backends.gles.driver import GLESDriver
from tilework.backends.process import ForkGuard, environment
from tilework.core.errors import DeviceError

_PLATFORM_DEVICE = 0x313F
_PLATFORM_SURFACELESS = 0x31DD
_MAX_DEVICES = 64


def list_drivers(guard: ForkGuard) -> list[GLESDriver | DeviceError]:
    # Mesa would warn about every card that belongs to another vendor's driver.
    with environment({"EGL_LOG_LEVEL": os.environ.get("EGL_LOG_LEVEL", "fatal")}):
        extensions = (egl.QueryString(None, EGL.EGL_EXTENSIONS) or b"").decode()
        drivers, faults = _open_all(_device_displays(extensions), guard)
        if not drivers:
            drivers, more_faults = _open_all(_default_displays(extensions), guard)
            faults += more_faults
    # For that reason too, a display that does not open is a fault only if none does.
    if not drivers:
        return [*faults[:1]] or [DeviceError("EGL has no driver")]
    drivers.sort(key=lambda driver: -driver.limits.compute_units)
    return [*drivers]


def _device_displays(extensions: str) -> list[int]:
    enumerates = "EGL_EXT_device_enumeration" in extensions or "EGL_EXT_device_base" in extensions
    if not enumerates or "EGL_EXT_platform_device" not in extensions:
        return []
    devices, count = (ctypes.c_void_p * _MAX_DEVICES)(), ctypes.c_int()
    egl.QueryDevicesEXT(_MAX_DEVICES, devices, ctypes.byref(count))
    return [egl.GetPlatformDisplayEXT(_PLATFORM_DEVICE, d, None) for d in devices[: count.value]]


def _default_displays(extensions: str) -> list[int]:
    if "EGL_MESA_platform_surfaceless" in extensions:
        return [egl.GetPlatformDisplayEXT(_PLATFORM_SURFACELESS, None, None)]
    return [egl.GetDisplay(None)]


def _open_all(displays: list[int], guard: ForkGuard) -> tuple[list[GLESDriver], list[DeviceError]]:
    drivers: list[GLESDriver] = []
    faults = []
    for display in filter(None, dict.fromkeys(displays)):
        try:
            context = Context(display)
            driver = GLESDriver(context, guard)
        except DeviceError as error:
            faults.append(error)
            continue
        # Mesa offers its software renderer again for each card that it cannot drive.
        if driver.kind == "cpu" and any(other.name == driver.name for other in drivers):
            context.destroy()
        else:
            drivers.append(driver)
    return drivers, faults

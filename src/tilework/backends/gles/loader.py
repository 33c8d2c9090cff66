"""Listing the GLES devices. A device tells its name only to a context, so each gets one here."""

import ctypes
import os
from contextlib import ExitStack, suppress
from pathlib import Path

from tilework.backends.families import SOFTWARE_SETTINGS
from tilework.backends.gles.calls import egl, egl_extensions
from tilework.backends.gles.context import Context
from tilework.backends.gles.driver import GLESDriver
from tilework.backends.process import ForkGuard, environment
from tilework.core.errors import DeviceError

_PLATFORM_DEVICE, _PLATFORM_GBM, _PLATFORM_SURFACELESS = 0x313F, 0x31D7, 0x31DD
_MAX_DEVICES = 64
_CARDS = Path("/dev/dri")
# Mesa would warn about every card that belongs to another vendor's driver.
_MESA_SETTINGS = SOFTWARE_SETTINGS | {"EGL_LOG_LEVEL": "fatal"}


def list_drivers(guard: ForkGuard) -> list[GLESDriver | DeviceError]:
    drivers: list[GLESDriver] = []
    with environment({name: os.environ.get(name, x) for name, x in _MESA_SETTINGS.items()}):
        extensions = egl_extensions(None)
        faults = _open_all(_device_displays(extensions), guard, drivers)
        if not drivers:
            faults += _open_all(_default_displays(extensions), guard, drivers)
        if all(driver.kind == "cpu" for driver in drivers):
            faults += _open_all(_gbm_displays(extensions), guard, drivers)
    # Mesa lists other vendors' cards, so a display that does not open is a fault only if none does.
    if not drivers:
        return [*faults[:1]] or [DeviceError("EGL has no driver")]
    drivers.sort(key=lambda driver: -driver.limits.compute_units)
    return [*drivers]


def _device_displays(extensions: set[str]) -> list[int]:
    enumerates = extensions & {"EGL_EXT_device_enumeration", "EGL_EXT_device_base"}
    if not enumerates or "EGL_EXT_platform_device" not in extensions:
        return []
    devices, count = (ctypes.c_void_p * _MAX_DEVICES)(), ctypes.c_int()
    egl.QueryDevicesEXT(_MAX_DEVICES, devices, ctypes.byref(count))
    return [egl.GetPlatformDisplayEXT(_PLATFORM_DEVICE, d, None) for d in devices[: count.value]]


def _default_displays(extensions: set[str]) -> list[int]:
    if "EGL_MESA_platform_surfaceless" in extensions:
        return [egl.GetPlatformDisplayEXT(_PLATFORM_SURFACELESS, None, None)]
    return [egl.GetDisplay(None)]


def _gbm_displays(extensions: set[str]) -> list[int]:
    """A board vendor's driver may list no devices, and have no default without a compositor."""
    if not extensions & {"EGL_KHR_platform_gbm", "EGL_MESA_platform_gbm"}:
        return []
    # Opening a card's primary node could take the screen from a compositor that starts later.
    devices = filter(None, map(_gbm_device, sorted(_CARDS.glob("renderD*"))))
    return [egl.GetPlatformDisplayEXT(_PLATFORM_GBM, device, None) for device in devices]


def _gbm_device(node: Path) -> int | None:
    with suppress(OSError), ExitStack() as cleanup:
        create = ctypes.CDLL("libgbm.so.1").gbm_create_device
        create.restype = ctypes.c_void_p
        descriptor = os.open(node, os.O_RDWR)
        cleanup.callback(os.close, descriptor)
        if device := create(descriptor):
            cleanup.pop_all()
            return int(device)
    return None


def _open_all(
    displays: list[int], guard: ForkGuard, drivers: list[GLESDriver]
) -> list[DeviceError]:
    """Adds to `drivers`, and gives the faults."""
    faults = []
    for display in filter(None, dict.fromkeys(displays)):
        try:
            with ExitStack() as cleanup:
                context = Context(display)
                cleanup.callback(context.destroy)
                driver = GLESDriver(context, guard)
                # Mesa offers its software renderer again for each card that it cannot drive.
                if driver.kind == "gpu" or all(other.name != driver.name for other in drivers):
                    cleanup.pop_all()
                    drivers.append(driver)
        except DeviceError as error:
            faults.append(error)
    return faults

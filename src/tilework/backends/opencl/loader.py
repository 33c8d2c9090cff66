"""Listing the OpenCL devices, without opening a context on any."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable
from typing import TYPE_CHECKING

from tilework.backends.opencl.runtimes import INTEL_TARGET, startup_variables
from tilework.backends.process import ForkGuard, environment
from tilework.core.errors import DeviceError

if TYPE_CHECKING:
    import pyopencl as cl

    from tilework.backends.opencl.driver import OpenCLDriver


def list_drivers(guard: ForkGuard) -> list[OpenCLDriver | DeviceError]:
    # PoCL runs the linker at each build, and aborts the process if it cannot find one.
    os.environ.setdefault("PATH", os.defpath)
    variables = startup_variables()
    with environment(variables):
        # pyopencl reads its variables as it is imported.
        import pyopencl as cl

        from tilework.backends.opencl.driver import OpenCLDriver

        try:
            platforms = cl.get_platforms()
        except cl.Error:
            return [DeviceError("no OpenCL driver is installed")]
        devices, faults = distinct_devices(platforms)
        target = variables.get(INTEL_TARGET, "")
        drivers = [OpenCLDriver(device, guard, target) for device in sorted(devices, key=_rank)]
    return [*drivers, *faults]


def distinct_devices(platforms: Iterable[cl.Platform]) -> tuple[list[cl.Device], list[DeviceError]]:
    """Two ICD entries for one driver list its platform twice; two equal cards share a platform."""
    import pyopencl as cl

    found: dict[tuple[str, str, int], cl.Device] = {}
    faults = []
    for platform in platforms:
        seen: Counter[str] = Counter()
        try:
            for device in platform.get_devices():
                # Other types are FPGAs and their emulators, which take hours over a kernel.
                if device.type & (cl.device_type.GPU | cl.device_type.CPU):
                    seen[device.name] += 1
                    found.setdefault((platform.name, device.name, seen[device.name]), device)
        except cl.Error as error:
            faults.append(DeviceError(f"{platform.name} cannot list its devices: {error}"))
    return list(found.values()), faults


def _rank(device: cl.Device) -> tuple[bool, bool, int]:
    """Cards before integrated GPUs, and a vendor's runtime before PoCL, which builds slower."""
    portable = device.platform.name == "Portable Computing Language"
    return bool(device.host_unified_memory), portable, -device.max_compute_units

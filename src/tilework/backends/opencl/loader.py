"""Listing the OpenCL devices, without opening a context on any."""

import os
import re
from collections import Counter
from collections.abc import Iterable

from tilework.backends.opencl.runtimes import INTEL_TARGET, POCL, startup_variables
from tilework.backends.process import ForkGuard, environment
from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError

# pyopencl reads this as it is imported. Its caches fail on a read-only disk; Tilework has its own.
with environment({"PYOPENCL_NO_CACHE": "1"}):
    import pyopencl as cl

    from tilework.backends.opencl.calls import load_runtimes
    from tilework.backends.opencl.driver import OpenCLDriver
    from tilework.backends.opencl.reported import compute_units

_LEAST_GROUP = Capabilities().max_group_size
_LEAST_LOCAL_BYTES = 4096


def list_drivers(guard: ForkGuard) -> list[OpenCLDriver | DeviceError]:
    # PoCL runs the linker at each build, and aborts the process if it cannot find one.
    os.environ.setdefault("PATH", os.defpath)
    variables = startup_variables()
    with environment(variables):
        try:
            load_runtimes()
            platforms = cl.get_platforms()
        except cl.Error:
            return [DeviceError("no OpenCL driver is installed")]
        devices, faults = distinct_devices(platforms)
        target = variables.get(INTEL_TARGET, "")
        ranks = {}
        for device in devices:
            try:
                _check_minimums(device)
                ranks[OpenCLDriver(device, guard, target)] = _rank(device)
            except (cl.Error, DeviceError) as error:
                faults.append(DeviceError(f"{device.name.strip()} cannot be used: {error}"))
    return [*sorted(ranks, key=ranks.__getitem__), *faults]


def distinct_devices(platforms: Iterable[cl.Platform]) -> tuple[list[cl.Device], list[DeviceError]]:
    """Two ICD entries for one driver list its platform twice; two equal cards share a platform."""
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


def _check_minimums(device: cl.Device) -> None:
    """OpenCL promises far less than the kernels need. Such a GPU may still serve through GLES."""
    if [int(number) for number in re.findall(r"\d+", device.version)[:2]] < [1, 2]:
        raise DeviceError(f"it has {device.version.strip()}, and 1.2 is needed")
    if not device.endian_little:
        raise DeviceError("it is big-endian")
    if (group := min(device.max_work_group_size, device.max_work_item_sizes[0])) < _LEAST_GROUP:
        raise DeviceError(f"its groups have {group} work-items, of {_LEAST_GROUP} needed")
    if (local := device.local_mem_size) < _LEAST_LOCAL_BYTES:
        raise DeviceError(f"it has {local} bytes of local memory, of {_LEAST_LOCAL_BYTES} needed")


def _rank(device: cl.Device) -> tuple[bool, int, int]:
    """Cards before integrated GPUs, and a vendor's runtime before PoCL, which builds slower.

    llvmpipe comes last.
    """
    portable = 2 if device.name.startswith("llvmpipe") else device.platform.name == POCL
    return bool(device.host_unified_memory), portable, -compute_units(device)

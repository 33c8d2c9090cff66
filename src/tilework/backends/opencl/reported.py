"""What an OpenCL device tells about itself, corrected where its driver is known to mislead."""

import ctypes

import pyopencl as cl

from tilework.backends.families import FAMILIES, UNKNOWN, Family, family_of
from tilework.backends.opencl.calls import function

RUSTICL = "rusticl"

_INTEL_ATTRIBUTES, _EUS_IN_SUBSLICE = "cl_intel_device_attribute_query", 0x4254
# Drivers that lack that extension are those of GPUs from before Xe.
_USUAL_EUS = 8
# Freedreno says 9999.
_MOST_UNITS = 4096


def family(device: cl.Device) -> Family:
    """A processor's name holds its maker's, which would be taken for that of a GPU."""
    if not device.type & cl.device_type.GPU:
        return FAMILIES["llvmpipe"]
    by_name = family_of(device.name)
    return family_of(device.vendor) if by_name is UNKNOWN else by_name


def runs_groups_serially(device: cl.Device) -> bool:
    """Rusticl's CPU device is llvmpipe, which works like a GPU and cuts long loops short."""
    return not device.type & cl.device_type.GPU and device.platform.name != RUSTICL


def compute_units(device: cl.Device) -> int:
    """Cores that each hold whole work-groups. Intel counts the execution units within them."""
    count, found = device.max_compute_units, family(device)
    if device.platform.name == RUSTICL:
        is_made_up = count > _MOST_UNITS or device.name.startswith(("zink", "llvmpipe"))
        return found.typical.compute_units if is_made_up else count
    if found is FAMILIES["intel-xe"]:
        return max(count // _execution_units(device), 1)
    return count


def has_fast_local_memory(device: cl.Device) -> bool:
    """Rusticl calls every GPU's global, so a device is believed only if it has no family."""
    if (found := family(device)) is UNKNOWN:
        return device.local_mem_type == cl.device_local_mem_type.LOCAL
    return found.typical.fast_local_memory


def max_texels(device: cl.Device) -> int:
    """Images over buffers came with OpenCL 1.2."""
    has_them = device.image_support and not device.version.startswith(("OpenCL 1.0", "OpenCL 1.1"))
    return device.image_max_buffer_size if has_them else 0


def maps_buffers(device: cl.Device) -> bool:
    """Whether a GPU's buffers are best mapped. Rusticl maps a copy, but reads in place."""
    if not (device.type & cl.device_type.GPU and device.host_unified_memory):
        return False
    return device.platform.name != RUSTICL and family(device).maps_buffers(device.name)


def seconds_per_tick(device: cl.Device) -> float:
    """Of an event's times. Apple gives those of Mach's clock, where nanoseconds are specified."""
    if device.platform.name != "Apple":
        return 1e-9
    ratio = (ctypes.c_uint32 * 2)(1, 1)
    ctypes.CDLL("/usr/lib/libSystem.B.dylib").mach_timebase_info(ratio)
    return float(1e-9 * ratio[0] / ratio[1])


def _execution_units(device: cl.Device) -> int:
    count = ctypes.c_uint32()
    if _INTEL_ATTRIBUTES in device.extensions:
        handle, room = ctypes.c_void_p(device.int_ptr), ctypes.c_size_t(ctypes.sizeof(count))
        function("clGetDeviceInfo")(handle, _EUS_IN_SUBSLICE, room, ctypes.byref(count), None)
    return count.value or _USUAL_EUS

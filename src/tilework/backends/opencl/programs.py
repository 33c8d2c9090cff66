"""Building OpenCL programs."""

import functools
import re
from contextlib import suppress

import pyopencl as cl
from pyopencl import invoker

# `cl.Program` adds a cache, an include path and a warning for any build log; none is wanted.
from pyopencl._cl import _Program

from tilework.backends.common import Built
from tilework.backends.device import Buffer, Program
from tilework.backends.opencl.calls import binary_of
from tilework.backends.opencl.dialect import HIDDEN, NEWER_LANGUAGE, NVIDIA, TWO_GROUPS
from tilework.backends.process import ForkGuard, Handles
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelSource

# With its disk cache off, pyopencl generates and compiles Python for every kernel object, which
# takes longer than all the rest of preparing a launch.
if _generate := getattr(invoker, "_generate_enqueue_and_set_args_module", None):
    invoker._generate_enqueue_and_set_args_module = functools.lru_cache(1024)(_generate)


class OpenCLBuffer(Buffer, Handles):
    #: Where it lies, if that is memory that the host has lent.
    address = 0

    def __init__(self, guard: ForkGuard, memory: cl.Buffer, nbytes: int) -> None:
        self.guard, self.memory, self.nbytes = guard, memory, nbytes


class OpenCLProgram(Program, Handles):
    def __init__(self, guard: ForkGuard, handle: _Program, source: KernelSource) -> None:
        self.guard, self.handle, self.source = guard, handle, source


def build_program(
    guard: ForkGuard, context: cl.Context, source: KernelSource, binary: bytes | None
) -> Built:
    (device,) = context.devices
    if binary is not None:
        with suppress(cl.Error, DeviceError):
            return Built(OpenCLProgram(guard, _loaded(context, source, binary), source))
    try:
        handle = _Program(context, source.text)
        _build(handle, device, source)
        # Mali's binary is complete only once a kernel has been created, as `_build` does.
        binary = binary_of(handle)
        if HIDDEN in source.text:
            binary = _uncovered(binary)
            handle = _loaded(context, source, binary)
        elif device.type & cl.device_type.CPU:
            # Built from source, a program keeps its compiler's memory too, which is most of it.
            with suppress(cl.Error, DeviceError):
                handle = _loaded(context, source, binary)
    except (cl.Error, DeviceError) as error:
        return Built(DeviceError(f"kernel {source.name} does not build: {error}"))
    return Built(OpenCLProgram(guard, handle, source), binary)


def _loaded(context: cl.Context, source: KernelSource, binary: bytes) -> _Program:
    (device,) = context.devices
    handle = _Program(context, [device], [binary])
    _build(handle, device, source)
    return handle


def _uncovered(ptx: bytes) -> bytes:
    """With the hidden instructions, for the one chip that has them."""
    if TWO_GROUPS.encode() in ptx:
        ptx = re.sub(rb"\.(req|max)ntid.*", rb"\g<0>\n.minnctapersm 2", ptx, count=1)
    return re.sub(rb"(\.target sm_\d+)", rb"\1a", ptx.replace(HIDDEN.encode(), b""), count=1)


def _options(device: cl.Device, source: KernelSource) -> bytes:
    """No warnings. Unless asked, even a newer driver compiles OpenCL C 1.2."""
    if NEWER_LANGUAGE not in source.text or device.version.startswith("OpenCL 1."):
        return b"-w"
    language = b"2.0" if device.version.startswith("OpenCL 2.") else b"3.0"
    return b"-w -cl-std=CL%b -cl-uniform-work-group-size" % language


def _build(handle: _Program, device: cl.Device, source: KernelSource) -> None:
    try:
        handle._build(options=_options(device, source), devices=[device])
    except cl.Error as error:
        log = handle.get_build_info(device, cl.program_build_info.LOG)
        raise DeviceError(f"{error}\n{log}") from None
    kernel = cl.Kernel(handle, source.name)
    limit = kernel.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
    if limit < source.group_size:
        raise DeviceError(f"its groups can have {limit} work-items, not {source.group_size}")
    # A driver need not object until the launch, when it is too late to choose another kernel.
    # NVIDIA's has more than it reports, which `features` finds by trying.
    local = kernel.get_work_group_info(cl.kernel_work_group_info.LOCAL_MEM_SIZE, device)
    if local > device.local_mem_size and NVIDIA not in device.extensions:
        raise DeviceError(f"it needs {local} bytes of local memory, of {device.local_mem_size}")

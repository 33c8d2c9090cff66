"""The calls that are made without pyopencl, whose wrappers would cost time or hold the GIL."""

import ctypes
import functools
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, cast

import pyopencl as cl

from tilework.core.errors import DeviceError

#: A launch's work-items, in columns and rows.
Sizes = ctypes.c_size_t * 2


@functools.cache
def function(name: str, *, is_brief: bool = False) -> Any:
    """The one that pyopencl is linked to.

    A brief one keeps the GIL, which takes milliseconds to get back from a thread that is planning.
    """
    library, module = ctypes.PyDLL if is_brief else ctypes.CDLL, Path(cl._cl.__file__)
    if sys.platform == "win32":
        # A module does not pass on what it imports. A wheel has a loader of its own beside it.
        bundled = module.parents[1].glob("pyopencl.libs/[Oo]pen[Cc][Ll]*.dll")
        return library(str(next(bundled, "OpenCL.dll")))[name]
    if sys.platform != "darwin":
        # Here a preloaded library, such as Oclgrind's, comes before a module's own.
        with suppress(AttributeError):
            return library(None)[name]
    return library(str(module))[name]


def failure(action: str, status: int) -> DeviceError:
    cause = cl.status_code.to_string(status, "the status %d")  # type: ignore[operator]
    return DeviceError(f"{action} failed: {cause}")


def launching(kernel: ctypes.c_void_p, grid: Any, group_size: int) -> tuple[Any, ...]:
    """The arguments of `clEnqueueNDRangeKernel`, after the queue."""
    return kernel, 2, None, grid, Sizes(group_size, 1), 0, None, None


def binary_of(program: Any) -> bytes:
    """PoCL compiles when it is first asked for the size, and pyopencl would ask with the GIL."""
    size = ctypes.c_size_t()
    handle, room = ctypes.c_void_p(program.int_ptr), ctypes.c_size_t(ctypes.sizeof(size))
    ask = function("clGetProgramInfo")
    ask(handle, cl.program_info.BINARY_SIZES, room, ctypes.byref(size), None)
    binary: bytes = program.get_info(cl.program_info.BINARIES)[0]
    return binary


def load_runtimes() -> None:
    """Unlike `cl.get_platforms`, lets other threads run while their libraries load."""
    function("clGetPlatformIDs")(0, None, ctypes.byref(ctypes.c_uint32()))


def buffer_at(context: cl.Context, flags: int, address: int, nbytes: int) -> cl.Buffer:
    """Over the host's memory. `cl.Buffer` takes that only as an array."""
    create, status = function("clCreateBuffer", is_brief=True), ctypes.c_int()
    create.restype = ctypes.c_void_p
    how = ctypes.c_void_p(context.int_ptr), ctypes.c_uint64(flags | cl.mem_flags.USE_HOST_PTR)
    handle = create(*how, ctypes.c_size_t(nbytes), ctypes.c_void_p(address), ctypes.byref(status))
    if status.value:
        raise failure(f"using an array of {nbytes} bytes", status.value)
    return cast("cl.Buffer", cl.Buffer.from_int_ptr(handle, retain=False))


def create_context(device: cl.Device) -> cl.Context:
    """Unlike `cl.Context`, lets other threads run for the tenths of a second that it takes."""
    create, status = function("clCreateContext"), ctypes.c_int()
    create.restype = ctypes.c_void_p
    devices = ctypes.byref(ctypes.c_void_p(device.int_ptr))
    handle = create(None, 1, devices, None, None, ctypes.byref(status))
    if status.value:
        raise failure(f"opening {device.name}", status.value)
    return cl.Context.from_int_ptr(handle, retain=False)

"""The two calls that are made without pyopencl, whose wrappers would cost time."""

import ctypes
import functools
from typing import Any

import pyopencl as cl

from tilework.core.errors import DeviceError


@functools.cache
def function(name: str) -> Any:
    """The one that pyopencl is linked to: a preloaded library's, else its own loader's."""
    try:
        return ctypes.CDLL(None)[name]
    except AttributeError:
        return ctypes.CDLL(cl._cl.__file__)[name]


def failure(action: str, status: int) -> DeviceError:
    cause = cl.status_code.to_string(status, "the status %d")  # type: ignore[operator]
    return DeviceError(f"{action} failed: {cause}")


def create_context(device: cl.Device) -> cl.Context:
    """Unlike `cl.Context`, lets other threads run for the tenths of a second that it takes."""
    create, status = function("clCreateContext"), ctypes.c_int()
    create.restype = ctypes.c_void_p
    devices = ctypes.byref(ctypes.c_void_p(device.int_ptr))
    handle = create(None, 1, devices, None, None, ctypes.byref(status))
    if status.value:
        raise failure(f"opening {device.name}", status.value)
    return cl.Context.from_int_ptr(handle, retain=False)

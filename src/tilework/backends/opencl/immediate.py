"""A CPU runtime's queue that works in the caller's thread, so that no other has to wake up."""

import ctypes
from collections.abc import Sequence

import pyopencl as cl
from pyopencl._cl import _enqueue_read_buffer, _enqueue_write_buffer

from tilework.backends.opencl.calls import function
from tilework.backends.opencl.transfer import Copy
from tilework.core.types import Array

_EXTENSION, _PROPERTY = "cl_intel_exec_by_local_thread", 1 << 31


class ImmediateQueue:
    """Each command has ended when its call returns."""

    def __init__(self, handle: int) -> None:
        self.queue = cl.CommandQueue.from_int_ptr(handle, retain=False)
        self.handle = ctypes.c_void_p(handle)

    def write(self, memory: cl.Buffer, offset: int, data: Array) -> None:
        _enqueue_write_buffer(self.queue, memory, data, offset)

    def read(self, copies: Sequence[Copy]) -> None:
        for memory, offset, data in copies:
            _enqueue_read_buffer(self.queue, memory, data, offset)


def immediate_queue(context: cl.Context) -> ImmediateQueue | None:
    """If the context's device has one. pyopencl does not pass this property on."""
    (device,) = context.devices
    if _EXTENSION not in device.extensions.split():
        return None
    create = function("clCreateCommandQueue")
    create.restype = ctypes.c_void_p
    handles = (ctypes.c_void_p(x.int_ptr) for x in (context, device))
    handle = create(*handles, ctypes.c_uint64(_PROPERTY), None)
    return ImmediateQueue(handle) if handle else None

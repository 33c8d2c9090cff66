"""Storage buffers, and copies to and from them."""

import ctypes
import weakref

from tilework.backends.device import Buffer
from tilework.backends.gles.calls import GLES3, check_errors, gl
from tilework.backends.gles.context import Context
from tilework.core.errors import DeviceError
from tilework.core.types import Array

READBACK_BYTES = 8 << 20

_SOURCE, _TARGET = int(GLES3.GL_COPY_READ_BUFFER), int(GLES3.GL_COPY_WRITE_BUFFER)
_UPDATE_BARRIER = int(GLES3.GL_BUFFER_UPDATE_BARRIER_BIT)


class GLESBuffer(Buffer):
    def __init__(self, context: Context, nbytes: int, usage: int = GLES3.GL_DYNAMIC_COPY) -> None:
        name = ctypes.c_uint()
        gl.GenBuffers(1, ctypes.byref(name))
        self.name, self.nbytes = name.value, nbytes
        weakref.finalize(self, context.garbage.append, (_delete, self.name)).atexit = False
        gl.BindBuffer(_TARGET, self.name)
        gl.BufferData(_TARGET, max(nbytes, 4), None, usage)
        check_errors(f"allocating {nbytes} bytes")

    def write(self, offset: int, data: Array) -> None:
        gl.MemoryBarrier(_UPDATE_BARRIER)
        gl.BindBuffer(_TARGET, self.name)
        gl.BufferSubData(_TARGET, offset, data.size, data.ctypes.data)
        check_errors("writing")

    def read(self, offset: int, data: Array, readback: "GLESBuffer") -> None:
        """Goes through `readback`: mapping a buffer can move it out of the card's memory."""
        gl.MemoryBarrier(_UPDATE_BARRIER)
        gl.BindBuffer(_SOURCE, self.name)
        gl.BindBuffer(_TARGET, readback.name)
        for start in range(0, data.size, readback.nbytes):
            size = min(readback.nbytes, data.size - start)
            gl.CopyBufferSubData(_SOURCE, _TARGET, offset + start, 0, size)
            if mapped := gl.MapBufferRange(_TARGET, 0, size, GLES3.GL_MAP_READ_BIT):
                ctypes.memmove(data.ctypes.data + start, mapped, size)
            intact = mapped and gl.UnmapBuffer(_TARGET) & 0xFF
            check_errors("reading")
            if not intact:
                raise DeviceError("reading failed: the driver lost the buffer's content")


def _delete(name: int) -> None:
    gl.DeleteBuffers(1, ctypes.byref(ctypes.c_uint(name)))

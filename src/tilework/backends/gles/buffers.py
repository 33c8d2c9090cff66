"""Storage buffers, and copies to and from them."""

import ctypes
import weakref
from collections.abc import Sequence

from tilework.backends.device import Buffer
from tilework.backends.gles.calls import GLES3, check_errors, gl
from tilework.backends.gles.context import Context
from tilework.core.capabilities import ALIGNMENT
from tilework.core.errors import DeviceError
from tilework.core.types import Array

_READBACK_BYTES = 8 << 20
_SOURCE, _TARGET = int(GLES3.GL_COPY_READ_BUFFER), int(GLES3.GL_COPY_WRITE_BUFFER)
_UPDATE_BARRIER, _READ = int(GLES3.GL_BUFFER_UPDATE_BARRIER_BIT), int(GLES3.GL_MAP_READ_BIT)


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


#: A buffer, an offset in it, and the bytes to fill from there.
Copy = tuple[GLESBuffer, int, Array]


class Readback(GLESBuffer):
    """Reads go through this buffer, because mapping one can move it out of the card's memory."""

    def __init__(self, context: Context) -> None:
        super().__init__(context, _READBACK_BYTES, GLES3.GL_STREAM_READ)

    def read(self, copies: Sequence[Copy]) -> None:
        """Each mapping waits for the device, so it serves as many copies as there is room for."""
        gl.MemoryBarrier(_UPDATE_BARRIER)
        gl.BindBuffer(_TARGET, self.name)
        staged: list[tuple[int, Array]] = []
        used = 0
        for buffer, offset, data in copies:
            gl.BindBuffer(_SOURCE, buffer.name)
            for start in range(0, data.size, self.nbytes):
                part = data[start : start + self.nbytes]
                if used + part.size > self.nbytes:
                    self._fetch(staged, used)
                    staged, used = [], 0
                gl.CopyBufferSubData(_SOURCE, _TARGET, offset + start, used, part.size)
                staged.append((used, part))
                used += -(-part.size // ALIGNMENT) * ALIGNMENT
        self._fetch(staged, used)

    def unmap(self) -> bool:
        """Whether the content was intact. If it was not mapped, this sets a GL error."""
        gl.BindBuffer(_TARGET, self.name)
        return bool(gl.UnmapBuffer(_TARGET) & 0xFF)

    def _fetch(self, staged: list[tuple[int, Array]], nbytes: int) -> None:
        if mapped := gl.MapBufferRange(_TARGET, 0, nbytes, _READ):
            for offset, part in staged:
                ctypes.memmove(part.ctypes.data, mapped + offset, part.size)
        is_intact = mapped and self.unmap()
        check_errors("reading")
        if not is_intact:
            raise DeviceError("reading failed: the driver lost the buffer's content")


def _delete(name: int) -> None:
    gl.DeleteBuffers(1, ctypes.byref(ctypes.c_uint(name)))

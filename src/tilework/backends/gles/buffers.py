"""Storage buffers, and copies to and from them: in place, or through a card's staging."""

import ctypes
import weakref
from collections.abc import Sequence
from functools import cached_property

from tilework.backends.device import Buffer
from tilework.backends.gles.calls import GLES3, check_errors, gl
from tilework.backends.gles.context import Context
from tilework.core.capabilities import ALIGNMENT
from tilework.core.errors import DeviceError
from tilework.core.types import Array

_READBACK_BYTES = 8 << 20
# A driver can put a smaller write into its queue, where a mapping might have to wait.
_QUEUED_BYTES = 64 << 10
_SOURCE, _TARGET = GLES3.GL_COPY_READ_BUFFER, GLES3.GL_COPY_WRITE_BUFFER
_UPDATE_BARRIER, _READ = GLES3.GL_BUFFER_UPDATE_BARRIER_BIT, GLES3.GL_MAP_READ_BIT
_OVERWRITE = GLES3.GL_MAP_WRITE_BIT | GLES3.GL_MAP_INVALIDATE_RANGE_BIT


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


class Transfer:
    """For a device that shares the host's memory. A copy goes straight through a mapping."""

    def __init__(self) -> None:
        self._mapped: GLESBuffer | None = None

    def write(self, buffer: GLESBuffer, offset: int, data: Array) -> None:
        if data.size <= _QUEUED_BYTES:
            return buffer.write(offset, data)
        gl.MemoryBarrier(_UPDATE_BARRIER)
        if address := self._map(buffer, offset, data.size, _OVERWRITE):
            ctypes.memmove(address, data.ctypes.data, data.size)
        self._conclude(address, "writing")

    def read(self, copies: Sequence[Copy]) -> None:
        gl.MemoryBarrier(_UPDATE_BARRIER)
        for buffer, offset, data in copies:
            self._fetch(buffer, offset, data.size, [(0, data)])

    def unmap(self) -> bool:
        """Whether the content was intact. It also ends a mapping that an exception has left."""
        if self._mapped is None:
            return False
        gl.BindBuffer(_TARGET, self._mapped.name)
        is_intact = bool(gl.UnmapBuffer(_TARGET) & 0xFF)
        self._mapped = None
        return is_intact

    def _fetch(
        self, buffer: GLESBuffer, offset: int, nbytes: int, parts: Sequence[tuple[int, Array]]
    ) -> None:
        if address := self._map(buffer, offset, nbytes, _READ):
            for start, part in parts:
                ctypes.memmove(part.ctypes.data, address + start, part.size)
        self._conclude(address, "reading")

    def _map(self, buffer: GLESBuffer, offset: int, nbytes: int, access: int) -> int | None:
        self._mapped = buffer
        gl.BindBuffer(_TARGET, buffer.name)
        address: int | None = gl.MapBufferRange(_TARGET, offset, nbytes, access)
        return address

    def _conclude(self, address: int | None, action: str) -> None:
        is_intact = address and self.unmap()
        check_errors(action)
        if not is_intact:
            raise DeviceError(f"{action} failed: the driver lost the buffer's content")


class StagedTransfer(Transfer):
    """Reads go through one buffer, because mapping another can move it out of the card's memory."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self._context = context

    @cached_property
    def _readback(self) -> GLESBuffer:
        return GLESBuffer(self._context, _READBACK_BYTES, GLES3.GL_STREAM_READ)

    def write(self, buffer: GLESBuffer, offset: int, data: Array) -> None:
        buffer.write(offset, data)

    def read(self, copies: Sequence[Copy]) -> None:
        """Each mapping waits for the device, so it serves as many copies as there is room for."""
        readback = self._readback
        gl.MemoryBarrier(_UPDATE_BARRIER)
        gl.BindBuffer(_TARGET, readback.name)
        staged: list[tuple[int, Array]] = []
        used = 0
        for buffer, offset, data in copies:
            gl.BindBuffer(_SOURCE, buffer.name)
            for start in range(0, data.size, readback.nbytes):
                part = data[start : start + readback.nbytes]
                if used + part.size > readback.nbytes:
                    self._fetch(readback, 0, used, staged)
                    staged, used = [], 0
                gl.CopyBufferSubData(_SOURCE, _TARGET, offset + start, used, part.size)
                staged.append((used, part))
                used += -(-part.size // ALIGNMENT) * ALIGNMENT
        self._fetch(readback, 0, used, staged)


def _delete(name: int) -> None:
    gl.DeleteBuffers(1, ctypes.byref(ctypes.c_uint(name)))

"""Buffer textures, by `EXT_texture_buffer`, over the memory of a launch's buffers."""

import ctypes
import weakref
from collections.abc import Sequence

from tilework.backends.device import Region
from tilework.backends.gles.buffers import GLESBuffer
from tilework.backends.gles.calls import GLES3, check_errors, gl
from tilework.backends.gles.context import Context
from tilework.core.kernel import Image

MAX_TEXELS = 0x8C2B

_TARGET, _FIRST_UNIT = 0x8C2A, GLES3.GL_TEXTURE0
_FETCH_BARRIER = GLES3.GL_TEXTURE_FETCH_BARRIER_BIT
_FORMATS = {1: GLES3.GL_R32UI, 2: GLES3.GL_RG32UI, 4: GLES3.GL_RGBA32UI}


class _Texture:
    def __init__(self, context: Context, image: Image, region: Region) -> None:
        buffer, offset, nbytes = region
        assert isinstance(buffer, GLESBuffer)
        name = ctypes.c_uint()
        gl.GenTextures(1, ctypes.byref(name))
        self.name, self.region = name.value, region
        weakref.finalize(self, context.garbage.append, (_delete, self.name)).atexit = False
        gl.BindTexture(_TARGET, self.name)
        nbytes = image.reach(min(nbytes, buffer.nbytes - offset))
        gl.TexBufferRangeEXT(_TARGET, _FORMATS[image.words], buffer.name, offset, nbytes)
        check_errors("making an image")


class Textures:
    """Those of one launch. An image's number is its texture unit."""

    def __init__(self, context: Context, images: Sequence[Image]) -> None:
        self._context, self._images = context, images
        self._bound: dict[int, _Texture] = {}

    def bind(self, index: int, region: Region | None) -> None:
        for unit in (i for i, image in enumerate(self._images) if image.buffer == index):
            if region is None:
                self._bound.pop(unit, None)
            elif unit not in self._bound or self._bound[unit].region != region:
                self._bound[unit] = _Texture(self._context, self._images[unit], region)

    def use(self) -> None:
        # The barrier after each dispatch does not cover the texture cache.
        gl.MemoryBarrier(_FETCH_BARRIER)
        for unit, texture in self._bound.items():
            gl.ActiveTexture(_FIRST_UNIT + unit)
            gl.BindTexture(_TARGET, texture.name)


def _delete(name: int) -> None:
    gl.DeleteTextures(1, ctypes.byref(ctypes.c_uint(name)))

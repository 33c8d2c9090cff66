"""The entry points of EGL and GLES as bare C functions.

PyOpenGL's wrappers convert each argument and check each call, which costs more than a small kernel
runs for. Its switches for that are global, and belong to the application.
"""

import ctypes
import ctypes.util
import sys
from collections.abc import Callable
from ctypes import c_char_p, c_int, c_ssize_t, c_uint, c_void_p
from typing import Any

from tilework.backends.gles.constants import EGL, GLES3
from tilework.backends.process import environment
from tilework.core.errors import DeviceError


def _angle_libraries() -> dict[str, ctypes.CDLL]:
    """Windows and macOS have no EGL but ANGLE's. Without that, PyOpenGL is not imported."""
    if sys.platform not in ("win32", "darwin"):
        return {}
    prefix = "lib" if sys.platform == "win32" else ""
    first, second = (ctypes.util.find_library(prefix + name) for name in ("EGL", "GLESv2"))
    if not (first and second):
        raise OSError("ANGLE is not on the search path")
    gles = ctypes.CDLL(second)
    return {"EGL": ctypes.CDLL(first), "GLES2": gles, "GLES3": gles}


with environment({"PYOPENGL_PLATFORM": "egl"}):
    try:
        _found = _angle_libraries()
        from OpenGL.platform import PLATFORM

        vars(PLATFORM).update(_found)
        _LIBRARY = PLATFORM.EGL
        _address_of = ctypes.CFUNCTYPE(c_void_p, c_char_p)(("eglGetProcAddress", _LIBRARY))
    except (ImportError, AttributeError, OSError) as error:
        raise DeviceError("the EGL and GLES libraries cannot be loaded") from error

__all__ = ["EGL", "GLES3", "egl", "gl"]

RESET = "the GPU was reset, as after a kernel that ran too long; start the process again"

_ALL_ADDRESSES = "EGL_KHR_client_get_all_proc_addresses"
_CAUSES = {0x0505: "out of memory", 0x0507: RESET}
# The result's type, then the arguments' types.
_TYPES = {"v": None, "i": c_int, "u": c_uint, "z": c_ssize_t, "p": c_void_p, "s": c_char_p}
_SIGNATURES = {
    "eglBindAPI": "u u",
    "eglChooseConfig": "u pppip",
    "eglCreateContext": "p pppp",
    "eglCreatePbufferSurface": "p ppp",
    "eglDestroyContext": "u pp",
    "eglDestroySurface": "u pp",
    "eglGetCurrentContext": "p ",
    "eglGetCurrentDisplay": "p ",
    "eglGetCurrentSurface": "p i",
    "eglGetDisplay": "p p",
    "eglGetError": "i ",
    "eglGetPlatformDisplayEXT": "p upp",
    "eglInitialize": "u ppp",
    "eglMakeCurrent": "u pppp",
    "eglQueryAPI": "u ",
    "eglQueryDevicesEXT": "u ipp",
    "eglQueryString": "s pi",
    "glActiveTexture": "v u",
    "glAttachShader": "v uu",
    "glBeginQueryEXT": "v uu",
    "glBindBuffer": "v uu",
    "glBindBufferRange": "v uuuzz",
    "glBindTexture": "v uu",
    "glBufferData": "v uzpu",
    "glBufferSubData": "v uzzp",
    "glCompileShader": "v u",
    "glCopyBufferSubData": "v uuzzz",
    "glCreateProgram": "u ",
    "glCreateShader": "u u",
    "glDeleteBuffers": "v ip",
    "glDeleteProgram": "v u",
    "glDeleteQueriesEXT": "v ip",
    "glDeleteShader": "v u",
    "glDeleteTextures": "v ip",
    "glDetachShader": "v uu",
    "glDispatchCompute": "v uuu",
    "glDispatchComputeIndirect": "v z",
    "glEndQueryEXT": "v u",
    "glFinish": "v ",
    "glFlush": "v ",
    "glGenBuffers": "v ip",
    "glGenQueriesEXT": "v ip",
    "glGenTextures": "v ip",
    "glGetError": "u ",
    "glGetGraphicsResetStatusEXT": "u ",
    "glGetGraphicsResetStatusKHR": "u ",
    "glGetInteger64v": "v up",
    "glGetIntegeri_v": "v uup",
    "glGetProgramBinary": "v uippp",
    "glGetProgramInfoLog": "v uipp",
    "glGetProgramiv": "v uup",
    "glGetQueryObjectui64vEXT": "v uup",
    "glGetQueryivEXT": "v uup",
    "glGetShaderInfoLog": "v uipp",
    "glGetString": "s u",
    "glGetUniformLocation": "i us",
    "glLinkProgram": "v u",
    "glMapBufferRange": "p uzzu",
    "glMemoryBarrier": "v u",
    "glProgramBinary": "v uupi",
    "glProgramParameteri": "v uui",
    "glShaderSource": "v uipp",
    "glTexBufferRangeEXT": "v uuuzz",
    "glUniform4iv": "v iip",
    "glUnmapBuffer": "u u",
    "glUseProgram": "v u",
}
# These keep the GIL, which takes milliseconds to get back from a thread that is planning.
_BRIEF = {
    "eglGetCurrentContext",
    "eglQueryAPI",
    "glActiveTexture",
    "glBindBuffer",
    "glBindBufferRange",
    "glBindTexture",
    "glMemoryBarrier",
    "glUniform4iv",
    "glUseProgram",
}


class _Functions:
    """`gl.Finish` is `glFinish`, looked up at its first use."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __getattr__(self, short_name: str) -> Callable[..., Any]:
        name = self._prefix + short_name
        if name not in _SIGNATURES:
            raise AttributeError(name)
        result, arguments = _SIGNATURES[name].split(" ")
        types: list[Any] = [_TYPES[letter] for letter in result + arguments]
        prototype = ctypes.PYFUNCTYPE if name in _BRIEF else ctypes.CFUNCTYPE
        function = prototype(*types)(_find(name))
        setattr(self, short_name, function)
        return function


egl, gl = _Functions("egl"), _Functions("gl")


def _find(name: str) -> int:
    """Unless EGL says otherwise it knows only extensions, and other addresses may be false."""
    is_egl = name.startswith("egl")
    address = None
    if not name.endswith(("EXT", "KHR")) and (is_egl or _ALL_ADDRESSES not in egl_extensions(None)):
        exported = getattr(_LIBRARY if is_egl else PLATFORM.GLES3, name, None)
        address = ctypes.cast(exported or 0, c_void_p).value
    if address := address or _address_of(name.encode()):
        return int(address)
    raise DeviceError(f"the driver lacks {name}")


def egl_extensions(display: int | None) -> set[str]:
    """Those of a display, or of the library itself."""
    return set((egl.QueryString(display, EGL.EGL_EXTENSIONS) or b"").decode().split())


def require(result: int | None, action: str) -> None:
    if not result:
        raise DeviceError(f"{action} failed with EGL error {egl.GetError():#06x}")


def integer(name: int) -> int:
    value = ctypes.c_int64()
    gl.GetInteger64v(name, ctypes.byref(value))
    return value.value


def text(name: int) -> str:
    return (gl.GetString(name) or b"").decode(errors="replace")


def check_errors(action: str) -> None:
    """Raises for whatever has gone wrong since the last check."""
    if code := gl.GetError():
        discard_errors()
        cause = _CAUSES.get(code, f"GL error {code:#06x}")
        raise DeviceError(f"{action} failed: {cause}")


def discard_errors() -> None:
    # A driver keeps a flag for each of a few errors, and a lost context reports for ever.
    for _ in range(8):
        if not gl.GetError():
            return

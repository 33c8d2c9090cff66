"""Creating a context on any EGL from 1.4 on, with no more extensions than the display has."""

import ctypes
from typing import Any, NamedTuple

from tilework.backends.gles.calls import EGL, egl, egl_extensions, require

_NO_CONFIG = {"EGL_KHR_no_config_context", "EGL_MESA_configless_context"}
_LOSE_CONTEXT_ON_RESET = (0x3138, 0x31BF)


class Created(NamedTuple):
    context: int
    #: One pixel, for a driver that makes no context current without a surface.
    surface: int | None
    reports_resets: bool


def create_context(display: int, share: int | None = None) -> Created:
    major, minor = ctypes.c_int(), ctypes.c_int()
    require(egl.Initialize(display, ctypes.byref(major), ctypes.byref(minor)), "eglInitialize")
    extensions = egl_extensions(display)
    if (major.value, minor.value) >= (1, 5):
        extensions |= {"EGL_KHR_create_context", "EGL_KHR_surfaceless_context"}
    knows_es3 = "EGL_KHR_create_context" in extensions
    needs_surface = "EGL_KHR_surfaceless_context" not in extensions
    config = None
    if needs_surface or extensions.isdisjoint(_NO_CONFIG):
        config = _choose_config(
            display,
            EGL.EGL_OPENGL_ES3_BIT if knows_es3 else EGL.EGL_OPENGL_ES2_BIT,
            EGL.EGL_PBUFFER_BIT if needs_surface else 0,
        )
    version = [EGL.EGL_CONTEXT_MAJOR_VERSION, 3] + [EGL.EGL_CONTEXT_MINOR_VERSION, 1] * knows_es3
    api = egl.QueryAPI()
    egl.BindAPI(EGL.EGL_OPENGL_ES_API)
    try:
        robust = None
        if "EGL_EXT_create_context_robustness" in extensions:
            wanted = _attributes(*version, *_LOSE_CONTEXT_ON_RESET)
            robust = egl.CreateContext(display, config, share, wanted)
        context = robust or egl.CreateContext(display, config, share, _attributes(*version))
        require(context, "creating an OpenGL ES 3.1 context")
    finally:
        egl.BindAPI(api)
    surface = None
    if needs_surface:
        size = _attributes(EGL.EGL_WIDTH, 1, EGL.EGL_HEIGHT, 1)
        surface = egl.CreatePbufferSurface(display, config, size)
        require(surface, "eglCreatePbufferSurface")
    return Created(context, surface, bool(robust))


def _choose_config(display: int, api_bit: int, surface_bit: int) -> int | None:
    config, count = ctypes.c_void_p(), ctypes.c_int()
    wanted = _attributes(EGL.EGL_RENDERABLE_TYPE, api_bit, EGL.EGL_SURFACE_TYPE, surface_bit)
    egl.ChooseConfig(display, wanted, ctypes.byref(config), 1, ctypes.byref(count))
    require(count.value, "finding a configuration for OpenGL ES 3")
    return config.value


def _attributes(*pairs: int) -> Any:
    return (ctypes.c_int * (len(pairs) + 1))(*pairs, EGL.EGL_NONE)

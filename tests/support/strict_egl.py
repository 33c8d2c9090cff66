"""An EGL that has only what its version and extensions promise, played by the real one."""

import ctypes

from tilework.backends.gles import loader
from tilework.backends.gles.calls import EGL, egl, gl
from tilework.backends.process import ForkGuard

RESET_STRATEGY = 0x3138
_PLATFORM_SURFACELESS = 0x31DD


def pairs(attributes):
    return dict(zip(attributes[:-1:2], attributes[1::2], strict=True))


class StrictEGL:
    """By default, bare EGL 1.4. Whatever it does not offer fails, as its specification says."""

    def __init__(self, monkeypatch, extensions=(), client_extensions=(), minor=4):
        self._patch, self._extensions, self._minor = monkeypatch, set(extensions), minor
        self._strings = " ".join(extensions).encode(), " ".join(client_extensions).encode() or None
        self.display = egl.GetPlatformDisplayEXT(_PLATFORM_SURFACELESS, None, None)
        #: The attributes of each context that was created.
        self.contexts = []
        for name in ("Initialize", "QueryString", "ChooseConfig", "CreateContext", "MakeCurrent"):
            self.wrap(egl, name, getattr(self, name))
        monkeypatch.setattr(egl, "GetDisplay", lambda _: self.display)

    def wrap(self, api, name, wrapper):
        real = getattr(api, name)
        self._patch.setattr(api, name, lambda *arguments: wrapper(real, *arguments))

    def report(self, name, text):
        self.wrap(gl, "GetString", lambda real, asked: text if asked == name else real(asked))

    def open(self):
        (driver,) = loader.list_drivers(ForkGuard("gles"))
        return driver

    def _has(self, extension):
        return self._minor >= 5 or extension in self._extensions

    def Initialize(self, real, display, major, minor):
        result = real(display, major, minor)
        if minor:
            ctypes.cast(minor, ctypes.POINTER(ctypes.c_int))[0] = self._minor
        return result

    def QueryString(self, _, display, name):
        assert name == EGL.EGL_EXTENSIONS
        return self._strings[display is None]

    def ChooseConfig(self, real, display, attributes, *rest):
        wants_es3 = pairs(attributes)[EGL.EGL_RENDERABLE_TYPE] & EGL.EGL_OPENGL_ES3_BIT
        if wants_es3 and not self._has("EGL_KHR_create_context"):
            return False
        return real(display, attributes, *rest)

    def CreateContext(self, real, display, config, share, attributes):
        wanted = pairs(attributes)
        if (
            (not config and "EGL_KHR_no_config_context" not in self._extensions)
            or (EGL.EGL_CONTEXT_MINOR_VERSION in wanted and not self._has("EGL_KHR_create_context"))
            or (RESET_STRATEGY in wanted and not self._has("EGL_EXT_create_context_robustness"))
        ):
            return None
        self.contexts.append(wanted)
        return real(display, config, share, attributes)

    def MakeCurrent(self, real, display, draw, read, context):
        if context and not draw and not self._has("EGL_KHR_surfaceless_context"):
            return False
        return real(display, draw, read, context)

"""A headless EGL context that any thread can borrow."""

import ctypes
import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from tilework.backends.gles.calls import EGL, egl
from tilework.core.errors import DeviceError

_DRAW, _READ = int(EGL.EGL_DRAW), int(EGL.EGL_READ)


class Context:
    """Entering takes a re-entrant lock and makes the context current; leaving undoes both."""

    def __init__(self, display: int) -> None:
        self._display = display
        self._handle = _create_context(display)
        self._lock = threading.RLock()
        self._depth = 0
        self._displaced: tuple[int | None, ...] = ()
        #: Deletions, which finalizers leave here because they may run with no context current.
        self.garbage: deque[tuple[Callable[[int], None], int]] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()
        try:
            if not self._depth:
                self._make_current()
            self.collect()
        except BaseException:
            self._lock.release()
            raise
        self._depth += 1

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if not self._depth:
                egl.MakeCurrent(*self._displaced)
        finally:
            self._lock.release()

    def collect(self) -> None:
        while self.garbage:
            delete, name = self.garbage.popleft()
            delete(name)

    def destroy(self) -> None:
        egl.DestroyContext(self._display, self._handle)

    def _make_current(self) -> None:
        if current := egl.GetCurrentContext():
            surfaces = egl.GetCurrentSurface(_DRAW), egl.GetCurrentSurface(_READ)
            self._displaced = (egl.GetCurrentDisplay(), *surfaces, current)
        else:
            self._displaced = (self._display, None, None, None)
        _require(egl.MakeCurrent(self._display, None, None, self._handle), "eglMakeCurrent")


def _create_context(display: int) -> int:
    _require(egl.Initialize(display, None, None), "eglInitialize")
    config, count = ctypes.c_void_p(), ctypes.c_int()
    if b"_no_config_context" not in egl.QueryString(display, EGL.EGL_EXTENSIONS):
        wanted = _attributes(
            EGL.EGL_RENDERABLE_TYPE, EGL.EGL_OPENGL_ES3_BIT, EGL.EGL_SURFACE_TYPE, 0
        )
        egl.ChooseConfig(display, wanted, ctypes.byref(config), 1, ctypes.byref(count))
        _require(count.value, "eglChooseConfig")
    version = _attributes(EGL.EGL_CONTEXT_MAJOR_VERSION, 3, EGL.EGL_CONTEXT_MINOR_VERSION, 1)
    api = egl.QueryAPI()
    egl.BindAPI(EGL.EGL_OPENGL_ES_API)
    try:
        handle: int = egl.CreateContext(display, config, None, version)
        _require(handle, "creating an OpenGL ES 3.1 context")
    finally:
        egl.BindAPI(api)
    return handle


def _attributes(*pairs: int) -> Any:
    return (ctypes.c_int * (len(pairs) + 1))(*pairs, EGL.EGL_NONE)


def _require(result: int | None, action: str) -> None:
    if not result:
        raise DeviceError(f"{action} failed with EGL error {egl.GetError():#06x}")

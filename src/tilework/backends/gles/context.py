"""A headless EGL context that any thread can borrow."""

import threading
from collections import deque
from collections.abc import Callable

from tilework.backends.gles import glx
from tilework.backends.gles.calls import EGL, egl, require
from tilework.backends.gles.creation import create_context

_DRAW, _READ = int(EGL.EGL_DRAW), int(EGL.EGL_READ)
_GLES, _OPENVG = int(EGL.EGL_OPENGL_ES_API), int(EGL.EGL_OPENVG_API)


class Context:
    """Entering takes a re-entrant lock and makes the context current; leaving undoes both."""

    def __init__(self, display: int) -> None:
        self._display = display
        self._handle, self._surface, self.reports_resets = create_context(display)
        self._lock = threading.RLock()
        self._depth = 0
        # What the application had current in this thread.
        self._displaced: tuple[int | None, ...] = ()
        self._displaced_glx: glx.Binding | None = None
        self._displaced_openvg = False
        #: Deletions, which finalizers leave here because they may run with no context current.
        self.garbage: deque[tuple[Callable[[int], None], int]] = deque()

    def __enter__(self) -> None:
        self._lock.acquire()
        self._depth += 1
        try:
            if self._depth == 1:
                self._make_current()
            self.collect()
        except BaseException:
            self.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        try:
            self._depth -= 1
            if not self._depth:
                self._put_back()
        finally:
            self._lock.release()

    def collect(self) -> None:
        while self.garbage:
            delete, name = self.garbage.popleft()
            delete(name)

    def destroy(self) -> None:
        egl.DestroyContext(self._display, self._handle)
        if self._surface:
            egl.DestroySurface(self._display, self._surface)

    def _make_current(self) -> None:
        # A context is found and released through the bound API. GL and GLES count as one.
        self._displaced_openvg = egl.QueryAPI() == _OPENVG
        if self._displaced_openvg:
            egl.BindAPI(_GLES)
        if current := egl.GetCurrentContext():
            surfaces = egl.GetCurrentSurface(_DRAW), egl.GetCurrentSurface(_READ)
            self._displaced = (egl.GetCurrentDisplay(), *surfaces, current)
        else:
            self._displaced = (self._display, None, None, None)
        ours = self._display, self._surface, self._surface, self._handle
        if not egl.MakeCurrent(*ours):
            self._displaced_glx = glx.release()
            require(egl.MakeCurrent(*ours), "eglMakeCurrent")

    def _put_back(self) -> None:
        # The application may have destroyed its context, which lasted only while it was current.
        if self._displaced and not egl.MakeCurrent(*self._displaced):
            egl.MakeCurrent(self._display, None, None, None)
        if self._displaced_openvg:
            egl.BindAPI(_OPENVG)
        if self._displaced_glx:
            glx.restore(self._displaced_glx)
        self._displaced, self._displaced_glx = (), None

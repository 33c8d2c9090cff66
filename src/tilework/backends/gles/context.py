"""A headless EGL context that any thread can borrow."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from tilework.backends.device import R
from tilework.backends.gles import glx
from tilework.backends.gles.calls import EGL, discard_errors, egl, gl, require
from tilework.backends.gles.creation import create_context
from tilework.core.errors import DeviceError
from tilework.core.threads import Lock

_DRAW, _READ = EGL.EGL_DRAW, EGL.EGL_READ
_GLES, _OPENVG = EGL.EGL_OPENGL_ES_API, EGL.EGL_OPENVG_API


@dataclass
class _Displaced:
    """What the application had current in this thread. Each part is noted before it is changed."""

    binding: tuple[int | None, ...] = ()
    glx_binding: glx.Binding | None = None
    openvg: bool = False


class Context:
    def __init__(self, display: int, share: int | None = None) -> None:
        self._display = display
        self._handle, self._surface, self.reports_resets = create_context(display, share)
        self._lock = Lock()
        #: Deletions, which finalizers leave here because they may run with no context current.
        self.garbage: deque[tuple[Callable[[int], None], int]] = deque()
        #: Mesa refers to a context's last program until its next dispatch. If a spare were the
        #: last to let go of one, Mesa would unbind the main context's, and llvmpipe can crash.
        self.dispatched: list[object] = []
        self._spares: deque[Context] = deque()

    @property
    def is_held(self) -> bool:
        return self._lock.is_held

    def holding(self, action: Callable[[], R]) -> R:
        """Calls `action` with the context current, in a thread that does not hold it yet."""
        return self._lock.holding(partial(self._while_current, action))

    def spare(self) -> Context | None:
        """An idle context that shares this one's objects, unless the driver will not make one."""
        try:
            return self._spares.pop()
        except IndexError:
            with suppress(DeviceError):
                return Context(self._display, self._handle)
        return None

    def aside(self, spare: Context, action: Callable[[], R]) -> R:
        """Calls `action` in a spare context, and gives that back. This one stays free meanwhile."""

        def finished() -> R:
            discard_errors()
            result = action()
            # Only then may another context count on what it made.
            gl.Finish()
            return result

        try:
            return spare.holding(finished)
        finally:
            self._spares.append(spare)

    def collect(self) -> None:
        while self.garbage:
            delete, name = self.garbage.popleft()
            delete(name)

    def destroy(self) -> None:
        egl.DestroyContext(self._display, self._handle)
        if self._surface:
            egl.DestroySurface(self._display, self._surface)

    def _while_current(self, action: Callable[[], R]) -> R:
        displaced = _Displaced()
        try:
            try:
                self._make_current(displaced)
                self.collect()
                return action()
            finally:
                self._put_back(displaced)
        except BaseException:
            # An interrupt may have cut the `finally` short, also on the way out of an error.
            self._put_back(displaced)
            raise

    def _make_current(self, displaced: _Displaced) -> None:
        # A context is found and released through the bound API. GL and GLES count as one.
        displaced.openvg = egl.QueryAPI() == _OPENVG
        if displaced.openvg:
            egl.BindAPI(_GLES)
        # Ours is current already if a second interrupt kept it from being put back.
        if (current := egl.GetCurrentContext()) and current != self._handle:
            surfaces = egl.GetCurrentSurface(_DRAW), egl.GetCurrentSurface(_READ)
            displaced.binding = (egl.GetCurrentDisplay(), *surfaces, current)
        else:
            displaced.binding = (self._display, None, None, None)
        ours = self._display, self._surface, self._surface, self._handle
        if not egl.MakeCurrent(*ours):
            displaced.glx_binding = glx.current()
            if displaced.glx_binding:
                glx.release(displaced.glx_binding)
            require(egl.MakeCurrent(*ours), "eglMakeCurrent")

    def _put_back(self, displaced: _Displaced) -> None:
        # The application may have destroyed its context, which lasted only while it was current.
        if displaced.binding and not egl.MakeCurrent(*displaced.binding):
            egl.MakeCurrent(self._display, None, None, None)
        if displaced.openvg:
            egl.BindAPI(_OPENVG)
        if displaced.glx_binding:
            glx.restore(displaced.glx_binding)

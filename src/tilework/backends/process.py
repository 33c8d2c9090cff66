"""What drivers need from the process: variables while they start, and no use after a fork."""

import ctypes
import os
import subprocess
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import BinaryIO

from tilework.core.errors import DeviceError
from tilework.core.threads import at_fork

#: On Windows, a child process with this flag opens no window, and Ctrl-C does not reach it.
NO_CONSOLE: int = getattr(subprocess, "CREATE_NO_WINDOW", 0)


@contextmanager
def environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Sets variables for a while, so that child processes do not inherit them."""
    before = {name: os.environ.get(name) for name in variables}
    try:
        os.environ.update(variables)
        yield
    finally:
        for name, value in before.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


def private_output() -> BinaryIO:
    """Standard output, for a child's replies. What drivers print goes to standard error instead."""
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return replies


class ForkGuard:
    """Refuses a back end in a forked child: its threads stayed in the parent, and calls hang."""

    def __init__(self, backend: str) -> None:
        self._backend = backend
        self._opened = False
        self.inherited = False
        #: Called before each fork, to wait for work that the child's exit would disturb.
        self.waits: list[Callable[[], object]] = []
        at_fork(before=self._before_fork, after_in_child=self._after_fork)

    def enter(self) -> None:
        """Comes before any use of the back end, and before waiting for any of its locks."""
        if self.inherited:
            raise DeviceError(
                f"{self._backend} was opened before this process was forked, and drivers do not "
                "survive a fork: start workers with multiprocessing's 'spawn' method"
            )
        self._opened = True

    def _before_fork(self) -> None:
        for wait in () if self.inherited else self.waits:
            # A failure belongs to whoever reads the result.
            with suppress(Exception):
                wait()

    def _after_fork(self) -> None:
        self.inherited = self._opened
        if self.inherited:
            _skip_exit_handlers()


def _skip_exit_handlers() -> None:
    """In a forked child, a driver's handlers would tear down what the parent still uses."""
    libc = ctypes.CDLL(None)
    # Only glibc tells a handler the status. The last registered runs first.
    if hasattr(libc, "on_exit"):
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


class Handles:
    """Holds driver objects whose destructors call the driver, which a forked child must not do."""

    guard: ForkGuard
    _leak = ctypes.pythonapi.Py_IncRef
    _reference = ctypes.py_object

    def __del__(self) -> None:
        # This may run while the interpreter shuts down, when globals are gone.
        if self.guard.inherited:
            for held in self.__dict__.values():
                self._leak(self._reference(held))

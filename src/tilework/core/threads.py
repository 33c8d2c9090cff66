"""Locks and shared work that an exception at any line, such as Ctrl-C's, leaves usable.

The standard library's futures, events and pools take their locks in Python code. An interrupt
there leaves a lock held and a pool stuck, so only primitives that are written in C are used here.
"""

import _thread
import os
import queue
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Generic, TypeVar

T = TypeVar("T")
R = TypeVar("R")

_IDLE_SECONDS = 2


class Lock:
    """It is held around a call, because an exception can strike as a `with` block is left."""

    def __init__(self) -> None:
        self._lock: Any = _thread.RLock()

    @property
    def is_held(self) -> bool:
        """Whether this thread holds it."""
        return bool(self._lock._is_owned())

    def holding(self, action: Callable[[], R]) -> R:
        """Calls `action` while no other thread can. It may be nested."""
        lock = self._lock
        if lock._is_owned():
            return action()
        try:
            with lock:
                return action()
        except BaseException:
            if lock._is_owned():
                lock.release()
            raise


class Job(Generic[R]):
    """Work that is done once: by a thread that takes it up, or else by the one that needs it."""

    def __init__(self, work: Callable[[], R]) -> None:
        self._work: Callable[[], R] | None = work
        self._outcome: list[Any] = []
        self._lock = Lock()

    @property
    def is_done(self) -> bool:
        return self._work is None

    def attempt(self) -> None:
        self._lock.holding(self._attempt)

    def result(self) -> R:
        self.attempt()
        value: R
        value, error = self._outcome
        if error is not None:
            raise error
        return value

    def cancel(self) -> None:
        """Waits for it if it has started."""
        self._lock.holding(partial(setattr, self, "_work", None))

    def _attempt(self) -> None:
        if self._work is not None:
            try:
                self._outcome = [self._work(), None]
            except Exception as error:
                self._outcome = [None, error]
            self._work = None


class Jobs:
    """Those that a function runs beside its own work. It cancels them as it ends."""

    def __init__(self) -> None:
        self._begun: list[Job[Any]] = []
        self.are_cancelled = False

    def begin(self, work: Callable[[], R]) -> Job[R]:
        self._begun.append(job := Job(work))
        in_background(partial(self._attempt, job))
        return job

    def cancel(self) -> None:
        """One that is within `mapped`, as a large file's hash is for seconds, stops there."""
        self.are_cancelled = True
        for job in self._begun:
            job.cancel()

    def _attempt(self, job: Job[Any]) -> None:
        _running.jobs = self
        with suppress(_Cancelled):
            job.attempt()
        _running.jobs = None


class _Cancelled(BaseException):
    """To a job in the background, it is what Ctrl-C is to the main thread."""


class _Running(threading.local):
    jobs: Jobs | None = None


_running = _Running()


def at_fork(**handlers: Callable[[], object]) -> None:
    """Windows has no fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(**handlers)


# Each helper waits on a queue of its own. Starting a thread costs as much as a large copy.
_Inbox = queue.SimpleQueue[Callable[[], object]]
_helpers: set[_Inbox] = set()
_idle: deque[_Inbox] = deque()
at_fork(after_in_child=_helpers.clear)
at_fork(after_in_child=_idle.clear)


def in_background(work: Callable[[], object]) -> bool:
    """Gives work to another thread, and tells whether it could: none starts as Python ends."""
    try:
        _idle.pop().put(work)
    except IndexError:
        inbox = _Inbox()
        inbox.put(work)
        try:
            _thread.start_new_thread(_serve, (inbox,))
        except RuntimeError:
            return False
    return True


def is_alone() -> bool:
    """Whether no other thread could want a device."""
    return threading.active_count() == 1 and len(_helpers) <= len(_idle)


def _serve(inbox: _Inbox) -> None:
    _helpers.add(inbox)
    try:
        while work := _next_work(inbox):
            work()
            del work
            _idle.append(inbox)
    finally:
        _helpers.discard(inbox)


def _next_work(inbox: _Inbox) -> Callable[[], object] | None:
    with suppress(queue.Empty):
        return inbox.get(timeout=_IDLE_SECONDS)
    with suppress(ValueError):
        _idle.remove(inbox)
        return None
    # Another thread has just taken it.
    return inbox.get()


def mapped(function: Callable[[T], R], items: Iterable[T], threads: int) -> Iterator[R]:
    """The results in order. The caller is one of the threads; if it stops, so do the others."""
    jobs = deque(Job(partial(function, item)) for item in items)
    waiting = deque(jobs)

    def work(until: Job[R] | None = None) -> None:
        with suppress(IndexError):
            while not (until and until.is_done):
                if _running.jobs and _running.jobs.are_cancelled:
                    raise _Cancelled
                waiting.popleft().attempt()

    try:
        for _ in range(min(threads, len(jobs)) - 1):
            in_background(work)
        while jobs:
            work(until=jobs[0])
            yield jobs[0].result()
            jobs.popleft()
    finally:
        waiting.clear()
        for job in jobs:
            job.cancel()

"""Calls that run in the background, in the order in which they were submitted.

Only helper threads run them, so Ctrl-C never cuts one short: a caller that needs them done waits.
"""

from __future__ import annotations

import _thread
import atexit
import functools
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from functools import partial
from typing import Any

from tilework.backends.device import Buffer, Device, Driver, Region
from tilework.core.errors import DeviceError
from tilework.core.futures import InterruptibleFuture
from tilework.core.threads import Job, at_fork, in_background
from tilework.core.types import Array
from tilework.runtime.recycling import new_array
from tilework.runtime.resident import Allocation, Data, Resident, form_of, padded

# An unfinished call holds its inputs, so `submit` waits beyond these. Two always fit.
_MOST_PENDING, _MOST_PENDING_BYTES = 32, 256 << 20
# A smaller upload takes less time than waiting for it does.
_LEAST_UPLOAD_BYTES = 128 << 10
_SPARE_BUFFERS = 4

Call = Callable[[dict[str, Data]], Any]


class _Submission:
    def __init__(self, call: Callable[[], Any], nbytes: int) -> None:
        self.future: InterruptibleFuture[Any] = InterruptibleFuture()
        self.nbytes = nbytes
        #: What concludes the future, once the call has ended.
        self._outcome: list[Callable[[], object]] = []
        self._job = Job(partial(_attempt, call, self.future, self._outcome))

    def finish(self) -> None:
        """Several threads may. The first runs the call, and one of them the future's callbacks."""
        self._job.attempt()
        with suppress(InvalidStateError):
            self._outcome[0]()

    def abandon(self) -> None:
        """A forked child has none of the threads, and must not repeat the callbacks."""
        InterruptibleFuture.__init__(self.future)
        error = DeviceError("this call was submitted before a fork, and stayed in the parent")
        self._outcome.append(partial(self.future.set_exception, error))
        self._outcome[0]()


class Submissions:
    """Those of one model."""

    def __init__(self) -> None:
        #: Oldest first.
        self.pending: dict[_Submission, None] = {}
        self._serving = _thread.allocate_lock()
        self._spares: deque[Buffer] = deque(maxlen=_SPARE_BUFFERS)

    def add(
        self, call: Call, inputs: Mapping[str, Data], device: Device, *, waits: bool, copies: bool
    ) -> Future[Any]:
        """The future of `call` on the inputs, or on `copies` of them. If it `waits`, the device
        is done with them when it returns.
        """
        if _is_exiting and threading.current_thread() is not threading.main_thread():
            # Callbacks that each submit the next call would keep the process alive.
            raise DeviceError("no call can be submitted, since Python is exiting")
        nbytes = sum(form_of(item).nbytes for item in inputs.values())
        self._make_room(nbytes)
        uploads: list[Buffer] = []

        def kept(item: Data) -> Data:
            if isinstance(item, Resident):
                return item
            if waits and (buffer := self._uploaded(item, device)):
                uploads.append(buffer)
                region = Region(buffer, 0, padded(item.nbytes))
                return Resident(device, form_of(item), Allocation(region))
            if not copies:
                return item
            copy = new_array(form_of(item))
            copy[...] = item
            return copy

        data = {name: kept(item) for name, item in inputs.items()}
        submission = _Submission(partial(self._run, call, data, uploads), nbytes)
        _watch_process()
        _in_use.add(self)
        try:
            self.pending[submission] = None
            if not self._serving.locked():
                _start(self._serve)
            return submission.future
        except BaseException:
            submission.future.cancel()
            _start(self._serve)
            raise

    def finish(self, count: int | None = None) -> None:
        """Waits for those that are pending, or for the oldest few."""
        if oldest := list(self.pending)[:count]:
            finished: queue.SimpleQueue[None] = queue.SimpleQueue()

            def work() -> None:
                try:
                    self._finish(oldest)
                finally:
                    finished.put(None)

            _start(work)
            finished.get()

    def close(self) -> None:
        self.finish()
        self._spares.clear()

    def conclude(self) -> None:
        """Waits for the calls, and for their callbacks too."""
        self.finish()
        with self._serving:
            pass

    def abandon(self) -> None:
        for submission in self.pending:
            submission.abandon()
        self.pending, self._serving = {}, _thread.allocate_lock()

    def _make_room(self, nbytes: int) -> None:
        while len(pending := list(self.pending)) >= _MOST_PENDING or (
            len(pending) > 1 and nbytes + sum(x.nbytes for x in pending) > _MOST_PENDING_BYTES
        ):
            self.finish(1)

    def _uploaded(self, array: Array, device: Device) -> Buffer | None:
        if array.nbytes < _LEAST_UPLOAD_BYTES or not isinstance(device, Driver):
            return None
        if array.nbytes > device.capabilities.max_buffer_bytes:
            return None
        size, spare = padded(array.nbytes), None
        with suppress(IndexError):
            spare = self._spares.pop()
        return device.upload(array, spare if spare and spare.nbytes >= size else size)

    def _run(self, call: Call, inputs: dict[str, Data], uploads: list[Buffer]) -> Any:
        result = call(inputs)
        # After a failure, queued work might still read them.
        self._spares.extend(uploads)
        return result

    def _serve(self) -> None:
        # One that is added just before the lock is let go is seen just after.
        while self.pending and self._serving.acquire(blocking=False):
            try:
                self._finish(list(self.pending))
            finally:
                self._serving.release()

    def _finish(self, submissions: Sequence[_Submission]) -> None:
        for submission in submissions:
            submission.finish()
            self.pending.pop(submission, None)


def _attempt(call: Callable[[], Any], future: Future[Any], outcome: list[Any]) -> None:
    try:
        is_wanted = future.set_running_or_notify_cancel()
        outcome.append(partial(future.set_result, call()) if is_wanted else future.cancel)
    except BaseException as error:
        outcome.append(partial(future.set_exception, error))


_in_use: weakref.WeakSet[Submissions] = weakref.WeakSet()
_is_exiting = False


def _start(work: Callable[[], None]) -> None:
    if _is_exiting or not in_background(work):
        work()


@functools.cache
def _watch_process() -> None:
    """After a device is open, so that the calls end before what the device needs is removed."""
    atexit.register(_at_exit)
    at_fork(after_in_child=_after_fork)


def _at_exit() -> None:
    """A thread that the interpreter ended inside a driver could crash the process."""
    global _is_exiting
    _is_exiting = True
    for submissions in list(_in_use):
        submissions.conclude()


def _after_fork() -> None:
    for submissions in list(_in_use):
        submissions.abandon()

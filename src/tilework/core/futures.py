"""A future that Ctrl-C cannot leave locked, which would stop the thread that concludes it."""

import _thread
import queue
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

R = TypeVar("R")


class _Condition(_thread.RLock):  # type: ignore[misc]
    """`threading.Condition` is entered in Python code, and this in C. Nobody waits inside it."""

    def __init__(self) -> None:
        self.sleepers: set[queue.SimpleQueue[None]] = set()

    def notify_all(self) -> None:
        for sleeper in list(self.sleepers):
            sleeper.put(None)

    def wait(self, timeout: float) -> None:
        pass


class InterruptibleFuture(Future[R]):
    _condition: Any

    def __init__(self) -> None:
        super().__init__()
        self._condition = _Condition()

    def result(self, timeout: float | None = None) -> R:
        self._sleep(timeout)
        return super().result(0)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._sleep(timeout)
        return super().exception(0)

    def _sleep(self, timeout: float | None) -> None:
        sleeper: queue.SimpleQueue[None] = queue.SimpleQueue()
        try:
            self._condition.sleepers.add(sleeper)
            if not self.done():
                with suppress(queue.Empty):
                    sleeper.get(timeout=timeout and max(timeout, 0))
        finally:
            self._condition.sleepers.discard(sleeper)

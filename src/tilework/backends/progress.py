"""Logs how far a batch of kernels has compiled. Each record has `kernels`: so many of so many."""

import logging
from collections.abc import Callable
from contextvars import ContextVar, copy_context
from typing import TypeVar

R = TypeVar("R")

_log = logging.getLogger("tilework")


class _Batch:
    def __init__(self, total: int) -> None:
        self.done, self.total = 0, total

    def reach(self, done: int) -> None:
        self.done = done
        counts = done, self.total
        _log.info("Compiling kernels: %d of %d", *counts, extra={"kernels": counts})


_batch: ContextVar[_Batch | None] = ContextVar("compiling", default=None)


def compiling(total: int, work: Callable[[], R]) -> R:
    """Calls `work`, in which this thread notes each of `total` kernels as `compiled`."""
    if not total:
        return work()
    context, batch = copy_context(), _Batch(total)
    context.run(_batch.set, batch)
    batch.reach(0)
    result = context.run(work)
    batch.reach(total)
    return result


def compiled() -> None:
    # A cached binary that the driver refuses is compiled too, and was not counted.
    if (batch := _batch.get()) and batch.done + 1 < batch.total:
        batch.reach(batch.done + 1)

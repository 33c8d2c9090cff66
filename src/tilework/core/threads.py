"""Work on a pool of threads, which Python closes while other threads may still be running."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def submit(pool: ThreadPoolExecutor, function: Callable[..., R], *arguments: object) -> Future[R]:
    """Once the main thread has returned, the caller does the work itself."""
    try:
        return pool.submit(function, *arguments)
    except RuntimeError:
        done: Future[R] = Future()
        done.set_result(function(*arguments))
        return done


def mapped(function: Callable[[T], R], items: Iterable[T], threads: int | None) -> Iterator[R]:
    """The results in order. What has not started is dropped if the caller stops."""
    pool = ThreadPoolExecutor(threads, "tilework")
    try:
        futures = [submit(pool, function, item) for item in items][::-1]
        while futures:
            yield futures.pop().result()
    finally:
        pool.shutdown(cancel_futures=True)

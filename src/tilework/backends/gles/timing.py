"""Timing dispatches, by the device's clock where it has one."""

import ctypes
import time
from collections.abc import Sequence

from tilework.backends.gles.calls import check_errors, discard_errors, gl, integer
from tilework.backends.gles.programs import GLESLaunch, dispatch

_TIME_ELAPSED, _COUNTER_BITS, _QUERY_RESULT, _GPU_DISJOINT = 0x88BF, 0x8864, 0x8866, 0x8FBB


def has_timer(extensions: Sequence[str]) -> bool:
    """A driver may offer the extension with a counter of no bits, whose results mean nothing."""
    bits = ctypes.c_int()
    if "GL_EXT_disjoint_timer_query" in extensions:
        gl.GetQueryivEXT(_TIME_ELAPSED, _COUNTER_BITS, ctypes.byref(bits))
        discard_errors()
    return bits.value > 0


def time_by_queries(launches: Sequence[GLESLaunch]) -> list[float] | None:
    """Gives None if the clock was disturbed, or does not count compute work."""
    queries = (ctypes.c_uint * len(launches))()
    gl.GenQueriesEXT(len(queries), queries)
    integer(_GPU_DISJOINT)  # Reading the flag clears it.
    for query, launch in zip(queries, launches, strict=True):
        gl.BeginQueryEXT(_TIME_ELAPSED, query)
        dispatch([launch])
        gl.EndQueryEXT(_TIME_ELAPSED)
    seconds = []
    for query in queries:
        nanoseconds = ctypes.c_uint64()
        gl.GetQueryObjectui64vEXT(query, _QUERY_RESULT, ctypes.byref(nanoseconds))
        seconds.append(nanoseconds.value * 1e-9)
    gl.DeleteQueriesEXT(len(queries), queries)
    check_errors("timing")
    return seconds if all(seconds) and not integer(_GPU_DISJOINT) else None


def abandon_query() -> None:
    """Ends the query, if any, that an exception has left running."""
    gl.EndQueryEXT(_TIME_ELAPSED)


def time_by_waiting(launches: Sequence[GLESLaunch]) -> list[float]:
    seconds = []
    gl.Finish()
    for launch in launches:
        start = time.perf_counter()
        dispatch([launch])
        gl.Finish()
        seconds.append(time.perf_counter() - start)
    check_errors("timing")
    return seconds

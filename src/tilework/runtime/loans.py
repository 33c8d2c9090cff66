"""Large arrays that kernels read and write where they lie, if a device's memory is the host's."""

import functools
import mmap
from collections.abc import Callable, Mapping

from tilework.backends.device import Driver, R, Region
from tilework.core.capabilities import ALIGNMENT
from tilework.core.types import Array
from tilework.runtime.recycling import LARGE_BYTES, new_bytes
from tilework.runtime.resident import Allocation, padded


class Loans:
    """The arrays that a device is using. The caller holds it."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # With the addresses of their buffers. Only a wait lets them go, so whichever line an
        # exception comes from, no kernel is left with freed memory.
        self._held: list[tuple[int, int, Array]] = []

    def during(
        self,
        inputs: Mapping[int, Array],
        outputs: Mapping[int, int],
        run: Callable[[dict[int, Allocation], dict[int, Array]], R],
    ) -> R:
        """Calls `run` with the memory that could be lent, and with bytes for the large outputs.

        `outputs` has their sizes. It waits until the device is done with them.
        """
        self._end()
        results = {key: new_bytes(n) for key, n in outputs.items() if n >= LARGE_BYTES}
        try:
            lent = {key: self._lent(x, is_written=True) for key, x in results.items()}
            lent |= {key: self._lent(x, is_written=False) for key, x in inputs.items()}
            return run({key: memory for key, memory in lent.items() if memory}, results)
        finally:
            self._end()

    def _lent(self, array: Array, *, is_written: bool) -> Allocation | None:
        if array.nbytes < LARGE_BYTES:
            return None
        first, size = array.ctypes.data, padded(array.nbytes)
        start, end = first - first % ALIGNMENT, padded(first + size)
        # Kernels read words, and the padding. Memory is sure to be there only in the array's pages.
        if first % 4 or (end - 1) // mmap.PAGESIZE > (first + array.nbytes - 1) // mmap.PAGESIZE:
            return None
        if end - start > self._driver.capabilities.max_buffer_bytes:
            return None
        # OpenCL leaves buffers that overlap undefined.
        if any(start < above and below < end for below, above, _ in self._held):
            return None
        self._held.append((start, end, array))
        buffer = self._driver.borrow(start, end - start, is_written=is_written)
        return Allocation(Region(buffer, first - start, size))

    def _end(self) -> None:
        if self._held:
            self._driver.finish()
            self._held = []


@functools.cache
def loans_of(driver: Driver) -> Loans:
    return Loans(driver)

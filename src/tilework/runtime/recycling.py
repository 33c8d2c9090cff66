"""Memory for large results on the host, which serves a later result once its array has died."""

from collections import deque
from contextlib import suppress

import numpy as np

from tilework.core.capabilities import ALIGNMENT
from tilework.core.spec import Form
from tilework.core.types import UINT8, Array

#: A smaller array is copied in less time than it takes to make and bind a buffer for it.
LARGE_BYTES = 1 << 20
_SPARE_BLOCKS, _SPARE_BYTES, _IDLE_BYTES = 16, 128 << 20, 16 << 20
_MOST_WASTE = 1.125

# Each page of new memory faults at its first write, which takes longer than most kernels do.
_spares: deque[Array] = deque(maxlen=_SPARE_BLOCKS)
_latest_sizes: deque[int] = deque(maxlen=_SPARE_BLOCKS)


class _Lease:
    """The base of an array and of all its views, so it outlives them."""

    def __init__(self, block: Array, nbytes: int, most_spare: int) -> None:
        self._block, self._most_spare, first = block, most_spare, block.ctypes.data
        data = first + -first % ALIGNMENT, False
        self.__array_interface__ = {"data": data, "shape": (nbytes,), "typestr": "u1", "version": 3}

    def __del__(self) -> None:
        # This runs in any thread and at any moment, even when the module's names are gone.
        try:
            _spares.append(self._block)
            _trim(self._most_spare)
        except (AttributeError, TypeError):
            pass


def new_array(form: Form) -> Array:
    """As `np.empty`."""
    return np.ndarray(*form, new_bytes(form.nbytes) if form.nbytes >= LARGE_BYTES else None)


def new_bytes(nbytes: int) -> Array:
    """They are aligned and padded as a tensor is."""
    # A new size suggests that shapes are changing, and that neither it nor the old ones return.
    most_spare = _SPARE_BYTES if nbytes in _latest_sizes else _IDLE_BYTES
    _latest_sizes.append(nbytes)
    return np.asarray(_Lease(_block(nbytes + 2 * ALIGNMENT, most_spare), nbytes, most_spare))


def _block(nbytes: int, most_spare: int) -> Array:
    # Each is taken out before it is looked at, so no two threads get the same.
    with suppress(IndexError):
        for _ in range(len(_spares)):
            if nbytes <= (block := _spares.pop()).size <= nbytes * _MOST_WASTE:
                return block
            _spares.appendleft(block)
    _trim(most_spare)
    return np.empty(nbytes, UINT8)


def _trim(most_bytes: int) -> None:
    with suppress(IndexError):
        while sum(map(len, _spares.copy())) > most_bytes:
            _spares.popleft()

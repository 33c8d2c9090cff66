"""How large a constant's elements are. Each constant is evaluated once, not once a plan."""

import math
from typing import NamedTuple

import numpy as np

from tilework.graph.evaluate import known
from tilework.graph.value import Value

_REMEMBERED = 1 << 15


class Magnitudes(NamedTuple):
    #: The largest finite magnitude.
    peak: float
    is_finite: bool
    #: Of depthwise filters: the factor by which they multiply noise, on average.
    gain: float
    #: The lowest element and the highest, with 0 among them.
    ends: tuple[float, float]

    def is_beyond(self, limit: float) -> bool:
        return self.peak > limit or not self.is_finite


_measured: dict[bytes, Magnitudes] = {}


def magnitudes(constant: Value) -> Magnitudes:
    found = _measured.get(constant.digest)
    if found is None:
        if len(_measured) >= _REMEMBERED:
            _measured.clear()
        found = _measured[constant.digest] = _measure(constant)
    return found


def _measure(constant: Value) -> Magnitudes:
    array = known(constant)
    lowest, highest = float(array.min(initial=0)), float(array.max(initial=0))
    peak, gain = max(highest, -lowest), 0.0
    is_finite = math.isfinite(highest - lowest)
    if not is_finite:
        peak = float(np.abs(array).max(initial=0, where=np.isfinite(array)))
    if array.ndim == 4 and array.shape[3] == 1 and array.size:
        gain = math.sqrt(np.square(array, dtype=np.float64).sum() / len(array))
    return Magnitudes(peak, is_finite, gain, (lowest, highest))

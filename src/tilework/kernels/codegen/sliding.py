"""Going along a row that is aligned to nothing in whole vectors, of which the last overlaps."""

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_multiple, is_open, surely_at_most
from tilework.graph.value import Value

# A fixed row is better off in aligned vectors of half the width, or a quarter if it is this short.
_FEW_VECTORS = 4


def slides(result: Value, length: int, device: Capabilities) -> bool:
    size, lanes = result.dtype.itemsize, device.vector_lanes
    # An open row may turn out short, and is then written an element at a time, in whole words.
    if "unaligned" not in device.features or size > 4 or (size < 4 and is_open(length)):
        return False
    if not is_open(result.size):
        parts = 4 if length < _FEW_VECTORS * lanes else 2
        if parts * length % lanes == 0:
            return False
    return not (is_multiple(length, lanes) or surely_at_most(length, lanes))

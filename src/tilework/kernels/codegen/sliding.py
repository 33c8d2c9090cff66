"""Going along a row that is aligned to nothing in whole vectors, of which the last overlaps."""

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import gcd, is_multiple, is_open, surely_at_most
from tilework.graph.value import Value

# A fixed row that is aligned to so many elements is read in narrower vectors instead.
_ALIGNED_ENOUGH = 8


def slides(result: Value, length: int, device: Capabilities) -> bool:
    size, lanes = result.dtype.itemsize, device.vector_lanes
    # An open row may turn out short, and is then written an element at a time, in whole words.
    if "unaligned" not in device.features or size > 4 or (size < 4 and is_open(length)):
        return False
    if not is_open(result.size) and gcd(length, _ALIGNED_ENOUGH) == _ALIGNED_ENOUGH:
        return False
    return not (is_multiple(length, lanes) or surely_at_most(length, lanes))

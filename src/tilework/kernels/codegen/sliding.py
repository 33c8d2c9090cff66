"""Going along a row that is aligned to nothing in whole vectors, of which the last overlaps."""

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_multiple, is_open, surely_at_most
from tilework.graph.value import Value


def slides(result: Value, length: int, device: Capabilities) -> bool:
    """One work-item must own each word that it writes, so an element must be a whole word."""
    if not ("unaligned" in device.features and result.dtype.itemsize == 4 and is_open(result.size)):
        return False
    lanes = device.vector_lanes
    return not (is_multiple(length, lanes) or surely_at_most(length, lanes))

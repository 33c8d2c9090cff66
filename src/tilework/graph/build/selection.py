"""The places of a mask's true elements. Their count is a symbol, and finding them a host step."""

import numpy as np

from tilework.core.spec import Form
from tilework.core.symbols import surely_at_most
from tilework.core.types import INT32, Array, Shape
from tilework.graph.build.movement import broadcast_to, iota, reshape, stack
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known, known_sizes
from tilework.graph.value import Value, apply, constant
from tilework.ops.base import Host


def true_places(mask: Value) -> Value:
    """Int32 `[axis, element]`, in the order of the elements."""
    if mask.is_constant:
        return constant(_places(known(mask)), INT32)
    count = _count(mask)
    if mask.ndim and surely_at_most(mask.size, count):
        # Its negation was found empty, so there is nothing to wait for.
        return _all_places(mask.shape)
    step = Host("nonzero", _places, Form((mask.ndim, count), INT32), takes_any_size=True)
    return apply(step, mask)


def _count(mask: Value) -> int:
    """A mask and its negation, which models often use together, cost one wait between them."""
    if mask.op.name == "xor":
        source, flips = mask.inputs
        if flips.is_constant and not flips.ndim and known(flips):
            return mask.size - _count(source)
    return known_sizes(reduce("sum", mask))[0]


def _all_places(shape: Shape) -> Value:
    rank = len(shape)
    lines = (reshape(iota(n), (n, *[1] * (rank - 1 - axis))) for axis, n in enumerate(shape))
    return reshape(stack([broadcast_to(line, shape) for line in lines], 0), (rank, -1))


def _places(mask: Array) -> Array:
    return np.argwhere(mask).T

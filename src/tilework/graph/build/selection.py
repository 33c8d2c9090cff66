"""The places of a mask's true elements. Their count is a symbol, and finding them a host step."""

import numpy as np

from tilework.core.spec import Form
from tilework.core.types import INT32, Array
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known, known_sizes
from tilework.graph.value import Value, apply, constant
from tilework.ops.base import Host


def true_places(mask: Value) -> Value:
    """Int32 `[axis, element]`, in the order of the elements."""
    if mask.is_constant:
        return constant(_places(known(mask)), INT32)
    form = Form((mask.ndim, _count(mask)), INT32)
    return apply(Host("nonzero", _places, form, takes_any_size=True), mask)


def _count(mask: Value) -> int:
    """A mask and its negation, which models often use together, cost one wait between them."""
    if mask.op.name == "xor":
        source, flips = mask.inputs
        if flips.is_constant and not flips.ndim and known(flips):
            return mask.size - _count(source)
    return known_sizes(reduce("sum", mask))[0]


def _places(mask: Array) -> Array:
    return np.argwhere(mask).T

"""A caller's tensors that no buffer holds, and the slabs that a plan takes and gives for them."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilework.core.spec import Form
from tilework.runtime.resident import Data, Resident, Slabs, slab_forms, slabs_of


def separated(inputs: Sequence[Data], most_bytes: int) -> list[Data]:
    """The first slab of each takes its place, and the others follow the last input."""
    slabs = [_slabs(x, most_bytes) for x in inputs]
    return [*(parts[0] for parts in slabs), *(x for parts in slabs for x in parts[1:])]


def gathered(results: list[Data], wholes: Mapping[int, Form], most_bytes: int) -> list[Data]:
    """The reverse, for results. It takes the slabs out of the list."""
    for position, form in sorted(wholes.items(), reverse=True):
        count = len(slab_forms(form, most_bytes))
        slabs = [results[position], *results[1 - count :]]
        del results[1 - count :]
        results[position] = _whole(slabs, form, most_bytes)
    return results


def _slabs(x: Data, most_bytes: int) -> Sequence[Data]:
    if isinstance(x, Resident):
        return x.slabs if isinstance(x, Slabs) else [x]
    return slabs_of(x, most_bytes)


def _whole(slabs: list[Data], form: Form, most_bytes: int) -> Data:
    if residents := [x for x in slabs if isinstance(x, Resident)]:
        return Slabs.of(form, residents)
    array = np.empty(*form)
    # Each is let go once it is copied, so that the host does not hold the tensor twice.
    for place in reversed(slabs_of(array, most_bytes)):
        place[...] = slabs.pop()
    return array

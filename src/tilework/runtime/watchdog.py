"""Keeps a GPU's work short enough for its watchdog: long launches are split, and flushed apart.

Times are estimates in femtoseconds, so that they are polynomials of the sizes like all else.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from tilework.core.capabilities import BURST_SECONDS, Capabilities
from tilework.core.symbols import Symbolic, hint, is_open
from tilework.graph.value import Value
from tilework.kernels.codegen.launch import Kernel
from tilework.kernels.family import ceil_div

_SECOND = 10**15
_LIMIT = round(BURST_SECONDS * _SECOND)
# A plan of open sizes holds for so many times more work, and is split for so many times less.
_GROWTH, _SHRINKAGE = 4, 32
_GROUP_INDEX = re.compile(r"\bgroup_index\(\)")


def in_parts(
    kernel: Kernel, inputs: Sequence[Value], device: Capabilities
) -> list[tuple[Kernel, int]]:
    """Launches over parts of the grid, each with its time. Most kernels stay as they are.

    One group is never split. The families keep its loops short instead.
    """
    if kernel.operations is None:
        return [(kernel, 0)]
    work, groups, units = kernel.operations, kernel.groups, device.compute_units
    # A lookup or an append touches only a little of its tensor.
    forms = [kernel.form, *(x.form for x in inputs)]
    nbytes = sum(min(x.size, work, key=hint) * x.dtype.itemsize for x in forms)

    def time(count: int) -> int:
        sharing = count * min(max(hint(groups) // count, 1), units)
        for_one = ceil_div(_SECOND, sharing * device.operations_rate)
        return work * for_one + nbytes * ceil_div(_SECOND, sharing * device.bytes_rate)

    # A part that left compute units idle would take no less time.
    count = min(ceil_div(_planned(whole := time(1)), _LIMIT), hint(groups) // units)
    if count <= 1:
        return [(kernel, whole)]
    body = _GROUP_INDEX.sub("(first_group + group_index())", kernel.text.body)
    text = replace(kernel.text, body=body, arguments=(*kernel.text.arguments, "first_group"))
    # Groups beyond a part's end, as of a folded or an empty grid, write what the next part does.
    ends = [groups * number // count for number in range(count + 1)]
    parts = (
        replace(kernel, text=text, groups=stop - start, arguments=(*kernel.arguments, start))
        for start, stop in pairwise(ends)
    )
    return list(zip(parts, [time(count)] * count, strict=True))


def flushes(times: Sequence[int]) -> list[bool]:
    """Whether a flush comes before each launch. Guards keep the plan to sizes that these suit."""
    marks, bursts, planned = [], [0], 0
    for time in times:
        marks.append(planned > 0 and planned + _planned(time) > _LIMIT)
        if marks[-1]:
            bursts.append(planned := 0)
        planned += _planned(time)
        bursts[-1] += time
    for burst in bursts:
        # One whose groups are too long by themselves has passed the limit already.
        _assume_positive(max(_LIMIT, 2 * hint(burst)) - burst)
    if len(bursts) > 1:
        _assume_positive(_SHRINKAGE * (total := sum(bursts)) - hint(total))
    return marks


def _planned(time: int) -> int:
    return hint(time) * (_GROWTH if is_open(time) else 1)


def _assume_positive(size: int) -> None:
    if isinstance(size, Symbolic):
        size.scope.assume(size.expression, ">=")

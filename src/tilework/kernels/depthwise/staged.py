"""The depthwise schedule that reads large windows from local memory."""

import itertools
import math
from collections.abc import Iterator

from tilework.core.capabilities import Capabilities
from tilework.core.types import Shape
from tilework.graph.value import Value
from tilework.kernels.depthwise.choice import DepthwiseChoice
from tilework.kernels.family import spill_factor
from tilework.ops.contraction import Conv

# Of a smaller window, too few work-items read each pixel to repay the copy.
_TAPS = range(26, 82)
#: The rows of a tile, the pixels of a strip, and the strips of a row.
_TILES = ((7, 2, 4), (7, 4, 2), (7, 7, 1), (14, 7, 2), (8, 4, 2), (16, 4, 4), (16, 8, 2))
_BUSY_ITEMS, _MOST_ROUNDS = 256, 24


def staged_choices(anchor: Value, device: Capabilities) -> Iterator[DepthwiseChoice]:
    assert isinstance(anchor.op, Conv)
    window = anchor.inputs[1].shape[1:3]
    is_dense = (*anchor.op.stride, *anchor.op.dilation) == (1,) * 4 and anchor.shape[3] % 4 == 0
    is_large = math.prod(window) in _TAPS and min(window) > 1
    if not (device.fast_local_memory and anchor.dtype.kind == "f" and is_dense and is_large):
        return
    for (height, width, strips), vectors in itertools.product(_TILES, (2, 4, 8)):
        sizes = (n for n in device.group_sizes(64, []) if n >= height * strips * vectors)
        if size := next(sizes, 0):
            choice = DepthwiseChoice(height, width, 4, size, 0, strips, vectors)
            cells = (math.prod(patch_of(choice, window)) + math.prod(window)) * vectors
            if 16 * cells <= device.local_memory_bytes and cells <= _MOST_ROUNDS * size:
                yield choice


def patch_of(choice: DepthwiseChoice, window: Shape) -> Shape:
    """The pixels in local memory. Rows of an odd length start in different banks."""
    return choice.height + window[0] - 1, (choice.width * choice.strips + window[1] - 1) | 1


def staged_cost(
    choice: DepthwiseChoice, shape: Shape, window: Shape, device: Capabilities
) -> float:
    """Instructions on vectors, as for the other schedule. So few waits need few work-items."""
    taps = math.prod(window)
    rounds = (math.prod(patch_of(choice, window)) + taps) * choice.vectors / choice.group_size
    reads = taps + window[0] * (choice.width + window[1] - 1)
    work = 7 * rounds + reads + choice.width * (taps + 4) + 20
    items = max(
        math.prod(choice.grid(shape)) * choice.group_size, _BUSY_ITEMS * device.compute_units
    )
    # Two vectors of halves are less than memory gives at once.
    waste = 1.2 if choice.vectors < 4 else 1
    registers = max(4 * (choice.width + window[1] + 1), int(4 * rounds)) + 20
    return items * work * waste * spill_factor(registers, device)

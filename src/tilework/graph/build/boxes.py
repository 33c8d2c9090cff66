"""Non-maximum suppression. How much work it is depends on the data, so it is a host step."""

import numpy as np

from tilework.core.errors import InputError
from tilework.core.guards import LARGEST
from tilework.core.spec import Form
from tilework.core.symbols import as_size, is_integer, minimum
from tilework.core.types import FLOAT32, INT32, Array
from tilework.graph.build.movement import slice_axis
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known_sizes
from tilework.graph.value import Operand, Value, apply, as_value
from tilework.ops.base import Host

# Boxes are tried a block at a time, best first, so those past the limit are never looked at.
_BLOCK = 128


def suppress(
    boxes: Array, scores: Array, iou: float, score: float, limit: int, classes: Array | None = None
) -> Array:
    """The indices of the boxes that are kept, best first and the first of equals first.

    A box is two opposite corners. It must score above `score`, and is dropped if its intersection
    over union with a kept box of its class is above `iou`.
    """
    waiting = np.flatnonzero(scores > score)
    waiting = waiting[np.argsort(-scores[waiting].astype(np.float64), kind="stable")]
    corners = boxes.astype(FLOAT32).reshape(-1, 2, 2)

    def clashes(rows: Array, columns: Array) -> Array:
        overlapping = _overlaps(corners[rows], corners[columns]) > iou
        return (
            overlapping
            if classes is None
            else overlapping & np.equal.outer(classes[rows], classes[columns])
        )

    kept = waiting[:0]
    for start in range(0, waiting.size, _BLOCK):
        if kept.size >= limit:
            break
        block = waiting[start : start + _BLOCK]
        block = block[~clashes(kept, block).any(0)]
        among, dropped = np.triu(clashes(block, block), 1), np.zeros(block.size, bool)
        for place in np.flatnonzero(among.any(1)):
            if not dropped[place]:
                dropped |= among[place]
        kept = np.concatenate([kept, block[~dropped]])
    return kept[:limit].astype(INT32)


def _overlaps(first: Array, second: Array) -> Array:
    """The intersection over union of each pair of `[boxes, corner, axis]`."""
    (low, high), (other_low, other_high) = (
        (np.minimum(x[:, 0], x[:, 1]).T, np.maximum(x[:, 0], x[:, 1]).T) for x in (first, second)
    )
    with np.errstate(all="ignore"):
        height, width = (
            np.maximum(
                np.minimum.outer(high[n], other_high[n]) - np.maximum.outer(low[n], other_low[n]), 0
            )
            for n in range(2)
        )
        shared = height * width
        return shared / (
            np.add.outer((high - low).prod(0), (other_high - other_low).prod(0)) - shared
        )


def non_max_suppression(
    boxes: Value,
    scores: Value,
    iou: Operand,
    score: Operand,
    limit: int,
    classes: Value | None = None,
) -> Value:
    """`suppress` as a step of a graph: int32 `[min(limit, boxes)]`, filled up with -1."""
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise InputError(f"boxes must have the shape [n, 4], not {boxes.shape}")
    for name, column in (("scores", scores), ("classes", classes)):
        if column is not None and column.shape != boxes.shape[:1]:
            raise InputError(f"{name} must have the shape {boxes.shape[:1]}, not {column.shape}")
    if isinstance(limit, bool) or not is_integer(limit) or limit < 0:
        raise InputError(f"limit must be an integer from 0, not {limit!r}")
    room = minimum(as_size(limit), boxes.shape[0])
    settings = (
        as_value(iou, FLOAT32),
        as_value(score, FLOAT32),
        as_value(minimum(limit, LARGEST), INT32),
    )
    step = Host("nms", _filled_suppression, Form((room,), INT32), takes_any_size=True)
    return apply(step, boxes, scores, *settings, *([] if classes is None else [classes]))


def without_filling(rows: Value) -> Value:
    """Drops the rows of -1 at the end of a host step's result. Their count becomes a symbol."""
    filled = reduce("max", rows, range(1, rows.ndim)) if rows.ndim > 1 else rows
    (count,) = known_sizes(reduce("sum", filled >= 0))
    return slice_axis(rows, 0, 0, count)


def _filled_suppression(
    boxes: Array,
    scores: Array,
    iou: Array,
    score: Array,
    limit: Array,
    classes: Array | None = None,
) -> Array:
    room = min(limit.item(), len(boxes))
    kept = suppress(boxes, scores, iou.item(), score.item(), room, classes)
    return np.pad(kept, (0, room - len(kept)), constant_values=-1)

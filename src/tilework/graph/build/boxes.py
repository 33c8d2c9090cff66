"""Non-maximum suppression. How much work it is depends on the data, so it is a host step."""

from dataclasses import dataclass

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import FLOAT32, INT32, Array
from tilework.graph.build.movement import slice_axis
from tilework.graph.build.reduction import reduce
from tilework.graph.evaluate import known
from tilework.graph.value import Operand, Value, apply, as_value
from tilework.ops.base import Host


def suppress(
    boxes: Array, scores: Array, iou: float, score: float, limit: int, classes: Array | None = None
) -> Array:
    """The indices of the boxes that are kept, best first and the first of equals first.

    A box is two opposite corners. It must score above `score`, and is dropped if its intersection
    over union with a kept box of its class is above `iou`.
    """
    corners = boxes.astype(FLOAT32).reshape(-1, 2, 2)
    low, high = corners.min(1), corners.max(1)
    areas = (high - low).prod(1)
    waiting = np.flatnonzero(scores > score)
    waiting = waiting[np.argsort(-scores[waiting].astype(np.float64), kind="stable")]
    kept: list[int] = []
    while waiting.size and len(kept) < limit:
        best, waiting = waiting[0], waiting[1:]
        kept.append(best)
        sides = np.minimum(high[waiting], high[best]) - np.maximum(low[waiting], low[best])
        shared = np.maximum(sides, 0).prod(1)
        with np.errstate(invalid="ignore"):
            dropped = shared / (areas[waiting] + areas[best] - shared) > iou
        if classes is not None:
            dropped &= classes[waiting] == classes[best]
        waiting = waiting[~dropped]
    return np.array(kept, INT32)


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
    if isinstance(limit, bool) or not isinstance(limit, int | np.integer) or limit < 0:
        raise InputError(f"limit must be an integer from 0, not {limit!r}")
    room = min(int(limit), boxes.shape[0])
    inputs = [boxes, scores, as_value(iou, FLOAT32), as_value(score, FLOAT32)]
    step = Host("nms", _FilledSuppression(room), Form((room,), INT32))
    return apply(step, *inputs, *([] if classes is None else [classes]))


def without_filling(rows: Value) -> Value:
    """Drops the rows of -1 at the end of a host step's result. Their count becomes a plan's key."""
    filled = reduce("max", rows, range(1, rows.ndim)) if rows.ndim > 1 else rows
    return slice_axis(rows, 0, 0, int(known(reduce("sum", filled >= 0))))


@dataclass(frozen=True)
class _FilledSuppression:
    room: int

    def __call__(
        self, boxes: Array, scores: Array, iou: Array, score: Array, classes: Array | None = None
    ) -> Array:
        kept = suppress(boxes, scores, iou.item(), score.item(), self.room, classes)
        return np.pad(kept, (0, self.room - len(kept)), constant_values=-1)

"""Non-maximum suppression. How much work it is depends on the data, so it is a host step."""

import numpy as np

from tilework.core.errors import InputError
from tilework.core.guards import LARGEST
from tilework.core.spec import Form
from tilework.core.symbols import as_size, is_integer, minimum
from tilework.core.types import FLOAT32, INT32, Array
from tilework.graph.build.movement import slice_axis
from tilework.graph.build.reduction import reduce
from tilework.graph.build.suppression import suppress
from tilework.graph.evaluate import known_sizes
from tilework.graph.value import Operand, Value, apply, as_value
from tilework.ops.base import Host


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

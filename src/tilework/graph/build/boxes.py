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

# Boxes are tried a block at a time, best first, so few of those past the limit are looked at.
_BLOCK = 128
# So many pairs are compared at once, without asking which lie near each other.
_PAIRS = 1 << 14
_TINY = np.finfo(FLOAT32).smallest_subnormal


def suppress(
    boxes: Array, scores: Array, iou: float, score: float, limit: int, classes: Array | None = None
) -> Array:
    """The indices of the boxes that are kept, best first and the first of equals first.

    A box is two opposite corners. It must score above `score`, and is dropped if its intersection
    over union with a kept box of its class is above `iou`.
    """
    waiting = np.flatnonzero(scores > score)
    waiting = waiting[np.argsort(-scores[waiting].astype(np.float64), kind="stable")]
    corners = np.ascontiguousarray(boxes[waiting].T, FLOAT32)
    sides = np.vstack([np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])])
    with np.errstate(all="ignore"):
        rivals = _Rivals(sides, None if classes is None else classes[waiting], iou)
        return waiting[rivals.kept(np.arange(waiting.size), limit)].astype(INT32)


class _Rivals:
    """Boxes in the order of their scores, as rows of two low sides and two high ones."""

    def __init__(self, sides: Array, classes: Array | None, iou: float) -> None:
        self._sides, self._classes, self._iou = sides, classes, iou
        self._areas = (sides[2] - sides[0]) * (sides[3] - sides[1])

    def kept(self, waiting: Array, limit: int) -> Array:
        if waiting.size > _BLOCK:
            # Few boxes are left to compete once the best have had their turn.
            best, rest = np.split(waiting, [max(waiting.size // 4, _BLOCK)])
            kept = self.kept(best, limit)
            if kept.size >= limit:
                return kept
            return np.concatenate([kept, self.kept(self._spared(kept, rest), limit - kept.size)])
        among, dropped = np.triu(self._clashes(waiting, waiting), 1), np.zeros(waiting.size, bool)
        for place in np.flatnonzero(among.any(1)):
            if not dropped[place]:
                dropped |= among[place]
        return waiting[~dropped][:limit]

    def _spared(self, kept: Array, waiting: Array) -> Array:
        """Those that no kept box drops. They are halved by place, so distant boxes never meet."""
        spared, pending = [], [(kept, waiting)]
        while pending:
            near, group = pending.pop()
            sides = self._sides.take(group, 1)
            lows, highs = np.fmin.reduce(sides, 1), np.fmax.reduce(sides, 1)
            if self._iou >= 0:
                # A union is no smaller than the kept box. The margin is for rounding.
                hull = np.concatenate([lows[:2], highs[2:]])[:, None]
                shared = _shared(self._sides.take(near, 1), hull)
                near = near[shared[:, 0] >= np.maximum(0.99 * self._iou * self._areas[near], _TINY)]
            if near.size * group.size <= _PAIRS or group.size == 1:
                spared.append(group[~self._clashes(near, group).any(0)])
                continue
            half = group.size // 2
            order = np.argpartition(sides[(highs - lows).argmax()], half)
            pending += [(near, group[order[:half]]), (near, group[order[half:]])]
        return np.sort(np.concatenate(spared))

    def _clashes(self, rows: Array, columns: Array) -> Array:
        shared = _shared(self._sides.take(rows, 1), self._sides.take(columns, 1))
        clashes = (
            shared / (np.add.outer(self._areas[rows], self._areas[columns]) - shared) > self._iou
        )
        if self._classes is not None:
            clashes &= np.equal.outer(self._classes[rows], self._classes[columns])
        return clashes


def _shared(first: Array, second: Array) -> Array:
    """The area that each pair of boxes has in common."""
    height, width = (
        np.maximum(
            np.minimum.outer(first[n + 2], second[n + 2]) - np.maximum.outer(first[n], second[n]), 0
        )
        for n in range(2)
    )
    return height * width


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

"""Non-maximum suppression in NumPy, which compares only boxes that lie near each other."""

import numpy as np

from tilework.core.types import FLOAT32, INT32, Array
from tilework.graph.build.overlaps import Neighbours

# Boxes are tried a block at a time, best first, so few of those past the limit are looked at.
_BLOCK = 128
# So many pairs are compared at once, without asking which lie near each other.
_PAIRS = 1 << 14
# Many boxes that each have few neighbours are settled in one pass.
_MANY, _FEW_NEIGHBOURS = 512, 24
_TINY = np.finfo(FLOAT32).smallest_subnormal


def suppress(
    boxes: Array, scores: Array, iou: float, score: float, limit: int, classes: Array | None = None
) -> Array:
    """The indices of the boxes that are kept, best first and the first of equals first.

    A box is two opposite corners. It must score above `score`, and is dropped if its intersection
    over union with a kept box of its class is above `iou`.
    """
    waiting = np.flatnonzero(scores > score)
    waiting = waiting[_best_first(scores[waiting])]
    corners = np.ascontiguousarray(boxes[waiting].T, FLOAT32)
    sides = np.vstack([np.minimum(corners[:2], corners[2:]), np.maximum(corners[:2], corners[2:])])
    with np.errstate(all="ignore"):
        rivals = _Rivals(sides, None if classes is None else classes[waiting], iou)
        return waiting[rivals.kept(np.arange(waiting.size), limit)].astype(INT32)


def _best_first(scores: Array) -> Array:
    """A stable order. NumPy's stable sort takes several times as long as these two."""
    order = np.argsort(-scores.astype(np.float64))
    ranks = np.zeros(order.size, np.int64)
    ranks[1:] = np.cumsum(scores[order[1:]] != scores[order[:-1]])
    return np.sort(ranks << 32 | order) & 0xFFFFFFFF


class _Rivals:
    """Boxes in the order of their scores, as rows of two low sides and two high ones."""

    def __init__(self, sides: Array, classes: Array | None, iou: float) -> None:
        self._sides, self._classes, self._iou = sides, classes, iou
        self._areas = (sides[2] - sides[0]) * (sides[3] - sides[1])

    def kept(self, waiting: Array, limit: int) -> Array:
        is_many = _MANY < waiting.size <= 4 * limit and self._iou >= 0
        if is_many and (kept := self._kept_if_scattered(waiting)) is not None:
            return kept[:limit]
        if waiting.size > _BLOCK:
            # Few boxes are left to compete once the best have had their turn.
            best, rest = np.split(waiting, [max(waiting.size // 4, _BLOCK)])
            kept = self.kept(best, limit)
            if kept.size >= limit:
                return kept
            return np.concatenate([kept, self.kept(self._spared(kept, rest), limit - kept.size)])
        among, dropped = (
            np.triu(self._clashes(waiting[:, None], waiting[None]), 1),
            np.zeros(waiting.size, bool),
        )
        for place in np.flatnonzero(among.any(1)):
            if not dropped[place]:
                dropped |= among[place]
        return waiting[~dropped][:limit]

    def _kept_if_scattered(self, waiting: Array) -> Array | None:
        """Finds every clash and goes through them once, unless the boxes are crowded."""
        sample = waiting[:_BLOCK]
        share = np.triu(self._clashes(sample[:, None], sample[None]), 1).mean()
        if share * waiting.size > _FEW_NEIGHBOURS / 4:
            return None
        areas = self._areas[waiting]
        rivals = waiting[(areas > 0) & np.isfinite(areas)]
        if not rivals.size:
            return waiting
        sides = self._sides.take(rivals, 1).astype(np.float64)
        # On each axis, two that clash share over `iou` of the longer. The margin is for rounding.
        inset = (sides[2:] - sides[:2]) * (0.495 * min(self._iou, 1))
        groups = 0 * rivals if self._classes is None else self._classes[rivals].astype(np.int64)
        neighbours = Neighbours(sides + np.vstack([inset, -inset]), groups)
        if len(neighbours) > _FEW_NEIGHBOURS * waiting.size:
            return None
        clashes = []
        for batch in neighbours.batches():
            a, b = (rivals[x] for x in batch)
            hits = np.flatnonzero(self._clashes(a, b))
            clashes.append(np.minimum(a[hits], b[hits]) << 32 | np.maximum(a[hits], b[hits]))
        pairs, dropped = np.sort(np.concatenate(clashes)), bytearray(self._areas.size)
        for better, worse in zip(
            (pairs >> 32).tolist(), (pairs & 0xFFFFFFFF).tolist(), strict=True
        ):
            if not dropped[better]:
                dropped[worse] = True
        return waiting[~np.frombuffer(dropped, bool)[waiting]]

    def _spared(self, kept: Array, waiting: Array) -> Array:
        """Those that no kept box drops. They are halved by place, so distant boxes never meet."""
        spared, pending = [], [(kept, waiting)]
        while pending:
            near, group = pending.pop()
            sides = self._sides.take(group, 1)
            lows, highs = np.fmin.reduce(sides, 1), np.fmax.reduce(sides, 1)
            if self._iou >= 0:
                # A union is no smaller than the kept box. The margin is for rounding.
                hull = np.concatenate([lows[:2], highs[2:]])
                shared = _shared(self._sides.take(near, 1), hull)
                near = near[shared >= np.maximum(0.99 * self._iou * self._areas[near], _TINY)]
            if near.size * group.size <= _PAIRS or group.size == 1:
                spared.append(group[~self._clashes(near[:, None], group[None]).any(0)])
                continue
            half = group.size // 2
            order = np.argpartition(sides[(highs - lows).argmax()], half)
            pending += [(near, group[order[:half]]), (near, group[order[half:]])]
        return np.sort(np.concatenate(spared))

    def _clashes(self, first: Array, second: Array) -> Array:
        """Of boxes whose numbers broadcast together."""
        shared = _shared(self._sides.take(first, 1), self._sides.take(second, 1))
        clashes = shared / (self._areas[first] + self._areas[second] - shared) > self._iou
        if self._classes is not None:
            clashes &= self._classes[first] == self._classes[second]
        return clashes


def _shared(first: Array, second: Array) -> Array:
    """The area that boxes have in common."""
    height, width = (
        np.maximum(np.minimum(first[n + 2], second[n + 2]) - np.maximum(first[n], second[n]), 0)
        for n in range(2)
    )
    return height * width

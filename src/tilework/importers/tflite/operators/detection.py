"""Choosing among a detector's boxes. The work depends on the data, so these are host steps."""

from dataclasses import dataclass

import numpy as np

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.spec import Form
from tilework.core.types import FLOAT32, INT32, Array
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.graph.build.suppression import suppress
from tilework.graph.value import apply
from tilework.importers.limits import check_limit
from tilework.importers.tflite.geometry import MAX_LISTED, integer
from tilework.importers.tflite.model import Node, Tensor
from tilework.importers.tflite.registry import CODES, FLOAT, operator
from tilework.ops.base import Host

# A detection's row: four sides, its class and its score.
_COLUMNS = 6


@operator("TFLite_Detection_PostProcess", FLOAT + CODES)
def post_process(node: Node, offsets: Value, scores: Value, anchors: Value) -> tuple[Value, ...]:
    """Boxes, classes, scores and their count. Rows past the count are zeros."""
    detector = _Detector.of(node)
    count, columns = anchors.shape[0], scores.shape[-1]
    if (anchors.shape, scores.shape) != ((count, 4), (1, count, columns)) or not (
        offsets.ndim == 3 and offsets.shape[:2] == (1, count) and offsets.shape[2] >= 4
    ):
        raise InputError(f"boxes {offsets.shape} and scores {scores.shape} do not suit its anchors")
    if columns - detector.classes not in (0, 1):
        raise InputError(f"{columns} scores a box do not suit {detector.classes} classes")
    room = detector.limit * detector.labels
    step = Host("detection", detector, Form((1, room + 1, _COLUMNS), FLOAT32), takes_any_size=True)
    table = apply(step, offsets, scores, anchors)
    sides, classes, best, found = (
        g.strided_slice(table, (slice(None), *part))
        for part in (np.s_[:room, :4], np.s_[:room, 4:5], np.s_[:room, 5:], np.s_[room:, :1])
    )
    return sides, g.squeeze(classes, 2), g.squeeze(best, 2), g.reshape(found, (1,))


@operator("NON_MAX_SUPPRESSION_V4", FLOAT)
def hard_suppression(node: Node, *inputs: Value) -> tuple[Value, ...]:
    return soft_suppression(node, *inputs, g.constant(0, FLOAT32))[::2]


@operator("NON_MAX_SUPPRESSION_V5", FLOAT)
def soft_suppression(
    node: Node, boxes: Value, scores: Value, *settings: Value
) -> tuple[Value, ...]:
    """Indices and scores, both filled up with zeros, and their count."""
    limit, iou, score, sigma = settings
    room = integer(limit)
    if any(x.dtype != FLOAT32 for x in (scores, iou, score, sigma)):
        raise UnsupportedError("scores or thresholds of a type other than float32")
    if room < 0 or scores.ndim != 1 or boxes.shape != (scores.size, 4):
        raise InputError(f"cannot choose {room} of the boxes {boxes.shape} by {scores.shape}")
    check_limit(room, MAX_LISTED, "detections")
    step = Host("nms", _soft_suppression, Form((2, room), INT32), takes_any_size=True)
    table = apply(step, boxes, scores, *(g.reshape(x, ()) for x in settings))
    indices, bits = g.take_clamped(table, 0), g.take_clamped(table, 1)
    return g.relu(indices), g.bitcast(bits, FLOAT32), g.reduce("sum", indices >= 0)


@dataclass(frozen=True)
class _Detector:
    limit: int
    #: How many classes are reported for each box.
    labels: int
    #: If not `None`, each class is suppressed on its own, down to this many boxes.
    limit_by_class: int | None
    classes: int
    score: float
    iou: float
    divisors: tuple[float, ...]
    #: The scale and zero point of each input.
    codings: tuple[tuple[float, int], ...]

    @staticmethod
    def of(node: Node) -> "_Detector":
        limit, labels, classes = (
            int(node.setting(name))
            for name in ("max_detections", "max_classes_per_detection", "num_classes")
        )
        by_class = min(int(node.setting("detections_per_class", 100)), limit)
        iou = float(np.float32(node.setting("nms_iou_threshold")))
        is_regular = node.setting("use_regular_nms", False)
        if min(limit, labels, classes, by_class if is_regular else 1) < 1 or not 0 < iou <= 1:
            raise ModelError("its counts must be positive, and its overlap between 0 and 1")
        check_limit(limit * labels, MAX_LISTED, "detections")
        # A score that equals the threshold is kept.
        score = np.nextafter(
            np.float32(node.setting("nms_score_threshold", 0)), np.float32(-np.inf)
        )
        divisors = tuple(float(np.float32(node.setting(f"{side}_scale"))) for side in "yxhw")
        codings = tuple(_coding(node.input(position)) for position in range(3))
        by_class_limit = by_class if is_regular else None
        return _Detector(
            limit, labels, by_class_limit, classes, float(score), iou, divisors, codings
        )

    def __call__(self, offsets: Array, scores: Array, anchors: Array) -> Array:
        boxes = self._boxes(self._real(offsets[0, :, :4], 0), self._real(anchors, 2))
        scores = scores[0, :, -self.classes :]
        table = np.zeros((self.limit * self.labels + 1, _COLUMNS), FLOAT32)
        choose = self._by_best_class if self.limit_by_class is None else self._class_by_class
        rows, kept, labels = choose(boxes, scores)
        table[rows, :4], table[rows, 4] = boxes[kept], labels
        table[rows, 5], table[-1, 0] = self._real(scores[kept, labels], 1), len(kept)
        return table

    def _real(self, x: Array, position: int) -> Array:
        scale, zero = self.codings[position]
        return (x.astype(FLOAT32) - zero) * scale

    def _boxes(self, offsets: Array, anchors: Array) -> Array:
        moves, anchors = offsets / np.array(self.divisors), anchors.astype(np.float64)
        centres = (moves[:, :2] * anchors[:, 2:] + anchors[:, :2]).astype(FLOAT32)
        halves = (0.5 * np.exp(moves[:, 2:]) * anchors[:, 2:]).astype(FLOAT32)
        return np.hstack([centres - halves, centres + halves])

    def _by_best_class(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array]:
        """The table's rows, and the box and the class of each."""
        kept = suppress(boxes, self._real(scores.max(1), 1), self.iou, self.score, self.limit)
        labels = np.argsort(-self._real(scores[kept], 1), axis=1, kind="stable")[:, : self.labels]
        rows = np.arange(len(kept))[:, None] * self.labels + np.arange(labels.shape[1])
        return rows, kept[:, None], labels

    def _class_by_class(self, boxes: Array, scores: Array) -> tuple[Array, Array, Array]:
        real, limit = self._real(scores, 1), self.limit_by_class or 0
        chosen = [suppress(boxes, column, self.iou, self.score, limit) for column in real.T]
        kept = np.concatenate(chosen)
        labels = np.repeat(np.arange(self.classes), list(map(len, chosen)))
        order = np.argsort(-real[kept, labels], kind="stable")[: self.limit]
        return np.arange(len(order)), kept[order], labels[order]


def _soft_suppression(
    boxes: Array, scores: Array, limit: Array, iou: Array, least: Array, sigma: Array
) -> Array:
    """Gives the indices, filled up with -1, above the bits of their lowered scores."""
    if sigma < 0:
        raise InputError(f"soft suppression needs a sigma from 0, not {sigma}")
    low, high = np.sort(boxes.reshape(-1, 2, 2), 1).transpose(1, 0, 2)
    areas = (high - low).prod(1)
    kept, kept_scores = np.full(limit, -1, INT32), np.zeros(limit, FLOAT32)
    waiting = np.flatnonzero(scores > least)
    scores = scores[waiting]
    for place in range(limit):
        if not waiting.size:
            break
        best, kept_scores[place] = waiting[scores.argmax()], scores.max()
        kept[place] = best
        extents = np.minimum(high[waiting], high[best]) - np.maximum(low[waiting], low[best])
        common = np.maximum(extents, 0).prod(1)
        overlap = np.where(common > 0, common / (areas[waiting] + areas[best] - common), 0)
        if sigma > 0:
            scores = scores * np.exp(-0.5 / sigma * overlap * overlap)
        stays = (overlap < iou) & (scores > least) & (waiting != best)
        waiting, scores = waiting[stays], scores[stays]
    return np.stack([kept, kept_scores.view(INT32)])


def _coding(tensor: Tensor) -> tuple[float, int]:
    return (1, 0) if tensor.dtype == FLOAT32 else (tensor.step, tensor.zero)

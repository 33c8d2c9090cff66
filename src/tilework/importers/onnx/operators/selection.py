"""Operators that choose elements by their values.

Where the data decide how many are chosen, the choosing is a host step and the count is a symbol.
"""

from dataclasses import dataclass

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.symbols import maximum, minimum
from tilework.core.types import BOOL, FLOAT32, INT32, INT64, Array
from tilework.graph import build as g
from tilework.graph.build.boxes import without_filling
from tilework.graph.build.selection import true_places
from tilework.graph.build.sorting import top_k
from tilework.graph.build.suppression import suppress
from tilework.graph.value import Value, apply
from tilework.importers.onnx.arguments import one_int, scalar
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.registry import operator
from tilework.importers.tracing import count_generated
from tilework.ops.base import Host


@operator("TopK")
def top_k_1(x: Value, *, axis: int = -1, k: int) -> tuple[Value, Value]:
    return top_k_10(x, g.constant(k, INT64), axis=axis)


@operator("TopK", since=10)
def top_k_10(
    x: Value, k: Value, *, axis: int = -1, largest: bool = True, sorted: bool = True
) -> tuple[Value, Value]:
    count_generated(x.shape[axis] + x.size // max(x.shape[axis], 1))
    values, indices = top_k(x, one_int(k), axis, largest=largest)
    return values, g.convert(indices, INT64)


@operator("NonZero")
def non_zero(x: Value) -> Value:
    mask = g.convert(x, BOOL)
    if mask.is_constant:
        count_generated(mask.size * mask.ndim)
    return g.convert(true_places(mask), INT64)


@operator("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    if condition.ndim != 1:
        raise InputError(f"the condition must have one axis, not the shape {condition.shape}")
    rows = g.reshape(x, (x.size,)) if axis is None else x
    return g.take(rows, at(non_zero(condition), 0, 0), axis or 0)


@operator("Unique")
def unique(x: Value, *, axis: int | None = None, sorted: bool = True) -> tuple[Value, ...]:
    items = g.reshape(x, (x.size,)) if axis is None else g.move_axis(x, axis, 0)
    form = Form((3, items.shape[0]), INT32)
    table = apply(Host("unique", _Unique(sorted), form, takes_any_size=True), items)
    firsts, inverse = without_filling(at(table, 0, 0)), at(table, 0, 1)
    counts = g.slice_axis(at(table, 0, 2), 0, 0, firsts.size)
    values = g.move_axis(g.take_clamped(items, firsts), 0, axis or 0)
    return values, *(g.convert(part, INT64) for part in (firsts, inverse, counts))


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None = None,
    iou_threshold: Value | None = None,
    score_threshold: Value | None = None,
    *,
    center_point_box: bool = False,
) -> Value:
    batch, classes, count = scores.shape
    if boxes.shape != (batch, count, 4):
        raise InputError(f"the boxes {boxes.shape} do not suit the scores {scores.shape}")
    most = 0 if max_output_boxes_per_class is None else one_int(max_output_boxes_per_class)
    limit = maximum(minimum(most, count), 0)
    iou, score = (
        g.constant(default, FLOAT32) if given is None else scalar(given)
        for given, default in ((iou_threshold, 0), (score_threshold, -np.inf))
    )
    form = Form((batch * classes * limit, 3), INT32)
    step = Host("nms", _Suppression(center_point_box), form, takes_any_size=True)
    rows = apply(step, boxes, scores, iou, score, g.constant(most, INT64))
    return g.convert(without_filling(rows), INT64)


@dataclass(frozen=True)
class _Unique:
    """Gives the first places, the inverse and the counts as rows, filled up with -1."""

    ascending: bool

    def __call__(self, items: Array) -> Array:
        _, firsts, inverse, counts = np.unique(items, True, True, True, axis=0)
        order = np.arange(firsts.size) if self.ascending else np.argsort(firsts)
        table = np.full((3, len(items)), -1, INT32)
        table[::2, : firsts.size] = firsts[order], counts[order]
        table[1] = np.argsort(order)[inverse.ravel()]
        return table


@dataclass(frozen=True)
class _Suppression:
    """Gives rows of image, class and box, filled up with -1."""

    centred: bool

    def __call__(self, boxes: Array, scores: Array, iou: Array, score: Array, most: Array) -> Array:
        limit = min(most.item(), scores.shape[2])
        if self.centred:
            centres, halves = boxes[..., :2], boxes[..., 2:] / 2
            boxes = np.concatenate([centres - halves, centres + halves], -1)
        rows = [
            (image, kind, box)
            for image, kind in np.argwhere((scores > score).any(2))
            for box in suppress(boxes[image], scores[image, kind], iou.item(), score.item(), limit)
        ]
        filled = np.full((scores.shape[0] * scores.shape[1] * limit, 3), -1, INT32)
        filled[: len(rows)] = np.reshape(rows, (-1, 3))
        return filled

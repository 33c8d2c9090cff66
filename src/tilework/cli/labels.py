"""Label files, and telling from a model's outputs what it found."""

import codecs
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import Array

#: Has "index", "label" and "score"; and "box" for a detection, or "row" within a batch.
Finding = dict[str, Any]


def parse_labels(content: bytes, name: str) -> list[str]:
    """A label on each line. Blank lines count, except at the end."""
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        text = content.decode("utf-16" if is_utf16 else "utf-8-sig")
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text; save it as UTF-8") from None
    return [line.strip() for line in text.rstrip().splitlines()]


def findings(
    outputs: Mapping[str, Array], labels: Sequence[str] | None, top: int
) -> list[Finding] | None:
    """The best classes or detections in real-valued outputs; `None` if they hold neither."""
    arrays = list(outputs.values())
    if detections := _as_detections(arrays):
        return _best_detections(*detections, labels, top)
    candidates = [scores for scores in map(_as_scores, arrays) if scores is not None]
    if labels is None:
        return _best_classes(candidates[0], None, top) if len(arrays) == 1 and candidates else None
    for scores in candidates:
        if scores.shape[1] == len(labels):
            return _best_classes(scores, labels, top)
    if candidates:
        classes = candidates[0].shape[1]
        off_by_one = abs(classes - len(labels)) == 1
        hint = "; one of them may start with a background class" if off_by_one else ""
        raise InputError(
            f"there are {len(labels)} labels, but the model has {classes} classes{hint}"
        )
    return None


def _as_scores(array: Array) -> Array | None:
    """`[batch, classes]`, if the array has no other axis longer than one."""
    batched = np.atleast_2d(array)
    if not batched.size or sum(size > 1 for size in batched.shape[1:]) != 1:
        return None
    return batched.reshape(len(batched), -1)


def _best_classes(scores: Array, labels: Sequence[str] | None, top: int) -> list[Finding]:
    return [
        _finding(int(index), labels, values[index]) | ({"row": row} if len(scores) > 1 else {})
        for row, values in enumerate(scores)
        for index in np.argsort(-values.astype(np.float64), kind="stable")[:top]
    ]


def _as_detections(arrays: Sequence[Array]) -> tuple[Array, Array, Array] | None:
    """Boxes, classes and scores, from TFLite's four detection outputs in any order."""
    if sorted(array.ndim for array in arrays) != [1, 2, 2, 3]:
        return None
    count, first, second, boxes = sorted(arrays, key=np.ndim)
    if count.size != 1 or not (*first.shape, 4) == (*second.shape, 4) == boxes.shape:
        return None
    classes, scores = (second, first) if np.any(first % 1) else (first, second)
    if np.any(classes % 1) or not 0 <= count.item() <= classes.size:
        return None
    found = slice(int(count.item()))
    return boxes[0, found], classes[0, found], scores[0, found]


def _best_detections(
    boxes: Array, classes: Array, scores: Array, labels: Sequence[str] | None, top: int
) -> list[Finding]:
    if labels is not None and classes.max(initial=-1) >= len(labels):
        found = int(classes.max())
        raise InputError(f"there are {len(labels)} labels, but the model found class {found}")
    return [
        _finding(int(classes[at]), labels, scores[at]) | {"box": boxes[at].tolist()}
        for at in np.argsort(-scores, kind="stable")[:top]
    ]


def _finding(index: int, labels: Sequence[str] | None, score: Any) -> Finding:
    label = labels[index] if labels and index >= 0 else f"class {index}"
    return {"index": index, "label": label, "score": float(score)}

"""The layouts in which detectors give their boxes: telling them apart, and decoding them."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from tilework.cli.metadata import Metadata
from tilework.core.errors import InputError
from tilework.core.types import Array
from tilework.graph.build.suppression import suppress

#: The height and the width of a model's input.
Size = tuple[int, int]

_STRIDES = ((8, 16, 32), (8, 16, 32, 64), (4, 8, 16, 32), (16, 32))
_ANCHORS = 3
_QUERIES = (100, 200, 300, 900)
_IOU = 0.45
# Quantization and halves carry a probability a little past its ends.
_SLACK = 0.02


class Detections(NamedTuple):
    #: Top, left, bottom and right, as fractions of the model's input.
    boxes: Array
    classes: Array
    scores: Array
    class_count: int | None


def without_extras(outputs: Sequence[Array], metadata: Metadata) -> Sequence[Array]:
    """A YOLO's table alone, without the raw heads, the masks or the keypoints that come with it."""
    tables = [x for x in outputs if x.ndim <= 3]
    if len(tables) != 1 or tables[0].ndim != 3:
        return outputs
    if metadata.task not in ("segment", "pose"):
        return tables
    if metadata.is_final:
        return [tables[0][..., :6]]
    return [tables[0][:, : 4 + len(metadata.labels)]] if metadata.labels else []


def layouts_of(outputs: Sequence[Array], size: Size | None, metadata: Metadata) -> list[str]:
    """What the outputs could be. Only a list of one settles it."""
    if pair := _boxes_and_scores(outputs):
        return _layouts_of_pair(*pair)
    table = _table(outputs)
    if table is None or size is None or metadata.task not in (None, "detect", "segment", "pose"):
        return []
    if metadata.is_detr:
        return ["rtdetr"]
    if metadata.is_final and _has_one_score(table):
        return ["yolov10"]
    (rows, columns), classes = table.shape, len(metadata.labels or ())
    if _cells(columns, size) is not None and _are_probabilities(table[4:]):
        return ["yolov8"]
    cells = _cells(rows, size)
    is_anchored = rows % _ANCHORS == 0 and _cells(rows // _ANCHORS, size) is not None
    if cells is None and not is_anchored and _is_final(table):
        # Other detectors put the same six numbers in other orders.
        others = ["rtdetr"] * _are_probabilities(table[:, :4])
        return ["yolov10"] if metadata.task else ["yolov10", *others, "none"]
    if not _are_probabilities(table[:, 4:]):
        return []
    if cells is not None and columns > 5 and not _follows(table, cells, size):
        return ["yolox"]
    if classes and columns - classes in (4, 5):
        return ["yolov8" if columns - classes == 4 else "yolov5"]
    if is_anchored and columns > 5:
        return ["yolov5"]
    if cells is not None:
        return ["yolov5", "yolov8"]
    return ["rtdetr", "none"] if _may_be_queries(table, size) else []


def decode(
    layout: str, outputs: Sequence[Array], size: Size | None, score: float, limit: int
) -> Detections:
    """The boxes that score above `score`, best first."""
    pair, table = _boxes_and_scores(outputs), _table(outputs)
    with np.errstate(over="ignore", invalid="ignore"):
        if layout in _PAIRS and pair:
            corners, by_class = _PAIRS[layout](*pair)
        elif layout in _TABLES and table is not None and size:
            corners, by_class = _TABLES[layout](table, size)
        else:
            wanted = (
                "[1, N, 4] and [1, N, classes]" if layout in _PAIRS else "one table, for an image"
            )
            shapes = [list(array.shape) for array in outputs]
            raise InputError(f"{layout} gives {wanted}, and this model gives {shapes}")
    if by_class.shape[1] < 1:
        raise InputError(f"the outputs have too few columns for {layout}")
    if layout == "yolov10" or (layout == "rtdetr" and table is not None and _is_final(table)):
        scores, classes, count = by_class[:, 0], np.rint(by_class[:, 1]), None
    else:
        scores, classes, count = by_class.max(1), by_class.argmax(1), by_class.shape[1]
    scores = np.where(np.isfinite(corners).all(1), scores, np.nan)
    iou = _IOU if layout in ("ssd", "yolox", "yolov5", "yolov8") else np.inf
    kept = suppress(corners, scores, iou, score, limit, classes)
    return Detections(corners[kept][:, [1, 0, 3, 2]], classes[kept], scores[kept], count)


def _layouts_of_pair(boxes: Array, scores: Array) -> list[str]:
    if np.allclose(scores.sum(1), 1, atol=_SLACK) and _are_probabilities(scores):
        are_corners = (boxes[:, 2:] >= boxes[:, :2]).all() and np.median(np.abs(boxes)) <= 1
        # Anchors run along rows, so x moves faster than y.
        x, y = np.abs(np.diff(boxes[:, :2] + boxes[:, 2:], axis=0)).sum(0)
        return [] if not are_corners else ["ssd"] if x > y else ["ssd", "none"]
    if not _are_probabilities(boxes) or _are_probabilities(scores):
        return []
    # Most queries find nothing: DETR has a last class for that, and its heirs score all low.
    signs = {"detr": scores.argmax(1) == scores.shape[1] - 1, "rtdetr": scores.max(1) < 0}
    return [name for name, empty in signs.items() if empty.mean() > 0.5] or list(signs)


def _table(outputs: Sequence[Array]) -> Array | None:
    if len(outputs) != 1 or outputs[0].ndim != 3 or len(outputs[0]) != 1:
        return None
    return outputs[0][0].astype(np.float32) if min(outputs[0].shape[1:]) > 4 else None


def _boxes_and_scores(outputs: Sequence[Array]) -> tuple[Array, Array] | None:
    if len(outputs) != 2 or any(x.ndim != 3 or len(x) != 1 or not x.size for x in outputs):
        return None
    # With four classes too, the boxes are the ones that lie from 0 to 1.
    boxes, scores = sorted(
        (x[0].astype(np.float32) for x in outputs),
        key=lambda x: (x.shape[1] != 4, not _are_probabilities(x), np.allclose(x.sum(1), 1)),
    )
    return (boxes, scores) if boxes.shape == (len(scores), 4) else None


def _cells(count: int, size: Size) -> Array | None:
    """The column, row and stride of each cell, of the usual grids that have so many cells."""
    for strides in _STRIDES:
        grids = [(-(-size[0] // stride), -(-size[1] // stride), stride) for stride in strides]
        if sum(rows * columns for rows, columns, _ in grids) == count:
            cells = (np.mgrid[s : s + 1, :rows, :columns][::-1] for rows, columns, s in grids)
            return np.concatenate([x.reshape(3, -1).T for x in cells], dtype=np.float32)
    return None


def _follows(table: Array, cells: Array, size: Size) -> bool:
    """Whether the centres lie near their cells, and so are not offsets from them."""
    places = (cells[:, :2] + 0.5) * cells[:, 2:] / size[::-1]
    return bool(np.abs(as_fractions(table, size)[:, :2] - places).mean() < 0.15)


def _may_be_queries(table: Array, size: Size) -> bool:
    """A mask has the proportions of the input, and a line of text has a softmax in each row."""
    rows, columns = table.shape
    is_mask = abs(rows * size[1] - columns * size[0]) <= max(size)
    is_softmax = np.allclose(table.sum(1), 1, atol=_SLACK)
    return rows in _QUERIES and _are_probabilities(table) and not (is_mask or is_softmax)


def _are_probabilities(x: Array) -> bool:
    return bool(x.min() >= -_SLACK and x.max() <= 1 + _SLACK)


def _has_one_score(table: Array) -> bool:
    """Whether each row could end in one score and its class, which quantization leaves inexact."""
    return table.shape[1] == 6 and _are_probabilities(table[:, 4])


def _is_final(table: Array) -> bool:
    return _has_one_score(table) and not (table[:, 5] % 1).any()


def as_fractions(table: Array, size: Size) -> Array:
    """Exports to ONNX count in pixels, and those to TFLite in fractions."""
    boxes = table[:, :4]
    return boxes / np.tile(size[::-1], 2) if (boxes > 4).any() else boxes


def _corners(boxes: Array) -> Array:
    return np.hstack([boxes[:, :2] - boxes[:, 2:] / 2, boxes[:, :2] + boxes[:, 2:] / 2])


def _yolox(table: Array, size: Size) -> tuple[Array, Array]:
    if (cells := _cells(len(table), size)) is None:
        raise InputError(f"yolox has no grid of {len(table)} cells for an input of {list(size)}")
    boxes = np.hstack([table[:, :2] + cells[:, :2], np.exp(table[:, 2:4])]) * cells[:, 2:]
    return _corners(boxes / np.tile(size[::-1], 2)), table[:, 4:5] * table[:, 5:]


def _yolov5(table: Array, size: Size) -> tuple[Array, Array]:
    return _corners(as_fractions(table, size)), table[:, 4:5] * table[:, 5:]


def _yolov8(table: Array, size: Size) -> tuple[Array, Array]:
    rows = table if _are_probabilities(table[:, 4:]) else table.T
    if _are_probabilities(table[4:]) and _cells(table.shape[1], size) is not None:
        rows = table.T
    return _corners(as_fractions(rows, size)), rows[:, 4:]


def _yolov10(table: Array, size: Size) -> tuple[Array, Array]:
    if not _has_one_score(table):
        raise InputError("yolov10 gives rows of four corners, a score and a class; these are not")
    return as_fractions(table, size), table[:, 4:]


def _detr(boxes: Array, logits: Array) -> tuple[Array, Array]:
    powers = np.exp(logits - logits.max(1, keepdims=True))
    return _corners(boxes), powers[:, :-1] / powers.sum(1, keepdims=True)


#: Each gives left, top, right and bottom as fractions, and a score for each class.
_TABLES: dict[str, Callable[[Array, Size], tuple[Array, Array]]] = {
    "yolox": _yolox,
    "yolov5": _yolov5,
    "yolov8": _yolov8,
    "yolov10": _yolov10,
    "rtdetr": lambda table, size: (_corners(table[:, :4]), table[:, 4:]),
}
_PAIRS: dict[str, Callable[[Array, Array], tuple[Array, Array]]] = {
    "ssd": lambda boxes, scores: (boxes, scores[:, 1:]),
    "detr": _detr,
    "rtdetr": lambda boxes, logits: (_corners(boxes), 1 / (1 + np.exp(-logits))),
}

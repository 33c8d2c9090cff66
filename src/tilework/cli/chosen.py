"""The outputs of detectors that have chosen their boxes themselves."""

from collections.abc import Mapping, Sequence

import numpy as np

from tilework.cli.detectors import Detections, Size, as_fractions
from tilework.cli.metadata import Detector
from tilework.core.types import Array

#: Boxes, classes and scores.
Chosen = tuple[Array, Array, Array]

# TensorFlow's Object Detection API gives these among others.
_NAMED = ("detection_boxes", "detection_classes", "detection_scores", "num_detections")


def chosen_boxes(
    outputs: Mapping[str, Array], size: Size | None, detector: Detector | None
) -> Detections | None:
    """In the model's own order. `detector` is the file's detection operator."""
    arrays = list(outputs.values())
    if detector:
        return Detections(*_found_by(detector, arrays), detector.classes)
    named = {name: outputs[name] for name in _NAMED if name in outputs}
    chosen = _as_detections(named) or _as_detections(outputs) or _as_triple(arrays, size)
    return Detections(*chosen, None) if chosen else None


def _found_by(detector: Detector, arrays: Sequence[Array]) -> Chosen:
    boxes, classes, scores, count = (arrays[at] for at in detector.outputs)
    rows = np.arange(min(round(count.item()) * detector.rows_per_box, scores.size))
    rows = rows[rows % detector.rows_per_box < detector.classes]
    return boxes.reshape(-1, 4)[rows], np.rint(classes.ravel()[rows]), scores.ravel()[rows]


def _as_detections(outputs: Mapping[str, Array]) -> Chosen | None:
    """Boxes, classes and scores, from four outputs with the shapes of TFLite's, in any order."""
    if sorted(array.ndim for array in outputs.values()) != [1, 2, 2, 3]:
        return None
    names = sorted(outputs, key=lambda name: outputs[name].ndim)
    count, first, second, boxes = (outputs[name] for name in names)
    if count.size != 1 or not (*first.shape, 4) == (*second.shape, 4) == boxes.shape:
        return None
    if len(first) != 1 or not 0 <= count.item() <= first.size:
        return None
    found = slice(int(count.item()))
    if not found.stop:
        return boxes[0, found], first[0, found], second[0, found]
    pair = {name: outputs[name][0, found] for name in names[1:3]}
    orders = [
        (classes, scores)
        for classes, scores in (names[1:3], names[2:0:-1])
        if pair[scores].dtype.kind == "f" and not np.any(pair[classes] % 1)
        if "score" not in classes.lower()
    ]
    if len(orders) != 1:
        return None
    return boxes[0, found], pair[orders[0][0]], pair[orders[0][1]]


def _as_triple(outputs: Sequence[Array], size: Size | None) -> Chosen | None:
    """Boxes, classes and scores, from a model that gives just those, as torchvision's do."""
    if len(outputs) != 3 or size is None:
        return None
    classes, scores, boxes = sorted(outputs, key=lambda x: (x.dtype.kind == "f", x.ndim))
    if not (classes.dtype.kind == "i" and scores.dtype.kind == boxes.dtype.kind == "f"):
        return None
    if (
        scores.shape[:-1] not in ((), (1,))
        or not (*classes.shape, 4) == (*scores.shape, 4) == boxes.shape
    ):
        return None
    return (
        as_fractions(boxes.reshape(-1, 4), size)[:, [1, 0, 3, 2]],
        classes.ravel(),
        scores.ravel(),
    )

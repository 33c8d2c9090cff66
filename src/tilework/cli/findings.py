"""Telling from a model's outputs what it found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilework.cli.detectors import Detections, Size, chosen_boxes, decode, layouts_of
from tilework.cli.labels import Names, check_no_background, names_for, without_gaps
from tilework.cli.metadata import Detector, Metadata
from tilework.cli.output import note
from tilework.core.errors import InputError
from tilework.core.types import BYTES, Array

#: Has "index", "label" and "score"; "box" for a detection, with "pixels" in a photo; or "row"
#: within a batch.
Finding = dict[str, Any]

_TOP, _MOST_BOXES, _SCORE = 5, 300, 0.3


@dataclass(frozen=True)
class Wanted:
    """The options of `run` that choose among findings. `None` is each one's default."""

    top: int | None = None
    score: float | None = None
    detector: str | None = None


@dataclass
class Findings:
    """Reads the results of one model. `given` are the lines of the user's label file."""

    metadata: Metadata
    given: Sequence[str] | None
    wanted: Wanted
    #: Whether the findings are for a picture.
    are_drawn: bool = False
    _has_asked: bool = False
    _names: dict[int | None, Names] = field(default_factory=dict)

    def best(self, outputs: Mapping[str, Array], size: Size | None) -> list[Finding] | None:
        """The best classes or detections in real-valued outputs; `None` if they hold neither."""
        arrays, detector = list(outputs.values()), self.metadata.detector
        if self.wanted.detector == "none":
            return None
        if detector:
            return self._listed(*_found_by(detector, arrays), detector.classes)
        if detections := _as_detections(outputs) or chosen_boxes(arrays, size):
            return self._listed(*detections, None)
        if layout := self.wanted.detector or self._layout(arrays, size):
            limit = self.wanted.top or _MOST_BOXES
            return self._detections(decode(layout, arrays, size, self._score, limit))
        scores = self._scores(outputs)
        if scores is None:
            if self.given is not None:
                raise InputError("--labels needs a model that gives class scores or detections")
            return None
        names, top = self._names_for(scores.shape[1]), self.wanted.top or _TOP
        return [
            _finding(int(index), names, values[index]) | ({"row": row} if len(scores) > 1 else {})
            for row, values in enumerate(scores)
            for index in np.argsort(-values.astype(np.float64), kind="stable")[:top]
        ]

    @property
    def _score(self) -> float:
        return _SCORE if self.wanted.score is None else self.wanted.score

    def _layout(self, arrays: Sequence[Array], size: Size | None) -> str | None:
        layouts = layouts_of(arrays, size, self.metadata)
        if len(layouts) > 1:
            options = " or ".join(f"--detector {layout}" for layout in layouts)
            question = f"the outputs can be read in more than one way; give {options}"
            if self.are_drawn or self.given is not None or self.wanted.score is not None:
                raise InputError(question)
            if not self._has_asked:
                note(f"No boxes are decoded: {question}")
            self._has_asked = True
        return layouts[0] if len(layouts) == 1 else None

    def _listed(
        self, boxes: Array, classes: Array, scores: Array, count: int | None
    ) -> list[Finding]:
        """From a model that has chosen its boxes itself."""
        order, top = np.argsort(-scores, kind="stable"), _TOP
        if self.are_drawn or self.wanted.score is not None:
            order, top = order[scores[order] > self._score], _MOST_BOXES
        order = order[: self.wanted.top or top]
        return self._detections(Detections(boxes[order], classes[order], scores[order], count))

    def _detections(self, found: Detections) -> list[Finding]:
        boxes, classes, scores, count = found
        if count is None and self.metadata.labels:
            count = len(self.metadata.labels)
        names = self._names_for(count)
        if names and count is None and (highest := int(classes.max(initial=0))) > max(names):
            raise InputError(f"the labels end at {max(names)}, but the model found class {highest}")
        return [
            _finding(int(classes[at]), names, scores[at]) | {"box": boxes[at].tolist()}
            for at in range(len(scores))
        ]

    def _scores(self, outputs: Mapping[str, Array]) -> Array | None:
        """The only output, or among several, the one that the labels fit."""
        candidates = {
            name: scores for name, x in outputs.items() if (scores := _as_scores(x)) is not None
        }
        if len(outputs) == 1:
            return next(iter(candidates.values()), None)
        lines = self.metadata.labels if self.given is None else self.given
        if lines is None or not candidates:
            return None
        fitting = {name: x for name, x in candidates.items() if x.shape[1] == len(lines)}
        fitting = fitting or {name: x for name, x in candidates.items() if _fit(lines, x.shape[1])}
        # Logits and their softmax agree, and two heads of one size need not.
        winners = {tuple(scores.argmax(1)) for scores in fitting.values()}
        if self.given is None:
            return next(iter(fitting.values())) if len(winners) == 1 else None
        if len(winners) > 1:
            raise InputError(f"the labels fit each of the outputs {list(fitting)}, which disagree")
        return next(iter((fitting or candidates).values()))

    def _names_for(self, classes: int | None) -> Names:
        if classes not in self._names:
            self._names[classes] = (
                self._embedded(classes) if self.given is None else self._read(self.given, classes)
            )
        return self._names[classes]

    def _read(self, lines: Sequence[str], classes: int | None) -> Names:
        names = names_for(without_gaps(lines, classes), classes)
        if self.metadata.detector:
            check_no_background(lines, classes)
        return names

    def _embedded(self, classes: int | None) -> Names:
        try:
            return self._read(self.metadata.labels, classes) if self.metadata.labels else {}
        except InputError as error:
            note(f"The model's own labels are not used: {error}")
            return {}


def _fit(lines: Sequence[str], classes: int) -> bool:
    try:
        return bool(names_for(lines, classes))
    except InputError:
        return False


def _as_scores(array: Array) -> Array | None:
    """`[batch, classes]`, if there is no other axis longer than one. Wide integers are indices."""
    batched = np.atleast_2d(array)
    if not batched.size or sum(size > 1 for size in batched.shape[1:]) != 1:
        return None
    may_score = array.dtype.kind == "f" or array.dtype in BYTES
    return batched.reshape(len(batched), -1) if may_score else None


def _found_by(detector: Detector, arrays: Sequence[Array]) -> tuple[Array, Array, Array]:
    boxes, classes, scores, count = (arrays[at] for at in detector.outputs)
    rows = np.arange(min(round(count.item()) * detector.rows_per_box, scores.size))
    rows = rows[rows % detector.rows_per_box < detector.classes]
    return boxes.reshape(-1, 4)[rows], np.rint(classes.ravel()[rows]), scores.ravel()[rows]


def _as_detections(outputs: Mapping[str, Array]) -> tuple[Array, Array, Array] | None:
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


def _finding(index: int, names: Names, score: Any) -> Finding:
    return {"index": index, "label": names.get(index) or f"class {index}", "score": float(score)}

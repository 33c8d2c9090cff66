"""Telling from a model's outputs what it found."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilework.cli.chosen import chosen_boxes
from tilework.cli.detectors import Detections, Size, decode, layouts_of, without_extras
from tilework.cli.labels import Names, check_no_background, names_for, without_gaps
from tilework.cli.metadata import Metadata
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
        if self.wanted.detector == "none":
            return None
        if chosen := chosen_boxes(outputs, size, self.metadata.detector):
            return self._listed(chosen)
        arrays = without_extras(list(outputs.values()), self.metadata)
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

    def _listed(self, chosen: Detections) -> list[Finding]:
        """From a model that has chosen its boxes itself."""
        boxes, classes, scores, count = chosen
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


def _finding(index: int, names: Names, score: Any) -> Finding:
    return {"index": index, "label": names.get(index) or f"class {index}", "score": float(score)}

"""Runs an ONNX model that takes or gives sequences or optionals, as a `Model` of flat tensors."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from tilework.api.sources import ModelSource
from tilework.api.tracing import Term
from tilework.core.types import INT32, UINT8
from tilework.graph.value import constant
from tilework.importers import ModelFile
from tilework.importers.onnx.nested import load_nested
from tilework.importers.view import View

# What an input or output holds. A sequence of `n` tensors is `_SEQUENCE + n`.
_NOTHING, _TENSOR, _SEQUENCE = 1, 2, 3


class NestedSource(ModelSource):
    """Before each input's tensors comes one whose length says what it holds. Plans go by sizes,
    so each structure gets its own, and all share the weights. The first result does the same
    for the outputs, by its content.
    """

    def __init__(self, file: ModelFile, view: View, inputs: list[str], outputs: list[str]) -> None:
        super().__init__()
        self._trace = load_nested(file.contents(), view)
        self._inputs, self._outputs = inputs, outputs

    def specs(self) -> None:
        return None

    def input_names(self, count: int) -> list[str]:
        return [f"input_{index}" for index in range(count)]

    def flattened(self, feed: Mapping[str, Any]) -> list[Any]:
        items = [feed.get(name) for name in self._inputs]
        return [x for item in items for x in (np.zeros(_kind(item), UINT8), *_tensors(item))]

    def nested(self, results: Sequence[Any]) -> dict[str, Any]:
        rest = iter(results[1:])
        kinds = zip(self._outputs, results[0].tolist(), strict=True)
        return {name: _taken(kind, rest) for name, kind in kinds}

    def _build(self, inputs: Sequence[Term]) -> list[Term]:
        values = (term.value for term in inputs)
        given = {name: _taken(int(next(values).shape[0]), values) for name in self._inputs}
        results = self._trace(given)
        items = [results[name] for name in self._outputs]
        kinds = constant(np.array([_kind(item) for item in items], INT32))
        return [Term(kinds), *(Term(x) for item in items for x in _tensors(item))]


def _kind(item: Any) -> int:
    return _NOTHING if item is None else _SEQUENCE + len(item) if type(item) is list else _TENSOR


def _tensors(item: Any) -> list[Any]:
    return [] if item is None else item if type(item) is list else [item]


def _taken(kind: int, rest: Any) -> Any:
    if kind >= _SEQUENCE:
        return list(islice(rest, kind - _SEQUENCE))
    return next(rest) if kind == _TENSOR else None

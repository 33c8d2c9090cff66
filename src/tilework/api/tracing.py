"""Running a user's function on tensors that have no content, to learn its graph."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple

import numpy as np

from tilework.api.capture.operands import constant_of
from tilework.api.tensors import Tensor, TensorLike
from tilework.core.errors import InputError
from tilework.core.spec import Quant
from tilework.core.types import unnarrowed
from tilework.graph.value import Value, constant
from tilework.runtime.resident import Resident


class Term(NamedTuple):
    """A value of a graph, with the meaning of its codes if it is quantized."""

    value: Value
    quant: Quant | None = None


#: Builds a graph: terms for the inputs to terms for the outputs.
Build = Callable[[Sequence[Term]], Sequence[Term]]

current_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class Tracer:
    """One run of a user's function. Operators add to its graph instead of computing."""

    def __init__(self) -> None:
        self._calls: Counter[str] = Counter()

    def run(self, fn: Callable[..., Any], inputs: Sequence[Term]) -> list[Term]:
        # In a context of its own, so that no interrupt can leave the thread tracing.
        context = copy_context()
        context.run(current_tracer.set, self)
        return context.run(self._call, fn, inputs)

    def _call(self, fn: Callable[..., Any], inputs: Sequence[Term]) -> list[Term]:
        returned = fn(*map(self.tensor, inputs))
        results = returned if isinstance(returned, tuple | list) else [returned]
        if not results or not all(isinstance(item, _RESULT_TYPES) for item in results):
            raise InputError(f"fn must return a tensor or a tuple of tensors, not {returned!r}")
        return [self.term(item, "the result") for item in results]

    def tensor(self, term: Term) -> Tensor:
        return Tensor(term.value, term.quant, None if term.value.is_constant else self)

    def term(self, operand: TensorLike, argument: str) -> Term:
        if not isinstance(operand, Tensor):
            return Term(constant_of(operand, argument))
        if isinstance(operand._data, Resident):
            return Term(_downloaded(operand._data), operand.quant)
        if operand._tracer not in (self, None):
            raise InputError(f"{argument} was traced in another function, and has no value here")
        return Term(operand._data, operand.quant)

    def layer_name(self, operator: str) -> str:
        """Numbers the calls of each operator, so that a profile tells them apart."""
        self._calls[operator] += 1
        return f"{operator}_{self._calls[operator] - 1}"


_RESULT_TYPES = (Tensor, np.ndarray, np.generic, int, float)

_downloads: weakref.WeakKeyDictionary[Resident, Value] = weakref.WeakKeyDictionary()


def _downloaded(data: Resident) -> Value:
    """A tensor never changes, so it is read from its device once for all traces."""
    if data not in _downloads:
        _downloads[data] = constant(unnarrowed(data.download()))
    return _downloads[data]

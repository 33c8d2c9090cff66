"""Running a user's function on tensors that have no content, to learn its graph."""

from __future__ import annotations

import weakref
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from tilework.api.tensors import Tensor, TensorLike
from tilework.core.errors import InputError
from tilework.core.spec import Quant
from tilework.core.types import plain_array, taken_type
from tilework.graph.value import Value, constant


class Term(NamedTuple):
    """A value of a graph, with the meaning of its codes if it is quantized."""

    value: Value
    quant: Quant | None = None


#: Builds a graph: terms for the inputs to terms for the outputs.
Build = Callable[[Sequence[Term]], Sequence[Term]]

current_tracer: ContextVar[Tracer | None] = ContextVar("tracer", default=None)


class Copies:
    """The arrays and tensors that a function closes over, as its first trace found them.

    So the plans for all input shapes hold the same weights, whatever the owner does to them.
    """

    def __init__(self) -> None:
        self._values: dict[Hashable, tuple[weakref.ref[Any], Value]] = {}

    def find(self, source: Any) -> Value | None:
        key, owner = _identity(source)
        reference, value = self._values.get(key, (None, None))
        return value if reference and reference() is owner else None

    def keep(self, found: Sequence[tuple[Any, Value]]) -> None:
        """Leaves out an array whose content changed within one trace: it is the function's own."""
        kept = {key: pair for key, pair in self._values.items() if pair[0]() is not None}
        refilled = set()
        for source, value in found:
            key, owner = _identity(source)
            if kept.setdefault(key, (weakref.ref(owner), value))[1] is not value:
                refilled.add(key)
        self._values = {key: pair for key, pair in kept.items() if key not in refilled}


class Tracer:
    """One run of a user's function. Operators add to its graph instead of computing."""

    def __init__(self, copies: Copies) -> None:
        self._copies = copies
        self._found: list[tuple[Any, Value]] = []
        self._calls: Counter[str] = Counter()

    def run(self, fn: Callable[..., Any], inputs: Sequence[Term]) -> list[Term]:
        token = current_tracer.set(self)
        try:
            outputs = self.call(fn, inputs)
        finally:
            current_tracer.reset(token)
        self._copies.keep(self._found)
        self._found.clear()
        return outputs

    def call(self, fn: Callable[..., Any], inputs: Sequence[Term]) -> list[Term]:
        returned = fn(*map(self.tensor, inputs))
        results = returned if isinstance(returned, tuple | list) else [returned]
        if not results or not all(isinstance(item, _RESULT_TYPES) for item in results):
            raise InputError(f"fn must return a tensor or a tuple of tensors, not {returned!r}")
        return [self.term(item, "the result") for item in results]

    def tensor(self, term: Term) -> Tensor:
        return Tensor(term.value, term.quant, None if term.value.is_constant else self)

    def term(self, operand: TensorLike, argument: str) -> Term:
        if not isinstance(operand, Tensor):
            return Term(self._constant(operand, argument))
        if not isinstance(operand._data, Value):
            return Term(self._constant(operand, argument), operand.quant)
        if operand._tracer not in (self, None):
            raise InputError(f"{argument} was traced in another function, and has no value here")
        return Term(operand._data, operand.quant)

    def layer_name(self, operator: str) -> str:
        """Numbers the calls of each operator, so that a profile tells them apart."""
        self._calls[operator] += 1
        return f"{operator}_{self._calls[operator] - 1}"

    def _constant(self, source: Any, argument: str) -> Value:
        if not isinstance(source, Tensor | np.ndarray):
            return _copied(source, argument)
        value = self._copies.find(source)
        if value is None:
            value = _copied(source, argument)
            self._found.append((source, value))
        return value


_RESULT_TYPES = (Tensor, np.ndarray, np.generic, int, float)


def _copied(source: Any, argument: str) -> Value:
    array = source.numpy() if isinstance(source, Tensor) else plain_array(source, argument)
    return constant(array, array.dtype)


def _identity(source: Any) -> tuple[Hashable, object]:
    """A key that all equal views of some memory share, and the object that keeps it valid."""
    if isinstance(source, Tensor):
        return id(source), source
    owner = source
    while isinstance(owner.base, np.ndarray):
        owner = owner.base
    return (source.ctypes.data, source.shape, source.strides, taken_type(source)), owner

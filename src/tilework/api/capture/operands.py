"""The arrays that go straight into operators, however a function came by them."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Container, Mapping
from contextvars import ContextVar, copy_context
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilework.api.capture.arrays import Layout, copied, is_mapped, owner_of
from tilework.core.types import Doubles
from tilework.graph.value import Value

T = TypeVar("T")


class Operand(NamedTuple):
    #: The array that keeps the memory valid. One that the function computed dies with its trace.
    owner: weakref.ref[Any]
    value: Value


class Operands:
    """For one trace. An array that others have changed since the last one keeps its old value."""

    def __init__(self, before: Mapping[Layout, Operand], unchanged: Container[int]) -> None:
        """`unchanged` has the `id` of each array that is known to be as the function left it."""
        self._before = {key: x for key, x in before.items() if x.owner() is not None}
        self._start = {
            key: _content(key, x)
            for key, x in self._before.items()
            if id(x.owner()) not in unchanged
        }
        self._seen: dict[Layout, Operand] = {}
        self._refilled: set[Layout] = set()

    @property
    def nbytes(self) -> int:
        return sum(x.value.size * x.value.dtype.itemsize for x in self._seen.values())

    def during(self, trace: Callable[[], T]) -> T:
        context = copy_context()
        context.run(_current.set, self)
        return context.run(trace)

    def value(self, array: Any, argument: str) -> Value:
        key, owner, now = Layout.of(array), owner_of(array), copied(array, argument)
        earlier = self._seen.get(key)
        if earlier and earlier.owner() is owner and not _same(earlier.value, now):
            self._refilled.add(key)
        self._seen[key] = Operand(weakref.ref(owner), now)
        return self._kept(key).value

    def after(self) -> dict[Layout, Operand]:
        """Leaves out an array that changed after it was used: it is the function's own."""
        kept = {key: x for key, x in self._before.items() if key not in self._seen}
        for key, seen in self._seen.items():
            if key not in self._refilled and _same(_content(key, seen), seen.value):
                kept[key] = self._kept(key)
        return kept

    def _kept(self, key: Layout) -> Operand:
        seen = self._seen[key]
        is_untouched = key not in self._refilled and _same(self._start.get(key), seen.value)
        if is_untouched and self._before[key].owner() is seen.owner():
            return self._before[key]
        return seen


_current: ContextVar[Operands | None] = ContextVar("operands", default=None)


def constant_of(source: Any, argument: str) -> Value:
    operands = _current.get()
    if operands is None or not isinstance(source, np.ndarray) or np.ma.is_masked(source):
        return copied(source, argument)
    return operands.value(source if isinstance(source, Doubles) else np.asarray(source), argument)


def _same(a: Value | None, b: Value) -> bool:
    """For copies of one layout. Equal constants are one object, but their reshapes are not."""
    while a is not None and a.inputs and b.inputs:
        a, b = a.inputs[0], b.inputs[0]
    return a is b


def _content(layout: Layout, operand: Operand) -> Value | None:
    owner = operand.owner()
    return copied(layout.array(), "") if owner is not None and is_mapped(owner) else None

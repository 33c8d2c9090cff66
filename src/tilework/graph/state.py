"""Variables: the tensors that a model keeps between calls, and that its caller never sees.

A graph stays a pure function. A trace `read`s a variable as a hidden input, and what it `write`s
last becomes a hidden output, which the next call takes as that input.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilework.core.context import setting
from tilework.core.spec import Form
from tilework.core.threads import Lock
from tilework.core.types import UINT32, Array
from tilework.graph.value import Value, constant, placeholder


class State:
    """The variables of one loaded model."""

    def __init__(self) -> None:
        self.variables: dict[Hashable, Variable] = {}
        #: What the latest call left, as arrays or on a device. It is only ever replaced whole.
        self.contents: Mapping[Variable, Any] = {}
        #: Held from reading the contents to replacing them.
        self.lock = Lock()

    def variable(self, name: Hashable, start: Array) -> Variable:
        return self.variables.setdefault(name, Variable(self, start))


@dataclass(frozen=True, eq=False)
class Variable:
    owner: State | None
    start: Array


#: No model keeps this one: each call gives it new random bits.
ENTROPY = Variable(None, np.zeros(2, UINT32))


@dataclass
class TracedState:
    """The latest value of each variable in one trace."""

    values: dict[Variable, Value] = field(default_factory=dict)
    #: Gives the first value of a variable that is not among the `values`.
    stand_in: Callable[[Array], Value] = lambda start: placeholder(Form(start.shape, start.dtype))
    #: Every read and write, in order.
    uses: list[Variable] = field(default_factory=list)

    def active(self) -> setting:
        return setting(_traced, self)


_traced: ContextVar[TracedState | None] = ContextVar("state", default=None)


def current() -> TracedState:
    """With no state active, one that nothing reads."""
    return _traced.get() or TracedState()


def read(variable: Variable) -> Value:
    """A graph that is built only to be looked at, with no state active, is that of a first call."""
    traced = _traced.get()
    if traced is None:
        return constant(variable.start)
    traced.uses.append(variable)
    if variable not in traced.values:
        traced.values[variable] = traced.stand_in(variable.start)
    return traced.values[variable]


def write(variable: Variable, value: Value) -> None:
    if (traced := _traced.get()) is not None:
        traced.uses.append(variable)
        traced.values[variable] = value


def uses() -> Sequence[Variable]:
    """The variables that the present trace has read or written so far, once for each time."""
    traced = _traced.get()
    return () if traced is None else traced.uses

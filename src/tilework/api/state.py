"""Passes variables into a call as hidden inputs, and keeps its hidden outputs for the next."""

import os
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

import numpy as np

from tilework.api.tracing import Build, Term
from tilework.backends.device import Device
from tilework.core.errors import DeviceError, InputError
from tilework.core.spec import Form
from tilework.core.symbols import hint, map_sizes
from tilework.graph.state import State, TracedState, Variable
from tilework.graph.value import Value, constant
from tilework.runtime.resident import Data, Resident, check_inputs, form_of

Result = TypeVar("Result")
Contents = Mapping[State, Mapping[Variable, Data]]
#: The contents before and after a call, once it has changed them.
Changes = list[tuple[Contents, Contents]]

_MOST_TRACES = 8


class MoreVariablesError(Exception):
    """A trace met variables that its call did not pass, so the call must start again."""


class Variables:
    """Those that one executor's traces have met, in any model. The list only grows."""

    def __init__(self, known: Iterable[Variable], device: Device) -> None:
        self._met = dict.fromkeys(known)
        self._device = device
        #: By the forms of all inputs, those of the next call's, where a call changes them.
        self._next_forms: dict[Hashable, list[Form]] = {}

    def __bool__(self) -> bool:
        return bool(self._met)

    def trace(
        self, build: Build, inputs: Sequence[Term], hidden: Sequence[Value]
    ) -> tuple[Sequence[Term], list[Value]]:
        """The outputs, and the hidden outputs."""
        passed = list(self._met)[: len(hidden)]
        traced = TracedState(dict(zip(passed, hidden, strict=True)), constant)
        try:
            with traced.active():
                outputs = build(inputs)
        except Exception:
            # The failure may be due to a stand-in.
            self._require(traced, passed)
            raise
        self._require(traced, passed)
        given = [map_sizes(term.value.form, hint) for term in inputs]
        before, after = (
            [map_sizes(x.form, hint) for x in side] for side in (hidden, traced.values.values())
        )
        if before != after:
            self._next_forms[*given, *before] = given + after
        return outputs, [traced.values[variable] for variable in passed if variable.owner]

    def peek(
        self, action: Callable[[dict[str, Data]], Result], inputs: Mapping[str, Data]
    ) -> Result:
        """Gives `action` the inputs of the next call, and leaves the state as it is."""
        return self._retried(lambda known: action({**inputs, **self._hidden(known)}))

    def prepare(self, action: Callable[[dict[str, Form]], None], forms: Mapping[str, Form]) -> None:
        """Gives `action` the forms of the next call, and those of the calls after it."""

        def both(hidden: dict[str, Data]) -> None:
            first = {**forms, **{name: form_of(item) for name, item in hidden.items()}}
            action(first)
            if later := self._next_forms.get(tuple(first.values())):
                action(dict(zip(first, later, strict=True)))

        self.peek(both, {})

    def advance(
        self,
        run: Callable[[dict[str, Data]], dict[Hashable, Data]],
        inputs: Mapping[str, Data],
        changes: Changes,
    ) -> dict[Hashable, Data]:
        """The outputs of a call. Only one that succeeds changes the state."""

        def call(known: Sequence[Variable]) -> dict[Hashable, Data]:
            results = list(run({**inputs, **self._hidden(known)}).items())
            kept = [variable for variable in known if variable.owner]
            count = len(results) - len(kept)
            contents = {owner: dict(owner.contents) for owner in owners(known)}
            for variable, (_, content) in zip(kept, results[count:], strict=True):
                assert variable.owner
                contents[variable.owner][variable] = content
            changes.append(({owner: owner.contents for owner in contents}, contents))
            _replace(contents)
            return dict(results[:count])

        return self._retried(lambda known: _holding(owners(known), lambda: call(known)))

    def _retried(self, action: Callable[[Sequence[Variable]], Result]) -> Result:
        for _ in range(_MOST_TRACES):
            try:
                return action(list(self._met))
            except MoreVariablesError:
                continue
        raise InputError(
            "fn makes a new model that keeps state each time that it runs: load it outside fn"
        )

    def _require(self, traced: TracedState, passed: Sequence[Variable]) -> None:
        if len(traced.values) > len(passed):
            self._met.update(dict.fromkeys(traced.values))
            raise MoreVariablesError

    def _hidden(self, known: Sequence[Variable]) -> dict[str, Data]:
        # No input of the caller's has such a name.
        return {f"\0{index}": self._content(variable) for index, variable in enumerate(known)}

    def _content(self, variable: Variable) -> Data:
        start = variable.start
        if variable.owner is None:
            return np.frombuffer(bytearray(os.urandom(start.nbytes)), start.dtype)
        content: Data = variable.owner.contents.get(variable, start)
        try:
            check_inputs([content])
        except DeviceError as error:
            raise DeviceError(
                "the model's state was lost with work that the device did not finish: "
                "call reset() to start again"
            ) from error
        if isinstance(content, Resident) and content.device is not self._device:
            return content.download()
        return content


def owners(variables: Iterable[Variable]) -> list[State]:
    """In the one order in which all threads take their locks."""
    return sorted({variable.owner for variable in variables if variable.owner}, key=id)


def clear(states: Sequence[State]) -> None:
    _holding(states, lambda: _replace({state: {} for state in states}))


def take_back(changes: Changes) -> None:
    """For a call that was cut short on its way out. A call that has followed it stands."""

    def restore(before: Contents, after: Contents) -> None:
        if all(state.contents is contents for state, contents in after.items()):
            _replace(before)

    for before, after in changes:
        _holding(list(after), partial(restore, before, after))


def _holding(states: Sequence[State], action: Callable[[], Result]) -> Result:
    if not states:
        return action()
    return states[0].lock.holding(lambda: _holding(states[1:], action))


def _replace(contents: Contents) -> None:
    # No Python code runs within this loop, so an interrupt changes all the models or none.
    list(map(setattr, contents, ["contents"] * len(contents), contents.values()))

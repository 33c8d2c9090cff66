"""The trace at load, with no data, which makes a bad or unsupported file fail early."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace

from tilework.core.errors import Error, InputError, ModelError, UnsupportedError
from tilework.core.spec import ANY_RANK, Form, Spec
from tilework.graph.blueprint import Blueprint
from tilework.graph.evaluate import DependsOnDataError
from tilework.graph.state import State, TracedState
from tilework.graph.value import Value, placeholder
from tilework.importers.advice import advised, with_advice
from tilework.importers.layers import Layer
from tilework.importers.limits import check_shape
from tilework.importers.tracing import Tracing

_LAYERS_NAMED = 5
# What trials take an open first axis, and any other open axis, to be.
_USUAL, _LARGE, _LEAST = (1, 32), (3, 211), (1, 1)


class Unsupported:
    """Collects what a file needs and Tilework lacks, so that one error can list it all."""

    def __init__(self) -> None:
        self._places: dict[str, dict[str, None]] = {}

    def add(self, what: str, place: str) -> None:
        """`place` names the layer or tensor that needs `what`."""
        self._places.setdefault(what, {})[place] = None

    @contextmanager
    def collecting(self, place: str) -> Iterator[None]:
        """Notes an `UnsupportedError` raised inside, and goes on after the block."""
        try:
            yield
        except UnsupportedError as error:
            self.add(str(error), place)

    def raise_if_any(self) -> None:
        if self._places:
            entries = (f"{what} (in {_some(list(names))})" for what, names in self._places.items())
            listed = f"the model is not supported: {'; '.join(entries)}"
            raise UnsupportedError(advised(listed, self._places))


def checked(
    blueprint: Blueprint, unsupported: Unsupported
) -> tuple[Blueprint, Mapping[str, Value]]:
    """Tries a blueprint once, so that a bad file fails at load, and puts it under the limits.

    Also gives the trial's outputs, or none if it could not get that far without real inputs.
    """

    def retried(guess: tuple[int, int]) -> _Trial:
        again = _Trial(state, Unsupported(), guessed)
        with suppress(Error), TracedState().active():
            again.trace(blueprint, _trial_inputs(blueprint.inputs, *guess))
        return again

    def fails_at_any_size(error: InputError) -> bool:
        # A short table of positions fails alike at every size but the smallest.
        return trial.met(error) and retried(_LARGE).met(error) and bool(retried(_LEAST).excused)

    def trace_call(inputs: Mapping[str, Value]) -> Mapping[str, Value]:
        tracing = Tracing(state)
        try:
            return tracing.trace(blueprint, inputs)
        except UnsupportedError as error:
            raise with_advice(error, tracing.cause) from error
        except InputError as error:
            # Not decided at load, where wrong guesses would refuse a good model.
            if fails_at_any_size(error):
                raise ModelError(str(error)) from error
            raise

    guessed = not all(spec.is_static for spec in blueprint.inputs.values())
    state, met = State(), TracedState()
    trial = _Trial(state, unsupported, guessed)
    outputs: Mapping[str, Value] = {}
    inputs = _trial_inputs(blueprint.inputs, *_USUAL)
    # A rank cannot be guessed.
    if not any(x.shape == ANY_RANK for x in blueprint.inputs.values()):
        with suppress(DependsOnDataError), met.active():
            outputs = trial.trace(blueprint, inputs)
    unsupported.raise_if_any()
    return replace(blueprint, trace=trace_call, variables=tuple(met.values)), outputs


@dataclass
class _Trial(Tracing):
    """A trace with no data, and with made-up sizes if the inputs' are `guessed`."""

    unsupported: Unsupported
    guessed: bool
    #: The failures that were put down to the guesses.
    excused: list[str] = field(default_factory=list)

    def met(self, error: InputError) -> bool:
        """Whether the same layer failed here in the same words, which name any size at fault."""
        return str(error).endswith(tuple(self.excused))

    def fail(self, layer: Layer, error: Exception) -> None:
        blames_input = isinstance(error, InputError) or not isinstance(error, Error)
        if isinstance(error, UnsupportedError):
            self.unsupported.add(f"{layer.operator}: {error}", layer.name)
        elif not isinstance(error, DependsOnDataError):
            if not (blames_input and self.guessed):
                raise ModelError(f"{layer}: {error}") from error
            self.excused.append(f"{layer}: {error}")


def _trial_inputs(specs: Mapping[str, Spec], batch: int, length: int) -> dict[str, Value]:
    named: dict[str, int] = {}
    inputs = {}
    for name, spec in specs.items():
        shape = []
        for axis, size in enumerate(spec.shape):
            guess = length if axis else batch
            if isinstance(size, str):
                size = named.setdefault(size, guess)
            shape.append(guess if size is None else size)
        check_shape([size if isinstance(size, int) else 1 for size in spec.shape])
        inputs[name] = placeholder(Form(tuple(shape), spec.dtype))
    return inputs


def _some(names: list[str]) -> str:
    listed = ", ".join(map(repr, names[:_LAYERS_NAMED]))
    more = len(names) - _LAYERS_NAMED
    return f"{listed} and {more} more" if more > 0 else listed

"""What every importer shares: limits, the order and tracing of layers, and the trial at load."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from graphlib import CycleError, TopologicalSorter
from math import prod
from typing import Any

import numpy as np

from tilework.core.errors import Error, InputError, ModelError, UnsupportedError
from tilework.core.spec import Form, Spec
from tilework.core.symbols import as_size
from tilework.graph import build as g
from tilework.graph.blueprint import Blueprint
from tilework.graph.evaluate import DependsOnDataError
from tilework.graph.state import State, TracedState
from tilework.graph.value import Value, placeholder

MAX_RANK = 16
MAX_ELEMENTS = 2**31 - 1
#: In a file, and again in one trace with its loops unrolled and its functions expanded.
MAX_LAYERS = 100_000
MAX_NESTING = 32
MAX_TRIPS = 10_000
#: Elements that the host makes up in one trace: a few bytes must not ask for gigabytes.
MAX_GENERATED = 2**26

_LAYERS_NAMED = 5
# What trials take an open first axis, and any other open axis, to be.
_USUAL, _LARGE, _LEAST = (1, 32), (3, 211), (1, 1)

# What Python and NumPy raise when a file's numbers contradict each other.
INCONSISTENCIES = (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError)


def check_limit(count: int, limit: int, what: str) -> None:
    if count > limit:
        raise UnsupportedError(f"{count} {what} are more than the limit of {limit}")


def check_shape(shape: Sequence[int]) -> None:
    """Refuses a shape before anything of that size is made."""
    if min(shape, default=0) < 0:
        raise ModelError(f"the shape {list(shape)} has a negative size")
    check_limit(len(shape), MAX_RANK, "axes")
    check_limit(prod(as_size(size) or 1 for size in shape), MAX_ELEMENTS, "elements in a tensor")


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
            raise UnsupportedError(f"the model is not supported: {'; '.join(entries)}")


@dataclass(frozen=True)
class Layer:
    """A foreign operator, ready to trace. Tensors go by any key; `None` is an absent one.

    `build` takes the inputs' values in order and gives one value, or a tuple of them.
    """

    name: str
    operator: str
    inputs: tuple[Hashable | None, ...]
    outputs: tuple[Hashable | None, ...]
    build: Callable[..., Any]

    def __str__(self) -> str:
        return f"layer {self.name!r} ({self.operator})"


def ordered(
    layers: Sequence[Layer], given: Iterable[Hashable], wanted: Iterable[Hashable]
) -> list[Layer]:
    """The layers that `wanted` needs, each after those that it reads."""
    check_limit(len(layers), MAX_LAYERS, "layers")
    makers: dict[Hashable, int | None] = dict.fromkeys(given)
    for index, layer in enumerate(layers):
        for key in layer.outputs:
            if key is not None and makers.setdefault(key, index) != index:
                raise ModelError(f"the tensor {key!r} is defined twice")

    def sources(keys: Iterable[Hashable | None]) -> list[int]:
        present = [key for key in keys if key is not None]
        if undefined := [key for key in present if key not in makers]:
            raise ModelError(f"the tensor {undefined[0]!r} is used but never defined")
        return [maker for key in present if (maker := makers[key]) is not None]

    reads = {index: sources(layer.inputs) for index, layer in enumerate(layers)}
    try:
        order = list(TopologicalSorter(reads).static_order())
    except CycleError as error:
        raise ModelError(f"{layers[error.args[1][0]]} is part of a cycle") from None
    needed = set(sources(wanted))
    for index in reversed(order):
        if index in needed:
            needed.update(reads[index])
    return [layers[index] for index in order if index in needed]


def count_layers(count: int) -> None:
    """Charges the trace for layers, such as the steps that an operator unrolls into."""
    tracing = _tracing.get()
    tracing.layers += count
    check_limit(tracing.layers, MAX_LAYERS, "traced layers")


def count_generated(elements: int) -> None:
    """Charges the trace for a table, before the host makes it."""
    tracing = _tracing.get()
    check_limit(tracing.generated + elements, MAX_GENERATED, "generated elements")
    tracing.generated += max(elements, 0)


def model_state() -> State:
    """That of the model being traced."""
    return _tracing.get().state


def trace_notes() -> dict[Hashable, Any]:
    """Where a layer leaves things for later layers, and later uses of itself, in this trace."""
    return _tracing.get().notes


def trace_layers(
    layers: Iterable[Layer], given: Mapping[Any, Any], wanted: Sequence[Hashable]
) -> list[Any]:
    """Builds `ordered` layers on the `given` values, inside the trace of a `checked` blueprint."""
    tracing = _tracing.get()
    values: dict[Hashable, Any] = {**given, None: None}
    count_layers(1)
    for layer in layers:
        count_layers(1)
        # In a trial, a layer that fails leaves a gap, and the others are still tried.
        if all(map(values.__contains__, layer.inputs)):
            tracing.depth += 1
            try:
                check_limit(tracing.depth, MAX_NESTING, "levels of nesting")
                with g.layer(layer.name):
                    values.update(_build(layer, [values[key] for key in layer.inputs]))
            except (Error, *INCONSISTENCIES) as error:
                tracing.fail(layer, error)
            finally:
                tracing.depth -= 1
                # An absent output must not become an absent input's value.
                values[None] = None
    if not all(key in values for key in wanted):
        raise DependsOnDataError("the trial did not reach the outputs")
    return [values[key] for key in wanted]


def checked(
    blueprint: Blueprint, unsupported: Unsupported
) -> tuple[Blueprint, Mapping[str, Value]]:
    """Tries a blueprint once, so that a bad file fails at load, and puts it under the limits.

    Also gives the trial's outputs, or none if it could not get that far without real inputs.
    """

    def trace(inputs: Mapping[str, Value], tracing: _Tracing) -> Mapping[str, Value]:
        token = _tracing.set(tracing)
        try:
            # A table made from a file's infinities holds NaN, as the device's arithmetic would.
            with np.errstate(all="ignore"):
                return blueprint.trace(inputs)
        finally:
            _tracing.reset(token)

    def retried(guess: tuple[int, int]) -> _Trial:
        again = _Trial(state, Unsupported(), guessed)
        with suppress(Error), TracedState().active():
            trace(_trial_inputs(blueprint.inputs, *guess), again)
        return again

    def fails_at_any_size(error: InputError) -> bool:
        # A short table of positions fails alike at every size but the smallest.
        return trial.met(error) and retried(_LARGE).met(error) and bool(retried(_LEAST).excused)

    def trace_call(inputs: Mapping[str, Value]) -> Mapping[str, Value]:
        try:
            return trace(inputs, _Tracing(state))
        except InputError as error:
            # Not decided at load, where wrong guesses would refuse a good model.
            if fails_at_any_size(error):
                raise ModelError(str(error)) from error
            raise

    guessed = not all(spec.is_static for spec in blueprint.inputs.values())
    state, met = State(), TracedState()
    trial = _Trial(state, unsupported, guessed)
    try:
        with met.active():
            outputs = trace(_trial_inputs(blueprint.inputs, *_USUAL), trial)
    except DependsOnDataError:
        outputs = {}
    unsupported.raise_if_any()
    return replace(blueprint, trace=trace_call, variables=tuple(met.values)), outputs


@dataclass
class _Tracing:
    """How far one trace has come."""

    state: State
    notes: dict[Hashable, Any] = field(default_factory=dict, init=False)
    layers: int = field(default=0, init=False)
    generated: int = field(default=0, init=False)
    depth: int = field(default=0, init=False)

    def fail(self, layer: Layer, error: Exception) -> None:
        kind = type(error) if isinstance(error, Error) else ModelError
        raise kind(f"{layer}: {error}") from error


@dataclass
class _Trial(_Tracing):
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


_tracing: ContextVar[_Tracing] = ContextVar("tracing")


def _build(layer: Layer, inputs: list[Any]) -> Iterable[tuple[Hashable | None, Any]]:
    built = layer.build(*inputs)
    results = built if isinstance(built, tuple) else (built,)
    missing = layer.outputs[len(results) :]
    if missing.count(None) < len(missing):
        raise ModelError(f"it has {len(results)} outputs, not {len(layer.outputs)}")
    for result in results:
        if isinstance(result, Value) and not (
            0 < result.size <= MAX_ELEMENTS and result.ndim <= MAX_RANK
        ):
            check_shape(result.shape)
    return zip(layer.outputs, results, strict=False)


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

"""Builds a model's layers into a graph, and counts what one trace uses."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from tilework.core.errors import INCONSISTENCIES, Error, ModelError
from tilework.core.symbols import hint
from tilework.graph import build as g
from tilework.graph.blueprint import Blueprint
from tilework.graph.evaluate import DependsOnDataError
from tilework.graph.state import State
from tilework.graph.value import Value
from tilework.importers.layers import Layer
from tilework.importers.limits import (
    MAX_ELEMENTS,
    MAX_GENERATED,
    MAX_LAYERS,
    MAX_NESTING,
    MAX_RANK,
    check_limit,
    check_shape,
)

R = TypeVar("R")

_LAYERS_OF_A_PLAN = 100


@dataclass
class Tracing:
    """How far one trace has come."""

    state: State
    notes: dict[Hashable, Any] = field(default_factory=dict, init=False)
    layers: int = field(default=0, init=False)
    generated: int = field(default=0, init=False)
    depth: int = field(default=0, init=False)
    #: The innermost operator that failed, and why.
    cause: str = field(default="", init=False)

    def trace(self, blueprint: Blueprint, inputs: Mapping[str, Value]) -> Mapping[str, Value]:
        token = _tracing.set(self)
        try:
            # A table made from a file's infinities holds NaN, as the device's arithmetic would.
            with np.errstate(all="ignore"):
                return blueprint.trace(inputs)
        finally:
            _tracing.reset(token)

    def fail(self, layer: Layer, error: Exception) -> None:
        self.cause = self.cause or f"{layer.operator}: {error}"
        kind = type(error) if isinstance(error, Error) else ModelError
        raise kind(f"{layer}: {error}") from error


_tracing: ContextVar[Tracing] = ContextVar("tracing")


def count_layers(count: int) -> None:
    """Charges the trace for layers, such as the steps that an operator unrolls into."""
    tracing = _tracing.get()
    tracing.layers += count
    check_limit(tracing.layers, MAX_LAYERS, "traced layers")


def count_generated(elements: int) -> None:
    """Charges the trace for a table, before the host makes it. Only the present sizes count."""
    tracing, elements = _tracing.get(), hint(elements)
    check_limit(tracing.generated + elements, MAX_GENERATED, "generated elements")
    tracing.generated += max(elements, 0)


def model_state() -> State:
    """That of the model being traced."""
    return _tracing.get().state


def trace_notes() -> dict[Hashable, Any]:
    """Where a layer leaves things for later layers, and later uses of itself, in this trace."""
    return _tracing.get().notes


def retraceable(body: Callable[..., R]) -> Callable[..., R]:
    """A loop's body, which the runtime may trace again after the present trace has ended."""
    present = _tracing.get()

    def traced(*arguments: Any) -> R:
        if _tracing.get(None) is None:
            # The context is one that the runtime has made for this trace alone.
            _tracing.set(own := Tracing(present.state))
            own.depth = depth
        with np.errstate(all="ignore"):
            return body(*arguments)

    depth = present.depth
    return traced


def count_question() -> None:
    """Charges the trace for a trip that is traced through and waits: that takes a plan."""
    count_layers(_LAYERS_OF_A_PLAN)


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

"""A parsed graph: the model's own, a branch, a loop's body or a function."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tilework.core.errors import ModelError
from tilework.graph.value import Value
from tilework.importers.layers import Layer
from tilework.importers.tracing import trace_layers


@dataclass(frozen=True)
class Body:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, Value]
    layers: list[Layer]
    #: The tensors that it reads from the graphs around it.
    captures: tuple[str, ...]

    def trace(self, inputs: tuple[Any, ...], outer: Mapping[str, Any]) -> tuple[Any, ...]:
        if len(inputs) != len(self.inputs):
            raise ModelError(f"a graph with {len(self.inputs)} inputs is given {len(inputs)}")
        given = {**outer, **self.constants, **dict(zip(self.inputs, inputs, strict=True))}
        return tuple(trace_layers(self.layers, given, self.outputs))


@dataclass(frozen=True)
class Subgraph:
    """A graph attribute as an operator's function receives it: ready to call."""

    body: Body
    outer: Mapping[str, Any]

    def __call__(self, *inputs: Any) -> tuple[Any, ...]:
        return self.body.trace(inputs, {name: self.outer[name] for name in self.body.captures})

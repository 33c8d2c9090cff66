"""A file's operators in a form that all importers share, and their order."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from tilework.core.errors import ModelError
from tilework.importers.limits import MAX_LAYERS, check_limit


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

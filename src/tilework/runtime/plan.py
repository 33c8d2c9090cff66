"""A compiled graph, as plain data. Wherever it has a size, that may be an expression."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilework.core.expressions import Size
from tilework.core.guards import Guards
from tilework.core.kernel import KernelText
from tilework.core.types import DType
from tilework.graph.value import Value
from tilework.ops.base import Host
from tilework.runtime.arena import Layout


class Tensor(NamedTuple):
    """One of the plan's tensors, by its number, under some shape."""

    number: int
    shape: tuple[Size, ...]
    dtype: DType

    def __str__(self) -> str:
        return f"t{self.number}: {self.dtype}{list(self.shape)}"


class KernelCall(NamedTuple):
    text: KernelText
    groups: Size
    arguments: tuple[Size, ...]
    #: The number of the tensor behind each buffer. The last is written.
    buffers: tuple[int, ...]


class Step(NamedTuple):
    """The launches that compute one node of the lowered graph, or its function on the host."""

    layers: tuple[str, ...]
    #: A host step may also read constants.
    reads: tuple[Tensor | Value, ...]
    result: Tensor
    calls: tuple[KernelCall, ...] = ()
    host: Host | None = None
    #: Multiplications plus additions.
    operations: Size = 0

    @property
    def name(self) -> str:
        return self.host.name if self.host else "+".join(call.text.name for call in self.calls)

    @property
    def is_watched(self) -> bool:
        return any(call.text.watch for call in self.calls)


@dataclass(frozen=True)
class Plan:
    """It holds for the calls whose sizes pass its guards. No driver has had a part in it."""

    guards: Guards
    inputs: tuple[Tensor, ...]
    steps: tuple[Step, ...]
    outputs: tuple[Tensor, ...]
    #: Each is a bool. If it is false after the run, the call is refused with its message.
    checks: tuple[tuple[Tensor, str], ...]
    #: The bytes of each tensor, by its number.
    nbytes: tuple[Size, ...]
    #: The packed constants, by their numbers, as the recipes that make them.
    weights: Mapping[int, Value]
    #: Of the tensors that are neither inputs, outputs nor weights.
    layout: Layout

    def __str__(self) -> str:
        return "\n".join(self._lines())

    def _lines(self) -> Iterator[str]:
        yield from (f"guard {line}" for line in str(self.guards).splitlines())
        yield from (f"input {tensor}" for tensor in self.inputs)
        for step in self.steps:
            yield f"step {step.result}  # {', '.join(map(ascii, step.layers))}"
            if step.host:
                yield f"    {step.name} on the host"
            for text, groups, arguments, buffers in step.calls:
                tensors = (f"{'w' if x in self.weights else 't'}{x}" for x in buffers)
                named = zip(text.arguments, arguments, strict=True)
                open_ones = (f"{name}={x}" for name, x in named if not isinstance(x, int))
                yield f"    {text.name}({', '.join([*tensors, *open_ones])}) in {groups} groups"
        yield from (f"check t{tensor.number}: {message!r}" for tensor, message in self.checks)
        yield from (f"output {tensor}" for tensor in self.outputs)

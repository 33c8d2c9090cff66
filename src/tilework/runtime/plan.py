"""A compiled graph, as plain data. Wherever it has a size, that may be an expression."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from tilework.core.expressions import Legend, Size
from tilework.core.guards import Guards
from tilework.core.kernel import Chain, KernelText
from tilework.core.spec import Form
from tilework.core.types import DType
from tilework.graph.value import Value
from tilework.ops.base import Host
from tilework.runtime.arena import Layout


class Tensor(NamedTuple):
    """One of the plan's tensors, by its number, under some shape."""

    number: int
    shape: tuple[Size, ...]
    dtype: DType


class KernelCall(NamedTuple):
    text: KernelText
    groups: Size
    arguments: tuple[Size, ...]
    #: The number of the tensor behind each buffer. The last is written.
    buffers: tuple[int, ...]
    #: Together with the launches before it, it could take too long for a watchdog.
    follows_flush: bool = False
    #: It runs in one launch with its neighbours of the same chain.
    chain: Chain | None = None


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
        """The parts of a split launch are named once."""
        launches = dict.fromkeys((call.text.name, call.buffers) for call in self.calls)
        return self.host.name if self.host else "+".join(name for name, _ in launches)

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
    #: The caller's results that no buffer holds, by their positions. The outputs are their slabs.
    wholes: Mapping[int, Form]

    def __str__(self) -> str:
        legend, lines = Legend(), []
        for line in self._lines(legend):
            lines += [*(f"size {x}" for x in legend.new_definitions()), line]
        return "\n".join(lines)

    def _lines(self, legend: Legend) -> Iterator[str]:
        def declared(tensor: Tensor) -> str:
            return f"t{tensor.number}: {tensor.dtype}[{', '.join(map(legend.text, tensor.shape))}]"

        def launched(call: KernelCall) -> str:
            tensors = (f"{'w' if x in self.weights else 't'}{x}" for x in call.buffers)
            named = zip(call.text.arguments, call.arguments, strict=True)
            sizes = (f"{name}={legend.text(x)}" for name, x in named if not isinstance(x, int))
            operands = ", ".join([*tensors, *sizes])
            flush = "\n    flush" * call.follows_flush
            grid = f"{legend.text(call.groups)} groups{', chained' * bool(call.chain)}"
            return f"{flush}\n    {call.text.name}({operands}) in {grid}"

        yield from (f"guard {line}" for line in self.guards.lines(legend))
        yield from (f"input {declared(tensor)}" for tensor in self.inputs)
        for step in self.steps:
            work = (
                f"\n    {step.name} on the host"
                if step.host
                else "".join(map(launched, step.calls))
            )
            yield f"step {declared(step.result)}  # {', '.join(map(ascii, step.layers))}{work}"
        yield from (f"check t{tensor.number}: {message!r}" for tensor, message in self.checks)
        yield from (f"output {declared(tensor)}" for tensor in self.outputs)

"""What every family of kernels offers to the planner and the tuner."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint
from tilework.core.types import DType
from tilework.graph.fused import Fused
from tilework.graph.specialization import specialized_step
from tilework.graph.value import Value


class Choice(Protocol):
    """A point in a family's parameter space: a named tuple of numbers and words."""

    _field_defaults: ClassVar[dict[str, Any]]

    @property
    def group_size(self) -> int: ...

    def __iter__(self) -> Iterator[object]: ...

    def _asdict(self) -> dict[str, Any]: ...


class Family(ABC):
    """The ways to compute one fused step on one kind of device."""

    def __init__(
        self, step: Fused, capabilities: Capabilities, constants: Sequence[Value] = ()
    ) -> None:
        """`constants` are those of a larger step, whose launches all bind one buffer of them."""
        self.step = step
        self.capabilities = capabilities
        self.constants = constants

    @cached_property
    def concrete(self) -> Self:
        """The family at the present sizes. Costs come from it, so that they make no guards."""
        step = specialized_step(self.step, hint)
        return self if step is self.step else type(self)(step, self.capabilities, self.constants)

    @abstractmethod
    def space(self) -> Iterator[Any]:
        """Every choice that is legal for this step and device."""

    @abstractmethod
    def cost(self, choice: Any) -> float:
        """A rough guess at a choice's time, in any unit. It is never negative."""

    @abstractmethod
    def unrolled(self, choice: Any) -> tuple[int, ...]:
        """Orders choices by their code: the copies of the step's operators, and then their lanes.

        `kernels/bound.py` goes down this order when a choice generates too much.
        """

    @abstractmethod
    def build(self, choice: Any) -> Value:
        """The launches that compute the step from its parameters, as a graph of `Kernel`s."""

    def choices(self) -> list[Choice]:
        """The space, most promising first."""
        return sorted(dict.fromkeys(self.space()), key=self.concrete.cost)

    def default(self) -> Choice:
        return min(self.space(), key=self.concrete.cost)

    def build_default(self) -> Value:
        return self.build(self.default())


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def powers_of_two(lowest: int, highest: int) -> list[int]:
    return [1 << bits for bits in range(highest.bit_length()) if 1 << bits >= lowest]


def per_word(dtype: DType) -> int:
    """The fewest elements that one work-item may write."""
    return max(4 // dtype.itemsize, 1)


def type_tag(dtype: DType) -> str:
    """A type as kernel names spell it, such as f16 or u8."""
    return f"{dtype.kind}{8 * dtype.itemsize}"

"""What every family of kernels offers to the planner and the tuner."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import Symbolic, hint
from tilework.core.types import DType
from tilework.graph.fused import Fused
from tilework.graph.specialization import specialized_step
from tilework.graph.value import Value, ancestry
from tilework.kernels.chaining import MOST_ROUNDS, most_rounds
from tilework.kernels.codegen.launch import Kernel
from tilework.kernels.work import with_work

#: On the cost of a choice that is legal, but should come after all that suit the step.
LAST_RESORT = 1e9
# An open size is taken to range this far to each side of its present value, and up to the usual.
_SPREAD, _USUAL_SIZE = 16, 1024
# A schedule is chosen for open sizes that may grow this many times, and at least to the usual.
_GROWTH = 64
_RIVALS = 12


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

    def is_for_tuner(self, choice: Any) -> bool:
        """Whether a choice is taken only once measured, and never in another's place."""
        return bool(getattr(choice, "images", 0))

    @property
    def image_counts(self) -> range:
        """For a choice's `images`: none, the first operand, or both. They all cost the same."""
        return range(3 if self.capabilities.max_texels else 1)

    def expected_cost(self, choice: Any) -> float:
        """The cost over the sizes that a plan is likely to meet. It makes no guards."""
        return self.concrete.cost(choice)

    def choices(self) -> list[Choice]:
        """The space, most promising first."""
        return sorted(dict.fromkeys(self.space()), key=self.expected_cost)

    def default(self) -> Choice:
        choices = [x for x in self.space() if not self.is_for_tuner(x)]
        best = min(choices, key=self.expected_cost)
        return self._in_fewer_rounds(best, choices) if self.most_rounds else best

    @cached_property
    def most_rounds(self) -> int:
        """As for a link of a chain. It is 0 unless the step's launches are likely to be links."""
        rounds = most_rounds(self.step, self.capabilities)
        return rounds if rounds and self.concrete is self else 0

    def _in_fewer_rounds(self, best: Choice, choices: Sequence[Choice]) -> Choice:
        """A chain's groups take turns on a compute unit, where a launch's would overlap."""
        units, dearest = self.capabilities.compute_units, 3 * self.cost(best) + 2
        if not units < self._groups(best) <= 2 * MOST_ROUNDS * units:
            return best
        fewest = self.most_rounds + 1
        for rival in sorted(choices, key=self.cost)[:_RIVALS]:
            if fewest == 1 or self.cost(rival) > dearest:
                break
            if units // 3 < (groups := self._groups(rival)) <= (fewest - 1) * units:
                best, fewest = rival, ceil_div(groups, units)
        return best

    def _groups(self, choice: Choice) -> int:
        """Of the widest launch. A step that merges partial results has theirs among its nodes."""
        given = set(self.step.nodes)
        nodes = ancestry([self.build(choice)], lambda x: x.is_constant or x in given)
        kernels = (x.op for x in nodes if x not in given)
        return max((x.groups for x in kernels if isinstance(x, Kernel)), default=0)

    def build_default(self) -> Value:
        return with_work(self.build(self.default()), self.step, self.capabilities)


def likely_sizes(*sizes: Any) -> list[tuple[int, ...]]:
    """The distinct ones of: the present sizes, much smaller ones and, last, much larger ones."""

    def likely(size: Any) -> tuple[int, ...]:
        if not isinstance(size, Symbolic):
            return (size,) * 3
        lowest, highest = size.scope.interval(size.expression)
        larger = max(size.hint * _SPREAD, _USUAL_SIZE)
        return size.hint, max(size.hint // _SPREAD, lowest, 1), min(larger, highest)

    return list(dict.fromkeys(zip(*map(likely, sizes), strict=True)))


def geometric_mean(costs: Iterable[Any]) -> Any:
    """Of a choice's costs at several sizes, so that the largest does not decide alone."""
    first, *others = costs
    return math.prod(others, start=1.0 * first) ** (1 / (1 + len(others))) if others else first


def spill_factor(registers: int, device: Capabilities) -> float:
    """On the cost of a choice that needs so many. If all spill, the one that needs least wins."""
    return 1 if registers <= device.registers else 1e4 * (registers / device.registers) ** 4


def upper_bound(size: Any, usual: int) -> int:
    """A number that `size` never exceeds. An open size is guarded by `usual`, or by far more."""
    if not isinstance(size, Symbolic):
        return size
    while size.hint > usual:
        usual *= 4
    size.scope.assume(usual - size.expression, ">=")
    return min(usual, size.scope.interval(size.expression)[1])


def grown(size: Any) -> int:
    """The most that a schedule should expect of a size. It makes no guard."""
    if not isinstance(size, Symbolic):
        return size
    return min(max(size.hint * _GROWTH, _USUAL_SIZE), size.scope.interval(size.expression)[1])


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

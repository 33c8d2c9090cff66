"""The short path for a call that is like the one before it, which most calls are."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tilework.core.types import is_plain
from tilework.runtime.bound_plan import NotFiniteError
from tilework.runtime.executable import Executable
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import Data, Resident

if TYPE_CHECKING:
    from tilework.runtime.stages import Call

_MOST_ASKED_BYTES = 64 << 10


class Repeat(NamedTuple):
    """A call that ran one plan on its inputs as they were, after questions to the host alone."""

    inputs: list[str]
    forms: list[object]
    #: The inputs that the questions read, by position. The same bytes get the same answers.
    asked: list[tuple[int, bytes]]
    wide: frozenset[str]
    runner: Executable | ReferencePlan
    sizes: list[int]
    outputs: tuple[Hashable, ...]

    @staticmethod
    def of(call: Call) -> Repeat | None:
        last, data, asked = call.last, call.data, {}
        if not (last and last.names) or last.work.growth or call.carried:
            return None
        for question in call.questions:
            if question.loop or not isinstance(plan := question.work.runner, ReferencePlan):
                return None
            for position in plan.read:
                x = data[position]
                if isinstance(x, Resident) or x.nbytes > _MOST_ASKED_BYTES:
                    return None
                asked[position] = x.tobytes()
        known = [*call.inputs], [*map(_description, data)], [*asked.items()]
        return Repeat(*known, call.wide, last.work.runner, call.sizes, last.names)

    def suits(self, data: Iterable[Data]) -> bool:
        return [*map(_description, data)] == self.forms

    def takes(self, arrays: Sequence[Any]) -> bool:
        """Whether they suit it, and are arrays that need no conversion."""
        return all(map(is_plain, arrays)) and [(x.shape, x.dtype) for x in arrays] == self.forms

    def run(self, data: Sequence[Data], resident: bool) -> list[Data] | None:
        """For inputs that suit it. Gives `None` if they need the long path after all."""
        for position, content in self.asked:
            x = data[position]
            if not isinstance(x, np.ndarray) or x.tobytes() != content:
                return None
        runner = self.runner
        if isinstance(runner, Executable) and not runner.workspace.is_intact:
            return None
        try:
            return runner.run(data, self.sizes, resident)
        except NotFiniteError:
            return None


def _description(x: Data) -> object:
    """Equal for inputs that one run of a plan takes alike. A cache's prefix is copied first."""
    if isinstance(x, Resident):
        return x.form if type(x) is Resident else object()
    return x.shape, x.dtype

"""A call as a chain of plans, cut wherever its trace asks for a value that depends on the data.

Each stage but the last answers a question, and the answer chooses the next stage. What a later
stage needs of an earlier one's work is carried over on the device, and is not done again.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from itertools import accumulate

from tilework.core.spec import Form
from tilework.core.types import Array
from tilework.runtime.plan import Plan
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import Data, form_of, on_host

_MOST_KEPT, _FEWEST_KEPT, _KEPT_COURSES = 64, 12, 3
#: A step holds about 12 kB of the host's memory.
_KEPT_STEPS = 2400

#: Names a value in every trace that has had the same answers: its place in order, and its form.
Label = tuple[int, Form]


@dataclass(frozen=True)
class Stage:
    plan: Plan | ReferencePlan
    #: The carried values that follow the call's inputs.
    takes: tuple[Label, ...]
    #: The carried values that follow a question's answer.
    gives: tuple[Label, ...] = ()
    #: The last stage has the names of the outputs.
    names: tuple[str, ...] | None = None


class Stages:
    """The stages that were used last, by the inputs' forms and the answers so far."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, Stage] = OrderedDict()

    def get(self, key: Hashable) -> Stage | None:
        if (stage := self._entries.get(key)) is not None:
            self._entries.move_to_end(key)
        return stage

    def __setitem__(self, key: Hashable, stage: Stage) -> None:
        self._entries[key] = stage
        self._entries.move_to_end(key)

    def trim(self, course: Course) -> None:
        """However many questions a call has, there is room for a few such calls."""
        room = _KEPT_COURSES * len(course.questions)
        plans = (stage.plan for stage in reversed(self._entries.values()))
        totals = accumulate(len(plan.steps) if isinstance(plan, Plan) else 1 for plan in plans)
        affordable = sum(total <= _KEPT_STEPS for total in totals)
        while len(self._entries) > min(max(affordable, _FEWEST_KEPT), _MOST_KEPT) + room:
            self._entries.popitem(last=False)


@dataclass
class Course:
    """How far one call has come. `key` names its next stage."""

    data: list[Data]
    key: tuple[Hashable, ...]
    carried: dict[Label, Data] = field(default_factory=dict)
    #: Those that have run, by their keys.
    questions: dict[Hashable, Stage] = field(default_factory=dict)

    @staticmethod
    def start(inputs: Mapping[str, Data], wide: frozenset[str]) -> Course:
        forms = map(form_of, inputs.values())
        return Course(list(inputs.values()), (wide, tuple(inputs), *forms))

    def suits(self, stage: Stage) -> bool:
        """An earlier stage that was forgotten and made again may give less than it did."""
        return all(label in self.carried for label in stage.takes)

    def inputs_of(self, stage: Stage) -> list[Data]:
        return self.data + [self.carried[label] for label in stage.takes]

    def device_runs(self, last: Stage) -> list[tuple[Plan, list[Data]]]:
        """The plans that the call runs on the device, each with its inputs."""
        stages = [*self.questions.values(), last]
        return [(x.plan, self.inputs_of(x)) for x in stages if isinstance(x.plan, Plan)]

    def advance(self, question: Stage) -> Array:
        answer = self.answer(self.key, question)
        self.key += (answer.tobytes(),)
        return answer

    def answer(self, key: Hashable, question: Stage) -> Array:
        self.questions[key] = question
        answer, *rest = question.plan.run(self.inputs_of(question), bool(question.gives))
        self.carried.update(zip(question.gives, rest, strict=True))
        return on_host(answer)

"""A call as a chain of plans, cut wherever its trace asks for a value that depends on the data.

Each stage but the last answers a question. An answer that is a size becomes a further symbol; any
other chooses the next stage. What a later stage needs of an earlier one's work is carried over on
the device, and is not done again. A loop ends a stage too: that stage gives the loop's operands,
and the sizes of the loop's results are its answer.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any, NamedTuple

from tilework.core.guards import Guards
from tilework.core.spec import Form
from tilework.core.types import Array
from tilework.graph.loops import Loop
from tilework.runtime.executable import Executable
from tilework.runtime.growth import Claim, Feedback, Growth, Prefix
from tilework.runtime.loops import Trips
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.repeats import Repeat
from tilework.runtime.resident import Data, form_of, on_host
from tilework.runtime.routines import Routine

_MOST_KEPT, _FEWEST_KEPT, _KEPT_CALLS = 64, 12, 3
#: A step holds about 12 kB of the host's memory.
_KEPT_STEPS = 2400

Names = tuple[Hashable, ...]


class Work(NamedTuple):
    """What a stage runs."""

    guards: Guards
    runner: Executable | ReferencePlan
    routines: list[Routine]
    #: The carried values that follow the call's inputs, by their places in the trace.
    takes: tuple[int, ...] = ()
    #: The carried values that follow a question's answer.
    gives: tuple[int, ...] = ()
    #: Computes a loop's counters on the host. They go among the runner's results at these places.
    counters: tuple[ReferencePlan, tuple[int, ...]] | None = None
    growth: Growth | None = None

    @property
    def is_on_device(self) -> bool:
        """Or would be, where a device has a stand-in."""
        return type(self.runner) is not ReferencePlan


@dataclass(eq=False)
class Stage:
    work: Work
    #: The inputs' axes that its trace left open. With `None`, no answer was left open either.
    open_axes: frozenset[int] | None
    #: The last stage has the names of the outputs.
    names: Names | None = None
    asks_sizes: bool = False
    #: The loop that follows it, and the place in the trace of that loop's first result.
    loop: tuple[Loop, int] | None = None
    #: Stands for it in the keys of the stages after it, which must not keep it alive.
    token: object = field(default_factory=object)


class Stages:
    """The stages that were used last. Those of one key differ in their guards.

    One thread at a time changes them, while any may look one up.
    """

    def __init__(self) -> None:
        self._by_key: dict[Hashable, list[Stage]] = {}
        self._keys: OrderedDict[Stage, Hashable] = OrderedDict()
        self._latest: object = None
        #: The latest call, if the next can simply do as it did.
        self.repeat: Repeat | None = None

    def next_for(self, call: Call) -> Stage | None:
        """The first whose guards hold, and that suits the call's tensors."""
        for stage in self._by_key.get(call.key, ()):
            work = stage.work
            if work.guards.hold(call.sizes) and call.suits(work):
                if self._latest is not stage.token:
                    self._touch(stage)
                return stage
        return None

    def add(self, key: Hashable, stage: Stage) -> None:
        """One that leaves nothing open comes first: it was made because the others failed."""
        self._keys[stage], self._latest, self.repeat = key, None, None
        others = self._by_key.get(key, [])
        self._by_key[key] = [stage, *others] if stage.open_axes is None else [*others, stage]

    def replanned(self, old: Stage, work: Work) -> Stage:
        """Takes the place of `old`, which the calls that have found it go on with."""
        new = replace(old, work=work)
        if (key := self._keys.get(old)) is not None:
            self._keys[new], self._latest, self.repeat = key, None, None
            self._by_key[key] = [new if x is old else x for x in self._by_key.get(key, ())]
            del self._keys[old]
        return new

    def _touch(self, stage: Stage) -> None:
        self._latest, self.repeat = stage.token, None
        # Another thread may have dropped it.
        with suppress(KeyError):
            self._keys.move_to_end(stage)

    def trim(self, call: Call) -> None:
        """However many questions a call has, there is room for a few such calls."""
        oldest_first = list(self._keys)
        runners = (stage.work.runner for stage in reversed(oldest_first))
        totals = accumulate(len(x.plan.steps) if isinstance(x, Executable) else 1 for x in runners)
        affordable = sum(total <= _KEPT_STEPS for total in totals)
        used = len(call.questions) + len(call.trips.runs)
        most = min(max(affordable, _FEWEST_KEPT), _MOST_KEPT) + _KEPT_CALLS * used
        for oldest in oldest_first[: max(len(oldest_first) - most, 0)]:
            key = self._keys[oldest]
            self._by_key[key] = [x for x in self._by_key.get(key, ()) if x is not oldest]
            if not self._by_key[key]:
                del self._by_key[key]
            del self._keys[oldest]


class Run(NamedTuple):
    """One stage of a call, with all that it takes."""

    work: Work
    inputs: list[Data]
    sizes: list[int]
    #: How often the call runs it: a loop's body runs once for each trip.
    times: int = 1
    claims: Sequence[Claim] = ()

    def results(self, resident: bool, **options: Any) -> list[Data]:
        results = self.work.runner.run(self.inputs, self.sizes, resident, **options)
        if self.work.counters:
            plan, places = self.work.counters
            for place, array in zip(places, plan.run(self.inputs, self.sizes, False), strict=True):
                results.insert(place, array)
        for claim in self.claims:
            result = claim.result(results[claim.outputs[0]])
            for position in claim.outputs:
                results[position] = result
        return results

    @property
    def executable(self) -> Executable:
        assert isinstance(self.work.runner, Executable)
        return self.work.runner


class Call:
    """How far one call has come."""

    def __init__(
        self,
        inputs: Mapping[str, Data],
        wide: frozenset[str],
        trips: Trips,
        feedback: Feedback | None,
        loop: Loop | None = None,
    ) -> None:
        """The results of the `wide` layers stay in float32. With a `loop`, it is a trip of that."""
        self.inputs, self.wide, self.trips, self.loop = inputs, wide, trips, loop
        self.feedback = feedback
        self.data = list(inputs.values())
        forms = list(map(form_of, self.data))
        #: The value of each symbol: the inputs' axes, and then the answers that were sizes.
        self.sizes = [size for form in forms for size in form.shape]
        self.kind = (tuple(inputs), *[(len(shape), dtype) for shape, dtype in forms])
        #: That of its next stage.
        self.key: Hashable = (loop or wide, self.kind)
        self.carried: dict[int, Data] = {}
        self.questions: list[Stage] = []
        self.last: Stage | None = None
        self._claimed: Run | None = None

    def restarted(self) -> Call:
        trips = self.trips if self.loop else Trips(self.trips.device, self.trips.find)
        return Call(self.inputs, self.wide, trips, self.feedback, self.loop)

    def suits(self, work: Work) -> bool:
        """Whether it has the carried values, and feeds back the caches that `work` expects."""
        if growth := work.growth:
            fed_back = (
                self.feedback.positions(growth.candidates, self.data) if self.feedback else ()
            )
            if fed_back != growth.fed_back:
                return False
        return all(x in self.carried for x in work.takes)

    def run_of(self, stage: Stage | None = None) -> Run:
        """By default, that of the last stage."""
        stage = stage or self.last
        assert stage
        work = stage.work
        inputs = self.data + [self.carried[label] for label in work.takes]
        run = Run(work, inputs, self.sizes[: len(work.guards.ranges)])
        if work.growth and work.growth.caches:
            assert self.feedback
            if self._claimed:
                return self._claimed
            claims = work.growth.claims(inputs, run.sizes, self.feedback.copier)
            run = run._replace(claims=claims)
        if work.is_on_device:
            for position, x in enumerate(inputs):
                if type(x) is Prefix and work.runner.reads_input(position):
                    inputs[position] = x.dense
        self._claimed = run if run.claims else self._claimed
        return run

    def device_runs(self) -> list[Run]:
        trips = (run._replace(times=self.trips.times[x]) for x, run in self.trips.runs.items())
        runs = [*map(self.run_of, self.questions), *trips, self.run_of()]
        return [run for run in runs if isinstance(run.work.runner, Executable)]

    def named(self, results: list[Data]) -> dict[Hashable, Data]:
        assert self.last and self.last.names is not None
        return dict(zip(self.last.names, results, strict=True))

    def advance(self, question: Stage) -> Array:
        answer = on_host(self.answers(question)[0])
        self.questions.append(question)
        if question.asks_sizes:
            self.sizes += answer.ravel().tolist()
        self.key = question.token, None if question.asks_sizes else answer.tobytes()
        return answer

    def repeat(self, stage: Stage) -> list[Form]:
        """Runs a stage and the loop after it, and gives the forms of the loop's results."""
        assert stage.loop
        loop, first = stage.loop
        results = self.trips.run(loop, self.answers(stage))
        self.questions.append(stage)
        self.carried.update(enumerate((data for data, _ in results), first))
        forms = [form for _, form in results]
        self.sizes += [size for form in forms for size in form.shape]
        self.key = stage.token, *[(len(shape), dtype) for shape, dtype in forms]
        return forms

    def answers(self, stage: Stage) -> list[Data]:
        gives = stage.work.gives
        results = self.run_of(stage).results(resident=bool(gives or stage.loop))
        count = len(results) - len(gives)
        self.carried.update(zip(gives, results[count:], strict=True))
        return results[:count]

"""The search for one kernel: which candidate comes next, and which has won so far."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial

import numpy as np

from tilework.core.errors import DeviceError
from tilework.graph.value import apply
from tilework.kernels.family import Choice, Family
from tilework.kernels.work import operations
from tilework.runtime.chains import as_if_chained
from tilework.runtime.choices import store_choice
from tilework.runtime.executable import Executable
from tilework.runtime.resident import Resident
from tilework.runtime.routines import Routine
from tilework.runtime.tuning.bench import Bench

# Timings are noisy, so a candidate must win clearly.
_MARGIN = 0.985
_REFERENCE_OPERATIONS = 1 << 31
_REFERENCE_BYTES = 1 << 26
_EXTREMA = ("max", "min", "argmax", "argmin")


@dataclass
class _Trial:
    inputs: list[Resident]
    expected: Resident
    is_refereed: bool = False


class Subject:
    """Stands for `count` steps of a plan that have one key."""

    def __init__(
        self, family: Family, current: Choice, count: int, limit: int | None, *, may_chain: bool
    ) -> None:
        self.family, self.count, self._may_chain = family, count, may_chain
        self.step = apply(self.family.step, *self.family.step.parameters)
        self.best = current
        self.seconds = self.seconds_before = math.inf
        self.tried = self.discarded = 0
        self._guesses = {x: math.log(self.family.cost(x) + 1) for x in self.family.choices()}
        self._untried = [choice for choice in self._guesses if choice != self.best]
        self.left = len(self._untried) if limit is None else min(limit, len(self._untried))
        self._surprises: dict[Choice, float] = {}
        self._trials: list[_Trial] = []
        self._is_champion_wrong = False
        self._champion: Executable | None = None

    def routine(self, choice: Choice) -> Routine:
        routine = Routine(self.step, self.family, choice)
        if routine.choice != choice:
            # It was too much code, and so is whatever unrolls as far.
            unrolled = self.family.unrolled
            self._untried = [x for x in self._untried if unrolled(x) < unrolled(choice)]
            self.left = min(self.left, len(self._untried))
        routine = routine.concluding()
        return as_if_chained(routine) if self._may_chain else routine

    def next_candidate(self) -> Choice:
        """The best guess, corrected by how each parameter's values have fared against theirs."""
        lessons: dict[tuple[int, object], list[float]] = defaultdict(list)
        usual = float(np.mean(list(self._surprises.values()))) if self._surprises else 0.0
        for choice, surprise in self._surprises.items():
            for field in enumerate(choice):
                lessons[field].append(surprise - usual)
        effects = {field: sum(found) / (len(found) + 2) for field, found in lessons.items()}

        def promise(choice: Choice) -> float:
            # A value that has not been tried gets the benefit of the doubt.
            correction = sum(effects.get(field, -0.1) for field in enumerate(choice))
            return self._guesses[choice] + 0.5 * correction

        choice = min(self._untried, key=promise)
        self._untried.remove(choice)
        self.left -= 1
        return choice

    def start(self, bench: Bench, routine: Routine) -> None:
        """Measures the current choice, or the one in its place. The candidates must match it."""
        self.best = routine.choice
        self._untried = [x for x in self._untried if x != self.best]
        self.left = min(self.left, len(self._untried))
        inputs = [bench.operand(x.form, i) for i, x in enumerate(self.step.inputs)]
        self._champion = bench.bound(routine)
        self._trials = [_Trial(inputs, bench.empty(self.step.form))]
        (self.seconds,) = bench.seconds([self._champion], inputs, self._trials[0].expected)
        for spacing in self._nan_spacings():
            tied = [
                bench.tied_operand(x.form, spacing) if x.form.dtype.kind == "f" else x
                for x in inputs
            ]
            self._trials.append(_Trial(tied, bench.empty(self.step.form)))
            bench.run(self._champion, tied, self._trials[-1].expected)
        self.seconds_before = self.seconds
        self._surprises[self.best] = math.log(self.seconds) - self._guesses[self.best]

    def _nan_spacings(self) -> tuple[int, ...]:
        """Random floats have no ties and no NaNs, so an extremum is tried on each as well."""
        for anchor in self.family.step.anchors:
            if anchor.op.name in _EXTREMA and anchor.inputs[0].dtype.kind == "f":
                return 0, anchor.inputs[0].size // anchor.size
        return ()

    def examine(self, bench: Bench, routine: Routine | None) -> None:
        """Times a candidate, and checks it if it would win. `None` is one that did not build."""
        self.tried += 1
        try:
            if routine is None or not self._passes(bench, routine):
                self.discarded += 1
        except DeviceError:
            self.discarded += 1

    def _passes(self, bench: Bench, routine: Routine) -> bool:
        assert self._champion is not None
        plan, result = bench.bound(routine), bench.empty(self.step.form)
        inputs, seconds = self._trials[0].inputs, 0.0
        # Among many noisy timings some win by luck, so a win must be repeated.
        for _ in range(2):
            if seconds < _MARGIN * self.seconds:
                challenger, champion = bench.seconds([plan, self._champion], inputs, result)
                seconds = max(seconds, self.seconds * challenger / champion)
        self._surprises[routine.choice] = math.log(seconds) - self._guesses[routine.choice]
        if seconds < _MARGIN * self.seconds or self._is_champion_wrong:
            if not all(self._is_right(bench, plan, trial, result) for trial in self._trials):
                return False
            self.best, self.seconds, self._champion = routine.choice, seconds, plan
            self._is_champion_wrong = False
            store_choice(plan.driver, self.family.step, self.best)
        return True

    def _is_right(self, bench: Bench, plan: Executable, trial: _Trial, result: Resident) -> bool:
        bench.run(plan, trial.inputs, result)
        agree = partial(bench.agree, as_floats=self.family.step.holds_float_bits)
        if agree(result, trial.expected):
            return True
        nbytes = sum(value.form.nbytes for value in (self.step, *self.step.inputs))
        too_slow = nbytes > _REFERENCE_BYTES or operations(self.family.step) > _REFERENCE_OPERATIONS
        if trial.is_refereed or too_slow:
            return False
        # Either may be the wrong one, so NumPy decides.
        want = self.family.step.reference(*(tensor.download() for tensor in trial.inputs))
        truth = Resident.upload(np.array(want, order="C"), result.device)
        self._is_champion_wrong |= not agree(trial.expected, truth)
        trial.expected, trial.is_refereed = truth, True
        return agree(result, truth)

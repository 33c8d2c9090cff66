"""Under `precision="fp16"`, the data decide which tensors halves cannot hold.

A run whose alarm goes off is repeated with nothing narrowed, to measure each tensor. Those out of
a half's range stay in float32 from then on, and the run is made again.
"""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Driver
from tilework.core.errors import InputError
from tilework.core.types import FLOAT16, Array
from tilework.graph.passes.halves import EVERY_LAYER, LARGEST_HALF, layer_of
from tilework.runtime.binding import SMALL_BYTES
from tilework.runtime.bound_plan import NotFiniteError
from tilework.runtime.executable import Executable
from tilework.runtime.inspection import each_step
from tilework.runtime.plan import Step
from tilework.runtime.resident import Data, Resident, check_inputs, on_host
from tilework.runtime.stages import Call, Run

# A tensor is widened a little before it must be, so that the next input does not cost this again.
_LARGEST_KEPT, _SMALLEST_KEPT = LARGEST_HALF / 2, 2.0**-13
_SAMPLED_ELEMENTS = 1024
_CALIBRATIONS = 3

Inputs = Mapping[str, Data]
#: A call that has come to its last stage, with these layers widened.
Find = Callable[[Inputs, frozenset[str]], Call]
Results = dict[Hashable, Data]


class SpoiledError(InputError):
    """A tensor is wrong because a half overflowed. The same call will now get further."""


class _Range(NamedTuple):
    #: The largest finite magnitude.
    peak: float
    is_finite: bool

    def leaves(self, highest: float) -> bool:
        return self.peak > highest or 0 < self.peak < _SMALLEST_KEPT


class Widening:
    """What one model has learnt. It outlasts the model's plans."""

    def __init__(self) -> None:
        self.layers: frozenset[str] = frozenset()
        # Zeros, as a warm-up may pass, show nothing, so a few first calls may be looked at.
        self._calibrations = _CALIBRATIONS

    @property
    def is_calibrated(self) -> bool:
        return not self._calibrations

    def run(self, find: Find, inputs: Inputs, resident: bool, waits: bool) -> Results:
        """Unless it waits for the device, its results raise when read if they prove wrong."""
        if self._calibrations:
            self._calibrate(find, inputs)
        elif resident and not waits:
            layers = self.layers
            call = find(inputs, layers)
            run = call.run_of()
            if run.executable.is_watched and not run.executable.waits:
                # The caller may change its arrays before they are examined.
                kept = {name: _kept(item, run.executable.driver) for name, item in inputs.items()}
                for position, item in enumerate(kept.values()):
                    if not isinstance(run.inputs[position], Resident):
                        run.inputs[position] = item
                return call.named(run.results(True, examine=_Examination(self, find, kept, layers)))
        return self.repair(find, inputs, self.layers, resident)[0]

    def repair(
        self, find: Find, inputs: Inputs, layers: frozenset[str], resident: bool
    ) -> tuple[Results, str | None]:
        """The right results, and the first layer that spoils them if just `layers` are wide."""
        ranges: dict[str, _Range] = {}
        culprits: list[str] = []
        while True:
            call = find(inputs, layers)
            run = call.run_of()
            try:
                return call.named(run.results(resident)), next(iter(culprits), None)
            except NotFiniteError:
                check_inputs(run.inputs)
            ranges = ranges or _survey(find(inputs, EVERY_LAYER).run_of())
            watched = [step for step in run.executable.plan.steps if step.is_watched]
            more = _out_of_range(watched, ranges, _LARGEST_KEPT)
            culprits += _out_of_range(watched, ranges, LARGEST_HALF) or more
            if not more and any(_has_nan(on_host(item)) for item in inputs.values()):
                results = run.results(resident, heeds_alarm=False)
                return call.named(results), next(iter(culprits), None)
            # What is not finite in float32 either, such as a mask, need not be watched.
            names = [layer_of(step.layers) for step in watched]
            more = more or [name for name in names if name in ranges and not ranges[name].is_finite]
            if not more:
                # No one tensor is to blame: rounding has led to a NaN, or a copy has overflowed.
                more = names
                culprits += names
            layers |= set(more)
            self.layers |= set(more)

    def _calibrate(self, find: Find, inputs: Inputs) -> None:
        """No alarm tells of a tensor whose elements are all too small, so the first call looks."""
        if not any(on_host(item).any() for item in inputs.values()):
            self._calibrations = max(self._calibrations - 1, 0)
            return
        faint = list(filter(None, each_step(find(inputs, self.layers).run_of(), _faint)))
        if faint:
            ranges = _survey(find(inputs, EVERY_LAYER).run_of())
            self.layers |= set(_out_of_range(faint, ranges, _LARGEST_KEPT))
        self._calibrations = 0


@dataclass
class _Examination:
    """Whether a run that did not wait was spoiled, once some run near it has raised the alarm."""

    widening: Widening
    find: Find
    inputs: Inputs
    layers: frozenset[str]
    culprit: str | None = None

    def __call__(self) -> None:
        if self.culprit is None:
            self.culprit = self.widening.repair(self.find, self.inputs, self.layers, True)[1]
        if self.culprit is not None:
            self.inputs = {}
            raise SpoiledError(
                f'under precision="fp16", the layer {self.culprit!r} left the range of halves and '
                "spoiled this tensor. That layer stays in float32 from now on: call the model again"
            )


def _kept(item: Data, driver: Driver) -> Data:
    if isinstance(item, Resident):
        return item
    return item.copy() if item.nbytes <= SMALL_BYTES else Resident.upload(item, driver)


def _out_of_range(steps: list[Step], ranges: dict[str, _Range], highest: float) -> list[str]:
    """The layers of those steps that were narrowed, and should not have been."""
    names = (layer_of(step.layers) for step in steps if step.result.dtype == FLOAT16)
    return [name for name in names if name in ranges and ranges[name].leaves(highest)]


def _survey(run: Run) -> dict[str, _Range]:
    """The range of each layer's float32 tensors, in a plan that narrows none."""

    def measure(executable: Executable, step: Step) -> tuple[str, _Range] | None:
        dtype = step.result.dtype
        if dtype.kind != "f":
            return None
        sizes = np.abs(executable.read(step.result))
        finite = np.isfinite(sizes)
        peak = 0.0 if dtype == FLOAT16 else float(sizes.max(initial=0, where=finite))
        return layer_of(step.layers), _Range(peak, bool(finite.all()))

    ranges: dict[str, _Range] = {}
    for name, found in filter(None, each_step(run, measure)):
        known = ranges.get(name, found)
        peak = known.peak if known.leaves(_LARGEST_KEPT) else found.peak
        ranges[name] = _Range(peak, known.is_finite and found.is_finite)
    return ranges


def _faint(executable: Executable, step: Step) -> Step | None:
    """A narrowed tensor with only tiny elements. Its first few nearly always show otherwise."""
    if step.result.dtype != FLOAT16 or not step.is_watched:
        return None
    size = executable.form(step.result).size
    for count in (min(size, _SAMPLED_ELEMENTS), size):
        halves = executable.read(step.result._replace(shape=(count,)))
        if not (np.abs(halves) < _SMALLEST_KEPT).all():
            return None
    return step


def _has_nan(array: Array) -> bool:
    return array.dtype.kind == "f" and bool(np.isnan(array).any())

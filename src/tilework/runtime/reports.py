"""What profiling, verifying and tuning tell the user."""

from dataclasses import dataclass


@dataclass(frozen=True)
class StepProfile:
    """One step of a plan. `device` is a device's id, or "host"."""

    layers: tuple[str, ...]
    kernel: str
    device: str
    seconds: float
    #: The least that the step must read and write, and its multiplications plus additions.
    bytes_moved: int
    operations: int


@dataclass(frozen=True)
class StepCheck:
    """One step against the reference, both given the inputs that the device computed."""

    layers: tuple[str, ...]
    kernel: str
    #: Relative for floats; the count of differing elements for integers.
    error: float
    ok: bool


@dataclass(frozen=True)
class Verification:
    steps: tuple[StepCheck, ...]

    @property
    def ok(self) -> bool:
        return all(step.ok for step in self.steps)

    @property
    def layer(self) -> str | None:
        """The first layer that differs, if any does."""
        return next(((*step.layers, step.kernel)[0] for step in self.steps if not step.ok), None)


@dataclass(frozen=True)
class Tuning:
    """What a search did, and the device time of the model's kernels before and after it."""

    kernels: int
    candidates: int
    discarded: int
    seconds_before: float
    seconds_after: float


@dataclass(frozen=True)
class Stats:
    """A model's totals since it was loaded."""

    plans: int
    #: Kernels that were compiled from source, and not found in a cache.
    compiles: int
    launches: int
    #: How often the host waited for the device.
    waits: int


@dataclass(frozen=True)
class MemoryUse:
    """Device memory, in bytes."""

    #: The block that the intermediates share, and any that are carried past a question.
    planned: int
    #: The most that the intermediates alive at any one launch add up to.
    largest_live_set: int
    #: The part of the intermediates that is passed between the launches of one step.
    scratch: int
    #: The packed constants of all the model's plans.
    weights: int

"""Shares a budget of time among the kernels of a call's plans."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

from tilework.runtime.choices import store_choice, tuning_key
from tilework.runtime.plan import Plan
from tilework.runtime.reports import Tuning
from tilework.runtime.routines import Routine, compile_routines
from tilework.runtime.tuning.bench import Bench
from tilework.runtime.tuning.subject import Subject

#: The most candidates that each mode tries for one kernel.
CANDIDATES = {"rapid": 24, "normal": 96, "exhaustive": None}

Progress = Callable[[float], None]


def search(plans: Sequence[Plan], mode: str, deadline: float, progress: Progress | None) -> Tuning:
    """Each winner is stored as soon as it is found. `deadline` is on the monotonic clock."""
    driver, bench, started = plans[0].driver, Bench(plans[0].workspace), time.monotonic()
    subjects = _subjects(plans, CANDIDATES[mode])

    def start() -> None:
        baselines = [subject.routine(subject.best) for subject in subjects]
        compile_routines(driver, baselines)
        for subject, routine in zip(subjects, baselines, strict=True):
            subject.start(bench, routine)

    def examine(batch: list[tuple[Subject, Routine]]) -> None:
        failures = compile_routines(driver, [routine for _, routine in batch])
        for (subject, routine), failure in zip(batch, failures, strict=True):
            if time.monotonic() < deadline:
                subject.examine(bench, None if failure else routine)

    driver.holding(start)
    total = sum(subject.left for subject in subjects)
    seconds_each = 0.0
    while (remaining := deadline - time.monotonic()) > 0 and any(x.left for x in subjects):
        begun = time.monotonic()
        room = min(2 * (os.cpu_count() or 1), remaining / (seconds_each or 1e-9))
        batch = _next_batch(subjects, max(int(room), 1))
        # The device is let go between batches, so that other threads can run.
        driver.holding(partial(examine, batch))
        seconds_each = (time.monotonic() - begun) / len(batch)
        if progress:
            by_count = 1 - sum(subject.left for subject in subjects) / total
            progress(min(max(by_count, (time.monotonic() - started) / (deadline - started)), 1.0))
    for subject in subjects:
        store_choice(driver, subject.family.step, subject.best)
    return Tuning(
        len(subjects),
        sum(subject.tried for subject in subjects),
        sum(subject.discarded for subject in subjects),
        sum(subject.seconds_before * subject.count for subject in subjects),
        sum(subject.seconds * subject.count for subject in subjects),
    )


def _subjects(plans: Sequence[Plan], limit: int | None) -> list[Subject]:
    alike: dict[str, list[Routine]] = defaultdict(list)
    for step in (step for plan in plans for step in plan.steps):
        if step.routine is not None:
            alike[tuning_key(step.routine.family.step)].append(step.routine)
    return [Subject(routines[0], len(routines), limit) for routines in alike.values()]


def _next_batch(subjects: list[Subject], size: int) -> list[tuple[Subject, Routine]]:
    """The kernels that take most of the time get most of the tries."""
    batch: list[tuple[Subject, Routine]] = []

    def claim(subject: Subject) -> float:
        tries = 2 + subject.tried + sum(other is subject for other, _ in batch)
        return subject.count * subject.seconds / math.pow(tries, 1.5)

    while len(batch) < size and (waiting := [subject for subject in subjects if subject.left]):
        subject = max(waiting, key=claim)
        batch.append((subject, subject.routine(subject.next_candidate())))
    return batch

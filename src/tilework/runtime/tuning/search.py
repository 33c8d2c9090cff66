"""Shares a budget of time among the kernels of a call's plans."""

import math
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from functools import partial

from tilework.graph.specialization import at_sizes, specialized_step
from tilework.kernels.catalogue import family_of
from tilework.kernels.family import Family
from tilework.runtime.choices import chosen, store_choice, tuning_key
from tilework.runtime.reports import Tuning
from tilework.runtime.routines import Routine, compile_routines, working_routines
from tilework.runtime.stages import Run
from tilework.runtime.tuning import CANDIDATES, Progress
from tilework.runtime.tuning.bench import Bench
from tilework.runtime.tuning.subject import Subject


def search(runs: Sequence[Run], mode: str, deadline: float, progress: Progress | None) -> Tuning:
    """Each winner is stored as soon as it is found. `deadline` is on the monotonic clock."""
    workspace, started = runs[0].executable.workspace, time.monotonic()
    driver, bench = workspace.driver, Bench(workspace)
    subjects = _subjects(runs, CANDIDATES[mode])

    def start() -> None:
        baselines = working_routines(driver, [x.routine(x.best) for x in subjects])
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


def _subjects(runs: Sequence[Run], limit: int | None) -> list[Subject]:
    """Each at the sizes of this call, which are those that its choice is stored under."""
    alike: dict[str, list[Family]] = defaultdict(list)
    linked = set()
    for run in runs:
        for routine in run.work.routines:
            step = specialized_step(routine.family.step, at_sizes(run.sizes))
            # It writes into its input, at places that random numbers cannot give.
            if not step.appends:
                alike[key := tuning_key(step)].append(family_of(step, routine.family.capabilities))
                # Open sizes keep most steps out of chains, however small they are now.
                if routine.family.most_rounds or any(call.chain for call in routine.calls):
                    linked.add(key)
    identity = runs[0].executable.driver.identity
    return [
        Subject(x[0], chosen(identity, x[0]), len(x), limit, may_chain=key in linked)
        for key, x in alike.items()
    ]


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

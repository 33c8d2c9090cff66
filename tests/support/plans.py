"""Counting the plans that a model makes."""

from contextlib import contextmanager
from unittest import mock

import numpy as np

from tilework.runtime import executor

_MOST_EDGES, _MOST_SIZES = 6, 30


@contextmanager
def counted_plans():
    """A list that grows by each plan that is made inside."""
    plans, original = [], executor.make_plan

    def counting(*arguments, **options):
        planned = original(*arguments, **options)
        plans.append(planned.plan)
        return planned

    with mock.patch.object(executor, "make_plan", counting):
        yield plans


def follow_guards(monkeypatch, check, sizes_at, first, most):
    """Checks the `first` values of a size, and then both sides of each guard below `most`.

    `sizes_at` gives a call's input sizes at a value. Each plan that is made on the way is followed.
    """
    waiting, make = [], executor.Executor._plan

    def noting(*arguments):
        work = make(*arguments)
        waiting.append(work.guards)
        return work

    monkeypatch.setattr(executor.Executor, "_plan", noting)
    for size in first:
        check(size)
    calls, done = [sizes_at(size) for size in range(most)], set(first)
    while waiting and len(done) < _MOST_SIZES:
        guards = waiting.pop()
        # One that is for a single size has no edge worth finding, and would lead to the next.
        if len(guards.ranges) == len(calls[0]) and sum(holds := list(map(guards.hold, calls))) > 1:
            # One about a remainder has edges all the way.
            edges = np.flatnonzero(np.diff(holds))[:_MOST_EDGES]
            for size in sorted({*edges.tolist(), *(edges + 1).tolist()} - done):
                done.add(size)
                check(size)

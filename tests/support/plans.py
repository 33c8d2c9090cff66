"""Counting the plans that a model makes."""

from contextlib import contextmanager
from unittest import mock

from tilework.runtime import executor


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

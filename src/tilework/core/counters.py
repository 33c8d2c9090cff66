"""Counts work for whoever asked for it, however deep in the runtime it is done."""

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from dataclasses import dataclass
from typing import Any, TypeVar

R = TypeVar("R")


@dataclass(slots=True)
class Counters:
    plans: int = 0
    compiles: int = 0
    launches: int = 0
    waits: int = 0

    def during(self, action: Callable[..., R], *arguments: Any) -> R:
        """Calls `action`, and counts what this thread does for it."""
        # In a copy of the context, no exception can leave the variable set.
        context = copy_context()
        context.run(_current.set, self)
        return context.run(action, *arguments)


# Nobody reads the default.
_current = ContextVar("counters", default=Counters())  # noqa: B039
current_counters = _current.get

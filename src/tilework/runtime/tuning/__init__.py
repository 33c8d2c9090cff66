"""Searching each kernel's parameter space on the user's device."""

from collections.abc import Callable

#: The most candidates that each mode tries for one kernel.
CANDIDATES = {"rapid": 24, "normal": 96, "exhaustive": None}

Progress = Callable[[float], None]

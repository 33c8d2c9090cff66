"""A caller's options for drawing tokens."""

import math
import os
from dataclasses import dataclass
from numbers import Integral, Real

from tilework.core.errors import InputError


@dataclass
class Sampling:
    temperature: float = 0
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None

    def __post_init__(self) -> None:
        temperature, top_p, seed = self.temperature, self.top_p, self.seed
        if not (isinstance(temperature, Real) and 0 <= temperature < math.inf):
            raise InputError(f"temperature must be a number from 0 up, not {temperature!r}")
        if top_p is not None and not (isinstance(top_p, Real) and 0 < top_p <= 1):
            raise InputError(f"top_p must be above 0 and at most 1, not {top_p!r}")
        check_count(self.top_k, "top_k", 1)
        if seed is not None and not isinstance(seed, Integral):
            raise InputError(f"seed must be an integer, not {seed!r}")
        self.entropy: int = int.from_bytes(os.urandom(8)) if seed is None else int(seed) % 2**64

    @property
    def is_greedy(self) -> bool:
        return not self.temperature or self.top_k == 1


def check_count(count: object, name: str, least: int) -> None:
    is_count = isinstance(count, Integral) and not isinstance(count, bool) and count >= least  # type: ignore[operator]
    if count is not None and not is_count:
        raise InputError(f"{name} must be an integer from {least} up, not {count!r}")

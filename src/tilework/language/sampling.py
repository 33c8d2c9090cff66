"""Draws a token from logits, on the device. The options are inputs, so they cost no plans."""

import math
import secrets
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from functools import cached_property
from numbers import Real

import numpy as np

from tilework.core.errors import InputError
from tilework.core.symbols import is_integer
from tilework.core.types import FLOAT32, INT32, UINT32, Array
from tilework.graph import build as g
from tilework.graph.build.random import Stream, gumbel
from tilework.graph.value import Value

_DIGIT_BITS, _KEY_BITS = 5, 30
_COLDEST, _HOTTEST = 1e-30, 1e30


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
        if seed is not None and not is_integer(seed):
            raise InputError(f"seed must be an integer, not {seed!r}")
        self._entropy: int = secrets.randbits(64) if seed is None else int(seed) % 2**64

    @cached_property
    def _counter(self) -> Array:
        return np.random.SeedSequence(self._entropy).generate_state(2, UINT32)

    @property
    def is_greedy(self) -> bool:
        return not self.temperature or self.top_k == 1

    def inputs(self, draw: int) -> dict[str, Array]:
        """What `trace_draw` takes beside the logits, for the token of this number."""
        numbers = {"coldness": 1 / min(max(self.temperature, _COLDEST), _HOTTEST)}
        if self.top_k is not None:
            numbers["top_k"] = min(self.top_k, 2**31)
        if self.top_p is not None and self.top_p < 1:
            numbers["top_p"] = self.top_p
        counter = self._counter + np.array([0, draw], UINT32)
        return {name: np.array(x, FLOAT32) for name, x in numbers.items()} | {"counter": counter}


def check_count(count: object, name: str, least: int) -> None:
    is_count = is_integer(count) and not isinstance(count, bool) and count >= least  # type: ignore[operator]
    if count is not None and not is_count:
        raise InputError(f"{name} must be an integer from {least} up, not {count!r}")


def trace_draw(inputs: Mapping[str, Value]) -> dict[Hashable, Value]:
    """Temperature, then top-k, then top-p. Tokens that tie with the last one kept are kept too."""
    logits = g.reshape(inputs["logits"], (inputs["logits"].size,))
    gaps = g.elementwise("abs", g.reduce("max", logits) - logits)
    # The bits of positive floats are in the floats' order.
    keys, scores = g.bitcast(gaps, INT32) >> (31 - _KEY_BITS), -gaps * inputs["coldness"]
    if "top_k" in inputs:
        scores = g.where(keys <= _bound(keys, 1.0, inputs["top_k"]), scores, -math.inf)
    if "top_p" in inputs:
        shares = g.elementwise("exp", scores)
        wanted = g.reduce("sum", shares) * inputs["top_p"]
        scores = g.where(keys <= _bound(keys, shares, wanted), scores, -math.inf)
    noisy = scores + gumbel(Stream(inputs["counter"], 0), scores.shape)
    return {"token": g.reshape(g.reduce("argmax", noisy), (1, 1))}


def _bound(keys: Value, amounts: Value | float, wanted: Value) -> Value:
    """The least key up to which the amounts add up to `wanted`, digit by digit, with no sort."""
    found = g.constant(0, INT32)
    for shift in reversed(range(0, _KEY_BITS, _DIGIT_BITS)):
        ends = g.constant((np.arange(1, 1 << _DIGIT_BITS) << shift)[:, None], INT32)
        totals = g.reduce("sum", g.convert(keys < found + ends, FLOAT32) * amounts, 1)
        found = found + (g.reduce("sum", totals < wanted) << shift)
    return found

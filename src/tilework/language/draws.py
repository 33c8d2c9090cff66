"""Draws a token from logits, on the device. The options are inputs, so they cost no plans."""

import math
from collections.abc import Hashable, Mapping

import numpy as np

from tilework.core.types import FLOAT32, INT32, UINT32, Array
from tilework.graph import build as g
from tilework.graph.build.random import Stream, gumbel
from tilework.graph.value import Value
from tilework.language.sampling import Sampling

_DIGIT_BITS, _KEY_BITS = 5, 30
_COLDEST, _HOTTEST = 1e-30, 1e30


def draw_inputs(sampling: Sampling, draw: int) -> dict[str, Array]:
    """What `trace_draw` takes beside the logits, for the token of this number."""
    numbers = {"coldness": 1 / min(max(sampling.temperature, _COLDEST), _HOTTEST)}
    if sampling.top_k is not None:
        numbers["top_k"] = min(sampling.top_k, 2**31)
    if sampling.top_p is not None and sampling.top_p < 1:
        numbers["top_p"] = sampling.top_p
    first = np.random.SeedSequence(sampling.entropy).generate_state(2, UINT32)
    counter = first + np.array([0, draw], UINT32)
    return {name: np.array(x, FLOAT32) for name, x in numbers.items()} | {"counter": counter}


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

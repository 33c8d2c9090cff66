"""The angles of rotary embedding, with a file's scaling."""

import math
from typing import NamedTuple

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import FLOAT32, INT32, INT64, UINT32, Array
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.gguf.reader import GGUFFile

# An angle counts in these, so that a whole turn fills a word.
_RADIANS = 2 * math.pi / 2**32
# In radians a token. Models stay near 1, and from here on a step's last digits would be lost.
_FASTEST = 2.0**20


class Rotary(NamedTuple):
    frequencies: Array
    #: YaRN also scales the queries and keys.
    gain: float
    #: A head's channels form a matrix, in which the two that turn together lie along this axis.
    axis: int

    def turns(self, start: int, count: int) -> Value:
        """For each token, two such matrices: the factors of each channel, and of its partner.

        A float's angle would lose its digits at late positions. An integer's wraps around exactly.
        """
        steps = np.rint(self.frequencies / _RADIANS).astype(INT64).astype(UINT32)
        positions = g.reshape(g.bitcast(g.iota(count, start), UINT32), (count, 1, 1, 1))
        # A cosine is the sine of a quarter turn more, and a negative sine that of half a turn more.
        quarters = np.expand_dims(np.array([[1, 1], [2, 0]], UINT32), -3 - self.axis)
        steps, quarters = np.broadcast_arrays(np.expand_dims(steps, self.axis), quarters)
        phases = positions * steps + (quarters << 30)
        angles = g.convert(g.bitcast(phases, INT32), FLOAT32) * _RADIANS
        return g.elementwise("sin", angles) * self.gain


def read_frequencies(
    file: GGUFFile, architecture: str, depth: int, divisors: Array | None
) -> tuple[Array, float]:
    """Those and the gain. Llama 3's scaling is a tensor of `divisors`, one for each frequency."""
    key = f"{architecture}.rope"
    if (turned := file.get(f"{key}.dimension_count", int, depth)) != depth or depth % 2:
        raise UnsupportedError(f"rotary embedding of {turned} of a head's {depth} channels")
    base, pairs = file.positive(f"{key}.freq_base", float, 10000.0), np.arange(depth // 2)
    frequencies = base ** (-2 * pairs / depth)
    if divisors is not None:
        if not (divisors > 0).all():
            raise ModelError(f"rope_freqs.weight in {file.name} must be positive")
        frequencies = frequencies / divisors
    scaling = file.get(f"{key}.scaling.type", str, "linear")
    if scaling not in ("none", "linear", "yarn"):
        raise UnsupportedError(f"the rotary scaling {scaling!r}")
    factor, gain = 1.0, file.positive(f"{key}.scaling.attn_factor", float, 1.0)
    for name in (f"{key}.scale_linear", f"{key}.scaling.factor"):
        if scaling != "none" and file.get(name, float, 0.0):
            factor = file.positive(name, float)
    if frequencies.max() / min(factor, 1) > _FASTEST:
        raise ModelError(f"the rotary frequencies of {file.name} are out of range")
    if scaling != "yarn":
        return frequencies / factor, gain
    trained = file.positive(f"{architecture}.context_length", int)
    trained = file.positive(f"{key}.scaling.original_context_length", int, trained)
    if base <= 1:
        raise ModelError(f"{key}.freq_base in {file.name} must be above 1, not {base}")

    def pair_that_turns(name: str, usually: float) -> float:
        times = file.positive(f"{key}.scaling.yarn_beta_{name}", float, usually)
        return depth * math.log(trained / (2 * math.pi * times), base) / 2

    # Pairs that turn often within the trained context keep their frequency.
    first = max(math.floor(pair_that_turns("fast", 32.0)), 0)
    last = min(math.ceil(pair_that_turns("slow", 1.0)), depth - 1)
    slowed = np.clip((pairs - first) / max(last - first, 0.001), 0, 1)
    gain *= 1 + 0.1 * math.log(max(factor, 1))
    return frequencies * (1 - slowed + slowed / factor), gain

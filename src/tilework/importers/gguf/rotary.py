"""The angles of rotary embedding, with a file's scaling. The host works them out in float64."""

import math
from typing import NamedTuple

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import FLOAT32, Array
from tilework.importers.gguf.reader import GGUFFile


class Rotary(NamedTuple):
    frequencies: Array
    #: YaRN also scales the queries and keys.
    gain: float
    #: A head's channels form a matrix, in which the two that turn together lie along this axis.
    axis: int

    def turns(self, start: int, count: int) -> Array:
        """For each token, two such matrices: the factors of each channel, and of its partner."""
        angles = np.arange(start, start + count)[:, None] * self.frequencies
        cos, sin = np.cos(angles) * self.gain, np.sin(angles) * self.gain
        both = [np.stack(pair, self.axis, dtype=FLOAT32) for pair in ((cos, cos), (-sin, sin))]
        return np.stack(both, 1)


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

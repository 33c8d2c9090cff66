"""Random draws for sweeps over an operator's attributes, shapes and types."""

import numpy as np
import pytest

from support.onnx_models import assert_matches_runtime


class Draw:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.pick(0, 1)

    def maybe(self, value):
        return self.pick(value, None)

    def int(self, lowest, highest):
        return int(self.rng.integers(lowest, highest + 1))

    def ints(self, count, lowest, highest):
        return [self.int(lowest, highest) for _ in range(count)]

    def floats(self, *shape):
        return self.rng.standard_normal(shape).astype(np.float32)

    def scales(self, *shape, around=0.02):
        return np.asarray(self.rng.uniform(around / 2, around * 2, shape), np.float32)

    def codes(self, dtype, *shape):
        limits = np.iinfo(dtype)
        return np.asarray(self.rng.integers(limits.min, limits.max, shape, dtype, endpoint=True))

    def indices(self, lowest, highest, *shape, dtype="int64"):
        return np.asarray(self.rng.integers(lowest, highest, shape, dtype, endpoint=True))


def sweep(*kinds, check=assert_matches_runtime):
    """Three tests for functions that draw a model and its inputs, and that `check` accepts.

    Many draws run on the reference and one on each device; the slow test runs more there.
    """
    each_kind = pytest.mark.parametrize("kind", kinds, ids=lambda kind: kind.__name__)

    def run(kind, seeds, device):
        for seed in seeds:
            try:
                check(*kind(Draw(seed)), device)
            except Exception as error:
                error.add_note(f"seed {seed}")
                raise

    @each_kind
    def on_the_reference(kind):
        run(kind, range(40), "reference")

    @each_kind
    def on_a_device(kind, device):
        run(kind, [0], device)

    @each_kind
    @pytest.mark.slow
    def at_length(kind, device):
        run(kind, range(1, 9), device)

    return on_the_reference, on_a_device, at_length

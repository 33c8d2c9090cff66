"""Inputs for a model that is to be timed or planned, where the user has given none."""

from collections.abc import Mapping

import numpy as np

from tilework.core.spec import Spec
from tilework.core.types import BYTES, Array

_IMAGE_SIDE, _SEQUENCE_LENGTH = 224, 128


def sample_inputs(specs: Mapping[str, Spec]) -> dict[str, Array]:
    """Seeded noise for floats and bytes. Other types get ones: a safe index, mask and divisor."""
    random = np.random.default_rng(0)
    named: dict[str, int] = {}
    inputs: dict[str, Array] = {}
    for name, spec in specs.items():
        shape = [_size(spec, axis, named) for axis in range(len(spec.shape))]
        if spec.dtype.kind == "f":
            inputs[name] = random.random(shape, np.float32).astype(spec.dtype)
        elif spec.dtype in BYTES:
            inputs[name] = random.integers(0, 256, shape, np.uint8).view(spec.dtype)
        else:
            inputs[name] = np.ones(shape, spec.dtype)
    return inputs


def _size(spec: Spec, axis: int, named: dict[str, int]) -> int:
    size = spec.shape[axis]
    if isinstance(size, int):
        return size
    if axis == 0 or "batch" in str(size).lower():
        guess = 1
    else:
        guess = _IMAGE_SIDE if len(spec.shape) == 4 else _SEQUENCE_LENGTH
    return guess if size is None else named.setdefault(size, guess)

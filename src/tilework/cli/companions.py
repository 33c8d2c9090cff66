"""The further inputs that DETR and its heirs take with a photo, known by their names."""

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import Array

COMPANIONS = ("pixel_mask", "orig_target_sizes")


def companion(name: str, spec: Spec, size: tuple[int, int]) -> Array:
    """`size` is the height and the width of the model's input."""
    is_mask = name == "pixel_mask"
    usual = (1, *size) if is_mask else (1, 2)
    shape = [a if isinstance(a, int) else b for a, b in zip(spec.shape, usual, strict=False)]
    if len(spec.shape) != len(usual) or not (is_mask or shape[1] == 2):
        raise InputError(f"a photo does not settle the input {name!r}, {spec}; give a .npz file")
    # Every pixel counts, and boxes are to be in the input's pixels, with x first.
    return np.full(shape, 1 if is_mask else size[::-1], spec.dtype)

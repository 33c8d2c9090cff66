"""Fourier transforms as products with a constant matrix, which suits the short ones of audio."""

from functools import lru_cache

import numpy as np

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32
from tilework.graph.build.linear import matmul
from tilework.graph.build.movement import reshape, slice_axis
from tilework.graph.value import Value, constant

MAX_LENGTH = 4096


def dft(x: Value, length: int, *, inverse: bool = False, onesided: bool = False) -> Value:
    """The float32 transform of `[..., samples, parts]`, cut or padded with zeros to `length`.

    The last axis has one real part, or a real and an imaginary one. A `onesided` transform gives
    only the bins up to `length // 2`; its inverse takes those, and gives a real signal.
    """
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or length < 1:
        raise InputError(f"there is no transform of length {length} for the shape {x.shape}")
    if length > MAX_LENGTH:
        raise UnsupportedError(f"a Fourier transform of {length} points is over {MAX_LENGTH}")
    x = slice_axis(x, -2, 0, length // 2 + 1 if inverse and onesided else length)
    *batch, samples, parts = x.shape
    basis = _basis(samples, parts, length, inverse, onesided)
    rows = reshape(x, (*batch, samples * parts))
    product = matmul(rows, reshape(basis, (samples * parts, basis.shape[2] * basis.shape[3])))
    return reshape(product, (*batch, *basis.shape[2:]))


@lru_cache(maxsize=4)
def _basis(samples: int, parts: int, length: int, inverse: bool, onesided: bool) -> Value:
    """`[samples, parts, results, result parts]`."""
    given = np.arange(samples)
    results = np.arange(length // 2 + 1 if onesided and not inverse else length)
    angles = np.arange(length) * (2 if inverse else -2) * np.pi / length
    # Rounding makes the zeros at quarter turns exact, so that the phase of a real bin is too.
    cos, sin = (np.round(f(angles), 12) / (length if inverse else 1) for f in (np.cos, np.sin))
    rotations = np.array([[cos, sin], [-sin, cos]], FLOAT32)[:parts]
    basis = rotations[:, :, given[:, None] * results % length].transpose(2, 0, 3, 1)
    if inverse and onesided:
        mirrored = (given > 0) & (2 * given < length)
        basis = basis[..., :1] * (1 + mirrored)[:, None, None, None].astype(FLOAT32)
    return constant(basis)

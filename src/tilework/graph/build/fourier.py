"""Fourier transforms as products with constant matrices: one if short, else one for each factor."""

import math
from functools import lru_cache

import numpy as np

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32, Array, DType, real_type
from tilework.graph.build.linear import matmul
from tilework.graph.build.movement import move_axis, pad_axis, reshape, slice_axis
from tilework.graph.build.reduction import widen
from tilework.graph.value import Value, constant

MAX_LENGTH = 2**20
#: A prime length takes a whole matrix.
MAX_FACTOR = 4096
_LONGEST_WHOLE = 1024


def dft(x: Value, length: int, *, inverse: bool = False, onesided: bool = False) -> Value:
    """The transform of `[..., samples, parts]`, cut or padded with zeros to `length`.

    The last axis has one real part, or a real and an imaginary one. A `onesided` transform gives
    only the bins up to `length // 2`; its inverse takes those, and gives a real signal.
    """
    if x.ndim < 2 or x.shape[-1] not in (1, 2) or length < 1:
        raise InputError(f"there is no transform of length {length} for the shape {x.shape}")
    if length > MAX_LENGTH:
        raise UnsupportedError(f"a Fourier transform of {length} points is over {MAX_LENGTH}")
    x = slice_axis(x, -2, 0, length // 2 + 1 if inverse and onesided else length)
    if length > _LONGEST_WHOLE:
        factor = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0)
        if factor > 1:
            return _factored(x, length, factor, inverse, onesided)
    if length > MAX_FACTOR:
        raise UnsupportedError(f"the prime factor {length} of a transform is over {MAX_FACTOR}")
    *batch, samples, parts = x.shape
    basis = _basis(samples, parts, length, inverse, onesided, real_type(x.dtype))
    rows = reshape(x, (*batch, samples * parts))
    product = matmul(rows, reshape(basis, (samples * parts, basis.shape[2] * basis.shape[3])))
    return reshape(product, (*batch, *basis.shape[2:]))


def _factored(x: Value, length: int, rows: int, inverse: bool, onesided: bool) -> Value:
    """Cooley and Tukey's split: transform the columns, rotate the results, transform the rows."""
    *batch, samples, parts = x.shape
    x, columns = widen(x), length // rows
    if inverse and onesided:
        x = x * _multiplicities(samples, length)[:, None]
    grid = reshape(pad_axis(x, -2, 0, length - samples), (math.prod(batch), rows, columns, parts))
    first = dft(move_axis(grid, 1, 2), rows, inverse=inverse)
    real, imaginary = slice_axis(first, -1, 0, 1), slice_axis(first, -1, 1, 2)
    twiddles = _rotations(length, inverse, x.dtype)[:, :, np.outer(range(columns), range(rows))]
    rotated = real * np.moveaxis(twiddles[0], 0, -1) + imaginary * np.moveaxis(twiddles[1], 0, -1)
    second = dft(move_axis(rotated, 1, 2), columns, inverse=inverse)
    result = reshape(move_axis(second, 1, 2), (*batch, length, 2))
    if not onesided:
        return result
    return slice_axis(result, -1, 0, 1) if inverse else slice_axis(result, -2, 0, length // 2 + 1)


@lru_cache(maxsize=4)
def _basis(
    samples: int, parts: int, length: int, inverse: bool, onesided: bool, dtype: DType
) -> Value:
    """`[samples, parts, results, result parts]`."""
    given = np.arange(samples)
    results = np.arange(length // 2 + 1 if onesided and not inverse else length)
    rotations = _rotations(length, inverse, dtype)[:parts] / (length if inverse else 1)
    basis = rotations[:, :, given[:, None] * results % length].transpose(2, 0, 3, 1)
    if inverse and onesided:
        basis = basis[..., :1] * _multiplicities(samples, length)[:, None, None, None]
    return constant(basis, dtype)


def _rotations(length: int, inverse: bool, dtype: DType) -> Array:
    """`[parts, result parts, length]`: the product with each root of unity."""
    angles = np.arange(length) * (2 if inverse else -2) * np.pi / length
    # The zeros at quarter turns are exact, so that the phase of a real bin is too.
    cos, sin = (
        np.where(np.abs(part) < 1e-12, 0, part) for part in (np.cos(angles), np.sin(angles))
    )
    return np.array([[cos, sin], [-sin, cos]], dtype)


def _multiplicities(bins: int, length: int) -> Array:
    """Most bins of a one-sided spectrum also stand for their mirror image."""
    given = np.arange(bins)
    return (1 + ((given > 0) & (2 * given < length))).astype(FLOAT32)

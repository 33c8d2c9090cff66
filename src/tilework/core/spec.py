"""Descriptions of tensors: shape, element type and quantization."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tilework.core.errors import InputError
from tilework.core.types import Array, DType, Shape, element_type, extremes

Dimension = int | str | None

#: The shape of a tensor that may have any number of axes.
ANY_RANK = ("...",)


@dataclass(frozen=True, init=False)
class Quant:
    """How integer codes stand for real values: `real = scale * (q - zero_point)`.

    With `axis`, each index of that axis has its own scale, and may have its own zero point.
    """

    scale: float | tuple[float, ...]
    zero_point: int | tuple[int, ...]
    axis: int | None

    def __init__(self, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int | None = None):
        try:
            scales, zeros = np.asarray(scale), np.asarray(zero_point)
        except ValueError as error:
            raise InputError(f"scale and zero_point must be numbers or arrays: {error}") from None
        if scales.dtype.kind not in "fiu" or not np.all(np.isfinite(scales) & (scales > 0)):
            raise InputError(f"scale must be positive and finite, not {scale!r}")
        if zeros.dtype.kind not in "iu":
            raise InputError(f"zero_point must be an integer, not {zero_point!r}")
        if axis is None:
            if scales.size != 1 or zeros.size != 1:
                raise InputError("a scale or zero_point for each channel needs an axis")
            fields: tuple[Any, ...] = (float(scales.item()), zeros.item(), None)
        else:
            if not isinstance(axis, int | np.integer):
                raise InputError(f"axis must be an integer, not {axis!r}")
            if zeros.size not in (1, scales.size):
                raise InputError(f"zero_point has {zeros.size} values, scale has {scales.size}")
            distinct = np.unique(zeros)
            zero = distinct.item() if distinct.size == 1 else tuple(zeros.ravel().tolist())
            fields = (tuple(scales.astype(float).ravel().tolist()), zero, int(axis))
        for name, value in zip(("scale", "zero_point", "axis"), fields, strict=True):
            object.__setattr__(self, name, value)

    def arrays(self, rank: int) -> tuple[Array, Array]:
        """The float64 scale and the zero point (int32 if it fits), shaped to broadcast."""
        scale = np.array(self.scale, np.float64)
        zero: Array = np.array(self.zero_point, np.int64)
        if np.array_equal(zero, narrow := zero.astype(np.int32)):
            zero = narrow
        if self.axis is None:
            return scale, zero
        shape = (-1,) + (1,) * (rank - 1 - self.axis % rank)
        return scale.reshape(shape), zero.reshape(shape) if zero.ndim else zero


@dataclass(frozen=True, init=False)
class Spec:
    """A tensor's shape, type and quantization. A dimension is an int, a name or `None`."""

    shape: tuple[Dimension, ...]
    dtype: DType
    quant: Quant | None

    def __init__(self, shape: Iterable[Dimension], dtype: DTypeLike, quant: Quant | None = None):
        if isinstance(shape, str) or not isinstance(shape, Iterable):
            raise InputError(f"shape must be a sequence of dimensions, not {shape!r}")
        object.__setattr__(self, "shape", tuple(map(_dimension, shape)))
        object.__setattr__(self, "dtype", element_type(dtype))
        object.__setattr__(self, "quant", quant)
        if quant is not None:
            self._check_quant(quant)

    @cached_property
    def is_static(self) -> bool:
        """Whether every dimension is known."""
        return all(isinstance(size, int) for size in self.shape)

    def __str__(self) -> str:
        sizes = ", ".join("?" if size is None else str(size) for size in self.shape)
        return f"{self.dtype}[{sizes}]"

    def _check_quant(self, quant: Quant) -> None:
        if not isinstance(quant, Quant):
            raise InputError(f"quant must be a Quant, not {quant!r}")
        if self.dtype.kind not in "iu":
            raise InputError(f"quant needs an integer type, not {self.dtype}")
        lowest, highest = extremes(self.dtype)
        if np.min(quant.zero_point) < lowest or np.max(quant.zero_point) > highest:
            raise InputError(f"quant: the zero point {quant.zero_point} does not fit {self.dtype}")
        if quant.axis is None:
            return
        if not -len(self.shape) <= quant.axis < len(self.shape):
            raise InputError(f"quant: axis {quant.axis} is out of range for {self}")
        channels, scales = self.shape[quant.axis], np.size(quant.scale)
        if isinstance(channels, int) and channels != scales:
            raise InputError(f"quant has {scales} scales for the {channels} channels of {self}")


class Form(NamedTuple):
    """A shape and a type, both fully known: what graphs and plans say of a tensor."""

    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def _dimension(size: object) -> Dimension:
    if size is None or isinstance(size, str):
        return None if size in ("?", "") else size
    if not isinstance(size, int | np.integer) or size < -1:
        raise InputError(f"shape: {size!r} is not a size, a name or None")
    return None if size == -1 else int(size)

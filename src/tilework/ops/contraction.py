"""Sums of products. They give raw accumulators: float32 or float64, or int32 for bytes."""

import math
from abc import abstractmethod
from dataclasses import dataclass

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import BYTES, FLOAT32, INT16, INT32, Array, DType, real_type
from tilework.ops.base import Op
from tilework.ops.elementwise import broadcast_shapes
from tilework.ops.movement import Padding, Windows, is_negative


class Contraction(Op):
    """The operators of this module."""

    @abstractmethod
    def terms(self, *inputs: Form) -> int:
        """The products that go into each element of the result."""


@dataclass(frozen=True)
class MatMul(Contraction):
    """`[..., M, K]` by `[..., K, N]`. Batches broadcast."""

    def terms(self, *inputs: Form) -> int:
        return inputs[0].shape[-1]

    def infer(self, *inputs: Form) -> Form:
        a, b = inputs
        depth, columns = b.shape[-2:]
        if a.shape[-1] != depth:
            raise InputError(
                f"a and b do not multiply: a {a.shape} has {a.shape[-1]} columns, "
                f"and b {b.shape} needs {depth}"
            )
        batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
        return Form((*batch, a.shape[-2], columns), _accumulator(a.dtype, b.dtype, BYTES))

    def reference(self, *inputs: Array) -> Array:
        return _product(*inputs)


@dataclass(frozen=True)
class Conv(Contraction):
    """NHWC by OHWI. The border reads as `fill`, which is 0 for floats.

    With one input and one output channel to a group, integer weights may be int16, which leaves
    room to subtract their zero point beforehand.
    """

    stride: tuple[int, ...]
    padding: Padding
    dilation: tuple[int, ...]
    groups: int = 1
    fill: int = 0

    @property
    def traits(self) -> object:
        return self.stride, self.dilation, self.groups

    def terms(self, *inputs: Form) -> int:
        return math.prod(inputs[1].shape[1:])

    def is_depthwise(self, weights: Form) -> bool:
        return self.groups == weights.shape[0] and weights.shape[3] == 1

    def infer(self, *inputs: Form) -> Form:
        x, weights = inputs
        if len(x.shape) != 4 or len(weights.shape) != 4:
            raise InputError(f"x {x.shape} and weights {weights.shape} must have four axes")
        filters, *size, depth = weights.shape
        if self.groups < 1 or filters % self.groups or x.shape[3] != depth * self.groups:
            raise InputError(
                f"weights with {filters} filters of {depth} channels do not suit x with "
                f"{x.shape[3]} channels and groups={self.groups}"
            )
        if is_negative(self.padding):
            raise InputError(f"padding must not be negative: {self.padding}")
        image = (n + sum(pair) for n, pair in zip(x.shape[1:3], self.padding, strict=True))
        padded = Form((x.shape[0], *image, x.shape[3]), x.dtype)
        places = Windows(tuple(size), self.stride, self.dilation).infer(padded).shape[:3]
        integers = (*BYTES, INT16) if self.is_depthwise(weights) else BYTES
        return Form((*places, filters), _accumulator(x.dtype, weights.dtype, integers))

    def reference(self, *inputs: Array) -> Array:
        x, weights = inputs
        filters, height, width, depth = weights.shape
        padded = np.pad(x, ((0, 0), *self.padding, (0, 0)), constant_values=self.fill)
        windows = Windows((height, width), self.stride, self.dilation).reference(padded)
        patches = windows.reshape(-1, height * width, self.groups, depth).transpose(2, 0, 1, 3)
        rows = patches.reshape(self.groups, -1, height * width * depth)
        columns = weights.reshape(self.groups, filters // self.groups, -1).swapaxes(1, 2)
        return _product(rows, columns).swapaxes(0, 1).reshape(*windows.shape[:3], filters)


@dataclass(frozen=True)
class Attention(Contraction):
    """`softmax(scale * queries @ keys.T + mask) @ values`, where the mask is optional.

    Where a second mask is not zero, the score is the first mask alone.
    The operands are `[batch, head, token, channel]`, and the result has its heads after its tokens.
    Kernels write four channels at once, so the values count as padded with zeros to such a width.
    """

    scale: float
    #: A query whose shares are NaN, as when all its keys are masked, gets zeros.
    drops_nans: bool = False

    def terms(self, *inputs: Form) -> int:
        keys, values = inputs[1].shape, inputs[2].shape
        return keys[2] * (keys[3] + values[3]) // values[3]

    def infer(self, *inputs: Form) -> Form:
        batch, heads, tokens, _ = inputs[0].shape
        return Form((batch, tokens, heads, -(-inputs[2].shape[3] // 4) * 4), FLOAT32)

    def reference(self, *inputs: Array) -> Array:
        queries, keys, values, *mask = inputs
        values = np.pad(values, [(0, 0)] * 3 + [(0, -values.shape[3] % 4)])
        scores = self.scale * _product(queries, keys.swapaxes(2, 3))
        scores = np.where(sum(mask[1:]), 0, scores) + sum(mask[:1])
        powers = np.exp(scores - scores.max(3, keepdims=True))
        shares = powers / powers.sum(3, keepdims=True)
        return _product(np.nan_to_num(shares) if self.drops_nans else shares, values).swapaxes(1, 2)


def _accumulator(a: DType, b: DType, weight_integers: tuple[DType, ...]) -> DType:
    if a.kind == b.kind == "f":
        return real_type(a, b)
    if a in BYTES and b in weight_integers:
        return INT32
    raise InputError(f"the operands must both be floats or 8-bit integers, not {a} and {b}")


def _product(a: Array, b: Array) -> Array:
    # Float64 holds any sum of 8-bit products exactly, and BLAS makes it quick.
    product = a.astype(np.float64) @ b.astype(np.float64)
    return product if a.dtype.kind == "f" else product.astype(np.int64)

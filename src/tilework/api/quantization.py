"""Between real values, accumulators and codes; and how a `Quant` follows its tensor."""

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tilework.api.dispatch import call
from tilework.api.promotion import floating, int32_operand
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.spec import Quant, Spec
from tilework.core.symbols import is_open
from tilework.core.types import (
    FLOAT32,
    INT32,
    Array,
    DType,
    Shape,
    element_type,
    extremes,
    typed_scalar,
)
from tilework.graph import build as g


def quantize(x: TensorLike, quant: Quant, dtype: DTypeLike = "int8") -> Tensor:
    """The codes nearest to the real values of `x`, ties to even, saturated to `dtype`."""
    return call("quantize", _quantize, {"x": x}, quant=quant, dtype=_code_type(dtype))


def dequantize(x: TensorLike) -> Tensor:
    """The float32 values that a quantized tensor stands for."""
    return call("dequantize", _dequantize, {"x": x})


def requantize(
    acc: TensorLike,
    multiplier: TensorLike,
    shift: TensorLike,
    zero_point: TensorLike = 0,
    *,
    dtype: DTypeLike = "int8",
) -> Tensor:
    """`acc * multiplier * 2**(-31 - shift) + zero_point` in fixed point, saturated to `dtype`.

    `acc` is int32. The others are integers, or have one for each channel of the last axis.
    """
    target = _code_type(dtype)
    operands = {
        "acc": acc,
        "multiplier": int32_operand(multiplier, "multiplier", extremes(INT32)),
        "shift": int32_operand(shift, "shift", (-31, 31)),
        "zero_point": int32_operand(zero_point, "zero_point", extremes(target)),
    }
    return call("requantize", _requantize, operands, dtype=target)


def spec_of(shape: Shape, dtype: DType, quant: Quant | None) -> Spec:
    """Open sizes are unknown in it, but for that of channels which have their own scales."""
    channels = quant.axis if isinstance(quant, Quant) else None
    sizes = [
        None if is_open(size) and channels not in (axis, axis - len(shape)) else int(size)
        for axis, size in enumerate(shape)
    ]
    return Spec(sizes, dtype, quant)


def check_quant(quant: Any, shape: Shape, dtype: DType, argument: str) -> Quant:
    """`quant`, if a tensor of this shape and type may have it."""
    if not isinstance(quant, Quant):
        raise InputError(f"{argument} must be a tw.Quant, not {quant!r}")
    try:
        spec_of(shape, dtype, quant)
    except InputError as error:
        raise InputError(f"{argument} does not suit the result: {error}") from None
    return quant


def encoded(real: g.Value, quant: Any, dtype: DType, argument: str) -> Term:
    scale, zero = check_quant(quant, real.shape, dtype, argument).arrays(real.ndim)
    return Term(g.quantize(real, scale, zero, dtype), quant)


def encode_scalar(value: Any, dtype: DType, quant: Quant | None, rank: int, argument: str) -> Array:
    """A real number as an element of a tensor: one for each channel, if its quant has channels."""
    if np.ndim(value):
        raise InputError(f"{argument} must be one number, not {value!r}")
    if quant is None:
        return typed_scalar(value, dtype, argument)
    typed_scalar(value, FLOAT32, argument)
    scale, zero = quant.arrays(rank)
    codes = np.rint(float(value) / scale) + zero
    lowest, highest = extremes(dtype)
    if not np.all((codes >= lowest) & (codes <= highest)):
        raise InputError(f"{argument}: {value!r} does not fit {dtype} with {quant}")
    return np.asarray(codes, dtype)


def channel_axis(term: Term) -> int | None:
    """The axis, from 0, along which a term's quantization varies."""
    if term.quant is None or term.quant.axis is None:
        return None
    return term.quant.axis % term.value.ndim


def on_axis(quant: Quant | None, axis: int, channels: slice = slice(None)) -> Quant | None:
    """A per-channel `quant` for a tensor that has some of its `channels` on another axis."""
    assert quant is not None
    scale, zero = np.broadcast_arrays(*quant.arrays(1))
    return Quant(scale[channels], zero[channels], axis)


def per_tensor(term: Term, argument: str) -> Quant | None:
    """The quantization of an operand whose channels the operator mixes."""
    if channel_axis(term) is not None:
        raise InputError(f"{argument} must have one scale here, not one for each channel")
    return term.quant


def zero_code(term: Term, argument: str) -> int:
    """The element that stands for zero."""
    quant = per_tensor(term, argument)
    return quant.arrays(0)[1].item() if quant else 0


def _code_type(dtype: DTypeLike) -> DType:
    target = element_type(dtype)
    if target.kind not in "iu" or (target.itemsize > 2 and target != INT32):
        raise InputError(f"dtype must be an 8- or 16-bit integer type or int32, not {target}")
    return target


def _quantize(x: Term, *, quant: Quant, dtype: DType) -> Term:
    return encoded(floating(x), quant, dtype, "quant")


def _dequantize(x: Term) -> g.Value:
    if x.quant is None:
        raise InputError("x has no quant: give its codes one with tw.tensor(x, quant=...)")
    return floating(x)


def _requantize(acc: Term, *parameters: Term, dtype: DType) -> g.Value:
    if acc.value.dtype != INT32:
        raise InputError(f"acc must be int32, not {acc.value.dtype}")
    channels = acc.value.shape[-1:]
    values = []
    for name, (value, _) in zip(("multiplier", "shift", "zero_point"), parameters, strict=True):
        if value.shape not in ((), (1,), channels):
            raise InputError(f"{name} must be one integer or {channels}, not {value.shape}")
        values.append(g.convert(g.squeeze(value), INT32))
    multiplier, shift, zero_point = values
    return g.saturate(g.scale_fixed(acc.value, multiplier, shift), zero_point, dtype)

"""Weights that are quantized in blocks. Constant matrices stay packed, and others are expanded."""

import math
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import BYTES, FLOAT16, FLOAT32, INT32, UINT8
from tilework.graph import build as g
from tilework.graph.build.blocks import block_rows
from tilework.graph.value import Value
from tilework.importers.onnx.narrow import PACKED
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.registry import MICROSOFT, operator
from tilework.ops.blocks import BLOCK_UNIT

Bits = Literal[2, 4, 8]

_FP4 = (0, 1 / 192, 2 / 3, 1, 1 / 3, 1 / 2, 1 / 6, 1 / 4)
#: What the codes of bitsandbytes stand for: as 4-bit floats, and as quantiles of a normal.
_LEVELS = (
    (*_FP4, *(-x for x in _FP4)),
    (
        *(-1, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0),
        *(0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1),
    ),
)


def blocked_matrix(
    codes: Value, scales: Value, zero: Value | None, axis: int, block: int, nibbles: bool
) -> Value | None:
    """The real values of codes that have a byte each, if they can stay packed."""
    if codes.ndim != 2 or codes.dtype not in BYTES or block < 1:
        return None
    axis = g.axis_index(axis, 2)
    if codes.is_constant and block >= codes.shape[axis]:
        block += -block % BLOCK_UNIT
    if not _can_pack(block, codes, scales, zero):
        return None
    shape = tuple(-(-n // block) if i == axis else n for i, n in enumerate(codes.shape))
    if scales.shape != shape or (zero is not None and zero.form != (shape, codes.dtype)):
        return None
    matrix = g.block_quantized(
        g.move_axis(codes, axis, 1),
        g.move_axis(scales, axis, 1),
        bits=4 if nibbles else 8,
        block=block,
        zero=0 if zero is None else g.move_axis(zero, axis, 1),
    )
    return g.move_axis(matrix, 1, axis)


# `accuracy_level` permits less exact arithmetic, and does not ask for it.
@operator("MatMulNBits", domain=MICROSOFT)
def matmul_n_bits(
    a: Value,
    b: Value,
    scales: Value,
    zero_points: Value | None = None,
    g_idx: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    accuracy_level: int = 0,
    bits: Bits = 4,
    block_size: int,
    weight_prepacked: Literal[0] = 0,
) -> Value:
    if g_idx is not None:
        raise UnsupportedError("the input 'g_idx'")
    codes = g.reshape(b, (N, -(-K // block_size) * block_size * bits // 8))
    zeros = None if zero_points is None else g.reshape(zero_points, (N, -1))
    weights = _packed_rows(codes, g.reshape(scales, (N, -1)), zeros, bits, block_size, K)
    total = g.matmul(a, g.transpose(g.convert(weights, a.dtype)))
    return g.convert(total if bias is None else total + g.widen(bias), a.dtype)


@operator("MatMulBnb4", domain=MICROSOFT)
def matmul_bnb4(
    a: Value,
    b: Value,
    absmax: Value,
    *,
    K: int,
    N: int,
    block_size: Literal[16, 32, 64, 128, 256],
    quant_type: Literal[0, 1],
    training_mode: int = 0,
    transB: Literal[1] = 1,
) -> Value:
    if min(K, N) < 1 or (b.size, absmax.size) != (-(-N * K // 2), -(-N * K // block_size)):
        raise InputError(f"B {b.shape} and absmax {absmax.shape} do not suit {N} rows of {K}")
    # A byte's first code is its high one, and a block may run on into the next row.
    swapped, block = g.reshape((b >> 4) | (b << 4), (-1,)), math.gcd(K, block_size)
    repeated = g.broadcast_to(g.reshape(absmax, (-1, 1)), (absmax.size, block_size // block))
    scales = g.reshape(g.slice_axis(g.reshape(repeated, (-1,)), 0, 0, N * K // block), (N, -1))
    levels = _LEVELS[quant_type]
    if _can_pack(block, b, absmax):
        codes = g.reshape(swapped, (N, -1))
        weights = g.block_quantized(codes, scales, bits=4, block=block, levels=levels, packed=True)
    else:
        codes = g.reshape(g.slice_axis(unpacked(swapped, 4), 0, 0, N * K), (N, -1, block))
        weights = g.take_clamped(g.constant(levels, FLOAT32), codes)
        weights = g.reshape(weights * g.expand_dims(g.widen(scales), -1), (N, K))
    return g.convert(g.matmul(a, g.transpose(g.convert(weights, a.dtype))), a.dtype)


@operator("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    data: Value,
    indices: Value,
    scales: Value,
    zero_points: Value | None = None,
    *,
    bits: Bits = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
    narrow: dict[int, int],
) -> Value:
    axis, nibbles = g.axis_index(quantize_axis, data.ndim), narrow.get(0) in PACKED
    if nibbles:
        table = blocked_matrix(data, scales, zero_points, axis, block_size, nibbles)
    elif data.ndim == 2 and axis == 1:
        table = _packed_rows(data, scales, zero_points, bits, block_size, data.shape[1] * 8 // bits)
    else:
        table = None
    if table is None:
        zero = g.constant(0 if nibbles else 2 ** (bits - 1), INT32)
        if zero_points is not None:
            zero = zero_points if nibbles else unpacked(zero_points, bits)
        table = _expanded(data if nibbles else unpacked(data, bits), scales, zero, axis, block_size)
    # Unlike Gather, it gives zeros for an index that is out of range.
    table, axis = g.convert(table, scales.dtype), g.axis_index(gather_axis, data.ndim)
    length = table.shape[axis]
    inside = (indices >= -length) & (indices < length)
    rows = g.convert(g.where(inside, indices, 0), INT32)
    rows = g.where(rows < 0, rows + length, rows)
    is_packed = axis == 0 and g.is_block_quantized(table)
    found = block_rows(table, rows) if is_packed else g.take_clamped(table, rows, axis)
    return g.where(g.reshape(inside, inside.shape + (1,) * (data.ndim - 1 - axis)), found, 0)


def _can_pack(block: int, codes: Value, scales: Value, zero: Value | None = None) -> bool:
    are_fixed = all(x is None or (x.is_constant and x.size) for x in (codes, scales, zero))
    return (
        are_fixed and block > 0 and block % BLOCK_UNIT == 0 and scales.dtype in (FLOAT16, FLOAT32)
    )


def _packed_rows(
    codes: Value, scales: Value, zeros: Value | None, bits: int, block: int, depth: int
) -> Value:
    """The real values of a matrix with several codes to a byte. Zero points may be floats."""
    if zeros is not None:
        zeros = unpacked(zeros, bits) if zeros.dtype == UINT8 else zeros
        zeros = g.slice_axis(zeros, 1, 0, -(-depth // block))
    if not _can_pack(block, codes, scales, zeros):
        zero = g.constant(2 ** (bits - 1), INT32) if zeros is None else zeros
        return _expanded(g.slice_axis(unpacked(codes, bits), 1, 0, depth), scales, zero, 1, block)
    is_real = zeros is not None and zeros.dtype.kind == "f"
    return g.block_quantized(
        g.slice_axis(codes, 1, 0, -(-depth * bits // 8)),
        scales,
        bits=bits,
        block=block,
        zero=2 ** (bits - 1) if zeros is None else 0 if is_real else zeros,
        offsets=-g.widen(zeros) * g.widen(scales) if zeros is not None and is_real else (),
        packed=True,
        depth=depth,
    )


def _expanded(codes: Value, scales: Value, zero: Value, axis: int, block: int) -> Value:
    if -(-codes.shape[axis] // block) != scales.shape[axis]:
        raise InputError(f"the scales {scales.shape} do not suit the codes {codes.shape}")
    blocks = counting(codes.shape[axis]) / block
    zero = g.take_clamped(zero, blocks, axis) if zero.ndim else zero
    centred = g.convert(codes, FLOAT32) - g.convert(zero, FLOAT32)
    return centred * g.widen(g.take_clamped(scales, blocks, axis))


def unpacked(packed: Value, bits: int) -> Value:
    """Each byte of the last axis as several numbers, the lowest bits first."""
    shifts = g.constant(range(0, 8, bits), UINT8)
    numbers = (g.expand_dims(packed, -1) >> shifts) & (2**bits - 1)
    return g.reshape(numbers, (*packed.shape[:-1], packed.shape[-1] * shifts.size))

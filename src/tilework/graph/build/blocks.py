"""Block-quantized weights, which products and gathers read without expanding them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from tilework.core.errors import InputError
from tilework.core.symbols import has_open_sizes, same
from tilework.core.types import BYTES, FLOAT16, FLOAT32, INT32, UINT8
from tilework.graph.build.arithmetic import convert
from tilework.graph.build.movement import (
    broadcast_to,
    concat,
    expand_dims,
    pad_axis,
    reshape,
    take_clamped,
    transpose,
)
from tilework.graph.build.quantized import dequantized_parts
from tilework.graph.evaluate import known
from tilework.graph.magnitudes import magnitudes
from tilework.graph.value import Value, apply, elementwise
from tilework.ops.blocks import (
    BLOCK_UNIT,
    ROW_UNIT,
    BlockMatMul,
    BlockRows,
    Blocks,
    Factor,
    PackBlocks,
    Unblocked,
)
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Concat, Reshape, Slice, Span, Transpose

Factors = Value | Sequence[Value]

# Fewer 8-bit codes than this take little room as floats, by which many rows multiply sooner.
_FEWEST_BYTES = 1 << 18


class Stored(NamedTuple):
    blocks: Blocks
    words: Value


def block_quantized(
    codes: Value,
    scales: Factors,
    *,
    bits: int,
    block: int,
    zero: Value | int = 0,
    offsets: Factors = (),
    levels: Sequence[float] = (),
    packed: bool = False,
    depth: int | None = None,
    run: int = 0,
) -> Value:
    """The constant `(codes - zero) * scales + offsets`, as `[rows, depth]` floats.

    It stays packed in `matmul(x, transpose(it))` and in `take(it, indices)`.

    `codes` are bytes. If they are `packed`, each holds several, the lowest bits first, and `depth`
    may leave out the last. With a `run`, each so many bytes hold the next codes in their low
    nibbles, and as many more in their high ones. With `levels`, a code is an index into those.

    Several `scales` or `offsets` are multiplied. Each, like a `zero` that is no number, has a
    column for each `block` codes, or fewer columns that divide the depth.
    """
    if bits not in ((2, 4, 8) if packed else (2, 4, 5, 6, 8)) or block < 1 or block % BLOCK_UNIT:
        raise InputError(f"codes of {bits} bits cannot be stored in blocks of {block}")
    if codes.ndim != 2 or not codes.size or codes.dtype not in ((UINT8,) if packed else BYTES):
        raise InputError(f"the codes must be a matrix of bytes, not {codes.form}")
    rows, length = codes.shape[0], depth or codes.shape[1] * (8 // bits if packed else 1)
    if codes.shape[1] != (-(-length * bits // 8) if packed else length):
        raise InputError(f"the codes {codes.shape} do not fill rows of {length}")
    if run and not (packed and bits == 4 and run % 16 == 0 and length % (2 * run) == 0):
        raise InputError(f"rows of {length} codes do not consist of runs of {run} bytes")

    def factor(role: Literal["scale", "offset", "zero"], x: Value) -> tuple[Factor, Value]:
        if x.ndim == 2 and x.size and x.shape[0] == rows and x.dtype in (FLOAT32, FLOAT16, *BYTES):
            if x.shape[1] == -(-length // block):
                return Factor(role, block, x.dtype), x
            if length % (x.shape[1] * block) == 0:
                return Factor(role, length // x.shape[1], x.dtype), x
        raise InputError(f"the {role}s {x.form} do not suit {rows} rows of {length} codes")

    parts = [factor("scale", x) for x in _each(scales)]
    parts += [factor("offset", x) for x in _each(offsets)]
    shift = 1 << bits - 1 if codes.dtype.kind == "i" else 0
    if isinstance(zero, Value):
        parts.append(factor("zero", zero))
    else:
        shift += zero
    factors, values = zip(*parts, strict=True)
    blocks = Blocks(length, bits, factors, shift, tuple(levels))
    words = apply(PackBlocks(blocks, packed, run), codes, *values)
    if not words.is_constant:
        raise InputError("block-quantized weights must be constants")
    return apply(Unblocked(blocks), words)


def is_block_quantized(x: Value) -> bool:
    return stored_blocks(x) is not None


def stored_blocks(x: Value) -> Stored | None:
    """Of a block-quantized matrix, or of one whose rows are taken from such matrices."""
    if not x.is_constant or x.ndim != 2:
        return None
    match x.op:
        case Unblocked(blocks):
            return Stored(blocks, x.inputs[0])
        case BlockRows(blocks):
            return Stored(blocks, take_clamped(x.inputs[0], x.inputs[1]))
        case Convert() if x.dtype in (FLOAT16, FLOAT32):
            return stored_blocks(x.inputs[0])
        case Concat(0):
            parts = [part for part in map(stored_blocks, x.inputs) if part]
            if len(parts) == len(x.inputs) and len({part.blocks for part in parts}) == 1:
                return Stored(parts[0].blocks, concat([part.words for part in parts], 0))
        case Slice(spans) if not has_open_sizes(spans) and (whole := stored_blocks(x.inputs[0])):
            if same(spans[1], (0, whole.blocks.depth, 1)):
                rows = Slice((spans[0], Span(0, whole.words.shape[1])))
                return Stored(whole.blocks, apply(rows, whole.words))
    matrix = _in_blocks(x)
    return None if matrix is None else stored_blocks(matrix)


def block_product(a: Value, b: Value) -> Value | None:
    """`a @ b`, if `b` is the transpose of a block-quantized matrix."""
    while b.is_constant and isinstance(b.op, Convert) and b.dtype in (FLOAT16, FLOAT32):
        b = b.inputs[0]
    found = stored_blocks(transpose(b)) if b.is_constant and b.ndim == 2 else None
    if found is None or a.dtype not in (FLOAT16, FLOAT32) or a.shape[-1] != b.shape[0]:
        return None
    blocks, words = found
    return apply(BlockMatMul(blocks), pad_axis(a, -1, 0, blocks.padded_depth - blocks.depth), words)


def block_rows(x: Value, indices: Value) -> Value:
    """`take_clamped` of a block-quantized matrix."""
    found = stored_blocks(x)
    assert found
    rows = apply(BlockRows(found.blocks), found.words, convert(indices, INT32))
    # An integer model's next sum must not be fused with the scaling.
    return convert(
        elementwise("multiply_exactly", rows, 1) if dequantized_parts(x) else rows, x.dtype
    )


def _in_blocks(x: Value) -> Value | None:
    """Plainly dequantized codes whose scale is the same along their last axis, as blocks.

    Only their use tells which axis that is, and whether the product is one of integers instead.
    """
    parts = dequantized_parts(x.inputs[0] if isinstance(x.op, Transpose | Reshape) else x)
    if parts is None or parts[0].ndim < 2 or not x.size or x.shape[1] < ROW_UNIT:
        return None
    codes, scale, zero = (expand_dims(y, range(parts[0].ndim - y.ndim)) for y in parts)
    if isinstance(x.op, Transpose):
        codes, scale, zero = map(transpose, (codes, scale, zero))
    (rows, depth), (*outer, block) = x.shape, codes.shape
    if block == depth:
        block += -depth % ROW_UNIT
    elif block % BLOCK_UNIT or depth % block:
        return None
    if scale.shape[-1] > 1 or zero.shape[-1] > 1:
        return None
    lowest, (low, high) = -8 if codes.dtype.kind == "i" else 0, magnitudes(parts[0]).ends
    bits = 4 if lowest <= low and high < lowest + 16 else 8
    if bits == 8 and x.size < _FEWEST_BYTES:
        return None
    scale, zeros = (
        reshape(broadcast_to(convert(y, FLOAT32), (*outer, 1)), (rows, -1)) for y in (scale, zero)
    )
    return block_quantized(
        reshape(codes, x.shape),
        scale,
        bits=bits,
        block=block,
        zero=zeros if known(zero).any() else 0,
    )


def _each(factors: Factors) -> Sequence[Value]:
    return [factors] if isinstance(factors, Value) else factors

"""The best `k` of each row, from reductions and gathers alone.

The best `k` elements lie in the `k` blocks with the best maxima, so a long row shrinks to a few
candidates, which are then put in order.
"""

import math

from tilework.core.errors import InputError
from tilework.core.symbols import as_size, hint, is_integer, is_open, maximum
from tilework.core.types import FLOAT64, INT32, INT64, extremes
from tilework.graph.build.arithmetic import bitcast, equal, where
from tilework.graph.build.movement import (
    broadcast_to,
    expand_dims,
    full,
    iota,
    move_axis,
    pad_axis,
    reshape,
    slice_axis,
    take_clamped,
)
from tilework.graph.build.reduction import reduce, widen
from tilework.graph.value import Value

# Comparing all pairs takes two steps where a sorting network takes dozens, so it pays up to here.
_PAIRS_IN_A_ROW = 2**22
# A plan whose open row is that short now keeps to pairs up to here, rather than compile a network.
_PAIRS_IN_AN_OPEN_ROW = 2**26
_PAIRS = 2**27
_SHORT_ROW = 64
_CANDIDATES = 256
# An open length and an open k are planned for as at least these, so that they have room to grow.
_OPEN_ROW, _OPEN_K = 4096, 64


def top_k(x: Value, k: int, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    """Values and int32 indices, best first and the first of equals first. NaN is the largest."""
    last = move_axis(x, axis, -1)
    *outer, length = last.shape
    if isinstance(k, bool) or not is_integer(k) or not 0 <= k <= length:
        raise InputError(f"k must be an integer from 0 to the axis's length, {length}, not {k!r}")
    rows = reshape(last, (math.prod(outer), length))
    if rows.size and k:
        keys = _keys(rows)
        usual = max(hint(length), _OPEN_ROW) if is_open(length) else length
        best = _best(keys if largest else ~keys, as_size(k), usual)
    else:
        best = full((rows.shape[0], k), 0, INT32)
    values, indices = (reshape(part, (*outer, k)) for part in (gather_rows(rows, best), best))
    return move_axis(values, -1, axis), move_axis(indices, -1, axis)


def _keys(x: Value) -> Value:
    """Integers in the same order as `x`, where both zeros are equal and so are all NaNs."""
    if x.dtype.kind != "f":
        return widen(x)
    whole, infinity = (INT64, 0x7FF << 52) if x.dtype == FLOAT64 else (INT32, 0xFF << 23)
    bits = bitcast(widen(x), whole)
    magnitude = bits & extremes(whole)[1]
    return where(magnitude > infinity, infinity + 1, where(bits < 0, -magnitude, magnitude))


def _best(keys: Value, k: int, usual: int) -> Value:
    """The positions of the best `k` keys of each row. Blocks suit a row of the `usual` length."""
    rows, length = keys.shape
    if k == 1:
        return reduce("argmax", keys, 1, keepdims=True)
    wanted = max(hint(k), _OPEN_K) if is_open(k) else k
    if usual <= max(_SHORT_ROW, 4 * wanted):
        return _in_order(keys, broadcast_to(iota(length), keys.shape), k)
    width = min(math.isqrt(usual // wanted), max(4, _CANDIDATES // wanted))
    count = maximum((length + width - 1) // width, k)
    padded = _pad_with_losers(keys, count * width - length)
    blocks = _best(reduce("max", reshape(padded, (rows, count, width)), 2), k, -(-usual // width))
    candidates = reshape(expand_dims(blocks, 2) * width + iota(width), (rows, k * width))
    return _in_order(gather_rows(padded, candidates), candidates, k)


def _in_order(keys: Value, positions: Value, k: int) -> Value:
    """The `positions` of the best `k` keys; they also break ties."""
    rows, length = keys.shape
    is_long = hint(length) ** 2 > _PAIRS_IN_A_ROW
    if is_long or length**2 > _PAIRS_IN_AN_OPEN_ROW or rows * length**2 > _PAIRS:
        return slice_axis(_bitonic(keys, positions), 1, 0, k)
    rivals = expand_dims(keys, 1), expand_dims(positions, 1)
    ranks = reduce("sum", _beats(*rivals, expand_dims(keys, 2), expand_dims(positions, 2)), 2)
    chosen = equal(expand_dims(ranks, 1), expand_dims(iota(k), 1))
    return reduce("max", where(chosen, expand_dims(positions, 1), 0), 2)


def _bitonic(keys: Value, positions: Value) -> Value:
    """All `positions` in order, by Batcher's network. Each step is a map."""
    length = keys.shape[1]
    stages = int((length - 1).bit_length())
    extra = 2**stages - length
    keys = _pad_with_losers(keys, extra)
    positions = pad_axis(positions, 1, 0, extra, extremes(INT32)[1])
    lanes = iota(2**stages)
    for stage in range(1, stages + 1):
        for step in reversed(range(stage)):
            # A stage first mirrors its runs, so every exchange moves the better key forward.
            partners = lanes ^ (2**stage - 1 if step == stage - 1 else 2**step)
            rival_keys, rivals = (
                take_clamped(keys, partners, 1),
                take_clamped(positions, partners, 1),
            )
            stays = equal(_beats(keys, positions, rival_keys, rivals), lanes < partners)
            keys, positions = where(stays, keys, rival_keys), where(stays, positions, rivals)
    return positions


def _beats(key: Value, position: Value, other_key: Value, other_position: Value) -> Value:
    return (key > other_key) | (equal(key, other_key) & (position < other_position))


def _pad_with_losers(keys: Value, count: int) -> Value:
    return pad_axis(keys, 1, 0, count, extremes(keys.dtype)[0])


def gather_rows(rows: Value, positions: Value) -> Value:
    count, length = rows.shape
    starts = expand_dims(iota(count), 1) * length
    return take_clamped(reshape(rows, (rows.size,)), positions + starts)

"""The rotary embeddings of `com.microsoft`."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.symbols import is_open, minimum
from tilework.core.types import INT32
from tilework.graph import build as g
from tilework.graph.build.positions import first_of_run
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, scalar
from tilework.importers.onnx.operators.attention import Off, in_heads, in_tokens
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.shapes import pieces
from tilework.importers.onnx.registry import MICROSOFT, operator


@operator("RotaryEmbedding", domain=MICROSOFT)
def rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    interleaved: bool = False,
    is_packed_batching: Off = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    half = rotary_embedding_dim // 2 or cos_cache.shape[1]

    def angles(tokens: int) -> list[Value]:
        return _angles(position_ids, (cos_cache, sin_cache), tokens, half)

    return _rotated(x, angles, half, interleaved, num_heads, scale)


@operator("MRotaryEmbedding", domain=MICROSOFT)
def multimodal_rotary_embedding(
    x: Value,
    position_ids: Value,
    cos_cache: Value,
    sin_cache: Value,
    *,
    mrope_section: Ints,
    mrope_layout: Literal[0, 1] = 0,
    interleaved: bool = False,
    is_packed_batching: Off = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
) -> Value:
    """Each angle follows one of a token's three positions: its time, its row or its column."""
    half = rotary_embedding_dim // 2 or cos_cache.shape[1]
    if len(mrope_section) != 3 or min(mrope_section) < 0 or sum(mrope_section) != half:
        raise InputError(f"mrope_section must be three parts of {half}, not {mrope_section}")
    if position_ids.ndim != 3 or position_ids.shape[0] != 3:
        raise InputError(f"position_ids must be [3, batch, tokens], not {position_ids.shape}")
    owners = np.repeat(range(3), mrope_section)
    if mrope_layout:
        turns, places = np.divmod(np.arange(owners.size), 3)
        owners = places * (turns < np.take(mrope_section, places))

    def angles(tokens: int) -> list[Value]:
        each = (
            _angles(at(position_ids, 0, n), (cos_cache, sin_cache), tokens, half) for n in range(3)
        )
        is_time, is_row = (g.constant(owners == n) for n in range(2))
        return [g.where(is_time, a, g.where(is_row, b, c)) for a, b, c in zip(*each, strict=True)]

    return _rotated(x, angles, half, interleaved, num_heads, scale)


def _angles(positions: Value, caches: tuple[Value, Value], tokens: int, half: int) -> list[Value]:
    """The cosines and the sines, `[batch, 1, tokens, half]`."""
    rows = minimum(caches[0].shape[0], caches[1].shape[0])
    ids = g.reshape(_positions(positions, tokens, rows), (-1, 1, tokens))
    return [g.widen(g.take_clamped(g.slice_axis(table, 1, 0, half), ids)) for table in caches]


def _rotated(
    x: Value,
    angles: Callable[[int], list[Value]],
    half: int,
    interleaved: bool,
    num_heads: int,
    scale: float,
) -> Value:
    if scale != 1:
        raise UnsupportedError(f"scale={scale}")
    if not x.size:
        return x
    heads = x if x.ndim == 4 else in_heads(x, num_heads or x.shape[2] // (2 * half))
    *outer, tokens, depth = heads.shape
    cos, sin = angles(tokens)
    # The layers share these, and a step that reads both needs one buffer for them.
    axis = -1 if interleaved else -2
    factors = g.stack([g.stack([cos, cos], axis), g.stack([-sin, sin], axis)], 0)
    turning, *still = pieces(g.widen(heads), 3, [n for n in (2 * half, depth - 2 * half) if n])
    pairs = g.reshape(turning, (*outer, tokens, *factors.shape[-2:]))
    swapped = g.slice_axis(pairs, axis, None, None, -1)
    turned = pairs * at(factors, 0, 0) + swapped * at(factors, 0, 1)
    y = g.convert(g.concat([g.reshape(turned, turning.shape), *still], 3), x.dtype)
    return y if x.ndim == 4 else in_tokens(y)


def _positions(ids: Value, tokens: int, rows: int) -> Value:
    """Int32 rows of the caches of angles. A single position is that of the first token."""
    following = tokens - 1 if ids.size == 1 else 0
    first = first_of_run(ids)
    # Positions that follow from sizes are checked by a guard, which costs no wait.
    if first is None or first + ids.size + following > rows:
        cache = "the cache of angles" if is_open(rows) else f"a cache of {rows} angles"
        fits = (ids >= 0) & (ids < rows - following)
        ids = g.require(ids, fits, f"a position is out of range for {cache}")
    ids = g.convert(ids, INT32)
    return scalar(ids) + counting(tokens) if following else ids

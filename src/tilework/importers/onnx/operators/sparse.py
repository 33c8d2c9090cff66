"""`SparseAttention` of `com.microsoft`. It is computed as dense attention under a mask."""

import math
from itertools import pairwise

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import FLOAT32, INT32, Array
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.limits import check_shape
from tilework.importers.onnx.arguments import one_int
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.grouped_query import group_query_attention
from tilework.importers.onnx.registry import MICROSOFT, operator


@operator("SparseAttention", domain=MICROSOFT)
def sparse_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value,
    past_value: Value,
    block_row_indices: Value,
    block_col_indices: Value,
    total_sequence_length: Value,
    key_total_sequence_lengths: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    *,
    do_rotary: bool = False,
    kv_num_heads: int,
    num_heads: int,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sparse_block_size: int,
) -> tuple[Value, Value, Value]:
    layouts = g.constant(_layouts(g.known(block_row_indices), g.known(block_col_indices)))
    (count, blocks, _), (batch, tokens, _) = layouts.shape, query.shape
    total = one_int(total_sequence_length)
    if sparse_block_size < 1 or total > blocks * sparse_block_size:
        raise InputError(f"{blocks} blocks of {sparse_block_size} do not hold {total!r} tokens")
    lengths = g.reshape(g.convert(key_total_sequence_lengths, INT32), (batch, 1, 1))
    places = g.maximum(lengths - tokens, 0) + counting(tokens)
    # The heads take the layouts in turn.
    firsts = g.remainder(counting(num_heads, 1), count) * blocks
    rows = g.reshape(layouts, (count * blocks, blocks))
    rows = g.take_clamped(rows, firsts + g.floor_divide(places, sparse_block_size))
    seen = g.take_clamped(rows, g.floor_divide(counting(total), sparse_block_size), 3)
    return group_query_attention(
        *(query, key, value, past_key, past_value, lengths - 1, total_sequence_length),
        cos_cache=cos_cache,
        sin_cache=sin_cache,
        attention_bias=g.where(seen, g.constant(0, FLOAT32), -math.inf),
        do_rotary=do_rotary,
        kv_num_heads=kv_num_heads,
        num_heads=num_heads,
        rotary_interleaved=rotary_interleaved,
        scale=scale,
    )


def _layouts(edges: Array, columns: Array) -> Array:
    """Whether each block of queries sees each block of keys, from compressed sparse rows."""
    if edges.ndim != 2 or columns.ndim != 2 or not 0 < len(edges) == len(columns):
        raise InputError(f"the blocks' rows {edges.shape} and columns {columns.shape} do not match")
    blocks = edges.shape[1] - 1
    check_shape(shape := (len(edges), blocks, blocks))
    seen = np.zeros(shape, bool)
    for layout, ends, listed in zip(seen, edges, columns, strict=True):
        for row, (start, end) in zip(layout, pairwise(ends), strict=True):
            chosen = listed[start:end]
            if len(chosen) != end - start or ((chosen < 0) | (chosen >= blocks)).any():
                raise InputError(f"block indices must lie within a layout of {blocks} blocks")
            row[chosen] = True
    return seen

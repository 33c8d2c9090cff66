"""`GroupQueryAttention` of `com.microsoft`, which decoders are built of."""

import math
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.symbols import is_open, minimum, surely_at_most
from tilework.core.types import INT32
from tilework.graph import build as g
from tilework.graph.build.movement import repeated_heads
from tilework.graph.evaluate import DependsOnDataError
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import one_int
from tilework.importers.onnx.operators.attention import (
    Off,
    check_paired,
    in_heads,
    in_tokens,
    scores_of,
)
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.normalization import rms_normalization
from tilework.importers.onnx.operators.rotary import rotary_embedding
from tilework.importers.onnx.operators.shapes import pieces
from tilework.importers.onnx.registry import MICROSOFT, operator


@operator("GroupQueryAttention", domain=MICROSOFT)
def group_query_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos_cache: Value | None = None,
    sin_cache: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    *others: Value,
    causal: Literal[1] = 1,
    do_rotary: bool = False,
    k_quant_type: Literal["NONE"] = "NONE",
    kv_cache_bit_width: Off = 0,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    qk_norm_epsilon: float = 1e-6,
    qk_output: Off = 0,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    sliding_window_cache: Off = 0,
    smooth_softmax: Literal[-1, 0, 1] = -1,
    softcap: float = 0.0,
    v_quant_type: Literal["NONE"] = "NONE",
) -> tuple[Value, Value, Value]:
    if others or k_scale is not None or v_scale is not None:
        raise UnsupportedError("a quantized cache, or padded chunks")
    if not local_window_size:
        raise UnsupportedError("local_window_size=0")
    check_paired(key, value, "key and value")
    check_paired(past_key, past_value, "past_key and past_value")
    if past_key is not None and past_value is not None and past_key.shape[2] != past_value.shape[2]:
        raise InputError(f"past_key {past_key.shape} and past_value {past_value.shape} differ")
    if key is None or value is None:
        packed = in_heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = pieces(packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        q, k, v = (
            in_heads(query, num_heads),
            in_heads(key, kv_num_heads),
            in_heads(value, kv_num_heads),
        )
    check_paired(q_norm_weight, k_norm_weight, "q_norm_weight and k_norm_weight")
    if q_norm_weight is not None and k_norm_weight is not None:
        q = rms_normalization(q, q_norm_weight, epsilon=qk_norm_epsilon)
        k = rms_normalization(k, k_norm_weight, epsilon=qk_norm_epsilon)
    (batch, _, tokens, _), added = q.shape, k.shape[2]
    if added not in (0, tokens):
        raise InputError(f"{added} new keys do not suit {tokens} queries")
    total = one_int(total_sequence_length)
    last = g.reshape(g.convert(seqlens_k, INT32), (batch, 1))
    is_first, held = total == tokens, added + (0 if past_key is None else past_key.shape[2])
    # The usual case, in which places follow from sizes and the cache is only appended to.
    is_full = total == held and total >= tokens and batch > 0 and _all_equal(last, total - 1)
    if is_full or is_first:
        # A first prompt is padded on the right.
        places = g.reshape(counting(tokens, start=total - tokens), (1, tokens))
    else:
        # Later tokens follow what each row already holds.
        most = total if total == held else minimum(total, held)
        fits = (last >= tokens - 1) & (last < most)
        places = g.require(last, fits, _outside_cache(tokens, most)) + counting(
            tokens, start=1 - tokens
        )
    if do_rotary:
        if cos_cache is None or sin_cache is None:
            raise InputError("do_rotary needs cos_cache and sin_cache")
        ids = places
        if position_ids is not None:
            # A first prompt counts on from the first element, in every row.
            count = 1 if is_first else batch * tokens
            ids = g.slice_axis(g.reshape(position_ids, (position_ids.size,)), 0, 0, count)
        q = rotary_embedding(q, ids, cos_cache, sin_cache, interleaved=rotary_interleaved)
        k = rotary_embedding(k, ids, cos_cache, sin_cache, interleaved=rotary_interleaved)
    if past_key is not None and past_value is not None:
        k, v = (
            g.concat(pair, 2) if is_full else _written(*pair, g.slice_axis(places, 1, 0, 1), total)
            for pair in ((past_key, k), (past_value, v))
        )

    keys, values = (repeated_heads(g.slice_axis(x, 2, 0, total), num_heads) for x in (k, v))
    scores = scores_of(q, keys, scale)
    if softcap > 0:
        scores = g.elementwise("tanh", scores / softcap) * softcap
    if attention_bias is not None:
        scores = scores + g.widen(g.slice_axis(attention_bias, 3, 0, total))
    # No query sees the padding. One whose window holds nothing else gives zeros.
    is_padded = is_first and not is_full
    newest = g.minimum(places, g.maximum(last, 0)) if is_padded else places
    has_window = local_window_size > 0 and not surely_at_most(total, local_window_size)
    oldest = places - (local_window_size - 1)
    if has_window or not (is_full and tokens == 1):
        seen = counting(total) <= _by_query(newest)
        if has_window:
            seen = seen & (counting(total) >= _by_query(g.minimum(oldest, newest)))
        scores = g.where(seen, scores, -math.inf)
    if head_sink is None and smooth_softmax == 1:
        head_sink = g.full((num_heads,), 0, scores.dtype)
    mixed = g.matmul(g.softmax(scores) if head_sink is None else _sunk(scores, head_sink), values)
    if has_window and is_padded:
        mixed = g.where(_by_query(oldest <= newest), mixed, 0)
    return in_tokens(g.convert(mixed, v.dtype)), k, v


def _sunk(scores: Value, sinks: Value) -> Value:
    """A softmax with a further logit for each head, which has no value."""
    sinks = g.reshape(g.convert(sinks, scores.dtype), (scores.shape[1], 1, 1))
    peak = g.maximum(g.reduce("max", scores, -1, keepdims=True), sinks)
    powers = g.elementwise("exp", scores - peak)
    total = g.reduce("sum", powers, -1, keepdims=True) + g.elementwise("exp", sinks - peak)
    return powers / total


def _all_equal(x: Value, number: int) -> bool:
    """The answer chooses the plan. A trial has no data, and takes the way that is always right."""
    try:
        return bool(g.known(g.reduce("min", g.convert(g.equal(x, number), INT32))))
    except DependsOnDataError:
        return False


def _outside_cache(tokens: int, most: int) -> str:
    if is_open(tokens) or is_open(most):
        return "seqlens_k + 1 is not from the number of new tokens to the length of the cache"
    return f"seqlens_k is not from {tokens - 1} to {most - 1}"


def _by_query(x: Value) -> Value:
    """From `[batch, token]`."""
    return g.expand_dims(x, (1, 3))


def _written(past: Value, new: Value, starts: Value, total: int) -> Value:
    """The cache with each row's `new` tokens written at its start, and zeros after them."""
    room, tokens = max(past.shape[2], total), new.shape[2]
    if not tokens:
        return g.pad_axis(past, 2, 0, room - past.shape[2])
    return g.append(past, new, starts, 2, room)

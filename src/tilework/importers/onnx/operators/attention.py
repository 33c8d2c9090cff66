"""The attention operators of `com.microsoft`. Inside, a tensor is `[batch, head, token, depth]`."""

import math
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.symbols import is_open, minimum, surely_at_most
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints, along, one_int, scalar
from tilework.importers.onnx.operators.control import at
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.quantized_microsoft import matmul_integer_to_float
from tilework.importers.onnx.operators.shapes import pieces
from tilework.importers.onnx.registry import MICROSOFT, operator

Off = Literal[0]

_MASKED = -10000.0


@operator("Attention", domain=MICROSOFT)
def attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    do_rotary: Off = 0,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    past_present_share_buffer: Off = 0,
    qkv_hidden_sizes: Ints = (),
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Value, ...]:
    if past_sequence_length is not None:
        raise UnsupportedError("a shared buffer for the past and the present")
    sizes = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    q, k, v = (g.convert(g.matmul(x, part), x.dtype) for part in pieces(weights, 1, sizes))
    past_key, past_value = (None, None) if past is None else (at(past, 0, 0), at(past, 0, 1))
    y, keys, values = multi_head_attention(
        *(q, k, v, bias, mask_index, attention_bias, past_key, past_value),
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )
    return (y, g.stack([keys, values], 0)) if keys.shape == values.shape else (y,)


@operator("QAttention", domain=MICROSOFT)
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    input_scale: Value,
    weight_scale: Value,
    mask_index: Value | None = None,
    input_zero_point: Value | None = None,
    weight_zero_point: Value | None = None,
    past: Value | None = None,
    *,
    do_rotary: Off = 0,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    past_present_share_buffer: Off = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Value, Value]:
    packed = matmul_integer_to_float(
        x, weights, input_scale, weight_scale, input_zero_point, weight_zero_point, bias
    )
    q, k, v = pieces(packed, 2, [bias.size // 3] * 3)
    past_key, past_value = (None, None) if past is None else (at(past, 0, 0), at(past, 0, 1))
    y, keys, values = multi_head_attention(
        *(q, k, v, None, mask_index, None, past_key, past_value),
        mask_filter_value=mask_filter_value,
        num_heads=num_heads,
        scale=scale,
        unidirectional=unidirectional,
    )
    return y, g.stack([keys, values], 0)


@operator("MultiHeadAttention", domain=MICROSOFT)
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    *shared_buffer: Value,
    mask_filter_value: float = _MASKED,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Value, Value, Value]:
    if key is None or value is None or shared_buffer:
        raise UnsupportedError("packed keys and values, or a shared buffer for them")
    _check_paired(past_key, past_value, "past_key and past_value")
    if bias is not None:
        width = query.shape[2]
        biases = pieces(bias, 0, [width, width, bias.size - 2 * width])
        query = query + biases[0]
        if key.ndim == 3:
            key, value = key + biases[1], value + biases[2]
    q, k, v = (_heads(part, num_heads) for part in (query, key, value))
    past = 0
    if past_key is not None and past_value is not None:
        k, v, past = g.concat([past_key, k], 2), g.concat([past_value, v], 2), past_key.shape[2]
    scores = _masked(_scores(q, k, scale, attention_bias), key_padding_mask, mask_filter_value)
    if unidirectional:
        scores = _causal(scores, past)
    return _mixed(g.softmax(scores), v), k, v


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
    *others: Value,
    do_rotary: bool = False,
    kv_num_heads: int,
    local_window_size: int = -1,
    num_heads: int,
    rotary_interleaved: bool = False,
    scale: float = 0.0,
    smooth_softmax: Literal[-1, 0] = -1,
    softcap: float = 0.0,
) -> tuple[Value, Value, Value]:
    if others:
        raise UnsupportedError("head sinks, a quantized cache or normalised queries and keys")
    if not local_window_size:
        raise UnsupportedError("local_window_size=0")
    _check_paired(key, value, "key and value")
    _check_paired(past_key, past_value, "past_key and past_value")
    if key is None or value is None:
        packed = _heads(query, num_heads + 2 * kv_num_heads)
        q, k, v = pieces(packed, 1, [num_heads, kv_num_heads, kv_num_heads])
    else:
        q, k, v = _heads(query, num_heads), _heads(key, kv_num_heads), _heads(value, kv_num_heads)
    (batch, _, tokens, _), added = q.shape, k.shape[2]
    if added not in (0, tokens):
        raise InputError(f"{added} new keys do not suit {tokens} queries")
    total = one_int(total_sequence_length)
    last = g.reshape(g.convert(seqlens_k, INT32), (batch, 1))
    is_first = total == tokens
    # A first prompt is padded on the right; later tokens follow what each row already holds.
    starts = g.full((batch, 1), 0, INT32)
    if not is_first:
        held = added + (0 if past_key is None else past_key.shape[2])
        most = total if total == held else minimum(total, held)
        fits = (last >= tokens - 1) & (last < most)
        starts = g.require(last, fits, _outside_cache(tokens, most)) - (tokens - 1)
    places = starts + counting(tokens)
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
    k, v = _appended(past_key, k, starts, total), _appended(past_value, v, starts, total)

    keys, values = (g.slice_axis(x, 2, 0, total) for x in (k, v))
    groups = (batch, kv_num_heads, num_heads // kv_num_heads * tokens)
    scores = _scores(g.reshape(q, (*groups, q.shape[3])), keys, scale)
    scores = g.reshape(scores, (batch, num_heads, tokens, total))
    if softcap > 0:
        scores = g.elementwise("tanh", scores / softcap) * softcap
    if attention_bias is not None:
        scores = scores + g.widen(g.slice_axis(attention_bias, 3, 0, total))
    # No query sees the padding. One whose window holds nothing else gives zeros.
    newest = g.minimum(places, g.maximum(last, 0)) if is_first else places
    has_window = local_window_size > 0 and not surely_at_most(total, local_window_size)
    oldest = places - (local_window_size - 1) if has_window else None
    seen = counting(total) <= _by_query(newest)
    if oldest is not None:
        seen = seen & (counting(total) >= _by_query(g.minimum(oldest, newest)))
    shares = g.softmax(g.where(seen, scores, -math.inf))
    mixed = g.matmul(g.reshape(shares, (*groups, total)), values)
    mixed = g.reshape(mixed, (batch, num_heads, tokens, v.shape[3]))
    if oldest is not None and is_first:
        mixed = g.where(_by_query(oldest <= newest), mixed, 0)
    return _tokens(g.convert(mixed, v.dtype)), k, v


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
    if scale != 1:
        raise UnsupportedError(f"scale={scale}")
    if not x.size:
        return x
    half = rotary_embedding_dim // 2 or cos_cache.shape[1]
    heads = x if x.ndim == 4 else _heads(x, num_heads or x.shape[2] // (2 * half))
    *outer, tokens, depth = heads.shape
    # A single position is that of the first token.
    following = tokens - 1 if position_ids.size == 1 else 0
    rows = minimum(cos_cache.shape[0], sin_cache.shape[0])
    fits = (position_ids >= 0) & (position_ids < rows - following)
    cache = "the cache of angles" if is_open(rows) else f"a cache of {rows} angles"
    message = f"a position is out of range for {cache}"
    ids = g.convert(g.require(position_ids, fits, message), INT32)
    ids = g.reshape(scalar(ids) + counting(tokens) if following else ids, (-1, 1, tokens))
    cos, sin = (
        g.widen(g.take_clamped(g.slice_axis(table, 1, 0, half), ids))
        for table in (cos_cache, sin_cache)
    )
    turning, still = pieces(g.widen(heads), 3, [2 * half, depth - 2 * half])
    axis = -1 if interleaved else -2
    pairs = g.reshape(turning, (*outer, tokens, *((half, 2) if interleaved else (2, half))))
    real, imaginary = at(pairs, axis, 0), at(pairs, axis, 1)
    turned = g.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], axis)
    y = g.convert(g.concat([g.reshape(turned, turning.shape), still], 3), x.dtype)
    return y if x.ndim == 4 else _tokens(y)


def _check_paired(first: Value | None, second: Value | None, names: str) -> None:
    if (first is None) != (second is None):
        raise InputError(f"{names} must be given together")


def _outside_cache(tokens: int, most: int) -> str:
    if is_open(tokens) or is_open(most):
        return "seqlens_k is not from the last new token's place to the end of the cache"
    return f"seqlens_k is not from {tokens - 1} to {most - 1}"


def _by_query(x: Value) -> Value:
    """From `[batch, token]`."""
    return g.expand_dims(x, (1, 3))


def _heads(x: Value, count: int) -> Value:
    if x.ndim == 4:
        return x
    batch, tokens, width = x.shape
    return g.move_axis(g.reshape(x, (batch, tokens, count, width // count)), 2, 1)


def _tokens(x: Value) -> Value:
    batch, heads, tokens, depth = x.shape
    return g.reshape(g.move_axis(x, 1, 2), (batch, tokens, heads * depth))


def _scores(q: Value, k: Value, scale: float, bias: Value | None = None) -> Value:
    scores = g.matmul(q, g.move_axis(k, -1, -2)) * (scale or q.shape[3] ** -0.5)
    return scores if bias is None else scores + g.widen(bias)


def _mixed(shares: Value, v: Value) -> Value:
    return _tokens(g.convert(g.matmul(shares, v), v.dtype))


def _masked(scores: Value, mask: Value | None, penalty: float) -> Value:
    """A mask holds each row's end, its end and its start, or a flag for each key."""
    if mask is None or not scores.size:
        return scores
    batch, _, _, keys = scores.shape
    if mask.ndim == 1 and mask.shape in ((batch,), (2 * batch,)):
        bounds = g.reshape(g.convert(mask, INT32), (-1, batch, 1, 1, 1))
        seen = counting(keys) < at(bounds, 0, 0)
        seen = seen & (counting(keys) >= at(bounds, 0, 1)) if mask.size > batch else seen
    elif mask.ndim in (2, 3):
        seen = g.reshape(mask > 0, (mask.shape[0], 1, -1, mask.shape[-1]))
    else:
        raise UnsupportedError(f"a mask of shape {mask.shape}")
    return scores + g.where(seen, g.constant(0, FLOAT32), penalty)


def _causal(scores: Value, past: int) -> Value:
    """Query `i` sees the past and the new keys up to `i`. The last query sees every key."""
    queries, keys = scores.shape[2:]
    if queries <= 1:
        return scores
    rows = counting(queries, 1)
    return g.where((counting(keys) > rows + past) & (rows < queries - 1), -math.inf, scores)


def _appended(past: Value | None, new: Value, starts: Value, total: int) -> Value:
    """The cache with each row's `new` tokens written at its start, and zeros after them."""
    if past is None:
        return new
    room, tokens = max(past.shape[2], total), new.shape[2]
    if not tokens:
        return g.pad_axis(past, 2, 0, room - past.shape[2])
    offset = counting(room, 1) - along(starts, 0, 4)
    rows = g.broadcast_to(g.clip(offset, 0, tokens - 1), (*new.shape[:2], room, new.shape[3]))
    fresh = g.where(offset < tokens, g.take_along_axis(new, rows, 2), 0)
    return g.where(offset < 0, g.pad_axis(past, 2, 0, room - past.shape[2]), fresh)

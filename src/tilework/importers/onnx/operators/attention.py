"""The attention operators of `com.microsoft`. Inside, a tensor is `[batch, head, token, depth]`."""

import math
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints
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
    rotary_embedding_dim: Off = 0,
    scale: float = 0.0,
    unidirectional: bool = False,
) -> tuple[Value, ...]:
    if past_sequence_length is not None:
        raise UnsupportedError("a shared buffer for the past and the present")
    sizes = qkv_hidden_sizes or (weights.shape[1] // 3,) * 3
    q, k, v = (g.convert(g.matmul(x, part), x.dtype) for part in pieces(weights, 1, sizes))
    q, k, v = (in_heads(part, num_heads) for part in _biased(q, k, v, bias))
    k, v, present = _stacked_cache(past, k, v)
    scores = _masked(scores_of(q, k, scale, attention_bias), mask_index, mask_filter_value)
    y = _mixed(_causal(scores, k.shape[2] - q.shape[2]) if unidirectional else scores, v)
    return (y,) if present is None else (y, present)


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
    q, k, v = (in_heads(part, num_heads) for part in pieces(packed, 2, [bias.size // 3] * 3))
    k, v, present = _stacked_cache(past, k, v)
    assert present is not None
    scores = _masked(scores_of(q, k, scale), mask_index, mask_filter_value)
    return _mixed(
        _causal(scores, k.shape[2] - q.shape[2]) if unidirectional else scores, v
    ), present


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
    check_paired(past_key, past_value, "past_key and past_value")
    q, k, v = (in_heads(part, num_heads) for part in _biased(query, key, value, bias))
    past = 0
    if past_key is not None and past_value is not None:
        k, v, past = g.concat([past_key, k], 2), g.concat([past_value, v], 2), past_key.shape[2]
    scores = _masked(scores_of(q, k, scale, attention_bias), key_padding_mask, mask_filter_value)
    return _mixed(_causal(scores, past) if unidirectional else scores, v), k, v


def check_paired(first: Value | None, second: Value | None, names: str) -> None:
    if (first is None) != (second is None):
        raise InputError(f"{names} must be given together")


def in_heads(x: Value, count: int) -> Value:
    if x.ndim == 4:
        return x
    batch, tokens, width = x.shape
    return g.move_axis(g.reshape(x, (batch, tokens, count, width // count)), 2, 1)


def in_tokens(x: Value) -> Value:
    batch, heads, tokens, depth = x.shape
    return g.reshape(g.move_axis(x, 1, 2), (batch, tokens, heads * depth))


def scores_of(q: Value, k: Value, scale: float, bias: Value | None = None) -> Value:
    scores = g.matmul(q, g.move_axis(k, -1, -2)) * (scale or q.shape[3] ** -0.5)
    return scores if bias is None else scores + g.widen(bias)


def _mixed(scores: Value, v: Value) -> Value:
    return in_tokens(g.convert(g.matmul(g.softmax(scores), v), v.dtype))


def _biased(q: Value, k: Value, v: Value, bias: Value | None) -> tuple[Value, Value, Value]:
    """Keys and values that are in heads already have had theirs."""
    if bias is None:
        return q, k, v
    width = q.shape[2]
    biases = pieces(bias, 0, [width, width, bias.size - 2 * width])
    return q + biases[0], *((k + biases[1], v + biases[2]) if k.ndim == 3 else (k, v))


def _stacked_cache(past: Value | None, k: Value, v: Value) -> tuple[Value, Value, Value | None]:
    """All the keys, all the values, and the one tensor of both if they are of one shape."""
    if past is None:
        return k, v, g.stack([k, v], 0) if k.shape == v.shape else None
    present = g.concat([past, g.stack([k, v], 0)], 3)
    return at(present, 0, 0), at(present, 0, 1), present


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

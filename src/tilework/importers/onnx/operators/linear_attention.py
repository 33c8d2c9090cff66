"""The recurrent layers of hybrid decoders in `com.microsoft`, whose tokens come first.

Sequences may be packed: they then follow each other along one axis, and a tensor has their ends.
"""

from collections.abc import Sequence
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph import loops
from tilework.graph.build.activation import sigmoid, silu, softplus
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import one_int
from tilework.importers.onnx.operators.attention import Off, check_paired
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.shapes import pieces
from tilework.importers.onnx.registry import MICROSOFT, operator

#: The names of the gate of Kimi Delta Attention.
_BOUNDED = ("sigmoid", "kda")


class _Packing:
    """Where each sequence starts and ends, and the sequence and the place in it of each token."""

    def __init__(self, edges: Value, tokens: int) -> None:
        if edges.ndim != 1 or edges.size < 2:
            raise InputError(f"the sequences' offsets must be [batch + 1], not {edges.shape}")
        edges, self.batch = g.convert(edges, INT32), edges.size - 1
        self.starts, ends = g.slice_axis(edges, 0, 0, -1), g.slice_axis(edges, 0, 1, None)
        number = counting(self.batch)
        fits = (ends >= self.starts) & ((number > 0) | g.equal(self.starts, 0))
        fits = fits & ((number < self.batch - 1) | g.equal(ends, tokens))
        self.ends = g.require(ends, fits, "the sequences' offsets must rise from 0 to the tokens")
        self.owners = g.reduce("sum", g.convert(counting(tokens, 1) >= self.ends, INT32), 1)
        self.places = counting(tokens) - g.take_clamped(self.starts, self.owners)


@operator("GatedDeltaNet", domain=MICROSOFT)
def gated_delta_net(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    cu_seqlens: Value | None = None,
    decay: Value | None = None,
    beta: Value | None = None,
    initial_state: Value | None = None,
    a_log: Value | None = None,
    dt_bias: Value | None = None,
    *captures: Value | None,
    beta_activation: Literal["none", "sigmoid"] = "none",
    chunk_size: int = 64,
    gate_activation: Literal["none", "softplus", "qwen", "sigmoid", "kda"] = "none",
    gate_lower_bound: float = -5.0,
    qk_l2_norm: bool = False,
    scale: float = 0.0,
    state_update_capacity: Off = 0,
    update_rule: Literal["linear", "gated", "delta", "gated_delta"] = "gated_delta",
) -> tuple[Value, Value]:
    if any(x is not None for x in captures):
        raise UnsupportedError("captured updates of the state")
    if ("gated" in update_rule, "delta" in update_rule) != (decay is not None, beta is not None):
        raise InputError(f"decay and beta are not given as the rule {update_rule!r} needs them")
    q, k, v = map(g.widen, _heads(query, key, value, initial_state))
    (*outer, keys, depth), (heads, width) = q.shape, v.shape[-2:]
    if len(outer) not in (1, 2) or k.shape != q.shape or v.shape[:-2] != q.shape[:-2]:
        raise InputError(f"the query {q.shape}, key {k.shape} and value {v.shape} do not match")
    if not keys or heads % keys:
        raise InputError(f"{heads} heads of values cannot share {keys} of keys")
    if qk_l2_norm:
        epsilon = 1e-6 if gate_activation in _BOUNDED else 1e-12
        q, k = _normalized(q, epsilon), _normalized(k, epsilon)
    # A state is `[key head, its value heads, width, depth]`, and these broadcast against it.
    split = *outer, keys, heads // keys
    terms = {
        "query": g.expand_dims(q * (scale or depth**-0.5), (-3, -2)),
        "key": g.expand_dims(k, (-3, -2)),
        "value": g.reshape(v, (*split, width, 1)),
    }
    if decay is not None:
        cells = depth if decay.ndim == v.ndim else 1
        logs = g.reshape(g.widen(decay), (*outer, heads, cells))
        if gate_activation != "none":
            logs = _activated(logs, a_log, dt_bias, gate_activation, gate_lower_bound)
        terms["decay"] = g.reshape(logs, (*split, 1, cells))
    if beta is not None:
        rates = g.reshape(g.widen(beta), (*split, 1, 1))
        terms["beta"] = sigmoid(rates) if beta_activation == "sigmoid" else rates

    packing = None
    if cu_seqlens is not None:
        if len(outer) == 2:
            raise InputError("with cu_seqlens, the tokens must lie along one axis")
        packing = _Packing(cu_seqlens, outer[0])
        terms = _apart(terms, packing)
    elif len(outer) == 1:
        if initial_state is None or not initial_state.size:
            raise InputError("with no cu_seqlens, initial_state must give the batch's size")
        runs = initial_state.shape[0], outer[0] // initial_state.shape[0]
        terms = {name: g.reshape(x, (*runs, *x.shape[1:])) for name, x in terms.items()}
    batch, steps = terms["key"].shape[:2]
    shape = batch, heads, width, depth
    state = g.full(shape, 0, FLOAT32) if initial_state is None else g.widen(initial_state)
    if state.shape != shape:
        raise InputError(f"initial_state must have the shape {shape}, not {state.shape}")
    rows, state = _delta_rule(terms, g.reshape(state, (batch, keys, heads // keys, width, depth)))
    rows = g.reshape(rows, (batch * steps, heads, width))
    if packing:
        rows = g.take_clamped(rows, packing.owners * steps + packing.places)
    return g.convert(g.reshape(rows, v.shape), query.dtype), g.reshape(state, shape)


def _heads(
    query: Value, key: Value | None, value: Value | None, state: Value | None
) -> Sequence[Value]:
    check_paired(key, value, "key and value")
    if key is not None and value is not None:
        return query, key, value
    if state is None or state.ndim != 4:
        raise InputError("a query that holds the key and the value needs initial_state")
    (_, heads, width, depth), (*outer, channels) = state.shape, query.shape
    keys = (channels - heads * width) // (2 * depth)
    parts = pieces(query, query.ndim - 1, [keys * depth, keys * depth, heads * width])
    shapes = (keys, depth), (keys, depth), (heads, width)
    return [g.reshape(x, (*outer, *shape)) for x, shape in zip(parts, shapes, strict=True)]


def _normalized(x: Value, epsilon: float) -> Value:
    return x / g.elementwise("sqrt", g.reduce("sum", x * x, -1, keepdims=True) + epsilon)


def _activated(
    x: Value, a_log: Value | None, dt_bias: Value | None, activation: str, lowest: float
) -> Value:
    """The logarithms of the decays, from their projection: `[..., heads, 1 or depth]`."""
    if a_log is None or dt_bias is None:
        raise InputError(f"the gate_activation {activation!r} needs a_log and dt_bias")
    heads = x.shape[-2]
    rates = g.elementwise("exp", g.reshape(a_log, (heads, 1)))
    x = x + g.reshape(dt_bias, (heads, dt_bias.size // heads))
    return sigmoid(rates * x) * lowest if activation in _BOUNDED else softplus(x) * -rates


def _apart(terms: dict[str, Value], packing: _Packing) -> dict[str, Value]:
    """A row for each sequence. The short ones end in zeros, which leave a state as it is."""
    longest = one_int(g.reduce("max", packing.ends - packing.starts))
    tokens = terms["key"].shape[0]
    if not 0 <= longest <= tokens:
        raise InputError(f"a sequence cannot have {longest!r} of {tokens!r} tokens")
    places = g.expand_dims(packing.starts, 1) + counting(longest)
    inside = g.expand_dims(places < g.expand_dims(packing.ends, 1), (2, 3, 4, 5))
    return {name: g.where(inside, g.take_clamped(x, places), 0) for name, x in terms.items()}


def _delta_rule(terms: dict[str, Value], first: Value) -> tuple[Value, Value]:
    """The outputs and the last state. Terms and outputs start with the axes `[batch, step]`."""

    def step(rows: Sequence[Value], carried: Sequence[Value], _: object) -> loops.Trip:
        row, (state,) = dict(zip(terms, rows, strict=True)), carried
        key, update = row["key"], row["value"]
        if "decay" in row:
            state = state * g.elementwise("exp", row["decay"])
        if "beta" in row:
            update = (update - g.reduce("sum", state * key, -1, keepdims=True)) * row["beta"]
        state = state + update * key
        return loops.Trip(None, [state], [g.reduce("sum", state * row["query"], -1)])

    sequences = [g.move_axis(x, 1, 0) for x in terms.values()]
    (last,), (outputs,) = loops.scan(step, [first], sequences, (), 1)
    return g.move_axis(outputs, 0, 1), last


@operator("VarlenCausalConvWithState", domain=MICROSOFT)
def varlen_causal_conv_with_state(
    x: Value,
    weight: Value,
    cumulative_sequence_length: Value,
    bias: Value | None,
    initial_state: Value,
    *others: Value | None,
    activation: Literal["none", "silu", "swish"] = "none",
    delta_offset: Off = 0,
    dilation: int = 1,
    group_size: Literal[1] = 1,
    state_update_capacity: Off = 0,
) -> tuple[Value, Value]:
    if any(other is not None for other in others):
        raise UnsupportedError("captured updates of the state, or weights for each token")
    (tokens, channels), taps = x.shape, weight.shape[-1]
    packing, held = _Packing(cumulative_sequence_length, tokens), (taps - 1) * dilation
    if dilation < 1 or initial_state.shape != (packing.batch, channels, held):
        raise InputError(f"the state {initial_state.shape} does not suit the input and the weight")
    # The rows of all the states, and then the tokens.
    past = g.reshape(g.transpose(initial_state, (0, 2, 1)), (packing.batch * held, channels))
    samples = g.concat([past, x], 0)

    def read(owners: Value, places: Value) -> Value:
        """A place below 0 is in its sequence's state."""
        later = g.take_clamped(packing.starts, owners) + past.shape[0]
        return g.take_clamped(samples, g.where(places < 0, (owners + 1) * held, later) + places)

    reach = g.expand_dims(packing.places, 1) + (counting(taps) * dilation - held)
    windows = g.widen(read(g.expand_dims(packing.owners, 1), reach))
    y = g.reduce("sum", windows * g.widen(g.transpose(g.reshape(weight, (channels, taps)))), 1)
    y = y if bias is None else y + g.widen(bias)
    latest = g.expand_dims(packing.ends - packing.starts, 1) + counting(held, start=-held)
    state = g.transpose(read(counting(packing.batch, 1), latest), (0, 2, 1))
    return g.convert(y if activation == "none" else silu(y), x.dtype), state

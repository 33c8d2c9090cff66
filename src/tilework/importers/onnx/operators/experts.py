"""Mixtures of experts, in `com.microsoft`.

A few tokens read only their own experts' weights. Many go through all experts in two products.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32, UINT8
from tilework.graph import build as g
from tilework.graph.build import activation, sorting
from tilework.graph.value import Value
from tilework.importers.onnx.operators.attention import Off
from tilework.importers.onnx.operators.blocks import unpacked
from tilework.importers.onnx.registry import MICROSOFT, operator

Activation = Literal["relu", "gelu", "silu", "swiglu", "identity"]

_PLAIN: dict[str, Callable[[Value], Value]] = {
    "relu": g.relu,
    "gelu": lambda x: activation.gelu(x, approximate=True),
    "silu": activation.silu,
    "identity": lambda x: x,
}


@dataclass(frozen=True)
class _Layer:
    """One layer of every expert. Each part is `[expert, output, ...]`."""

    weights: Value
    bias: Value | None
    scales: Value | None = None
    zeros: Value | None = None
    bits: int = 8

    def matrix(self, side_by_side: bool = False) -> Value:
        """The experts' rows one below the other, or `side_by_side`."""

        def joined(x: Value) -> Value:
            if side_by_side:
                return g.reshape(g.move_axis(x, 0, 1), (x.shape[1], -1))
            return g.reshape(x, (x.shape[0] * x.shape[1], -1))

        if self.scales is None:
            return g.widen(joined(self.weights))
        scales = g.reshape(self.scales, (*self.weights.shape[:2], -1))
        block = self.weights.shape[2] * 8 // self.bits // scales.shape[2]
        zero = 1 << self.bits - 1 if self.zeros is None else joined(self._zeros(self.zeros, scales))
        return g.block_quantized(
            joined(self.weights),
            joined(scales),
            bits=self.bits,
            block=block,
            zero=zero,
            packed=True,
        )

    def _zeros(self, packed: Value, scales: Value) -> Value:
        """Packed along their last axis: that of the blocks, or else that of the outputs."""
        codes = unpacked(g.convert(packed, UINT8), self.bits)
        return g.reshape(g.slice_axis(codes, -1, 0, scales.shape[packed.ndim - 1]), scales.shape)

    def of_chosen(self, x: Value, chosen: Value) -> Value:
        """From `[token, choice or 1, input]` to `[token, choice, output]`."""
        outputs = self.weights.shape[1]
        rows = g.take(self.matrix(), g.expand_dims(chosen, -1) * outputs + g.iota(outputs))
        y = g.reduce("sum", rows * g.expand_dims(x, 2), -1)
        return y if self.bias is None else y + g.take_clamped(g.widen(self.bias), chosen)

    def of_all(self, x: Value) -> Value:
        """From `[token, input]` to `[token, expert, output]`."""
        y = g.reshape(g.matmul(x, g.transpose(self.matrix())), (-1, *self.weights.shape[:2]))
        return y if self.bias is None else y + g.widen(self.bias)

    def mixed(self, x: Value, shares: Value) -> Value:
        """The sum over the experts of `[token, expert, input]`, each by its share."""
        weighted = g.where(g.equal(each := g.expand_dims(shares, -1), 0), 0, x * each)
        flat = g.reshape(weighted, (x.shape[0], x.shape[1] * x.shape[2]))
        y = g.matmul(flat, g.transpose(self.matrix(side_by_side=True)))
        return y if self.bias is None else y + g.matmul(shares, g.widen(self.bias))


def _activation(
    name: Activation, fusion: int, alpha: float, beta: float, limit: float
) -> Callable[..., Value]:
    """A function of the first layer's result, and of the third's if there is one."""

    def activate(gate: Value, linear: Value | None = None) -> Value:
        if name != "swiglu":
            return _PLAIN[name](gate) if linear is None else _PLAIN[name](gate) * linear
        if linear is None:
            half = gate.shape[-1] // 2
            spans = [(0, half, 1), (half, None, 1)] if fusion == 2 else [(0, None, 2), (1, None, 2)]
            gate, linear = [g.slice_axis(gate, -1, *span) for span in spans]
        gate = g.minimum(gate, limit)
        return gate * activation.sigmoid(gate * alpha) * (g.clip(linear, -limit, limit) + beta)

    return activate


def _mixture(
    x: Value,
    chosen: Value,
    shares: Value,
    first: list[_Layer],
    second: _Layer,
    activate: Callable[..., Value],
) -> Value:
    tokens, experts = g.widen(g.reshape(x, (-1, x.shape[-1]))), second.weights.shape[0]
    if chosen.shape[0] != tokens.shape[0]:
        raise InputError(f"the router has {chosen.shape[0]} rows for the tokens {x.shape}")
    if chosen.size <= experts:
        hidden = activate(*(layer.of_chosen(g.expand_dims(tokens, 1), chosen) for layer in first))
        y = g.reduce("sum", second.of_chosen(hidden, chosen) * g.expand_dims(shares, -1), 1)
    else:
        hits = g.equal(g.expand_dims(chosen, -1), g.iota(experts))
        spread = g.reduce("sum", g.where(hits, g.expand_dims(shares, -1), 0), 1)
        y = second.mixed(activate(*(layer.of_all(tokens) for layer in first)), spread)
    return g.convert(g.reshape(y, x.shape), x.dtype)


def _routed(logits: Value, experts: int, k: int, normalize: bool) -> tuple[Value, Value]:
    """`[token, k]`: the experts that are chosen, and their shares."""
    if logits.ndim != 2 or logits.shape[1] != experts:
        raise InputError(f"the router's shape {logits.shape} does not suit {experts} experts")
    wide = g.convert(logits, FLOAT32)
    best, chosen = sorting.top_k(wide, k)
    return chosen, g.softmax(best) if normalize else sorting.gather_rows(g.softmax(wide), chosen)


@operator("MoE", domain=MICROSOFT)
def mixture(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_bias: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Activation = "relu",
    k: int = 1,
    normalize_routing_weights: bool = False,
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Off = 0,
    use_sparse_mixer: Off = 0,
) -> Value:
    first = [_Layer(fc1_weights, fc1_bias)]
    first += [] if fc3_weights is None else [_Layer(fc3_weights, fc3_bias)]
    routes = _routed(router_probs, fc1_weights.shape[0], k, normalize_routing_weights)
    settings = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    activate = _activation(activation_type, *settings)
    return _mixture(x, *routes, first, _Layer(fc2_weights, fc2_bias), activate)


@operator("QMoE", domain=MICROSOFT)
def quantized_mixture(
    x: Value,
    router_probs: Value,
    fc1_weights: Value,
    fc1_scales: Value,
    fc1_bias: Value | None,
    fc2_weights: Value,
    fc2_scales: Value,
    fc2_bias: Value | None = None,
    fc3_weights: Value | None = None,
    fc3_scales: Value | None = None,
    fc3_bias: Value | None = None,
    fc1_zero_points: Value | None = None,
    fc2_zero_points: Value | None = None,
    fc3_zero_points: Value | None = None,
    *others: Value,
    accuracy_level: int = 0,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    activation_type: Activation = "relu",
    block_size: int = 0,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    k: int = 1,
    normalize_routing_weights: bool = False,
    quant_type: Literal["int"] = "int",
    swiglu_fusion: Literal[0, 1, 2] = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: Off = 0,
    use_sparse_mixer: Off = 0,
    weights_prepacked: Literal[-1, 0] = -1,
) -> Value:
    """The scales' shape gives the size of a block. As on ONNX Runtime's CPU, shares sum to 1."""
    if others:
        raise UnsupportedError("separate router weights, or global or activation scales")
    layer = _Layer(fc1_weights, fc1_bias, fc1_scales, fc1_zero_points, expert_weight_bits)
    first = [layer]
    if fc3_weights is not None:
        if fc3_scales is None:
            raise InputError("the third layer has no scales")
        first.append(_Layer(fc3_weights, fc3_bias, fc3_scales, fc3_zero_points, layer.bits))
    second = _Layer(fc2_weights, fc2_bias, fc2_scales, fc2_zero_points, layer.bits)
    routes = _routed(router_probs, fc1_weights.shape[0], k, normalize=True)
    settings = swiglu_fusion, activation_alpha, activation_beta, swiglu_limit
    return _mixture(x, *routes, first, second, _activation(activation_type, *settings))

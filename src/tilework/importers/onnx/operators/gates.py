"""The gates of hybrid and mixture-of-experts decoders, in `com.microsoft`."""

from typing import Literal

from tilework.core.errors import UnsupportedError
from tilework.graph import build as g
from tilework.graph.build.activation import sigmoid, silu, softplus
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import scalar
from tilework.importers.onnx.operators.normalization import rms_normalization
from tilework.importers.onnx.registry import MICROSOFT, operator


@operator("GatedAdd", domain=MICROSOFT)
def gated_add(x: Value, y: Value, gate: Value, gate_weight: Value | None = None) -> Value:
    if gate_weight is not None:
        raise UnsupportedError("a projected gate")
    return x + y * gate


@operator("GatedRMSNorm", domain=MICROSOFT)
def gated_rms_norm(
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    heads = g.reshape(x, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))
    normal = g.reshape(rms_normalization(heads, g.widen(scale), epsilon=epsilon), x.shape)
    opened = (sigmoid if activation == "sigmoid" else silu)(g.widen(gate))
    return g.convert(normal * opened, x.dtype)


@operator("LinearAttentionGate", domain=MICROSOFT)
def linear_attention_gate(
    a: Value, dt_bias: Value, decay_scale: Value, b: Value | None = None
) -> tuple[Value, ...]:
    decay = g.convert(softplus(g.widen(a) + dt_bias) * decay_scale, a.dtype)
    return (decay,) if b is None else (decay, sigmoid(b))


@operator("ScaledSiLU", domain=MICROSOFT)
def scaled_silu(x: Value, scale: Value | None = None, *, alpha: float = 1.0) -> Value:
    return silu(x * (alpha if scale is None else g.convert(scalar(scale), x.dtype)))

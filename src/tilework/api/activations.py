"""Activations and normalisations, under ONNX's names. Halves are computed in float32."""

from collections.abc import Callable
from typing import Any

from tilework.api.arguments import one_of
from tilework.api.arithmetic import float_function
from tilework.api.dispatch import call
from tilework.api.promotion import floating, with_real_scalars
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.types import FLOAT32, real_type, typed_scalar
from tilework.graph import build as g
from tilework.graph.build import activation

Axes = int | tuple[int, ...] | None

_FUNCTIONS: dict[str, Callable[..., g.Value]] = {
    "swish": activation.silu,
    "gelu": activation.gelu,
    "softplus": activation.softplus,
    "elu": activation.elu,
    "leaky_relu": activation.leaky_relu,
    "hard_sigmoid": activation.hard_sigmoid,
    "hard_swish": activation.hard_swish,
    "softmax": g.softmax,
    "log_softmax": g.log_softmax,
}


def relu(x: TensorLike) -> Tensor:
    """`max(x, 0)`. A quantized tensor stays quantized."""
    return call("relu", _relu, {"x": x})


def sigmoid(x: TensorLike) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return float_function("sigmoid", x)


def swish(x: TensorLike) -> Tensor:
    """`x * sigmoid(x)`, also known as SiLU."""
    return _activate("swish", {"x": x})


def gelu(x: TensorLike, *, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, or with "tanh" its usual approximation."""
    one_of(approximate, ("none", "tanh"), "approximate")
    return _activate("gelu", {"x": x}, approximate=approximate == "tanh")


def softplus(x: TensorLike) -> Tensor:
    """`log(1 + exp(x))`."""
    return _activate("softplus", {"x": x})


def elu(x: TensorLike, alpha: TensorLike = 1.0) -> Tensor:
    """`x`, or `alpha * (exp(x) - 1)` below zero."""
    return _activate("elu", {"x": x, "alpha": alpha})


def leaky_relu(x: TensorLike, alpha: TensorLike = 0.01) -> Tensor:
    """`x`, or `alpha * x` below zero. With a tensor for `alpha` it is PReLU."""
    return _activate("leaky_relu", {"x": x, "alpha": alpha})


def hard_sigmoid(x: TensorLike, alpha: TensorLike = 0.2, beta: TensorLike = 0.5) -> Tensor:
    """`clip(alpha * x + beta, 0, 1)`."""
    return _activate("hard_sigmoid", {"x": x, "alpha": alpha, "beta": beta})


def hard_swish(x: TensorLike) -> Tensor:
    """`x * clip(x / 6 + 0.5, 0, 1)`."""
    return _activate("hard_swish", {"x": x})


def softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """`exp(x)` over its sum along `axis`. Large values do not overflow."""
    return _activate("softmax", {"x": x}, axes=axis)


def log_softmax(x: TensorLike, axis: Axes = -1) -> Tensor:
    """The logarithm of `softmax`, without its underflow."""
    return _activate("log_softmax", {"x": x}, axes=axis)


def batch_normalization(
    x: TensorLike,
    scale: TensorLike,
    bias: TensorLike,
    mean: TensorLike,
    var: TensorLike,
    *,
    epsilon: float = 1e-5,
    layout: str = "NHWC",
) -> Tensor:
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with one of each for every channel."""
    operands = {"x": x, "scale": scale, "bias": bias, "mean": mean, "var": var}
    return call("batch_normalization", _batch_norm, operands, epsilon=epsilon, layout=layout)


def layer_normalization(
    x: TensorLike,
    scale: TensorLike = 1.0,
    bias: TensorLike = 0.0,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> Tensor:
    """Standardises `x` over `axis` and the axes after it, then scales and shifts it."""
    operands = with_real_scalars({"x": x, "scale": scale, "bias": bias})
    return call("layer_normalization", _layer_norm, operands, axis=axis, epsilon=epsilon)


def rms_normalization(
    x: TensorLike, scale: TensorLike = 1.0, *, axis: int = -1, epsilon: float = 1e-5
) -> Tensor:
    """Divides `x` by its root mean square over `axis` and the axes after it, then scales it."""
    operands = with_real_scalars({"x": x, "scale": scale})
    return call("rms_normalization", _rms_norm, operands, axis=axis, epsilon=epsilon)


def _activate(name: str, operands: dict[str, TensorLike], **options: Any) -> Tensor:
    return call(name, _function, with_real_scalars(operands), function=name, **options)


def _function(*terms: Term, function: str, **options: Any) -> g.Value:
    return _FUNCTIONS[function](*map(floating, terms), **options)


def _relu(x: Term) -> Term:
    zero = x.quant.arrays(x.value.ndim)[1] if x.quant else 0
    return Term(g.maximum(x.value, zero), x.quant)


def _batch_norm(x: Term, *statistics: Term, epsilon: float, layout: str) -> g.Value:
    one_of(layout, ("NHWC", "NCHW"), "layout")
    value = floating(x)
    if value.ndim < 2:
        raise InputError(f"x needs a batch and a channel axis, not the shape {value.shape}")
    last = g.channels_last(value) if layout == "NCHW" else value
    for name, term in zip(("scale", "bias", "mean", "var"), statistics, strict=True):
        if term.value.shape != last.shape[-1:]:
            raise InputError(
                f"{name} must have the shape {last.shape[-1:]}, not {term.value.shape}"
            )
    scale, bias, mean, var = (_wide(term, value) for term in statistics)
    normal = g.batch_norm(g.as_real(last), scale, bias, mean, var, _epsilon(epsilon))
    result = g.convert(normal, value.dtype)
    return g.channels_first(result) if layout == "NCHW" else result


def _layer_norm(x: Term, scale: Term, bias: Term, *, axis: int, epsilon: float) -> g.Value:
    value = floating(x)
    standard = g.standardize(value, _from_axis(value, axis), _epsilon(epsilon))
    gain, shift = _spread(scale, value, "scale"), _spread(bias, value, "bias")
    return g.convert(standard * gain + shift, value.dtype)


def _rms_norm(x: Term, scale: Term, *, axis: int, epsilon: float) -> g.Value:
    value = floating(x)
    wide = g.as_real(value)
    power = g.mean(wide * wide, _from_axis(value, axis), keepdims=True) + _epsilon(epsilon)
    gain = _spread(scale, value, "scale")
    return g.convert(wide / g.elementwise("sqrt", power) * gain, value.dtype)


def _wide(term: Term, x: g.Value) -> g.Value:
    return g.convert(floating(term), real_type(x.dtype))


def _spread(term: Term, x: g.Value, argument: str) -> g.Value:
    """A parameter that broadcasts to the shape of `x`."""
    own, shape = term.value.shape, x.shape
    aligned = zip(reversed(own), reversed(shape), strict=False)
    if len(own) > len(shape) or any(size not in (1, wanted) for size, wanted in aligned):
        raise InputError(f"{argument} of shape {own} does not broadcast to {shape}")
    return _wide(term, x)


def _from_axis(x: g.Value, axis: int) -> range:
    return range(g.axis_index(axis, x.ndim), x.ndim)


def _epsilon(epsilon: float) -> float:
    typed_scalar(epsilon, FLOAT32, "epsilon")
    return float(epsilon)

"""Activation functions."""

import math
from collections.abc import Callable, Iterator
from typing import Literal

from tilework.core.errors import UnsupportedError
from tilework.graph import build as g
from tilework.graph.build import activation
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, as_exact_real
from tilework.importers.onnx.registry import MICROSOFT, operator

Activation = Callable[[Value], Value]
_SELU_ALPHA, _SELU_GAMMA = 1.6732632423543772, 1.0507009873554805


@operator("Relu")
def relu(x: Value) -> Value:
    return g.relu(x)


@operator("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return activation.leaky_relu(x, alpha)


@operator("PRelu")
def prelu(x: Value, slope: Value) -> Value:
    return activation.leaky_relu(x, slope)


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    return g.where(g.widen(x) > alpha, x, 0)


@operator("Elu")
def elu(x: Value, *, alpha: float = 1.0) -> Value:
    return activation.elu(x, alpha)


@operator("Selu")
def selu(x: Value, *, alpha: float = _SELU_ALPHA, gamma: float = _SELU_GAMMA) -> Value:
    return g.convert(activation.elu(g.widen(x), alpha) * gamma, x.dtype)


@operator("Celu")
def celu(x: Value, *, alpha: float = 1.0) -> Value:
    wide = g.widen(x)
    return g.convert(g.where(wide < 0, g.elementwise("expm1", wide / alpha) * alpha, wide), x.dtype)


@operator("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return activation.hard_sigmoid(x, alpha, beta)


@operator("HardSwish")
def hard_swish(x: Value) -> Value:
    return activation.hard_swish(x)


@operator("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    wide = g.widen(x)
    return g.convert(wide * activation.sigmoid(wide * alpha), x.dtype)


@operator("Softplus")
def softplus(x: Value) -> Value:
    return activation.softplus(x)


@operator("Softsign")
def softsign(x: Value) -> Value:
    wide = g.widen(x)
    return g.convert(wide / (g.elementwise("abs", wide) + 1), x.dtype)


@operator("Mish")
def mish(x: Value) -> Value:
    wide = g.widen(x)
    return g.convert(wide * g.elementwise("tanh", activation.softplus(wide)), x.dtype)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = as_exact_real(x)
    above = g.where(real > lambd, real - bias, 0)
    return g.convert(g.where(real < -lambd, real + bias, above), x.dtype)


@operator("Gelu")
@operator("Gelu", domain=MICROSOFT)
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    return activation.gelu(x, approximate=approximate == "tanh")


@operator("BiasGelu", domain=MICROSOFT)
def bias_gelu(x: Value, bias: Value) -> Value:
    return activation.gelu(x + bias)


@operator("FastGelu", domain=MICROSOFT)
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return activation.gelu(x if bias is None else x + bias, approximate=True)


@operator("QuickGelu", domain=MICROSOFT)
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)


# The functions that an attribute may name, with the defaults of their parameters.
_NAMED: dict[str, tuple[Callable[..., Value], Floats]] = {
    "relu": (relu, ()),
    "tanh": (lambda x: g.elementwise("tanh", x), ()),
    "sigmoid": (activation.sigmoid, ()),
    "softsign": (softsign, ()),
    "softplus": (softplus, ()),
    "hardswish": (hard_swish, ()),
    "elu": (activation.elu, (1.0,)),
    "selu": (lambda x, alpha, gamma: selu(x, alpha=alpha, gamma=gamma), (_SELU_ALPHA, _SELU_GAMMA)),
    "leakyrelu": (activation.leaky_relu, (0.01,)),
    "thresholdedrelu": (lambda x, alpha: thresholded_relu(x, alpha=alpha), (1.0,)),
    "hardsigmoid": (activation.hard_sigmoid, (0.2, 0.5)),
    "affine": (lambda x, alpha, beta: x * alpha + beta, (1.0, 0.0)),
    "scaledtanh": (lambda x, alpha, beta: g.elementwise("tanh", x * beta) * alpha, (1.0, 1.0)),
    "clip": (g.clip, (-math.inf, math.inf)),
}


def named(name: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """Takes as many parameters as the function has, so that the rest are left for the next."""
    if name.lower() not in _NAMED:
        raise UnsupportedError(f"the activation {name!r}")
    function, defaults = _NAMED[name.lower()]
    parameters = list(map(next, (alphas, betas), defaults))
    return lambda x: function(x, *parameters)

"""The built-in networks, with seeded weights. Each float one is also written in plain NumPy."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tilework import api as tw
from tilework.core.types import Array

_SIDE, _TOKENS, _WIDTH, _HEADS, _MATRIX = 96, 128, 192, 4, 512
#: Each convolution's filters, kernel, channels in a group, stride and groups.
_LAYERS = ((32, 3, 3, 2, 1), (64, 3, 32, 1, 1), (64, 3, 1, 1, 64), (128, 1, 64, 1, 1))
_CODES = tw.Quant(1 / 32, -20)


class Network(NamedTuple):
    name: str
    x: Array
    #: In Tilework's operators.
    function: Callable[[Any], Any]
    #: In NumPy's, in float32.
    plain: Callable[[Array], Array]
    #: The network in int8, from the same input to codes.
    quantized: Callable[[Any], Any] | None = None


def networks() -> list[Network]:
    random = np.random.default_rng(0)
    return [make(random) for make in (_product, _convolutions, _transformer)]


def _normal(random: np.random.Generator, *shape: int, terms: int = 1) -> Array:
    """Weights under which a sum of so many terms keeps the size of one."""
    return random.standard_normal(shape, np.float32) * np.float32(terms**-0.5)


def _product(random: np.random.Generator) -> Network:
    x, w = _normal(random, _MATRIX, _MATRIX), _normal(random, _MATRIX, _MATRIX, terms=_MATRIX)
    return Network("matrix product", x, lambda x: tw.matmul(x, w), lambda x: x @ w)


def _convolutions(random: np.random.Generator) -> Network:
    layers = [
        (_normal(random, n, k, k, depth, terms=k * k * depth // 2), _normal(random, n, terms=16))
        for n, k, depth, *_ in _LAYERS
    ]
    options: list[dict[str, Any]] = [
        {"stride": stride, "padding": k // 2, "groups": groups, "activation": "relu"}
        for _, k, _, stride, groups in _LAYERS
    ]

    def function(x: Any) -> Any:
        for (w, bias), own in zip(layers, options, strict=True):
            x = tw.conv2d(x, w, bias, **own)
        return tw.max_pool(x, 2, stride=2)

    def quantized(x: Any) -> Any:
        # The scale is a power of two, so every device rounds the input alike.
        x = tw.quantize(x, _CODES)
        for (w, bias), own in zip(layers, options, strict=True):
            scales = np.abs(w).max((1, 2, 3)) / 127
            codes = np.rint(w / scales[:, None, None, None]).astype(np.int8)
            weights = tw.tensor(codes, quant=tw.Quant(scales, 0, 0))
            sums = np.rint(bias / (scales * _CODES.scale)).astype(np.int32)
            x = tw.conv2d(x, weights, sums, out_quant=_CODES, **own)
        return tw.max_pool(x, 2, stride=2)

    def plain(x: Array) -> Array:
        x = x[0]
        for (w, bias), own in zip(layers, options, strict=True):
            x = np.maximum(_convolved(x, w, own["stride"]) + bias, 0)
        return x.reshape(1, len(x) // 2, 2, len(x) // 2, 2, -1).max((2, 4))

    return Network("convolutions", _normal(random, 1, _SIDE, _SIDE, 3), function, plain, quantized)


def _convolved(x: Array, w: Array, stride: int) -> Array:
    filters, k, _, depth = w.shape
    padded = np.pad(x, ((k // 2,), (k // 2,), (0,)))
    windows = sliding_window_view(padded, (k, k), (0, 1))[::stride, ::stride]
    if depth == 1:
        return np.asarray(sum(windows[..., i, j] * w[:, i, j, 0] for i, j in np.ndindex(k, k)))
    patches = windows.transpose(0, 1, 3, 4, 2).reshape(-1, k * k * depth)
    return (patches @ w.reshape(filters, -1).T).reshape(*windows.shape[:2], filters)


def _transformer(random: np.random.Generator) -> Network:
    query, key, value, mix = _normal(random, 4, _WIDTH, _WIDTH, terms=_WIDTH)
    up = _normal(random, _WIDTH, 4 * _WIDTH, terms=_WIDTH)
    down = _normal(random, 4 * _WIDTH, _WIDTH, terms=4 * _WIDTH)

    def block(xp: Any, normalized: Callable[..., Any], softmax: Callable[..., Any], x: Any) -> Any:
        def heads(y: Any, *order: int) -> Any:
            return xp.transpose(xp.reshape(y, (1, _TOKENS, _HEADS, -1)), order)

        y = normalized(x)
        scores = heads(y @ query, 0, 2, 1, 3) @ heads(y @ key, 0, 2, 3, 1)
        y = softmax(scores * (_WIDTH / _HEADS) ** -0.5) @ heads(y @ value, 0, 2, 1, 3)
        x = x + xp.reshape(xp.transpose(y, (0, 2, 1, 3)), (_TOKENS, _WIDTH)) @ mix
        return x + xp.tanh(normalized(x) @ up) @ down

    return Network(
        "transformer block",
        _normal(random, _TOKENS, _WIDTH),
        lambda x: block(tw, tw.layer_normalization, tw.softmax, x),
        lambda x: block(np, _normalized, _softmax, x),
    )


def _normalized(x: Array) -> Array:
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5)


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)

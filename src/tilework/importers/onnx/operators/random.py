"""Operators that draw random numbers: anew in each call, and at each use within one."""

import numpy as np

from tilework.core.errors import ModelError
from tilework.core.types import FLOAT32, INT32, DType
from tilework.graph import build as g
from tilework.graph.build import random
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Ints
from tilework.importers.onnx.registry import operator
from tilework.importers.streams import stream_for


@operator("RandomNormal")
def random_normal(
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    output_name: str,
) -> Value:
    draws = random.normal(stream_for(shape, seed, output_name), shape)
    return g.cast(_widened(draws, dtype) * scale + mean, dtype)


@operator("RandomNormalLike")
def random_normal_like(
    x: Value,
    *,
    dtype: DType | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float | None = None,
    output_name: str,
) -> Value:
    dtype = dtype or x.dtype
    return random_normal(
        shape=x.shape, dtype=dtype, mean=mean, scale=scale, seed=seed, output_name=output_name
    )


@operator("RandomUniform")
def random_uniform(
    *,
    shape: Ints,
    dtype: DType = FLOAT32,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    output_name: str,
) -> Value:
    draws = _widened(random.uniform(stream_for(shape, seed, output_name), shape), dtype)
    draws = draws * (high - low) + low
    if low < high:
        # Rounding must not reach the end of the range.
        draws = g.minimum(draws, np.nextafter(dtype.type(high), dtype.type(low)))
    return g.cast(draws, dtype)


@operator("RandomUniformLike")
def random_uniform_like(
    x: Value,
    *,
    dtype: DType | None = None,
    high: float = 1.0,
    low: float = 0.0,
    seed: float | None = None,
    output_name: str,
) -> Value:
    dtype = dtype or x.dtype
    return random_uniform(
        shape=x.shape, dtype=dtype, high=high, low=low, seed=seed, output_name=output_name
    )


@operator("Bernoulli")
def bernoulli(
    x: Value, *, dtype: DType | None = None, seed: float | None = None, output_name: str
) -> Value:
    draws = random.uniform(stream_for(x.shape, seed, output_name), x.shape)
    return g.convert(_widened(draws, x.dtype) < g.widen(x), dtype or x.dtype)


@operator("Multinomial")
def multinomial(
    x: Value,
    *,
    dtype: DType = INT32,
    sample_size: int = 1,
    seed: float | None = None,
    output_name: str,
) -> Value:
    """Each row of `x` holds log-probabilities, which need not be normalised."""
    batch, classes = x.shape
    shape = batch, sample_size, classes
    noise = random.gumbel(stream_for(shape, seed, output_name), shape)
    scores = g.expand_dims(g.convert(x - g.reduce("max", x, 1, keepdims=True), FLOAT32), 1)
    return g.convert(g.reduce("argmax", scores + noise, 2), dtype)


def _widened(draws: Value, dtype: DType) -> Value:
    if dtype.kind != "f":
        raise ModelError(f"it draws floats, not {dtype}")
    return g.convert(draws, np.promote_types(dtype, FLOAT32))

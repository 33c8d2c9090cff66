"""The operators of `ai.onnx.ml` that prepare features, as scikit-learn's pipelines do."""

import math
from typing import Any, Literal

import numpy as np

from tilework.core.errors import InputError, ModelError
from tilework.core.types import FLOAT32, INT64
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Ints, Strings
from tilework.importers.onnx.registry import MICROSOFT, ML, operator


def rows_of(x: Value) -> Value:
    """A vector is one sample."""
    if x.ndim not in (1, 2):
        raise InputError(f"the features must have one or two axes, not the shape {x.shape}")
    return x if x.ndim == 2 else g.expand_dims(x, 0)


@operator("Scaler", domain=ML)
def scaler(x: Value, *, offset: Floats = (0.0,), scale: Floats = (1.0,)) -> Value:
    return g.convert((g.as_real(x) - np.array(offset)) * np.array(scale), FLOAT32)


@operator("Normalizer", domain=ML)
def normalizer(x: Value, *, norm: Literal["MAX", "L1", "L2"] = "MAX") -> Value:
    x = g.convert(x, FLOAT32)
    if norm == "MAX":
        size = g.reduce("max", x, -1, keepdims=True)
    else:
        size = g.reduce(
            "sum", x * x if norm == "L2" else g.elementwise("abs", x), -1, keepdims=True
        )
    return g.where(g.equal(size, 0), x, x / (g.elementwise("sqrt", size) if norm == "L2" else size))


@operator("Binarizer", domain=ML)
def binarizer(x: Value, *, threshold: float = 0.0) -> Value:
    return g.convert(g.as_real(x) > threshold, x.dtype)


@operator("Imputer", domain=ML)
def imputer(
    x: Value,
    *,
    imputed_value_floats: Floats = (),
    imputed_value_int64s: Ints = (),
    replaced_value_float: float = 0.0,
    replaced_value_int64: int = 0,
) -> Value:
    if x.dtype.kind == "f":
        return g.where(_matches(x, replaced_value_float), np.array(imputed_value_floats), x)
    return g.where(g.equal(x, replaced_value_int64), np.array(imputed_value_int64s), x)


@operator("ArrayFeatureExtractor", domain=ML)
def array_feature_extractor(x: Value, indices: Value) -> Value:
    picked = g.take(x, g.reshape(indices, (indices.size,)), -1)
    return g.expand_dims(picked, 0) if x.ndim == 1 else picked


@operator("FeatureVectorizer", domain=ML)
def feature_vectorizer(*inputs: Value, inputdimensions: Ints) -> Value:
    parts = []
    for x, width in zip(inputs, inputdimensions, strict=True):
        rows = rows_of(x) if x.ndim < 3 else g.reshape(x, (x.shape[0], math.prod(x.shape[1:])))
        rows = g.slice_axis(g.convert(rows, FLOAT32), 1, 0, width)
        parts.append(g.pad_axis(rows, 1, 0, width - rows.shape[1]))
    return g.concat(parts, 1)


@operator("OneHotEncoder", domain=ML)
def one_hot_encoder(x: Value, *, cats_int64s: Ints, zeros: bool = True) -> Value:
    hot = g.equal(g.expand_dims(g.convert(x, INT64), -1), g.constant(cats_int64s, INT64))
    if not zeros:
        hot = g.require(hot, g.reduce("max", hot, -1), "a category is unknown")
    return g.convert(hot, FLOAT32)


@operator("LabelEncoder", since=2, domain=ML)
def label_encoder(
    x: Value,
    *,
    default_float: float = -0.0,
    default_int64: int = -1,
    default_tensor: Value | None = None,
    keys_floats: Floats = (),
    keys_int64s: Ints = (),
    keys_tensor: Value | None = None,
    values_floats: Floats = (),
    values_int64s: Ints = (),
    values_tensor: Value | None = None,
) -> Value:
    keys = either(keys_tensor, keys_floats or keys_int64s).astype(x.dtype)
    values = either(values_tensor, values_floats or values_int64s)
    default = either(default_tensor, [default_float if values.dtype.kind == "f" else default_int64])
    if not keys.size or keys.shape != values.shape:
        raise ModelError("it needs as many keys as values, and at least one")
    # The place after the last key stands for none.
    hits = _matches(g.expand_dims(x, -1), keys)
    places = g.reduce("min", g.where(hits, g.iota(keys.size), keys.size), -1)
    return g.take_clamped(g.constant(np.append(values, default), values.dtype), places)


@operator("ZipMap", domain=ML)
def zip_map(x: Value, *, classlabels_int64s: Ints = (), classlabels_strings: Strings = ()) -> Value:
    """A row for each map. Only `InferenceSession` puts the keys to them."""
    if rows_of(x).shape[1] != len(classlabels_int64s or classlabels_strings):
        raise InputError(f"the shape {x.shape} does not have a column for each label")
    return rows_of(x)


@operator("CDist", domain=MICROSOFT)
def distances(
    a: Value, b: Value, *, metric: Literal["sqeuclidean", "euclidean"] = "sqeuclidean"
) -> Value:
    gaps = g.expand_dims(a, 1) - b
    squares = g.reduce("sum", gaps * gaps, -1)
    return squares if metric == "sqeuclidean" else g.elementwise("sqrt", squares)


def either(tensor: Value | None, listed: Any) -> Any:
    """The numbers of an attribute that may be written as a tensor or as a list."""
    if tensor is not None:
        return g.known(tensor).ravel()
    return np.array(listed, FLOAT32 if any(isinstance(x, float) for x in listed[:1]) else INT64)


def _matches(x: Value, keys: Any) -> Value:
    """NaN matches NaN."""
    equal = g.equal(x, keys)
    return equal | (g.elementwise("isnan", x) & np.isnan(keys)) if x.dtype.kind == "f" else equal

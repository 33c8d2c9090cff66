"""Chains of operators that ONNX Runtime's optimiser saves as one, in `com.microsoft`."""

from typing import Literal

from tilework.core.errors import UnsupportedError
from tilework.core.types import INT32
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.onnx.arguments import Floats, Ints
from tilework.importers.onnx.operators import linear, normalization
from tilework.importers.onnx.operators.activations import named
from tilework.importers.onnx.operators.convolution import conv
from tilework.importers.onnx.operators.generators import counting
from tilework.importers.onnx.operators.geometry import AutoPad
from tilework.importers.onnx.registry import MICROSOFT, operator


@operator("FusedConv", domain=MICROSOFT)
def fused_conv(
    x: Value,
    w: Value,
    b: Value | None = None,
    z: Value | None = None,
    *,
    activation: str = "",
    activation_params: Floats = (),
    auto_pad: AutoPad = "NOTSET",
    dilations: Ints = (),
    group: int = 1,
    kernel_shape: Ints = (),
    pads: Ints = (),
    strides: Ints = (),
) -> Value:
    y = conv(
        *(x, w, b),
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    return _activated(y if z is None else y + z, activation, *activation_params)


@operator("FusedGemm", domain=MICROSOFT)
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Value:
    y = linear.gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activated(y, activation, activation_alpha, second)


def _activated(x: Value, name: str, alpha: float | None = None, beta: float | None = None) -> Value:
    alphas, betas = (iter(() if given is None else (given,)) for given in (alpha, beta))
    return g.convert(named(name, alphas, betas)(g.widen(x)), x.dtype) if name else x


@operator("FusedMatMul", domain=MICROSOFT)
@operator("TransposeMatMul", domain=MICROSOFT)
def fused_matmul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: bool = False,
    transB: bool = False,
    transBatchA: bool = False,
    transBatchB: bool = False,
) -> Value:
    def arranged(x: Value, transposed: bool, rows_first: bool) -> Value:
        x = g.move_axis(x, 0, -2) if rows_first else x
        return g.move_axis(x, -1, -2) if transposed and x.ndim > 1 else x

    total = g.matmul(arranged(a, transA, transBatchA), arranged(b, transB, transBatchB))
    return g.convert(total * alpha, a.dtype)


@operator("SkipLayerNormalization", domain=MICROSOFT)
def skip_layer_normalization(
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Value, ...]:
    total = x + skip if bias is None else x + bias + skip
    results = normalization.layer_normalization(total, gamma, beta, epsilon=epsilon, output_count=3)
    return *results, total


@operator("SkipSimplifiedLayerNormalization", domain=MICROSOFT)
def skip_rms_normalization(
    x: Value, skip: Value, gamma: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> tuple[Value, ...]:
    total = x + skip if bias is None else x + bias + skip
    power = g.mean(g.widen(total) * g.widen(total), -1, keepdims=True)
    statistics = g.full(power.shape, 0, power.dtype), 1 / g.elementwise("sqrt", power + epsilon)
    return normalization.rms_normalization(total, gamma, epsilon=epsilon), *statistics, total


@operator("EmbedLayerNormalization", domain=MICROSOFT)
def embed_layer_normalization(
    input_ids: Value,
    segment_ids: Value | None,
    word_embedding: Value,
    position_embedding: Value,
    segment_embedding: Value | None,
    gamma: Value,
    beta: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: Literal[0, 1] = 1,
) -> tuple[Value, ...]:
    batch, length = input_ids.shape
    positions = counting(length) if position_ids is None else position_ids
    total = g.take(word_embedding, input_ids) + g.take(position_embedding, positions)
    if (segment_ids is None) != (segment_embedding is None):
        raise UnsupportedError("only one of segment_ids and segment_embedding")
    if segment_ids is not None and segment_embedding is not None:
        total = total + g.take(segment_embedding, segment_ids)
    tokens = g.full((batch,), 0, INT32) if mask is None else g.reduce("sum", g.equal(mask, 1), 1)
    normal = normalization.affine(g.standardize(total, -1, epsilon), gamma, beta, total.dtype)
    return normal, tokens, total

"""Mixtures of experts: for one token, which gathers, and for many."""

import numpy as np
import pytest
from onnx import numpy_helper
from support.onnx_models import assert_close, assert_matches_runtime, one_node, run
from support.operators import normal

EXPERTS, HIDDEN, INNER = 4, 32, 64
SWIGLU = {"activation_type": "swiglu", "swiglu_fusion": 1, "swiglu_limit": 1.5}
SWIGLU |= {"activation_alpha": 1.702, "activation_beta": 1.0}


def codes(*shape):
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("normalize", [0, 1])
@pytest.mark.parametrize("kind", ["relu", "gelu", "silu", "identity", "swiglu"])
def test_floats(tokens, normalize, kind):
    settings, rows = (SWIGLU, 2 * INNER) if kind == "swiglu" else ({"activation_type": kind}, INNER)
    first = normal(EXPERTS, rows, HIDDEN) / 4, normal(EXPERTS, rows)
    second = normal(EXPERTS, HIDDEN, INNER), normal(EXPERTS, HIDDEN)
    operands = normal(1, tokens, HIDDEN), normal(tokens, EXPERTS), *first, *second
    node = one_node(
        "com.microsoft.MoE", *operands, fed=2, k=2, normalize_routing_weights=normalize, **settings
    )
    assert_matches_runtime(*node)


def quantized(tokens, bits, block, zeros, normalize=1):
    def layer(rows, depth):
        shape = (EXPERTS, rows, depth // block) if block else (EXPERTS, rows)
        points = codes(*shape[:-1], -(-shape[-1] * bits // 8)) if zeros else None
        scales = (1 + np.abs(normal(*shape))) / 2 ** (bits + 2)
        return codes(EXPERTS, rows, depth * bits // 8), scales, normal(EXPERTS, rows), points

    first, second = layer(2 * INNER, HIDDEN), layer(HIDDEN, INNER)
    operands = *first[:3], *second[:3], None, None, None, first[3], second[3]
    settings = SWIGLU | {"k": 2, "expert_weight_bits": bits, "normalize_routing_weights": normalize}
    settings |= {"block_size": block} if block else {}
    inputs = normal(tokens, HIDDEN), normal(tokens, EXPERTS)
    return one_node("com.microsoft.QMoE", *inputs, *operands, fed=2, **settings)


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize(
    "kind",
    [(4, 0, False), (8, 0, True), (4, 0, True), (4, 16, True), (4, 32, False, 0)],
    ids=str,
)
def test_codes(tokens, kind):
    assert_matches_runtime(*quantized(tokens, *kind))


@pytest.mark.parametrize("tokens", [1, pytest.param(7, marks=pytest.mark.slow)])
def test_on_the_device(device, tokens):
    assert_matches_runtime(*quantized(tokens, 4, 16, True), device)


def in_doubles(model, inputs):
    """A model of `quantized` with 8 bits in blocks, worked out from the operator's definition."""
    held = {x.name: numpy_helper.to_array(x).astype(float) for x in model.graph.initializer}

    def layer(x, expert, *places):
        weights, scales, bias, zeros = (held.get(f"x{place}") for place in places)
        blocks = weights[expert].reshape(*scales[expert].shape, -1)
        blocks = blocks - (128 if zeros is None else zeros[expert][..., None])
        return (blocks * scales[expert][..., None]).reshape(len(blocks), -1) @ x + bias[expert]

    def through(expert, x):
        both = layer(x, expert, 2, 3, 4, 11)
        gate, linear = np.minimum(both[::2], 1.5), np.clip(both[1::2], -1.5, 1.5)
        return layer(gate / (1 + np.exp(-1.702 * gate)) * (linear + 1), expert, 5, 6, 7, 12)

    def mixed(x, logits):
        best = np.argsort(-logits)[:2]
        shares = np.exp(logits[best]) / np.exp(logits[best]).sum()
        return shares @ [through(expert, x) for expert in best]

    return np.float32([*map(mixed, inputs["x0"].astype(float), inputs["x1"].astype(float))])


@pytest.mark.parametrize("tokens", [1, 7])
@pytest.mark.parametrize("blocks", [(16, False), (16, True), (32, False), (32, True)], ids=str)
def test_bytes_in_blocks(tokens, blocks):
    """ONNX Runtime is no oracle here: it rounds the activations too, and is 0.6% off."""
    case = quantized(tokens, 8, *blocks)
    assert_close(run(*case), [in_doubles(*case)])


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 7])
def test_bytes_in_blocks_on_the_device(device, tokens):
    case = quantized(tokens, 8, 32, True)
    assert_close(run(*case, device), [in_doubles(*case)])

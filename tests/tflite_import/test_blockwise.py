"""Weights that are quantized in blocks."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import OpResolverType
from support.tflite_models import (
    Op,
    Tensor,
    chain,
    constant,
    file_of,
    given,
    options,
    packed,
    result,
    unpacked,
)
from support.tflite_oracle import assert_same, litert, run

import tilework as tw

ROWS, DEPTH, BLOCK = 24, 96, 32
_rng = np.random.default_rng(0)
CODES = _rng.integers(-8, 8, (ROWS, DEPTH), np.int8)
SCALES = _rng.uniform(0.01, 0.02, (ROWS, DEPTH // BLOCK)).astype(np.float16)
REAL = CODES * np.repeat(SCALES.astype(np.float32), BLOCK, 1)


def blockwise(name, x, settings=None, **changes):
    nibbles = CODES.view(np.uint8) & 15
    weights = Tensor("int4", CODES.shape, nibbles[:, ::2] | nibbles[:, 1::2] << 4, is_constant=True)
    model = unpacked(chain(Op(name, [given(x), weights], [result()], settings, [constant(SCALES)])))
    (graph,), details = model.subgraphs, schema.BlockwiseQuantizationT()
    (node,) = graph.operators
    vars(details).update(
        {"scales": node.intermediates.pop(), "zeroPoints": -1, "blockSize": BLOCK}, **changes
    )
    quantization = graph.tensors[node.inputs[1]].quantization = schema.QuantizationParametersT()
    quantization.detailsType = schema.QuantizationDetails.BlockwiseQuantization
    quantization.details = details
    return packed(model)


def test_a_dense_layer_keeps_them_packed(device):
    x = np.random.default_rng(1).standard_normal((2, DEPTH), np.float32)
    data = blockwise("FULLY_CONNECTED", x, options("FullyConnected"))
    model = tw.load(data, device=device)
    assert_same(run(model, [x]), [x @ REAL.T], 1e-5)
    # LiteRT rounds the activations to bytes.
    assert_same(
        run(model, [x]), litert(data, [x], OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES), 2e-2
    )
    assert "_q4_" in model.profile(dict.fromkeys(model.inputs, x))[0].kernel


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP", "DEQUANTIZE"])
def test_weights_of_two_bits(one_device, name):
    stored, scales = _rng.integers(0, 256, (ROWS, 8), np.uint8), _rng.uniform(1, 2, ROWS)
    weights = Tensor("int2", (ROWS, 32), stored, scale=scales, is_constant=True)
    # LiteRT rounds the activations to bytes, which leaves these as they are.
    x = np.float32([[127, *_rng.integers(-127, 127, 31)]])
    made = result(shape=weights.shape)
    ops = {
        "FULLY_CONNECTED": [Op(name, [given(x), weights], [made], options("FullyConnected"))],
        "EMBEDDING_LOOKUP": [Op(name, [given(np.int32([23, 0])), weights], [made])],
        "DEQUANTIZE": [Op(name, [weights], [made]), Op("MUL", [given(x), made], [result()])],
    }
    graph = chain(*ops[name])
    data, inputs = file_of(graph), [graph.inputs[0].data]
    assert_same(run(tw.load(data, device=one_device), inputs), litert(data, inputs), 1e-6)


def test_an_embedding(device):
    ids = np.array([23, 0, 7], np.int32)
    data = blockwise("EMBEDDING_LOOKUP", ids)
    assert_same(run(tw.load(data, device=device), [ids]), litert(data, [ids]), 1e-6)


@pytest.mark.parametrize("name", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_a_scale_for_each_row_keeps_them_packed_too(one_device, name):
    codes, scales = _rng.integers(-8, 8, (64, 256), np.int8), _rng.uniform(1, 2, 64).astype("f4")
    nibbles, real = codes.view(np.uint8) & 15, codes * scales[:, None]
    stored = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    weights = Tensor("int4", codes.shape, stored, scale=scales, is_constant=True)
    is_dense = name == "FULLY_CONNECTED"
    x = _rng.standard_normal((2, 256), np.float32) if is_dense else np.array([63, 0], np.int32)
    layer = Op(
        name, [given(x), weights], [result()], options("FullyConnected") if is_dense else None
    )
    model = tw.load(file_of(chain(layer)), device=one_device)
    assert_same(run(model, [x]), [x @ real.T if is_dense else real[x]], 1e-5)
    assert model.memory(dict.fromkeys(model.inputs, x)).weights <= 1.15 * stored.nbytes


@pytest.mark.parametrize(
    "changes", [{"blockSize": 16}, {"blockSize": 0}, {"scales": 99}, {"scales": 0}]
)
def test_blocks_without_their_scales_are_refused(changes):
    with pytest.raises(tw.ModelError):
        tw.load(blockwise("EMBEDDING_LOOKUP", np.zeros(1, np.int32), **changes), device="reference")

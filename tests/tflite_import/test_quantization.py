"""Every scale and zero point of a file is used as the format defines it, or refused."""

from contextlib import suppress

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from support.tflite_catalogue import CASES
from support.tflite_edits import Effect, Sample
from support.tflite_models import Op, chain, constant, file_of, given, packed, result
from support.tflite_oracle import assert_same, litert

import tilework as tw

PRODUCTS = ["CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED", "BATCH_MATMUL"]
RECURRENT = [
    case.op for case in CASES if case.dtype == "float32" and case.op.endswith(("RNN", "LSTM"))
]
WEIGHTED = [
    *(*PRODUCTS, *RECURRENT, "CONV_3D", "CONV_3D_TRANSPOSE"),
    *("Convolution2DTransposeBias", "EMBEDDING_LOOKUP", "PRELU"),
]
FLOAT_CASES = {str(case): case for case in CASES if case.dtype == "float32"}
CODED_CASES = {
    str(case): case
    for case in CASES
    if case.dtype in ("int8", "uint8") and "floats_between_codes" not in str(case)
    if case.op not in ("CAST", "BITCAST")
    if not {"tie", "ties"} & set(case.generate.__name__.split("_"))
}
ENDS = {"int8": (-128, 127), "uint8": (0, 255), "int4": (-8, 7), "int16": (-999, 999)}


def slow(value):
    return pytest.param(value, marks=pytest.mark.slow)


def float_sample(operator, seed):
    return Sample(next(case for case in FLOAT_CASES.values() if case.op == operator), seed)


def store(model, index, array):
    model.subgraphs[0].tensors[index].buffer = len(model.buffers)
    model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))


def quantize(coded, real, index, kind, axis, rng):
    """Gives a tensor random codes in one file, and the values that they stand for in the other."""
    tensor, (lowest, highest) = coded.subgraphs[0].tensors[index], ENDS[kind]
    shape = tuple(tensor.shape)
    axis = None if axis is None or not shape else axis % len(shape)
    spread = [size if at == axis else 1 for at, size in enumerate(shape)]
    codes = rng.integers(lowest, highest + 1, shape)
    scales = np.float32(rng.uniform(0.3, 1, spread) / (highest - lowest))
    zeros = (lowest + highest) // 2 + rng.choice([-3, -2, 2, 3], spread)
    store(real, index, np.float32(scales * (codes - zeros)))
    if kind == "int4":
        nibbles = np.append(codes, [0] * (codes.size % 2)).astype(np.uint8) & 15
        store(coded, index, nibbles[::2] | nibbles[1::2] << 4)
    else:
        store(coded, index, codes.astype(kind))
    tensor.type = getattr(schema.TensorType, kind.upper())
    tensor.quantization = schema.QuantizationParametersT(
        scale=np.ravel(scales), zeroPoint=np.ravel(zeros), quantizedDimension=axis or 0
    )


def weights_of(sample):
    """The operands that a dynamic-range file may quantize: no biases and no norms."""
    model = sample.model()
    inputs, tensors = list(sample.node(model).inputs), model.subgraphs[0].tensors
    if sample.case.op not in RECURRENT:
        return inputs[1:2]
    peepholes = inputs[9:12] if "LSTM" in sample.case.op else []
    constants = [at for at in inputs if at >= 0 and tensors[at].buffer]
    return [at for at in constants if len(tensors[at].shape) == 2 or at in peepholes]


def check_real_weights(operator, kind, axis, seed, device):
    sample, rng = float_sample(operator, seed), np.random.default_rng(seed)
    coded, real = sample.model(), sample.model()
    fed = list(coded.subgraphs[0].inputs)
    for index in weights_of(sample):
        quantize(coded, real, index, kind, axis, rng)
    kept = [at for at, index in enumerate(fed) if index not in weights_of(sample)]
    coded.subgraphs[0].inputs = real.subgraphs[0].inputs = [fed[at] for at in kept]
    inputs = [sample.inputs[at] for at in kept]
    with tw.load(packed(coded), device=device) as model:
        got = list(model.run(dict(zip(model.inputs, inputs, strict=True))).values())
    assert_same(got, litert(packed(real), inputs, sample.case.resolver), 1e-5)


@pytest.mark.parametrize("kind", ["int8", *(slow(kind) for kind in ENDS if kind != "int8")])
@pytest.mark.parametrize("operator", WEIGHTED)
def test_weights_under_floats_stand_for_their_real_values(operator, kind):
    for seed, axis in enumerate([None, 0, 1, -2, -1]):
        check_real_weights(operator, kind, axis, seed, "reference")


@pytest.mark.parametrize("operator", ["FULLY_CONNECTED", "EMBEDDING_LOOKUP"])
def test_weights_under_floats_on_devices(device, operator):
    check_real_weights(operator, "uint8", 0, 0, device)


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOAT_CASES)
def test_no_float_operator_takes_codes_for_values(name):
    sample, rng = Sample(FLOAT_CASES[name], 0), np.random.default_rng(0)
    graph = sample.model().subgraphs[0]
    for index, tensor in enumerate(graph.tensors):
        if tensor.buffer and tensor.type == schema.TensorType.FLOAT32 and not tensor.sparsity:
            coded, real = sample.model(), sample.model()
            quantize(coded, real, index, "int8", None, rng)
            with suppress(tw.Error):
                assert_same(sample.run(coded), sample.run(real), 1e-5)


def test_old_files_hold_signed_weights_in_uint8():
    codes, x = np.int8([[-100, 3, 127], [5, -1, -127]]), np.float32([[127, -50, 20]])
    weights = constant(codes.view(np.uint8), 0.5)
    data = file_of(chain(Op("FULLY_CONNECTED", [given(x), weights], [result()])))
    got = tw.load(data, device="reference")(x)
    assert_same([got, got], [np.float32(0.5) * (x @ codes.T), *litert(data, [x])], 1e-6)


def edits(sample):
    """For each quantized tensor: its index, and the file with another scale or zero point."""
    for index, tensor in enumerate(sample.model().subgraphs[0].tensors):
        for field in ("scale", "zeroPoint") if tensor.quantization else ():
            model = sample.model()
            coding = model.subgraphs[0].tensors[index].quantization
            if field == "scale":
                coding.scale = coding.scale * np.float32(1.3)
            else:
                coding.zeroPoint = coding.zeroPoint + (5 if coding.zeroPoint[0] < 100 else -5)
            yield index, field, model


@pytest.mark.parametrize("name", CODED_CASES)
def test_another_scale_or_zero_point_does_what_it_does_in_litert(name):
    sample = Sample(CODED_CASES[name], 1)
    effects = {(at, field): sample.effect(model) for at, field, model in edits(sample)}
    assert effects
    assert [edit for edit, effect in effects.items() if effect == Effect.OVERLOOKED] == []
    if sample.case.op in PRODUCTS or sample.case.op in RECURRENT:
        # A state starts at its zero point, whichever that is.
        model = sample.model()
        tensors = model.subgraphs[0].tensors
        operands = [at for at in sample.node(model).inputs if not tensors[at].isVariable]
        assert [at for at in operands if effects.get((at, "zeroPoint")) == Effect.HARMLESS] == []


@pytest.mark.parametrize("operator", PRODUCTS[:4])
def test_a_bias_on_another_scale_is_refused(operator):
    case = next(
        case for case in CODED_CASES.values() if (case.op, case.dtype) == (operator, "int8")
    )
    for sample in (Sample(case, seed) for seed in range(6)):
        model = sample.model()
        last = model.subgraphs[0].tensors[sample.node(model).inputs[-1]]
        if last.type == schema.TensorType.INT32:
            last.quantization.scale = last.quantization.scale * np.float32(100)
            with pytest.raises(tw.ModelError, match="scale of the bias"):
                sample.run(model)
            return
    pytest.fail("no case has a bias")


def test_accumulators_as_a_result_take_no_zero_point():
    a, b = given(np.int8([[1, 2]]), 0.1, 3), given(np.int8([[3], [4]]), 0.1)
    with pytest.raises(tw.ModelError, match="zero point"):
        tw.load(file_of(chain(Op("BATCH_MATMUL", [a, b], [result("int32")]))), device="reference")

"""bfloat16, 8-bit floats and 4-bit codes inside a model, against ONNX Runtime."""

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_models import assert_matches_runtime, model_of, run

import tilework as tw

EIGHT = ["FLOAT8E4M3FN", "FLOAT8E4M3FNUZ", "FLOAT8E5M2", "FLOAT8E5M2FNUZ"]
# Every finite half, which includes each tie of these types.
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
X = np.append(HALVES[np.isfinite(HALVES)], np.float32([np.nan, 1e9, -1e9]))


def there_and_back(name, saturate=1):
    there = helper.make_node("Cast", ["x"], ["n"], to=getattr(TensorProto, name), saturate=saturate)
    back = helper.make_node("Cast", ["n"], ["y"], to=TensorProto.FLOAT)
    return model_of([there, back], {"x": X}), {"x": X}


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("name", ["BFLOAT16", *EIGHT])
def test_a_cast_rounds(name, saturate):
    model, inputs = there_and_back(name, saturate)
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    largest = np.nanmax(
        np.nan_to_num(np.arange(256, dtype=np.uint8).view(dtype).astype(float), posinf=0)
    )
    clipped = np.clip(X, -largest, largest) if saturate and name in EIGHT else X
    np.testing.assert_array_equal(run(model, inputs)[0], clipped.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("name", ["BFLOAT16", "FLOAT8E4M3FN"])
def test_on_the_device(device, name):
    assert_matches_runtime(*there_and_back(name), device, tolerance=0)


@pytest.mark.parametrize("name", EIGHT)
def test_quantized_activations_and_weights(name):
    code, rng = getattr(TensorProto, name), np.random.default_rng(0)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["codes"]),
        helper.make_node("DequantizeLinear", ["codes", "scale", "zero"], ["a"]),
        helper.make_node("DequantizeLinear", ["w", "scales"], ["b"]),
        helper.make_node("MatMul", ["a", "b"], ["y"]),
    ]
    constants = {
        "scale": np.float32(0.01),
        "scales": np.float32([0.5, 0.3, 2]),
        "zero": helper.make_tensor("zero", code, (), [0.0]),
        "w": helper.make_tensor("w", code, (8, 3), rng.normal(size=24)),
    }
    inputs = {"x": rng.standard_normal((5, 8), np.float32)}
    assert_matches_runtime(model_of(nodes, inputs, constants=constants), inputs)


@pytest.mark.parametrize("code", [TensorProto.INT4, TensorProto.UINT4])
def test_codes_of_four_bits_saturate(device, code):
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["offset"]),
        helper.make_node("DequantizeLinear", ["offset", "scale", "zero"], ["a"]),
        helper.make_node("QuantizeLinear", ["x", "scale"], ["plain"], output_dtype=code),
        helper.make_node("DequantizeLinear", ["plain", "scale"], ["b"]),
        helper.make_node("Concat", ["a", "b"], ["y"], axis=0),
    ]
    constants = {"scale": np.float32(0.5), "zero": helper.make_tensor("zero", code, (), [3])}
    inputs = {"x": np.arange(-40, 40, dtype=np.float32) / 4}
    model = model_of(nodes, inputs, constants=constants)
    assert_matches_runtime(model, inputs, device, tolerance=0)


def test_a_narrow_output_says_what_to_do():
    model, inputs = there_and_back("BFLOAT16")
    model.graph.output.append(helper.make_tensor_value_info("n", TensorProto.BFLOAT16, X.shape))
    with pytest.raises(tw.UnsupportedError, match="cast its inputs and outputs"):
        run(model, inputs)

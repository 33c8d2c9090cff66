"""bfloat16, 8-bit floats and packed codes inside a model, against ONNX Runtime."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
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


@pytest.mark.parametrize("name", ["INT4", "UINT4", "INT2", "UINT2"])
def test_packed_codes_saturate(device, name):
    code = getattr(TensorProto, name)
    nodes = [
        helper.make_node("QuantizeLinear", ["x", "scale", "zero"], ["offset"]),
        helper.make_node("DequantizeLinear", ["offset", "scale", "zero"], ["a"]),
        helper.make_node("QuantizeLinear", ["x", "scale"], ["plain"], output_dtype=code),
        helper.make_node("DequantizeLinear", ["plain", "scale"], ["b"]),
        helper.make_node("Concat", ["a", "b"], ["y"], axis=0),
    ]
    constants = {"scale": np.float32(0.5), "zero": helper.make_tensor("zero", code, (), [1])}
    inputs = {"x": np.arange(-40, 40, dtype=np.float32) / 4}
    model = model_of(nodes, inputs, constants=constants, version=25)
    assert_matches_runtime(model, inputs, device, tolerance=0)


@pytest.mark.parametrize("name", ["INT4", "INT2", "UINT2"])
def test_packed_weights_are_moved_and_read_from_outside(one_device, tmp_path, name):
    dtype = helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name))
    codes = np.random.default_rng(0).integers(0, 16, (3, 64)).astype(dtype)
    nodes = [
        helper.make_node("Transpose", ["w"], ["t"]),
        helper.make_node("DequantizeLinear", ["t", "scales"], ["b"], axis=0, block_size=32),
        helper.make_node("MatMul", ["x", "b"], ["y"]),
    ]
    scales, x = np.float32([[1, 2, 3], [4, 5, 6]]), np.arange(64, dtype=np.float32)[None]
    constants = {"w": numpy_helper.from_array(codes, "w"), "scales": scales}
    model = model_of(nodes, {"x": x}, constants=constants, version=25)
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, size_threshold=0)
    want = x @ (codes.astype(np.float32).T * scales.repeat(32, 0))
    np.testing.assert_array_equal(tw.load(tmp_path / "m.onnx", device=one_device)(x), want)


def test_a_narrow_output_says_what_to_do():
    model, inputs = there_and_back("BFLOAT16")
    model.graph.output.append(helper.make_tensor_value_info("n", TensorProto.BFLOAT16, X.shape))
    with pytest.raises(tw.UnsupportedError, match="cast its inputs and outputs"):
        run(model, inputs)

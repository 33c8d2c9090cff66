"""`tw.custom_operator`."""

import pickle

import numpy as np
import onnx
import pytest
from flatbuffers import flexbuffers
from support.tflite_models import Op, chain, file_of, given, result

import tilework as tw
from tilework.api import custom

MODEL = onnx.parser.parse_model("""<ir_version: 10, opset_import: ["": 21, "com.example": 1]>
g (float[n,3] x) => (float[n,3] y, float[n] z) {
  t, z = com.example.Shifted <gain=2.0, mode="up", shift=float[3] {1, 2, 3}> (x, )
  y = Relu(t)
}""")


@pytest.fixture(autouse=True)
def own_operators(monkeypatch):
    monkeypatch.setattr(custom, "_registered", {})


def shifted(x, bias=None, *, gain, mode, shift):
    assert (bias, mode) == (None, "up")
    return x * gain + shift, tw.sum(x, axis=1)


def test_an_onnx_operator_joins_the_plan(one_device):
    with pytest.raises(tw.UnsupportedError, match=r"com\.example\.Shifted"):
        tw.load(MODEL, device=one_device)
    tw.custom_operator("Shifted", domain="com.example")(shifted)
    model = tw.load(MODEL, device=one_device)
    # Neither a loaded model nor a stored plan may stand in for the other function.
    tw.custom_operator("com.example.Shifted", lambda x, *_, **__: (x, tw.max(x, axis=1)))
    for rows in (2, 3, 5):
        x = np.random.default_rng(rows).standard_normal((rows, 3), "float32")
        y, z = model(x)
        np.testing.assert_allclose(y, np.maximum(2 * x + [1, 2, 3], 0), atol=1e-6)
        np.testing.assert_allclose(z, x.sum(1), atol=1e-6)
    np.testing.assert_array_equal(tw.load(MODEL, device=one_device)(x)[1], x.max(1))


def doubled(x, *, gain):
    return tw.dequantize(x) * gain


def test_a_tflite_operator_gets_its_options_and_gives_the_file_s_codes():
    x = np.int8([-3, 0, 10, 100])
    made = [result("int8", 0.25, 1)]
    data = file_of(chain(Op("Gain", [given(x, 0.5)], made, flexbuffers.Dumps({"gain": 3}))))
    tw.custom_operator("Gain", doubled)
    model = tw.load(data, device="reference")
    assert model(x).tolist() == [-17, 1, 61, 127]


def test_a_pickle_carries_the_function():
    tw.custom_operator("com.example.Shifted", lambda x, *_, **__: (x, x))
    tw.custom_operator("Relu", tw.abs)
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]> g (float[1] x) => (float[1] y) { y = Relu(x) }'
    )
    saved = pickle.dumps(tw.load(model, device="reference"))
    custom._registered.clear()
    assert pickle.loads(saved)(np.float32([-2])) == 2


@pytest.mark.parametrize(
    ("fn", "words"),
    [
        (lambda x, *_, **__: x, "gives 1 results, not 2"),
        (lambda x, *_: (x, x), "unexpected keyword"),
        (lambda x, *_, **__: (None, None), "must return a tensor"),
    ],
)
def test_a_wrong_function_names_the_layer(fn, words):
    tw.custom_operator("com.example.Shifted", fn)
    with pytest.raises(tw.Error, match=f"Shifted.*{words}"):
        tw.load(MODEL, device="reference")(np.ones((2, 3), "float32"))

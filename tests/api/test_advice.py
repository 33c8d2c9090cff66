"""Every refusal of a file says what its user can do, once."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import graph_of, model_of, one_node
from support.tflite_models import Op, Tensor, chain, file_of, given

import tilework as tw

X = np.ones((1, 2, 4), "float32")


def onnx_node(*arguments, **options):
    return one_node(*arguments, **options)[0].SerializeToString()


def tflite_node(name, x, inputs=1):
    return file_of(chain(Op(name, [x] * inputs, [Tensor(x.dtype, scale=x.scale)])))


REFUSED = {
    "before that step, or supply": onnx_node("com.microsoft.MurmurHash3", X),
    "without that layer, or supply": onnx_node("Relu", X, slope=2),
    "int64 in place of uint64": onnx_node("Identity", X.astype("uint64")),
    "pairs of float32": onnx_node("Identity", X.astype("complex64")),
    "has no strings": onnx_node("StringNormalizer", X),
    "for inference": onnx_node("Dropout", X, np.float32(0.5), np.bool_(True)),
    "version_converter": onnx_node("Relu", X, version=99),
    "smaller parts": onnx_node("Reshape", X, np.array([1] * 99 + [8])),
    "with float32 activations": tflite_node("ADD", Tensor("float8_e5m2", X.shape, X), 2),
    "recurrent layers in float32": tflite_node(
        "UNIDIRECTIONAL_SEQUENCE_LSTM", given(X.astype("int16"), 0.1)
    ),
    "int64 in place of uint64$": tflite_node("ABS", given(X.astype("uint64"))),
    "without SELECT_TF_OPS": tflite_node("FlexErf", given(X)),
    "with tw.custom_operator": tflite_node("LSH_PROJECTION", given(X), 2),
}


@pytest.mark.parametrize("advice", REFUSED)
def test_at_load(advice):
    with pytest.raises(tw.UnsupportedError, match=advice) as refusal:
        tw.load(REFUSED[advice], device="reference")
    assert str(refusal.value).count(". ") <= 1 + ("activations" in advice), "more than one remedy"


def test_behind_a_branch_that_only_a_call_takes():
    def branch(node):
        return graph_of([node], {}, ["z"])

    branches = {
        "then_branch": branch(helper.make_node("Dropout", ["x", "half", "flag"], ["z"])),
        "else_branch": branch(helper.make_node("Relu", ["x"], ["z"])),
    }
    inputs = {"x": X, "flag": np.array(True)}
    nodes = [helper.make_node("If", ["flag"], ["y"], **branches)]
    file = model_of(nodes, inputs, constants={"half": np.float32(0.5)}).SerializeToString()
    model = tw.load(file, device="reference")
    with pytest.raises(tw.UnsupportedError, match=r"Dropout.*training mode\. [^.]* for inference"):
        model.run(inputs)

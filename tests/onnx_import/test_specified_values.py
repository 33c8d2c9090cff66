"""Corners where ONNX Runtime has no answer or a wrong one, worked out from the specification."""

import numpy as np
import pytest
from onnx import TensorProto, helper, parser
from support.onnx_draws import Draw
from support.onnx_models import (
    MICROSOFT,
    assert_close,
    assert_matches_runtime,
    model_of,
    one_node,
    run,
)

import tilework as tw


def test_the_loss_of_a_confident_prediction(device):
    scores = np.float32([[20, 3, 2, -1, 0], [9, 0, -2, 1, -30], [4, 4, -9, 4, 0]])
    model, inputs = one_node("SoftmaxCrossEntropyLoss", scores, [0, 0, 1], reduction="none")
    want = np.log(np.exp(scores.astype(float) - scores[:, :1]).sum(1))
    np.testing.assert_allclose(run(model, inputs, device)[0], want, 1e-5)


@pytest.mark.parametrize("size", [[1, 3, 1, 6], [1, 1, 2, 1, 3]], ids=str)
def test_an_affine_grid_of_one_image(size, device):
    rank = len(size) - 2
    theta = Draw(0).floats(1, rank, rank + 1)
    assert_matches_runtime(*one_node("AffineGrid", theta, size, align_corners=rank - 2), device)


@pytest.mark.parametrize(("auto_pad", "start"), [("SAME_UPPER", 2), ("SAME_LOWER", 1)])
def test_same_padding_of_a_transposed_kernel_shorter_than_its_stride(auto_pad, start):
    x, w = np.float32([[[1, 2, 3]]]), np.float32([[[1, 10]]])
    want = np.zeros((3, 5), np.float32)
    want[:, start : start + 2] = np.outer(x, w)
    got = run(*one_node("ConvTranspose", x, w, strides=[5], auto_pad=auto_pad))
    assert_close(got, [want.reshape(1, 1, 15)])


def test_wide_integers_keep_their_digits_in_real_arithmetic(device):
    x = Draw(0).indices(2**26, 2**27, 1, 1, 2, 2, dtype="int32") * 4 + 1
    corners = np.float32([[[[-1, -1], [1, -1]], [[-1, 1], [1, 1]]]])
    halves = np.float32([1, 1, 1, 0.5])
    for node, want in (
        (one_node("GridSample", x, corners, mode="nearest", align_corners=1), x),
        (one_node("Col2Im", x.reshape(1, 1, 4), [2, 2], [1, 1]), x),
        (one_node("Shrink", x, bias=2.0), x - 2),
        (one_node("Resize", x, None, halves, mode="linear"), (x[..., :1] + x[..., 1:]) // 2),
        (one_node("Gemm", x[0, 0], np.int32([[2, 0], [0, 2]]), alpha=0.5), x[0, 0]),
        (one_node("Pow", np.int32([139020]), np.float32(1.5)), np.int32([139020**1.5])),
    ):
        assert_close(run(*node, device), [want])


def test_a_large_odd_power_keeps_its_sign(device):
    powers = np.array([2**24 + 1, 2**24 + 2, -(2**30) - 1, 3])
    (y,) = run(*one_node("Pow", np.float32([-1, -1, -1, -2]), powers, fed=2), device)
    np.testing.assert_allclose(y, [-1, 1, -1, -8], 1e-6)


def test_quantization_parameters_that_could_not_be_applied_are_refused():
    codes, scale, zero = Draw(0).codes("uint8", 3, 3), np.float32(0.1), np.uint8(3)
    with pytest.raises(tw.UnsupportedError, match="each column"):
        run(*one_node(f"{MICROSOFT}.MatMulIntegerToFloat", codes, codes, scale, scale, codes[0]))
    with pytest.raises(tw.ModelError, match="together"):
        run(*one_node(f"{MICROSOFT}.QGemm", *(codes, scale, zero) * 2, None, scale))


def calling(body):
    """A model that hands a 4-bit weight to a function of its own."""
    header = '<domain: "local", opset_import: ["" : 21]>'
    function = parser.parse_function(f"{header} f (a, s, w) => (b) {{ {body} }}")
    call = helper.make_node("f", ["x", "scale", "nibble"], ["y"], domain="local")
    nibble = helper.make_tensor("nibble", TensorProto.INT4, [], [-3])
    inputs = {"x": np.float32([50, -50]), "scale": np.array(2, np.float32)}
    return model_of([call], inputs, constants={"nibble": nibble}, functions=[function]), inputs


def test_a_function_does_not_take_four_bits_for_a_byte():
    assert run(*calling("b = DequantizeLinear(w, s)"))[0] == -6
    (ends,) = run(*calling("q = QuantizeLinear(a, s, w)  b = DequantizeLinear(q, s, w)"))
    assert ends.tolist() == [(7 + 3) * 2, (-8 + 3) * 2]
    with pytest.raises(tw.UnsupportedError, match="4-bit input"):
        run(*calling("q = QuantizeLinear(a, s, w)  b = BitCast<to = 2>(q)"))
    with pytest.raises(tw.UnsupportedError, match="4-bit output"):
        run(*calling("b = Constant<value = int4[1] {3}>()"))

"""Each refusal names its argument, and `tw.infer` gives the very same one without a device."""

import numpy as np
import pytest

import tilework as tw

QUANT = tw.Quant(0.5, 1)
MATRIX, EMPTY = tw.Spec((2, 3), "float32"), tw.Spec((2, 0), "float32")
IMAGE, SUMS = tw.Spec((1, 5, 5, 4), "float32"), tw.Spec((2, 3), "int32")
BYTES, CODES = tw.Spec((3, 3), "int8"), tw.Spec((3, 3), "int8", QUANT)
ROW_CODES = tw.Spec((3, 3), "int8", tw.Quant([1, 2, 3], axis=0))
FILTERS = np.ones((6, 3, 3, 4), "float32")

CASES = [
    ("axis", MATRIX, lambda x: tw.sum(x, 2)),
    ("axis", MATRIX, lambda x: tw.sum(x, (0, -2))),
    ("axis", MATRIX, lambda x: tw.sum(x, 1.0)),
    ("axis", MATRIX, lambda x: tw.mean(x, "1")),
    ("axis", MATRIX, lambda x: tw.mean(x, {1: 2})),
    ("axis", MATRIX, lambda x: tw.argmax(x, (0, 1))),
    ("axis", MATRIX, lambda x: tw.softmax(x, -3)),
    ("axis", MATRIX, lambda x: tw.stack([x, x], 3)),
    ("axis", MATRIX, lambda x: tw.squeeze(x, 0)),
    ("axis", EMPTY, lambda x: tw.max(x, 1)),
    ("axis", EMPTY, tw.min),
    ("axis", EMPTY, tw.argmin),
    ("axes", MATRIX, lambda x: x.transpose(0)),
    ("dtype", MATRIX, lambda x: tw.argmax(x, dtype="int8")),
    ("dtype", MATRIX, lambda x: x.astype("complex64")),
    ("dtype", SUMS, lambda x: tw.requantize(x, 1, 0, dtype="float32")),
    ("out_quant", MATRIX, lambda x: tw.sum(x, out_quant=QUANT)),
    ("out_quant", CODES, lambda x: tw.sum(x, out_quant=0.5)),
    ("out_quant", CODES, lambda x: tw.sum(x, out_quant=tw.Quant(1, 200))),
    ("out_quant", CODES, lambda x: x @ x),
    ("out_quant", CODES, lambda x: tw.fully_connected(x, x)),
    ("out_quant", CODES, lambda x: tw.conv2d(x[None, None], x[:, None, None])),
    ("out_quant", MATRIX, lambda x: tw.matmul(x, x.T, out_quant=QUANT)),
    ("both be quantized", CODES, lambda x: tw.matmul(x, np.ones((3, 3)), out_quant=QUANT)),
    ("^a must", ROW_CODES, lambda x: tw.matmul(x, x.T, out_quant=QUANT)),
    ("^b may", ROW_CODES, lambda x: tw.matmul(x[0], x, out_quant=QUANT)),
    ("a and b", MATRIX, lambda x: x @ x),
    ("^a must", MATRIX, lambda x: tw.matmul_integer(x, x.T)),
    ("^b: the type", MATRIX, lambda x: x + np.ones(3, complex)),
    ("^b: 300", BYTES, lambda x: x + 300),
    ("broadcast", MATRIX, lambda x: x + x.T),
    ("a_zero_point", BYTES, lambda x: tw.matmul_integer(x, x, 128)),
    ("a_zero_point", BYTES, lambda x: tw.matmul_integer(x, x, 0.5)),
    ("b_zero_point", BYTES, lambda x: tw.matmul_integer(x, x, 0, [1, 2])),
    ("acc", MATRIX, lambda x: tw.requantize(x, 1, 0)),
    ("multiplier", SUMS, lambda x: tw.requantize(x, 0.5, 0)),
    ("multiplier", SUMS, lambda x: tw.requantize(x, 2**31, 0)),
    ("multiplier", SUMS, lambda x: tw.requantize(x, [1, 2], 0)),
    ("shift", SUMS, lambda x: tw.requantize(x, 1, 32)),
    ("zero_point", SUMS, lambda x: tw.requantize(x, 1, 0, 128)),
    ("weights", MATRIX, lambda x: tw.fully_connected(x, np.ones((2, 4)))),
    ("weights", IMAGE, lambda x: tw.conv2d(x, FILTERS[..., :3])),
    ("weights", IMAGE, lambda x: tw.conv2d(x, FILTERS[0])),
    ("bias", IMAGE, lambda x: tw.conv2d(x, FILTERS, np.ones(5))),
    ("bias", CODES, lambda x: tw.fully_connected(x, x, np.ones(3), out_quant=QUANT)),
    ("groups", IMAGE, lambda x: tw.conv2d(x, FILTERS[..., :1], groups=4)),
    ("groups", IMAGE, lambda x: tw.conv2d(x, FILTERS, groups=0)),
    ("weights", IMAGE, lambda x: tw.conv_transpose(x, FILTERS)),
    ("padding", IMAGE, lambda x: tw.conv_transpose(x, FILTERS[:4], padding=4)),
    ("stride", IMAGE, lambda x: tw.conv2d(x, FILTERS, stride=0)),
    ("dilation", IMAGE, lambda x: tw.conv2d(x, FILTERS, dilation=(1, 1, 1))),
    ("padding", IMAGE, lambda x: tw.conv2d(x, FILTERS, padding="full")),
    ("padding", IMAGE, lambda x: tw.conv2d(x, FILTERS, padding=-1)),
    ("activation", IMAGE, lambda x: tw.conv2d(x, FILTERS, activation="gelu")),
    ("layout", IMAGE, lambda x: tw.im2col(x, 3, layout="CHW")),
    ("kernel", IMAGE, lambda x: tw.im2col(x, 6)),
    ("^x must", MATRIX, lambda x: tw.max_pool(x, 2)),
    ("size", IMAGE, lambda x: tw.resize(x, (0, 2))),
    ("mode", IMAGE, lambda x: tw.resize(x, (2, 2), mode="sharp")),
    ("^k must", MATRIX, lambda x: tw.top_k(x, 4)),
    ("boxes", MATRIX, lambda x: tw.nms(x, x[:, 0], iou=0.5, score=0, limit=1)),
    ("shape", MATRIX, lambda x: x.reshape(4, -1)),
    ("shape", ROW_CODES, lambda x: x.reshape(9)),
    ("index", MATRIX, lambda x: x[2]),
    ("index", MATRIX, lambda x: x[0, 0, 0]),
    ("index", MATRIX, lambda x: x[:0.5]),
    ("indices", MATRIX, lambda x: x[x]),
    ("mask", MATRIX, lambda x: x[:, [True, False]]),
    ("pad_width", MATRIX, lambda x: tw.pad(x, -1)),
    ("constant_values", BYTES, lambda x: tw.pad(x, 1, constant_values=128)),
    ("constant_values", CODES, lambda x: tw.pad(x, 1, constant_values=64.0)),
    ("scale", MATRIX, lambda x: tw.layer_normalization(x, np.ones(2))),
    ("no quant", BYTES, tw.dequantize),
]


@pytest.mark.parametrize(("named", "spec", "fn"), CASES)
def test_refusals(named, spec, fn):
    x = tw.tensor(np.zeros(spec.shape, spec.dtype), device="reference", quant=spec.quant)
    with pytest.raises(tw.InputError, match=named) as running:
        fn(x)
    with pytest.raises(tw.InputError) as inferring:
        tw.infer(fn, spec)
    assert str(inferring.value) == str(running.value)


@pytest.mark.parametrize(
    ("value", "dtype", "quant"),
    [
        (256, "uint8", None),
        (-1, "uint32", None),
        (1.5, "int32", None),
        (np.nan, "int8", None),
        (70_000, "float16", None),
        (1e39, "float32", None),
        ("1", "float32", None),
        ([1, 2], "float32", None),
        (64.0, "int8", QUANT),
        (np.nan, "int8", QUANT),
    ],
)
def test_full_refuses_a_value_that_does_not_fit(value, dtype, quant):
    with pytest.raises(tw.InputError, match="value"):
        tw.full((2,), value, dtype, device="reference", quant=quant)

"""QOperator, QDQ and dynamically quantized layers, against ONNX Runtime."""

from functools import partial

import numpy as np
import pytest
from onnx import TensorProto, helper
from support.onnx_draws import Draw, sweep
from support.onnx_models import (
    MICROSOFT,
    assert_close,
    assert_matches_runtime,
    model_of,
    one_node,
    run,
    session,
)

import tilework as tw

BYTES = ("uint8", "int8")


def tensor(draw, dtype, *shape):
    """Codes, scale and zero point."""
    return draw.codes(dtype, *shape), *quant(draw, dtype)


def quant(draw, dtype, *shape, around=0.02):
    return draw.scales(*shape, around=around), draw.codes(dtype, *shape)


def qlinear_conv(draw):
    rank, groups, depth = draw.pick(1, 2, 2, 3), draw.pick(1, 1, 3), draw.pick(1, 3, 8)
    filters, size = groups * draw.pick(1, 4), draw.ints(rank, 1, 3)
    x = tensor(draw, "uint8", 2, groups * depth, *draw.ints(rank, 5, 8))
    w, w_scale, w_zero = tensor(draw, draw.pick(*BYTES), filters, depth, *size)
    return one_node(
        *("QLinearConv", *x, w, draw.pick(w_scale, draw.scales(filters)), w_zero),
        *quant(draw, "uint8", around=0.3),
        draw.maybe(draw.indices(-9000, 9000, filters, dtype="int32")),
        group=groups,
        pads=draw.ints(2 * rank, 0, 2),
        strides=draw.ints(rank, 1, 2),
        dilations=draw.ints(rank, 1, 2),
    )


def conv_integer(draw):
    x, w = draw.codes("uint8", 2, 6, 7, 5), draw.codes("uint8", 6, draw.pick(1, 3, 6), 3, 2)
    zeros = draw.maybe(draw.codes("uint8")), draw.maybe(draw.codes("uint8"))
    attributes = {"group": 6 // w.shape[1], "pads": draw.ints(4, 0, 2)}
    return one_node("ConvInteger", x, w, *zeros, fed=draw.pick(1, 4), **attributes)


def qlinear_matmul(draw):
    rows, depth, columns = draw.ints(3, 1, 20)
    a = tensor(draw, "uint8", *draw.pick((), (2,)), rows, depth)
    b = tensor(draw, draw.pick(*BYTES), depth, columns)
    return one_node("QLinearMatMul", *a, *b, *quant(draw, "uint8", around=draw.pick(0.01, 0.3)))


def qgemm(draw):
    flips, columns = {"transA": draw.flag(), "transB": draw.flag()}, draw.pick((), (7,))
    a = tensor(draw, "uint8", *(3, 9)[:: -1 if flips["transA"] else 1])
    b = draw.codes("uint8", *(9, 7)[:: -1 if flips["transB"] else 1])
    bias = draw.maybe(draw.indices(-9000, 9000, 7, dtype="int32"))
    result = draw.pick((), quant(draw, "uint8", around=0.2))
    operands = (*a, b, *quant(draw, "uint8", *columns), bias, *result)
    return one_node(f"{MICROSOFT}.QGemm", *operands, alpha=draw.pick(1.0, 0.3), **flips)


def binary(draw):
    dtype, name = draw.pick(*BYTES), draw.pick("QLinearAdd", "QLinearMul")
    a, b = tensor(draw, dtype, 2, 5, 7), tensor(draw, dtype, *draw.pick((2, 5, 7), (5, 1), ()))
    return one_node(f"{MICROSOFT}.{name}", *a, *b, *quant(draw, dtype), fed=draw.pick(1, 4))


def unary(draw):
    dtype, layout = draw.pick(*BYTES), {"channels_last": draw.flag()}
    pool = {"kernel_shape": [3, 2], "pads": [1, 0, 1, 1], "count_include_pad": draw.flag()}
    name, attributes = draw.pick(
        ("QLinearSigmoid", {}),
        ("QLinearLeakyRelu", {"alpha": 0.2}),
        ("QLinearGlobalAveragePool", layout),
        ("QLinearAveragePool", layout | pool),
        ("QLinearSoftmax", {"axis": draw.int(1, 3), "opset": draw.pick(11, 13)}),
    )
    result = quant(draw, dtype)
    if name == "QLinearSoftmax":
        result = np.float32(1 / 256), np.array(np.iinfo(dtype).min, dtype)
    return one_node(f"{MICROSOFT}.{name}", *tensor(draw, dtype, 2, 5, 6, 7), *result, **attributes)


def joined(draw):
    dtype = draw.pick(*BYTES)
    parts = *tensor(draw, dtype, 3, 5), *tensor(draw, dtype, 3, 5)
    if draw.flag():
        operands = *quant(draw, dtype), *parts
        return one_node(f"{MICROSOFT}.QLinearConcat", *operands, fed=3, axis=draw.int(-1, 1))
    return one_node(f"{MICROSOFT}.QLinearWhere", draw.floats(3, 5) > 0, *parts, *quant(draw, dtype))


def dynamic_matmul(draw):
    b, bias = draw.codes("uint8", 19, 6), draw.maybe(draw.floats(6))
    scale, zero = quant(draw, "uint8", *draw.pick((), (6,)))
    if draw.flag():
        a = draw.floats(2, 3, 19) + draw.pick(-9, 0, 9)
        return one_node(f"{MICROSOFT}.DynamicQuantizeMatMul", a, b, scale, zero, bias)
    a, a_scale, a_zero = tensor(draw, "uint8", 2, 3, 19)
    return one_node(f"{MICROSOFT}.MatMulIntegerToFloat", a, b, a_scale, scale, a_zero, zero, bias)


def matmul_n_bits(draw):
    bits, depth, block = draw.pick(4, 4, 8), draw.pick(32, 40, 96), draw.pick(16, 32)
    blocks = -(-depth // block)
    return one_node(
        f"{MICROSOFT}.MatMulNBits",
        *(draw.floats(2, 3, depth), draw.codes("uint8", 5, blocks, block * bits // 8)),
        *(draw.scales(5, blocks), draw.maybe(draw.codes("uint8", 5, -(-blocks * bits // 8)))),
        *(None, draw.maybe(draw.floats(5))),
        K=depth,
        N=5,
        bits=bits,
        block_size=block,
    )


def matmul_bnb4(draw):
    depth, block = draw.pick(21, 40, 64, 96), draw.pick(16, 64)
    return one_node(
        f"{MICROSOFT}.MatMulBnb4",
        *(draw.floats(2, 3, depth), draw.codes("uint8", -(-5 * depth // 2))),
        draw.scales(-(-5 * depth // block)),
        K=depth,
        N=5,
        block_size=block,
        quant_type=draw.int(0, 1),
    )


def gather_blocks(draw):
    inputs, bits = {"ids": draw.indices(-6, 5, 2, 3)}, draw.pick(4, 8)
    constants = {
        "data": draw.codes("uint8", 6, 8 * bits),
        "scales": draw.scales(6, 4),
        "zeros": draw.codes("uint8", 6, bits // 2),
    }
    if bits == 4 and draw.flag():
        code = draw.pick(TensorProto.INT4, TensorProto.UINT4)
        for name, shape in (("data", (6, 64)), ("zeros", (6, 4))):
            constants[name] = helper.make_tensor(name, code, shape, constants[name].tobytes(), True)
    names = ["data", "ids", "scales", "zeros"][: draw.int(3, 4)]
    node = helper.make_node(
        "GatherBlockQuantized", names, ["y"], domain=MICROSOFT, bits=bits, block_size=16
    )
    return model_of([node], inputs, constants=constants), inputs


def qdq(draw, operator=None):
    operator, dtype = operator or draw.pick("Conv", "MatMul", "Gemm"), draw.pick(*BYTES)
    x, w, axis, attributes = {
        "Conv": ((1, 8, 6, 7), (8, 8, 3, 3), 0, {"pads": [1, 2, 0, 1]}),
        "MatMul": ((2, 5, 24), (24, 8), 1, {}),
        "Gemm": ((5, 24), (8, 24), 0, {"transB": 1}),
    }[operator]
    inputs = {"x": draw.codes(dtype, *x)}
    constants = {"w": draw.codes("int8", *w), "b": draw.codes(draw.pick("int8", "int16"), 8)}
    for name, parts in {
        "x": quant(draw, dtype),
        "w": quant(draw, "int8", *draw.pick((), (8,))),
        "b": (draw.scales(around=1e-3), np.zeros((), constants["b"].dtype)),
        "y": quant(draw, dtype, around=0.4),
    }.items():
        constants |= dict(zip((f"{name}s", f"{name}z"), parts, strict=True))
    nodes = [
        *(
            helper.make_node("DequantizeLinear", [n, f"{n}s", f"{n}z"], [n.upper()], axis=axis)
            for n in "xwb"
        ),
        helper.make_node(
            operator, list("XW" if operator == "MatMul" else "XWB"), "t", **attributes
        ),
        helper.make_node(draw.pick("Relu", "LeakyRelu", "Identity"), "t", "u"),
        helper.make_node("QuantizeLinear", ["u", "ys", "yz"], "y"),
    ]
    return model_of(nodes, inputs, constants=constants), inputs


test_on_the_reference, test_on_a_device, test_at_length = sweep(
    *(qlinear_conv, conv_integer, qlinear_matmul, qgemm, binary, unary, joined),
    *(dynamic_matmul, matmul_n_bits, matmul_bnb4, gather_blocks, qdq),
    check=partial(assert_matches_runtime, steps=1),
)


@pytest.mark.parametrize("operator", ["Conv", "MatMul", "Gemm"])
def test_a_qdq_layer_is_one_integer_step(device, operator):
    model, inputs = qdq(Draw(0), operator)
    steps = tw.load(model.SerializeToString(), device=device).profile(inputs)
    (product,) = (step for step in steps if "t" in step.layers and "y" in step.layers)
    assert "i8" in product.kernel or "u8" in product.kernel


@pytest.mark.parametrize("b_type", BYTES)
@pytest.mark.parametrize("a_type", BYTES)
def test_extreme_codes_of_every_sign_multiply_exactly(device, a_type, b_type):
    a, b = (np.array([np.iinfo(t).min, np.iinfo(t).max], t) for t in (a_type, b_type))
    left, right = np.repeat(a[:, None], 70, 1), np.repeat(b[None], 70, 0)
    (got,) = run(*one_node("MatMulInteger", left, right, a[0], b[1], fed=2), device)
    np.testing.assert_array_equal(got, (left.astype(int) - a[0]) @ (right.astype(int) - b[1]))


@pytest.mark.parametrize("dtype", [*BYTES, "int16", "uint16"])
def test_quantizing_rounds_ties_to_even_and_saturates(device, dtype):
    x = np.float32([-np.inf, -3e38, -1e6, -1.25, -0.75, -0.25, 0.25, 0.75, 1.25, 1e6, 5e9, np.inf])
    (got,) = run(*one_node("QuantizeLinear", x, np.float32(0.5), np.array(3, dtype)), device)
    want = np.clip(np.rint(x.astype(float) * 2) + 3, np.iinfo(dtype).min, np.iinfo(dtype).max)
    np.testing.assert_array_equal(got, want.astype(dtype), strict=True)


@pytest.mark.parametrize("offset", [-9, 0, 9])
def test_dynamic_quantization_gives_the_same_bits(device, offset):
    model, inputs = one_node("DynamicQuantizeLinear", Draw(0).floats(9, 37) + offset, outputs=3)
    assert_matches_runtime(model, inputs, device, tolerance=0)


@pytest.mark.parametrize(
    ("weights", "channels", "precision"), [("int8", (), "fp32"), ("uint8", (8,), "fp16")]
)
def test_a_dynamically_quantized_layer_rescales_in_its_product(
    device, weights, channels, precision
):
    draw = Draw(0)
    # A scale this small has few digits as a half.
    inputs = {"x": draw.floats(2, 5, 24) * np.float32(1e-5)}
    constants = {
        "w": draw.codes(weights, 24, 8),
        "ws": draw.scales(*channels, around=100),
        "wz": np.array(120 * (weights == "uint8"), weights),
        "b": draw.floats(8),
    }
    nodes = [
        helper.make_node("DynamicQuantizeLinear", "x", ["q", "qs", "qz"]),
        helper.make_node("MatMulInteger", ["q", "w", "qz", "wz"], "t"),
        helper.make_node("Cast", "t", "f", to=TensorProto.FLOAT),
        helper.make_node("Mul", ["qs", "ws"], "s"),
        helper.make_node("Mul", "fs", "r"),
        helper.make_node("Add", "br", "y"),
    ]
    model = model_of(nodes, inputs, constants=constants)
    loaded = tw.load(model.SerializeToString(), device=device, precision=precision)
    assert_close([loaded(inputs["x"])], session(model).run(None, inputs))
    steps = loaded.profile(inputs)
    assert len(steps) <= 6 + (weights == "uint8")
    assert steps[-1].kernel.startswith("matmul") and "y" in steps[-1].layers

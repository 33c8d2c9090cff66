"""Generators for int16 activations: quantized ones ("16x8"), and plain ones."""

import numpy as np

from support.tflite_cases import case
from support.tflite_cases_layers import geometry, transposed_shapes
from support.tflite_models import constant, given, like, options, result

INT32_TYPE, INT64_TYPE = 2, 4


def codes(draw, *shape, scale=None):
    array = draw.rng.integers(-(2**15), 2**15, shape, np.int16)
    return given(array, np.float32(scale or draw.rng.uniform(5e-5, 4e-4)))


def every_code(draw, scale=None):
    return given(np.arange(-(2**15), 2**15).astype(np.int16), codes(draw, scale=scale).scale)


def output(draw, scale):
    return result("int16", np.float32(float(scale) * draw.pick(draw.rng.uniform(0.5, 2), 4 / 3)))


@case("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED", "int16")
def short_layers(draw):
    settings = geometry(draw, dilated=draw.op != "TRANSPOSE_CONV")
    x, shape, axis = codes(draw, 2, 9, 8, 6), (6, 3, 2, 6), 0
    if draw.op == "DEPTHWISE_CONV_2D":
        shape, axis, settings = (1, 3, 2, 6), 3, settings | {"depth_multiplier": 1}
    elif draw.op == "FULLY_CONNECTED":
        shape, settings = (6, 48), draw.activation()
    elif draw.op == "TRANSPOSE_CONV":
        image, source, window = transposed_shapes(draw, settings, "hw")
        x, shape = codes(draw, 2, *source, 6), (6, *window, 6)
    scales = draw.pick(draw.rng.uniform(0.002, 0.004, 6), 0.003)
    weights = constant(np.maximum(draw.array(shape, "int8"), -127), scales, axis=axis)
    dtype = "int64" if axis else draw.pick("int64", "int32")
    if not axis:
        settings["quantized_bias_type"] = INT32_TYPE if dtype == "int32" else INT64_TYPE
    bias = constant(draw.array(6, dtype) * 999, x.scale * weights.scale)
    inputs = [[2, *image, 6], weights, x] if draw.op == "TRANSPOSE_CONV" else [x, weights]
    inputs += [bias] if "CONV_2D" in draw.op or draw.size() > 1 else []
    table = draw.op.title().replace("_", "")
    return draw.node(inputs, output(draw, x.scale), options(table, **settings))


@case("FULLY_CONNECTED", "int16")
def short_sums_next_to_ties(draw):
    """The last bits of the multiplier decide the code, and some sums pass 32 bits."""
    scale, out = np.float32(draw.pick(0.1, 1 / 3, 0.7)), np.float32(draw.pick(6, 14, 3e5))
    ties = (draw.rng.integers(-(2**15), 2**15, (100, 1)) + 0.5) * float(out) / float(scale)
    bias = constant((ties + np.arange(-2, 3)).astype(np.int64).ravel(), scale)
    inputs = [given(np.zeros((1, 1), np.int16), scale), constant(np.ones((500, 1), np.int8), 1.0)]
    return draw.node([*inputs, bias], result("int16", out), options("FullyConnected"))


@case("BATCH_MATMUL", "int16")
def short_products(draw):
    a, b = codes(draw, 2, 5, 17), codes(draw, 17, 6)
    return draw.node([a, b], output(draw, a.scale * b.scale * 2**16), options("BatchMatMul"))


@case("ADD SUB", "int16")
def short_sums(draw):
    a, b = codes(draw, 40, 30), codes(draw, *draw.pick((40, 30), (30,)))
    settings = options(draw.op.title(), pot_scale_int16=draw.flag(), **draw.activation())
    return draw.node([a, b], output(draw, a.scale + b.scale), settings)


@case("ADD SUB", "int16")
def sums_in_powers_of_two(draw):
    a, b = codes(draw, 40, 30, scale=2**-12), codes(draw, 40, 30, scale=2.0 ** -draw.size(12, 15))
    settings = options(draw.op.title(), pot_scale_int16=draw.flag(), **draw.activation())
    return draw.node([a, b], like(a), settings)


@case("MUL", "int16")
def short_multiples(draw):
    a, b = codes(draw, 40, 30), codes(draw, *draw.pick((40, 30), (30,)))
    return draw.node(
        [a, b], output(draw, a.scale * b.scale * 2**14), options("Mul", **draw.activation())
    )


@case("DIV", "int16")
def short_quotients(draw):
    a, b = codes(draw, 40, 30), codes(draw, 40, 30)
    # With a smaller quotient, LiteRT shifts by more than a word's width.
    a.data, b.data = a.data & ~0x200 | 0x100, b.data | 1
    return draw.node([a, b], output(draw, a.scale / b.scale / 2**12), options("Div"))


@case("ADD MUL ABS", "int16")
def plain_shorts(draw):
    inputs = [given(draw.array((4, 9)) // 8) for _ in range(1 if draw.op == "ABS" else 2)]
    return draw.node(inputs, result("int16"), options(draw.op.title()))


@case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", "int16")
def short_comparisons(draw):
    a, b = (given(draw.array(shape) // 50, draw.scale()) for shape in [(40, 1), 40])
    return draw.node([a, b], result("bool"))


@case("RELU RELU6 ABS EXP LOG GELU LEAKY_RELU RSQRT SQRT", "int16")
def short_functions(draw):
    x = every_code(draw)
    if draw.op == "GELU":
        # At some scales, the last bit of the C library's function decides one of LiteRT's samples.
        settings = options("Gelu", approximate=draw.flag())
        return draw.node([every_code(draw, 2e-4)], result("int16", 1.7e-4), settings)
    x.data = np.maximum(x.data, 0) if "SQRT" in draw.op else x.data
    settings = options("LeakyRelu", alpha=0.2) if draw.op == "LEAKY_RELU" else None
    return draw.node([x], output(draw, x.scale), settings)


@case("PRELU", "int16")
def short_slopes(draw):
    x = codes(draw, 2, 5, 9, 6)
    return draw.node([x, constant(draw.array(6, "int8"), 0.007)], output(draw, x.scale))


@case("LOGISTIC TANH", "int16")
def short_squashing(draw):
    return draw.node(
        [every_code(draw, draw.pick(None, 5e-4, 2**-12, 2**-11))], result("int16", 2**-15)
    )


@case("SOFTMAX", "int16")
def short_softmax(draw):
    x = codes(draw, 50, draw.pick(1, 5, 100))
    return draw.node([x], result("int16", 2**-15), options("Softmax", beta=draw.pick(1.0, 0.7)))


@case("MEAN SUM", "int16")
def short_reductions(draw):
    x, axes = codes(draw, 3, 7, 5, 9), draw.pick([1, 2], [-1])
    return draw.node([x, axes], output(draw, x.scale), options("Reducer", keep_dims=draw.flag()))


@case("RESIZE_BILINEAR", "int16")
def short_resizes(draw):
    x, mode = codes(draw, 1, 5, 7, 3), draw.pick("align_corners", "half_pixel_centers")
    size = [draw.size(2, 12), draw.size(2, 12)]
    return draw.node([x, size], like(x), options("ResizeBilinear", **{mode: draw.flag()}))

"""Generators for element-wise operators, reductions and normalisations."""

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

from support.tflite_cases import CODES, case
from support.tflite_models import Op, chain, constant, given, like, options, result

BUILTIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


def operands(draw):
    """Every pair of codes, or two shapes that broadcast."""
    if draw.is_coded and draw.flag():
        a, b = draw.every_code(), draw.every_code()
        return draw.tensor(a.data[:, None]), b
    shape = draw.shape()
    a, b = ([draw.pick(size, size, 1) for size in shape] for _ in range(2))
    return draw.input(a), draw.input(b[draw.size(0, len(b)) :])


def scale_of(tensor):
    return float(tensor.scale or 1)


@case("ADD SUB", f"float32 int32 int64 {CODES}")
def sums(draw):
    a, b = operands(draw)
    output = draw.output(max(scale_of(a), scale_of(b)), 0.5)
    return draw.node([a, b], output, options(draw.op.title(), **draw.activation()))


@case("MUL", f"float32 float16 int32 int64 {CODES}")
def products(draw):
    a, b = operands(draw)
    output = draw.output(scale_of(a) * scale_of(b), draw.pick(1, 1 / 64))
    return draw.node([a, b], output, options("Mul", **draw.activation()))


@case("DIV", f"float32 int32 {CODES}")
def quotients(draw):
    a, b = operands(draw)
    b.data[b.data == b.zero] = b.zero + 1
    # With a coarser output, LiteRT shifts by more than a word's width.
    output = draw.output(scale_of(a) / scale_of(b), 256)
    return draw.node([a, b], output, options("Div", **draw.activation()))


@case("FLOOR_DIV FLOOR_MOD", "float32 int32 int16")
def floored(draw):
    a, b = operands(draw)
    b.data[b.data == 0] = 7
    return draw.node([a, b], like(a))


@case("POW", "float32 int32")
def powers(draw):
    a, b = operands(draw)
    if draw.dtype == "int32" or draw.flag():
        return draw.node([given(a.data % 9 - 4), given(abs(b.data) // 1 % 5)], like(a))
    return draw.node([given(abs(a.data)), b], like(a))


@case("SQUARED_DIFFERENCE", "float32 int32 int8")
def squared_differences(draw):
    a, b = operands(draw)
    return draw.node([a, b], draw.output(max(scale_of(a), scale_of(b)) ** 2, 1 / 64))


@case("MAXIMUM MINIMUM", f"float32 int32 int64 int16 {CODES}")
def extremes(draw):
    a, b = operands(draw)
    return draw.node([a, draw.tensor(b.data, a)], like(a))


@case("ATAN2")
def angles(draw):
    y, x = np.meshgrid(*[np.float32([0, -0.0, 1, -1, *draw.array(4)])] * 2)
    return draw.node([given(y), given(x)], result())


@case("ADD_N", "float32 int32")
def many_terms(draw):
    shape = draw.shape()
    return draw.node([draw.input(shape) for _ in range(draw.size(2, 6))], result(draw.dtype))


@case("EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL", f"float32 int32 int64 {CODES}")
def comparisons(draw):
    a, b = operands(draw)
    if not draw.is_coded:
        a, b = given(a.data // 1 % 3), given(b.data // 1 % 3)
    return draw.node([a, b], result("bool"))


@case("LOGICAL_AND LOGICAL_OR EQUAL", "bool")
@case("BITWISE_XOR", "int16 int32 uint32")
def bits(draw):
    return draw.node(list(operands(draw)), result(draw.dtype))


@case("RIGHT_SHIFT", "int16 int32 uint32")
def shifts(draw):
    a, b = operands(draw)
    return draw.node([a, given(b.data // 25)], like(a))


@case("SELECT SELECT_V2", "float32 int32 int8")
def selections(draw):
    shape = (*draw.shape(0, 3), 2)
    part = shape[:1] if draw.op == "SELECT" else shape[-1:]
    a = draw.input(shape)
    condition = given(draw.array(draw.pick(shape, part, ()), "bool"))
    return draw.node([condition, a, draw.input(shape, a)], like(a))


@case("RELU RELU6 RELU_N1_TO_1 RELU_0_TO_1 HARD_SWISH", f"float32 {CODES}")
@case("ABS EXP", "float32 int8")
@case("NEG", "int8 int16")
@case("NEG", "float16")
@case("SIGN", "float64")
@case("TANH LOGISTIC", "float16", tolerance=1e-3)
@case("ELU", "float32 int8", resolver=BUILTIN)
@case("SIN COS FLOOR SQUARE")
@case("CEIL ROUND", resolver=BUILTIN)
@case("NEG SIGN ZEROS_LIKE", "float32 int32")
@case("LOGICAL_NOT", "bool")
def functions(draw):
    x = draw.every_code()
    if draw.op in ("FLOOR", "CEIL", "ROUND", "SIGN") and draw.dtype == "float32":
        x = given(np.round(x.data * 4) / 4)
    return draw.node([x], draw.output(scale_of(x)))


@case("LOG SQRT RSQRT", "float32 int8")
def functions_of_positives(draw):
    x = draw.every_code()
    x.data = np.maximum(x.data, x.zero) if draw.is_coded else abs(x.data)
    return draw.node([x], draw.output(0.03))


@case("RSQRT", "int8")
def inverse_roots_next_to_a_tie(draw):
    """Of these neighbouring output scales, the first few round 82.5 up."""
    x = given(np.int8([-124]), draw.scale(), -128)
    tie = np.float32(1 / (165 * np.sqrt(float(x.scale))))
    scales = tie + np.arange(-8, 32, dtype=np.float32) * np.spacing(tie)
    ops = [draw.node([x], result("int8", scale, -128)) for scale in scales]
    return chain(*ops, outputs=[op.outputs[0] for op in ops])


@case("LOGISTIC TANH", f"float32 {CODES}")
def squashing(draw):
    x = draw.every_code()
    if not draw.is_coded:
        return draw.node([x], result())
    lowest = np.iinfo(draw.dtype).min
    coding = (1 / 256, lowest) if draw.op == "LOGISTIC" else (1 / 128, lowest + 128)
    return draw.node([x], result(draw.dtype, *coding))


@case("GELU", f"float32 {CODES}")
def gelu(draw):
    x = draw.every_code()
    return draw.node([x], draw.output(scale_of(x)), options("Gelu", approximate=draw.flag()))


@case("LEAKY_RELU", f"float32 {CODES}")
def leaky(draw):
    x, alpha = draw.every_code(), draw.pick(0.1, 0.2, 0.0, 1.5, -0.5)
    return draw.node([x], draw.output(scale_of(x)), options("LeakyRelu", alpha=alpha))


@case("PRELU", f"float32 {CODES}")
def prelu(draw):
    x, slopes = draw.input((2, 5, 9, 6)), draw.input(draw.pick((6,), (1, 1, 6), (5, 9, 6)))
    slopes.is_constant, slopes.scale = True, slopes.scale and draw.pick(1 / 8, 0.007)
    return draw.node([x, slopes], draw.output(scale_of(x)))


@case("QUANTIZE", CODES)
def quantizing(draw):
    output = draw.output(0.05)
    halves = np.arange(-300, 300, dtype=np.float32) / 2 * output.scale
    return draw.node([given(np.concatenate([halves, np.nextafter(halves, 0)]))], output)


@case("QUANTIZE", CODES)
def requantizing(draw):
    x = draw.every_code()
    draw.dtype = draw.pick("int8", "uint8")
    return draw.node([x], draw.pick(draw.output(x.scale), result(draw.dtype, x.scale, 3)))


@case("DEQUANTIZE", f"float16 {CODES}")
def dequantizing(draw):
    return draw.node([draw.every_code()], result())


@case("CAST", "float32 int32 int64 int16 uint8 bool")
def casts(draw):
    target = draw.pick("float32", "int32", "int64", "int16", "bool", "float16")
    return draw.node([given(draw.array((3, 7)))], result(target))


@case("BITCAST", "float32 int32 int16 uint8")
def bitcasts(draw):
    target = np.dtype(draw.pick("uint32", "int32", "uint16", "int8"))
    parts = target.itemsize // np.dtype(draw.dtype).itemsize
    return draw.node([given(draw.array((3, parts if parts > 1 else 5)))], result(target))


@case("FAKE_QUANT", tolerance=0)
def faking(draw):
    bounds = {"min": draw.pick(-3.1, 0.0, -0.2), "max": draw.pick(6.0, 1.3)}
    settings = options("FakeQuant", num_bits=draw.pick(4, 8, 16), **bounds)
    return draw.node([draw.every_code()], result(), settings)


@case("BUCKETIZE", "float32 int32")
def buckets(draw):
    settings = options("Bucketize", boundaries=[-2.0, 0.0, 0.5, 300.0])
    return draw.node([given(draw.array((4, 9)) // 1)], result("int32"), settings)


@case("DIV MUL SUB SQUARED_DIFFERENCE", "int8")
def floats_between_codes(draw):
    """The scales make many exact ties, which any other rounding of the float steps would move."""
    a, b = (given(np.arange(1, 128, dtype=np.int8).reshape(shape), 0.1) for shape in [(-1, 1), -1])
    x, y, z, w = (result() for _ in range(4))
    return chain(
        Op("DEQUANTIZE", [a], [x]),
        Op("DEQUANTIZE", [b], [y]),
        Op(draw.op, [x, y], [z]),
        Op("ADD", [z, x], [w]),
        Op("QUANTIZE", [w], [result("int8", 0.2, -100)]),
    )


@case("MEAN SUM REDUCE_MAX REDUCE_MIN", f"float32 int32 int64 {CODES}")
@case("REDUCE_PROD", "float32 int32")
@case("REDUCE_ANY REDUCE_ALL", "bool")
def reductions(draw):
    x = draw.input(draw.shape())
    axes = [draw.axis(len(x.shape)) for _ in range(draw.size(1, 3))]
    if draw.op == "REDUCE_PROD":
        x.data = x.data % 2 + 1 if draw.dtype == "int32" else 1 + x.data / 16
    output = like(x) if draw.op.startswith("REDUCE") else draw.output(scale_of(x))
    return draw.node([x, axes], output, options("Reducer", keep_dims=draw.flag()))


@case("REDUCE_PROD", "int8")
def products_of_codes(draw):
    x = draw.input((draw.size(1, 2), 40, draw.size(1, 2)))
    axes, gain = draw.pick([0], [-1], [2, 0]), draw.pick(0.01, 1, 30)
    count = np.prod([x.shape[axis] for axis in axes])
    output = result("int8", np.float32(gain * (60 * x.scale) ** count / 60), draw.zero())
    return draw.node([x, axes], output, options("Reducer", keep_dims=draw.flag()))


@case("ARG_MAX ARG_MIN", f"float32 int32 bool {CODES}")
def indices_of_extremes(draw):
    x, dtype = draw.input(draw.shape()), draw.pick("int32", "int64")
    settings = options(
        draw.op.title().replace("_", ""), output_type={"int32": 2, "int64": 4}[dtype]
    )
    return draw.node([x, draw.axis(len(x.shape))], result(dtype), settings)


@case("TOPK_V2", f"float32 int32 {CODES}")
def best(draw):
    x = draw.input((*draw.shape(0, 2), draw.pick(7, 300)))
    return draw.node([x, draw.size(1, 7)], [like(x), result(draw.pick("int32", "int16"))])


@case("CUMSUM", "float32 int32")
def running_sums(draw):
    x = draw.input((*draw.shape(0, 2), draw.pick(5, 40)))
    settings = options("Cumsum", exclusive=draw.flag(), reverse=draw.flag())
    return draw.node([x, draw.axis(len(x.shape))], like(x), settings)


@case("SOFTMAX LOG_SOFTMAX L2_NORMALIZATION", f"float32 {CODES}")
def normalisations(draw):
    x = draw.input((*draw.shape(0, 2), 20, draw.pick(1, 2, 5, 21, 100)))
    settings = options("Softmax", beta=draw.pick(1.0, 0.5)) if draw.op == "SOFTMAX" else None
    if not draw.is_coded:
        return draw.node([x], result(), settings)
    x.scale *= draw.pick(1, 4)
    scale, zero = {"SOFTMAX": (1 / 256, 0), "LOG_SOFTMAX": (1 / 16, 255)}.get(draw.op, (2**-7, 128))
    return draw.node([x], result(draw.dtype, scale, zero + np.iinfo(draw.dtype).min), settings)


@case("SOFTMAX", CODES)
def softmax_to_int16(draw):
    output = result("int16", 2**-16, -(2**15))
    return draw.node([draw.input((4, 30))], output, options("Softmax", beta=1.0))


# The reference kernel leaves out each window's last channel, unlike TensorFlow and the default one.
@case("LOCAL_RESPONSE_NORMALIZATION", resolver=BUILTIN)
def local_response(draw):
    numbers = {"radius": draw.size(0, 9), "bias": 1.5, "alpha": 0.1, "beta": draw.pick(0.5, 0.75)}
    settings = options("LocalResponseNormalization", **numbers)
    return draw.node([draw.input((2, 3, 2, 7))], result(), settings)


@case("RFFT2D REAL IMAG COMPLEX_ABS")
def spectra(draw):
    x = draw.input((*draw.shape(0, 2), draw.size(1, 5), draw.size(5, 40)))
    lengths, bins = [draw.pick(1, 2, 4), draw.pick(8, 32)], result("complex64")
    last = "COMPLEX_ABS" if draw.op == "RFFT2D" else draw.op
    return chain(Op("RFFT2D", [x, lengths], [bins]), Op(last, [bins], [result()]))


@case("MUL", "complex64")
def complex_products(draw):
    x, bins, flat, product = (
        given(draw.array((3, 1, 16), "float32")),
        *map(result, ["complex64"] * 3),
    )
    return chain(
        Op("RFFT2D", [x, [1, 16]], [bins]),
        Op("RESHAPE", [bins, [3, 9]], [flat]),
        Op("MUL", [flat, constant(draw.array(9))], [product]),
        Op(draw.pick("CAST", "IMAG"), [product], [result()]),
    )

"""Generators for convolutions, products, pools, detection, audio features and control flow."""

import numpy as np
from ai_edge_litert.interpreter import OpResolverType
from flatbuffers import flexbuffers

from support.tflite_cases import CODES, case
from support.tflite_models import Graph, Op, Tensor, chain, constant, given, like, options, result

SAME, VALID = 0, 1
#: LiteRT also quantizes a dynamic-range layer's input, and Tilework does not.
HYBRID = {"dtypes": "hybrid", "tolerance": 0.03}


def weighted(draw, shape, weight_shape, axis=0):
    """An input, weights, a bias and an output that suit each other."""
    filters, is_hybrid = weight_shape[axis], draw.dtype == "hybrid"
    scales = draw.pick(draw.rng.uniform(0.002, 0.004, filters), 0.003)
    if is_hybrid or draw.dtype == "int8":
        # LiteRT's dynamic-range depthwise kernel needs a scale for each channel.
        scales = np.broadcast_to(scales, filters) if is_hybrid and axis else scales
        weights = constant(np.maximum(draw.array(weight_shape, "int8"), -127), scales, axis=axis)
    elif draw.dtype == "uint8":
        weights = constant(draw.array(weight_shape), 0.003, draw.zero())
    else:
        weights = draw.floats(*weight_shape)
    if not draw.is_coded:
        return given(draw.array(shape, "float32")), weights, draw.floats(filters), result()
    x = draw.input(shape)
    bias = constant(draw.array(filters, "int32") * 9, x.scale * weights.scale)
    return x, weights, bias, draw.output(x.scale * 0.003, 1 / 512)


def geometry(draw, axes="hw", dilated=True):
    settings = {"padding": draw.pick(SAME, VALID), **draw.activation()}
    for axis in axes:
        settings[f"stride_{axis}"] = draw.pick(1, 2, 3)
        if dilated:
            settings[f"dilation_{axis}_factor"] = draw.pick(1, 1, 2)
    return settings


def without_clamp(draw, settings):
    """A clamp would leave too little of a dynamic-range result for a relative error."""
    return settings | {"fused_activation_function": 0} if draw.dtype == "hybrid" else settings


@case("CONV_2D", f"float32 {CODES}")
@case("CONV_2D", **HYBRID)
def convolutions(draw):
    groups, depth = draw.pick(1, 1, 2) if draw.dtype != "hybrid" else 1, draw.size()
    shape = (draw.size(1, 2), draw.size(7, 10), draw.size(7, 10), depth * groups)
    *inputs, output = weighted(draw, shape, (3 * groups, draw.size(1, 4), draw.size(1, 3), depth))
    return draw.node(inputs, output, options("Conv2D", **without_clamp(draw, geometry(draw))))


@case("DEPTHWISE_CONV_2D", f"float32 {CODES}")
@case("DEPTHWISE_CONV_2D", **HYBRID)
def depthwise(draw):
    channels, multiplier = draw.size(2, 7), draw.pick(1, 1, 3)
    weights = (1, draw.size(1, 4), draw.size(1, 3), channels * multiplier)
    *inputs, output = weighted(draw, (2, 9, 8, channels), weights, axis=3)
    settings = without_clamp(draw, geometry(draw)) | {"depth_multiplier": multiplier}
    return draw.node(inputs, output, options("DepthwiseConv2D", **settings))


def transposed_shapes(draw, settings, axes):
    """The image that results, the one that is given, and the window."""
    window, image = ([draw.size(*ends) for _ in axes] for ends in [(1, 4), (7, 10)])
    source = []
    for axis, cells, length in zip(axes, window, image, strict=True):
        reach = (cells - 1) * settings.get(f"dilation_{axis}_factor", 1) * settings["padding"]
        source.append(-((reach - length) // settings[f"stride_{axis}"]))
    return image, source, window


@case("TRANSPOSE_CONV", f"float32 {CODES}")
@case("TRANSPOSE_CONV", **HYBRID)
def transposed(draw):
    settings = without_clamp(draw, geometry(draw, dilated=False))
    image, source, window = transposed_shapes(draw, settings, "hw")
    x, weights, bias, output = weighted(draw, (2, *source, 3), (5, *window, 3))
    if draw.dtype == "hybrid":
        weights.scale = np.broadcast_to(weights.scale, 5)
    inputs = [[2, *image, 5], weights, x, bias][: draw.size(3, 4)]
    return draw.node(inputs, output, options("TransposeConv", **settings))


@case("Convolution2DTransposeBias", resolver=OpResolverType.AUTO)
def mediapipe_transposed(draw):
    padding, stride, size = draw.pick(SAME, VALID), draw.size(1, 2), draw.size(2, 4)
    *inputs, output = weighted(draw, (1, 5, 6, 3), (2, size, size, 3))
    output.shape = (1, *(n * stride + (size - stride) * padding for n in (5, 6)), 2)
    return draw.node(inputs, output, np.int32([padding + 1, stride, stride]).tobytes())


@case("CONV_3D CONV_3D_TRANSPOSE")
def volumes(draw):
    settings = geometry(draw, "dhw")
    image, source, window = transposed_shapes(draw, settings, "dhw")
    weights = draw.floats(*window, 2, 3)
    if draw.op == "CONV_3D":
        inputs = [draw.input((1, *image, 2)), weights, draw.floats(3)]
    else:
        inputs = [[1, *image, 2], weights, draw.input((1, *source, 3)), draw.floats(2)]
    return draw.node(inputs, result(), options("Conv3D", **settings))


@case("FULLY_CONNECTED", f"float32 {CODES}")
@case("FULLY_CONNECTED", **HYBRID)
def dense(draw):
    depth = draw.size(4, 40)
    x, weights, bias, output = weighted(draw, (*draw.shape(1, 3), depth), (21, depth))
    settings = without_clamp(draw, {"keep_num_dims": draw.flag(), **draw.activation()})
    inputs = [x, weights, draw.pick(bias, bias, None)]
    return draw.node(inputs, output, options("FullyConnected", **settings))


@case("CONV_2D DEPTHWISE_CONV_2D TRANSPOSE_CONV FULLY_CONNECTED", CODES)
def accumulators_next_to_ties(draw):
    """So large that the last bits of the multiplier decide the code."""
    scales = (draw.rng.uniform(0.5, 1, 3) * [2e-3, 2e-4, 1]).astype(np.float32)
    ties = (np.arange(60, 70)[:, None] + 0.5) * float(scales[2]) / scales[:2].prod(dtype=float)
    if draw.op != "FULLY_CONNECTED":
        ties = ties - 1 / 2
    bias = constant((ties + np.arange(-20, 20)).astype(np.int32).ravel(), scales[0] * scales[1])
    count, strides = bias.shape[0], {"stride_w": 1, "stride_h": 1}
    shape, settings = {
        "CONV_2D": ((count, 1, 1, 1), options("Conv2D", **strides)),
        "DEPTHWISE_CONV_2D": ((1, 1, 1, count), options("DepthwiseConv2D", **strides)),
        "TRANSPOSE_CONV": ((count, 1, 1, 1), options("TransposeConv", **strides)),
        "FULLY_CONNECTED": ((count, 1), options("FullyConnected")),
    }[draw.op]
    x = given(np.zeros((1, 1, 1, 1), draw.dtype), scales[0])
    weights = constant(np.ones(shape, draw.dtype), scales[1])
    inputs = [[1, 1, 1, count], weights, x] if draw.op == "TRANSPOSE_CONV" else [x, weights]
    return draw.node([*inputs, bias], result(draw.dtype, scales[2]), settings)


@case("FULLY_CONNECTED", "int8")
def four_bit_weights(draw):
    x, weights, bias, _ = weighted(draw, (3, 10), (6, 10))
    weights.dtype, weights.data = "int4", draw.array(30)
    output = draw.output(x.scale * 0.003, 1 / 128)
    return draw.node([x, weights, bias], output, options("FullyConnected"))


@case("BATCH_MATMUL", "float32 int8")
def batched_products(draw):
    adjoints, depth = {"adj_x": draw.flag(), "adj_y": draw.flag()}, draw.pick(1, 3, 17)
    a = draw.input(draw.pick((), (2, 1), (3,)) + (19, depth)[:: -1 if adjoints["adj_x"] else 1])
    b = draw.input(draw.pick((), (1,), (3,)) + (depth, 25)[:: -1 if adjoints["adj_y"] else 1])
    b.is_constant = draw.flag()
    output = draw.output(float(a.scale or 1) * float(b.scale or 1), 1 if depth == 1 else 1 / 256)
    return draw.node([a, b], output, options("BatchMatMul", **adjoints))


@case("BATCH_MATMUL", **HYBRID)
def batched_products_by_weights(draw):
    weights = constant(draw.array((16, 7), "int8"), 0.01)
    x = given(draw.array((2, 5, 16), "float32"))
    return draw.node([x, weights], result(), options("BatchMatMul"))


@case("MAX_POOL_2D AVERAGE_POOL_2D", f"float32 {CODES}")
@case("L2_POOL_2D")
def pools(draw):
    x = draw.input((2, draw.size(5, 9), draw.size(5, 9), 3))
    window = {"filter_width": draw.size(), "filter_height": draw.size()}
    settings = geometry(draw, dilated=False)
    if settings["padding"] == SAME and draw.flag():
        window["filter_height"] = draw.size(6, 30)
    return draw.node([x], like(x), options("Pool2D", **window, **settings))


def detector(draw, **settings):
    count, classes = 300, draw.size(2, 4)
    anchors = np.hstack([draw.rng.random((count, 2)), draw.rng.uniform(0.1, 0.4, (count, 2))])
    offsets = draw.input((1, count, draw.pick(4, 6)))
    scores = draw.rng.random((1, count, classes + draw.size(0, 1)), np.float32)
    if draw.is_coded:
        scores = given((scores * 256).astype(np.uint8), 1 / 256)
        anchors = constant((anchors * 255).astype(np.uint8), 1 / 255)
    else:
        scores, anchors = given(scores), constant(anchors.astype(np.float32))
    scales = {"y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 6.0}
    settings = {"num_classes": classes, "nms_iou_threshold": 0.4, **scales, **settings}
    outputs = [result() for _ in range(4)]
    return draw.node([offsets, scores, anchors], outputs, flexbuffers.Dumps(settings))


@case("TFLite_Detection_PostProcess", "float32 uint8")
def best_classes(draw):
    """Enough boxes pass to fill every row, since LiteRT leaves the others unwritten."""
    labels = 1 if draw.is_coded else draw.size(1, 2)
    return detector(
        draw, max_detections=20, max_classes_per_detection=labels, nms_score_threshold=0.25
    )


@case("TFLite_Detection_PostProcess", "float32 uint8")
def class_by_class(draw):
    return detector(
        draw,
        max_detections=20,
        max_classes_per_detection=1,
        nms_score_threshold=draw.pick(0.25, 253 / 256),
        use_regular_nms=True,
        detections_per_class=draw.pick(4, 100),
    )


@case("NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5")
def suppression(draw):
    boxes, scores = (given(draw.rng.random(shape, np.float32)) for shape in [(40, 4), 40])
    inputs = [boxes, scores, draw.pick(3, 50), np.float32(0.4), np.float32(0.2)]
    if draw.op.endswith("4"):
        return draw.node(inputs, [result("int32"), result("int32")])
    sigma = np.float32(draw.pick(0, 0.3))
    return draw.node([*inputs, sigma], [result("int32"), result(), result("int32")])


@case("AudioSpectrogram")
def spectrograms(draw):
    settings = {"window_size": draw.pick(48, 64), "stride": 20, "magnitude_squared": draw.flag()}
    x = draw.input((draw.pick(200, 64, 333), draw.size(1, 2)))
    return draw.node([x], result(), flexbuffers.Dumps(settings))


@case("Mfcc")
def cepstra(draw):
    settings = {
        "lower_frequency_limit": draw.pick(20.0, 125.0),
        "upper_frequency_limit": draw.pick(4000.0, 7600.0),
        "filterbank_channel_count": draw.pick(20, 40),
        "dct_coefficient_count": 13,
    }
    power = given(draw.array((1, 3, 257)) ** 2)
    return draw.node([power, [16000]], result(), flexbuffers.Dumps(settings))


def body(*tensors):
    return [result(tensor.dtype, shape=tensor.shape) for tensor in tensors]


def applying(op, x, operand):
    (inner,), (output,) = body(x), body(x)
    return Graph([Op(op, [inner, operand], [output])], [inner], [output])


@case("IF")
def branches(draw):
    x, settings = draw.input((2, 3)), options("If", then_subgraph_index=1, else_subgraph_index=2)
    main = chain(draw.node([given([draw.flag()]), x], body(x), settings))
    return [main, applying("ADD", x, draw.floats(3)), applying("MUL", x, draw.floats(3))]


def loop(count, x, trips, step=1):
    """`x = x * x / 4`, while a count is below `trips`."""
    tested, given_state, next_state = (body(count, x) for _ in range(3))
    going, (square,) = result("bool"), body(x)
    steps = [
        Op("ADD", [given_state[0], step], [next_state[0]]),
        Op("MUL", [given_state[1], given_state[1]], [square]),
        Op("MUL", [square, np.float32(0.25)], [next_state[1]]),
    ]
    settings = options("While", cond_subgraph_index=1, body_subgraph_index=2)
    return [
        chain(Op("WHILE", [count, x], body(count, x), settings)),
        Graph([Op("LESS", [tested[0], trips], [going])], tested, [going]),
        Graph(steps, given_state, next_state),
    ]


@case("WHILE")
def loops(draw):
    number = draw.pick(np.int32, np.float32)
    count = draw.pick(given, constant)(number(0))
    return loop(count, draw.input((2, 3)), number(draw.size(0, 3)), number(1))


def handle(name):
    settings = options("VarHandle", container="", shared_name=name)
    return Op("VAR_HANDLE", [], [Tensor("resource")], settings)


def with_variable(initial, make_ops):
    """`make_ops` takes the variable's handle and gives the operators that use it."""
    first, second = handle("memory"), handle("memory")
    once = Op("CALL_ONCE", [], [], options("CallOnce", init_subgraph_index=1))
    setup = Graph([second, Op("ASSIGN_VARIABLE", [*second.outputs, initial], [])], [], [])
    return [chain(once, first, *make_ops(first.outputs)), setup]


@case("READ_VARIABLE")
def variables_that_keep_nothing(draw):
    """One is never written, or is written before it is read."""
    x, value = draw.input((2, 3)), result(shape=(2, 3))

    def use(variable):
        writes = [Op("ASSIGN_VARIABLE", [*variable, x], [])] * draw.flag()
        return [*writes, draw.node(variable, value), Op("MUL", [value, x], [result()])]

    return with_variable(draw.floats(2, 3), use)


@case("IF WHILE STABLEHLO_COMPOSITE", "int8")
def floats_between_codes_across_a_body(draw):
    """A quotient is made inside a body and quantized outside. The scales make many exact ties."""
    codes = given(np.repeat(np.arange(1, 128, dtype=np.int8), 127), 0.1)
    x = result(shape=codes.shape)
    divisors = np.tile(np.arange(1, 128, dtype=np.float32), 127) * np.float32(0.1)
    if draw.op == "WHILE":
        main, *bodies = loop(constant(np.int32(0)), x, 1)
        inner, step = bodies[1], main.ops[0]
        inner.ops[1:] = [Op("DIV", [inner.inputs[1], divisors], inner.outputs[1:])]
    elif draw.op == "IF":
        settings = options("If", then_subgraph_index=1, else_subgraph_index=1)
        step = draw.node([constant([True]), x], body(x), settings)
        bodies = [applying("DIV", x, divisors)]
    else:
        settings = options("StableHLOComposite", name="share", decomposition_subgraph_index=1)
        settings.compositeAttributes = list(flexbuffers.Dumps({}))
        step, bodies = draw.node([x], body(x), settings), [applying("DIV", x, divisors)]
    last = Op("QUANTIZE", step.outputs[-1:], [result("int8", 0.2, -100)])
    return [chain(Op("DEQUANTIZE", [codes], [x]), step, last), *bodies]


@case("STABLEHLO_COMPOSITE")
def composites(draw):
    x = draw.input((2, 3))
    settings = options("StableHLOComposite", name="shift", decomposition_subgraph_index=1)
    settings.compositeAttributes = list(flexbuffers.Dumps({}))
    return [chain(draw.node([x], body(x), settings)), applying("ADD", x, draw.floats(3))]

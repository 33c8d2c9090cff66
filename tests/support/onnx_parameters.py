"""A table of ONNX nodes which, between them, use every attribute and optional input.

In a row, `n` is a batch and `t` a length, so that the same table serves for sizes of 1 and 0.
"""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto, helper, numpy_helper, parser

from support.onnx_draws import Draw
from support.onnx_models import MICROSOFT

WINDOW = {"pads": [1, 0, 2, 1], "strides": [2, 1], "dilations": [1, 2]}
SAME = {"auto_pad": "SAME_LOWER"}
REDUCTIONS = ["L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "Sum", "SumSquare"]


class Or(NamedTuple):
    """An attribute's value, and another one to try in place of leaving the attribute out."""

    first: object
    second: object


class Row(NamedTuple):
    domain: str
    name: str
    #: `None` is an absent input, and a tuple is a sequence.
    operands: tuple
    attributes: dict
    outputs: int
    opsets: range
    #: Whether ONNX's evaluator is the oracle even if ONNX Runtime has the operator.
    evaluated: bool


def row(name, *operands, outputs=1, since=7, until=99, evaluated=False, **attributes):
    return Row("", name, operands, attributes, outputs, range(since, until + 1), evaluated)


def ms(name, *operands, **attributes):
    return row(name, *operands, **attributes)._replace(domain=MICROSOFT)


def table(n, t):
    families = (
        *(elementwise, generators, shapes, indexing, reductions, normalizations, windows),
        *(sampling, signals, control, recurrent, quantized, fused, attention, expanded),
    )
    return [entry for family in families for entry in family(Draw(0), n, t)]


def f32(*numbers):
    return np.array(numbers, np.float32)


def i32(*numbers):
    return np.array(numbers, np.int32)


def elementwise(draw, n, t):
    x, codes = draw.floats(n, t, 4) * 2, draw.codes("uint8", n, t)
    for name in ("Celu", "Elu", "LeakyRelu", "Swish", "ThresholdedRelu"):
        yield row(name, x, alpha=0.3)
    for name in ("Affine", "HardSigmoid", "ParametricSoftplus", "ScaledTanh"):
        yield row(name, x, alpha=0.3, beta=0.7)
    yield row("Selu", x, alpha=0.3, gamma=2.0)
    yield row("Shrink", x, bias=0.3, lambd=1.0)
    yield row("Scale", x, scale=0.3)
    yield row("ImageScaler", draw.floats(n, 2, t, 3), scale=0.3, bias=[1.0, -2.0])
    yield row("Gelu", x, approximate="tanh")
    yield row("Clip", x, min=-0.5, max=1.0)
    yield row("Clip", x, np.float32(-0.5), np.float32(1))
    yield row("IsInf", x * np.inf, detect_negative=0, detect_positive=0)
    yield row("Mod", codes.view(np.int8), np.int8(7), fmod=1)
    yield row("BitShift", codes, np.uint8(2), direction=Or("LEFT", "RIGHT"))
    yield row("BitCast", x, to=Or(TensorProto.INT32, TensorProto.UINT32))
    yield row("Cast", x, to=Or(TensorProto.INT32, TensorProto.FLOAT16))
    yield ms("QuickGelu", x, alpha=0.3)
    yield ms("FastGelu", x, draw.floats(4))


def generators(draw, n, t):
    x, half = draw.floats(n, t), TensorProto.FLOAT16
    values = {"value_float": 0.5, "value_floats": [0.5], "value_int": 3, "value_ints": [3]}
    for key, value in {"value": numpy_helper.from_array(x), **values}.items():
        yield row("Constant", **{key: value})
    parts = numpy_helper.from_array(f32(2, 3)), numpy_helper.from_array(np.array([1, 4]))
    yield row("Constant", sparse_value=helper.make_sparse_tensor(*parts, [2, 3]))
    yield row("ConstantOfShape", [n, t], value=numpy_helper.from_array(i32(7)))
    yield row("Dropout", x, np.float32(0.5), since=12)
    yield row("EyeLike", x, k=-1, dtype=TensorProto.INT32)
    for name in ("BlackmanWindow", "HammingWindow", "HannWindow"):
        yield row(name, 4 + t, periodic=0, output_datatype=half, evaluated=True)
    yield row("HammingWindow", 4 + t, alpha=0.7, beta=0.3)
    band = np.float32(100), np.float32(4000)
    yield row("MelWeightMatrix", 3 + t, 32, 8192, *band, output_datatype=half, evaluated=True)
    for name, spread in {
        "Normal": {"mean": 3.0, "scale": 2.0},
        "Uniform": {"low": -3.0, "high": 2.0},
    }.items():
        spread |= {"seed": 5.0, "dtype": half, "evaluated": True}
        yield row(f"Random{name}", shape=[99, 99], **spread)
        yield row(f"Random{name}Like", draw.floats(99, 99), **spread)
    chances = np.full(20000, 0.3, np.float32)
    yield row("Bernoulli", chances, dtype=TensorProto.DOUBLE, seed=5.0, evaluated=True)
    yield row(
        "Multinomial", f32(0, 1, 0.5)[None], dtype=TensorProto.INT64, sample_size=9999, seed=5.0
    )


def shapes(draw, n, t):
    x, image = draw.floats(n, t, 4), draw.floats(n, 8, 2 * t, 4)
    yield row("Concat", x, -x, axis=Or(-1, 1))
    yield row("Flatten", x, axis=2)
    yield row("Transpose", x, perm=[1, 2, 0])
    yield row("Shape", x, start=1, end=-1)
    yield row("Reshape", x[:, :0], [0, 0, 4], allowzero=1)
    yield row("Reshape", x, [0, 0, -1, 2])
    yield row("Squeeze", x[None, :, None], axes=[2])
    yield row("Squeeze", x[None, :, None], [2])
    yield row("Unsqueeze", x, axes=Or([3, 0], [1]))
    yield row("Split", x, axis=2, split=[1, 3], outputs=2)
    yield row("Split", x, [1, 3], axis=-1, outputs=2)
    yield row("Split", draw.floats(n, 5), axis=-1, num_outputs=3, outputs=3)
    yield row("Slice", x, starts=Or([1], [0]), ends=Or([-1], [9]), axes=[2])
    yield row("Slice", x, [-1], [-9], [2], [-2])
    yield row("DynamicSlice", x, [1], [9], [2])
    yield row("Crop", image, border=[1, 0, 0, 0], scale=[t, 2])
    yield row("Pad", x, pads=[0, 1, 2, 0, 0, -1], value=3.0)
    yield row("Pad", x, pads=[0, 0, 2, 0, 0, 1], mode="reflect")
    yield row("Pad", x, [1, 0, 2, 0, 3, -1], np.float32(3), [2, 0, -2])
    for mode in ("edge", "reflect", "wrap"):
        yield row("Pad", x, [0, 0, 2, 0, 0, -1], mode=mode, since=19)
    for name in ("DepthToSpace", "SpaceToDepth"):
        yield row(name, image, blocksize=Or(2, 1), mode="CRD")


def indexing(draw, n, t):
    x, picks = draw.floats(n, t, 4), draw.indices(-1, 0, n, t, 1)
    yield row("Gather", x, [[0, -1]], axis=-1)
    yield row("GatherElements", x, picks, axis=-1)
    yield row("GatherND", np.moveaxis(x, 2, 1), picks, batch_dims=1)
    yield row("Scatter", x, picks, draw.floats(n, t, 1), axis=-1)
    for reduction in ("add", "mul", "max", "min"):
        options = {"reduction": reduction, "since": 18}
        yield row("ScatterElements", x, picks, draw.floats(n, t, 1), axis=-1, **options)
        yield row("ScatterND", x.T, [[3], [-4]], draw.floats(2, t, n), **options)
    starts, cache = draw.indices(1, 2, n), draw.floats(n, t + 2, 2, 3)
    yield row("TensorScatter", cache, cache[:, :t] * 2, starts, axis=1)
    yield row("TensorScatter", cache, cache[:, :t] * 2, starts + 2, axis=1, mode="circular")
    yield row("OneHot", draw.indices(0, 3, n, t), 4, f32(2, 5), axis=1)
    yield row("Trilu", x, 1, upper=0)
    yield ms("Trilu", x, 1, upper=0)
    yield row("ReverseSequence", x, np.full(n, t), batch_axis=0, time_axis=1)
    yield row("Compress", x, [False, True, True], axis=-1)
    yield row("TopK", x, k=Or(2, 3), outputs=2)
    yield row("TopK", x.T, k=2, axis=0, outputs=2)
    yield row("TopK", x.T, [2], axis=0, largest=0, outputs=2)
    yield row("Unique", x[..., [3, 1, 1, 0, 2]], axis=-1, sorted=0, outputs=4)
    boxes, scores = draw.scales(n, 4 * t, 4, around=1), draw.scales(n, 2, 4 * t, around=0.4)
    yield row("NonMaxSuppression", boxes, scores, [9], f32(0.3), f32(0.6), center_point_box=1)


def reductions(draw, n, t):
    x = draw.scales(n, t, 4, around=1)
    for name in REDUCTIONS:
        yield row(f"Reduce{name}", x, axes=[1], keepdims=0)
        yield row(f"Reduce{name}", x, [-1, 0], keepdims=0)
        yield row(f"Reduce{name}", x, noop_with_empty_axes=1)
    for name in ("ArgMax", "ArgMin"):
        yield row(name, np.tile(x, 2), axis=-1, keepdims=0, select_last_index=1)
    for name in ("CumSum", "CumProd"):
        yield row(name, x, -2, exclusive=1, reverse=1)
    for name in ("Softmax", "LogSoftmax", "Hardmax"):
        yield row(name, x, axis=0)


def normalizations(draw, n, t):
    x, pair = draw.floats(n, 4, t, 3), (draw.floats(4), draw.floats(4))
    statistics = draw.floats(4), draw.scales(4, around=1)
    yield row("BatchNormalization", x, *pair, *statistics, epsilon=0.3)
    yield row("BatchNormalization", x, *draw.scales(4, 4, t, 3), spatial=0)
    training = {"training_mode": 1, "momentum": 0.6, "outputs": 3}
    yield row("BatchNormalization", x, *pair, *statistics, **training)
    yield row("InstanceNormalization", x, *pair, epsilon=0.3)
    yield row("GroupNormalization", x, *pair, num_groups=Or(4, 3), epsilon=0.3)
    yield row("GroupNormalization", x, *pair, num_groups=Or(2, 1), epsilon=0.3, since=21)
    yield row("LayerNormalization", x, *draw.floats(2, t, 3), axis=2, epsilon=0.3, outputs=3)
    yield row("RMSNormalization", x, draw.floats(3), axis=2, epsilon=0.3)
    yield row("SimplifiedLayerNormalization", x, draw.floats(t, 3), axis=2, epsilon=0.3, outputs=2)
    yield row("MeanVarianceNormalization", x, axes=[1, 3])
    yield row("MeanVarianceNormalization", x, epsilon=0.3)
    yield row("MeanVarianceNormalization", x, across_channels=1, normalize_variance=0)
    yield row("LpNormalization", x, axis=1, p=1)
    yield row("LRN", x, alpha=0.3, beta=0.6, bias=2.0, size=Or(3, 5))


def windows(draw, n, t):
    x, w, b = draw.floats(n, 4, t + 2, 6), draw.floats(6, 2, 3, 2), draw.floats(6)
    filters = {"group": 2, "kernel_shape": Or([3, 2], [2, 3])}
    codes, weights = draw.codes("uint8", *x.shape), draw.codes("uint8", *w.shape)
    for options in (WINDOW | filters, SAME | filters):
        yield row("Conv", x, w, b, **options)
        yield row("ConvTranspose", x, w[:4], b[:4], **options)
        yield row("ConvInteger", codes, weights, np.uint8(9), np.uint8(99), **options)
        quants = [(draw.scales(), np.uint8(128)) for _ in "xw"]
        yield row(
            *("QLinearConv", codes, *quants[0], weights, *quants[1], np.float32(0.2), np.uint8(99)),
            draw.indices(-9999, 9999, 6, dtype="int32"),
            **options,
        )
        operands = (
            *quants[0],
            weights,
            *quants[1],
            np.float32(0.2),
            np.uint8(99),
            i32(*range(6)) * 999,
        )
        yield ms("QLinearConv", codes.transpose(0, 2, 3, 1), *operands, channels_last=1, **options)
        yield ms("FusedConv", x, w, b, activation="LeakyRelu", activation_params=[0.3], **options)
    yield ms("FusedConv", x, w, b, draw.floats(n, 6, t, 5), group=2, activation="Relu")
    yield row("ConvTranspose", x, w[:4], strides=[2, 3], output_padding=[1, 2])
    yield row("ConvTranspose", x, w[:4], strides=[2, 3], output_shape=[2 * t + 2, 16])
    places = (t // 2 + 2, 5)
    offsets, mask = draw.floats(n, 24, *places), draw.floats(n, 12, *places)
    yield row("DeformConv", x, w, offsets, b, mask, offset_group=2, **WINDOW, **filters)
    yield row("Col2Im", draw.floats(n, 12, places[0] * 5), x.shape[2:], [3, 2], **WINDOW)

    size = {"kernel_shape": Or([3, 2], [3, 3])}
    for options in (WINDOW | size | {"strides": [2, 3]}, SAME | size):
        yield row("MaxPool", x, storage_order=1, outputs=2, **options)
        yield row("AveragePool", x, count_include_pad=1, **options)
        yield row("LpPool", x, p=3, **options)
        yield ms("NhwcMaxPool", codes, **options)
        options = {key: value for key, value in options.items() if key != "dilations"}
        quants = np.float32(0.3), np.uint8(9), np.float32(0.4), np.uint8(40)
        layout = {"channels_last": 1, "count_include_pad": 1}
        yield ms("QLinearAveragePool", codes, *quants, **layout, **options)
    overhanging = {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1}
    for name in ("MaxPool", "AveragePool", "LpPool"):
        yield row(name, x, **overhanging)
    yield ms("QLinearAveragePool", codes, *quants, **overhanging)
    yield ms("NhwcMaxPool", codes, **overhanging)
    yield ms("QLinearGlobalAveragePool", codes, *quants, channels_last=1)
    yield row("GlobalLpPool", x, p=3)
    places = np.arange(x.size).reshape(x.shape)
    yield row("MaxUnpool", x, places, strides=[2, 3], pads=[1, 0, 0, 1], **size)
    yield row("MaxUnpool", x, places, [n, 4, t + 5, 9], kernel_shape=[2, 2])


def sampling(draw, n, t):
    x, scales = draw.floats(n, 2, t + 1, 5), f32(1, 1, 2, 0.6)
    yield row("Upsample", x, mode="linear", scales=[1.0, 1.0, 2.0, 1.5])
    yield row("Upsample", x, f32(1, 1, 2, 1.5), mode="linear")
    yield row("Resize", x, scales, mode="linear", until=10)
    cubic = {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1}
    yield row("Resize", x, None, scales, **cubic)
    yield row("Resize", x, None, scales, mode="linear", antialias=1)
    yield row("Resize", x, None, scales, nearest_mode="ceil")
    yield row("Resize", x, None, None, [9, 12], axes=[3, 2], keep_aspect_ratio_policy="not_larger")
    crop = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 7.0}
    roi = f32(0, 0, 0.2, -0.3, 1, 1, 0.9, 0.8)
    yield row("Resize", x, roi, None, [n, 2, 7, 6], mode="linear", **crop)
    for rank in (2, 3):
        theta = draw.floats(n, rank, rank + 1)
        yield row("AffineGrid", theta, [n, 2, t, 5, t][: 2 + rank], align_corners=1)
    grid = {"align_corners": 1, "mode": "nearest", "padding_mode": "reflection"}
    yield row("GridSample", x, draw.floats(n, t, 4, 2), **grid)
    yield ms("GridSample", x, draw.floats(n, t, 4, 2), **grid)
    boxes, images = np.sort(draw.scales(t, 4, around=4)), np.arange(t) % max(n, 1)
    bins = {"output_height": 2, "output_width": 3, "sampling_ratio": 2, "spatial_scale": 0.5}
    yield row("RoiAlign", x, boxes, images, mode="max", **bins)
    yield row("RoiAlign", x, boxes, images, coordinate_transformation_mode="output_half_pixel")
    regions = np.column_stack([images, boxes]).astype(np.float32)
    yield row("MaxRoiPool", x, regions, pooled_shape=Or([2, 3], [1, 1]), spatial_scale=0.5)


def signals(draw, n, t):
    x = draw.floats(n, t, 4, 1)
    yield row("DFT", x, 6, axis=2, onesided=1, evaluated=True)
    yield row("DFT", x, 6, 1, onesided=1, evaluated=True)
    yield row("DFT", draw.floats(n, t, 2), inverse=1, evaluated=True)
    yield row("STFT", draw.floats(n, t + 7, 1), 3, draw.floats(4), 4, onesided=0)
    yield row("STFT", draw.floats(n, t + 7, 1), 3, None, 4)


def control(draw, n, t):
    x, state = draw.floats(n, t, 4), draw.floats(n, 4)
    branch = "g () => (int64 y) {{y = Constant<value = int64 {{{}}}>()}}"
    one, two = (parser.parse_graph(branch.format(k)) for k in (1, 2))
    yield row("If", True, then_branch=one, else_branch=two)
    body = parser.parse_graph(
        """g (int64 i, bool on, float[?,4] a) => (bool going, float[?,4] b, int64 j) {
            last = Constant<value = int64 {4}>()  going = Less(i, last)
            b = Add(a, a)  j = Identity(i) }"""
    )
    yield row("Loop", t, True, state, body=body, outputs=2, since=11)
    yield row("Loop", t, False, state, body=body, outputs=2, since=11)
    text = "g (float[{0}] a, float[{0}] x) => (float[{0}] b, float[{0}] y) {{{1}}}"
    steps = "b = Sub(x, a)  y = Mul(a, x)"
    scan = {"num_scan_inputs": 1, "outputs": 2}
    lengths, body = np.full(n, t), parser.parse_graph(text.format("4", steps))
    yield row("Scan", lengths, state, x, body=body, directions=[1], **scan)
    yield row("Scan", lengths // 2 + 1, state, np.tile(x, (1, 2, 1)), body=body, until=8, **scan)
    directions = {
        f"scan_{side}_{key}": [1] for side in ("input", "output") for key in ("axes", "directions")
    }
    yield row(
        "Scan",
        state,
        x,
        body=parser.parse_graph(text.format("?,4", steps)),
        **directions,
        **scan,
        since=9,
    )
    items = (x, -x, x * 2)
    yield row("ConcatFromSequence", items, axis=Or(-1, 0), new_axis=1)
    yield row("SequenceErase", items, 1)
    yield row("SequenceInsert", items, x * 3, -1)
    negated = parser.parse_graph("g (float[?,?,4] x) => (float[?,?,4] y) {y = Neg(x)}")
    yield row("SequenceMap", items, body=negated)
    yield row("SplitToSequence", x, axis=-1, keepdims=0)
    yield row("SplitToSequence", x, 2, axis=-1)
    yield row("Optional", x, type=helper.make_tensor_type_proto(TensorProto.FLOAT, None))
    yield row("OptionalHasElement", x, since=18)


def recurrent(draw, n, t):
    x, lengths = draw.floats(t, n, 4), np.maximum(t - np.arange(n, dtype=np.int32), 1)
    for name, gates, functions, more in (
        ("RNN", 1, 1, {}),
        ("GRU", 3, 2, {"linear_before_reset": 1}),
        ("LSTM", 4, 3, {"input_forget": 1}),
    ):
        weights = [draw.floats(1, gates * 3, width) for width in (4, 3)]
        states = [draw.floats(1, n, 3) for _ in range(1 + (gates == 4))]
        rest = [draw.floats(1, gates * 6), lengths, *states, draw.floats(1, 9)][
            : 1 + 2 * len(states)
        ]
        size = {"hidden_size": Or(3, 4), "outputs": 1 + len(states)}
        options = size | more | {"clip": 1.5, "direction": "reverse"}
        options["activations"] = ["HardSigmoid", "ScaledTanh", "ScaledTanh"][:functions]
        for key, value in (("activation_alpha", 0.3), ("activation_beta", 0.4)):
            options[key] = Or([value] * functions, [0.6] * functions)
        yield row(name, x, *weights, *rest, **options)
        yield row(name, x, *weights, layout=1, evaluated=True, **size)
    # ONNX Runtime quantizes each thread's share of a batch on its own, so there is one row.
    codes = [draw.codes("uint8", 1, width, 12) for width in (4, 3)]
    rest[1:4] = np.maximum(lengths[:1] - 1, 1), *(state[:, :1] for state in states)
    quants = (f32(0.005), np.uint8([120])) * 2
    # It also leaves the steps beyond the length out of the input's range.
    x = x * (np.arange(t) < t - 1)[:, None, None]
    yield ms("DynamicQuantizeLSTM", x[:, :1], *codes, *rest, *quants, **options)


def quantized(draw, n, t):
    x, a, b = draw.floats(n, t, 4), draw.codes("uint8", n, t, 4), draw.codes("uint8", 4, 4)
    scale, zero = np.float32(0.02), np.uint8(120)
    columns = draw.scales(4), draw.codes("uint8", 4)
    blocks = draw.scales(n, t, 2), draw.codes("uint8", n, t, 2)
    for name, data in (("QuantizeLinear", x), ("DequantizeLinear", a)):
        yield row(name, data, *columns, axis=-1)
        yield row(name, data, *blocks, axis=2, block_size=3)
        yield ms(name, data, *columns, axis=-1)
    halves = {"precision": TensorProto.FLOAT16, "evaluated": True}
    yield row("QuantizeLinear", x, scale / 99, output_dtype=TensorProto.INT16, **halves)
    yield row("DequantizeLinear", a, scale, output_dtype=TensorProto.FLOAT16, evaluated=True)
    yield row("MatMulInteger", a, b, zero, columns[1])
    yield ms("MatMulIntegerToFloat", a, b, scale, columns[0], zero, columns[1], draw.floats(4))
    yield ms("DynamicQuantizeMatMul", x, b, *columns, draw.floats(4))
    sums, left = draw.indices(-9999, 9999, 4, dtype="int32"), draw.codes("uint8", 4, t)
    turned = {"alpha": 0.5, "transA": 1, "transB": 1}
    yield ms("QGemm", left, scale, zero, b, *columns, sums, scale * 4, zero, **turned)
    for name in ("QLinearAdd", "QLinearMul"):
        yield ms(name, a, scale, zero, b[0], scale, zero // 2, scale * 3, zero)
    yield ms("QLinearLeakyRelu", a, scale, zero, scale, zero // 2, alpha=0.3)
    yield ms("QLinearSigmoid", a, scale, zero, scale, zero // 2)
    shares = np.float32(1 / 256), np.uint8(0)
    yield ms("QLinearSoftmax", a, scale, zero, *shares, axis=1, opset=Or(13, 11))
    yield ms("QLinearConcat", scale, zero, a, scale, zero // 2, a, scale * 2, zero, axis=Or(-1, 0))
    packed, scales = draw.codes("uint8", 3, 2, 4), draw.scales(3, 2)
    sizes = {"K": Or(20, 19), "N": Or(3, 2), "bits": 2, "block_size": Or(16, 32)}
    zeros = draw.codes("uint8", 3, 1)
    yield ms(
        "MatMulNBits", draw.floats(n, t, 20), packed, scales, zeros, None, f32(1, 2, 3), **sizes
    )
    sizes = {"K": Or(16, 8), "N": Or(3, 2), "block_size": Or(32, 16), "quant_type": Or(1, 0)}
    yield ms("MatMulBnb4", draw.floats(n, t, 16), packed.ravel(), scales[0], **sizes)
    picks, sizes = draw.indices(-3, 2, n, t), {"bits": 2, "block_size": 16, "quantize_axis": -1}
    yield ms(
        "GatherBlockQuantized",
        packed.reshape(3, 1, 8),
        picks,
        scales[:, None],
        zeros[:, None],
        **sizes,
    )
    nibbles = helper.make_tensor("x0", TensorProto.INT4, [32, 3], draw.ints(96, -8, 7))
    sizes = {"block_size": 16, "gather_axis": 1, "quantize_axis": 0}
    yield ms("GatherBlockQuantized", nibbles, picks, scales.T, **sizes)
    yield ms("GatherBlockQuantized", nibbles, [3, 1, -4], scales.T, **sizes)


def fused(draw, n, t):
    x, vectors = draw.floats(n, t, 4), draw.floats(3, 4)
    turned = {"alpha": 0.5, "transA": 1, "transB": 1}
    product = draw.floats(4, t), draw.floats(n, 4), draw.floats(n)
    yield row("Gemm", *product, beta=2.0, **turned, since=11)
    clipped = {"activation": "HardSigmoid", "activation_alpha": 0.1, "activation_beta": 0.4}
    yield ms("FusedGemm", *product, beta=2.0, **turned, **clipped)
    scaled = {"activation_alpha": Or(2.0, 1.0), "activation_gamma": Or(3.0, 1.0)}
    yield ms("FusedGemm", *product, **turned, activation="Selu", **scaled)
    yield ms("TransposeMatMul", *draw.floats(2, n, t, t), **turned)
    yield ms("FusedMatMul", *draw.floats(2, t, t, t), transBatchA=1, transBatchB=1, **turned)
    yield row("Einsum", x, vectors, equation=Or("...j,ij->i...", "abj,ij"))
    yield ms("SkipLayerNormalization", x, draw.floats(t, 4), *vectors, epsilon=0.3)
    yield ms("SkipSimplifiedLayerNormalization", x, x * x, *vectors[:2], epsilon=0.3)
    words, segments, mask, places = (draw.indices(0, k, n, t, dtype="int32") for k in (8, 1, 1, 6))
    shapes, mask = ((9, 4), (7, 4), (2, 4), (4,), (4,)), -np.sort(-mask)
    tables = (draw.floats(*shape) for shape in shapes)
    options = {"epsilon": 0.3, "outputs": 2}
    yield ms("EmbedLayerNormalization", words, segments, *tables, mask, places, **options)
    tables = (draw.codes("uint8", *shape) for shape in shapes)
    quants = *draw.scales(5), *draw.codes("uint8", 5)
    yield ms("QEmbedLayerNormalization", words, segments, *tables, mask, *quants, **options)


def attention(draw, n, t):
    f, lengths = draw.floats, np.full(n, max(t - 1, 1), np.int32)
    options = {"num_heads": Or(2, 1), "mask_filter_value": -1.5, "scale": 0.3, "unidirectional": 1}
    x, w, b, past = f(n, t, 6), f(6, 24) / 2, f(24), f(2, n, 2, 3, 4)
    sizes = {"qkv_hidden_sizes": [10, 10, 4]}
    yield ms("Attention", x, w, b, lengths, None, f(n, 1, t, t), **sizes, **options)
    yield ms("Attention", x, w, b, None, past, num_heads=2, unidirectional=1, outputs=2)
    codes = draw.codes("uint8", n, t, 6), draw.codes("uint8", 6, 24)
    quants = np.float32(0.01), draw.scales(24, around=0.004), lengths, np.uint8(130)
    yield ms("QAttention", *codes, b, *quants, draw.codes("uint8", 24), past, outputs=2, **options)
    qkv, masks = (f(n, t, 8), f(n, 2, 8), f(n, 2, 8)), (lengths, f(1, 2, t, 5))
    yield ms("MultiHeadAttention", *qkv, b, *masks, *past, outputs=3, **options)

    yield ms("GatedAdd", x, x + 1, f(n, t, 1))
    yield ms("GatedRMSNorm", x, f(3), f(n, t, 6), activation="sigmoid", epsilon=0.3)
    yield ms("GatedRMSNorm", x / 300, f(6), f(n, t, 6))
    yield ms("LinearAttentionGate", x, f(6), f(6), f(n, t, 6), outputs=2)
    yield ms("ScaledSiLU", x, np.float32(0.7))
    yield ms("ScaledSiLU", x, alpha=0.3)

    angles = f(9, 8), f(9, 8)
    yield ms(
        *("GroupQueryAttention", f(1, t, 64), f(1, t, 32), f(1, t, 32), *f(2, 1, 2, 3, 16)),
        *(i32(t + 2), np.int32(t + 3), *angles, draw.indices(0, 8, 1, t), f(1, 4, t, t + 3)),
        **{"num_heads": 4, "kv_num_heads": 2, "do_rotary": 1, "rotary_interleaved": 1},
        **{"local_window_size": 3, "scale": 0.3, "softcap": 1.5, "outputs": 3},
    )
    prompt = f(1, t, 64), f(1, t, 32), f(1, t, 32), None, None, i32(t - 1), np.int32(t)
    heads = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3}
    yield ms("GroupQueryAttention", *prompt, *[None] * 4, f(4), **heads)
    yield ms("GroupQueryAttention", *prompt, smooth_softmax=1, **heads)
    turned = {"interleaved": 1, "num_heads": 3, "rotary_embedding_dim": Or(4, 6)}
    yield ms("RotaryEmbedding", f(n, t, 24), draw.indices(0, 8, n, t), *f(2, 9, 2), **turned)
    places, sections = draw.indices(0, 8, 3, n, t), {"mrope_section": Or([2, 2, 1], [1, 1, 3])}
    turned = {
        "interleaved": 1,
        "num_heads": 2,
        "rotary_embedding_dim": Or(10, 8),
        "mrope_layout": 1,
    }
    yield ms("MRotaryEmbedding", f(n, t, 36), places, *f(2, 9, 5), **turned | sections)
    yield ms("MRotaryEmbedding", f(n, 2, t, 10), places, *f(2, 9, 5), **sections)


def expanded(draw, n, t):
    f, heads = draw.floats, {"q_num_heads": 4, "kv_num_heads": 2}

    def defined(*operands, **attributes):
        return row(*operands, evaluated=True, **attributes)

    qkv, past = (f(n, t, 12), f(n, 4, 6), f(n, 4, 10)), (f(n, 2, 2, 3), f(n, 2, 2, 5))
    options = {"is_causal": 1, "scale": 0.3, "softcap": 1.5, "qk_matmul_output_mode": Or(3, 1)}
    yield defined("Attention", *qkv, f(t, 6), *past, outputs=4, **heads, **options)
    lengths, flags = draw.indices(2, 3, n), f(n, 1, t, 3) > -1.2
    yield defined("Attention", *qkv, flags, None, None, lengths, is_causal=1, **heads)
    yield defined("Attention", *qkv, left_window_size=0, right_window_size=1, **heads)
    yield defined("Attention", *qkv, softmax_precision=TensorProto.FLOAT16, **heads)
    turned = {"interleaved": 1, "num_heads": 3, "rotary_embedding_dim": 4}
    yield defined("RotaryEmbedding", f(n, t, 24), *f(2, 9, 2), draw.indices(0, 8, n, t), **turned)
    yield defined("RotaryEmbedding", f(n, 1, t, 4), *f(2, n, t, 2))
    state = {"activation": "silu", "outputs": 2}
    yield defined("CausalConvWithState", f(n, 2, t), f(2, 1, 3), f(2), f(n, 2, 2), **state)
    yield defined("CausalConvWithState", f(n, 1, t), f(1, 1, 3), dilation=2, outputs=2)
    qkv, gates = (f(n, t, 12), f(n, t, 6), f(n, t, 4)), (-draw.scales(n, t, 2), f(n, t, 1))
    yield defined("LinearAttention", *qkv, f(n, 2, 3, 2), *gates, scale=0.3, outputs=2, **heads)
    for rule, needed in (("linear", ()), ("gated", gates[:1]), ("delta", (None, gates[1]))):
        yield defined("LinearAttention", *qkv, None, *needed, update_rule=rule, outputs=2, **heads)
    more = {"q_num_heads": 2, "kv_num_heads": 2, "v_num_heads": 4, "outputs": 3}
    yield defined("LinearAttention", qkv[1], *qkv[1:], update_rule="linear", **more)
    yield defined("CenterCropPad", f(n, t, 4), [1, 6], axes=[-1, 1])
    yield defined("GeGLU", *f(2, n, t), approximate="tanh")
    yield defined("SwiGLU", *f(2, n, t), alpha=0.3)
    yield defined("GroupedMatMul", f(n, 4), f(3, 4, 4), draw.indices(0, 2, n, t), f(3, 4), transB=1)
    yield defined("LogCumSumExp", f(n, t), axis=-1)
    labels = np.arange(n * t).reshape(n, t) % 4
    for name in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss"):
        options = {"ignore_index": 1, "reduction": "none"}
        yield defined(name, f(n, 4, t), labels, draw.scales(4), **options)
    digits, groups = (
        draw.indices(0, 2, t, n, dtype="uint8"),
        {"radix": Or(3, 4), "group_size": Or(2, 1)},
    )
    yield defined("Pack", digits, axis=0, bits=Or(3, 2), output_type=TensorProto.UINT32)
    yield defined("Pack", digits, axis=0, **groups)
    yield defined("Unpack", draw.codes("uint8", t, n), 2 * t, axis=0, bits=4)
    yield defined("Unpack", digits + 16, 4 * t, axis=0, radix=3, group_size=2)

"""The operands of docs/coming-from-acl.md, and each row's answers from NumPy or ONNX Runtime."""

import numpy as np
import onnxruntime
from onnx import TensorProto, helper, numpy_helper

from support.operators import nearest_codes, patches
from tilework import Quant

N, H, W, C = 4, 6, 8, 4
QUANT = Quant(1 / 64, 3)
_rng = np.random.default_rng(0)


def _floats(*shape):
    return _rng.normal(0.3, 1, shape).astype("float32").astype("float64")


x, y, v = _floats(N, H, W, C), _floats(N, H, W, C), _floats(2, 4, 4, 6, 3)
w, dw, up, vw = (_floats(*s) for s in [(6, 3, 3, C), (C, 3, 3, 1), (C, 3, 3, 5), (5, 2, 3, 2, 3)])
a, b, c, gates = _floats(5, 5), _floats(5, 5), np.abs(_floats(C)) + 0.5, _floats(20, 10)
i, j = np.int32([6, 0, 3, 7, 2]), np.int32([6, 1, 1, 4, 5])
p, q = i > 2, j > 4
boxes = np.array([[1, 0, 6, 4], [1.5, 0, 6, 4.5], [0, 3, 2, 5], [5, 4, 8, 6], [0, 0, 1, 1]])
qa, qb, quantized_gates = (_rng.integers(-50, 50, s, "int8") for s in [(5, 5), (5, 5), (20, 10)])

_NAMES = ["x", "y", "v", "w", "dw", "up", "vw", "a", "b", "c", "gates", "i", "j", "p", "q", "boxes"]
PLAIN = {name: globals()[name] for name in _NAMES}
CODES = {"qa": qa, "qb": qb, "quantized_gates": quantized_gates}
CONSTANTS = {"N": N, "H": H, "W": W, "C": C, "quant": QUANT}


def _onnx(operator, *inputs, results=1, **attributes):
    """One operator's last result. `None` is an absent input."""
    names = ["" if given is None else f"in{at}" for at, given in enumerate(inputs)]
    arrays = {name: np.asarray(given) for name, given in zip(names, inputs, strict=True) if name}
    constants = [
        numpy_helper.from_array(array.astype("float32") if array.dtype == float else array, name)
        for name, array in arrays.items()
    ]
    outputs = [f"out{at}" for at in range(results)]
    kind = TensorProto.INT64 if operator == "NonMaxSuppression" else TensorProto.FLOAT
    result = helper.make_tensor_value_info(outputs[-1], kind, None)
    node = helper.make_node(operator, names, outputs, **attributes)
    graph = helper.make_graph([node], "one", [], [result], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, {})[0]


def _image(operator, *inputs, **attributes):
    """ONNX has the channels first."""
    first = (np.moveaxis(t, -1, 1) if np.ndim(t) > 3 else t for t in inputs)
    return np.moveaxis(_onnx(operator, *first, **attributes), 1, -1)


def _real(codes):
    return (codes.astype(float) - QUANT.zero_point) * QUANT.scale


def _codes(real):
    return nearest_codes(real, QUANT, "int8").astype("int8")


def _lstm(inputs, output, cell, weights):
    split = weights[None, :, :5], weights[None, :, 5:]
    state = output[None], cell[None]
    return _onnx("LSTM", inputs[None], *split, None, None, *state, hidden_size=5, results=2)[0]


def _moved():
    (x0, y0, x1, y1), (dx, dy, dw, dh) = boxes.T, a[:, :4].T / 4
    cx, cy = (x0 + x1) / 2 + dx * (x1 - x0), (y0 + y1) / 2 + dy * (y1 - y0)
    width, height = np.exp(dw) * (x1 - x0), np.exp(dh) * (y1 - y0)
    return np.stack([cx - width / 2, cy - height / 2, cx + width / 2, cy + height / 2], 1)


def _proposals():
    inside = np.clip(_moved(), 0, 8)
    return inside[_onnx("NonMaxSuppression", [inside], [[b[0]]], [300], [0.3])[:, 2]]


def _crop_resize():
    region = [0, 0, 0.5 / (H - 1), 1 / (W - 1), 1, 1, 4 / (H - 1), 6.5 / (W - 1)]
    options = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
    return _image("Resize", x[:1], region, None, [1, C, 3, 4], **options)[0]


def _from_batch():
    image = np.zeros((1, 2 * H, 2 * W, C))
    for number, (row, column) in enumerate(np.ndindex(2, 2)):
        image[0, row::2, column::2] = x[number]
    return image


def answers():
    """By the first cell of each row. Those of a quantized result are its real values."""
    pool, cube = {"kernel_shape": [2, 2], "strides": [2, 2]}, [2, 2, 2]
    doubled, region = [1.0, 1, 2, 2], {"output_height": 2, "output_width": 2, "sampling_ratio": 2}
    shares = np.exp(a) / np.exp(a).sum(1, keepdims=True)
    priors = np.array([[[(u + 0.5) / W, (t + 0.5) / H] * 2 for u in range(W)] for t in range(H)])
    return {
        "Convolution": [_image("Conv", x, w, strides=[2, 2], pads=[1] * 4)],
        "Grouped convolution": [_image("Conv", x, w[..., :2], group=2)],
        "DepthwiseConvolution": [_image("Conv", x, dw, group=C)],
        "Deconvolution": [_image("ConvTranspose", x, up, strides=[2, 2])],
        "Conv3D": [_image("Conv", v, vw)],
        "Im2Col": [patches(x, (3, 3), (1, 1), [(0, 0)] * 2, (1, 1)).reshape(N, -1, 9 * C)],
        "GEMM, MatMul": [_onnx("Gemm", a, b, b, alpha=0.5, beta=2.0), np.inner(a, b)],
        "FullyConnected": [np.maximum(a @ b.T, 0)],
        "GEMMLowpMatrixMultiplyCore": [
            (qa.astype(int) - 3) @ (qb.astype(int) + 2),
            _real(qa) @ _real(qb),
        ],
        "GEMMLowpOutputStage": [[7, 5, 6, 7, 6]],
        "Logistic, tanh, soft ReLU, ELU, hard swish": [
            _onnx(name, a) for name in ("Sigmoid", "Tanh", "Softplus", "Elu", "HardSwish")
        ],
        "ReLU, bounded, leaky, PReLU": [
            *(a.clip(0), a.clip(0, 1)),
            *(np.where(a < 0, a * slope, a) for slope in (0.1, b)),
        ],
        "Abs, square, linear, negate": [abs(a), a * a, 2 * a + 1, -a],
        "Sqrt, rsqrt, log, power": [c**0.5, c**-0.5, np.log(c), c**1.5],
        "Exp, sin, round, floor": [np.exp(a), np.sin(a), np.rint(a), np.floor(a)],
        "Add, subtract, multiply, divide": [a + b, a - b, a * b, a / b],
        "Min, max, squared difference": [np.minimum(a, b), np.maximum(a, b), (a - b) ** 2],
        "Comparison, Select": [i == j, i != j, i < j, i >= j, np.where(p, i, j)],
        "Bitwise": [i & j, i | j, i ^ j, ~i],
        "Logical": [p & q, p | q, ~p],
        "ReductionOperation": [a.sum(0), a.prod(0), (a * a).sum(0), a.min(0), a.max(0)],
        "ReduceMean": [x.mean((1, 2), keepdims=True)],
        "ArgMinMax": [a.argmin(1), a.argmax(1)],
        "Softmax, LogSoftmax": [shares, np.log(shares)],
        "BatchNormalization": [_image("BatchNormalization", x, c, -c, c / 2, c)],
        "InstanceNormalization": [_image("InstanceNormalization", x, c / c, c * 0)],
        "L2Normalize": [a / np.linalg.norm(a, axis=1, keepdims=True)],
        "MeanStdDevNormalization": [((a.T - a.mean(1)) / a.std(1)).T],
        "Normalization (local response)": [_image("LRN", x, size=3, alpha=0.1, beta=0.75)],
        "NormalizePlanarYUV": [(x - c) / (2 * c)],
        "Pooling: max, average, L2": [
            *(_image(f"{k}Pool", x, **pool) for k in ("Max", "Average")),
            # ACL takes the root of the squares' mean, and ONNX that of their sum.
            _image("LpPool", x, **pool) / 2,
        ],
        "Pooling3D": [
            _image(f"{kind}Pool", v, kernel_shape=cube, strides=cube) for kind in ("Max", "Average")
        ],
        "MaxUnpooling": [
            _onnx("MaxUnpool", [[a[0]]], [[i.astype(int)]], kernel_shape=[4], strides=[1])[0, 0]
        ],
        "Scale": [_image("Resize", x, None, doubled, mode=mode) for mode in ("linear", "nearest")],
        "Cast, DepthConvert": [a.astype(int), 4 * i],
        "Quantization, Dequantization": [_real(_codes(a)), _real(qa)],
        "SpaceToDepth, Reorg": [_image("SpaceToDepth", x, blocksize=2)],
        "DepthToSpace": [_image("DepthToSpace", x, blocksize=2)],
        "SpaceToBatch": [np.concatenate([x[:, t::2, u::2] for t, u in np.ndindex(2, 2)])],
        "BatchToSpace": [_from_batch()],
        "ChannelShuffle": [x[..., [0, 2, 1, 3]]],
        "Concatenate, Stack": [np.concatenate([x, y], -1), np.stack([a, b], 1)],
        "Split, Unstack": [x[..., 2:], a[1]],
        "Copy, Fill, Range": [a, np.full((2, 3), 7), [0, 2, 4, 6, 8]],
        "Flatten, Reshape": [x.reshape(N, -1), x.reshape(-1, W, C)],
        "Permute, Transpose": [np.moveaxis(x, -1, 1), a.T],
        "Crop, Slice, StridedSlice, Reverse": [x[0, 1:4, 2:5], a[1:3], a[::2, 1::3], np.fliplr(a)],
        "Pad": [np.pad(a, 1, constant_values=9), np.pad(a, 2, "reflect")],
        "Tile": [np.tile(a, 3)],
        "Gather": [x[:, :, i]],
        "Scatter": [x[0, 0, :, 0] + np.bincount(j, a[0], W)],
        "CropResize": [_crop_resize()],
        "RNN": [_onnx("RNN", [a], [b], [a], None, None, [b], hidden_size=5, results=2)[0]],
        "LSTM": [_lstm(a, b, b, gates)],
        "Quantized LSTM": [_lstm(_real(qa), _real(qa), b, _real(quantized_gates))],
        "ROIAlign": _image(
            "RoiAlign",
            x,
            boxes[:1],
            [0],
            coordinate_transformation_mode="output_half_pixel",
            **region,
        ),
        "ROIPooling": _image("MaxRoiPool", x, [[0.0, *boxes[0]]], pooled_shape=[2, 2]),
        "BoundingBoxTransform": [_moved()],
        "GenerateProposals": [_proposals()],
        "PriorBox": [priors + np.array([-1, -1, 1, 1]) / 8],
        "FFT1D, FFT2D": [
            [z.real, z.imag] for z in (np.fft.fft(a + 1j * b), np.fft.fft2(a + 1j * b))
        ],
    }

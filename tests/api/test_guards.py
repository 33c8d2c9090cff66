"""Every public operator, planned at one size: at 0, at 1 and on both sides of each guard."""

import inspect

import numpy as np
import pytest
from support.onnx_models import assert_close
from support.plans import follow_guards
from support.varying import DEVICES, Traces

import tilework as tw

N = None
CODES = tw.Quant(0.05, 3)
#: It is past the longest row of a work-group, and the most terms of a running sum.
MOST = 16500
UNARY = """abs ceil cos elu erf exp floor gelu hard_sigmoid hard_swish leaky_relu relu round sigmoid
    sin softplus swish tanh"""
BINARY = "add subtract multiply maximum minimum"
NOT_OPERATORS = {"compile", "custom_operator", "devices", "infer", "load"}


def weights(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


def elementwise(x):
    positive = tw.abs(x) + 0.5
    others = tw.log(positive), tw.sqrt(positive), tw.power(positive, x), tw.divide(x, positive)
    unary = (getattr(tw, name)(x) for name in UNARY.split())
    binary = (getattr(tw, name)(x, x[:, ::-1]) for name in BINARY.split())
    chosen = tw.where(x > 0, tw.clip(x, -1, 1), tw.full((4,), 2, "float32"))
    return tw.stack([*others, *unary, *binary, chosen])


def totals(x):
    whole = tw.sum(tw.abs(x))
    return whole, tw.sum_square(x, 1), tw.mean(x * x, 1), tw.prod(tw.maximum(x, 1.0) ** 1e-4, 1)


def extrema(x):
    return tw.max(x, 1), tw.min(x), tw.argmax(x, 1), tw.argmin(x)


def scans(x):
    return tw.cumsum(tw.abs(x), 1), tw.cumsum(x > 0), tw.cumprod(tw.where(x > 0, 1.0, -1.0), 1)


def softmaxes(x):
    return tw.softmax(x), tw.log_softmax(x)


def normalizations(x):
    return tw.layer_normalization(x), tw.rms_normalization(x)


def moves(x):
    planes = tw.broadcast_to(tw.expand_dims(x[:1], 0), (3, 1, 4))
    first, second = tw.split(tw.concatenate([x, 2 * x]), 2)
    return tw.squeeze(planes, 1), tw.reshape(tw.transpose(first - second), -1), x[2:-3:2]


def pads(x):
    return [tw.pad(x, ((0, 0), (3, 2)), mode) for mode in ("constant", "reflect", "wrap")]


def gathers(x):
    return tw.take(x, [0, -1, 4], 1), tw.take_along_axis(x, tw.argmax(x, 1, keepdims=True))


def ranks(x):
    return tw.top_k(x, 3)


def suppression(x):
    boxes = tw.concatenate([x[:, :2], x[:, :2] + tw.abs(x[:, 2:])], 1)
    return tw.nms(boxes, x[:, 0], iou=0.3, score=0.0, limit=5)


def products(x):
    return tw.fully_connected(x, weights(9, 4)), tw.matmul(tw.transpose(x), x)


def integers(x):
    codes = tw.quantize(x, CODES)
    plain = tw.tensor(codes, quant=None)
    sums = tw.matmul_integer(plain, np.int8(9 * weights(4, 5)), 3)
    return tw.dequantize(codes), tw.requantize(sums, 1 << 30, -4)


def convolutions(x):
    dense = tw.conv2d(x, weights(5, 2, 3, 4), stride=(1, 2), padding=1)
    depthwise = tw.conv2d(x, weights(4, 2, 3, 1), groups=4)
    return dense, depthwise, tw.conv_transpose(x, weights(4, 2, 3, 2), stride=2)


def windows(x):
    pools = tw.max_pool(x, 2, stride=2), tw.average_pool(x, 2, padding=1), tw.im2col(x, 2)
    return *pools, tw.batch_normalization(x, *np.abs(weights(4, 4)))


def resizes(x):
    return tw.resize(x, (3, 7)), tw.resize(x, (2, 9), mode="nearest")


def warps(x):
    turn = np.float32([[0.9, 0.2, 0.3], [-0.1, 1.1, 0], [0.01, 0, 1]])
    moved = tw.warp_affine(x, turn[:2], (2, 5)), tw.warp_perspective(x, turn, 3, border="edge")
    return *moved, tw.crop_and_resize(x, np.float32([[1, 0, 4, 2]]), 3)


def areas(x):
    return tw.resize(x, (1, 3), mode="area")


def colours(x):
    return tw.yuv_to_rgb(tw.abs(tw.floor(x * 32)).astype("uint8").reshape(-1, 2, 2), "yuyv")


def attention(x):
    queries, keys = x[:, :, :3], x[:, :, ::-1]
    return tw.softmax(queries @ tw.transpose(keys, (0, 1, 3, 2)) * 0.5) @ x


def attention_of_one_query(x):
    scores = x[:, :, :1] @ tw.transpose(x, (0, 1, 3, 2))
    return tw.softmax(tw.where(tw.expand_dims(x[..., 0], 2) > -1, scores, -1e4)) @ x


SHAPES = {
    (N, 4): [elementwise, moves, suppression, products, integers, colours],
    (2, N): [totals, extrema, scans, softmaxes, normalizations, pads, gathers, ranks],
    (1, 2, N, 4): [convolutions, windows, resizes, warps, areas, attention, attention_of_one_query],
}
CASES = {fn.__name__: (fn, shape) for shape, functions in SHAPES.items() for fn in functions}


def outcome(model, x):
    """The results, or none if the size is refused."""
    try:
        results = model(x)
    except tw.InputError:
        return []
    return list(results) if isinstance(results, tuple | list) else [results]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", CASES)
def test_a_plan_is_right_around_its_guards(monkeypatch, name, device):
    fn, shape = CASES[name]
    model = tw.compile(fn, device=Traces(monkeypatch, device).device)

    def sizes_at(size):
        return [size if n is N else n for n in shape]

    def check(size):
        x = np.random.default_rng(size).standard_normal(sizes_at(size), np.float32)
        # A model's first call leaves nothing open.
        want = outcome(tw.compile(fn, device="reference"), x)
        assert want or size < 5
        assert_close(outcome(model, x), want, 1e-5)

    follow_guards(monkeypatch, check, sizes_at, (21, 9, 37, 0, 1), MOST)


def test_every_operator_has_a_case():
    text = "".join(inspect.getsource(fn) for fn, _ in CASES.values())
    functions = {name for name in tw.__all__ if inspect.isfunction(getattr(tw, name))}
    listed = {*UNARY.split(), *BINARY.split(), *NOT_OPERATORS}
    assert not [name for name in functions - listed if f"tw.{name}(" not in text]

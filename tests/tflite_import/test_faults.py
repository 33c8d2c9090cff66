"""Kinds of fault that users have reported against other runtimes, as TFLite files meet them."""

import numpy as np
import pytest
from support.tflite_models import Op, chain, constant, file_of, given, options, result
from support.tflite_oracle import assert_same, litert, run

import tilework as tw

rng = np.random.default_rng(0)
KEEP = options("Reducer", keep_dims=True)
ONE_STEP = {"stride_w": 1, "stride_h": 1}


def ours(graph, device, precision="fp32"):
    model = tw.load(file_of(graph), device=device, precision=precision)
    return run(model, [tensor.data for tensor in graph.inputs])


def floats(*shape):
    return given(rng.normal(0, 1, shape).astype(np.float32))


def first_of_equals():
    codes = np.zeros((2, 600), np.int8)
    codes[:, [67, 300, 599]] = 9
    x, wide = given(codes, 0.1), options("ArgMax", output_type=4)
    best = Op("TOPK_V2", [x, 4], [result("int8", 0.1), result("int32")])
    first = Op("ARG_MAX", [x, 1], [result("int64")], wide)
    return chain(best, first, outputs=best.outputs + first.outputs)


def far_from_zero():
    x = given(np.float32([[-3000, -700, -60, -0.5, 12, 310, 309, 3000]]))
    settings = {"SOFTMAX": options("Softmax", beta=1.0), "GELU": options("Gelu", approximate=True)}
    names = ["SOFTMAX", "LOG_SOFTMAX", "GELU", "TANH", "LOGISTIC", "HARD_SWISH"]
    ops = [Op(name, [x], [result()], settings.get(name)) for name in names]
    return chain(*ops, outputs=[op.outputs[0] for op in ops])


def extreme_bytes():
    x = given(np.full((3, 64), 255, np.uint8), 1.0)
    weights = constant(np.repeat(np.uint8([[255], [0], [254], [129]]), 64, 1), 1.0, 128)
    output = result("uint8", 12_000.0, 128)
    return chain(Op("FULLY_CONNECTED", [x, weights, None], [output], options("FullyConnected")))


def rounding_and_saturation():
    x = given(np.float32([0.25, 0.75, 1.25, -0.25, -0.75, 63.75, -64, -70, 3e8, -3e8]))
    return chain(Op("QUANTIZE", [x], [result("int8", 0.5)]))


def zero_pad_before_pool():
    x, padded = given(-abs(floats(1, 3, 3, 2).data)), result()
    settings = options("Pool2D", filter_width=3, filter_height=3, **ONE_STEP)
    pools = [Op(f"{kind}_POOL_2D", [padded], [result()], settings) for kind in ("MAX", "AVERAGE")]
    pad = Op("PAD", [x, [[0, 0], [1, 1], [2, 0], [0, 0]]], [padded])
    return chain(pad, *pools, outputs=[pool.outputs[0] for pool in pools])


def pad_before_quantized_convolution():
    x, padded = (
        given(rng.integers(-99, 99, (1, 6, 4, 3), np.int8), 0.1, 37),
        result("int8", 0.1, 37),
    )
    scales = np.float32([0.001, 0.004, 0.01])
    weights = constant(rng.integers(-99, 99, (1, 3, 3, 3), np.int8), scales, axis=3)
    bias = constant(np.int32([5, -9, 0]), scales * np.float32(0.1))
    settings = options("DepthwiseConv2D", stride_w=2, stride_h=2, depth_multiplier=1)
    return chain(
        Op("PAD", [x, [[0, 0], [1, 1], [0, 2], [0, 0]]], [padded]),
        Op("DEPTHWISE_CONV_2D", [padded, weights, bias], [result("int8", 0.2, -3)], settings),
    )


def nearest_on_a_tie():
    x = given(np.arange(30, dtype=np.float32).reshape(1, 1, 30, 1))
    modes = [(9, {"half_pixel_centers": True}), (59, {"align_corners": True}), (150, {})]
    ops = [
        Op(
            "RESIZE_NEAREST_NEIGHBOR",
            [x, [1, n]],
            [result()],
            options("ResizeNearestNeighbor", **m),
        )
        for n, m in modes
    ]
    return chain(*ops, outputs=[op.outputs[0] for op in ops])


def output_used_again():
    """Also a broadcast of both operands."""
    t, y = result(), result()
    ops = Op("MUL", [floats(1, 5, 1), floats(3)], [t]), Op("SQUARE", [t], [y])
    return chain(*ops, outputs=[t, y])


@pytest.mark.parametrize(
    "make",
    [
        first_of_equals,
        far_from_zero,
        extreme_bytes,
        rounding_and_saturation,
        zero_pad_before_pool,
        pad_before_quantized_convolution,
        nearest_on_a_tie,
        output_used_again,
    ],
)
def test_against_litert(device, make):
    graph = make()
    want = litert(file_of(graph), [tensor.data for tensor in graph.inputs])
    assert_same(ours(graph, device), want, 1e-5)


def test_nan_wins_an_extremum(device):
    x = given(np.float32([[4, np.nan, 9, np.nan], [1, 2, 3, np.nan], [2, 5, 3, 0]]))
    outputs = [result(), result("int32")]
    graph = chain(Op("REDUCE_MAX", [x, 1], outputs[:1]), Op("ARG_MAX", [x, 1], outputs[1:]))
    graph.outputs = outputs
    np.testing.assert_array_equal(ours(graph, device), [x.data.max(1), x.data.argmax(1)])


def test_sums_of_halves_do_not_overflow(device):
    x, total = given(np.full((1, 96, 96, 3), 12, np.float32)), result()
    whole = options("Pool2D", padding=1, filter_width=96, filter_height=96, **ONE_STEP)
    ops = [
        Op("MEAN", [x, [1, 2]], [result()], KEEP),
        Op("AVERAGE_POOL_2D", [x], [result()], whole),
        Op("MUL", [total, np.float32(1 / 96**2)], [result()]),
    ]
    graph = chain(Op("SUM", [x, [1, 2]], [total], KEEP), *ops, outputs=[o.outputs[0] for o in ops])
    np.testing.assert_allclose(ours(graph, device, "fp16"), np.full((3, 1, 1, 1, 3), 12), 2e-3)


def test_tensors_without_elements(device):
    ops = [
        Op("BATCH_MATMUL", [floats(3, 0), floats(0, 5)], [result()]),
        Op("REDUCE_MAX", [floats(2, 0), 1], [result()]),
        Op("CONCATENATION", [floats(0, 2), x := floats(1, 2)], [result()]),
    ]
    got = ours(chain(*ops, outputs=[op.outputs[0] for op in ops]), device)
    lowest = np.full(2, np.finfo(np.float32).min)
    for array, want in zip(got, [np.zeros((3, 5), np.float32), lowest, x.data], strict=True):
        np.testing.assert_array_equal(array, want, strict=True)

"""A file whose shape signatures have open sizes gets one plan for them all."""

import numpy as np
import pytest
from ai_edge_litert.schema_py_generated import TensorType
from support.tflite_models import Op, chain, file_of, given, like, options, result
from support.tflite_oracle import assert_same, litert, run
from support.varying import DEVICES, Traces

import tilework as tw

SIZES = [(2, 12, 17), (3, 15, 10)], [(4, 9, 9), (2, 16, 32), (5, 11, 23), (3, 33, 8)]
SMALL = [(1, 4, 5), (2, 3, 3)]
INT32_SHAPE = options("Shape", out_type=TensorType.INT32)
WEIGHTS = np.random.default_rng(0).standard_normal((2, 3, 3, 2), np.float32)


def pool(x):
    geometry = options("Pool2D", stride_h=2, stride_w=3, filter_height=3, filter_width=4)
    return [Op("AVERAGE_POOL_2D", [x], [like(x)], geometry)]


def convolution(x):
    geometry = options("Conv2D", stride_h=2, stride_w=2)
    return [Op("CONV_2D", [x, WEIGHTS, np.float32([1, 2])], [like(x)], geometry)]


def scaled_shape(x, factors):
    shape, scaled = result("int32"), result("int32")
    return [Op("SHAPE", [x], [shape], INT32_SHAPE), Op("MUL", [shape, factors], [scaled])], scaled


def transposed(x):
    before, shape = scaled_shape(x, [1, 2, 2, 1])
    geometry = options("TransposeConv", stride_h=2, stride_w=2)
    return [*before, Op("TRANSPOSE_CONV", [shape, WEIGHTS, x], [like(x)], geometry)]


def resized(operator, table, **fields):
    def layers(x):
        (before, shape), size = scaled_shape(x, [1, 3, 2, 1]), result("int32")
        part = Op("SLICE", [shape, [1], [2]], [size])
        return [*before, part, Op(operator, [x, size], [like(x)], options(table, **fields))]

    return layers


def mirrored(x):
    widths = [[0, 0], [2, 1], [1, 2], [0, 0]]
    return [Op("MIRROR_PAD", [x, widths], [like(x)], options("MirrorPad"))]


def mean(x):
    return [Op("MEAN", [x, [1, 2]], [like(x)], options("Reducer"))]


def positives(x):
    mask, places = result("bool"), result("int64")
    return [
        Op("GREATER", [x, np.float32(0)], [mask]),
        Op("WHERE", [mask], [places]),
        Op("GATHER_ND", [x, places], [like(x)]),
    ]


def distinct(x):
    flat = like(x)
    return [
        Op("RESHAPE", [x, [-1]], [flat]),
        Op("UNIQUE", [flat], [like(x), result("int32")], options("Unique")),
    ]


def positions(x):
    shape, width = result("int32"), result("int32")
    return [
        Op("SHAPE", [x], [shape], INT32_SHAPE),
        Op("GATHER", [shape, 2], [width], options("Gather")),
        Op("RANGE", [1, width, 2], [result("int32")]),
    ]


BILINEAR = resized("RESIZE_BILINEAR", "ResizeBilinear", half_pixel_centers=True)
NEAREST = resized("RESIZE_NEAREST_NEIGHBOR", "ResizeNearestNeighbor", align_corners=True)
CASES = {
    "pool": (pool, "float32"),
    "int8 pool": (pool, "int8"),
    "convolution": (convolution, "float32"),
    "transposed": (transposed, "float32"),
    "int8 bilinear": (BILINEAR, "int8"),
    "uint8 bilinear": (BILINEAR, "uint8"),
    "nearest": (NEAREST, "float32"),
    "mirrored": (mirrored, "float32"),
    "int8 mean": (mean, "int8"),
    "where": (positives, "float32"),
    "unique": (distinct, "float32"),
    "range": (positions, "float32"),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", DEVICES)
def test_one_plan_serves_every_image(monkeypatch, target, name):
    traces, (layers, dtype) = Traces(monkeypatch, target), CASES[name]
    scale = None if dtype == "float32" else 0.5
    x = given(np.zeros((1, 8, 8, 2), dtype), scale, fields={"shapeSignature": [-1, -1, -1, 2]})
    data = file_of(chain(*layers(x)))
    model = tw.load(data, device=traces.device)

    def check(size):
        image = np.random.default_rng(0).integers(-128, 128, (*size, 2)).astype(dtype)
        assert_same(run(model, [image]), litert(data, [image]), 1e-5)

    traces.follow(check, *SIZES, SMALL)

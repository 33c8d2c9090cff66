"""Means whose sums pass 32 bits, where LiteRT's own accumulators may overflow."""

import numpy as np
import pytest
from support.operators import assert_equal
from support.tflite_models import Op, chain, file_of, given, options, result

import tilework as tw


def computed(op):
    graph = chain(op)
    return tw.load(file_of(graph), device="reference")(graph.inputs[0].data)


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_the_mean_of_large_integers(dtype):
    limits = np.iinfo(dtype)
    x = np.array([[limits.max, limits.max - 1], [limits.min, limits.min + 1]], dtype)
    mean = Op("MEAN", [given(x), [1]], [result(dtype)], options("Reducer"))
    assert_equal(computed(mean), x[:, 1])


def test_the_mean_of_nine_million_codes():
    x = given(np.uint8([[250], [3]]).repeat(9_000_000, 1), 0.5, 1)
    mean = Op("MEAN", [x, [1]], [result("uint8", 1.5, 7)], options("Reducer"))
    assert_equal(computed(mean), np.uint8([90, 8]))


def test_an_average_pool_over_a_huge_window():
    codes = np.tile(np.int16([32_767, -32_768]), (1, 300, 300, 1))
    size = {"filter_width": 300, "filter_height": 300, "stride_w": 1, "stride_h": 1, "padding": 1}
    pool = Op(
        "AVERAGE_POOL_2D", [given(codes, 0.1)], [result("int16", 0.1)], options("Pool2D", **size)
    )
    assert_equal(computed(pool), codes[:, :1, :1])

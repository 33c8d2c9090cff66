"""Which convolutions share a step with the depthwise one after them."""

import numpy as np
import pytest
from support.environment import open_device
from support.operators import assert_close, random_array
from support.steps import weights, window

from tilework.graph import build as g
from tilework.runtime.devices import REFERENCE
from tilework.runtime.executor import Executor


def dense(x, filters=16):
    return g.relu(g.conv(x, weights((filters, 1, 1, x.shape[3])), window(1)))


def depthwise(x, size=3, stride=1):
    channels = x.shape[3]
    return g.conv(x, weights((channels, size, size, 1)), window(size, stride, size // 2), channels)


def around(y):
    return depthwise(y) + y


SMALL = (1, 9, 7, 16)
CASES = {
    "plain": (lambda x: depthwise(dense(x)), SMALL, 1),
    "two in a row": (lambda x: depthwise(dense(depthwise(dense(x), 7, 2))), SMALL, 2),
    "the input added between": (lambda x: depthwise(dense(x) + x), SMALL, 1),
    "a slice of the input": (lambda x: depthwise(dense(g.slice_axis(x, 3, 1, 9))), SMALL, 1),
    "the input added after": (lambda x: depthwise(dense(x)) + x, SMALL, 0),
    "the middle added after": (lambda x: around(dense(x)), SMALL, 0),
    "a transposed middle": (lambda x: depthwise(g.transpose(dense(x), (0, 2, 1, 3))), SMALL, 0),
    "odd channels": (lambda x: depthwise(dense(x, 6)), SMALL, 0),
    "a wide window": (lambda x: depthwise(dense(x), 9), SMALL, 0),
    "much work": (lambda x: depthwise(dense(x)), (1, 64, 64, 16), 0),
}


@pytest.mark.parametrize("name", CASES)
def test_pairs_are_made_where_they_can_be_and_change_no_result(name):
    function, shape, pairs = CASES[name]
    inputs = {"x": random_array(np.random.default_rng(0), shape, "float32")}
    ours, reference = (
        Executor(lambda given: {"y": function(given["x"])}, device)
        for device in (open_device("staging"), REFERENCE)
    )
    assert sum("_depthwise_" in row.kernel for row in ours.profile(inputs)) == pairs
    assert_close(ours.run(inputs)["y"], reference.run(inputs)["y"], "float32")

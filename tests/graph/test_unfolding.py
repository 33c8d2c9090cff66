"""Inputs that are copied, as halves, to where matrix units can fetch them."""

import numpy as np
import pytest
from support.environment import open_device
from support.operators import assert_close, random_array
from support.steps import weights, window

from tilework.graph import build as g
from tilework.graph.passes import unfolding
from tilework.runtime.devices import REFERENCE
from tilework.runtime.executor import Executor

UNEVEN = g.Window((7, 5), (2, 3), ((3, 2), (1, 4)), (1, 2))


def planar(filters, geometry):
    def function(x):
        kernel = weights((filters, *geometry.size, x.shape[1]))
        return g.conv(g.channels_last(x), kernel, geometry)

    return function


def interleaved(filters, geometry):
    return lambda x: g.conv(x, weights((filters, *geometry.size, x.shape[3])), geometry)


CASES = {
    "patches": (planar(48, window(16, 16)), (2, 3, 32, 48)),
    "odd patches, with pixels left over": (planar(64, window(14, 14)), (1, 3, 31, 45)),
    "padded patches": (interleaved(64, window(14, 15, 2)), (2, 30, 44, 3)),
    "strips": (planar(16, window(7, 2, 3)), (2, 3, 18, 21)),
    "uneven strips": (interleaved(8, UNEVEN), (1, 17, 22, 1)),
    "a signal": (planar(72, g.Window((1, 3), (1, 1), ((0, 0), (1, 1)), (1, 1))), (2, 160, 1, 30)),
}


@pytest.mark.parametrize("name", CASES)
def test_an_input_is_unfolded_and_its_result_is_the_same(name, one_device, monkeypatch):
    """Matrix units are emulated unless the tests run on a device that has them."""
    monkeypatch.setattr(unfolding, "_GATHERS_OF_A_LAUNCH", 0)
    device = one_device if one_device.capabilities.has_wide_units else open_device("desktop")
    function, shape = CASES[name]
    inputs = {"x": random_array(np.random.default_rng(0), shape, "float32")}

    def trace(given):
        return {"y": g.convert(function(given["x"]), "float16")}

    ours = Executor(trace, device, precision="fp16")
    copy, _ = ours.profile(inputs)
    assert copy.kernel.startswith("map_f16")
    assert_close(ours.run(inputs)["y"], Executor(trace, REFERENCE).run(inputs)["y"], "float16")

"""Layer norms that the products on matrix units after them take in."""

import dataclasses

import numpy as np
import pytest
from support.candidates import covering
from support.environment import open_device
from support.operators import assert_close, random_array
from support.pretend import PROFILES, Pretender
from support.steps import weights

from tilework.core.spec import Form
from tilework.core.types import FLOAT16
from tilework.graph import build as g
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder
from tilework.kernels.contract.spaces import WholeRowsSpace
from tilework.runtime.devices import REFERENCE
from tilework.runtime.executor import Executor
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.routines import RoutineCache


@pytest.fixture(params=["desktop", "cooperative", "own"])
def units(request, one_device):
    device = one_device if request.param == "own" else open_device(request.param)
    if not device.capabilities.has_wide_units:
        pytest.skip("it has no matrix units")
    return device


def norm(x):
    channels = x.shape[-1:]
    return g.standardize(x, -1, 1e-5) * (weights(channels) * 0.5 + 1) + weights(channels)


def dense(x, columns):
    return g.matmul(x, weights((x.shape[-1], columns)) * 0.1) + weights((columns,))


def halves(x):
    return g.convert(x, "float16")


def post_norm(x):
    rows = norm(x)
    return dense(g.relu(dense(rows, 136)), x.shape[-1]) + rows


def beside_its_input(x):
    return dense(norm(x), x.shape[-1]) + g.widen(x)


def shifted_windows(x):
    rows = norm(x)
    rolled = g.concat([g.slice_axis(rows, 1, 3, 9), g.slice_axis(rows, 1, 0, 3)], 1)
    return dense(g.transpose(rolled, (1, 0, 2)), 16)


def post_norm_in_halves(x):
    """As a file of float16 has it."""
    rows = halves(norm(x))
    return halves(dense(g.relu(dense(rows, 136)), x.shape[-1])) + rows


def some_rows(x):
    return dense(norm(g.concat([g.slice_axis(x, 1, 5, 9), g.slice_axis(x, 1, 0, 2)], 1)), 16)


#: Each with the norms that stay steps of their own.
CASES = {
    "before": (lambda x: dense(norm(x), 24), 0),
    "before, with no gains": (lambda x: dense(g.standardize(x, -1, 1e-5), 24), 0),
    "before and around": (post_norm, 0),
    "before and around, in halves": (post_norm_in_halves, 0),
    "of some rows": (some_rows, 0),
    "beside its input": (beside_its_input, 0),
    "moved": (shifted_windows, 0),
    "cropped": (lambda x: dense(g.slice_axis(norm(x), 1, 2, 5), 24), 1),
    "odd columns": (lambda x: dense(norm(x), 21), 1),
    "also a factor": (lambda x: dense(norm(x), 40) * norm(x), 1),
    "with another row": (lambda x: dense(g.concat([norm(x), weights((2, 1, 40))], 1), 8), 1),
    "in other rows": (lambda x: dense(g.reshape(norm(x), (9, 80)), 24), 1),
    "along two axes": (lambda x: dense(g.standardize(x, (1, 2), 1e-5), 24), 1),
}


def executors(function, device):
    def trace(given):
        return {"y": halves(function(given["x"]))}

    return Executor(trace, device, precision="fp16"), Executor(trace, REFERENCE)


@pytest.mark.parametrize("name", CASES)
def test_norms_are_taken_in_where_they_can_be_and_change_no_result(name):
    function, apart = CASES[name]
    inputs = {"x": random_array(np.random.default_rng(0), (2, 9, 40), "float16") + 2}
    ours, reference = executors(function, open_device("desktop"))
    assert sum(row.kernel.startswith("rows") for row in ours.profile(inputs)) == apart
    assert_close(ours.run(inputs)["y"], reference.run(inputs)["y"], "float16")


def test_rows_far_from_zero_or_with_no_spread_keep_their_digits(units):
    x = random_array(np.random.default_rng(0), (6, 200), "float16")
    x[0], x[1], x[2], x[3, 0] = 0, 1, x[2] + 300, 20000
    ours, reference = executors(post_norm, units)
    for got, want in zip(ours.run({"x": x})["y"], reference.run({"x": x})["y"], strict=True):
        assert_close(got, want, "float16")


def test_a_bias_that_cancels_an_outlier_channel_keeps_the_others_digits():
    x = random_array(np.random.default_rng(0), (6, 256), "float16")
    gains, bias = np.ones(256, "float32"), np.zeros(256, "float32")
    x[:, 5], gains[5], bias[5] = 1000, 20, -20 * 255**0.5

    def function(x):
        rows = g.standardize(x, -1, 1e-5) * g.constant(gains) + g.constant(bias)
        return g.matmul(rows, weights((256, 16)) * 0.1)

    ours, reference = executors(function, open_device("desktop"))
    assert_close(ours.run({"x": x})["y"], reference.run({"x": x})["y"], "float16")


@pytest.mark.parametrize(("subgroups", "steps"), [(2, 2), (4, 1)])
def test_a_norm_stays_a_step_where_no_tile_on_matrix_units_fits_a_group(subgroups, steps):
    device = dataclasses.replace(PROFILES["cooperative"], max_group_size=64 * subgroups)
    x = placeholder(Form((9, 40), FLOAT16))
    graph = Graph((x,), (halves(dense(norm(x), 24)),))
    assert len(make_plan(Traced(graph), RoutineCache(device), "fp16").plan.steps) == steps


def test_plans_share_their_weights_whether_or_not_they_take_a_norm_in():
    def plan(rows):
        x = placeholder(Form((rows, 64), FLOAT16))
        normal = norm(x)
        graph = Graph((x,), (halves(dense(g.relu(dense(normal, 4096)), 64) + normal),))
        return make_plan(Traced(graph), RoutineCache(PROFILES["desktop"]), "fp16").plan

    few, many = plan(16), plan(8192)
    assert (len(few.steps), len(many.steps)) == (2, 3)
    assert {x.digest for x in many.weights.values()} <= {x.digest for x in few.weights.values()}


@pytest.mark.slow
def test_tilings_agree(units, monkeypatch):
    """The first product sums the rows in its tiles, and the second reads its residual's."""
    inputs = {"x": random_array(np.random.default_rng(0), (67, 264), "float16") + 1}
    # Emulated, a large tile takes the compiler very long.
    most, count = (16, 6) if isinstance(units, Pretender) else (32, 24)
    for turn in range(count):

        def chosen(space, turn=turn):
            small = [x for x in space if x.rows * x.vectors <= most]
            return covering(small, np.random.default_rng(0), count)[turn]

        monkeypatch.setattr(WholeRowsSpace, "default", chosen)
        ours, reference = executors(post_norm, units)
        assert_close(ours.run(inputs)["y"], reference.run(inputs)["y"], "float16")

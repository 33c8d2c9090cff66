"""No valid graph reaches one kernel's limits: its step is computed in parts."""

import dataclasses
from functools import partial

import numpy as np
import pytest
from support.crowded_graphs import CrowdedGraph
from support.environment import open_device
from support.generated import check_limits, check_safety, routines
from support.pretend import PROFILES, Pretender
from support.steps import window

from tilework.core.capabilities import MAX_BUFFERS
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.graph import Graph
from tilework.graph.value import file_constant, placeholder
from tilework.kernels import bound
from tilework.runtime.executable import Executable
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.routines import RoutineCache, programs_of, working_routines
from tilework.runtime.workspace import Workspace

slow = pytest.mark.slow


def traced(function, *forms):
    inputs = tuple(placeholder(Form(shape, np.dtype(dtype))) for shape, dtype in forms)
    outputs = function(*inputs)
    return Graph(inputs, tuple(outputs) if isinstance(outputs, list) else (outputs,))


def planned(device, graph, precision="fp32"):
    cache, compiled = RoutineCache(device.capabilities), partial(working_routines, device)
    plan, routines = make_plan(Traced(graph), cache, precision, accepted=compiled)
    for routine in routines:
        check_limits(routine)
    return device.holding(lambda: Executable(Workspace(device), plan, programs_of(routines)))


def run(device, function, *arrays):
    """The results, and the most launches of any step."""
    plan = planned(device, traced(function, *((x.shape, x.dtype) for x in arrays)))
    return plan.run(arrays, (), False), max(len(step.calls) for step in plan.plan.steps)


def limited(device, **limits):
    smaller = Pretender(device, "gles minimum")
    smaller.capabilities = dataclasses.replace(smaller.capabilities, **limits)
    return smaller


def numbers(*shapes, dtype="float32"):
    rng = np.random.default_rng(0)
    return [rng.integers(-3, 4, shape).astype(dtype) for shape in shapes]


@pytest.mark.parametrize("seeds", [range(16), pytest.param(range(16, 120), marks=slow)])
def test_crowded_graphs_keep_within_the_limits(seeds):
    profiles = ["gles minimum", "staging", "processor", "desktop"]
    for seed in seeds:
        case, limits = CrowdedGraph(seed), PROFILES[profiles[seed // 2 % 4]]
        for routine in routines(case.graph, limits, case.precision, case.rng if seed % 2 else None):
            check_limits(routine)
            if len(routine.calls) > 1:
                check_safety(routine, case.rng, 1)


@slow
@pytest.mark.parametrize("seed", [15, 20, 27, 32, 41, 53])
def test_crowded_graphs_keep_their_answers(device, seed):
    case = CrowdedGraph(seed)
    results = planned(device, case.graph, case.precision).run(list(case.feeds.values()), (), False)
    for output, got in zip(case.graph.outputs, results, strict=True):
        np.testing.assert_allclose(got, case.arrays[output], 0, 0.03 if case.rounded else 0)


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_attention_whose_operands_are_all_stored_apart(device, dtype):
    def attend(x, seen, bias):
        queries, keys, values = (g.slice_axis(x * 0.5, -1, i, i + 8) for i in (0, 8, 16))
        scores = g.matmul(queries, g.move_axis(keys, -1, -2))
        mixed = g.matmul(g.softmax(g.where(seen, scores + bias, -1e4)), values)
        return [mixed, queries, keys, values]

    (x,), (bias,) = numbers((2, 5, 24), dtype=dtype), numbers((5,))
    seen = np.tril(np.ones((5, 5), bool))
    (got, *_), launches = run(device, attend, x, seen, bias)
    queries, keys, values = np.split(x.astype(float) / 2, 3, -1)
    powers = np.exp(queries @ keys.swapaxes(1, 2) + bias) * seen
    np.testing.assert_allclose(got, powers / powers.sum(-1, keepdims=True) @ values, 0, 1e-5)
    assert launches > 1 or device.capabilities.max_buffers > MAX_BUFFERS


def test_a_concat_of_views_that_are_results_too(device):
    def shuffle(x):
        parts = [g.slice_axis(x, 1, i, i + 3) for i in (15, 0, 6, 3, 12, 9)]
        return [g.concat(parts, 0), *parts]

    x = np.arange(90, dtype="int8").reshape(5, 18)
    (got, *parts), launches = run(device, shuffle, x)
    np.testing.assert_array_equal(got, np.concatenate(parts))
    np.testing.assert_array_equal(parts[0], x[:, 15:])
    assert launches > 1 or device.capabilities.max_buffers > MAX_BUFFERS


def test_a_product_whose_operands_are_copied_and_read_again(device):
    def layer(a, b, c):
        return g.matmul(g.transpose(a), g.transpose(b)) + a * b + c

    a, b, c = numbers(*[(10, 10)] * 3)
    np.testing.assert_array_equal(run(device, layer, a, b, c)[0][0], a.T @ b.T + a * b + c)


def test_constants_that_fit_a_buffer_only_one_by_one(device):
    x, *constants = numbers(*[(96, 2048)] * 4)
    a, b, c = map(g.constant, constants)
    (got,), _ = run(limited(device, max_buffer_bytes=1 << 20), lambda x: (x * a + b) * c, x)
    np.testing.assert_array_equal(got, (x * constants[0] + constants[1]) * constants[2])


def test_raw_sums_that_no_buffer_holds(device):
    """A row of one byte is padded to a vector of ints."""
    x, weights = numbers((1, 300, 300, 4), (1, 1, 1, 4), dtype="int8")

    def layer(x):
        return g.convert(g.conv_integer(x, g.constant(weights), window(1)), "int8")

    (got,), _ = run(limited(device, max_buffer_bytes=1 << 20), layer, x)
    np.testing.assert_array_equal(got[..., 0], x @ weights.ravel())


@slow
def test_partial_sums_that_no_buffer_holds(device):
    """The product is so deep that it is split three ways."""
    x, weights = numbers((1, 60, 60, 4), (48, 100, 100, 4), dtype="int8")
    geometry = g.Window((100, 100), (1, 1), ((49, 50), (49, 50)), (1, 1))
    smaller = limited(device, max_buffer_bytes=2_000_000)
    (got,), launches = run(smaller, lambda x: g.conv_integer(x, g.constant(weights), geometry), x)
    wide = np.pad(x[0].astype("int32"), ((49, 50), (49, 50), (0, 0)))
    for row, column in ((0, 0), (31, 7), (59, 59)):
        want = np.tensordot(weights, wide[row : row + 100, column : column + 100], 3)
        np.testing.assert_array_equal(got[0, row, column], want)
    assert launches > 2


@pytest.mark.parametrize(
    "shapes",
    [
        ((2, 100_000), (100_000, 2)),
        pytest.param(((25_000, 2, 4), (25_000, 4, 2)), marks=slow),
    ],
)
def test_a_padded_operand_that_no_buffer_holds(device, shapes):
    a, b = numbers(*shapes)
    (got,), _ = run(limited(device, max_buffer_bytes=1 << 20), g.matmul, a, b)
    np.testing.assert_array_equal(got, a @ b)


def test_more_passes_over_a_row_than_local_memory_holds():
    def peaks(x):
        for _ in range(10):
            x = x - g.reduce("max", g.minimum(x, 1), -1, keepdims=True)
        return x

    (x,) = numbers((3, 512))
    (got,), launches = run(limited(open_device("gles"), local_memory_bytes=4096), peaks, x)
    np.testing.assert_array_equal(got, x - 3)
    assert launches > 1


def test_more_scalars_than_a_kernel_takes(device, monkeypatch):
    def stairs(x):
        return sum((g.maximum(x, i + 1) for i in range(12)), x)

    monkeypatch.setattr(bound, "MAX_ARGUMENTS", 8)
    (x,) = numbers((40,), dtype="int32")
    plan = planned(device, traced(stairs, (x.shape, x.dtype)))
    assert max(len(call.text.arguments) for call in plan.plan.steps[0].calls) <= 8
    want = sum((np.maximum(x, i + 1) for i in range(12)), x)
    np.testing.assert_array_equal(plan.run([x], (), False)[0], want)


def test_masked_attention_whose_keys_and_values_each_fill_most_of_a_buffer():
    def attend(queries, keys, values, bias):
        return g.matmul(g.softmax(g.matmul(queries, g.move_axis(keys, -1, -2)) + bias), values)

    cache = ((100, 8, 500, 64), "float32")
    graph = traced(attend, ((100, 8, 4, 64), "float32"), cache, cache, ((500,), "float32"))
    for routine in routines(graph, PROFILES["gles minimum"]):
        check_limits(routine)


def test_a_table_of_more_bytes_than_an_index_counts():
    table = file_constant(np.zeros((150_000, 4096), "float32"))
    graph = traced(lambda ids: g.take_clamped(table, ids), ((7,), "int32"))
    limits = dataclasses.replace(PROFILES["desktop"], max_buffer_bytes=1 << 32)
    (routine,) = routines(graph, limits)
    assert max(x.size for x in routine.calls[0].tensors) < 2**31
    check_safety(routine, np.random.default_rng(0))

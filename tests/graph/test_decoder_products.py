"""Around products of one row with block-quantized weights, a decoder's layer takes few steps."""

import numpy as np
import pytest
from support.blocks import block_matrix
from support.candidates import Case, covering
from support.environment import open_device
from support.pretend import with_buffers

from tilework.core.capabilities import Capabilities
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.evaluate import evaluate
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.value import placeholder
from tilework.runtime.executor import Executor
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.routines import RoutineCache

WIDTH = 256
GAINS = np.linspace(0.5, 1.5, WIDTH, dtype=np.float32)


def dense(x, seed, name="q4_0", columns=WIDTH):
    return g.matmul(x, g.transpose(block_matrix(name, columns, WIDTH, seed)[0]))


def root(x, power=2):
    return g.elementwise("sqrt", g.mean(g.power(x, power), -1, keepdims=True) + 0.25)


def normed(x):
    return x / root(x) * GAINS


def gated(x, name="q4_0", move=lambda x: x):
    gate = dense(x, 1, name)
    return move(gate * g.elementwise("tanh", gate)) * dense(x, 2, name)


def heads(x):
    return g.concat([g.reshape(dense(x, seed), (-1, 4, 64)) for seed in range(3)], 1)


def feed_forward(x):
    return x + dense(gated(normed(x)), 3)


def graph_of(function, rows=1):
    x = placeholder(Form((rows, WIDTH), np.dtype("float32")))
    return Graph((x,), (function(x),))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (feed_forward, 2),
        (lambda x: dense(GAINS * (1 / root(x) * x), 0), 1),
        (lambda x: heads(normed(x)), 2),
        (lambda x: dense(x / root(x * 2) * GAINS, 0), 2),
        (lambda x: dense(x / root(x, 4) * GAINS, 0), 2),
        (lambda x: gated(x, move=lambda y: g.slice_axis(y, 1, None, None, -1)), 2),
        (lambda x: dense(x, 1) * dense(x, 2, "q8_0"), 2),
        (lambda x: dense(normed(x), 1) * dense(x / root(x) * (GAINS + 1), 2), 2),
    ],
)
def test_steps_are_joined_only_where_the_answer_stays(function, count):
    graph = graph_of(function)
    lowered = lower(graph, Capabilities()).graph
    assert sum(isinstance(x.op, Fused) for x in lowered.nodes()) == count
    feeds = {graph.inputs[0]: np.random.default_rng(0).standard_normal((1, WIDTH), np.float32)}
    got, want = (evaluate(x.outputs, feeds)[0] for x in (lowered, graph))
    np.testing.assert_allclose(got, want, atol=1e-5 * np.abs(want).max())


def test_one_row_and_many_read_the_same_weights():
    plans = (
        make_plan(Traced(graph_of(feed_forward, n)), RoutineCache(Capabilities())) for n in (1, 9)
    )
    one, many = ({x.digest for x in plan.weights.values() if x.size > WIDTH} for plan, _ in plans)
    assert one == many and len(one) == 2


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("q4_1", "float32"),
        *(pytest.param(x, "float16", marks=pytest.mark.slow) for x in ("q4_0", "q6_k")),
    ],
)
def test_a_norm_and_two_products_in_one_kernel(device, name, dtype):
    case = Case(
        device, lambda x: g.convert(gated(normed(g.widen(x)), name), dtype), ((1, WIDTH), dtype)
    )
    others = covering(case.family.choices(), np.random.default_rng(0), int(dtype == "float16"))
    case.check([case.family.default(), *others])


@pytest.mark.parametrize(
    ("profile", "precision", "tolerance"),
    [
        ("gles minimum", "fp32", 1e-5),
        pytest.param("in parts", "fp32", 1e-5, marks=pytest.mark.slow),
        *(
            pytest.param(x, "fp16", 3e-3, marks=pytest.mark.slow)
            for x in ("desktop", "cooperative", "vulkan", "opencl")
        ),
    ],
)
def test_a_layer_at_several_sizes(profile, precision, tolerance):
    device = (
        with_buffers(open_device("gles"), 1 << 15)
        if profile == "in parts"
        else open_device(profile)
    )
    executor = Executor(lambda inputs: {"y": feed_forward(inputs["x"])}, device, precision)
    for rows in (1, 20):
        graph = graph_of(feed_forward, rows)
        x = np.random.default_rng(rows).standard_normal((rows, WIDTH), np.float32)
        (want,) = evaluate(graph.outputs, {graph.inputs[0]: x})
        got = executor.run({"x": x})["y"]
        assert np.linalg.norm(got - want) < tolerance * np.linalg.norm(want)

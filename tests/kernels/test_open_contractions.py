"""A contraction that is planned at one size serves the others, with a schedule that suits them."""

import dataclasses
import itertools

import numpy as np
import pytest
from support.drivers import held
from support.environment import open_device
from support.operators import assert_close, assert_equal, random_array
from support.pretend import PROFILES
from support.steps import (
    F16,
    F32,
    I8,
    attention,
    chain,
    conv,
    half_matmul,
    quantized_conv,
    weights,
    window,
)

from tilework.core.guards import Scope
from tilework.core.spec import Form
from tilework.core.symbols import new_size
from tilework.graph import build as g
from tilework.graph.evaluate import evaluate
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.passes.attention import MAX_KEYS, MAX_SUMMED_KEYS
from tilework.graph.value import apply, placeholder
from tilework.kernels.catalogue import family_of
from tilework.kernels.contract.family import MAX_DEPTH
from tilework.ops.contraction import Attention
from tilework.runtime.executable import Executable
from tilework.runtime.planning import assemble
from tilework.runtime.routines import Routine, source_of
from tilework.runtime.workspace import Workspace


def dense(x):
    return g.relu(g.matmul(x, weights((40, 72))) + weights((72,)))


def grouped_attention(queries, keys, *mask):
    batch, heads, length, depth = keys.shape
    copies = g.broadcast_to(g.expand_dims(keys, 2), (batch, heads, 3, length, depth))
    shared = g.reshape(copies, (batch, 3 * heads, length, depth))
    return apply(Attention(0.2), queries, shared, shared, *mask)


#: A function, and its operands' forms in terms of the open sizes.
STEPS = {
    "dense": (dense, lambda b, n: [((b, n, 40), F32)]),
    "matmul": (g.matmul, lambda m, k, n: [((2, m, k), F32), ((2, k, n), F32)]),
    "matmul halves": (half_matmul, lambda m, k, n: [((m, k), F16), ((k, n), F16)]),
    "matmul bytes": (g.matmul, lambda m, n: [((m, 160), I8), ((160, n), I8)]),
    "conv": (conv((24, 3, 3, 16), window(3, 1, 1)), lambda b, h, w: [((b, h, w, 16), F32)]),
    "conv photo": (conv((16, 3, 3, 3), window(3, 2, 3)), lambda h, w: [((1, h, w, 3), F32)]),
    "conv bytes": (
        quantized_conv((40, 3, 3, 16), window(3, 1, 1)),
        lambda h, w: [((1, h, w, 16), I8)],
    ),
    "depthwise": (
        conv((16, 3, 3, 1), window(3, 1, 1), groups=16),
        lambda b, h, w: [((b, h, w, 16), F32)],
    ),
    "pair": (
        chain(conv((8, 1, 1, 12), window(1)), conv((8, 3, 3, 1), window(3, 1, 1), groups=8)),
        lambda h, w: [((1, h, w, 12), F32)],
    ),
    "attention": (
        lambda q, k, mask: attention(q, k, k, mask),
        lambda m, n: [((1, 2, m, 16), F32), ((1, 2, n, 16), F32), ((1, 1, m, n), F32)],
    ),
    "one query": (grouped_attention, lambda n: [((2, 6, 1, 32), F32), ((2, 2, n, 32), F32)]),
}
QUICK = ("dense", "matmul", "conv", "depthwise", "attention", "one query")
#: Just below, at and just above the sides of tiles.
SIDES = [2, 3, 4, 5, 7, 8, 9, 11, 12, 13, 15, 16, 17, 24, 25, 31, 32, 33, 63, 64, 65, 129]


def traced(name, sizes):
    function, forms = STEPS[name]
    inputs = tuple(placeholder(Form(shape, np.dtype(x))) for shape, x in forms(*sizes))
    return Graph(inputs, (function(*inputs),))


def rank(name):
    return STEPS[name][1].__code__.co_argcount


def family_at(name, sizes, capabilities):
    fusing = dataclasses.replace(capabilities, fast_local_memory=True, compute_units=1 << 20)
    lowered = lower(traced(name, sizes), fusing)
    (step,) = (x for x in lowered.graph.nodes() if isinstance(x.op, Fused))
    return lowered, step, family_of(step.op, capabilities)


def planned(name, sizes, capabilities, choose=lambda family: family.default()):
    scope = Scope()
    lowered, step, family = family_at(name, [new_size(scope, x, True) for x in sizes], capabilities)
    return assemble(lowered, [Routine(step, family, choose(family))], capabilities, scope)


def other_sizes(name, count):
    """Each axis has every side in turn, while the others stay small."""
    rng = np.random.default_rng(list(name.encode()))
    for number, side in enumerate(rng.permutation(SIDES)[:count].tolist()):
        sizes = rng.choice(SIDES[:9], rank(name)).tolist()
        sizes[-1 - number % len(sizes)] = side
        yield sizes


def check(device, name, plan, all_sizes):
    rng = np.random.default_rng(0)
    with held(device):
        programs = device.compile([source_of(device.dialect, x.text) for x in plan.steps[0].calls])
        bound = Executable(Workspace(device), plan, programs, all_sizes[0])
    for sizes in all_sizes:
        assert plan.guards.hold(sizes), f"{sizes} fails {plan.guards}"
        graph = traced(name, sizes)
        arrays = [random_array(rng, x.shape, x.dtype) for x in graph.inputs]
        (want,) = evaluate(graph.outputs, dict(zip(graph.inputs, arrays, strict=True)))
        (got,) = bound.run(arrays, sizes, False)
        if want.dtype.kind == "f":
            assert_close(got, want, want.dtype)
        else:
            assert_equal(got, want)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=() if x in QUICK else pytest.mark.slow) for x in STEPS]
)
def test_one_plan_is_right_around_every_tile(device, name):
    plan = planned(name, [8] * rank(name), device.capabilities)
    check(device, name, plan, list(other_sizes(name, len(SIDES))))


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["registers", "staged", "matrix", "warpgroup"])
@pytest.mark.parametrize("name", ["matmul halves", "matmul bytes", "conv bytes"])
def test_each_schedule_with_the_most_splits(name, schedule):
    def choose(family):
        small = (x for x in family.choices() if x.schedule == schedule and x.rows * x.vectors <= 16)
        return max(small, key=lambda choice: choice.splits)

    device = open_device("desktop")
    plan = planned(name, [9, 600, 9][: rank(name)], device.capabilities, choose)
    check(device, name, plan, list(other_sizes(name, 8)))


@pytest.mark.parametrize("side", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_one_winograd_plan_serves_whole_and_partial_tiles(device, side):
    def choose(family):
        return next(x for x in family.choices() if x.winograd == side)

    plan = planned("conv", [8, 8, 8], device.capabilities, choose)
    assert "winograd" in plan.steps[0].name
    check(device, "conv", plan, [[2, 2, 2], [3, 4, 5], [2, 9, 7], [5, 3, 33]])


def unwatched(profile):
    """A watchdog has guards of its own."""
    return dataclasses.replace(PROFILES[profile], operations_rate=0, bytes_rate=0)


@pytest.mark.parametrize("profile", ["processor", "mali-g52 opencl", "desktop"])
@pytest.mark.parametrize("name", STEPS)
def test_no_guard_is_near(name, profile):
    guards = planned(name, [16] * rank(name), unwatched(profile)).guards
    for sizes in itertools.product([2, 3, 15, 16, 17, 64, 65], repeat=rank(name)):
        assert guards.hold(sizes), f"{sizes} fails {guards}"


def test_an_open_depth_is_split_beyond_its_guard(device):
    short = planned("matmul", [3, 8, 3], device.capabilities)
    assert not short.guards.hold([3, MAX_DEPTH + 1, 3])
    check(device, "matmul", short, [[3, MAX_DEPTH, 3]])
    long = planned("matmul", [3, MAX_DEPTH + 1, 3], device.capabilities)
    check(device, "matmul", long, [[3, depth, 3] for depth in (MAX_DEPTH + 1, 2, 5, 3 * MAX_DEPTH)])


@pytest.mark.parametrize(("present", "later"), [(3, 500), (500, 3)])
@pytest.mark.parametrize("name", ["dense", "depthwise", "attention"])
def test_a_schedule_stays_decent_at_other_sizes(name, present, later):
    scope, device = Scope(), PROFILES["processor"]
    sizes = [new_size(scope, present, True) for _ in range(rank(name))]
    choice = family_at(name, sizes, device)[2].default()
    large = family_at(name, [500] * rank(name), device)[2]
    assert large.cost(choice) <= 1.3 * large.cost(large.default())
    small = family_at(name, [later] * rank(name), device)[2]
    assert small.cost(choice) <= 4 * small.cost(small.default())


def test_one_query_on_a_cpu_fills_its_vectors_with_channels():
    (step,) = planned("one query", [40], PROFILES["processor"]).steps
    assert step.name == "attention_f32_1by1"


@pytest.mark.parametrize("profile", ["processor", "mali-g52 opencl", "desktop"])
def test_attention_over_many_open_keys_is_one_launch(profile):
    plan = planned("attention", [4, 2000], unwatched(profile))
    assert [len(step.calls) for step in plan.steps] == [1]
    most = MAX_SUMMED_KEYS if profile == "processor" else MAX_KEYS
    assert plan.guards.hold([2, 2]) and plan.guards.hold([500, most])
    assert not plan.guards.hold([2, most + 1])

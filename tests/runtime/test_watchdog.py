"""Slow GPUs, played by real drivers: their long launches are split, and their work is flushed."""

from dataclasses import replace

import numpy as np
import pytest
from support.candidates import Case
from support.environment import open_device
from support.pretend import Pretender
from support.steps import STEPS

import tilework as tw
from tilework.backends.families import FAMILIES
from tilework.backends.targets import target
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.routines import Routine, RoutineCache

RNG = np.random.default_rng(0)
W = RNG.normal(size=(64, 64)).astype("float32") / 8
ROW_OPERATIONS = 2 * W.size
FAMILY_STEPS = ["map", "sum flat", "softmax", "attention", "matmul", "depthwise", "recurrent"]


class Slow(Pretender):
    """It has one compute unit, and keeps the groups of the launches between two flushes."""

    def __init__(self, real, operations_rate=10**12, bytes_rate=10**12):
        super().__init__(real, "gles minimum")
        rates = {"operations_rate": operations_rate, "bytes_rate": bytes_rate}
        self.capabilities = replace(self.capabilities, **rates)
        self.identity += f" at {rates}"
        self.bursts, self.lost = [], ()

    def launch(self, launches):
        self.bursts.append([launch.groups for launch in launches])
        if len(self.bursts) not in self.lost:
            super().launch(launches)

    def time(self, launches):
        self.bursts.append([launch.groups for launch in launches])
        return super().time(launches)


def for_rows(device, rows):
    """So slow that the multiplications of so many rows take a tenth of a second."""
    return Slow(device, 10 * rows * ROW_OPERATIONS)


def layers(x, count=1):
    for _ in range(count):
        x = x @ W + 1
    return x


def check(model, rows, count=1):
    x = RNG.normal(size=(rows, 64)).astype("float32")
    np.testing.assert_allclose(model(x), layers(x.astype(float), count), atol=1e-4)


@pytest.mark.parametrize(
    "name",
    [x if x in FAMILY_STEPS else pytest.param(x, marks=pytest.mark.slow) for x in STEPS],
)
def test_each_group_can_be_a_launch_of_its_own(device, name):
    if name == "argmax flat" and device.kind == "cpu" and "Intel(R) OpenCL" in device.identity:
        # It is right with a volatile total or a needless barrier. A CPU's own choices have none.
        pytest.skip("Intel's CPU compiler loses this GPU schedule's total between its barriers")
    case = Case(Slow(device, bytes_rate=1), *STEPS[name])

    def calls(choice):
        return Routine(case.step, case.family, choice).calls

    choice = max(case.family.choices()[:6], key=lambda choice: len(calls(choice)))
    case.check([choice])
    assert case.device.bursts == [[1]] * len(calls(choice))
    assert name not in FAMILY_STEPS or len(calls(choice)) > 1


def test_a_long_launch_is_split_and_gives_the_same_bits(device):
    x, slow, fast = RNG.normal(size=(4000, 64)).astype("f4"), for_rows(device, 500), Slow(device)
    got, want = (tw.compile(layers, device=one)(x) for one in (slow, fast))
    np.testing.assert_array_equal(got, want)
    ((whole,),), parts = fast.bursts, [groups for (groups,) in slow.bursts]
    assert sum(parts) == whole and max(parts) <= whole / 8 and len(parts) <= 16


def test_short_launches_are_flushed_a_few_at_a_time(device):
    slow = for_rows(device, 500)
    check(tw.compile(lambda x: layers(x, 20), device=slow), 100, 20)
    counts = list(map(len, slow.bursts))
    assert sum(counts) == 20 and 3 <= max(counts) <= 5


@pytest.mark.parametrize("backend", ["opencl", "gles", "vulkan"])
@pytest.mark.parametrize("is_resident", [False, True])
def test_each_burst_reaches_the_driver_by_itself(backend, is_resident, monkeypatch):
    real, flushes = open_device(backend), []
    slow = for_rows(real, 500)
    model, x = tw.compile(layers, device=slow), np.ones((2000, 64), "float32")
    x = tw.tensor(x, device=slow) if is_resident else x
    model(x)
    if backend == "opencl":
        owner, name = type(real._queue), "flush"
    elif backend == "gles":
        from tilework.backends.gles.calls import gl

        owner, name = gl, "Flush"
    else:
        from tilework.backends.vulkan.calls import vk

        owner, name = vk, "QueueSubmit"
    flush = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *x: flushes.append(len(slow.bursts)) or flush(*x))
    slow.bursts.clear()
    model(x)
    assert len(slow.bursts) >= 4 and set(flushes) >= set(range(1, len(slow.bursts) + 1))


def test_open_sizes_are_split_as_they_grow_and_not_once_they_shrink(device):
    slow = for_rows(device, 1000)
    model = tw.compile(layers, device=slow)
    for rows in (20, 30, 200, 900, 1500, 2000, 3001, 9000, 20_000, 4000, 25):
        slow.bursts.clear()
        check(model, rows)
        assert len(slow.bursts) >= rows / 1000
    assert len(slow.bursts) == len(slow.bursts[0]) == 1 and model.stats().plans <= 5


def test_a_part_without_groups_spoils_nothing(device):
    model = tw.compile(lambda x: tw.sum(x * x, axis=1), device=Slow(device, bytes_rate=1))
    for rows in (3000, 2000, 1500, 700, 300, 100):
        x = RNG.integers(0, 99, (rows, 5), np.int32)
        np.testing.assert_array_equal(model(x), (x * x).sum(1))


def test_any_lost_part_is_an_error(device):
    slow = for_rows(device, 500)
    model = tw.compile(layers, device=slow)
    check(model, 1500)
    for lost in range(1, len(slow.bursts) + 1):
        slow.bursts, slow.lost = [], [lost]
        with pytest.raises(tw.DeviceError, match="did not finish"):
            check(model, 1500)
    slow.lost = ()
    check(model, 1500)
    assert lost >= 3


def test_profiling_verifying_and_tuning_are_split_too(one_device, own_cache):
    slow = Slow(one_device, bytes_rate=2 * 10**6)
    model, inputs = tw.compile(lambda x: x + 1, device=slow), {"x": np.ones(10**5, "float32")}
    (row,) = model.profile(inputs)
    assert "+" not in row.kernel and model.verify(inputs).ok
    assert {len(burst) for burst in slow.bursts} == {1} and len(slow.bursts) >= 4 * 4
    slow.bursts.clear()
    tuning = model.tune(inputs, mode="rapid")
    assert tuning.candidates and not tuning.discarded
    # A round goes from one candidate's last part to the other's first.
    assert max(map(len, slow.bursts)) <= 2


def calls_on(capabilities, function, *forms):
    inputs = tuple(placeholder(Form(shape, np.dtype(dtype))) for shape, dtype in forms)
    plan, _ = make_plan(Traced(Graph(inputs, (function(*inputs),))), RoutineCache(capabilities))
    return [call for step in plan.steps for call in step.calls]


@pytest.mark.parametrize(
    "case",
    [
        (g.matmul, ((4096, 4096), "float32"), ((4096, 4096), "float32")),
        (lambda x: g.reduce("sum", x, None), ((1 << 30,), "uint8")),
        (lambda x: g.reduce("argmax", x, 1), ((1 << 24, 16), "float32")),
    ],
)
def test_a_large_card_keeps_ordinary_work_whole(case):
    card = replace(target("nvidia", "vulkan").capabilities, compute_units=108)
    unwatched = replace(card, operations_rate=0, bytes_rate=0)
    assert calls_on(card, *case) == calls_on(unwatched, *case)


@pytest.mark.parametrize("name", FAMILIES)
def test_every_family_of_gpus_splits_seconds_of_work(name):
    side = ((5000, 5000), "float32")
    calls = calls_on(replace(FAMILIES[name].typical, compute_units=1), g.matmul, side, side)
    assert (sum(x.follows_flush for x in calls) >= 20) == (FAMILIES[name].kind == "gpu")

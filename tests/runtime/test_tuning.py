"""The tuner keeps only candidates that are right, and what it stores is found again."""

import dataclasses

import numpy as np
import pytest
from support.candidates import Case
from support.drivers import held
from support.operators import random_array

import tilework as tw
from tilework.backends.device import Region
from tilework.core.errors import DeviceError
from tilework.graph import build as g
from tilework.graph.value import at_run_time
from tilework.kernels.map.family import MapChoice, MapFamily
from tilework.runtime.resident import Resident
from tilework.runtime.routines import Routine, compile_routines
from tilework.runtime.tuning.bench import Bench
from tilework.runtime.workspace import Workspace

X = random_array(np.random.default_rng(0), (40, 64), "int32")
DEFAULT, RIGHT, PLANTED = (MapChoice(4, 1, repeats, 8) for repeats in (1, 2, 3))


pytestmark = pytest.mark.usefixtures("own_cache")


@pytest.fixture
def plant(monkeypatch):
    """Three choices, each timed as faster than the last. `change` spoils one's launch."""

    def planting(change, spoiled=PLANTED):
        build, seconds = MapFamily.build, Bench.seconds

        def spoiling(family, choice):
            launch = build(family, choice)
            text = dataclasses.replace(launch.op.text, name=f"repeats_{choice.repeats}_")
            kernel = dataclasses.replace(launch.op, text=text)
            return at_run_time(change(kernel) if choice == spoiled else kernel, *launch.inputs)

        def by_repeats(bench, plans, *tensors):
            seconds(bench, plans, *tensors)
            return [1 / int(plan.plan.steps[0].name.split("_")[1]) for plan in plans]

        monkeypatch.setattr(MapFamily, "space", lambda _: iter([DEFAULT, RIGHT, PLANTED]))
        monkeypatch.setattr(MapFamily, "cost", lambda _, choice: choice.repeats)
        monkeypatch.setattr(MapFamily, "build", spoiling)
        monkeypatch.setattr(Bench, "seconds", by_repeats)

    return planting


def rewriting(old, new):
    def change(kernel):
        assert old in kernel.text.body
        text = dataclasses.replace(kernel.text, body=kernel.text.body.replace(old, new))
        return dataclasses.replace(kernel, text=text)

    return change


def model_on(device):
    return tw.compile(lambda x: x ^ 5, device=device)


def kernel_of(model):
    np.testing.assert_array_equal(model(X), X ^ 5)
    return model.profile({"x": X})[0].kernel


def test_the_winner_is_stored_and_other_models_find_it(device, plant):
    plant(lambda kernel: kernel)
    model, x = model_on(device), X.copy()
    earlier = model(tw.tensor(x, device=device))
    report = model.tune({"x": x})
    assert (report.kernels, report.candidates, report.discarded) == (1, 2, 0)
    assert report.seconds_after < report.seconds_before
    assert kernel_of(model) == kernel_of(model_on(device)) == "repeats_3_"
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(earlier.numpy(), X ^ 5)


@pytest.mark.parametrize(
    "change",
    [
        rewriting(" ^ ", " | "),
        rewriting("run++", "run += 2"),
        rewriting("int first_run", "no such type first_run"),
    ],
    ids=["wrong", "leaves gaps", "does not build"],
)
def test_a_planted_candidate_is_discarded(device, plant, change):
    plant(change)
    model = model_on(device)
    assert model.tune({"x": X}).discarded == 1
    assert kernel_of(model) == "repeats_2_"


def test_a_default_that_does_not_build_is_tuned_from_its_substitute(one_device, plant):
    plant(rewriting("int run", "no such type run"), spoiled=DEFAULT)
    model = model_on(one_device)
    assert kernel_of(model) == "repeats_2_"
    report = model.tune({"x": X})
    assert (report.candidates, report.discarded) == (1, 0)
    assert kernel_of(model) == "repeats_3_"


def test_a_candidate_that_does_not_launch_is_discarded(device, plant, monkeypatch):
    plant(lambda kernel: dataclasses.replace(kernel, groups=-1))
    prepare = type(device).prepare

    def refusing(driver, program, groups, *others):
        if groups < 0:
            raise DeviceError("out of resources")
        return prepare(driver, program, groups, *others)

    monkeypatch.setattr(type(device), "prepare", refusing)
    model = model_on(device)
    assert model.tune({"x": X}).discarded == 1
    assert kernel_of(model) == "repeats_2_"


def test_a_candidate_that_the_driver_refuses_to_queue_is_discarded(device, plant, monkeypatch):
    plant(lambda kernel: dataclasses.replace(kernel, groups=-1))
    prepare = type(device).prepare

    def misshaping(driver, program, groups, *others):
        launch = prepare(driver, program, abs(groups), *others)
        if groups < 0 and driver.backend == "gles":
            launch.grid = (1, 1, 2**32 - 1)
        elif groups < 0 and driver.backend == "vulkan":
            launch.bind(9, Region(driver.allocate(256), 0, 256))  # One that no layout has.
        elif groups < 0:
            launch.call = (*launch.call[:2], 0, *launch.call[3:])  # A grid of no dimensions.
        return launch

    monkeypatch.setattr(type(device), "prepare", misshaping)
    model = model_on(device)
    assert model.tune({"x": X}).discarded == 1
    assert kernel_of(model) == "repeats_2_"


def test_a_wrong_default_is_seen_by_verify_and_replaced_by_tuning(device, plant):
    plant(rewriting(" ^ ", " | "), spoiled=DEFAULT)
    model = model_on(device)
    verdict = model.verify({"x": X})
    assert not verdict.ok and verdict.layer == verdict.steps[0].layers[0]
    assert model.tune({"x": X}).discarded == 0
    assert kernel_of(model) == "repeats_3_"


def test_a_default_that_does_not_build_gives_way(device, plant):
    plant(rewriting("int run", "no such type run"), spoiled=DEFAULT)
    assert kernel_of(model_on(device)) == "repeats_2_"


def test_an_interrupt_keeps_what_was_found(device, plant):
    plant(lambda kernel: kernel)

    def interrupt(share):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        model_on(device).tune({"x": X}, progress=interrupt)
    assert kernel_of(model_on(device)) != "repeats_1_"


def test_a_challenger_that_needs_more_scratch_leaves_the_champion_bound(device):
    case = Case(device, lambda x: g.reduce("sum", x, 0), ((1 << 15, 64), "float32"))
    routines = [Routine(case.step, case.family, x).concluding() for x in case.family.choices()[:40]]
    routines = [routine for routine in routines if len(routine.calls) > 1]
    routines.sort(key=lambda routine: routine.calls[0].tensors[-1].size)
    champion, challenger = routines[0], routines[-1]
    assert challenger.calls[0].tensors[-1].size > champion.calls[0].tensors[-1].size
    with held(device):
        compile_routines(device, [champion, challenger])
        bench = Bench(Workspace(device))
        tensors = [Resident.upload(case.arrays[0], device)], bench.empty(case.step.form)
        plans = [bench.bound(challenger), bench.bound(champion)]
        bench.seconds(plans[1:], *tensors)
        bench.seconds(plans, *tensors)
    np.testing.assert_allclose(
        tensors[1].download().ravel(), case.arrays[0].sum(0, float), atol=0.01
    )


def test_no_budget_tries_nothing(device):
    assert model_on(device).tune({"x": X}, budget=0).candidates == 0


def test_large_results_are_compared_on_the_device(device):
    x = random_array(np.random.default_rng(0), (600, 512), "float32")
    report = tw.compile(lambda x: x * x, device=device).tune({"x": x}, mode="rapid", budget=3)
    assert report.discarded == 0
    with held(device):
        bench = Bench(Workspace(device))
        spoiled = x.copy()
        spoiled[-1, -1] += 0.01
        same, other, want = (Resident.upload(array, device) for array in (x, spoiled, x))
        assert bench.agree(same, want) and not bench.agree(other, want)

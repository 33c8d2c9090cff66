"""Reads through images give what plain reads do. The drivers at hand play an Adreno."""

import dataclasses
import subprocess

import numpy as np
import pytest
from support.candidates import Case
from support.drivers import held
from support.environment import program
from support.operators import assert_close, patches
from support.pretend import PROFILES, Pretender
from support.steps import STEPS

import tilework as tw
from tilework.backends import features
from tilework.backends.families import FAMILIES
from tilework.backends.opencl.runtimes import POCL
from tilework.backends.targets import TARGETS, target
from tilework.core.capabilities import ALIGNMENT
from tilework.kernels.catalogue import family_of
from tilework.kernels.family import Family
from tilework.runtime.choices import chosen, store_choice
from tilework.runtime.routines import Routine
from tilework.runtime.storage.encoding import Codec


def skip_without_images(device):
    if POCL in device.identity and not probed_texels(device):
        pytest.skip("this PoCL makes no image of a sub-buffer")
    if device.backend == "opencl" and device._device.mem_base_addr_align > 8 * ALIGNMENT:
        assert not probed_texels(device)
        pytest.skip("this driver's sub-buffers need more alignment than tensors have")


def playing(real, max_texels=1 << 16):
    skip_without_images(real)
    device = Pretender(real, "staging")
    device.capabilities = dataclasses.replace(device.capabilities, max_texels=max_texels)
    return device


def with_images(family, count=2):
    return next(x for x in family.choices() if x.images == count and not getattr(x, "winograd", 0))


def probed_texels(device):
    limits = dataclasses.replace(device.limits, max_texels=1 << 16)
    with held(device):
        return features.probe(device, limits).max_texels


def test_the_probe_passes(any_device):
    skip_without_images(any_device)
    assert probed_texels(any_device) == 1 << 16


def test_the_probe_notices_images_that_miss_their_offset(one_device, monkeypatch, own_cache):
    prepare = one_device.prepare

    def from_the_start(*arguments):
        launch = prepare(*arguments)
        bind = launch.bind
        launch.bind = lambda index, x: bind(index, x if index else x._replace(offset=0))
        return launch

    assert one_device.capabilities
    monkeypatch.setattr(one_device, "prepare", from_the_start)
    assert probed_texels(one_device) == 0


def test_a_driver_reports_its_limit_only_for_a_family_that_gains(any_device, monkeypatch):
    def limits():
        if any_device.backend == "gles":
            from tilework.backends.gles.limits import query_limits

            return any_device.holding(lambda: query_limits(FAMILIES[any_device.family]))
        if any_device.backend == "vulkan":
            monkeypatch.setattr(any_device._physical, "family", FAMILIES[any_device.family])
        return type(any_device).limits.func(any_device)

    family = FAMILIES[any_device.family]
    for typical in (0, 1):
        gaining = dataclasses.replace(family.typical, max_texels=typical)
        monkeypatch.setitem(FAMILIES, any_device.family, family._replace(typical=gaining))
        # Each of the three interfaces promises so many.
        assert limits().max_texels >= 1 << 16 if typical else limits().max_texels == 0


@pytest.mark.parametrize("name", ["conv", "matmul", "depthwise"])
def test_only_adreno_is_offered_them_and_never_by_default(one_device, name):
    step = Case(one_device, *STEPS[name]).step.op
    for wanted in TARGETS:
        family = family_of(step, target(wanted).capabilities)
        assert not family.default().images
        offered = {x.images for x in family.choices()[:24]}
        assert offered == ({0, 1, 2} if wanted == "adreno-660" else {0})


QUICK = ["conv", "conv odd halves", "depthwise bytes"]
SLOW = ["conv photo", "conv bytes", "matmul odd", "matmul halves", "depthwise"]


@pytest.mark.parametrize("name", [*QUICK, *(pytest.param(x, marks=pytest.mark.slow) for x in SLOW)])
def test_they_agree_with_the_reference(device, name):
    case = Case(playing(device), *STEPS[name])
    choice = with_images(case.family)
    images = (x.kernel.text.images for x in Routine(case.step, case.family, choice).calls)
    assert len({image.buffer for image in next(filter(None, images))}) == 2
    case.check([choice])


def test_their_shaders_are_valid_es_310(one_device, tmp_path):
    capabilities, dialect = target("adreno-660")
    for number, name in enumerate(QUICK):
        step = Case(one_device, *STEPS[name]).step
        family = family_of(step.op, capabilities)
        calls = Routine(step, family, with_images(family)).calls
        (text,) = (call.kernel.text for call in calls if call.kernel.text.images)
        source = dialect.source(text)
        assert "texelFetch" in source
        (tmp_path / f"{number}.comp").write_text(source)
    subprocess.run([program("glslangValidator"), *tmp_path.iterdir()], check=True)


def test_such_a_choice_is_found_again(one_device, own_cache):
    case = Case(playing(one_device), *STEPS["depthwise"])
    store_choice(case.device, case.step.op, choice := with_images(case.family, 1))
    assert chosen(case.device.identity, case.family) == choice
    plain = family_of(case.step.op, PROFILES["mali-g52 opencl"])
    assert chosen(case.device.identity, plain) == plain.default()
    text = Routine(case.step, case.family, choice).calls[0].kernel.text
    assert text.images and Codec().decode(Codec().encode(text)) == text


@pytest.fixture
def filters(monkeypatch):
    """Three depthwise layers that read images where they can, and their answer in NumPy."""
    weights = np.random.default_rng(0).standard_normal((8, 3, 3, 1), np.float32)
    monkeypatch.setattr(Family, "default", default_with_images(Family.default))

    def layers(x):
        for _ in range(3):
            x = tw.conv2d(x, weights, padding="same", groups=8)
        return x

    def answer(x):
        for _ in range(3):
            windows = patches(x, (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
            x = np.einsum("bhwijc,cij->bhwc", windows, weights[..., 0].astype(np.float64))
        return x

    return layers, answer


def default_with_images(default):
    def choose(family):
        choice = default(family)
        return choice._replace(images=2) if hasattr(choice, "images") else choice

    return choose


def test_open_sizes_in_an_arena_keep_within_the_largest_image(device, filters):
    layers, answer = filters
    # An image then holds 16 rows. A tensor's room to grow, and its offset, pass that sooner.
    model = tw.compile(layers, device=playing(device, 256))
    for rows in (12, 13, 15, 16, 17, 9):
        x = np.random.default_rng(rows).standard_normal((1, rows, 8, 8), np.float32)
        assert_close(model(x), answer(x))
    assert model.stats().plans == 3


def test_an_image_follows_the_callers_tensors(device, filters):
    (layers, answer), played = filters, playing(device)
    model = tw.compile(layers, device=played)
    arrays = np.random.default_rng(0).standard_normal((3, 1, 5, 8, 8), np.float32)
    assert all(x.kernel.endswith("_images") for x in model.profile({"x": arrays[0]}))
    results = [model(tw.tensor(x, device=played)) for x in arrays]
    for x, result in zip(arrays, results, strict=True):
        assert_close(result.numpy(), answer(x))

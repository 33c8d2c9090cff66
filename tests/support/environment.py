"""What the tests need from the machine, and what happens when it is missing."""

import copy
import functools
import os
import shutil

import pytest

import tilework as tw
from support.pretend import PROFILES, Pretender
from tilework.backends.opencl.runtimes import POCL

#: Sweeps take every point instead of a sample that covers each parameter. That takes hours.
EXHAUSTIVE = bool(os.environ.get("TILEWORK_TEST_EXHAUSTIVE"))


def missing(reason):
    """Skips for a newcomer; fails in CI, which installs everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


@functools.cache
def _pretender(profile):
    """Optional words and wide vectors need OpenCL C."""
    is_plain = not PROFILES[profile].features and not PROFILES[profile].serial_groups
    real = open_device("gles" if is_plain else "opencl")
    if profile.endswith("vulkan"):
        real = _vulkan_card()
    if profile == "mali-g52 opencl":
        # For AVX-512, Intel's CPU runtime miscompiles the last merge of a sub-group's argmax.
        real = next((x for x in tw.devices() if POCL in getattr(x, "identity", "")), real)
    return Pretender(real, profile)


def vulkan_card():
    """The first Vulkan device, opened once more, as a card with fast dot products."""
    real = open_device("vulkan")
    physical = copy.copy(real._physical)
    physical.shares_memory = False
    physical.extensions = has = copy.copy(physical.extensions)
    has.features += ("dot",) * ("VK_KHR_shader_integer_dot_product" in has.names)
    card = type(real)(physical, real.guard)
    card.id = real.id
    return card


_vulkan_card = functools.cache(vulkan_card)


def program(name):
    return shutil.which(name) or missing(f"{name} is not installed")


def open_device(wanted):
    """A real device, one of `PROFILES`, "vulkan card" or "rusticl"."""
    from tilework.runtime.devices import select_device

    if wanted in PROFILES:
        return _pretender(wanted)
    if wanted == "vulkan card":
        return _vulkan_card()
    if wanted == "rusticl":
        found = (x for x in tw.devices() if x.identity.startswith("opencl | rusticl"))
        return next(found, None) or pytest.fail("Rusticl lists no device")
    try:
        return select_device(wanted)
    except tw.DeviceError as error:
        missing(f"no {wanted!r} device: {error}")

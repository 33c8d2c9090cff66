"""What the tests need from the machine, and what happens when it is missing."""

import os

import pytest

import tilework as tw


def missing(reason):
    """Skips for a newcomer; fails in CI, which installs everything."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def open_device(wanted):
    from tilework.runtime.devices import select_device

    try:
        return select_device(wanted)
    except tw.DeviceError as error:
        missing(f"no {wanted!r} device: {error}")

"""Compiling in other processes."""

import sys
import time
from functools import partial

import pytest
from support.drivers import held
from support.environment import open_device

import tilework as tw
from tilework.backends.builders import FEWEST_JOBS, Builders, builder_count
from tilework.backends.progress import compiling
from tilework.core.kernel import KernelSource


def sources(count):
    text = "kernel void k(global int *out) {{ out[0] = {}; }}"
    return [KernelSource("k", text.format(i), 1) for i in range(count)]


def test_builders_give_binaries_that_the_driver_takes(caplog):
    device = open_device("opencl")
    builders = Builders(device.backend, device.identity)
    wanted = [*sources(FEWEST_JOBS), KernelSource("k", "not a kernel", 1)]
    deadline = time.monotonic() + 120
    build = partial(builders.binaries, wanted, 1, lambda x: time.sleep(0.05))
    caplog.set_level("INFO", "tilework")
    # The caller does the work itself until a builder has started.
    while not any((binaries := compiling(len(wanted), build)).values()):
        assert time.monotonic() < deadline
    assert caplog.records[-2].kernels == (sum(map(bool, binaries.values())), len(wanted))
    assert binaries[wanted[-1]] is None
    source, binary = next(pair for pair in binaries.items() if pair[1])
    with held(device):
        # Only the binary can build, since the text is spoiled.
        (built,) = device.build([(KernelSource(source.name, "spoiled", 1), binary)])
    assert not isinstance(built.program, tw.DeviceError)


def test_without_a_working_builder_the_caller_builds_everything(monkeypatch):
    monkeypatch.setattr(sys, "executable", "/no/such/python")
    built_here, wanted = [], sources(FEWEST_JOBS)
    assert not any(Builders("opencl", "none").binaries(wanted, 2, built_here.append).values())
    assert set(built_here) == set(wanted)


def test_the_number_of_builders(monkeypatch):
    monkeypatch.delenv("TILEWORK_BUILDERS", raising=False)
    assert builder_count(largest_buffer=128 << 20) == 0
    monkeypatch.setenv("TILEWORK_BUILDERS", "3")
    assert builder_count(largest_buffer=128 << 20) == 3
    monkeypatch.setenv("TILEWORK_BUILDERS", "many")
    with pytest.raises(tw.DeviceError, match="TILEWORK_BUILDERS"):
        builder_count(largest_buffer=128 << 20)

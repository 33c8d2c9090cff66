"""What only OpenCL has: staged copies, ICD entries and the start of its runtimes."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
from support.drivers import affine_source, held, run_affine
from support.environment import open_device

import tilework as tw
from tilework.backends.opencl.loader import distinct_devices
from tilework.backends.opencl.runtimes import intel_target, unregistered_libraries
from tilework.core.errors import DeviceError

AVX2 = "avx2 fma f16c bmi1 bmi2 movbe"
AVX512 = f"{AVX2} avx512f avx512cd avx512bw avx512dq avx512vl"


@pytest.fixture
def cl():
    open_device("opencl")
    import pyopencl

    return pyopencl


@pytest.fixture
def staged(cl):
    """A transfer with little room, and a buffer. A CPU driver stands in for a card."""
    from tilework.backends.opencl.transfer import StagedTransfer

    context = cl.Context(cl.get_platforms()[0].get_devices()[:1])
    queue = cl.CommandQueue(context)
    memory = cl.Buffer(context, cl.mem_flags.READ_WRITE, 1 << 18)
    yield StagedTransfer(queue, capacity=8192, chunk=1024), memory, queue


@pytest.mark.parametrize("size", [1, 1023, 1024, 1025, 1535, 1537, 8192, 8193, 50_001])
def test_staged_copies_around_each_boundary(cl, staged, size):
    transfer, memory, queue = staged
    data = np.random.default_rng(size).integers(0, 256, size, dtype=np.uint8)
    direct, through_staging = np.empty_like(data), np.empty_like(data)
    transfer.write(memory, 256, data)
    cl.enqueue_copy(queue, direct, memory, src_offset=256)
    transfer.read([(memory, 256, through_staging)])
    np.testing.assert_array_equal(direct, data)
    np.testing.assert_array_equal(through_staging, data)


def test_many_staged_reads_of_mixed_sizes(staged):
    transfer, memory, _ = staged
    data = np.random.default_rng(0).integers(0, 256, 40_000, dtype=np.uint8)
    transfer.write(memory, 0, data)
    sizes = [1, 9000, 1024, *[700] * 20, 1025, 3]
    copies = [(memory, 300 * i, np.empty(size, np.uint8)) for i, size in enumerate(sizes)]
    transfer.read(copies)
    assert all(np.array_equal(got, data[at : at + got.size]) for _, at, got in copies)


def test_staged_writes_neither_wait_nor_overwrite_each_other(cl, staged):
    transfer, memory, queue = staged
    gate = cl.UserEvent(queue.context)
    cl.enqueue_barrier(queue, wait_for=[gate])
    row, result = np.empty(1500, np.uint8), np.empty((40, 1500), np.uint8)
    for index in range(40):
        if index == 5:  # The staging buffer is full, so the next write has to wait.
            gate.set_status(cl.command_execution_status.COMPLETE)
        row[:] = index
        transfer.write(memory, index * row.size, row)
    transfer.read([(memory, index * row.size, result[index]) for index in range(40)])
    assert (result == np.arange(40)[:, None]).all()


def test_staged_writes_have_arrived_when_the_transfer_has_finished(cl, staged):
    transfer, memory, queue = staged
    other, result = cl.CommandQueue(queue.context), np.empty(3000, np.uint8)
    for index in range(4):
        transfer.write(memory, 0, np.full_like(result, index))
        transfer.finish()
        cl.enqueue_copy(other, result, memory)
        assert (result == index).all()


def test_a_driver_listed_twice_counts_once_and_twin_cards_twice(cl):
    def platform(name, *cards):
        listed = [SimpleNamespace(name=card, type=cl.device_type.GPU) for card in cards]
        return SimpleNamespace(name=name, get_devices=lambda: listed)

    platforms = [platform("A", "twin", "twin"), platform("A", "twin", "twin"), platform("B", "b")]
    found, faults = distinct_devices(platforms)
    assert ([device.name for device in found], faults) == (["twin", "twin", "b"], [])


@pytest.mark.parametrize(
    ("description", "target"),
    [
        (f"AuthenticAMD {AVX512} avx512_vnni", "cascadelake"),
        (f"AuthenticAMD {AVX512}", "skx"),
        (f"AuthenticAMD {AVX2} avx512f", "core-avx2"),
        ("AuthenticAMD avx sse4_2", None),
        (f"GenuineIntel {AVX512}", None),
    ],
)
def test_the_intel_target_needs_every_instruction_that_it_uses(description, target):
    assert intel_target(description) == target


def test_a_mali_library_is_found_without_an_icd_file(monkeypatch, tmp_path):
    (tmp_path / "libmali.so").touch()
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert str(tmp_path / "libmali.so") in unregistered_libraries()


def test_a_refused_launch_is_an_error_that_names_its_status():
    device = open_device("opencl")
    with held(device):
        (program,) = device.compile([affine_source(device)])
        unbound = device.prepare(program, 1, [0] * 5)
        with pytest.raises(DeviceError, match="affine failed: INVALID_KERNEL_ARGS"):
            device.launch([unbound])
    assert run_affine(device, [2], 3, 1) == [7]


@pytest.mark.parametrize("size", [3, 32_768, 32_769, 300_001])
def test_an_integrated_gpus_buffers_are_mapped_and_unmapped(cl, monkeypatch, size):
    from tilework.backends.opencl.transfer import MappedTransfer

    device, mapped, real = open_device("opencl"), [], cl.enqueue_map_buffer
    monkeypatch.setattr(device, "borrows", False)
    x, model = np.arange(size, dtype=np.int32), tw.compile(lambda x: x + 1, device=device)
    model(x)
    monkeypatch.setattr(device, "_immediate", None)
    monkeypatch.setattr(device, "_transfer", MappedTransfer(device._queue))
    monkeypatch.setattr(cl, "enqueue_map_buffer", lambda *x: mapped.append(x[1]) or real(*x))
    first, second = model(x), model(-x)
    assert np.array_equal(first, x + 1) and np.array_equal(second, 1 - x) and second.flags.owndata
    device.finish()
    assert len(mapped) == 4 * (size >= 32_769) + 2 * (size == 32_768)
    assert not any(memory.get_info(cl.mem_info.MAP_COUNT) for memory in mapped)


@pytest.mark.parametrize(
    ("count", "intervals", "released"),
    [(4, 0, 0), (100, 0.001, 100), (100, 1.01, 1), (100, 0.3, 4)],
)
def test_many_launches_let_other_threads_run_for_one_switch_interval(
    cl, monkeypatch, count, intervals, released
):
    from tilework.backends.opencl import launches

    kept = []

    def function(name, is_brief=False):
        return lambda *_: kept.append(is_brief)

    clock = SimpleNamespace(perf_counter=lambda: len(kept) * intervals * sys.getswitchinterval())
    monkeypatch.setattr(launches, "function", function)
    monkeypatch.setattr(launches, "time", clock)
    launches.enqueue(None, [SimpleNamespace(call=())] * count)
    assert kept == [False] * released + [True] * (count - released)

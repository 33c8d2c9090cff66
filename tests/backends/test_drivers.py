"""The `Driver` interface, on every driver."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.drivers import (
    affine_launch,
    affine_source,
    download,
    held,
    new_region,
    run_affine,
    upload,
)

from tilework.backends import common
from tilework.backends.common import fold_grid
from tilework.backends.device import Driver, Region
from tilework.core.cache import open_cache
from tilework.core.capabilities import ALIGNMENT, MAX_GRID_GROUPS
from tilework.core.errors import DeviceError


@pytest.fixture
def driver(any_device):
    if not isinstance(any_device, Driver):
        pytest.skip("the reference has no driver")
    with held(any_device):
        yield any_device


def test_integer_arguments_span_int32(driver):
    assert run_affine(driver, range(7), 3, -2) == [-2, 1, 4, 7, 10, 13, 16]
    assert run_affine(driver, [0, 1], 2**31 - 1, -(2**31)) == [-(2**31), -1]


def test_arguments_may_be_unused(driver):
    source = affine_source(driver, "x[x_at + i] * scale")
    assert run_affine(driver, [1, 2], 5, 99, source) == [5, 10]


@pytest.mark.parametrize("size", [0, 1, 3, 255, 4099])
def test_copies_of_any_size(driver, size):
    data = np.random.default_rng(size).integers(0, 256, size, dtype=np.uint8)
    expected = data.copy()
    region = upload(driver, data)
    data[:] = 0
    np.testing.assert_array_equal(download(driver, region, size, np.uint8), expected)


def test_a_long_copy(driver):
    data = np.arange(2_500_001, dtype=np.int32)
    np.testing.assert_array_equal(download(driver, upload(driver, data), data.size), data)


def test_one_read_fills_several_arrays(driver):
    arrays = [np.arange(size, dtype=np.int32) + size for size in (3, 0, 1_500_001, 700_000, 1)]
    copies = [(upload(driver, array), np.empty_like(array)) for array in arrays]
    driver.read(copies)
    assert all(np.array_equal(got, want) for (_, got), want in zip(copies, arrays, strict=True))


def test_scalars_and_read_only_arrays_are_copied(driver):
    value = np.array(7, np.int64)
    value.flags.writeable = False
    assert download(driver, upload(driver, value), (), np.int64) == 7


def test_a_copy_past_its_region_is_refused(driver):
    with pytest.raises(DeviceError, match="at most 256 bytes"):
        driver.write(new_region(driver, 256), np.zeros(65, np.int32))


def test_launches_chain_through_regions_of_one_buffer(driver):
    arena = upload(driver, np.full(3 * ALIGNMENT // 4, -1, np.int32))
    a, b, c = (Region(arena.buffer, i * ALIGNMENT, ALIGNMENT) for i in range(3))
    driver.write(b, np.int32([1, 2, 3]))
    driver.launch([affine_launch(driver, b, c, 3, 2, 0), affine_launch(driver, c, a, 3, 10, 1)])
    expected = [[21, 41, 61, -1], [1, 2, 3, -1], [2, 4, 6, -1]]
    assert download(driver, arena, (3, ALIGNMENT // 4))[:, :4].tolist() == expected
    assert download(driver, c, 3).tolist() == [2, 4, 6]


@pytest.mark.parametrize("counts", [(5, 2, 9), (4 * 70_001, 3, 3)])
def test_a_recording_follows_new_sizes_and_queued_replays_keep_theirs(driver, counts):
    values = np.arange(max(counts), dtype=np.int32)
    x, between = upload(driver, values), new_region(driver, values.nbytes)
    first, second = (affine_launch(driver, y, between, 1, 0, 0) for y in (x, x))
    second.bind(0, between)
    recording, results = driver.record([first, second], {0, 1}), []
    for number, count in enumerate(counts):
        results.append(upload(driver, np.full_like(values, -1)))
        second.bind(1, results[-1])
        arguments = [count, 2, 0, 0, number, count, 3, 0, 0, 1]
        recording.resize(np.int32([-(-count // 4)] * 2), np.int32(arguments))
        # Its launches also run without it.
        driver.launch(recording if number != 1 else [first, second])
    for number, (count, result) in enumerate(zip(counts, results, strict=True)):
        want = np.where(values < count, (values * 2 + number) * 3 + 1, -1)
        np.testing.assert_array_equal(download(driver, result, values.size), want)


def test_writes_and_launches_keep_their_order(driver):
    x, results = new_region(driver, 4), [new_region(driver, 4) for _ in range(300)]
    launch, value = affine_launch(driver, x, x, 1, 2, 0), np.int32([0])
    for result in results:
        value += 1
        driver.write(x, value)
        launch.bind(1, result)
        driver.launch([launch])
    got = np.empty((300, 1), np.int32)
    driver.read(list(zip(results, got, strict=True)))
    assert got.ravel().tolist() == list(range(2, 602, 2))


def test_a_launch_holds_a_buffer_until_it_is_rebound(driver):
    x, y = upload(driver, np.int32([1])), new_region(driver, 4)
    launch = affine_launch(driver, x, y, 1, 2, 0)
    held = weakref.ref(x.buffer)
    del x
    gc.collect()
    driver.launch([launch])
    assert download(driver, y, 1) == [2]
    launch.bind(0, None)
    assert held() is None
    launch.bind(0, upload(driver, np.int32([4])))
    driver.launch([launch])
    assert download(driver, y, 1) == [8]


@pytest.mark.parametrize("groups", [0, 1, 65_535, 65_536, 131_071, 2**31 - 1])
def test_a_folded_grid_wastes_less_than_a_column(groups):
    columns, rows = fold_grid(groups)
    assert max(columns, rows) <= MAX_GRID_GROUPS
    assert max(groups, 1) <= columns * rows < max(groups, 1) + rows


def test_a_grid_longer_than_one_dimension(driver):
    count = 4 * 70_001
    assert run_affine(driver, np.arange(count), 1, 1) == list(range(1, count + 1))


def test_a_source_that_does_not_build_spares_the_others(driver, recwarn):
    good, bad = affine_source(driver), affine_source(driver, "undeclared_name")
    first, error, again = driver.compile([good, bad, good])
    assert first is again
    assert not isinstance(first, DeviceError)
    assert isinstance(error, DeviceError)
    assert "undeclared_name" in str(error)
    assert not recwarn


def test_a_group_larger_than_the_device_allows_is_an_error(driver):
    (error,) = driver.compile([affine_source(driver, group_size=1 << 20)])
    assert isinstance(error, DeviceError)


def test_a_program_lives_while_it_is_used_or_recent(driver, monkeypatch):
    monkeypatch.setattr(common, "KEPT_PROGRAMS", 1)
    sources = [affine_source(driver, group_size=size) for size in (2, 4, 8)]
    used, unused, recent = map(weakref.ref, programs := driver.compile(sources))
    del programs[1:]
    assert unused() is None
    assert driver.compile(sources[::2]) == [used(), recent()]


def test_a_cached_binary_is_what_runs(driver, own_cache):
    driver._programs.clear()
    cache, version = open_cache(), driver.binary_key
    driver.compile([affine_source(driver)])
    binary = cache.binary(*version, affine_source(driver).text)
    if binary is None and driver.backend == "gles":
        pytest.skip("this driver has no binary format")
    unbuildable = affine_source(driver, "only_in_the_cache")
    cache.store_binaries(*version, {unbuildable.text: binary})
    assert run_affine(driver, [1, 2], 3, 1, unbuildable) == [4, 7]


def test_a_binary_that_the_driver_refuses_is_rebuilt(driver, own_cache):
    driver._programs.clear()
    cache, version = open_cache(), driver.binary_key
    text, foreign = affine_source(driver).text, b"from another driver" * 10
    cache.store_binaries(*version, {text: foreign})
    assert run_affine(driver, [1, 2], 3, 1) == [4, 7]
    assert driver.backend == "gles" or cache.binary(*version, text) != foreign


def test_timing_runs_each_launch_in_order(driver):
    x, y, z = upload(driver, np.int32([1, 2])), new_region(driver, 8), new_region(driver, 8)
    launches = [affine_launch(driver, x, y, 2, 2, 0), affine_launch(driver, y, z, 2, 1, 5)]
    seconds = driver.time(launches)
    assert [each > 0 for each in seconds] == [True, True]
    assert download(driver, z, 2).tolist() == [7, 9]
    assert driver.time([]) == []


def test_running_out_of_memory_is_survived(driver):
    with pytest.raises(DeviceError, match="memory"):
        driver.allocate(1 << 46)
    assert run_affine(driver, [1], 1, 1) == [2]


def test_threads_share_a_device(any_device):
    if not isinstance(any_device, Driver):
        pytest.skip("the reference has no driver")
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda n: run_affine(any_device, [1, 2], n, n), range(40)))
    assert results == [[2 * n, 3 * n] for n in range(40)]


def test_capabilities_are_within_the_portable_rules(driver):
    capabilities = driver.capabilities
    assert 128 <= capabilities.max_group_size <= 1024
    assert capabilities.max_buffer_bytes >= 128 << 20
    assert capabilities.max_buffer_bytes % ALIGNMENT == 0
    is_made_for_cpus = driver.kind == "cpu" and "llvmpipe" not in driver.name
    assert capabilities.serial_groups == (driver.backend == "opencl" and is_made_for_cpus)
    assert capabilities.vector_lanes in ((4, 8, 16) if capabilities.serial_groups else (4,))

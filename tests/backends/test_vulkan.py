"""What only Vulkan has: recorded replays, barriers, blocks of memory and a compiler of its own."""

import itertools
import os
import shutil
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support.drivers import affine_launch, download, held, new_region, run_affine, upload
from support.environment import missing, open_device, vulkan_card

import tilework as tw
from tilework.backends.device import Region
from tilework.core.cache import open_cache

RNG = np.random.default_rng(0)
W = RNG.normal(size=(8, 8)).astype("float32") / 3
ROOT = Path(__file__).parents[2]
VALIDATION = {
    "VK_INSTANCE_LAYERS": "VK_LAYER_KHRONOS_validation",
    "VK_LAYER_ENABLES": "VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT"
    ":VALIDATION_CHECK_ENABLE_SYNCHRONIZATION_VALIDATION_QUEUE_SUBMIT",
}


@pytest.fixture(params=["vulkan", "vulkan card"])
def vulkan(request):
    return open_device(request.param)


@pytest.fixture
def vk():
    open_device("vulkan")
    from tilework.backends.vulkan.calls import vk

    return vk


@pytest.fixture
def calls(vk, monkeypatch):
    """Counts some of the calls to the driver."""
    counts = Counter()
    for name in ["CmdPipelineBarrier", "CmdCopyBuffer", "CreateDescriptorPool", "QueueSubmit"]:
        real = getattr(vk, name)
        monkeypatch.setattr(vk, name, lambda *x, n=name, f=real: counts.update([n]) or f(*x))
    return counts


def layers(x, tanh=tw.tanh):
    for _ in range(70):
        x = tanh(x @ W + 1)
    return x


def check(got, x):
    np.testing.assert_allclose(got, layers(x, np.tanh), atol=1e-4)


def python(code, **variables):
    settings = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
    command = [sys.executable, *(["-c", code] if isinstance(code, str) else code)]
    run = subprocess.run(command, env=settings, capture_output=True, text=True, cwd=ROOT)
    assert run.returncode == 0, run.stdout[-3000:] + run.stderr[-3000:]
    return run.stdout + run.stderr


def test_a_new_size_records_nothing_and_a_replay_is_one_submit(vulkan, calls):
    model = tw.compile(layers, device=vulkan)
    for rows in (90, 100, *range(97, 103), 61):
        x = RNG.normal(size=(rows, 8)).astype("float32")
        calls.clear()
        check(model(x), x)
        assert rows in (90, 100) or not calls["CreateDescriptorPool"]
    assert calls["QueueSubmit"] == 1


@pytest.mark.parametrize("has_window", [True, False])
def test_a_repeated_call_on_arrays_records_no_copy_and_submits_once(has_window, calls, monkeypatch):
    from tilework.backends.vulkan import memory

    card, staged = vulkan_card(), []
    if not has_window:
        monkeypatch.setattr(memory, "_WINDOW", (1 << 20,))
    model = tw.compile(lambda x, y: (x * 2 + y, y + 1), device=card)
    queue = card._context.queue
    monkeypatch.setattr(queue, "add", lambda *x, f=queue.add: staged.extend(x) or f(*x))
    for call in range(40):
        if call == 2:
            calls.clear()
        staged.clear()
        x, y = RNG.integers(0, 99, (300, 500), np.int32), RNG.integers(0, 99, 500, np.int32)
        large, small = model(x, y)
        assert np.array_equal(large, x * 2 + y) and np.array_equal(small, y + 1)
    assert calls == {"QueueSubmit": 38}
    assert sum(isinstance(x, tuple) for x in staged) == (2 if has_window else 4)


def test_an_input_is_not_written_under_a_call_that_is_queued(vulkan):
    model = tw.compile(lambda x, y: layers(x) + y, device=vulkan)
    x = RNG.normal(size=(4, 8)).astype("float32")
    resident = tw.tensor(x, device=vulkan)
    results = [model(resident, np.float32([step])) for step in range(100)]
    for step, result in enumerate(results):
        check(result.numpy() - step, x)


def test_a_loop_on_tensors_soon_records_nothing(vulkan, calls):
    model, want = tw.compile(layers, device=vulkan), RNG.normal(size=(4, 8)).astype("float32")
    x = tw.tensor(want, device=vulkan)
    for step in range(12):
        if step == 6:
            calls.clear()
        x, last, want = model(x), want, layers(want, np.tanh)
    assert (calls["CreateDescriptorPool"], calls["QueueSubmit"]) == (0, 6)
    check(x.numpy(), last)


def test_a_loop_that_holds_many_results_soon_records_nothing(vulkan, calls):
    """As a decoder's does, until it reads its tokens."""
    model, start = tw.compile(layers, device=vulkan), RNG.normal(size=(4, 8)).astype("float32")
    first = tw.tensor(start, device=vulkan)
    for _ in range(6):
        calls.clear()
        held = [first]
        held.extend(model(held[-1]) for _ in range(10))
        check(held[-1].numpy(), held[-2].numpy())
    assert calls["CreateDescriptorPool"] == 0


def test_barriers_stand_only_between_launches_that_depend_on_each_other(vulkan, calls):
    def overlap(a, b):
        return bool(set(a) & set(b))

    with held(vulkan):
        memory = RNG.integers(0, 9, (24, 64), np.int32)
        buffer = upload(vulkan, memory).buffer
        launches, since, needed = [], [], 0
        while len(launches) < 60:
            size = int(RNG.integers(1, 4))
            x, y = (range(at, at + size) for at in RNG.integers(0, 22, 2).tolist())
            if overlap(x, y):
                continue
            if any(overlap(x, write) or overlap(y, [*read, *write]) for read, write in since):
                since, needed = [], needed + 1
            since.append((x, y))
            regions = (Region(buffer, 256 * rows.start, 256 * size) for rows in (x, y))
            launches.append(affine_launch(vulkan, *regions, 64 * size, 3, len(launches)))
            memory[y] = memory[x] * 3 + len(launches) - 1
        recording = vulkan.record(launches)
        vulkan.finish()
        calls.clear()
        vulkan.launch(recording)
        assert calls["CmdPipelineBarrier"] == needed + 1 < 40
        got = download(vulkan, Region(buffer, 0, memory.nbytes), memory.shape)
    np.testing.assert_array_equal(got, memory)


@pytest.mark.parametrize("count", [7, 8, 20])
def test_a_launch_binds_as_many_buffers_as_the_device_allows(count):
    def total(*xs):
        return sum(x * (i + 1) for i, x in enumerate(xs))

    device, arrays = open_device("vulkan"), RNG.integers(0, 99, (count, 5, 3), np.int32)
    model = tw.compile(total, device=device)
    np.testing.assert_array_equal(model(*arrays), total(*arrays))
    assert model.stats().launches == -(-(count - 1) // (device.capabilities.max_buffers - 2))


@pytest.mark.parametrize("types", list(itertools.product(["int8", "uint8"], repeat=2)), ids=str)
def test_bytes_are_multiplied_four_at_a_time(types, monkeypatch):
    card, texts = open_device("vulkan card"), []
    if "dot" not in card.dialect.optional:
        missing("this Vulkan driver has no dot products")
    assert "dot" in card.capabilities.features
    monkeypatch.setattr(card, "compile", lambda x, f=card.compile: texts.extend(x) or f(x))
    a, b = (RNG.integers(0, 256, (36, 36), np.uint8).view(dtype) for dtype in types)
    got = tw.compile(lambda a: a @ b, device=card)(a)
    np.testing.assert_array_equal(got, a.astype(np.int32) @ b)
    words = ["spirv_instruction", *["coopmat"] * bool(card.capabilities.matrix_shapes)]
    assert any(word in source.text for source in texts for word in words)


def test_memory_that_the_host_shares_is_not_staged(calls):
    device = open_device("vulkan")
    if device.kind != "cpu":
        pytest.skip("a GPU may have no memory that the host caches")
    device.finish()
    assert run_affine(device, range(3), 2, 1) == [1, 3, 5]
    assert not calls["CmdCopyBuffer"]


@pytest.mark.parametrize("size", [1, 2047, 2048, 2049, 8192, 8193, 50_001])
def test_staged_copies_around_each_boundary(size):
    from tilework.backends.vulkan.transfer import Transfer

    card = open_device("vulkan card")
    with held(card):
        transfer = Transfer(card._context.queue, card._context.memory, capacity=8192)
        arrays = [RNG.integers(0, 256, n, np.uint8) for n in (size, 700, size, 3)]
        copies = [(new_region(card, x.size), np.empty_like(x)) for x in arrays]
        for (region, _), array in zip(copies, arrays, strict=True):
            transfer.write(region, ~array)
            transfer.write(region, array)
        transfer.read(copies)
        for (region, got), want in zip(copies, arrays, strict=True):
            np.testing.assert_array_equal(got, want)
            np.testing.assert_array_equal(download(card, region, want.size, np.uint8), want)


def test_buffers_share_blocks_without_overlapping_and_give_them_back(vk):
    card, alive = vulkan_card(), {}
    with held(card):
        for number in range(6000):
            size = int(RNG.integers(1, 1 << RNG.integers(4, 19)))
            alive[number] = card.allocate(size)
            if number % 4 == 3:
                alive.pop(int(RNG.integers(number)), None)
        spans = sorted((x.span.address, x.nbytes) for x in alive.values())
        assert all(a + size <= b for (a, size), (b, _) in itertools.pairwise(spans))
        assert len(alive) > 4096 and len({x.block for x in alive.values()}) < 16
        alive.clear()
        card.finish()
        (block,) = card._context.memory._shared_blocks
        assert block.gaps == [(0, block.span.nbytes)]


def test_timestamps_agree_with_the_hosts_clock(vulkan):
    with held(vulkan):
        x, y = (new_region(vulkan, 4 << 22) for _ in "xy")
        launches = [affine_launch(vulkan, x, y, count, 1, 1) for count in (4, 1 << 22)]
        vulkan.time(launches)
        start = time.perf_counter()
        short, long = vulkan.time(launches)
        assert 0 < short < long < time.perf_counter() - start


@pytest.mark.parametrize("name", ["QueueSubmit", "WaitForFences"])
def test_a_lost_device_is_an_error_from_then_on(vk, monkeypatch, name):
    from tilework.backends.vulkan.calls import checked

    card = vulkan_card()
    assert run_affine(card, [1], 2, 3) == [5]
    with monkeypatch.context() as patch, pytest.raises(tw.DeviceError, match="was reset"):
        patch.setattr(vk, "GetFenceStatus", lambda *_: 1)
        patch.setattr(vk, name, lambda *_: checked(-4, None, None))
        run_affine(card, [1], 2, 3)
    vk.QueueWaitIdle(card._context.queue._handle)
    with pytest.raises(tw.DeviceError, match="was reset"):
        tw.tensor(W, device=card)


def test_an_export_serves_where_there_is_no_compiler(vk, own_cache, tmp_path):
    code = """if True:
        import sysconfig, sys, numpy as np, tilework as tw
        from tilework.core.cache import open_cache
        if not sys.argv[1:]:
            sysconfig.get_path = lambda _: ""
        try:
            print(tw.compile(lambda x: x * 3 + 1, device="vulkan")(np.int32([2])))
            if sys.argv[1:]:
                open_cache().export(__import__("pathlib").Path(sys.argv[1]), open_cache().used)
        except tw.DeviceError as error:
            print(error)
    """
    # PoCL is listed too, and aborts without a linker.
    (tmp_path / "ld").symlink_to(shutil.which("ld") or "")
    export, bare = str(tmp_path / "export.sqlite"), {"PATH": str(tmp_path)}
    assert "not installed: apt install glslang-tools" in python(code, **bare)
    assert python(["-c", code, export]) == "[7]\n"
    assert python(code, TILEWORK_CACHE_DIR=export, **bare) == "[7]\n"
    assert "SPIR-V" in str(open_cache().holdings())


@pytest.fixture
def validated(vk):
    """Runs Python under Khronos's layer, and gives the layer's messages."""
    folders = os.environ.get("VK_LAYER_PATH", "/usr/share/vulkan/explicit_layer.d").split(":")
    if not any(Path(x, "VkLayer_khronos_validation.json").exists() for x in folders):
        missing("Vulkan's validation layer is not installed")

    def run(code, **variables):
        lines = python(code, **VALIDATION, **variables).splitlines()
        return [line for line in lines if "Validation " in line]

    return run


QUICK = {
    "backends/test_drivers.py": "order or recording or chain or copies or holds",
    "backends/test_vulkan.py": "(card and (records or barriers)) or (four and uint8)",
    "kernels/test_image_reads.py": "arena or follows",
}
THOROUGH = {
    "backends/test_drivers.py": "",
    "runtime/test_growth.py": "",
    "runtime/test_loops.py": "",
    "tflite_import/test_published_models.py": "integer_models",
    "onnx_import/test_published_models.py": "runs_on_the_device and fp32",
}


@pytest.mark.parametrize(
    "chosen",
    [QUICK, *(pytest.param({x: y}, marks=pytest.mark.slow, id=x) for x, y in THOROUGH.items())],
)
def test_the_validation_layer_has_no_message(validated, chosen):
    """As a card, since the layer takes two atomic additions to the status for a race."""
    words = " or ".join(f"({Path(x).stem} and ({y or 'test'}))" for x, y in chosen.items())
    options = ["-s", "-x", "-m", "not slow", "-p", "no:cacheprovider", "-k", words]
    command = ["-m", "pytest", *options, *(f"tests/{path}" for path in chosen)]
    assert validated(command, TILEWORK_TEST_DEVICES="vulkan card") == []


def test_the_validation_layer_would_notice(validated):
    code = """if True:
        import numpy as np, tilework as tw
        from tilework.backends.vulkan.barriers import Accesses
        Accesses.separate = lambda _: None
        tw.compile(lambda x: x @ x @ x, device="vulkan")(np.eye(8, dtype="float32"))
    """
    assert any("SYNC-HAZARD" in line for line in validated(code))


@pytest.mark.parametrize("can_cache", [False, True])
def test_uncached_memory_is_staged_only_for_a_cached_block(calls, can_cache):
    board = vulkan_card()
    if board.kind != "cpu":
        pytest.skip("only a software driver lets its memory be described anew")
    physical = board._physical
    physical.shares_memory = True
    physical.memory = memory = type(physical.memory).from_buffer_copy(physical.memory)
    memory.memoryTypes[0].propertyFlags &= ~8
    # No buffer can have this type.
    memory.memoryTypes[1].propertyFlags = 2 | 8
    memory.memoryTypeCount = 1 + can_cache
    assert run_affine(board, range(3), 2, 1) == [1, 3, 5]
    assert calls["CmdCopyBuffer"] == can_cache

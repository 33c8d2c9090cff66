"""Large arrays that a processor's kernels read and write in place."""

import ctypes
import gc
import itertools
import mmap
import os
import pickle
import sys
import tracemalloc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.candidates import Case
from support.environment import open_device
from support.operators import assert_equal
from support.steps import STEPS

import tilework as tw
from tilework.core.spec import Form
from tilework.runtime import bound_plan, loans, recycling
from tilework.runtime.resident import padded

COUNT = recycling.LARGE_BYTES // 4
RAMP = np.arange(COUNT, dtype="int32")


@pytest.fixture(scope="module", params=["opencl:0", "opencl:1"])
def cpu(request):
    device = open_device(request.param)
    if not device.borrows:
        pytest.skip("its memory is not the host's")
    return device


@pytest.fixture
def copied(cpu, monkeypatch):
    """The large arrays that are copied to the device."""
    arrays, write = [], cpu.write

    def noting(region, array):
        arrays.extend([array] * (array.nbytes >= recycling.LARGE_BYTES))
        write(region, array)

    monkeypatch.setattr(cpu, "write", noting)
    return arrays


def fenced(x, gap):
    """A read-only copy that ends `gap` bytes before a page which cannot be read."""
    if sys.platform == "win32":
        pytest.skip("needs mprotect")
    size = -(-(x.nbytes + gap) // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), "uint8")
    pages[:] = 255
    array = pages[size - gap - x.nbytes : size - gap].view(x.dtype).reshape(x.shape)
    array[...] = x
    array.flags.writeable = False
    for start, count, access in ((0, size, mmap.PROT_READ), (size, mmap.PAGESIZE, 0)):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert not ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(count), access)
    return array


@pytest.mark.parametrize(
    ("extra", "gap", "is_copied"),
    [(0, 0, False), (0, 4, False), (0, 240, False), (0, 3, True), (4, 252, False), (4, 248, True)],
)
def test_an_input_is_copied_only_if_it_splits_a_word_or_its_padding_is_not_there(
    cpu, copied, extra, gap, is_copied
):
    x = np.resize(np.arange(251, dtype="uint8"), 4 * COUNT + extra)
    assert_equal(tw.compile(lambda x: x ^ 85, device=cpu)(fenced(x, gap)), x ^ 85)
    assert len(copied) == is_copied


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_no_kernel_needs_alignment_or_reads_beyond_the_padding(cpu, monkeypatch, name):
    for module in (bound_plan, loans):
        monkeypatch.setattr(module, "LARGE_BYTES", 1)
    case = Case(cpu, *STEPS[name])
    arrays = case.arrays
    for shift in (0, 8):
        case.arrays = [fenced(x, padded(x.nbytes) - x.nbytes + shift) for x in arrays]
        case.check([case.family.default()])


def test_inputs_may_overlap(cpu, copied):
    model, both = tw.compile(lambda x, y: x - 2 * y, device=cpu), np.arange(2 * COUNT, dtype="i4")
    for start in (0, 5):
        x, y = both[:COUNT], both[start:][:COUNT]
        assert_equal(model(x, y), x - 2 * y)
    assert len(copied) == 2


def test_results_are_ordinary_arrays_that_share_nothing(cpu):
    def net(x):
        doubled = x * 2
        return x, x.reshape(2, -1), doubled, doubled, doubled.reshape(2, -1), doubled + 1

    model, x = tw.compile(net, device=cpu), RAMP.copy()
    first = model(x)
    second = model(first[2])
    tensor = tw.tensor(x, device=cpu)
    arrays = [x, *first, *second, tensor.numpy(), tensor.numpy()]
    model.close()
    assert not any(np.shares_memory(*pair) for pair in itertools.combinations(arrays, 2))
    for results, given in ((first, RAMP), (second, 2 * RAMP)):
        for got, want in zip(results, net(given), strict=True):
            assert type(got) is np.ndarray and got.flags.carray
            assert_equal(pickle.loads(pickle.dumps(got)), want)
            got[...] = 0
    assert_equal(x, RAMP)


def test_memory_is_used_again_only_when_no_view_of_it_is_left(cpu):
    model = tw.compile(lambda x: x + 1, device=cpu)
    for view in (lambda y: y[5:][::2], memoryview, np.from_dlpack, lambda y: y.view("uint32")):
        result = model(RAMP)
        address, kept = result.ctypes.data, view(result)
        before = np.array(kept)
        del result
        gc.collect(0)
        others = [model(-RAMP) for _ in range(2)]
        assert_equal(np.array(kept), before)
        del others, kept
        assert model(RAMP).ctypes.data == address


def test_few_dead_results_are_kept():
    tracemalloc.start()
    try:
        arrays = [recycling.new_bytes(30 << 20) for _ in range(9)]
        del arrays
        recycling.new_bytes(30 << 20)
        assert 30 << 20 < tracemalloc.get_traced_memory()[0] < 129 << 20
        recycling.new_bytes(77 << 20)
        assert tracemalloc.get_traced_memory()[0] < 17 << 20
    finally:
        tracemalloc.stop()


def test_the_caller_may_change_or_drop_an_input_at_once(cpu, copied):
    model, x = tw.compile(lambda x: x + 1, device=cpu), RAMP.copy()
    totals, futures = [tw.tensor(0 * x, device=cpu)], []
    copied.clear()
    for _ in range(5):
        totals.append(totals[-1] + x)
        futures.append(model.submit({"x": x}))
        x += 1
    reference = weakref.ref(x)
    del x
    assert reference() is None
    assert_equal(totals[-1], 5 * RAMP + 10)
    for number, future in enumerate(futures, 1):
        assert_equal(*future.result().values(), RAMP + number)
    assert not copied


def test_a_submitted_array_that_needs_no_copy_is_read_in_place(cpu, monkeypatch):
    model, x = tw.compile(lambda x: x + 1, device=cpu), fenced(RAMP, 2048)
    lent, real = [], cpu.borrow
    monkeypatch.setattr(cpu, "borrow", lambda at, n, **k: lent.append((at, n)) or real(at, n, **k))
    assert_equal(*model.submit({"x": x}, copy=False).result().values(), RAMP + 1)
    assert any(at <= x.ctypes.data < at + n for at, n in lent)


def test_a_refusal_leaves_the_model_usable(cpu):
    model = tw.compile(lambda x, indices: tw.take(x, indices) + 1, device=cpu)
    with pytest.raises(tw.InputError):
        model(RAMP, RAMP + 1)
    assert_equal(model(RAMP, RAMP[::-1].copy()), RAMP[::-1] + 1)


@pytest.mark.parametrize("is_wait_cut_too", [False, True])
def test_an_interrupt_frees_nothing_that_a_kernel_may_use(cpu, monkeypatch, is_wait_cut_too):
    def interrupt(*_):
        raise KeyboardInterrupt

    model, x = tw.compile(lambda x: x + 1, device=cpu), RAMP.copy()
    address, reference = model(x).ctypes.data, weakref.ref(x)
    with monkeypatch.context() as patch:
        for name in ("read", "finish")[: 1 + is_wait_cut_too]:
            patch.setattr(cpu, name, interrupt)
        with pytest.raises(KeyboardInterrupt):
            model(x)
    del x
    gc.collect()
    assert (reference() is not None) == is_wait_cut_too
    other = recycling.new_array(Form(RAMP.shape, RAMP.dtype))
    assert (other.ctypes.data != address) == is_wait_cut_too
    assert_equal(model(-RAMP), 1 - RAMP)
    assert reference() is None


def test_threads_keep_their_results(cpu):
    model = tw.compile(lambda x: x + 1, device=cpu)

    def work(number):
        return np.array_equal(model(model(RAMP + number)), RAMP + number + 2)

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(40)))


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_forked_child_has_its_own_copy_of_a_result(cpu):
    result = tw.compile(lambda x: x + 1, device=cpu)(RAMP)
    if not (child := os.fork()):
        is_right = np.array_equal(result, RAMP + 1)
        result[:] = 0
        del result
        os._exit(0 if is_right else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert_equal(result, RAMP + 1)

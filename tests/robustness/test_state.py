"""Tuning, threads, forks, and memory that runs out or must stay steady."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import tflite_models as tfl
from support.operators import assert_equal
from support.workload import X, check, finish, network, start

import tilework as tw

pytestmark = pytest.mark.usefixtures("own_cache")


def test_tuning_alters_no_input_earlier_result_or_integer(device):
    model, array = tw.compile(network, device=device), X.copy()
    resident = tw.tensor(X, device=device)
    earlier = [model(array), model(resident)]
    for x in (array, resident):
        model.tune({"x": x}, mode="rapid", budget=0.7)
        assert_equal(x, X)
    for results in (*earlier, model(array), model(resident)):
        check(results)


def test_threads_run_while_others_tune_close_and_plan(device):
    model = tw.compile(network, device=device)
    chores = [
        lambda: model.tune({"x": X}, mode="rapid", budget=0.3),
        lambda: model.profile({"x": X}),
        lambda: model.verify({"x": X}),
        model.close,
    ]

    def work(number):
        rows = len(X) - number % 3
        if number % 12 == 5:
            chores[number // 12]()
        check(model(tw.tensor(X[:rows], device=device) if number % 2 else X[:rows]), rows)
        assert_equal(tw.tensor(X, device=device) + number, X + np.uint8(number))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(48)))


def test_a_forked_child_is_told_to_spawn_even_while_another_thread_plans(device, tmp_path):
    code = """
        import signal, threading, warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        check(model(X))
        x, inside, forked = tw.tensor(X), threading.Event(), threading.Event()

        def slow(x):
            inside.set()
            forked.wait()
            return x

        busy = tw.compile(slow)
        threading.Thread(target=busy, args=[X]).start()
        inside.wait()
        if os.fork() == 0:
            signal.alarm(20)
            uses = [lambda: model(X), lambda: busy(X), lambda: x + 1, x.numpy, tw.devices]
            for use in (*uses, lambda: busy.profile({"x": X}), lambda: tw.tensor(X)):
                try:
                    use()
                except tw.DeviceError as error:
                    print("spawn" in str(error), flush=True)
            os._exit(0)
        forked.set()
        print(os.wait()[1])
        check(model(X))
    """
    assert finish(start(code, device, tmp_path)).split() == ["True"] * 7 + ["0"]


def test_a_model_pickles_into_spawned_workers(device, tmp_path):
    code = """
        import multiprocessing
        with multiprocessing.get_context("spawn").Pool(1) as workers:
            check(workers.apply(model, [X]))
    """
    finish(start(code, device, tmp_path))


def test_any_allocation_may_fail_and_the_model_goes_on(device, monkeypatch):
    if not hasattr(device, "allocate"):
        pytest.skip("the reference has no device memory")
    allocate = device.allocate
    for room in itertools.count():
        model, granted = tw.compile(network, device=device), itertools.count()

        def scarce(nbytes, room=room, granted=granted):
            if next(granted) >= room:
                raise tw.DeviceError("out of memory")
            return allocate(nbytes)

        with monkeypatch.context() as patch:
            patch.setattr(device, "allocate", scarce)
            try:
                check(model(X))
                break
            except tw.DeviceError:
                pass
        check(model(X))
    assert room > 1


@pytest.mark.slow
def test_running_out_of_memory_is_survived(any_device, tmp_path):
    code = """
        import resource
        check(model(X))
        tw.full(1 << 24, 1, "float32").device.finish()
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + (1 << 30), resource.RLIM_INFINITY))
        hoard = []
        try:
            while len(hoard) < 100:
                hoard.append(tw.full(1 << 24, 1, "float32"))
                model.device.finish()
        except tw.DeviceError:
            print("refused")
        hoard.clear()
        check(model(X))
    """
    assert finish(start(code, any_device, tmp_path)) == "refused\n"


STEADY = {
    "runs": (2000, "model(tw.tensor(big) if n % 2 else big)"),
    "shapes": (150, "model(big[: 1000 + 13 * n])"),
    "loads": (200, "with tw.load(path) as loaded: kept.append(loaded(row)[0, 0])"),
}


@pytest.mark.slow
@pytest.mark.parametrize("what", STEADY)
def test_memory_is_steady(device, tmp_path, what):
    x = tfl.given(np.zeros((1, 512), "float32"))
    dense = tfl.Op("FULLY_CONNECTED", [x, np.ones((512, 512), "float32"), None], [tfl.result()])
    (tmp_path / "m.tflite").write_bytes(tfl.file_of(tfl.chain(dense)))
    count, statement = STEADY[what]
    code = f"""
        path, row, kept = {str(tmp_path / "m.tflite")!r}, np.ones((1, 512), "float32"), []
        big, resident = np.tile(X, (100, 1)), []
        for n in range(10 + {count}):
            {statement}
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]))
        print((resident[-1] - resident[9]) * os.sysconf("SC_PAGESIZE"))
    """
    assert int(finish(start(code, device, tmp_path))) < 50e6


@pytest.mark.slow
def test_memory_is_steady_over_the_widths_of_a_real_model(device, shared, tmp_path):
    code = f"""
        classifier, resident = tw.load({str(shared / "models/onnx/ppocr_v2_cls.onnx")!r}), []
        for width in range(40, 200):
            classifier(np.ones((1, 3, 48, width), "float32"))
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]))
        print((resident[-1] - resident[9]) * os.sysconf("SC_PAGESIZE"))
    """
    assert int(finish(start(code, device, tmp_path))) < 50e6

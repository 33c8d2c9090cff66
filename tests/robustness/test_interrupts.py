"""After an exception at any line of a public call, later calls are right, from any thread."""

import sys
import threading
from contextvars import copy_context
from pathlib import Path

import numpy as np
import pyopencl as cl
import pytest
from onnx import helper, parser
from support.environment import open_device
from support.onnx_models import model_of

import tilework as tw

PACKAGE = str(Path(tw.__file__).parent)
# These compute a plan and share nothing, so a few of their lines stand for the rest.
PURE = tuple(f"{PACKAGE}/{name}/" for name in ("kernels", "graph", "ops", "importers"))

RNG = np.random.default_rng(0)
W = RNG.normal(size=(8, 8)).astype("float32")
SMALL, LARGE = (RNG.normal(size=(rows, 8)).astype("float32") for rows in (4, 300))


def layers(x):
    return tw.tanh(x @ W) @ W


def check(got, x, tolerance=1e-4):
    np.testing.assert_allclose(got, np.tanh(x @ W) @ W, atol=tolerance)


def traced(action, visit):
    def trace(frame, event, _):
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        if event == "line":
            visit((frame.f_code, frame.f_lineno))
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)


def places_in(action):
    """The first and the last time that each line is reached."""
    counts = {}
    traced(action, lambda line: counts.update({line: counts.get(line, 0) + 1}))
    places = [(line, time) for line, count in counts.items() for time in sorted({1, count})]
    return [
        x for i, x in enumerate(places) if i % 40 == 0 or not x[0][0].co_filename.startswith(PURE)
    ]


def interrupt(action, line, time):
    left = [time]

    def visit(reached):
        left[0] -= reached == line
        if not left[0]:
            raise KeyboardInterrupt

    try:
        traced(action, visit)
    except KeyboardInterrupt as error:
        # As an interactive session does, this keeps the frames alive during the later calls.
        return error
    return None


def in_another_thread(action):
    failures = []

    def attempt():
        try:
            action()
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(60)
    assert not thread.is_alive(), "another thread hangs"
    if failures:
        raise failures[0]


def on_arrays(device):
    model = tw.compile(layers, device=device)
    model(SMALL)
    return lambda: (lambda: model(SMALL), lambda: check(model(-SMALL), -SMALL))


def a_large_copy(device):
    x, model = np.arange(50_000, dtype=np.int32), tw.compile(lambda x: x + 1, device=device)
    return lambda: (lambda: model(x), lambda: np.testing.assert_array_equal(model(-x), 1 - x))


def arrays_in_place(device):
    x, model = np.arange(1 << 18, dtype=np.int32), tw.compile(lambda x: x + 1, device=device)
    return lambda: (lambda: model(x.copy()), lambda: np.testing.assert_equal(model(-x), 1 - x))


def on_tensors(device):
    model, x = tw.compile(layers, device=device), tw.tensor(SMALL, device=device)

    def later():
        # A call on tensors binds everything anew, which would hide what a call on arrays finds.
        check(model(-SMALL), -SMALL)
        check(model(x).numpy(), SMALL)
        check(model(-SMALL), -SMALL)

    return lambda: later() or (lambda: model(x), later)


def operators(device):
    def later():
        check(layers(tw.tensor(-SMALL, device=device)).numpy(), -SMALL)

    return lambda: later() or (lambda: layers(tw.tensor(SMALL, device=device)).numpy(), later)


def calling(method):
    def scenario(device):
        def setup():
            model = tw.compile(layers, device=device)
            model(SMALL)
            return lambda: method(model), lambda: [check(model(x), x) for x in (SMALL, LARGE)]

        return setup

    return scenario


def compiling(device):
    def make():
        return tw.compile(layers, tw.Spec(("rows", 8), "float32"), device=device)

    def later():
        check(layers(tw.tensor(SMALL, device=device)).numpy(), SMALL)

    return lambda: (make, later)


def a_shape_from_the_data(device):
    nodes = [helper.make_node("Relu", ["x"], ["r"]), helper.make_node("NonZero", ["r"], ["y"])]
    content = model_of(nodes, {"x": LARGE}, ["y"], {}).SerializeToString()

    def later(model):
        for x in (LARGE, -LARGE):
            np.testing.assert_array_equal(model(x), np.nonzero(x > 0))

    def setup():
        model = tw.load(content, device=device)
        model(LARGE)
        return lambda: (tw.load(content, device=device), model(-LARGE)), lambda: later(model)

    return setup


def a_loop(device):
    content = parser.parse_model("""<ir_version: 10, opset_import: ["": 21]>
    g (float[N, 8] x, float[8] zero) => (float[N, 8] y) {
        last, y = Scan (zero, x) <num_scan_inputs = 1,
            body = b (float[8] old, float[8] row) => (float[8] new, float[8] total) {
                new = Add (old, row)
                total = Identity (new)
            }>
    }""").SerializeToString()

    def later(model, lengths=(10, 12)):
        for x in (LARGE[:length] for length in lengths):
            np.testing.assert_allclose(model(x, 0 * W[0]), x.cumsum(0), atol=1e-5)

    def setup():
        model = tw.load(content, device=device)
        later(model, [10])
        return lambda: later(model, [11]), lambda: later(model)

    return setup


def a_warm_start(device):
    nodes = [helper.make_node("MatMul", ["x", "w"], ["m"]), helper.make_node("Neg", ["m"], ["y"])]
    content = model_of(nodes, {"x": SMALL}, ["y"], {"w": W}).SerializeToString()

    def later(model):
        for each in (model, tw.load(content, device=device)):
            np.testing.assert_allclose(each(SMALL), -SMALL @ W, atol=1e-5)

    def setup():
        model = tw.load(content, device=device)
        return lambda: model(SMALL), lambda: later(model)

    return setup


def a_growing_cache(device):
    model = tw.compile(lambda past, new: tw.concatenate([past, new]), device=device)

    def setup():
        past = model(model(tw.tensor(LARGE[:2], device=device), LARGE[2:3]), LARGE[3:4])

        def later():
            grown = model(past, LARGE[4:5])
            np.testing.assert_array_equal(grown.numpy(), LARGE[:5])
            np.testing.assert_array_equal(past.numpy(), LARGE[:4])

        return lambda: model(past, -LARGE[4:5]).numpy(), later

    return setup


def widening(device):
    """Whichever way the overflow is found, it is never lost."""

    def setup():
        model = tw.compile(lambda x: x @ W @ W, device=device, precision="fp16")
        model(SMALL)
        spoiled = model(tw.tensor(SMALL * 1e5, device=device))

        def read():
            with pytest.raises(tw.InputError):
                spoiled.numpy()

        def later():
            read()
            np.testing.assert_allclose(model(SMALL * 1e5), SMALL @ W @ W * 1e5, atol=3e3)

        return read, later

    return setup


REPLAYS = {"arrays": on_arrays, "tensors": on_tensors, "a large copy": a_large_copy}
OTHERS = {
    "operators": operators,
    "arrays in place": arrays_in_place,
    "a larger shape": calling(lambda model: model(LARGE)),
    "close": calling(lambda model: model.close()),
    "submit": calling(lambda model: [model.submit({"x": SMALL}), model(SMALL)]),
    "prepare": calling(lambda model: model.prepare({"x": LARGE.shape})),
    "profile": calling(lambda model: model.profile({"x": SMALL})),
    "verify": calling(lambda model: model.verify({"x": SMALL})),
    "tune": calling(lambda model: model.tune({"x": SMALL}, budget=0)),
    "compile": compiling,
    "a shape from the data": a_shape_from_the_data,
    "a loop": a_loop,
    "a warm start": a_warm_start,
    "a growing cache": a_growing_cache,
    "widening": widening,
}


def sweep(setup, most=None):
    """`setup` gives a call to interrupt, and a check of later calls."""
    for part in setup():
        part()
    places = places_in(setup()[0])
    struck = 0
    for line, time in (places := places[:: -(-len(places) // most) if most else 1]):
        action, later = setup()
        variables = dict(copy_context())
        error = interrupt(action, line, time)
        struck += error is not None
        try:
            assert dict(copy_context()) == variables
            in_another_thread(later)
            later()
        except Exception as failure:
            raise AssertionError(f"after an interrupt at {line}, time {time}") from failure
    assert struck > len(places) / 2


pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")


@pytest.mark.parametrize("name", REPLAYS)
def test_every_line_of_a_replay(device, name):
    sweep(REPLAYS[name](device))


@pytest.mark.parametrize("name", OTHERS)
def test_some_lines_of_other_calls(device, name, own_cache):
    sweep(OTHERS[name](device), 12)


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_every_line_of_other_calls(device, name, own_cache):
    sweep(OTHERS[name](device))


def test_no_timed_launch_outlives_an_interrupt(monkeypatch):
    """OpenCL times on a queue of its own, which later calls would not wait for."""
    device, x = open_device("opencl"), np.ones((600, 600), "float32")
    model, events, enqueue = (
        tw.compile(lambda x: x @ x, device=device),
        [],
        cl.enqueue_nd_range_kernel,
    )
    monkeypatch.setattr(
        cl, "enqueue_nd_range_kernel", lambda *x: events.append(enqueue(*x)) or events[-1]
    )
    model(x)
    for line, time in places_in(lambda: model.profile({"x": x})):
        if line[0] is type(device).time.__code__:
            assert interrupt(lambda: model.profile({"x": x}), line, time)
            assert {event.command_execution_status for event in events} == {0}

"""A call like the one before takes a short path. No other call may."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from onnx import parser
from support.environment import open_device

import tilework as tw
from tilework.runtime.executor import Executor

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(2, 4, 4)).astype("float32")

BRANCHING = parser.parse_model("""
<ir_version: 8, opset_import: ["": 17]>
rates (float[n, 4] x, int64 rate, int64[1] rows) => (float[m, 4] y) {
    usual = Constant<value = int64 {16000}>()
    first = Constant<value = int64[1] {0}>()
    is_usual = Equal(rate, usual)
    head = Slice(x, first, rows)
    y = If(is_usual) <
        then_branch = doubled () => (float[m, 4] a) { a = Add(head, head) },
        else_branch = negated () => (float[m, 4] b) { b = Neg(head) }>
}""").SerializeToString()


def difference(x, y):
    return x - 2 * y, y


def test_the_inputs_that_questions_read_decide_whether_a_call_repeats(any_device, monkeypatch):
    ours = tw.InferenceSession(BRANCHING, device=any_device)
    theirs, searches = onnxruntime.InferenceSession(BRANCHING), []
    find = Executor._find
    monkeypatch.setattr(Executor, "_find", lambda *x: searches.append(1) or find(*x))
    feed = {"rows": np.array([0]), "x": X.copy(), "rate": np.array(0)}
    for rate, rows in ((16000, 2), (8000, 2), (8000, 3), (16000, 3), (16000, 2)):
        # The same arrays, changed in place.
        feed["rate"][...], feed["rows"][...] = rate, rows
        searches.clear()
        for _ in range(3):
            feed["x"] += 1
            np.testing.assert_array_equal(ours.run(None, feed), theirs.run(None, feed))
        assert len(searches) == 1


def test_what_only_looks_like_the_latest_inputs(any_device):
    model = tw.compile(difference, *[tw.Spec((4, 4), "float32")] * 2, device=any_device)
    unaligned = np.frombuffer(b"\0" + X.tobytes(), "float32", offset=1).reshape(4, 4)
    for x in (X.T, X.astype(">f4"), X.astype("float64"), unaligned, X.tolist()):
        model(X, Y)
        np.testing.assert_array_equal(model(x, Y)[0], np.float32(x) - 2 * Y)
    np.testing.assert_array_equal(model.run({"y": X, "x": Y})["output_0"], Y - 2 * X)
    assert isinstance(model(tw.tensor(X, device=any_device), Y)[0], tw.Tensor)
    wrong = {"x": X, "z": Y}, {"x": X}, {"x": X, "y": Y, "z": Y}, {"x": X, "y": Y.view("int32")}
    for inputs in (*wrong, {"x": X, "y": Y.reshape(2, 8)}):
        model(X, Y)
        with pytest.raises(tw.InputError):
            model.run(inputs)


def test_each_call_has_its_own_results_and_is_counted(device):
    model = tw.compile(difference, device=device)
    results = [model(X + step, Y * step) for step in range(4)]
    for step, (first, second) in enumerate(results):
        np.testing.assert_allclose(first, X + step - 2 * step * Y, atol=1e-5)
        np.testing.assert_array_equal(second, Y * step)
    before = model.stats()
    model(X, Y)
    assert model.stats().waits == before.waits + 1 and model.stats().launches > before.launches
    model.close()
    model(X, Y)
    assert model.stats().plans == 2


def test_a_model_that_has_run_joins_a_trace_on_the_same_arrays(device):
    inner = tw.compile(difference, device=device)
    inner(X, Y)
    launches = inner.stats().launches
    outer = tw.compile(lambda z: inner(X, Y)[0] + z, device=device)
    np.testing.assert_allclose(outer(Y), X - Y, atol=1e-6)
    assert inner.stats().launches == launches


def test_brief_calls_follow_the_work_that_is_queued_from_any_thread():
    device, size = open_device("opencl"), 512
    long = tw.compile(lambda x: tw.sum(x @ x @ x, 0), device=device)
    brief = tw.compile(lambda x, y: x + y, device=device)
    ones = np.ones(size, "float32")

    def check(step):
        queued = long(tw.tensor(np.eye(size, dtype="float32") * step, device=device))
        # A submitted or a stateful call takes tensors and gives arrays in the same way.
        runner, data, _ = brief._admit({"x": queued, "y": ones})
        (got,) = runner.run(data, False, []).values()
        np.testing.assert_array_equal(got, ones * (step**3 + 1))

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(check, range(12)))

"""A call that depends on its data is a chain of plans, and no layer runs in two of them."""

import numpy as np
import pytest
from support.onnx_models import assert_close, parsed, session

import tilework as tw
from tilework.runtime import stages
from tilework.runtime.staging import StagedTrace

# Each branch needs another of the tensors that lie before the question.
DETECTOR = """g (float[40, 8] x, float[8, 8] w, float level) => (float[N, 8] y)
    <int64[1] one = {1}, int64 first = {0}, int64 few = {20}> {
    features = MatMul (x, w)
    logits = MatMul (features, w)
    scores = ReduceMax <keepdims = 0> (logits, one)
    passed = Greater (scores, level)
    found = NonZero (passed)
    rows = Gather (found, first)
    count = Size (rows)
    are_few = Less (count, few)
    y = If (are_few) <
        then_branch = a () => (float[N, 8] t) { t = Gather (features, rows) },
        else_branch = b () => (float[N, 8] e) { e = Gather (logits, rows) }>
}"""
HALVING = """g (float[40, 8] x, float[8, 8] w, float level) => (float[40, 8] y) <bool yes = {1}> {
    y = Loop ("", yes, x) <body = b (int64 i, bool c, float[40, 8] s) => (bool go, float[40, 8] n) {
        n = MatMul (s, w)
        peak = ReduceMax <keepdims = 0> (n)
        go = Greater (peak, level)
    }>
}"""
X = np.random.default_rng(0).random((40, 8), np.float32)


def checked(text, device, w, levels):
    model = parsed(text)
    loaded, oracle = tw.load(model.SerializeToString(), device=device), session(model)
    for level in levels:
        inputs = {"x": X, "w": np.float32(w), "level": np.array(level, np.float32)}
        assert_close(list(loaded.run(inputs).values()), oracle.run(None, inputs))
    return loaded, inputs


def products(model, inputs):
    return sum(row.kernel.startswith("matmul") for row in model.profile(inputs))


def test_the_layers_before_a_question_run_once(device):
    model, inputs = checked(DETECTOR, device, 2 * np.eye(8), [3.9, 1, 3.9, 3.8, 9, 1])
    assert products(model, inputs) == 2
    assert [row.kernel for row in model.profile(inputs) if row.device == "host"] == ["nonzero"]
    assert model.verify(inputs).ok
    assert model.memory(inputs).planned >= 2 * X.nbytes, "both products are carried"
    resident = model.run({name: tw.tensor(x, device=device) for name, x in inputs.items()})
    assert_close([resident["y"].numpy()], [4 * X])


def test_tuning_covers_every_stage(device, own_cache):
    model, inputs = checked(DETECTOR, device, 2 * np.eye(8), [3.9])
    on_device = [row for row in model.profile(inputs) if row.device != "host"]
    # The two products share a key.
    assert model.tune(inputs, budget=0).kernels == len(on_device) - 1


def test_a_profile_adds_up_the_trips_of_a_loop(device):
    model, inputs = checked(HALVING, device, np.eye(8) / 2, [0.2, 0.05, 0.2, 0.05])
    (product,) = (row for row in model.profile(inputs) if row.kernel.startswith("matmul"))
    assert product.operations == 5 * 2 * X.size * 8


@pytest.mark.parametrize("kept", [1, 2, 3])
def test_stages_that_are_forgotten_are_made_again(device, monkeypatch, kept):
    monkeypatch.setattr(stages, "_MOST_KEPT", kept)
    monkeypatch.setattr(stages, "_KEPT_CALLS", 0)
    checked(DETECTOR, device, 2 * np.eye(8), [3.9, 1, 3.9, 3.8, 1, 3.9])
    checked(HALVING, device, np.eye(8) / 2, [0.2, 0.1, 0.2])


def test_a_call_with_more_stages_than_are_usually_kept_is_planned_once(monkeypatch):
    model, inputs = checked(HALVING, "reference", np.eye(8) / 2, [2.0**-70])
    monkeypatch.delattr(StagedTrace, "_ask")
    np.testing.assert_array_equal(model.run(inputs)["y"], X * 2.0**-70)

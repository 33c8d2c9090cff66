"""A file's warm start traces and generates nothing, and gives the bits of a cold one."""

import gc
import os
import sqlite3
import subprocess
import sys
import weakref
from contextlib import closing

import numpy as np
import onnx
import pytest
from support import tflite_models as tfl
from support.onnx_models import assert_close, session
from support.tflite_oracle import litert
from support.warm import (
    ROWS,
    W,
    assert_starts_warm,
    bits,
    check_dense,
    dense,
    no_tracing,
    onnx_model,
)

import tilework as tw
from tilework.core.cache import open_cache
from tilework.runtime import executor
from tilework.runtime.storage.plans import STEADY_CALLS

pytestmark = pytest.mark.usefixtures("own_cache")

DENSE = dense().SerializeToString()
CHOSEN_ROWS = onnx_model(
    """g (float[N, 8] x) => (float[M, 600] y) {
        product = MatMul (x, w)
        first = Gather <axis = 1> (product, zero)
        positive = Greater (first, nought)
        y = Compress <axis = 0> (product, positive)
    }""",
    w=W,
    zero=np.array(0),
    nought=np.float32(0),
)
BRANCH = onnx_model("""g (float[N, 8] x) => (float[N, 8] y) {
    total = ReduceSum <keepdims = 0> (x)
    nought = Constant <value = float {0}> ()
    positive = Greater (total, nought)
    y = If (positive) <
        then_branch = a () => (float[N, 8] z) { z = Mul (x, total) },
        else_branch = b () => (float[N, 8] z) { z = Neg (x) }>
}""")
SCAN = onnx_model(
    """g (float[N, 8] x) => (float[N, 8] y) {
        last, y = Scan (start, x) <num_scan_inputs = 1,
            body = b (float[8] old, float[8] row) => (float[8] new, float[8] total) {
                new = Add (old, row)
                total = Identity (new)
            }>
    }""",
    start=np.zeros(8, "float32"),
)
DOUBLES = onnx_model("""g (float[N, 8] x) => (double[N, 8] y) {
    wide = Cast <to = 11> (x)
    y = Mul (wide, wide)
}""")
UNIQUE = onnx_model("g (float[N, 8] x) => (float[M] y) { r = Round (x)\n y = Unique (r) }")
SIZES = [ROWS[:12], ROWS[:17], -ROWS[:30]]
CASES = {
    "open sizes": (dense(), SIZES),
    "sizes from the data": (CHOSEN_ROWS, SIZES),
    "a branch": (BRANCH, [abs(ROWS), -abs(ROWS)]),
    "a loop": (SCAN, SIZES),
    "a host step of the importer": (UNIQUE, SIZES[:1]),
    "doubles": (DOUBLES, SIZES[:1]),
}


@pytest.mark.parametrize("name", CASES)
def test_every_kind_of_plan_is_stored(device, name):
    model, inputs = CASES[name]
    results = assert_starts_warm(model.SerializeToString(), [[x] for x in inputs], device)
    for x, got in zip(inputs, results, strict=True):
        assert_close(got if isinstance(got, tuple) else [got], session(model).run(None, {"x": x}))


def test_a_quantized_tflite_file(device):
    codes = np.random.default_rng(0).integers(-127, 128, (301, 64), "int8")
    x, weights = tfl.given(codes[:1], 0.1, 3), tfl.constant(codes[1:], 0.01)
    layer = tfl.Op("FULLY_CONNECTED", [x, weights, None], [tfl.result("int8", 0.7, -2)])
    data = tfl.file_of(tfl.chain(layer))
    (got,) = assert_starts_warm(data, [[x.data]], device)
    np.testing.assert_array_equal(got, *litert(data, [x.data]))


def test_layers_that_were_widened(device):
    model = onnx_model(
        "g (float[N, 8] x) => (float[N, 8] y) { h = MatMul (x, a)\n y = MatMul (h, b) }", a=W, b=W.T
    )
    calls = [[ROWS], [ROWS * 1e6]]
    results = assert_starts_warm(model.SerializeToString(), calls, device, precision="fp16")
    assert_close(results, [x @ W @ W.T for (x,) in calls], 1e-2)


def test_a_cache_that_grows_in_place(device):
    text = (
        "g (float[N, 8] old, float[1, 8] new) => (float[M, 8] y) {y = Concat <axis = 0> (old, new)}"
    )

    def plans():
        executor._copier.cache_clear()
        model = tw.load(onnx_model(text).SerializeToString(), device=device)
        past = tw.tensor(ROWS[:2], device=device)
        for row in ROWS[2:9]:
            past = model(past, row[None])
        np.testing.assert_array_equal(past.numpy(), ROWS[:9])
        return model.stats().plans

    assert plans() > 0 == plans()


def test_a_model_with_state_is_parsed_and_takes_its_stored_plans(device):
    text = "g (float[N, 8] x) => (float[N, 8] y) { y = RandomUniformLike <seed = 1.0> (x) }"
    cold, warm = (tw.load(onnx_model(text).SerializeToString(), device=device) for _ in "ab")
    first, second = ([bits(model(ROWS)) for _ in range(2)] for model in (cold, warm))
    assert first == second and first[0] != first[1]
    assert warm.stats().plans == 0


def test_another_process_imports_no_parser_and_compiles_nothing(one_device, tmp_path):
    code = """if True:
        import hashlib, sys, numpy as np, tilework as tw
        model = tw.load(sys.argv[1], device=sys.argv[2])
        x = np.random.default_rng(0).normal(size=(30, 8)).astype("float32")
        digest = hashlib.sha256(b"".join(model(x[:n]).tobytes() for n in (9, 30)))
        stats = model.stats()
        print(digest.hexdigest(), stats.plans, stats.compiles, "onnx" in sys.modules)
    """
    onnx.save(CHOSEN_ROWS, path := tmp_path / "model.onnx")
    cold, warm = (
        subprocess.check_output(
            [sys.executable, "-c", code, path, one_device.id],
            env=os.environ | {"PYTHONHASHSEED": seed},
            text=True,
        ).split()
        for seed in "12"
    )
    has_binaries = any(held.kind == "binary" for held in open_cache().holdings())
    assert cold[1] != "0"
    assert warm == [cold[0], "0", "0" if has_binaries else cold[2], "False"]


def test_an_open_plan_serves_a_new_size_until_that_proves_steady(device):
    assert_starts_warm(DENSE, [[ROWS[:10]], [ROWS[:12]]], device)
    with no_tracing():
        varying = tw.load(DENSE, device=device)
        for rows in [11, 13] + [11] * 2 * STEADY_CALLS:
            check_dense(varying, rows)
    steady = tw.load(DENSE, device=device)
    for _ in range(STEADY_CALLS):
        check_dense(steady, 11)
    assert steady.stats().plans == 0
    own = check_dense(steady, 11)
    check_dense(steady, 14)
    assert steady.stats().plans == 1
    assert steady.memory({"x": ROWS[:11]}).weights < 1.15 * W.nbytes
    with no_tracing():
        later = tw.load(DENSE, device=device)
        assert all(bits(check_dense(later, 11)) == bits(own) for _ in range(2 * STEADY_CALLS))


@pytest.mark.parametrize("name", ["open sizes", "sizes from the data", "a branch", "a loop"])
def test_what_was_not_stored_is_traced_beside_what_was(one_device, name):
    device, (model, (first, *others)) = one_device, CASES[name]
    tw.load(data := model.SerializeToString(), device=device)(first)
    warm = tw.load(data, device=device)
    for x in (first, -first, *others, first):
        assert_close(list(warm.run({"x": x}).values()), session(model).run(None, {"x": x}))
    assert warm.memory({"x": first}).weights < 1.15 * W.nbytes


def test_any_stage_of_a_loop_may_have_been_evicted(device):
    tw.load(data := SCAN.SerializeToString(), device=device)(ROWS)
    names = [key.name for key in open_cache().used if key.name.endswith("whole")]
    assert len(names) == 3, "the stage before the loop, its body, and the stage after it"
    for name in names:
        with closing(sqlite3.connect(open_cache().path)) as db, db:
            db.execute("DELETE FROM entries WHERE name = ?", [name])
        model = tw.load(data, device=device)
        np.testing.assert_allclose(model(ROWS), ROWS.cumsum(0), atol=1e-5)
        assert model.stats().plans
        with no_tracing():
            assert bits(tw.load(data, device=device)(ROWS)) == bits(model(ROWS))


def test_a_warm_model_can_be_inspected_tuned_and_joined(device):
    inputs = {"x": ROWS[:10]}
    cold = tw.load(DENSE, device=device)
    use, rows = cold.memory(inputs), cold.profile(inputs)
    with no_tracing():
        warm = tw.load(DENSE, device=device)
        assert warm.memory(inputs) == use
        assert [(x.layers, x.kernel) for x in warm.profile(inputs)] == [
            (x.layers, x.kernel) for x in rows
        ]
    verdict = warm.verify(inputs)
    assert verdict.ok and len(verdict.steps) == len(rows)
    check_dense(tw.compile(tw.load(DENSE, device=device), device=device), 10)

    untouched = tw.load(DENSE, device=device)
    assert untouched.tune(inputs, mode="rapid", budget=0.5).seconds_before > 0
    tuned = check_dense(untouched, 10)
    with no_tracing():
        assert bits(check_dense(tw.load(DENSE, device=device), 10)) == bits(tuned)


def test_loading_binds_the_plan_of_the_latest_first_call(device, monkeypatch):
    for rows in (5, 7):
        check_dense(tw.load(DENSE, device=device), rows)
    bound, bind = [], executor.Executable.__init__
    monkeypatch.setattr(executor.Executable, "__init__", lambda *x: bound.append(x[4]) or bind(*x))
    model = tw.load(DENSE, device=device)
    assert bound == [(7, 8)]
    check_dense(model, 7)
    assert len(bound) == 1 and model.stats().plans == 0
    check_dense(tw.load(DENSE, device=device), 5)
    tw.load(DENSE, device=device)
    assert [sizes[0] for sizes in bound] == [7, 7, 5, 5]


@pytest.mark.parametrize("use", ["another size", "a compiled function", "closing"])
def test_a_plan_that_was_bound_in_vain_is_freed(one_device, monkeypatch, use):
    check_dense(tw.load(DENSE, device=one_device), 5)
    bound, bind = weakref.WeakSet(), executor.Executable.__init__
    with monkeypatch.context() as patch:
        patch.setattr(executor.Executable, "__init__", lambda *x: bound.add(x[0]) or bind(*x))
        model = tw.load(DENSE, device=one_device)
    assert len(bound) == 1
    if use == "closing":
        model.close()
    else:
        check_dense(model if use == "another size" else tw.compile(model, device=one_device), 9)
    gc.collect()
    assert not bound

"""A loop runs one plan of its body for each trip, and agrees with ONNX Runtime."""

import numpy as np
import pytest
from support.onnx_models import assert_close, parsed, session

import tilework as tw
from tilework.graph import loops
from tilework.runtime import executor
from tilework.runtime import loops as running

pytestmark = pytest.mark.usefixtures("whole_ranges")

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def checker(text, device, **options):
    model = parsed(text)
    loaded, oracle = tw.load(model.SerializeToString(), device=device, **options), session(model)

    def check(*feed):
        inputs = dict(zip(loaded.inputs, map(np.asarray, feed), strict=True))
        assert_close(list(loaded.run(inputs).values()), oracle.run(None, inputs), 1e-4)
        return inputs

    return loaded, check


@pytest.fixture
def plans(monkeypatch):
    """Grows by each plan that is made."""
    made, original = [], executor.make_plan
    monkeypatch.setattr(executor, "make_plan", lambda *x, **y: made.append(x) or original(*x, **y))
    return made


# Its scans are a new value, the same value again, and one that the body only passes on.
SCAN = """g (float[N, 4] x, float[4] h, float[4] w) => (float[4] y, float[N, 4] a, float[4, N] b,
    float[N, 4] c) {
    gain = Exp (w)
    y, a, b, c = Scan (h, x) <num_scan_inputs = 1, scan_input_directions = [1],
        scan_output_axes = [0, 1, 0], scan_output_directions = [0, 0, 1],
        body = s (float[4] old, float[4] row)
            => (float[4] new, float[4] p, float[4] q, float[4] r) {
            scaled = Mul (old, gain)
            total = Add (scaled, row)
            new = Sin (total)
            p = Identity (new)
            q = Identity (new)
            r = Identity (old)
        }>
}"""


def test_new_lengths_of_a_scan_make_no_plan(device, plans):
    model, check = checker(SCAN, device)
    for length in (20, 11, 30):
        check(floats(length, 4), floats(4), floats(4) - 1)
    plans.clear()
    for length in (2, 9, 64, 101):
        inputs = check(floats(length, 4), floats(4), floats(4) - 1)
    assert not plans
    assert model.verify(inputs).ok and len(model.profile(inputs)) < 12
    resident = model.run({name: tw.tensor(x, device=device) for name, x in inputs.items()})
    assert_close([x.numpy() for x in resident.values()], list(model.run(inputs).values()))


def test_rows_may_fill_many_blocks(device, monkeypatch):
    monkeypatch.setattr(running, "_LARGEST_BLOCK_BYTES", 1024)
    for place in (device, "reference"):
        _, check = checker(SCAN, place)
        for length in (12, 13):
            check(floats(length, 4), floats(4), floats(4) - 1)


DECODER = """g (int64[N] prompt, float[50, 50] table, int64 most) => (int64[M] all)
    <bool yes = {1}, int64 end = {0}, int64[1] zero = {0}> {
    all = Loop (most, yes, prompt) <
        body = b (int64 i, bool going, int64[K] old) => (bool more, int64[L] new) {
            rows = Gather (table, old)
            total = ReduceSum <keepdims = 0> (rows, zero)
            scores = Sin (total)
            best = ArgMax <keepdims = 1> (scores)
            new = Concat <axis = 0> (old, best)
            token = Squeeze (best)
            more = Greater (token, end)
        }>
}"""


def test_a_greedy_decoder_grows_its_sequence_in_a_few_plans(device, plans):
    model, check = checker(DECODER, device)
    table = floats(50, 50)
    for length, most in ((3, 12), (5, 20), (4, 30)):
        check(np.arange(1, length + 1), table, most)
    assert model.stats().plans == len(plans) < 16
    plans.clear()
    check(np.arange(7, 9), table, 90)
    assert not plans
    with pytest.raises(tw.InputError, match="out of range"):
        model(np.int64([1, 50]), table, np.int64(9))


NESTED = """g (float[N] x, int64 n) => (float y, float[T] all)
    <float zero = {0}, int64[1] one = {1}> {
    y, all = Loop (n, , zero) <
        body = b (int64 i, bool c, float old) => (bool d, float new, float seen) {
            d = Identity (c)
            count = Add (i, one)
            start = Sub (one, one)
            head = Slice (x, start, count)
            total = ReduceSum <keepdims = 0> (head)
            positive = Greater (total, zero)
            new = If (positive) <
                then_branch = t () => (float u) {
                    u = Loop (i, , old) <body = e (int64 j, bool f, float a) => (bool h, float z) {
                        h = Identity (f)
                        z = Add (a, total)
                    }>
                },
                else_branch = o () => (float v) { v = Neg (old) }>
            seen = Mul (new, total)
        }>
}"""


def test_a_body_may_branch_loop_and_take_its_shapes_from_its_counter(device):
    x = np.float32([1, -2, 3, 1, -9, 4, 4, 1, -5, 2, 2, 2])
    for place in (device, "reference"):
        checker(NESTED, place)[1](x, 12)


def test_a_loop_of_no_trips_gives_empty_scans():
    y, rows = tw.load(parsed(NESTED).SerializeToString(), device="reference")(
        floats(3), np.int64(0)
    )
    assert y == 0 and rows.shape == (0,)


COUNTED = """g (float[2] x, int64 n) => (float[2] y) <bool yes = {1}, int64 one = {1}> {
    y = Loop (, yes, x) <body = b (int64 i, bool c, float[2] old) => (bool more, float[2] new) {
        next = Add (i, one)
        more = Less (next, n)
        new = Sin (old)
    }>
}"""


def test_a_condition_on_counters_does_not_wait_for_the_device(device, monkeypatch):
    _, check = checker(COUNTED, device)
    reads, original = [], device.read
    check(floats(2), 20)
    monkeypatch.setattr(device, "read", lambda copies: reads.append(1) or original(copies))
    check(floats(2), 300)
    assert len(reads) == 1


def test_an_endless_loop_ends_in_an_error(device, monkeypatch):
    monkeypatch.setattr(loops, "MAX_TRIPS", 50)
    model, check = checker(COUNTED, device)
    with pytest.raises(tw.UnsupportedError, match="limit of 50 trips"):
        model(floats(2), np.int64(2**62))
    check(floats(2), 50)


@pytest.mark.parametrize("seed", ["", ", seed = 3.0"])
def test_each_trip_draws_anew_in_a_branch_that_the_trial_missed(seed):
    text = f"""g (int64 n) => (float[N, 2] y) <int64 late = {{4}}> {{
        y = Loop (n, ) <body = b (int64 i, bool c) => (bool d, float[2] row) {{
            d = Identity (c)
            draws = Greater (i, late)
            row = If (draws) <
                then_branch = t () => (float[2] u) {{ u = RandomNormal <shape = [2]{seed}> () }},
                else_branch = e () => (float[2] v) {{ v = Constant <value_floats = [0., 0.]> () }}>
        }}>
    }}""".replace("(n, )", '(n, "")')
    model = tw.load(parsed(text).SerializeToString(), device="reference")
    assert not model(np.int64(3)).any()
    draws = np.concatenate([model(np.int64(30))[5:] for _ in range(2)])
    assert len(np.unique(draws)) == draws.size == 100


def test_a_scan_output_must_keep_its_shape(device):
    text = """g (float[N] x, int64 n) => (float[T, M] y) <int64[1] one = {1}, int64[1] zero = {0}> {
        y = Loop (n, "") <body = b (int64 i, bool c) => (bool d, float[M] row) {
            d = Identity (c)
            count = Add (i, one)
            row = Slice (x, zero, count)
        }>
    }"""
    with pytest.raises(tw.InputError, match="scan output changes"):
        tw.load(parsed(text).SerializeToString(), device=device)(floats(9), np.int64(9))


def test_the_shapes_of_a_loop_are_inferred_without_running_it():
    model = tw.load(parsed(SCAN).SerializeToString(), device="reference")
    specs = tw.infer(model, tw.Spec(["n", 4], "float32"), *[tw.Spec([4], "float32")] * 2)
    assert [spec.shape for spec in specs] == [(4,), ("n", 4), (4, "n"), ("n", 4)]


CACHED = """g (float[B, 4] x, float[B, P, 4] past, int64 n) => (float[B, Q, 4] all,
    bool[T, B, 4] signs, int64[T] counts, float[B, 4] y) <int64[1] one = {1}, float zero = {0}> {
    parts = SequenceConstruct (x, x)
    all, h, signs, counts = Loop (n, "", past, x) <
        body = b (int64 i, bool c, float[B, K, 4] old, float[B, 4] v)
            => (bool d, float[B, L, 4] new, float[B, 4] w, bool[B, 4] s, int64 k) {
            d = Identity (c)
            row = Unsqueeze (v, one)
            new = Concat <axis = 1> (old, row)
            total = ReduceMean <keepdims = 0> (new, one)
            first = SequenceAt (parts, one)
            shifted = Add (total, first)
            w = Cos (shifted)
            s = Greater (shifted, zero)
            k = Size (old)
        }>
    y = Loop (n, "", h) <body = e (int64 j, bool f, float[B, 4] a) => (bool m, float[B, 4] z) {
        m = Identity (f)
        z = Sin (a)
    }>
}"""


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_cache_grows_from_nothing_at_any_batch(device, plans, precision, own_cache):
    model, check = checker(CACHED, device, precision=precision)
    for batch, past, trips in ((2, 0, 9), (3, 2, 5), (5, 4, 12), (4, 0, 3), (2, 3, 1), (6, 7, 4)):
        check(floats(batch, 4), floats(batch, past, 4), trips)
    plans.clear()
    inputs = check(floats(9, 4), floats(9, 11, 4), 40)
    assert not plans
    assert model.verify(inputs).ok and model.memory(inputs).planned
    assert model.tune(inputs, budget=0).kernels
    check(*inputs.values())

"""A cache that is fed back grows in place, and every tensor of it still behaves as immutable."""

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from onnx import parser
from support.onnx_models import assert_close, session

import tilework as tw
from tilework.runtime import executor, growth

pytestmark = pytest.mark.usefixtures("whole_ranges")

RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


@pytest.fixture
def copies(monkeypatch):
    """Grows by each copy of a cache."""
    made, original = [], executor._copier
    monkeypatch.setattr(executor, "_copier", lambda driver: made.append(1) or original(driver))
    return made


def attend(past, new, xp=tw):
    keys = xp.concatenate([past, new * 2], axis=2)
    return xp.sum(new @ xp.transpose(keys, (0, 1, 3, 2)), axis=-1), keys


def stepper(device, **options):
    model = tw.compile(attend, device=device, **options)

    def step(past, expected, count=1):
        new = floats(*expected.shape[:2], count, expected.shape[3])
        (scores, keys), want = model(past, new), attend(expected.astype(np.float64), new, np)
        assert_close([scores.numpy()], [want[0].astype(np.float32)], 2e-2 if options else 1e-4)
        return keys, want[1].astype(np.float32)

    return model, step


def started(device, *shape):
    array = floats(*shape)
    return tw.tensor(array, device=device), array


def test_a_decoder_copies_its_cache_only_to_double_it(device, copies, monkeypatch):
    monkeypatch.setattr(growth, "_ROWS_IF_WIDE", 64)
    model, step = stepper(device)
    history = [started(device, 2, 3, 3, 8)]
    for _ in range(4):
        history.append(step(*history[-1]))
    before = model.stats()
    copies.clear()
    while history[-1][1].shape[2] < 140:
        history.append(step(*history[-1]))
    assert len(copies) == 2
    assert model.stats().compiles == before.compiles
    rows = model.profile({"past": history[-1][0], "new": floats(2, 3, 1, 8)})
    assert sum(row.kernel.startswith("append") for row in rows) == 1
    for keys, expected in history[::9] + history[-2:]:
        np.testing.assert_array_equal(keys.numpy(), expected)


def test_branches_and_other_uses_see_their_own_rows(device):
    _, step = stepper(device)
    states = [started(device, 1, 2, 2, 4)]
    for number in range(40):
        parent = states[-1] if number % 3 else states[RNG.integers(len(states))]
        states.append(step(*parent, count=int(RNG.integers(1, 4))))
    for keys, expected in states:
        np.testing.assert_array_equal(keys.numpy(), expected)
    keys, expected = states[-1]
    np.testing.assert_array_equal((keys + 1).numpy(), expected + 1)
    np.testing.assert_array_equal(keys.reshape(-1).numpy(), expected.ravel())
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(keys)).numpy(), expected)
    np.testing.assert_array_equal(step(keys, expected)[0].numpy()[:, :, :-1], expected)


def test_threads_that_branch_from_one_tensor_each_get_their_own(device):
    model = tw.compile(lambda past, new: tw.concatenate([past, new]), device=device)
    past, expected = started(device, 3, 4)
    for _ in range(3):
        past, expected = model(past, expected[:1]), np.concatenate([expected, expected[:1]])
    rows = [floats(1, 4) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda row: model(past, row), rows))
    for result, row in zip(results, rows, strict=True):
        np.testing.assert_array_equal(result.numpy(), np.concatenate([expected, row]))


@pytest.mark.parametrize(
    ("dtype", "shape", "axis", "in_place"),
    [
        ("float32", (3, 5, 2), 2, True),
        ("float16", (2, 2, 6), 1, True),
        ("float16", (2, 2, 3), 1, False),
        ("uint8", (2, 12), 0, True),
        ("int64", (1, 2), 1, True),
    ],
)
def test_any_type_and_axis(device, copies, dtype, shape, axis, in_place):
    def twice(past, xp=tw):
        """The new rows are made from the cache itself."""
        last = past[(slice(None),) * axis + (slice(-1, None),)]
        return xp.concatenate([past, last + 1, last + 2], axis=axis)

    model, expected = tw.compile(twice, device=device), RNG.integers(0, 9, shape).astype(dtype)
    x = tw.tensor(expected, device=device)
    for _ in range(5):
        x, expected = model(x), twice(expected, np)
    assert len(copies) == in_place
    np.testing.assert_array_equal(x.numpy(), expected)


def test_one_tensor_for_two_caches_and_arrays_between_tensors(device):
    def both(keys, values, new, xp=tw):
        return xp.concatenate([keys, new]), xp.concatenate([values, -new])

    model, new = tw.compile(both, device=device), tw.tensor(floats(1, 4), device=device)
    keys, want = started(device, 2, 4)
    for number in range(6):
        expected = both(want, want, new.numpy(), np)
        results = model(keys, want if number == 4 else keys, new)
        for result, array in zip(results, expected, strict=True):
            np.testing.assert_array_equal(result.numpy(), array)
        keys, want = results[number % 2], expected[number % 2]


def test_halves_and_inspections_leave_the_cache_right(device):
    model, step = stepper(device, precision="fp16")
    state = started(device, 1, 2, 4, 8)
    for _ in range(4):
        state = step(*state)
    inputs = {"past": state[0], "new": floats(1, 2, 1, 8)}
    assert model.verify(inputs).ok
    model.memory(inputs)
    keys, expected = step(*state)
    np.testing.assert_array_equal(keys.numpy(), expected)


SCATTER = """<ir_version: 10, opset_import: ["": 24]>
g (float[2, 2, 12, 4] past, float[2, 2, T, 4] new, int64[2] at) => (float[2, 2, 12, 4] present,
    float[2, 2, 12] sums) {
    present = TensorScatter <mode = "%s"> (past, new, at)
    last = Constant <value_ints = [3]> ()
    sums = ReduceSum <keepdims = 0> (present, last)
}"""


@pytest.mark.parametrize(
    ("mode", "starts", "copied"),
    [
        ("linear", [(0, 1), (2, 3), (4, 6), (7, 8), (10, 10)], 1),
        # Going back over rows costs a copy of the old tensor, and one to write into.
        ("linear", [(0, 0), (2, 2), (4, 4), (6, 3), (8, 5)], 3),
        ("circular", [(6, 5), (8, 7), (10, 9), (12, 11), (14, 13), (16, 15)], 5),
    ],
)
def test_scatters_into_a_cache_of_fixed_length(device, copies, mode, starts, copied):
    proto = parser.parse_model(SCATTER % mode)
    model, oracle = tw.load(proto.SerializeToString(), device=device), session(proto)
    history = [started(device, 2, 2, 12, 4)]
    for at in starts:
        feed = {"new": floats(2, 2, 2, 4), "at": np.array(at)}
        results = model.run({"past": history[-1][0], **feed})
        present, sums = oracle.run(None, {"past": history[-1][1], **feed})
        assert_close([results["sums"].numpy()], [sums], 1e-5)
        history.append((results["present"], present))
    assert len(copies) == copied
    if mode == "linear":
        with pytest.raises(tw.InputError, match="does not fit"):
            model.run({"past": history[-1][0], **feed, "at": np.array([11, 11])})
    for tensor, expected in history:
        np.testing.assert_array_equal(tensor.numpy(), expected)


GROUPED = """<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
g (TYPE[2, T, 32] q, TYPE[2, T, 16] k, TYPE[2, T, 16] v, TYPE[2, 2, L, 8] keys,
    TYPE[2, 2, L, 8] values, int32[2] last, int32 total)
    => (TYPE[2, T, 32] y, TYPE[2, 2, M, 8] new_keys, TYPE[2, 2, M, 8] new_values) {
    y, new_keys, new_values = com.microsoft.GroupQueryAttention <num_heads = 4, kv_num_heads = 2>
        (q, k, v, keys, values, last, total)
}"""


@pytest.mark.parametrize(
    ("room", "lengths", "dtype"),
    [(0, (5, 5), "float"), (0, (5, 3), "float"), (16, (5, 3), "float"), (0, (5, 5), "float16")],
    ids=["growing", "ragged", "fixed", "halves"],
)
def test_grouped_queries(device, copies, room, lengths, dtype):
    proto = parser.parse_model(GROUPED.replace("TYPE", dtype))
    model, oracle = tw.load(proto.SerializeToString(), device=device), session(proto)
    kind, tolerance = (np.float32, 1e-4) if dtype == "float" else (np.float16, 5e-3)
    want = [np.zeros((2, 2, room, 8), kind)] * 2
    history = [([tw.tensor(x, device=device) for x in want], want)]
    for number in range(6):
        tokens = 1 if number else 5
        feed = {x: floats(2, tokens, 32 if x == "q" else 16).astype(kind) for x in "qkv"}
        feed["last"] = np.array(lengths, np.int32) + number - 1
        feed["total"] = np.array(5 + number, np.int32)
        ours, theirs = (feed | {"keys": x[0], "values": x[1]} for x in history[-1])
        (y, *got), (expected, *want) = model.run(ours).values(), oracle.run(None, theirs)
        if number:
            assert_close([y.numpy()], [expected], tolerance)
        history.append((got, want))
    assert len(copies) == 2
    for got, want in history[2:]:
        assert_close([x.numpy() for x in got], want, tolerance)


LOOP = """<ir_version: 10, opset_import: ["": 21]>
g (int64 n, float[L, 4] x) => (float[M, 4] y) {
    y = Loop (n, "", x) <body = b (int64 i, bool c, float[K, 4] past) => (bool d, float[J, 4] all) {
        d = Identity (c)
        axes = Constant <value_ints = [0]> ()
        mean = ReduceMean (past, axes)
        row = Cos (mean)
        all = Concat <axis = 0> (past, row)
    }>
}"""


def test_a_loop_grows_its_carried_value_in_place(device, copies):
    proto = parser.parse_model(LOOP)
    feed = {"n": np.array(100), "x": floats(3, 4)}
    results = tw.load(proto.SerializeToString(), device=device).run(feed)
    assert_close(list(results.values()), session(proto).run(None, feed), 1e-5)
    assert 0 < len(copies) <= 3

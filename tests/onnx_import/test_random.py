"""Random operators: what they draw, and when they draw anew."""

import math
import pickle

import numpy as np
import onnx
import pytest

import tilework as tw
from tilework.graph import build as g
from tilework.graph.build import random
from tilework.runtime.executor import Executor

COUNT = 50_000
X = np.zeros(COUNT, "float32")


def load(text, device="reference"):
    header = '<ir_version: 10, opset_import: ["" : 21, "local" : 1]>\n'
    return tw.load(onnx.parser.parse_model(header + text).SerializeToString(), device=device)


def noise(draw="RandomUniformLike", device="reference"):
    return load(f"m (float[n] x) => (float[n] y) {{ y = {draw}(x) }}", device)


def assert_independent(*draws):
    """Also of each other's neighbours, so that a shifted copy does not pass."""
    rows = [np.roll(draw.ravel(), shift) for draw in draws for shift in (0, 1, 2)]
    correlations = np.corrcoef(rows) - np.eye(len(rows))
    assert np.abs(correlations).max() < 6.5 / math.sqrt(len(rows[0]))


def assert_distributed(draws, cdf):
    """Kolmogorov and Smirnov's test, which a true sample fails once in a hundred million."""
    shares = cdf(np.sort(draws.ravel().astype("float64")))
    assert np.abs(shares - np.linspace(0, 1, draws.size)).max() < 3.1 / math.sqrt(draws.size)


@pytest.mark.parametrize(
    ("counter", "key", "words"),
    [
        ((0, 0), 0, (0xFF1DAE59, 0x6CD10DF2)),
        ((0xFFFFFFFF, 0xFFFFFFFF), 0xFFFFFFFF, (0x2C3F628B, 0xAB4FD7AD)),
        ((0x243F6A88, 0x85A308D3), 0x13198A2E, (0xDD7CE038, 0xF62A4C12)),
    ],
)
def test_the_generator_gives_the_known_answers_of_philox(counter, key, words):
    stream = random.Stream(g.constant(counter, "uint32"), key)
    assert tuple(g.known(word).item() for word in random.bits(stream, ())) == words


def test_normal_draws_are_normal_and_independent(device):
    model = noise("RandomNormalLike<mean=3.0, scale=2.0>", device)
    draws = [model(X) for _ in range(3)]
    erf = np.vectorize(math.erf)
    assert_distributed(np.stack(draws), lambda x: (1 + erf((x - 3) / 2 / math.sqrt(2))) / 2)
    assert 3.5 < np.abs((np.stack(draws) - 3) / 2).max() < 6.8
    assert_independent(*draws)


@pytest.mark.parametrize(("code", "dtype"), [(1, "float"), (10, "float16")])
def test_uniform_draws_fill_their_range_and_stay_below_its_end(code, dtype):
    draw = f"RandomUniform<shape=[7, 9001], low=-1.0, high=3.0, dtype={code}>()"
    draws = load(f"m () => ({dtype}[7, 9001] y) {{ y = {draw} }}")()
    assert_distributed(draws, lambda x: (x + 1) / 4)
    assert draws.min() >= -1 and draws.max() < 3
    assert_independent(*draws)


def test_multinomial_follows_its_log_probabilities(device):
    draw = f"Multinomial<sample_size={COUNT}, dtype=7>"
    model = load(f"m (float[2, 4] x) => (int64[2, n] y) {{ y = {draw}(x) }}", device)
    shares = np.array([[0.1, 0.2, 0, 0.7], [0.25, 0.25, 0.49, 0.01]])
    with np.errstate(divide="ignore"):
        samples = model(np.log(shares) + 20)
    found = np.array([np.bincount(row, minlength=4) for row in samples]) / COUNT
    assert np.all(np.abs(found - shares) <= 6 * np.sqrt(shares * (1 - shares) / COUNT))


def test_no_load_or_copy_repeats_another():
    first, second = noise(), noise()
    copies = [pickle.loads(pickle.dumps(first)) for _ in range(2)]
    assert_independent(*(model(X) for model in (first, second, *copies)))


def test_equal_nodes_trips_and_uses_of_a_function_all_differ(device):
    text = """m (float[n] x) => (float[n] a, float[n] b, float[2, n] steps) {
        a = RandomUniformLike<SEED>(x)
        b = RandomUniformLike<dtype=1>(x)
        trips = Constant<value_int=2>()
        steps = Loop(trips, "") <body = trip (int64 i, bool go) => (bool on, float[n] step) {
            on = Identity(go)
            step = local.Draw(x)
        }>
    }
    <domain: "local", opset_import: ["" : 21]>
    Draw (x) => (y) { y = RandomUniformLike<SEED>(x) }"""
    a, b, steps = load(text.replace("SEED", "dtype=1"), device)(X)
    assert_independent(a, b, *steps)
    assert_independent(*load(text.replace("SEED", "seed=1.0"))(X)[2])


def test_a_seed_gives_one_sequence_on_every_device(device):
    here, there = (noise("RandomUniformLike<seed=5.0>", place) for place in (device, "reference"))
    wanted = [there(X) for _ in range(3)]
    assert_independent(*wanted, noise("RandomUniformLike<seed=6.0>")(X))
    np.testing.assert_array_equal(here(X), wanted[0])
    assert here.verify({"x": X}).ok
    np.testing.assert_array_equal(here(tw.tensor(X, device=device)).numpy(), wanted[1])
    np.testing.assert_array_equal(here(X), wanted[2])
    here.reset()
    np.testing.assert_array_equal(here(X), wanted[0])


def test_a_call_makes_no_plan_and_holds_no_table_of_draws(device, monkeypatch):
    model = noise(device=device)
    model.prepare({"x": X.shape})
    monkeypatch.setattr(Executor, "_plan", None)
    assert_independent(model(X), model(X))
    assert model.memory({"x": X}).weights < X.nbytes / 8


def test_a_shape_that_follows_from_a_draw_agrees_with_it(device):
    text = """m (float[200] x) => (float[200] draws, float[n] chosen) {
        draws = RandomUniformLike(x)
        half = Constant<value_float=0.5>()
        is_low = Less(draws, half)
        chosen = Compress(draws, is_low)
    }"""
    model = load(text, device)
    for _ in range(3):
        draws, chosen = model(X[:200])
        np.testing.assert_array_equal(chosen, draws[draws < 0.5])


@pytest.mark.parametrize("attribute", ["dtype=1", "seed=2.0"])
def test_a_draw_behind_a_branch_is_found_when_the_branch_is_taken(attribute):
    model = load(f"""m (float[n] x, bool noisy) => (float[n] y) {{
        y = If(noisy) <
            then_branch = a () => (float[n] z) {{ z = RandomNormalLike<{attribute}>(x) }},
            else_branch = b () => (float[n] z) {{ z = Identity(x) }}>
    }}""")
    assert not model(X, False).any()
    assert_independent(model(X, True), model(X, True))
    assert not model(X, False).any()


@pytest.mark.parametrize("specs", [(), (tw.Spec(X.shape, "float32"),)])
def test_a_compiled_function_draws_as_the_plain_one_does(specs):
    free, other = noise(), noise()
    compiled = tw.compile(lambda x: (free(x), free(x), other(x)), *specs, device="reference")
    assert_independent(*compiled(X), *compiled(X))

    seeded, twin = (noise("RandomUniformLike<seed=5.0>") for _ in range(2))
    compiled = tw.compile(lambda x: (seeded(x), seeded(x)), *specs, device="reference")
    got = [*compiled(X), seeded(X), *compiled(X)]
    np.testing.assert_array_equal(got, [twin(X) for _ in got])

"""Attention for one query: each of its schedules, and the appends that ride on it."""

from dataclasses import replace

import numpy as np
import pytest
from support.candidates import Case, covering
from support.environment import open_device
from support.language_models import Tiny
from support.plans import counted_plans
from support.pretend import Pretender
from support.steps import attention, half_attention

import tilework as tw
from tilework.graph import build as g

F16, F32 = "float16", "float32"


def filled(queries, keys):
    scores = g.matmul(queries, g.move_axis(keys, -1, -2))
    shares = g.softmax(g.where(g.constant(np.arange(21) % 3 > 0), scores, -2.0))
    return g.move_axis(g.matmul(shares, keys), -2, -3)


STEPS = {
    "one key": (attention, *[((1, 2, 1, 8), F32)] * 3),
    "odd heads": (attention, ((2, 3, 1, 13), F32), ((2, 3, 131, 13), F32), ((2, 3, 131, 20), F32)),
    "wide heads": (half_attention, ((1, 2, 1, 256), F16), ((1, 2, 70, 256), F16)),
    "masked": (half_attention, ((2, 2, 1, 80), F16), ((2, 2, 700, 80), F16), ((2, 1, 1, 700), F32)),
    "filled": (filled, ((2, 3, 1, 8), F32), ((2, 1, 21, 8), F32)),
}


@pytest.mark.parametrize("count", [2, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", STEPS)
def test_candidates(device, name, count):
    is_gpu = device.capabilities.shares_work
    case = Case(device if is_gpu else open_device("staging"), *STEPS[name])
    choices = [x for x in case.family.choices() if x.template == "decoding"]
    assert choices[0] == case.family.default()
    case.check(covering(choices, np.random.default_rng(list(name.encode())), count))


def test_many_keys_are_split_among_groups_and_few_are_not():
    def splits(keys):
        operands = ((1, 2, 1, 64), F16), ((1, 2, keys, 64), F16)
        return Case(open_device("desktop"), half_attention, *operands).family.default().splits

    assert splits(100) == 1 < splits(40000)


def softmax(x):
    powers = np.exp(x - x.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def two_caches(keys, values, x, xp=tw, seen=slice(None)):
    keys, values = xp.concatenate([keys, x * 2], 2), xp.concatenate([values, x + 1], 2)
    scores = x @ xp.transpose(keys[:, :, seen], (0, 1, 3, 2))
    return (tw.softmax if xp is tw else softmax)(scores) @ values[:, :, seen], keys, values


@pytest.mark.parametrize(
    ("seen", "appends"), [(slice(None), 0), (slice(None, -1), 0), (slice(1, None), 2)], ids=str
)
def test_a_step_of_decoding_appends_as_it_attends(device, seen, appends):
    """Only if its keys start at the cache's first row. They need not reach the new one."""
    model = tw.compile(lambda k, v, x: two_caches(k, v, x, seen=seen), device=device)
    rng = np.random.default_rng(0)
    want = list(rng.normal(size=(2, 2, 3, 250, 16)).astype(F32))
    caches = [tw.tensor(x, device=device) for x in want]
    for _ in range(9):
        x = rng.normal(0, 0.5, (2, 3, 1, 16)).astype(F32)
        (got, *caches), (mixed, *want) = model(*caches, x), two_caches(*want, x, np, seen)
        np.testing.assert_allclose(got.numpy(), mixed, atol=1e-5)
    for cache, expected in zip(caches, want, strict=True):
        np.testing.assert_array_equal(cache.numpy(), expected)
    rows = model.profile({"k": caches[0], "v": caches[1], "x": x})
    assert sum(row.kernel.startswith("append") for row in rows) == appends


@pytest.mark.parametrize("most", [250, 500])
def test_attention_too_long_for_one_kernel_leaves_the_appends_apart(most):
    def step(keys, values, x, xp=tw):
        for _ in range(12):
            x = x * 0.9 + 0.01
        return two_caches(keys, values, x, xp)

    device = Pretender(open_device("gles"), "staging")
    device.capabilities = replace(device.capabilities, max_code=most)
    model, rng = tw.compile(step, device=device), np.random.default_rng(0)
    want = list(rng.normal(size=(2, 1, 2, 20, 16)).astype(F32))
    caches = [tw.tensor(x, device=device) for x in want]
    for x in rng.normal(size=(4, 1, 2, 1, 16)).astype(F32):
        results, expected = model(*caches, x), step(*want, x, np)
        for got, array in zip(results, expected, strict=True):
            np.testing.assert_allclose(got.numpy(), array, atol=1e-5)
        caches, want = results[1:], expected[1:]
    rows = model.profile({"keys": caches[0], "values": caches[1], "x": x})
    assert sum(row.kernel.startswith("append") for row in rows) == 2


def test_a_decoder_layer_is_five_launches(one_device, tmp_path):
    if one_device.capabilities.registers < 96:
        pytest.skip("a GPU with few registers keeps a layer's products apart")

    def launches(layers):
        path = Tiny(kind="Q4_0", layers=layers).save(tmp_path)
        with counted_plans() as plans, tw.LanguageModel(path, device=one_device) as model:
            list(model.generate([5, 6, 7], max_tokens=4, stop_at_end=False))
        return max(sum(len(step.calls) for step in x.steps) for x in plans[1:])

    assert launches(3) - launches(2) == 5

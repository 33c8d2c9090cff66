"""Attention written with the public operators, as it runs once it is fused."""

import numpy as np
import pytest
from support.environment import open_device
from support.operators import assert_close, random_array

import tilework as tw


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("marks", [(2, 1, 1, 70), (9, 70), (2, 3, 9, 1)])
def test_a_filled_score_forgets_its_key(device, marks, precision):
    """A row that is all filled weighs its keys alike, and a NaN under the mask does no harm."""
    rng, shapes = np.random.default_rng(0), [(2, 3, 9, 8), (2, 1, 8, 70), (2, 1, 70, 8), (9, 70)]
    queries, keys, values, bias = (random_array(rng, shape, "float32") for shape in shapes)
    kept = rng.random(marks) < 0.6
    if marks[-1] > 1:
        kept[..., 5], keys[..., 5] = False, np.nan

    def attend(queries, keys, values, bias, kept):
        return tw.softmax(tw.where(kept, queries @ keys * 0.1 + bias, -1e4)) @ values

    scores = np.where(kept, queries.astype(np.float64) @ keys * 0.1 + bias, -1e4)
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    want = powers / powers.sum(-1, keepdims=True) @ values
    model = tw.compile(attend, device=device, precision=precision)
    inputs = {"queries": queries, "keys": keys, "values": values, "bias": bias, "kept": kept}
    stored = precision.replace("fp", "float")
    assert_close(model(*inputs.values()).astype(stored), want, stored)
    assert sum(step.kernel.startswith("attention") for step in model.profile(inputs)) == 1


@pytest.mark.parametrize("fill", [-1e4, np.finfo(np.float32).min])
def test_a_mask_is_never_rounded_to_halves(device, fill):
    rng = np.random.default_rng(0)
    x, bias = random_array(rng, (2, 16, 8), "float32"), random_array(rng, (16, 16), "float32")
    is_padding = np.arange(16)[:, None] >= 12

    def attend(x, is_padding, fill):
        return tw.softmax(tw.where(is_padding, fill, x @ x.transpose(0, 2, 1) * 0.1) + bias) @ x

    got, want = (
        tw.compile(attend, device=place, precision=precision)(x, is_padding, np.float32(fill))
        for place, precision in ((device, "fp16"), ("reference", "fp32"))
    )
    assert_close(got.astype(np.float16), want, "float16")


@pytest.mark.slow
def test_halves_of_any_length_attend_on_matrix_units(one_device):
    """The units are emulated unless the tests run on a device that has them."""
    has_them = {"matrix", "shuffle"} <= one_device.capabilities.features
    depth, lengths = (64, (1500, 197, 128, 20_000)) if has_them else (16, (600, 37, 128, 20_000))

    def attend(x, y, mask):
        return tw.softmax(x @ y.transpose(0, 2, 1) * 0.125 + mask) @ y

    model = tw.compile(attend, device=one_device if has_them else open_device("warps"))
    rng = np.random.default_rng(0)
    for length in lengths:
        x, y = (random_array(rng, (2, n, depth), "float16") for n in (min(length, 40), length))
        inputs = {"x": x, "y": y, "mask": random_array(rng, (length,), "float16")}
        powers = np.exp(x.astype(np.float64) @ y.swapaxes(1, 2) * 0.125 + inputs["mask"])
        assert_close(model(*inputs.values()), powers / powers.sum(2, keepdims=True) @ y, "float16")
        (step,) = model.profile(inputs)
        assert step.kernel.startswith("attention_f16_matrix")

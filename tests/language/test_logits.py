"""GGUF models against a float64 forward pass of the weights that `gguf` dequantizes."""

import gguf
import numpy as np
import pytest
from support.language_models import Tiny

import tilework as tw

slow = pytest.mark.slow
KINDS = ["F32", "F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q4_K", "Q5_K", "Q6_K"]
ARCHITECTURES = ["llama", "qwen2", "qwen3"]
TOLERANCES = {"fp32": 1e-3, "fp16": 2e-2}
IDS = np.random.default_rng(1).integers(0, 259, 37).tolist()
YARN = {"scaling.type": "yarn", "scaling.factor": 4.0, "scaling.original_context_length": 64}
VARIANTS = {
    "linear": {"rope": {"scaling.type": "linear", "scaling.factor": 4.0}},
    "yarn": {"architecture": "qwen2", "rope": YARN},
    "llama 3": {"has_divisors": True, "is_tied": True},
    "mixed": {"kind": "Q4_0", "kinds": {"attn_v": "Q8_0", "token_embd": "Q5_0"}, "is_tied": True},
    "mixed keys": {"architecture": "qwen2", "kinds": {"attn_k": "F16"}},
}


def check(tiny, folder, device, precision="fp32"):
    with tw.LanguageModel(tiny.save(folder), device=device, precision=precision) as model:
        got, want = model.logits(IDS), tiny.logits(IDS)
        assert (got.dtype, got.shape) == (np.float32, want.shape)
        assert np.abs(got - want).max() <= TOLERANCES[precision] * np.abs(want).max()
        assert np.linalg.norm(got - want) <= TOLERANCES[precision] * np.linalg.norm(want)
        if precision == "fp32" and device != "reference":
            text = "".join(model.generate(IDS[:5], max_tokens=4, stop_at_end=False))
            assert text == model.decode(tiny.greedy(IDS[:5], 4))


@pytest.mark.parametrize("kind", KINDS)
def test_every_type_is_read(kind, tmp_path):
    check(Tiny(ARCHITECTURES[KINDS.index(kind) % 3], kind, layers=1), tmp_path, "reference")


@pytest.mark.parametrize("variant", VARIANTS)
def test_variants(variant, tmp_path):
    check(Tiny(**VARIANTS[variant]), tmp_path, "reference")


@pytest.mark.parametrize("gain", [2.0**-30, 2.0**30])
def test_bfloats_beyond_the_range_of_halves(gain, tmp_path):
    tiny = Tiny(kind="BF16", layers=1)
    kind, data = tiny.tensors["output.weight"]
    tiny.tensors["output.weight"] = kind, gguf.quantize(gguf.dequantize(data, kind) * gain, kind)
    check(tiny, tmp_path, "reference")


@slow
def test_halves_on_a_device(one_device, tmp_path):
    check(Tiny("qwen3", "Q4_0", layers=1), tmp_path, one_device, "fp16")


@slow
@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
@pytest.mark.parametrize("kind", KINDS)
def test_every_type_and_architecture(device, kind, architecture, precision, tmp_path):
    check(Tiny(architecture, kind), tmp_path, device, precision)


@slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_on_a_device(device, variant, tmp_path):
    check(Tiny(**VARIANTS[variant]), tmp_path, device)


@slow
def test_a_layer_that_overflows_halves_is_widened(one_device, tmp_path):
    tiny = Tiny(layers=1)
    # Only the second token's embedding is too large, so the first call finds nothing to widen.
    second = tiny.greedy(IDS[:5], 2)[1]
    tiny.tensors["token_embd.weight"][1][second] *= 1e6
    model = tw.LanguageModel(tiny.save(tmp_path), device=one_device, precision="fp16")
    text = "".join(model.generate(IDS[:5], max_tokens=5, stop_at_end=False))
    assert text == model.decode(tiny.greedy(IDS[:5], 5))


@slow
@pytest.mark.parametrize("start", ["prompt", "answer", "logits"])
def test_a_cache_that_overflows_halves_becomes_floats(one_device, tmp_path, start):
    tiny = Tiny(layers=1)
    table, values = (tiny.tensors[f"{x}.weight"][1] for x in ("token_embd", "blk.0.attn_v"))
    # One token alone has this channel, which makes its values huge.
    table[:, 0] = 0
    table[tiny.greedy(IDS[:5], 2)[1] if start == "answer" else IDS[2], 0] = 1
    values[:, 0] = 1e5
    model = tw.LanguageModel(tiny.save(tmp_path), device=one_device, precision="fp16")
    if start == "logits":
        want = tiny.logits(IDS[:5])
        assert np.linalg.norm(model.logits(IDS[:5]) - want) < 2e-2 * np.linalg.norm(want)
    for count in (5, 7):
        text = "".join(model.generate(IDS[:5], max_tokens=count, stop_at_end=False))
        assert text == model.decode(tiny.greedy(IDS[:5], count))


@slow
@pytest.mark.parametrize("kind", ["F16", "BF16", "Q4_0", "Q5_K", "Q6_K"])
def test_the_device_holds_one_packed_copy(device, kind, tmp_path):
    path = Tiny(kind=kind, kinds={"ffn_up": "Q4_K"}, is_tied=True, layers=1).save(tmp_path)
    model = tw.LanguageModel(path, device=device)
    assert list(model.generate(IDS, max_tokens=3, stop_at_end=False))
    assert model.memory().weights <= 1.15 * path.stat().st_size

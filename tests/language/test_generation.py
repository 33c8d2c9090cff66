"""The loop that generates text: its cache, its limits, its draws and its command."""

import subprocess
from itertools import pairwise

import numpy as np
import pytest
from support.commands import EXECUTABLE, refusal, tilework
from support.language_models import CONTEXT, Tiny

import tilework as tw
from tilework.language import decoder
from tilework.language.draws import draw_inputs, trace_draw
from tilework.language.sampling import Sampling
from tilework.runtime.devices import select_device
from tilework.runtime.executor import Executor

slow = pytest.mark.slow
TINY = Tiny(layers=1)
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def path(tmp_path):
    return TINY.save(tmp_path)


@pytest.fixture
def model(path):
    return tw.LanguageModel(path, device="reference")


def continued(model, ids, count, **options):
    return "".join(model.generate(ids, max_tokens=count, stop_at_end=False, **options))


def scripted(text, folder):
    """A model that answers a chat with this text, in which no byte comes twice, and then ends."""
    tiny, chain = Tiny(layers=1), [3 + byte for byte in b"\n" + text] + [2]
    for name in ("token_embd", "output", "blk.0.attn_output", "blk.0.ffn_down"):
        tiny.tensors[f"{name}.weight"][1][:] = 0
    for channel, (token, following) in enumerate(pairwise(chain)):
        tiny.tensors["token_embd.weight"][1][token, channel] = 1
        tiny.tensors["output.weight"][1][following, channel] = 1
    return tiny.save(folder)


@pytest.mark.parametrize("place", ["reference", "device"])
def test_later_prompts_reuse_the_cache(place, one_device, path, monkeypatch, whole_ranges):
    model = tw.LanguageModel(path, device=one_device if place == "device" else place)
    fed, step = [], decoder.Decoder._step
    monkeypatch.setattr(decoder.Decoder, "_step", lambda *x: fed.append(x[2].shape[1]) or step(*x))
    monkeypatch.setattr(decoder, "CHUNK", 16)
    first = list(range(40, 60))
    longer = [*first, *TINY.greedy(first, 4), 7, 8, 9]
    # A new text, its next turn, one that parts from it, and the same again.
    other = [*first[:9], 5, 6]
    for prompt, runs in [(first, [16, 4]), (longer, [4]), (other, [2]), (other, [1])]:
        fed.clear()
        assert continued(model, prompt, 4) == model.decode(TINY.greedy(prompt, 4))
        assert fed == [*runs, 1, 1, 1]
    if place == "device":
        before, small = model.stats(), model.memory().planned
        assert continued(model, first, 50) == model.decode(TINY.greedy(first, 50))
        assert model.stats().waits - before.waits <= 50
        assert model.stats().plans <= 6
        # A wide GPU's first buffers hold this whole context.
        assert model.memory().planned > small or one_device.capabilities.is_wide


def test_streams_may_be_interleaved(model):
    prompts = [[5, 6, 7, 8], [5, 6, 7, 9]]
    wanted = [continued(model, ids, 12) for ids in prompts]
    streams = [model.generate(ids, max_tokens=12, stop_at_end=False) for ids in prompts]
    texts = ["", ""]
    for turn in range(26):
        texts[turn % 2] += next(streams[turn % 2], "")
    assert texts == wanted


@slow
def test_a_warm_start_makes_no_plan(device, path, own_cache):
    cold, warm = (tw.LanguageModel(path, device=device) for _ in range(2))
    assert continued(cold, "Hello", 3) == continued(warm, "Hello", 3)
    assert continued(warm, "Other words", 3) and warm.stats().plans == 0 < cold.stats().plans
    cold.close()
    assert continued(cold, "Hello", 3) == continued(warm, "Hello", 3)


def test_text_streams_in_whole_characters(tmp_path):
    model = tw.LanguageModel(scripted("é日🙂!".encode(), tmp_path), device="reference")
    assert list(model.generate(HELLO)) == ["é", "日", "🙂", "!"]
    assert list(model.generate(HELLO, max_tokens=3)) == ["é", "\ufffd"]
    assert list(model.generate(HELLO, max_tokens=0)) == []


def test_the_context_bounds_the_text(path):
    model = tw.LanguageModel(path, device="reference", context=8)
    assert continued(model, [5] * 6, None) == model.decode(TINY.greedy([5] * 6, 2))
    for call in (model.generate, model.logits):
        with pytest.raises(tw.InputError, match="9 tokens are more than the context of 8"):
            call([5] * 9)
    assert tw.LanguageModel(path, device="reference").context == CONTEXT


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("", {}, "empty"),
        ([10**6], {}, "token id"),
        ([1.5], {}, "token id"),
        (b"text", {}, "token ids"),
        ("\ud800", {}, "Unicode"),
        ([{"role": "user"}], {}, "content"),
        ("a", {"max_tokens": -1}, "max_tokens"),
        ("a", {"temperature": float("nan")}, "temperature"),
        ("a", {"top_k": 0}, "top_k"),
        ("a", {"top_p": 0}, "top_p"),
        ("a", {"seed": "1"}, "seed"),
    ],
)
def test_bad_arguments_are_refused_at_the_call(model, prompt, options, cause):
    with pytest.raises(tw.InputError, match=cause):
        model.generate(prompt, **options)


def test_a_seed_repeats_the_draws(model):
    texts = [continued(model, "a", 12, temperature=1, seed=seed) for seed in (1, 1, 2, None, None)]
    assert texts[0] == texts[1] and len(set(texts)) == 4
    assert continued(model, "a", 6, temperature=9, top_p=1e-6) == continued(model, "a", 6)


@pytest.mark.parametrize(
    ("options", "kept"),
    [({}, 6), ({"top_k": 3}, 3), ({"top_p": 0.8}, 4), ({"top_k": 3, "top_p": 0.7}, 2)],
)
@pytest.mark.parametrize("place", ["reference", pytest.param("device", marks=slow)])
def test_draws_follow_the_probabilities(place, one_device, options, kept):
    shares, order = np.array([0.35, 0.25, 0.15, 0.1, 0.08, 0.07]), [4, 0, 5, 2, 1, 3]
    logits = np.empty((1, 6), "float32")
    logits[0, order] = 0.7 * np.log(shares) + 3
    sampler = Executor(trace_draw, one_device if place == "device" else select_device(place))
    sampling, count = Sampling(0.7, seed=0, **options), 250
    inputs = [{"logits": logits, **draw_inputs(sampling, i)} for i in range(count)]
    drawn = [sampler.run(x)["token"] for x in inputs]
    found = np.bincount(np.ravel(drawn), minlength=6)[order] / count
    assert found[:kept].all() and not found[kept:].any()
    assert np.abs(found[:kept] - shares[:kept] / shares[:kept].sum()).max() < 0.08


def test_the_command_streams_harmless_text(tmp_path):
    path = scripted("[b]\x1bé\t\r".encode(), tmp_path)
    out, err = tilework("generate", path, "Hello", "--system", "Be brief.")
    assert out == "[b]\\x1bé\t\\r\n"
    assert "8 of answer" in err and "tokens/s" in err


@slow
def test_the_command_chats(tmp_path):
    command = [EXECUTABLE, "generate", scripted(b"Yes", tmp_path), "--device", "reference"]
    lines = f"One\n\n{'x' * CONTEXT}\nTwo\n"
    done = subprocess.run(command, input=lines, capture_output=True, text=True, check=False)
    assert (done.stdout, done.returncode) == ("Yes\nYes\n", 1)
    first, error, second = done.stderr.splitlines()
    assert "more than the context" in error and int(first.split()[0]) * 2 < int(second.split()[0])
    assert "cannot read" in refusal("generate", tmp_path / "absent.gguf", "Hello")

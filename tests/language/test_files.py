"""GGUF files that are damaged, or that hold what Tilework lacks."""

import os
import tracemalloc
from contextlib import suppress

import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from support.language_models import Tiny

import tilework as tw
from tilework.language import decoder


def opened(path):
    return tw.LanguageModel(path, device="reference")


@pytest.mark.parametrize(
    ("metadata", "tensors", "error", "cause"),
    [
        ({"llama.expert_count": 8}, {}, tw.UnsupportedError, "8 experts"),
        ({"llama.rope.scaling.type": "longrope"}, {}, tw.UnsupportedError, "longrope"),
        ({"llama.rope.scaling.factor": 1e-30}, {}, tw.ModelError, "frequencies"),
        ({"llama.rope.dimension_count": 8}, {}, tw.UnsupportedError, "8 of a head's 16"),
        ({"tokenizer.ggml.pre": "chameleon"}, {}, tw.UnsupportedError, "chameleon"),
        ({"tokenizer.ggml.model": "t5"}, {}, tw.UnsupportedError, "t5"),
        ({"split.count": 3}, {}, tw.UnsupportedError, "3 split files"),
        ({}, {"output.weight": (Type.IQ4_NL, np.zeros((264, 36), "u1"))}, tw.Error, "IQ4_NL"),
        ({}, {"cls.weight": (Type.F32, np.zeros(4, "f4"))}, tw.UnsupportedError, "cls.weight"),
        ({"llama.block_count": 2**31}, {}, tw.ModelError, "lacks the tensor blk.1"),
        ({"llama.block_count": "one"}, {}, tw.ModelError, "block_count"),
        ({"llama.attention.head_count": 0}, {}, tw.ModelError, "head_count"),
        ({"llama.context_length": None}, {}, tw.ModelError, "lacks llama.context_length"),
        ({"llama.feed_forward_length": 96}, {}, tw.ModelError, "has the shape"),
        ({"tokenizer.ggml.merges": ["no such"]}, {}, tw.ModelError, "vocabulary"),
        ({"tokenizer.ggml.token_type": [1]}, {}, tw.ModelError, "token_type"),
    ],
)
def test_a_refusal_names_its_cause(metadata, tensors, error, cause, tmp_path):
    tiny = Tiny(layers=1)
    tiny.metadata |= metadata
    tiny.tensors |= tensors
    with pytest.raises(error, match=cause):
        opened(tiny.save(tmp_path))


def test_a_merge_of_what_is_no_token(tmp_path):
    tiny = Tiny(layers=1)
    tiny.metadata["tokenizer.ggml.merges"] = ["Ġth e"]
    with pytest.raises(tw.ModelError, match="vocabulary is damaged"):
        opened(tiny.save(tmp_path)).encode(" the")


def test_other_files(tmp_path):
    path = Tiny("mamba", layers=1).save(tmp_path)
    with pytest.raises(tw.UnsupportedError, match="mamba"):
        opened(path)
    with pytest.raises(tw.ModelError, match="LanguageModel"):
        tw.load(path, device="reference")
    for content, cause in [(b"", "empty"), (b"version https://git-lfs", "LFS"), (b"GGUF", "short")]:
        path.write_bytes(content)
        with pytest.raises(tw.ModelError, match=cause):
            opened(path)
    with pytest.raises(tw.ModelError, match="genai_config"):
        opened(tmp_path)


def test_a_file_with_no_vocabulary_gives_logits(tmp_path):
    tiny = Tiny(layers=1)
    tiny.metadata["tokenizer.ggml.model"] = "none"
    model = opened(tiny.save(tmp_path))
    assert np.allclose(model.logits([4]), tiny.logits([4]), atol=1e-4)
    with pytest.raises(tw.UnsupportedError, match="no vocabulary"):
        model.encode("a")


@pytest.mark.parametrize("stride", [211, pytest.param(3, marks=pytest.mark.slow)])
def test_damage_is_an_error_and_takes_little_memory(stride, tmp_path):
    path = Tiny(kind="Q4_0", layers=1).save(tmp_path)
    opened(path)
    whole, damaged = path.read_bytes(), tmp_path / "damaged.gguf"
    tracemalloc.start()
    try:
        for place in [8, 12, 16, 24, *range(9, 6500, stride)]:
            damaged.write_bytes(whole[: place * 5])
            with pytest.raises(tw.ModelError):
                opened(damaged)
            damaged.write_bytes(whole[:place] + b"\xff\xff\xff\x7f" + whole[place + 4 :])
            with suppress(tw.ModelError, tw.UnsupportedError):
                opened(damaged)
        assert tracemalloc.get_traced_memory()[1] < 16 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be cut")
def test_a_file_that_is_cut_after_loading(tmp_path):
    model = opened(path := Tiny(layers=1).save(tmp_path))
    os.truncate(path, 100)
    with pytest.raises(tw.ModelError, match="has changed"):
        model.logits([4])


def overwrite(path, data):
    """In place, and a second later, since a file's clock is coarse."""
    later = path.stat().st_mtime + 1
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, (later, later))


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be renamed")
def test_a_file_that_is_written_under_another_name(tmp_path):
    model = opened(path := Tiny(layers=1).save(tmp_path))
    before, path = model.logits([4]), path.rename(tmp_path / "other.gguf")
    assert np.array_equal(model.logits([4]), before)
    overwrite(path, bytes(path.stat().st_size))
    with pytest.raises(tw.ModelError, match="has changed"):
        model.logits([4])


@pytest.mark.parametrize("call", [lambda x: x.logits([4]), lambda x: next(x.generate([4]))])
def test_a_file_that_is_written_during_a_step(call, one_device, tmp_path, monkeypatch):
    """Its answer is not given, and its plan is not stored under the old contents' digest."""
    tiny = Tiny(layers=1)
    whole = (path := tiny.save(tmp_path)).read_bytes()
    gains = tiny.tensors["output_norm.weight"][1]
    other, trace = whole.replace(gains.tobytes(), (-gains).tobytes()), decoder._trace
    with monkeypatch.context() as patch:
        patch.setattr(decoder, "_trace", lambda *x: overwrite(path, other) or trace(*x))
        with pytest.raises(tw.ModelError, match="has changed"):
            call(tw.LanguageModel(path, device=one_device))
    overwrite(path, whole)
    logits = tw.LanguageModel(path, device=one_device).logits([4])
    np.testing.assert_allclose(logits, tiny.logits([4]), atol=1e-3)

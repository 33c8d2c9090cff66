"""Text and speech models from Hugging Face, against ONNX Runtime."""

import json
from pathlib import Path

import numpy as np
import onnx
import pytest
from huggingface_hub import hf_hub_download
from onnx import helper
from support.environment import missing, open_device
from support.onnx_models import assert_close, session

import tilework as tw

MINILM = "Xenova/all-MiniLM-L6-v2"
slow = pytest.mark.slow


def downloaded(repository, name):
    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        missing(f"{repository} cannot be downloaded: {error}")


def check(path, device, tolerance, *feeds, precision="fp32"):
    oracle = session(path)
    with tw.load(path, device=device, precision=precision) as model:
        for inputs in feeds:
            assert_close(list(model.run(inputs).values()), oracle.run(None, inputs), tolerance)
        return model.profile(feeds[-1])


def tokens(batch, length):
    """Every row but the first ends in padding."""
    ids = np.random.default_rng(length).integers(1000, 20_000, (batch, length))
    ends = np.linspace(length, 1, batch)[:, None]
    mask = (np.arange(length) < ends).astype(np.int64)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids % 2}


@slow
@pytest.mark.parametrize(
    ("name", "precision", "tolerance"),
    [("model", "fp32", 1e-4), ("model", "fp16", 2e-2), ("model_quantized", "fp32", 0.15)],
)
def test_minilm_at_several_batch_sizes_and_lengths(device, name, precision, tolerance):
    feeds = [tokens(*shape) for shape in ((1, 1), (1, 7), (3, 33), (2, 128))]
    path = downloaded(MINILM, f"onnx/{name}.onnx")
    steps = check(path, device, tolerance, *feeds, precision=precision)
    assert {step.device for step in steps} == {device.id}
    assert sum("matmul_i8" in step.kernel for step in steps) == (36 if "quantized" in name else 0)


def test_minilm_knows_a_paraphrase_and_fuses_its_primitives():
    words = json.loads(downloaded(MINILM, "tokenizer.json").read_bytes())["model"]["vocab"]
    texts = (
        "a cat sits on the mat . [SEP] [PAD] [PAD]",
        "a kitten is resting on a small rug . [SEP]",
    )
    ids = np.array([[words[word] for word in f"[CLS] {text}".split()] for text in texts])
    inputs = {"input_ids": ids, "attention_mask": np.sign(ids), "token_type_ids": ids * 0}
    with tw.load(downloaded(MINILM, "onnx/model.onnx"), device=open_device("opencl")) as model:
        sums = (model(*inputs.values()) * np.sign(ids)[..., None]).sum(1)
        steps = model.profile(inputs)
    first, second = sums / np.linalg.norm(sums, axis=1, keepdims=True)
    assert first @ second == pytest.approx(0.6457, abs=1e-3)
    for part, count in (("LayerNorm/", 13), ("Softmax", 6), ("intermediate_act_fn/", 6)):
        assert sum(any(part in name for name in step.layers) for step in steps) == count


@slow
def test_a_piper_voice_speaks(device):
    path = downloaded("rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx")
    phonemes = np.array([[1, 0, 20, 0, 59, 0, 24, 0, 120, 0, 27, 0, 2]])
    # Without noise, since no two runtimes draw the same.
    scales = np.float32([0, 1, 0])
    inputs = {"input": phonemes, "input_lengths": np.array([13]), "scales": scales}
    check(path, device, 1e-4, inputs)
    check(path, device, 2e-2, inputs, precision="fp16")

    # With noise in its sound and none in its timing, two takes differ as ONNX Runtime's do.
    inputs["scales"], oracle = np.float32([0.667, 1, 0]), session(path)
    with tw.load(path, device=device) as model:
        ours = [model(*inputs.values()) for _ in range(6)]
    theirs = [oracle.run(None, inputs)[0] for _ in range(6)]
    assert 0.5 < np.std(ours, 0).mean() / np.std(theirs, 0).mean() < 2


@slow
def test_kokoro_speaks(tmp_path):
    """It takes the phase of bins that hold only rounding noise, so ONNX Runtime differs from itself
    by 0.76 with its optimisations on. Both are therefore given the same spectrum.
    """
    model = onnx.load(downloaded("onnx-community/Kokoro-82M-v1.0-ONNX", "onnx/model.onnx"))
    (transform,) = (node for node in model.graph.node if node.op_type == "STFT")
    spectrum = helper.make_tensor_value_info(transform.output[0], 1, [1, None, 11, 2])
    inputs = {
        "input_ids": np.array([[0, 50, 83, 54, 156, 0]]),
        "style": np.random.default_rng(0).normal(0, 0.1, (1, 256)).astype(np.float32),
        "speed": np.float32([1]),
    }
    model.graph.output.append(spectrum)
    inputs[spectrum.name] = session(model).run(None, inputs)[1]
    model.graph.input.append(model.graph.output.pop())
    model.graph.node.remove(transform)
    onnx.save(model, tmp_path / "kokoro.onnx")
    check(tmp_path / "kokoro.onnx", open_device("opencl"), 1e-4, inputs)

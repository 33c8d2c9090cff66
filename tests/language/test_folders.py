"""A folder in the form that ONNX Runtime GenAI's builder writes, against ONNX Runtime."""

import json
import os

import numpy as np
import onnx
import onnxruntime
import pytest
from support.language_models import TEMPLATE, byte_level

import tilework as tw
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.evaluate import evaluate
from tilework.graph.value import ancestry, placeholder
from tilework.language.genai_folder import _last_row

DECODER = """
<ir_version: 10, opset_import: ["" : 21, "com.microsoft" : 1]>
decoder (
    int64[batch, new] input_ids, int64[batch, total] attention_mask,
    float[batch, 1, past, 16] past_key_0, float[batch, 1, past, 16] past_value_0
) => (
    float[batch, new, 264] logits,
    float[batch, 1, total, 16] present_key_0, float[batch, 1, total, 16] present_value_0
) <int64[1] axis = {1}, int64 one = {1}> {
    x = Gather(table, input_ids)
    held = ReduceSum<keepdims = 0>(attention_mask, axis)
    before = Sub(held, one)
    last = Cast<to = 6>(before)
    shape = Shape(attention_mask)
    length = Gather(shape, one)
    total = Cast<to = 6>(length)
    qkv = MatMul(x, projection)
    mixed, present_key_0, present_value_0 = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1>
        (qkv, "", "", past_key_0, past_value_0, last, total, cos, sin)
    y = Add(x, mixed)
    logits = MatMul(y, head)
}
"""
# As the builder writes it for some other devices.
WITH_POSITIONS = (
    DECODER.replace("attention_mask,\n", "attention_mask, int64[batch, new] position_ids,\n")
    .replace("(attention_mask, axis)", "(narrow, axis)")
    .replace("held =", "narrow = Cast<to = 6>(attention_mask)\n held =")
    .replace("before = Sub(held", "wide = Cast<to = 7>(held)\n before = Sub(wide")
    .replace("cos, sin)", "cos, sin, position_ids)")
)


@pytest.fixture
def text():
    return DECODER


@pytest.fixture
def folder(text, tmp_path):
    model, random = onnx.parser.parse_model(text), np.random.default_rng(0)
    shapes = {"table": (264, 32), "projection": (32, 64), "head": (32, 264)}
    arrays = {name: random.normal(0, 0.5, shape) for name, shape in shapes.items()}
    angles = np.outer(np.arange(64), 0.5 ** np.arange(8))
    for name, array in (arrays | {"cos": np.cos(angles), "sin": np.sin(angles)}).items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype("f4"), name))
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, location="weights")
    names = {
        side: {f"{time}_{part}_names": f"{time}_{part}_%d" for part in ("key", "value")}
        for side, time in (("inputs", "past"), ("outputs", "present"))
    }
    sizes = {"head_size": 16, "num_hidden_layers": 1, "num_key_value_heads": 1}
    config = {"context_length": 64, "eos_token_id": [2], "vocab_size": 264}
    config["decoder"] = {"filename": "model.onnx", **sizes, **names}
    tokens, merges = (byte_level()[f"tokenizer.ggml.{key}"] for key in ("tokens", "merges"))
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    by_byte = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
    tokenizer = {
        "version": "1.0",
        "added_tokens": [
            {"id": i, "content": tokens[i], "special": True, **flags} for i in range(3)
        ],
        "pre_tokenizer": by_byte,
        "decoder": by_byte,
        "model": {"type": "BPE", "vocab": {x: i for i, x in enumerate(tokens)}, "merges": merges},
    }
    (tmp_path / "genai_config.json").write_text(json.dumps({"model": config}))
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    (tmp_path / "chat_template.jinja").write_text(TEMPLATE)
    return tmp_path


@pytest.mark.parametrize("text", [DECODER, WITH_POSITIONS], ids=["mask", "positions"])
@pytest.mark.parametrize("place", ["reference", pytest.param("device", marks=pytest.mark.slow)])
def test_a_folder_answers_as_onnx_runtime_does(folder, text, place, one_device):
    session = onnxruntime.InferenceSession(folder / "model.onnx")

    def logits(ids):
        empty = dict.fromkeys(["past_key_0", "past_value_0"], np.zeros((1, 1, 0, 16), "f4"))
        inputs = {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), "i8")}
        if "position_ids" in text:
            inputs["position_ids"] = np.arange(len(ids))[None]
        return session.run(["logits"], inputs | empty)[0][0]

    model = tw.LanguageModel(folder, device=one_device if place == "device" else place)
    ids = model.encode("<|im_start|>user\né the<|im_end|>\n<|im_start|>assistant\n")
    assert ids[:2] == [1, 3 + ord("u")] and model.decode(ids) == "user\né the\nassistant\n"
    assert np.allclose(model.logits(ids), logits(ids), atol=1e-3)
    length, waits = len(ids), model.stats().waits
    for _ in range(6):
        ids.append(int(logits(ids)[-1].argmax()))
    pieces = model.generate([{"role": "user", "content": "é the"}], max_tokens=6, stop_at_end=False)
    assert "".join(pieces) == model.decode(ids[length:])
    assert model.stats().waits - waits <= 6
    # One each for the logits, the prompt, a token, and a cache's copy. None asks about the mask.
    assert place == "reference" or model.stats().plans <= 4


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        ("genai_config.json", "model.onnx", "../model.onnx", "outside"),
        ("genai_config.json", "head_size", "other", "head_size"),
        ("genai_config.json", "{", "[", "genai_config.json is damaged"),
        ("tokenizer.json", "BPE", "Unheard", "damaged"),
        ("tokenizer.json", "{", "[", "tokenizer.json is damaged"),
    ],
)
def test_a_damaged_folder(folder, name, old, new, cause):
    (folder / name).write_text((folder / name).read_text().replace(old, new))
    with pytest.raises(tw.ModelError, match=cause):
        tw.LanguageModel(folder, device="reference")


@pytest.mark.skipif(os.name == "nt", reason="Windows does not let a mapped file be cut")
def test_weights_that_change_after_loading(folder):
    model, path = tw.LanguageModel(folder, device="reference"), folder / "weights"
    before, data = model.logits([4]), path.read_bytes()
    path.unlink()
    path.write_bytes(data[::-1])
    assert np.array_equal(model.logits([4]), before), "a new file leaves the mapped one alone"
    path.write_bytes(data)
    model = tw.LanguageModel(folder, device="reference")
    os.truncate(path, 0)
    with pytest.raises(tw.ModelError, match="weights has changed"):
        model.logits([4])
    with pytest.raises(tw.ModelError, match="do not fill"):
        tw.LanguageModel(folder, device="reference")


@pytest.mark.parametrize("is_packed", [False, True])
def test_a_prompt_multiplies_only_its_last_row(is_packed):
    random = np.random.default_rng(0)
    codes, rows = random.integers(0, 16, (96, 32), "u1"), random.random((1, 5, 32), "f4")
    head = g.block_quantized(g.constant(codes), g.constant(np.ones((96, 1))), bits=4, block=32)
    x = placeholder(Form(rows.shape, rows.dtype))
    last = _last_row(g.matmul(x, g.transpose(head if is_packed else g.constant(codes, "f4"))) + 1)
    assert max(y.size for y in ancestry([last]) if not y.is_constant) < 5 * 96
    assert np.allclose(evaluate([last], {x: rows})[0], rows[0, -1:] @ codes.T + 1)

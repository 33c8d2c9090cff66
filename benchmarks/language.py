"""Q4_0 language models with random weights, in fp16, beside llama.cpp on the same card.

`--llama` names the folder with `llama-bench` and `llama-debug`, of a build with `GGML_VULKAN`.
"""

import json
import re
import statistics
import subprocess
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
from harness import Row, check, empty_cache, median_seconds

import tilework as tw

_PEER = "llama.cpp on Vulkan"
# Those of `llama-bench`'s default tests.
_PROMPT, _ANSWER = 512, 128
# llama.cpp rounds activations to eight bits, or sums in halves.
_TOLERANCE = 5e-2
_BLOCK, _HEAD, _BYTES = 32, 64, 256


class Shape(NamedTuple):
    layers: int
    width: int
    inner: int
    shared_heads: int
    vocabulary: int


SHAPES = {
    "SmolLM2-135M": Shape(30, 576, 1536, 3, 49152),
    "Llama-3.2-1B": Shape(16, 2048, 8192, 8, 128256),
}


def language(options):
    if options.llama is None:
        raise SystemExit("this part needs --llama")
    for name, shape in SHAPES.items():
        if options.only in name:
            with tempfile.TemporaryDirectory() as folder, empty_cache():
                path = write_model(Path(folder) / "model.gguf", shape)
                with tw.LanguageModel(path, precision="fp16") as model:
                    options.device = model.device
                    yield from _rows(name, model, path, options.llama)


def _rows(name, model, path, programs):
    _check(model, path, programs)
    theirs, rng = _peer_rates(path, programs), np.random.default_rng(0)

    def answer(length, count):
        """The moment of each token. A new prompt finds nothing of itself in the cache."""
        prompt = rng.integers(_BYTES, 10 * _BYTES, length).tolist()
        return [
            time.perf_counter() for _ in model.generate(prompt, max_tokens=count, stop_at_end=False)
        ]

    for case, count, run, target in (
        ("one token at a time", _ANSWER, lambda: answer(1, _ANSWER), 1.2),
        (f"a prompt of {_PROMPT}", _PROMPT, lambda: answer(_PROMPT, 1), 1.0),
    ):
        run()
        ours, peer = count / median_seconds(run, at_least=1), theirs[count]
        yield Row(f"{name}, {case}", "tokens/s", ours, _PEER, peer, ours / peer, target)

    def rate_at(position):
        return statistics.median(_later_rate(answer(position - 18, 49)) for _ in range(7))

    late, early = rate_at(2000), rate_at(20)
    case, target = f"{name}, at position 2,000", 0.8 if name == "Llama-3.2-1B" else None
    yield Row(case, "tokens/s", late, "itself at position 20", early, late / early, target)


def _later_rate(moments):
    """Tokens come in bursts. Those of the first few include the prompt, and the cache's copy."""
    gaps = np.diff(moments)
    last = next(i for i in range(8, len(gaps)) if gaps[i] > gaps[8:].mean() / 2)
    return len(gaps[last:]) / gaps[last:].sum()


def _check(model, path, programs):
    """Both sides' logits agree, and each token that is generated is about the best by them."""
    text = ("The quick brown fox jumps over the lazy dog. " * 12)[:_PROMPT]
    ids = model.encode(text)
    logits = model.logits(ids)[-1]
    for at_once in (_PROMPT, 1):
        arguments = ["-p", text, "-ub", at_once, "-c", 2 * _PROMPT, "-ngl", 99, "--save-logits"]
        _output(programs / "llama-debug", path, *arguments, "--logits-output-dir", path.parent)
        saved = path.with_name(f"llamacpp-{path.stem}.bin")
        check(logits, np.fromfile(saved, np.float32), _TOLERANCE)
    for prompt in (ids[:1], ids, ids * 4):
        pieces = model.generate(prompt, max_tokens=80, stop_at_end=False)
        tokens = [int(re.fullmatch(r"\[(\d+)\]", piece)[1]) for piece in pieces]
        rows = model.logits(prompt + tokens[:-1])[-len(tokens) :]
        behind = rows.max(1) - rows[range(len(tokens)), tokens]
        assert behind.max() <= _TOLERANCE * rows.std(), "a token is not the likeliest"


def _peer_rates(path, programs):
    """By the number of tokens. The better of its two kinds of attention counts."""
    arguments = ["-p", _PROMPT, "-n", _ANSWER, "-fa", "on,off", "-ngl", 99, "-o", "json"]
    rates = {}
    for test in json.loads(_output(programs / "llama-bench", path, *arguments)):
        assert "Vulkan" in test["backends"] and test["gpu_info"], "it found no GPU on Vulkan"
        count = test["n_prompt"] + test["n_gen"]
        rates[count] = max(rates.get(count, 0), statistics.median(test["samples_ts"]))
    return rates


def _output(program, model, *arguments):
    done = subprocess.run([program, "-m", model, *map(str, arguments)], capture_output=True)
    assert not done.returncode, done.stderr.decode(errors="replace")[-2000:]
    return done.stdout


def write_model(path, shape):
    """Each token spells its own id. Bytes come first, and score too little ever to be drawn."""
    writer, rng = gguf.GGUFWriter(path, "llama"), np.random.default_rng(0)
    writer.add_block_count(shape.layers)
    writer.add_context_length(8192)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.inner)
    writer.add_head_count(shape.width // _HEAD)
    writer.add_head_count_kv(shape.shared_heads)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_rope_freq_base(1e5)
    others = iter(range(_BYTES, 2 * _BYTES))
    is_shown = [32 < x < 127 or (x > 160 and x != 173) for x in range(_BYTES)]
    tokens = [chr(x if is_shown[x] else next(others)) for x in range(_BYTES)]
    tokens += [f"[{i}]" for i in range(_BYTES, shape.vocabulary)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list([*tokens[:1], "@@", *tokens[2:]])
    writer.add_token_merges(["@ @"])
    writer.add_token_types([gguf.TokenType.NORMAL] * shape.vocabulary)
    writer.add_add_bos_token(False)

    def matrix(name, rows, depth, faint=0):
        blocks = rng.integers(0, _BYTES, (rows, depth // _BLOCK, 2 + _BLOCK // 2), np.uint8)
        scales = rng.choice([-0.2, 0.2], blocks.shape[:2]) / np.sqrt(depth)
        scales[:faint] /= 4
        blocks.view(np.float16)[..., 0] = scales
        kind = gguf.GGMLQuantizationType.Q4_0
        writer.add_tensor(f"{name}.weight", blocks.reshape(rows, -1), raw_dtype=kind)

    def gains(name):
        writer.add_tensor(f"{name}.weight", rng.normal(1, 0.1, shape.width).astype(np.float32))

    width, inner, shared = shape.width, shape.inner, shape.shared_heads * _HEAD
    matrix("token_embd", shape.vocabulary, width, _BYTES)
    gains("output_norm")
    for block in (f"blk.{number}" for number in range(shape.layers)):
        for name, rows in (("q", width), ("k", shared), ("v", shared), ("output", width)):
            matrix(f"{block}.attn_{name}", rows, width)
        for name, size in (
            ("gate", (inner, width)),
            ("up", (inner, width)),
            ("down", (width, inner)),
        ):
            matrix(f"{block}.ffn_{name}", *size)
        gains(f"{block}.attn_norm")
        gains(f"{block}.ffn_norm")
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path

"""Tiny random GGUF files, and their forward pass in float64, as Transformers defines it."""

import json
import math
import shutil
from dataclasses import dataclass, field

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Type
from gguf import TokenType

from support.commands import execute

HEADS, SHARED, CONTEXT, BASE, EPSILON = 4, 2, 256, 500.0, 1e-5
TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = (
    "  Café naïve e\u0301 Ångström ÉTÉ, 🙂👩‍👩‍👧 日本語!   "
    "It's WE'LL camelCase 1234567 3.14 ½²٣\t\ttabs \n"
    "\r\n  a/b!/\n$x+=y<|im_end|>  <s>next</s>         gap\u00a0\u2003 'sup 12  34   "
)
#: Where the halves lie in a block, and what makes weights of about 1 from random codes.
K_SCALES = {Type.Q4_K: {0: 4e-3, 2: 3e-2}, Type.Q5_K: {0: 2e-3, 2: 3e-2}, Type.Q6_K: {208: 7e-4}}


def byte_level(merges=("Ġ t", "h e", "Ġt he", "Ġ Ġ", "1 2"), pre="gpt-2"):
    """Token `3 + b` is the byte `b`."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = iter(range(256, 512))
    tokens = [chr(byte if byte in printable else next(others)) for byte in range(256)]
    tokens = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *tokens]
    tokens += dict.fromkeys(pair.replace(" ", "") for pair in merges)
    kinds = [TokenType.CONTROL] * 3 + [TokenType.NORMAL] * (len(tokens) - 3)
    keys = {"model": "gpt2", "pre": pre, "tokens": tokens, "merges": list(merges)}
    keys |= {"token_type": list(map(int, kinds)), "bos_token_id": 1, "eos_token_id": 2}
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def sentencepiece(scores):
    tokens = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores]
    kinds = [2, 3, 3] + [6] * 256 + [1] * len(scores)
    keys = {"model": "llama", "tokens": tokens, "token_type": kinds}
    keys["scores"] = [0.0] * 259 + [float(x) for x in scores.values()]
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def ids_by_llama_cpp(path, text, folder):
    program = shutil.which("llama-tokenize") or pytest.skip("llama.cpp is not installed")
    (folder / "text").write_bytes(text.encode())
    options = "--ids", "--no-escape", "--log-disable", "-f", folder / "text"
    return json.loads(execute(program, "-m", path, *options).out)


def write_gguf(path, architecture, metadata, tensors):
    """`tensors` has each one's type and stored array. Metadata of `None` are left out."""
    writer = gguf.GGUFWriter(path, architecture)
    adders = {str: "string", int: "uint32", float: "float32", bool: "bool", list: "array"}
    for key, value in metadata.items():
        if value is not None:
            getattr(writer, f"add_{adders[type(value)]}")(key, value)
    for name, (kind, data) in tensors.items():
        writer.add_tensor(name, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


@dataclass
class Tiny:
    architecture: str = "llama"
    kind: str = "F32"
    #: The types of other tensors, by a part of their names.
    kinds: dict = field(default_factory=dict)
    rope: dict = field(default_factory=dict)
    has_divisors: bool = False
    is_tied: bool = False
    layers: int = 2
    vocabulary: dict = field(default_factory=byte_level)

    def __post_init__(self):
        self._random = np.random.default_rng(0)
        width = 256 if any("_K" in x for x in (self.kind, *self.kinds.values())) else 64
        self.depth = depth = 32 if self.architecture == "qwen3" and width == 64 else width // HEADS
        inner, count = 2 * width, len(self.vocabulary["tokenizer.ggml.tokens"])
        keys = {
            **{"block_count": self.layers, "context_length": CONTEXT, "embedding_length": width},
            **{"feed_forward_length": inner, "attention.head_count": HEADS},
            **{"attention.head_count_kv": SHARED, "attention.layer_norm_rms_epsilon": EPSILON},
            **{"attention.key_length": depth, "attention.value_length": depth},
            **{f"rope.{key}": x for key, x in ({"freq_base": BASE} | self.rope).items()},
        }
        self.metadata = {f"{self.architecture}.{key}": x for key, x in keys.items()}
        self.metadata |= self.vocabulary | {"tokenizer.chat_template": TEMPLATE}
        self.tensors = {}
        for name in ["token_embd"] if self.is_tied else ["token_embd", "output"]:
            self._matrix(name, count, width)
        self._vector("output_norm.weight", width, 1)
        if self.has_divisors:
            self.tensors["rope_freqs.weight"] = Type.F32, np.linspace(1, 8, depth // 2, dtype="f4")
        for block in (f"blk.{number}" for number in range(self.layers)):
            for name, heads in {"q": HEADS, "k": SHARED, "v": SHARED}.items():
                self._matrix(f"{block}.attn_{name}", heads * depth, width)
                if self.architecture == "qwen2":
                    self._vector(f"{block}.attn_{name}.bias", heads * depth, 0)
                if self.architecture == "qwen3" and name != "v":
                    self._vector(f"{block}.attn_{name}_norm.weight", depth, 1)
            self._matrix(f"{block}.attn_output", width, HEADS * depth)
            self._matrix(f"{block}.ffn_gate", inner, width)
            self._matrix(f"{block}.ffn_up", inner, width)
            self._matrix(f"{block}.ffn_down", width, inner)
            self._vector(f"{block}.attn_norm.weight", width, 1)
            self._vector(f"{block}.ffn_norm.weight", width, 1)

    def save(self, folder):
        return write_gguf(folder / "tiny.gguf", self.architecture, self.metadata, self.tensors)

    def logits(self, ids):
        w = {x: gguf.dequantize(y, kind).astype("f8") for x, (kind, y) in self.tensors.items()}

        def dense(x, name):
            return x @ w[f"{name}.weight"].T + w.get(f"{name}.bias", 0)

        def norm(x, name):
            return x / np.sqrt((x * x).mean(-1, keepdims=True) + EPSILON) * w[f"{name}.weight"]

        x, count = w["token_embd.weight"][ids], len(ids)
        turns = self._turns(count, w.get("rope_freqs.weight", 1))
        for block in (f"blk.{number}" for number in range(self.layers)):
            y = norm(x, f"{block}.attn_norm")
            q, k, v = (dense(y, f"{block}.attn_{n}").reshape(count, -1, self.depth) for n in "qkv")
            if self.architecture == "qwen3":
                q, k = norm(q, f"{block}.attn_q_norm"), norm(k, f"{block}.attn_k_norm")
            q, k = (self._complex(y) * turns[:, None] for y in (q, k))
            k, v = (np.repeat(y, HEADS // SHARED, 1) for y in (k, v))
            scores = np.einsum("qhd,khd->hqk", q, k.conj()).real / math.sqrt(self.depth)
            shares = np.tril(np.exp(scores - scores.max(-1, keepdims=True)))
            mixed = np.einsum("hqk,khd->qhd", shares / shares.sum(-1, keepdims=True), v)
            x = x + dense(mixed.reshape(count, -1), f"{block}.attn_output")
            y = norm(x, f"{block}.ffn_norm")
            gate, up = dense(y, f"{block}.ffn_gate"), dense(y, f"{block}.ffn_up")
            x = x + dense(gate / (1 + np.exp(-gate)) * up, f"{block}.ffn_down")
        return dense(norm(x, "output_norm"), "token_embd" if self.is_tied else "output")

    def greedy(self, ids, count):
        ids = list(ids)
        for _ in range(count):
            ids.append(int(self.logits(ids)[-1].argmax()))
        return ids[len(ids) - count :]

    def _complex(self, x):
        real, imaginary = (
            (x[..., ::2], x[..., 1::2]) if self.architecture == "llama" else np.split(x, 2, -1)
        )
        return real + 1j * imaginary

    def _turns(self, count, divisors):
        frequencies = 1 / BASE ** (np.arange(0, self.depth, 2) / self.depth) / divisors
        factor, gain = self.rope.get("scaling.factor", 1), 1
        slowed = frequencies / factor
        if self.rope.get("scaling.type") == "yarn":
            trained = self.rope["scaling.original_context_length"]
            low, high = (
                self.depth * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(BASE))
                for turns in (32, 1)
            )
            ends = max(math.floor(low), 0), min(math.ceil(high), self.depth - 1)
            kept = np.interp(np.arange(self.depth // 2), ends, (1, 0))
            slowed, gain = slowed * (1 - kept) + frequencies * kept, 0.1 * math.log(factor) + 1
        return gain * np.exp(1j * np.outer(np.arange(count), slowed))

    def _vector(self, name, size, centre):
        self.tensors[name] = Type.F32, self._random.normal(centre, 0.2, size).astype("f4")

    def _matrix(self, name, rows, depth):
        kind = Type[next((x for part, x in self.kinds.items() if part in name), self.kind)]
        if kind in K_SCALES:
            # The package cannot quantize to these, so the codes are drawn instead.
            size = gguf.GGML_QUANT_SIZES[kind][1]
            data = self._random.integers(0, 256, (rows * depth // 256, size), np.uint8)
            for start, scale in K_SCALES[kind].items():
                spread = self._random.uniform(0.5, 1, len(data))
                data.view("f2")[:, start // 2] = spread * scale / math.sqrt(depth)
            data = data.reshape(rows, -1)
        else:
            data = self._random.normal(0, depth**-0.5, (rows, depth)).astype("f4")
            data = gguf.quantize(data, kind)
        self.tensors[f"{name}.weight"] = kind, data

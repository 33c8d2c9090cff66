"""The decoders that a GGUF file may name. They are one transformer, with a few differences."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.symbols import same
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.build.activation import silu
from tilework.graph.build.movement import repeated_heads
from tilework.graph.value import Value
from tilework.importers.contents import Contents
from tilework.importers.gguf.reader import GGUFFile
from tilework.importers.gguf.rotary import Rotary, read_frequencies
from tilework.importers.gguf.weights import Weights, check_tensors, floats_of


class Architecture(NamedTuple):
    #: Whether rotary embedding pairs neighbouring channels, rather than a head's two halves.
    is_interleaved: bool = False
    norms_heads: bool = False


ARCHITECTURES = {
    "llama": Architecture(is_interleaved=True),
    "qwen2": Architecture(),
    "qwen3": Architecture(norms_heads=True),
}


class Transformer:
    """A layer's cache is `[1, head, token, depth]`: the heads of keys, then those of values."""

    def __init__(self, file: GGUFFile) -> None:
        name = file.get("general.architecture", str)
        if name not in ARCHITECTURES:
            known = ", ".join(ARCHITECTURES)
            raise UnsupportedError(f"the architecture {name[:80]!r} (supported: {known})")
        if experts := file.get(f"{name}.expert_count", int, 0):
            raise UnsupportedError(f"the architecture {name!r} with a mixture of {experts} experts")
        self._file, self._kind = file, ARCHITECTURES[name]
        self.layers, self.context, self._width, self._inner, self._heads = (
            file.positive(f"{name}.{key}", int)
            for key in (
                *("block_count", "context_length", "embedding_length"),
                *("feed_forward_length", "attention.head_count"),
            )
        )
        key = f"{name}.attention"
        self._shared = file.positive(f"{key}.head_count_kv", int, self._heads)
        self._depth = file.positive(f"{key}.key_length", int, self._width // self._heads)
        self._epsilon = file.positive(f"{key}.layer_norm_rms_epsilon", float)
        if file.get(f"{key}.value_length", int, self._depth) != self._depth:
            raise UnsupportedError("keys and values of different lengths")
        if self._heads % self._shared:
            raise ModelError(f"{self._heads} heads cannot share {self._shared} heads of keys")
        table = file.tensors.get("token_embd.weight")
        self.vocabulary = table.shape[0] if table else 0
        check_tensors(file, self._tensors())
        divisors = file.tensors.get("rope_freqs.weight")
        frequencies, gain = read_frequencies(
            file, name, self._depth, divisors and floats_of(divisors)
        )
        self.rotary = Rotary(frequencies, gain, axis=-1 if self._kind.is_interleaved else -2)
        self.empty_cache = (1, 2 * self._shared, 0, self._depth)
        self.contents = Contents(file.data)
        self._weights = Weights(file, self.contents)

    def forward(
        self, ids: Value, caches: Sequence[Value], only_last: bool
    ) -> tuple[Value, list[Value]]:
        """The logits of `[1, token]` ids, which are in range, and the caches with those added."""
        weights, count, past = self._weights, ids.shape[1], caches[0].shape[2]
        with g.layer("token_embd"):
            x = weights.rows("token_embd", ids)
        with g.layer("rope"):
            turns = self.rotary.turns(past, count)
        seen = None
        if not same(count, 1):
            seen = g.iota(past + count) <= g.reshape(g.iota(count, past), (count, 1))
        grown = []
        for number, cache in enumerate(caches):
            block = f"blk.{number}"
            mixed, cache = self._attention(block, x, turns, cache, seen)
            grown.append(cache)
            with g.layer(f"{block}.attn_output"):
                x = x + weights.dense(mixed, f"{block}.attn_output")
            x = self._feed_forward(block, x)
        x = self._norm("output_norm", g.slice_axis(x, 1, count - 1, count) if only_last else x)
        with g.layer("output"):
            if "output.weight" in self._file.tensors:
                return weights.dense(x, "output"), grown
            return weights.scores(x, "token_embd"), grown

    def _attention(
        self, block: str, x: Value, turns: Value, cache: Value, seen: Value | None
    ) -> tuple[Value, Value]:
        count, heads, shared, depth = x.shape[1], self._heads, self._shared, self._depth
        x = self._norm(f"{block}.attn_norm", x)
        with g.layer(f"{block}.attn_qkv"):
            parts = self._weights.products(x, *(f"{block}.attn_{part}" for part in "qkv"))
        # Queries and keys stay together, so that one step normalises them and one turns them.
        turned = (heads + shared) * depth
        qk, v = (
            g.reshape(_columns(parts, first, size), (1, count, -1, depth))
            for first, size in ((0, turned), (turned, shared * depth))
        )
        if self._kind.norms_heads:
            gains = [self._weights.vector(f"{block}.attn_{part}_norm.weight") for part in "qk"]
            by_head = map(g.broadcast_to, gains, [(heads, depth), (shared, depth)])
            qk = self._norm(f"{block}.attn_qk_norm", qk, g.concat(list(by_head), 0))
        with g.layer(f"{block}.attn"):
            q, k, v = (g.move_axis(y, 2, 1) for y in (*self._rotated(qk, turns), v))
            cache = g.concat([cache, g.convert(g.concat([k, v], 1), cache.dtype)], 2)
            keys, values = (
                g.widen(repeated_heads(g.slice_axis(cache, 1, first, first + shared), heads))
                for first in (0, shared)
            )
            scores = g.matmul(q, g.move_axis(keys, -1, -2)) * depth**-0.5
            if seen is not None:
                scores = g.where(seen, scores, -math.inf)
            mixed = g.move_axis(g.matmul(g.softmax(scores), values), 1, 2)
            return g.reshape(mixed, (1, count, heads * depth)), cache

    def _feed_forward(self, block: str, x: Value) -> Value:
        normed = self._norm(f"{block}.ffn_norm", x)
        with g.layer(f"{block}.ffn_gate"):
            gate = silu(self._weights.dense(normed, f"{block}.ffn_gate"))
        with g.layer(f"{block}.ffn_up"):
            gated = gate * self._weights.dense(normed, f"{block}.ffn_up")
        with g.layer(f"{block}.ffn_down"):
            return x + self._weights.dense(gated, f"{block}.ffn_down")

    def _norm(self, name: str, x: Value, gains: Value | None = None) -> Value:
        with g.layer(name):
            size = g.elementwise("sqrt", g.mean(x * x, -1, keepdims=True) + self._epsilon)
            return x / size * (self._weights.vector(f"{name}.weight") if gains is None else gains)

    def _rotated(self, qk: Value, turns: Value) -> list[Value]:
        """The queries and the keys, as `[1, token, head, depth]`."""
        count, pair = qk.shape[1], turns.shape[2:]
        cos, sin = (g.slice_axis(turns, 1, i, i + 1) for i in (0, 1))
        pairs = g.reshape(qk, (*qk.shape[:3], *pair))
        turned = pairs * cos + g.slice_axis(pairs, self.rotary.axis, None, None, -1) * sin
        return [
            g.reshape(g.slice_axis(turned, 2, *span), (1, count, -1, self._depth))
            for span in ((0, self._heads), (self._heads, None))
        ]

    def _tensors(self) -> Iterator[tuple[str, Shape, bool]]:
        """The name and shape of each, and whether a file must have it."""
        width, inner, depth = self._width, self._inner, self._depth
        queries, keys = self._heads * depth, self._shared * depth
        yield "token_embd.weight", (self.vocabulary, width), True
        yield "output.weight", (self.vocabulary, width), False
        yield "output_norm.weight", (width,), True
        yield "rope_freqs.weight", (depth // 2,), False
        norms = {"attn_norm": width, "ffn_norm": width}
        if self._kind.norms_heads:
            norms |= {"attn_q_norm": depth, "attn_k_norm": depth}
        matrices = {
            **{"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)},
            **{"attn_output": (width, queries), "ffn_down": (width, inner)},
            **{"ffn_gate": (inner, width), "ffn_up": (inner, width)},
        }
        for number in range(self.layers):
            for name, size in norms.items():
                yield f"blk.{number}.{name}.weight", (size,), True
            for name, shape in matrices.items():
                yield f"blk.{number}.{name}.weight", shape, True
                yield f"blk.{number}.{name}.bias", shape[:1], False


def _columns(parts: Sequence[Value], first: int, count: int) -> Value:
    """Some of the columns that the parts have side by side."""
    found = []
    for part in parts:
        found.append(g.slice_axis(part, -1, max(first, 0), max(first + count, 0)))
        first -= part.shape[-1]
    return g.concat(found, -1)

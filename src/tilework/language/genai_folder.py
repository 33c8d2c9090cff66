"""A language model from a folder that ONNX Runtime GenAI's model builder has written."""

import json
import math
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import tokenizers

from tilework.api.stored import OpenFile
from tilework.core.errors import Error, ModelError, UnsupportedError
from tilework.core.symbols import same
from tilework.core.types import INT32
from tilework.graph import build as g
from tilework.graph.blueprint import Blueprint
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, apply
from tilework.importers import ModelFile
from tilework.importers.limits import INCONSISTENCIES, MAX_LAYERS, check_limit
from tilework.language.chat import ChatTemplate
from tilework.language.network import TOKEN_AXIS, Network, Readers
from tilework.language.tokenizer import Tokenizer, byte_level_bytes, sentencepiece_bytes
from tilework.ops.base import Require
from tilework.ops.blocks import BlockMatMul
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Reshape

T = TypeVar("T")


class _Names(NamedTuple):
    """What the ONNX file calls its inputs and outputs."""

    ids: str
    mask: str
    places: str
    logits: str
    pasts: tuple[str, ...]
    presents: tuple[str, ...]


def open_folder(folder: Path) -> Readers:
    return partial(_read, _network, folder), partial(_read, _tokenizer, folder)


def _read(part: Callable[[Path, Any], T], folder: Path) -> T:
    try:
        return part(folder, json.loads(_text(folder / "genai_config.json"))["model"])
    except Error:
        raise
    except OSError as error:
        raise ModelError(f"cannot read {folder}: {error.strerror}") from None
    except (*INCONSISTENCIES, RecursionError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else error
        raise ModelError(f"the settings in {folder} are damaged: {cause}") from None


def _text(path: Path) -> str:
    if not path.is_file():
        raise ModelError(f"{path.parent} has no {path.name}, as ONNX Runtime GenAI's folders do")
    try:
        return path.read_text("utf-8")
    except OSError as error:
        raise ModelError(f"cannot read {path}: {error.strerror}") from None


def _network(folder: Path, config: Any) -> Network:
    decoder = config["decoder"]
    if others := [x for x in ("encoder", "vision", "speech", "embedding") if x in config]:
        raise UnsupportedError(f"a model with the further part {others[0]!r}")
    if Path(name := decoder["filename"]).name != name:
        raise ModelError(f"the decoder {name!r} is outside the model's folder")
    names, file = _names(decoder), OpenFile(ModelFile.read(folder / name), None)
    specs, outputs = file.blueprint.inputs, file.blueprint.outputs
    if others := [x for x in specs if x not in (names.ids, names.mask, names.places, *names.pasts)]:
        raise UnsupportedError(f"a decoder with the input {others[0]!r}")
    shape = (1, decoder["num_key_value_heads"], 0, decoder["head_size"])
    _, tokens, vocabulary = outputs[names.logits].shape
    if missing := [x for x in (names.ids, *names.presents) if x not in specs | outputs]:
        raise KeyError(missing[0])
    if (context := int(config["context_length"])) < 1:
        raise ValueError(f"context_length is {context}")
    if storage := file.storage():
        entries = storage.entries.under("language", *names)
        storage = storage._replace(entries=entries, inputs=math.inf)
    return Network(
        partial(_forward, file.blueprint, names),
        empty_caches=[np.empty(shape, specs[name].dtype) for name in names.pasts],
        vocabulary=vocabulary if isinstance(vocabulary, int) else int(config["vocab_size"]),
        context=context,
        storage=storage,
        is_bounded=True,
        scores_all=tokens != 1,
    )


def _names(decoder: Any) -> _Names:
    given, layers = decoder["inputs"] | decoder["outputs"], decoder["num_hidden_layers"]
    check_limit(layers, MAX_LAYERS, "layers")
    if layers < 1:
        raise ValueError(f"num_hidden_layers is {layers}")
    pasts, presents = (
        tuple(
            given[f"{time}_{part}_names"].replace("%d", str(layer))
            for layer in range(layers)
            for part in ("key", "value")
        )
        for time in ("past", "present")
    )
    usual = ("input_ids", "attention_mask", "position_ids", "logits")
    ids, mask, places, logits = (given.get(name, name) for name in usual)
    return _Names(ids, mask, places, logits, pasts, presents)


def _forward(
    blueprint: Blueprint, names: _Names, ids: Value, caches: Sequence[Value], only_last: bool
) -> tuple[Value, list[Value]]:
    past, count = caches[0].shape[TOKEN_AXIS], ids.shape[1]
    inputs = {names.ids: ids, **dict(zip(names.pasts, caches, strict=True))}
    # These follow from sizes, so what the file derives from them is no question at each step.
    inputs[names.mask] = g.full((1, past + count), 1, INT32)
    inputs[names.places] = g.reshape(g.iota(count, past), (1, count))
    made = blueprint.trace({x: g.convert(inputs[x], y.dtype) for x, y in blueprint.inputs.items()})
    logits = _last_row(made[names.logits]) if only_last else made[names.logits]
    graph = Graph((ids, *caches), (logits, *map(made.get, names.presents)))  # type: ignore[arg-type]
    # The caller has checked the ids and the positions, and a check on the device costs a wait.
    logits, *grown = rewrite(graph, lambda _, sources: sources[0], Require).outputs
    return logits, grown


def _last_row(x: Value) -> Value:
    """Of all rows of `x`, as `[1, column]`. The product that made them computes no other."""
    rows = g.reshape(x, (-1, x.shape[-1]))
    source, *others = x.inputs or (x,)
    if not same(rows.shape[0], 1) and all(other.is_constant for other in others):
        with g.layer(*x.layers):
            if isinstance(x.op, MatMul | BlockMatMul) and others[0].ndim == 2:
                return apply(x.op, _sliced(source), *others)
            if isinstance(x.op, Reshape) and same(source.shape[-1:], x.shape[-1:]):
                return _last_row(source)
            is_by_column = same(source.shape, x.shape) and all(y.ndim < 2 for y in others)
            if isinstance(x.op, Pointwise) and is_by_column:
                return apply(x.op, _last_row(source), *others)
    return _sliced(x)


def _sliced(x: Value) -> Value:
    rows = g.reshape(x, (-1, x.shape[-1]))
    return g.slice_axis(rows, 0, rows.shape[0] - 1, rows.shape[0])


def _tokenizer(folder: Path, config: Any) -> Tokenizer:
    tokenizer = tokenizers.Tokenizer.from_str(_text(folder / "tokenizer.json"))
    compiled = tokenizer.compile()
    added = compiled.added_tokens
    decoding = tokenizer.decoder.__getstate__() if tokenizer.decoder else b""
    is_byte_level = b'"ByteLevel"' in decoding
    if not (is_byte_level or b'"ByteFallback"' in decoding or b'"Metaspace"' in decoding):
        raise UnsupportedError("a tokenizer that is neither byte-level nor SentencePiece's")
    plain = byte_level_bytes if is_byte_level else sentencepiece_bytes

    def spell(number: int) -> bytes:
        if token := added.get(number):
            return b"" if token.special else token.content.encode()
        return plain(compiled.id_to_token(number) or "")

    def split(text: str) -> list[int]:
        return compiled.encode(text, add_special_tokens=False, padding=None, truncation=None).ids

    marked = compiled.encode("a", padding=None, truncation=None).ids
    first = () if marked[:1] == split("a")[:1] else (marked[0],)
    ends = frozenset(np.ravel(config["eos_token_id"]).tolist())
    adds_space = b"".join(map(spell, split("a"))) == b" a"
    return Tokenizer(split, spell, first, ends, adds_space, _template(folder))


def _template(folder: Path) -> ChatTemplate | None:
    path, own = folder / "tokenizer_config.json", folder / "chat_template.jinja"
    settings = json.loads(_text(path)) if path.exists() else {}
    source = _text(own) if own.exists() else settings.get("chat_template")
    if isinstance(source, list):
        source = {x["name"]: x["template"] for x in source}.get("default")
    tokens = {name: settings.get(name) or "" for name in ("bos_token", "eos_token")}
    names = {name: x["content"] if isinstance(x, dict) else x for name, x in tokens.items()}
    return ChatTemplate(str(source), names) if source else None

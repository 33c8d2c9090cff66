"""The network in a folder that ONNX Runtime GenAI's model builder has written."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.symbols import same
from tilework.core.types import INT32
from tilework.graph import build as g
from tilework.graph.blueprint import Blueprint
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, apply
from tilework.importers import ModelFile
from tilework.importers.limits import MAX_LAYERS, check_limit
from tilework.importers.stored import OpenFile
from tilework.language.network import TOKEN_AXIS, Network
from tilework.ops.base import Require
from tilework.ops.blocks import BlockMatMul
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Reshape


class _Names(NamedTuple):
    """What the ONNX file calls its inputs and outputs."""

    ids: str
    mask: str
    places: str
    logits: str
    pasts: tuple[str, ...]
    presents: tuple[str, ...]


def read_network(folder: Path, config: Any) -> Network:
    decoder = config["decoder"]
    if others := [x for x in ("encoder", "vision", "speech", "embedding") if x in config]:
        raise UnsupportedError(f"a model with the further part {others[0]!r}")
    if Path(name := decoder["filename"]).name != name:
        raise ModelError(f"the decoder {name!r} is outside the model's folder")
    names, file = _names(decoder), OpenFile(ModelFile.read(folder / name), None, maps=True)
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
        check=file.contents.check_unchanged,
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

"""A file's tensors as a graph's constants. Each is a recipe on the file's own bytes."""

from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import FLOAT16, FLOAT32, UINT32, Array, Shape
from tilework.graph import build as g
from tilework.graph.build.blocks import block_rows
from tilework.graph.value import Value, at_run_time
from tilework.importers.contents import Contents
from tilework.importers.gguf.layouts import LAYOUTS, Blocks
from tilework.importers.gguf.reader import GGUFFile, Stored
from tilework.importers.gguf.tables import GGML_QUANT_SIZES, GGMLQuantizationType
from tilework.importers.limits import check_shape
from tilework.ops.elementwise import Convert

_FLOATS = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# As halves, weights with such a peak are off by 2**-19 of it at most.
_LEAST_PEAK, _LARGEST_PEAK = 2.0**-6, 2.0**16


def check_tensors(file: GGUFFile, expected: Iterable[tuple[str, Shape, bool]]) -> None:
    """`expected` has the name and shape of each tensor, and whether the file must have it."""
    others = dict(file.tensors)
    for name, shape, is_needed in expected:
        if (stored := others.pop(name, None)) and stored.shape != shape:
            raise ModelError(f"{name} has the shape {list(stored.shape)}, and not {list(shape)}")
        if is_needed and not stored:
            raise ModelError(f"{file.name} lacks the tensor {name}")
    if others:
        raise UnsupportedError(f"the tensor {next(iter(others))[:80]!r} in this architecture")
    refused: dict[str, str] = {}
    for name, (kind, shape, _) in file.tensors.items():
        check_shape(shape)
        if kind not in _FLOATS and (kind not in LAYOUTS or len(shape) != 2):
            refused.setdefault(kind, name)
    if refused:
        kinds = ", ".join(f"{kind} (as in {name})" for kind, name in refused.items())
        raise UnsupportedError(f"tensors of the type {kinds}")


def floats_of(stored: Stored) -> Array:
    return g.known(_widened(g.constant(_elements(stored))))


class Weights:
    def __init__(self, file: GGUFFile, contents: Contents) -> None:
        self._tensors, self._contents = file.tensors, contents
        self._peaks: dict[str, float] = {}

    def vector(self, name: str) -> Value:
        return _widened(self._contents.constant(_elements(self._tensors[name])))

    def rows(self, name: str, ids: Value) -> Value:
        table = self._matrix([name])
        return g.widen((block_rows if g.is_block_quantized(table) else g.take_clamped)(table, ids))

    def scores(self, x: Value, name: str) -> Value:
        """A dense layer whose weights are those of `rows`, and stay one copy for both."""
        table = self._matrix([name])
        if g.is_block_quantized(table):
            return self.dense(x, name)
        return g.move_axis(g.matmul(_for_product(table), g.move_axis(x, -1, -2)), -1, -2)

    def dense(self, x: Value, name: str) -> Value:
        return self.products(x, name)[0]

    def products(self, x: Value, *names: str) -> list[Value]:
        """Dense layers side by side. Neighbours whose weights have one type are one product."""
        results = []
        for _, neighbours in groupby(names, lambda name: self._stored(name).kind):
            group = list(neighbours)
            sizes = [self._stored(name).shape[0] for name in group]
            y = g.matmul(x, _for_product(g.transpose(self._matrix(group))))
            if any(f"{name}.bias" in self._tensors for name in group):
                y = y + g.concat(list(map(self._bias, group, sizes)), 0)
            results.append(y)
        return results

    def _stored(self, name: str) -> Stored:
        return self._tensors[f"{name}.weight"]

    def _suits_halves(self, name: str) -> bool:
        """A half holds a bfloat16 exactly, unless that is huge or below 2**-17."""
        if name not in self._peaks:
            bits = _elements(self._stored(name))
            largest = max(int(bits.max()) & 0x7FFF, int(bits.view("<i2").max()))
            self._peaks[name] = np.uint32(largest << 16).view(FLOAT32).item()
        return _LEAST_PEAK <= self._peaks[name] < _LARGEST_PEAK

    def _bias(self, name: str, size: int) -> Value:
        has_one = f"{name}.bias" in self._tensors
        return self.vector(f"{name}.bias") if has_one else g.full((size,), 0, FLOAT32)

    def _matrix(self, names: Sequence[str]) -> Value:
        """The rows of them all."""
        parts = list(map(self._stored, names))
        if (kind := parts[0].kind) in _FLOATS:
            rows = g.concat([self._contents.constant(_elements(x)) for x in parts], 0)
            if kind == "BF16" and all(map(self._suits_halves, names)):
                return g.convert(_widened(rows), FLOAT16)
            return rows if kind == "F16" else _widened(rows)
        _, size = GGML_QUANT_SIZES[getattr(GGMLQuantizationType, kind)]

        def viewed(dtype: Any) -> list[Value]:
            return [self._contents.constant(x.data.reshape(-1, size).view(dtype)) for x in parts]

        return LAYOUTS[kind](Blocks(viewed, sum(x.shape[0] for x in parts)))


def _for_product(weights: Value) -> Value:
    """Halves stay halves in memory."""
    return at_run_time(Convert(FLOAT32), weights) if weights.dtype == FLOAT16 else weights


def _elements(stored: Stored) -> Array:
    return stored.data.view(_FLOATS[stored.kind]).reshape(stored.shape)


def _widened(x: Value) -> Value:
    """A bfloat16 is the upper half of a float32."""
    return g.widen(x) if x.dtype.kind == "f" else g.bitcast(g.convert(x, UINT32) << 16, FLOAT32)

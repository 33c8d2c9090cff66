"""Gives group and instance norms of channels-last images their statistics in one reading.

A group's few channels are no whole vector, and its mean is needed before its variance. So one
step sums each channel over chunks of pixels, and a small one merges the chunks of each group.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.matching import standardized
from tilework.graph.passes.regions import MAX_ROW
from tilework.graph.passes.sensitivity import SumOfSquares
from tilework.graph.value import Value, apply
from tilework.ops.elementwise import Elementwise

# Squares are taken about a chunk's first pixel. If that is an outlier, a chunk of `n` pixels loses
# `n` units in the last place of its variance.
_CHUNK_PIXELS = range(64, 3, -1)
_FEW_PIXELS = 1024


class _Groups(NamedTuple):
    batch: int
    pixels: int
    groups: int
    channels: int


def split_group_norms(graph: Graph, capabilities: Capabilities) -> Graph:
    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node.op.name != "divide" or node.dtype != FLOAT32 or is_open(node.size):
            return None
        if (norm := standardized(*inputs)) is None:
            return None
        sizes, *others = {_groups(*pair) for pair in norm.pairs}
        if sizes is None or others or norm.terms != sizes.pixels * sizes.channels:
            return None
        if (chunk := _chunk(sizes, capabilities)) is None:
            return None
        rows = g.reshape(norm.x, (sizes.batch, sizes.pixels, -1))
        mean, factor = _statistics(rows, sizes, chunk, norm.epsilon, capabilities)
        return g.reshape((rows - mean) * factor, node.shape)

    return rewrite(graph, rule, Elementwise)


def _chunk(sizes: _Groups, device: Capabilities) -> int | None:
    """A wide GPU reads a small group's pixels sooner than it makes the first launch."""
    is_small = sizes.pixels <= _FEW_PIXELS and sizes.pixels * sizes.channels <= MAX_ROW
    if (
        device.is_wide
        and is_small
        and sizes.pixels > 1
        and math.prod(sizes) <= MAX_ROW * device.compute_units
    ):
        return 1
    return next((n for n in _CHUNK_PIXELS if sizes.pixels % n == 0 and n < sizes.pixels), None)


def _chunk_sums(chunks: Value, firsts: Value) -> list[Value]:
    """Each chunk's mean, and the sum of its squares about its first pixel."""
    both = (*chunks.shape[:2], 2, *chunks.shape[3:])
    is_mean = g.constant([True, False], shape=(2, 1, 1))
    offsets = g.broadcast_to(chunks, both) - g.broadcast_to(firsts, both)
    sums = g.reduce("sum", g.where(is_mean, offsets, offsets * offsets), 3, keepdims=True)
    parts = g.where(is_mean, firsts + sums / chunks.shape[3], sums)
    return [g.slice_axis(parts, 2, i, i + 1) for i in (0, 1)]


def _statistics(
    x: Value, sizes: _Groups, chunk: int, epsilon: Value, device: Capabilities
) -> list[Value]:
    """For each channel, its group's mean and the inverse of its deviation."""
    batch, pixels, groups, channels = sizes
    chunks = g.reshape(x, (batch, pixels // chunk, 1, chunk, -1))

    def by_group(part: Value) -> Value:
        return g.transpose(g.reshape(part, (batch, -1, groups, channels)), (0, 2, 1, 3))

    if chunk == 1:
        means = by_group(chunks)
        mean = g.mean(means, (2, 3), keepdims=True)
        about_mean = (centred := means - mean) * centred
    else:
        firsts = g.slice_axis(chunks, 3, 0, 1)
        means, squares = map(by_group, _chunk_sums(chunks, firsts))
        mean = g.mean(means, (2, 3), keepdims=True)
        apart, centred = by_group(firsts) - mean, means - mean
        about_mean = squares + apart * (centred * 2 - apart) * chunk
    variance = apply(SumOfSquares("sum", (2, 3)), about_mean) / (pixels * channels)
    # As integers, they are never rounded to halves. The first chunk's place takes the mean.
    words = (g.bitcast(y, INT32) for y in (mean, 1 / g.elementwise("sqrt", variance + epsilon)))
    is_first = np.indices(means.shape[2:])[0] == 0
    table = g.where(g.constant(is_first), *words)
    found = [g.reshape(g.slice_axis(table, 2, i, i + 1), (batch, 1, -1)) for i in (0, 1)]
    if device.gathers_slowly and channels % device.vector_lanes:
        table = g.concat(found, 1)
        found = [g.slice_axis(table, 1, i, i + 1) for i in (0, 1)]
    return [g.bitcast(y, FLOAT32) for y in found]


def _groups(x: Value, statistic: Value) -> _Groups | None:
    """`None` unless an axis that is summed comes before one that is not."""
    if x.ndim != statistic.ndim or is_open(x.size) or is_open(statistic.size):
        return None
    axes = [
        (kept == 1, size) for size, kept in zip(x.shape, statistic.shape, strict=True) if size > 1
    ]
    runs = [math.prod(n for _, n in run) for _, run in itertools.groupby(axes, lambda y: y[0])]
    runs = [1, *runs] if axes and axes[0][0] else runs
    sizes = _Groups(*[*runs, 1][:4]) if len(runs) in (3, 4) else None
    return sizes if sizes and sizes.batch * sizes.groups == statistic.size else None

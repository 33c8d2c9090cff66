"""Seeded graphs whose tensors are too large to compute, for checks that need only their forms."""

import math

import numpy as np

from support import random_operators as operators
from support.random_graphs import RandomGraph
from tilework.core.capabilities import MAX_INDEX
from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.graph import Graph
from tilework.graph.value import ancestry, placeholder

SHAPES = [(1, 3, 224, 224), (1, 3, 640, 640), (1, 2160, 3840, 3), (2, 3, 2160, 3840), (1, 85, 8400)]
SHAPES += [(1, 12, 1080, 1920), (86, 2160, 3840, 3), (46_301, 46_307), (MAX_INDEX,), (7, 11, 13)]
SHAPES += [(715_400_001, 3), (3, 715_400_001), (1, 16_373, 8191, 16), (5, 1021, 1031, 67), (33, 5)]
_FEW_WEIGHTS = 1 << 12


def reversed_axis(r, x):
    return g.slice_axis(x, r.axis(x), None, None, r.pick([-1, -1, -1000]))


def padded_far(r, x):
    return g.pad_axis(x, r.axis(x), r.pick([1, 4, 100_000]), r.pick([0, 3, 2**20]))


def split_axis(r, x):
    axis = r.axis(x)
    factor = math.gcd(x.shape[axis], r.pick([2, 3, 4, 60]))
    return g.reshape(
        x, (*x.shape[:axis], *r.pick([(factor, -1), (-1, factor)]), *x.shape[axis + 1 :])
    )


def looked_up(r, x):
    return g.take_clamped(x, r.fresh(r.pick([(), (5,), (3, 1000)]), "int32"), r.axis(x))


def cast(r, x):
    return g.convert(x, r.pick(["float32", "float16"])) if x.dtype.kind == "f" else x


def contracted(r, x):
    # The scales of a quantized layer's channels are real arrays.
    if max(x.shape[-2:]) > 1 << 16 and x.dtype.kind != "f":
        x = g.convert(x, "float32")
    is_image = x.shape[-1] <= 1 << 16
    return r.pick([operators.multiplied] + [operators.convolved] * is_image)(r, x)


MOVES = [operators.transposed, operators.reshaped] * 2 + [reversed_axis, padded_far, split_axis]
MOVES += [operators.sliced, operators.padded, operators.joined, operators.broadcast]
MOVES += [looked_up, cast]
LOOPS = [operators.summed, operators.located, operators.extremum, operators.max_pooled]
LOOPS += [operators.softmax, operators.normalised, operators.attended, operators.combined]
LOOPS += [contracted] * 6


class LargeGraph(RandomGraph):
    """A chain of moves, and of `others` among them. It has a `graph`, and no arrays."""

    def __init__(self, seed, others=()):
        self.rng, self._inputs = np.random.default_rng(seed), []
        self.precision = self.pick(["fp32", "fp16"])
        types = ["float32", "float16", "float16", "uint8", "int8", "int16", "int64"]
        x = first = self.fresh(self.pick(SHAPES), self.pick(types))
        length = self.rng.integers(1, 4 if others else 7)
        while length > 0 or x.op.name in ("input", "reshape"):
            try:
                value = self.pick(self.pick([MOVES, others or MOVES]))(self, x)
            except InputError:
                continue
            fits = all(y.size <= MAX_INDEX for y in ancestry([value]))
            if fits and 0 < value.ndim <= 6 and not value.is_constant and value is not first:
                x, length = value, length - 1
        self.graph = Graph(tuple(self._inputs), (x,))

    def fresh(self, shape, dtype):
        self._inputs.append(placeholder(Form(tuple(shape), np.dtype(dtype))))
        return self._inputs[-1]

    def operand(self, shape, dtype, constant=0.0):
        if math.prod(shape) <= _FEW_WEIGHTS and self.rng.random() < constant:
            return g.constant(self.array(shape, dtype))
        return self.fresh(shape, dtype)

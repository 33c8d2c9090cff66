"""Seeded graphs of mixed types, which move and combine values any number of times.

Floats are small whole numbers, so that any order of summation and any storage type give the same
bits. A value that has been rounded is compared loosely, and reaches no cast or index.
"""

import math

import numpy as np

from support.operators import random_array
from support.random_operators import BYTES, CONTINUOUS, FLOATS, OTHERS, ROUNDING, SIZES, TYPES
from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder

_MOST_ELEMENTS = 60_000
_LARGEST_FLOAT, _LARGEST_INT64 = 200, 2**20


class RandomGraph:
    """`graph` with its `feeds`, and in `arrays` the reference's answer for each value."""

    #: What may follow any value, what only an exact one, and which of those round.
    continuous, others, rounding = CONTINUOUS, OTHERS, ROUNDING

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.feeds, self.arrays, self.rounded = {}, {}, set()
        self.precision = self.pick(["fp32", "fp16"])
        self._pool = [self.fresh(self.shape(), self.pick(FLOATS * 3 + BYTES * 2 + TYPES))]
        self._unread, length = [], self.rng.integers(3, 12)
        while len(self._pool) < length:
            self._grow()
        outputs = dict.fromkeys([*self._unread, *self._pool[1:][self.rng.integers(30) :][:1]])
        self.graph = Graph(tuple(self.feeds), tuple(outputs))

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def shape(self):
        rank = self.pick([1, 2, 2, 3, 3, 4, 4, 4, 5])
        while math.prod(shape := [self.pick(SIZES) for _ in range(rank)]) > _MOST_ELEMENTS / 4:
            pass
        return tuple(shape)

    def array(self, shape, dtype):
        if math.prod(shape) > 8 * _MOST_ELEMENTS:
            raise InputError("too large")
        if np.dtype(dtype).kind == "f" or dtype == "int64":
            return np.asarray(self.rng.integers(-2, 3, shape), dtype)
        return random_array(self.rng, shape, dtype)

    def fresh(self, shape, dtype):
        array = self.array(shape, dtype)
        value = placeholder(Form(array.shape, array.dtype))
        self.feeds[value] = self.arrays[value] = array
        return value

    def operand(self, shape, dtype, constant=0.5):
        """An earlier value, a constant or a new input."""
        fitting = [x for x in self._pool if x.form == (tuple(shape), np.dtype(dtype))]
        if (fitting := [x for x in fitting if x not in self.rounded]) and self.rng.random() < 0.6:
            return self.pick(fitting)
        if self.rng.random() < constant:
            return g.constant(self.array(shape, dtype))
        return self.fresh(shape, dtype)

    def beside(self, x):
        """An operand that broadcasts against `x`."""
        shape = [self.pick([size, size, 1]) for size in x.shape[self.rng.integers(x.ndim + 1) :]]
        return self.operand(self.pick([x.shape, shape]), x.dtype)

    def axis(self, x):
        return int(self.rng.integers(x.ndim))

    def axes(self, x):
        return sorted({self.pick([x.ndim - 1, self.axis(x)]) for _ in range(self.pick([1, 1, 3]))})

    def window(self):
        size, stride, dilation = (
            (self.pick(options),) * 2
            if self.rng.random() < 0.7
            else tuple(map(self.pick, [options] * 2))
            for options in ([1, 1, 2, 3, 3, 5], [1, 1, 2, 3], [1, 1, 1, 2])
        )
        padding = tuple((self.pick([0, cells // 2]), self.pick([0, cells // 2])) for cells in size)
        return g.Window(size, stride, padding, dilation)

    def _grow(self):
        x = self.pick(self._pool[-1:] * 4 + self._pool[-4:])
        make = self.pick(self.continuous if x in self.rounded else self.continuous + self.others)
        inputs = len(self.feeds)
        try:
            value = make(self, x)
            array = self._answer(x, value)
        except InputError:
            self.feeds = dict(list(self.feeds.items())[:inputs])
            return
        if x in self.rounded or make in self.rounding:
            self.rounded.add(value)
        elif (limit := _limit(value)) and np.abs(array.astype(float)).max() > limit:
            value, array = g.clip(value, -9, 9), array.clip(-9, 9)
        self.arrays[value] = array
        self._unread = [*(y for y in self._unread if y is not x), value]
        self._pool.append(value)

    def _answer(self, x, value):
        if value in self.arrays or value.is_constant or value.ndim > 6:
            raise InputError("nothing new")
        if not value.ndim or value.size > _MOST_ELEMENTS:
            raise InputError("an awkward size")
        (array,) = evaluate([value], self.arrays)
        most = {"float16": 2048, "float32": 2**22, "int64": 2**30}.get(value.dtype.name, math.inf)
        if not np.abs(array.astype(float)).max() <= most:
            raise InputError("no longer exact")
        return array


def check_answers(case, results):
    in_halves = case.precision == "fp16" or any(x.dtype == "float16" for x in case.arrays)
    for output, got in zip(case.graph.outputs, results, strict=False):
        want = case.arrays[output]
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        if output in case.rounded:
            # What follows a rounding may cancel, so the error is held to the operands' size.
            size = max(np.abs(case.arrays[x]).max() for x in case.rounded)
            np.testing.assert_allclose(got, want, 0, max(size, 1) * (4e-3 if in_halves else 2e-5))
        else:
            np.testing.assert_array_equal(got, want)


def _limit(value):
    return _LARGEST_FLOAT if value.dtype.kind == "f" else _LARGEST_INT64 * (value.dtype == "int64")

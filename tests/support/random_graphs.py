"""Seeded graphs of mixed types, which move and combine values any number of times.

Floats are small whole numbers, so that any order of summation and any storage type give the same
bits. A value that has been rounded is compared loosely, and reaches no cast or index.
"""

import math
import operator

import numpy as np

from support.operators import random_array
from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.build.convolution import conv_transpose
from tilework.graph.build.scan import cumulative
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder

FLOATS, BYTES = ["float32", "float32", "float16"], ["int8", "uint8"]
TYPES = [*FLOATS, *BYTES, "int16", "uint16", "int32", "uint32", "int64", "bool"]
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 32, 33, 64, 67, 130, 515]
_MOST_ELEMENTS = 60_000
_LARGEST_FLOAT, _LARGEST_INT64 = 200, 2**20


class RandomGraph:
    """`graph` with its `feeds`, and in `arrays` the reference's answer for each value."""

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
        make = self.pick(CONTINUOUS if x in self.rounded else CONTINUOUS + OTHERS)
        inputs = len(self.feeds)
        try:
            value = make(self, x)
            array = self._answer(x, value)
        except InputError:
            self.feeds = dict(list(self.feeds.items())[:inputs])
            return
        if x in self.rounded or make in ROUNDING:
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


def _limit(value):
    return _LARGEST_FLOAT if value.dtype.kind == "f" else _LARGEST_INT64 * (value.dtype == "int64")


def _image(x):
    return x if x.ndim == 4 else g.reshape(x, (-1, *(1, 1, *x.shape)[-3:]))


def _as(r, x, types):
    """Floats stay small; other values may wrap."""
    if x.dtype.name in types:
        return x
    dtype = r.pick(types)
    if dtype in (*FLOATS, "int64") and x.dtype.kind in "iu":
        x = x & 7
    return g.convert(x, dtype)


def transposed(r, x):
    return g.transpose(x, r.rng.permutation(x.ndim).tolist())


def reshaped(r, x):
    shuffled, merged = r.rng.permutation(x.shape).tolist(), (*x.shape[: r.axis(x)], -1)
    return g.reshape(x, r.pick([shuffled, merged, (*merged, 1), (-1, x.shape[-1])]))


def sliced(r, x):
    bounds = (r.pick([None, None, 1, 2, 4]), r.pick([None, None, -1, 8]))
    return g.slice_axis(x, r.axis(x), *bounds, r.pick([1, 1, 2, 3, -1, -2]))


def padded(r, x):
    widths = [(r.pick([0, 0, 1, 4]), r.pick([0, 0, 1, 3])) for _ in x.shape]
    return g.pad(x, widths, r.pick([0, 1]))


def joined(r, x):
    axis = r.axis(x)
    shapes = ((*x.shape[:axis], size, *x.shape[axis + 1 :]) for size in (x.shape[axis], 1, 4, 3))
    others = [r.operand(shape, x.dtype) for shape in shapes if r.rng.random() < 0.5]
    return g.concat([*others[:1], x, *others[1:]], axis)


def gathered(r, x):
    indices = r.operand(r.pick([(), (3,), (8,), (2, 5)]), r.pick(["int32", "uint8"]))
    axis = r.axis(x)
    return g.take(x, g.elementwise("fmod", g.convert(indices, "int32"), x.shape[axis]), axis)


def broadcast(r, x):
    column = g.expand_dims(x, r.pick([r.axis(x), x.ndim]))
    return g.broadcast_to(column, [r.pick([2, 3, 4]) if n == 1 else n for n in column.shape])


def combined(r, x):
    functions = [operator.add, operator.sub, operator.mul, g.maximum, g.minimum]
    return r.pick(functions)(*[x, r.beside(x)][:: r.pick([1, -1])])


def extremum(r, x):
    return g.reduce(r.pick(["max", "min"]), x, r.axes(x), keepdims=r.pick([True, False]))


def less_its_peak(r, x):
    return x - g.reduce(r.pick(["max", "min"]), x, r.axes(x), keepdims=True)


def max_pooled(r, x):
    return g.max_pool(_image(x), r.window())


def cast(r, x):
    return _as(r, x, [r.pick(TYPES)])


def selected(r, x):
    test = r.pick([operator.lt, operator.ge, g.equal])(x, r.beside(x))
    return r.pick([test, g.where(test, x, r.beside(x))])


def bitwise(r, x):
    functions = [operator.and_, operator.xor, g.floor_divide, g.remainder]
    x = _as(r, x, TYPES[3:-1])
    return x >> r.pick([1, 3]) if r.rng.random() < 0.3 else r.pick(functions)(x, r.beside(x))


def summed(r, x):
    return g.reduce("sum", x, r.axes(x), keepdims=r.pick([True, False]))


def running(r, x):
    return cumulative("sum", x, r.axis(x), reverse=r.pick([True, False]))


def located(r, x):
    return g.reduce(r.pick(["argmax", "argmin"]), x, r.axes(x), keepdims=r.pick([True, False]))


def _finished(r, total):
    """A bias, and perhaps a residual and an activation, or else a requantization."""
    total = total + r.operand(total.shape[-1:], total.dtype, 0.9)
    if total.dtype.kind == "f":
        total = total + r.operand(total.shape, "float32", 0) if r.rng.random() < 0.3 else total
        return r.pick([total, g.relu(total), g.convert(g.clip(total, 0, 6), r.pick(FLOATS))])
    scaled = g.rescale(total & 0xFFFFF, r.rng.uniform(1e-4, 4e-4, total.shape[-1]))
    return r.pick([total, g.saturate(scaled, 3, np.dtype(r.pick(BYTES)))])


def multiplied(r, x):
    x = _as(r, x, FLOATS + BYTES)
    batch = r.pick([(), (), x.shape[:-2]])
    dtype = r.pick(BYTES if x.dtype.kind != "f" else FLOATS)
    shape = (*batch, x.shape[-1], r.pick(SIZES))
    other = r.operand(shape, dtype, 0.6)
    if x.ndim > 1 and r.rng.random() < 0.2:
        other = g.move_axis(r.operand(x.shape, x.dtype), -1, -2)
    if x.dtype.kind == "f":
        return _finished(r, g.matmul(x, other))
    return _finished(r, g.matmul_integer(x, other, r.pick([0, 7]), r.pick([0, 5])))


def convolved(r, x):
    x, window = _image(_as(r, x, FLOATS + BYTES)), r.window()
    channels = x.shape[3]
    groups = r.pick([1, 1, channels, math.gcd(channels, 6)])
    filters = groups * r.pick(SIZES[:-2] if groups == 1 else [1, 1, 1, 2, 3])
    dtype = r.pick(BYTES if x.dtype.kind != "f" else FLOATS)
    weights = r.operand((filters, *window.size, channels // groups), dtype, 0.9)
    if x.dtype.kind != "f":
        zeros = r.pick([0, 9]), r.pick([0, 4])
        return _finished(r, g.conv_integer(x, weights, window, groups, *zeros))
    if r.rng.random() < 0.1:
        image = [size * step for size, step in zip(x.shape[1:3], window.stride, strict=True)]
        return conv_transpose(x, weights, window.stride, window.dilation, (0, 1), image, groups)
    return _finished(r, g.conv(x, weights, window, groups))


def requantized(r, x):
    real = g.dequantize(x, 0.25, 3) if x.dtype.name in BYTES else _as(r, x, FLOATS)
    return g.quantize(real, r.pick([0.3, 2.0]), 5, np.dtype(r.pick(BYTES)))


def softmax(r, x):
    return g.softmax(_as(r, x, FLOATS), r.axes(x))


def normalised(r, x):
    return g.standardize(_as(r, x, FLOATS), r.axes(x), 1.0)


def averaged(r, x):
    x = _as(r, x, FLOATS)
    return g.mean(x, r.axes(x)) if r.rng.random() < 0.5 else g.average_pool(_image(x), r.window())


def attended(r, x):
    queries = g.clip(_image(_as(r, x, FLOATS)), -2, 2)
    shape = (*queries.shape[:2], r.pick(SIZES), queries.shape[3])
    keys, values = (r.operand(shape, queries.dtype, 0.1) for _ in range(2))
    scores = g.matmul(queries, g.move_axis(keys, -1, -2)) * 0.125
    scores = scores + r.beside(scores) if r.rng.random() < 0.5 else scores
    return g.matmul(g.softmax(scores), values)


ROUNDING = [softmax, normalised, averaged, attended]
CONTINUOUS = [transposed, reshaped, sliced, padded, joined, gathered, broadcast, max_pooled]
CONTINUOUS += [combined, combined, extremum, less_its_peak]
OTHERS = [cast, cast, selected, bitwise, summed, running, located, requantized, *ROUNDING]
OTHERS += [multiplied] * 3 + [convolved] * 5

"""The operators of a random graph. Each takes the `RandomGraph` and one of its values."""

import math
import operator

import numpy as np

from tilework.graph import build as g
from tilework.graph.build.convolution import conv_transpose
from tilework.graph.build.scan import cumulative
from tilework.graph.build.scatter import scatter_elements
from tilework.graph.build.sorting import top_k

FLOATS, BYTES = ["float32", "float32", "float16"], ["int8", "uint8"]
TYPES = [*FLOATS, *BYTES, "int16", "uint16", "int32", "uint32", "int64", "bool"]
SIZES = [1, 1, 2, 3, 4, 5, 7, 8, 9, 12, 16, 17, 24, 32, 33, 64, 67, 130, 515]
CURVES = ["exp", "expm1", "log", "log1p", "sqrt", "sigmoid", "erf", "sin", "cos", "tan"]
CURVES += ["asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "atanh"]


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


def best(r, x):
    axis = r.axis(x)
    count = min(r.pick([1, 2, 5, 40]), x.shape[axis])
    return r.pick(top_k(_as(r, x, TYPES[:-1]), count, axis, largest=r.pick([True, False])))


def scattered(r, x):
    x, axis = _as(r, x, TYPES[:-1]), r.axis(x)
    shape = [min(size, r.pick([2, 9])) for size in x.shape]
    indices = g.elementwise("fmod", r.operand(shape, "int32"), x.shape[axis])
    updates = r.operand(shape, x.dtype)
    return scatter_elements(x, indices, updates, axis, r.pick(["none", "add", "max"]))


def multiplied_out(r, x):
    signs = g.clip(_as(r, x, [*FLOATS, "int8", "int32"]), -1, 1)
    return g.reduce("prod", g.where(g.equal(signs, 0), 1, signs), r.axes(x))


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


def mobile_block(r, x):
    """Expands, filters each channel and projects, as MobileNets do."""
    x, wide = g.clip(_image(_as(r, x, ["float32"])), -2, 2), r.pick([8, 12, 16, 32, 96])
    point = g.Window((1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))
    for filters, window, groups in (
        (wide, r.pick([point, point, r.window()]), 1),
        (wide, r.window(), wide),
    ):
        weights = r.operand((filters, *window.size, x.shape[3] // groups), "float32", 1)
        x = g.clip(g.conv(x, weights, window, groups) + r.operand((filters,), "float32", 1), 0, 6)
    return _finished(r, g.conv(x, r.operand((r.pick(SIZES[:-2]), 1, 1, wide), "float32", 1), point))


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


def curved(r, x):
    """Each of these functions is smooth between a quarter and three quarters."""
    x = g.convert(_as(r, x, FLOATS), "float32")
    return g.elementwise(r.pick(CURVES), g.clip(x * 0.03125 + 0.5, 0.25, 0.75))


def attended(r, x):
    queries = g.clip(_image(_as(r, x, FLOATS)), -2, 2)
    shape = (*queries.shape[:2], r.pick(SIZES), queries.shape[3])
    keys, values = (r.operand(shape, queries.dtype, 0.1) for _ in range(2))
    scores = g.matmul(queries, g.move_axis(keys, -1, -2)) * 0.125
    scores = scores + r.beside(scores) if r.rng.random() < 0.5 else scores
    return g.matmul(g.softmax(scores), values)


ROUNDING = [softmax, normalised, averaged, attended, curved, curved]
CONTINUOUS = [transposed, reshaped, sliced, padded, joined, gathered, broadcast, max_pooled]
CONTINUOUS += [combined, combined, extremum, less_its_peak]
OTHERS = [cast, cast, selected, bitwise, summed, running, located, requantized, *ROUNDING]
OTHERS += [best, scattered, multiplied_out, mobile_block, mobile_block]
OTHERS += [multiplied] * 3 + [convolved] * 5

"""One step of each kind that a kernel family computes: a function and its operands' forms."""

import numpy as np

from support.blocks import block_matrix
from support.operators import random_array
from tilework.graph import build as g
from tilework.graph.recurrence import recur
from tilework.ops.elementwise import FUNCTIONS


def weights(shape, dtype="float32"):
    return g.constant(random_array(np.random.default_rng(1), shape, dtype))


def window(size, stride=1, padding=0, dilation=1):
    return g.Window((size, size), (stride, stride), ((padding, padding),) * 2, (dilation,) * 2)


def conv(shape, geometry, dtype="float32", groups=1):
    def function(x, *residual):
        total = g.conv(x, weights(shape, dtype), geometry, groups) + weights(shape[:1])
        return g.convert(g.relu(sum(map(g.widen, residual), total)), dtype)

    return function


def quantized_conv(shape, geometry, dtype="int8", groups=1):
    def function(x):
        total = g.conv_integer(x, weights(shape, dtype), geometry, groups, x_zero=9)
        return g.saturate(g.rescale(total, np.linspace(2e-4, 9e-4, shape[0])), 3, x.dtype)

    return function


def chain(first, second):
    return lambda x: second(first(x))


def reduction(monoid, axes):
    return lambda x: g.reduce(monoid, x, axes)


def near_one(x):
    return g.where(x > 0.5, np.float32(1.25), np.float32(0.8125))


def dot_products(x):
    """The form that a product with a vector takes where its matrix is not packed."""
    return g.reduce("sum", g.expand_dims(x, -2) * weights((1, 259, 700)), -1)


def block_product(name):
    return lambda x: g.matmul(x, g.transpose(block_matrix(name, 44, x.shape[-1])[0]))


def gated_blocks(x):
    normal = x / g.elementwise("sqrt", g.mean(x * x, -1, keepdims=True) + 1e-5) * weights((512,))
    matrices = (block_matrix("q4_0", 48, 512, seed)[0] for seed in (0, 1))
    gate, up = (g.matmul(normal, g.transpose(matrix)) for matrix in matrices)
    return g.relu(gate) * up


def half_matmul(a, b):
    return g.convert(g.matmul(a, b), "float16")


def attention(queries, keys, values, *mask):
    scores = g.matmul(queries, g.move_axis(keys, -1, -2)) * 0.25
    return g.move_axis(g.matmul(g.softmax(sum(mask, scores)), values), -2, -3)


def half_attention(queries, keys, *mask):
    return g.convert(attention(queries, keys, keys, *mask), "float16")


def guarded_attention(x):
    """As PyTorch exports it. One query sees no key, and another a NaN."""
    mask = np.zeros((9, 9), np.float32)
    mask[2], mask[5, 3] = -np.inf, np.nan
    shares = g.softmax(g.matmul(x, g.move_axis(x, -1, -2)) + mask)
    return g.move_axis(g.matmul(g.where(g.elementwise("isnan", shares), 0, shares), x), -2, -3)


def filled_attention(queries, keys):
    """As GPT-2 exports it, but the heads share their keys."""
    scores = g.matmul(queries, g.move_axis(keys, -1, -2)) / 4
    scores = g.where(weights((9, 21)) > 0, scores, -3.0) + weights((2, 1, 1, 21))
    return g.move_axis(g.matmul(g.softmax(scores), keys), -2, -3)


def causal_mask(queries, keys):
    """Query `i` sees only the last `i + 1` keys, so whole blocks of its first keys are masked."""
    return g.constant(np.triu(np.full((queries, keys), -np.inf), 1)[:, ::-1], "float32")


def gated_recurrence(sequence, start):
    """Two products in each step, of which the second reads the first."""

    def cell(x, state):
        gate = g.elementwise("tanh", x + g.matmul(state, weights((2, 20, 20)) * 0.2))
        return [g.elementwise("tanh", g.matmul(gate * state, weights((2, 20, 20)) * 0.3) - x)]

    return recur(cell, sequence, [start])[0]


def function_steps(device):
    """Every element-wise function on every type that it takes, and the device computes in."""
    has_doubles = "double" in device.capabilities.features
    for name, function in FUNCTIONS.items():
        count = getattr(function.reference, "nin", None) or function.reference.__code__.co_argcount
        for dtype in (x for x in function.accepts if has_doubles or x != "float64"):
            yield lambda *xs, name=name: g.elementwise(name, *xs), *[((8,), dtype)] * count


F32, F16, I8, U8, I32 = "float32", "float16", "int8", "uint8", "int32"

STEPS = {
    "map": (lambda x, y: g.relu(x * y + 1), ((37, 48), F32), ((48,), F32)),
    "map bytes": (lambda x: g.transpose(x, (1, 0, 2)), ((5, 7, 13), U8)),
    "transpose": (lambda x: g.transpose(x, (0, 2, 1)), ((3, 32, 20), I8)),
    "sum rows": (reduction("sum", 1), ((7, 4099), F32)),
    "sum flat": (reduction("sum", None), ((70_001,), U8)),
    "sum columns": (reduction("sum", 0), ((1031, 48), F16)),
    "product columns": (lambda x: g.reduce("prod", near_one(x), 0), ((1031, 6), F32)),
    "product flat": (lambda x: g.reduce("prod", near_one(x), None), ((1501,), F32)),
    "rows by their product": (lambda x: x / g.reduce("prod", x, 1, keepdims=True), ((9, 12), F32)),
    "max ragged": (reduction("max", 1), ((5, 333, 7), I8)),
    "argmax rows": (reduction("argmax", 1), ((259, 1200), F16)),
    "argmax flat": (reduction("argmax", None), ((70_001,), U8)),
    "argmin columns": (reduction("argmin", 0), ((2050, 16), I8)),
    "argmin wide": (reduction("argmin", 0), ((2050, 6), F32)),
    "argmin int64": (reduction("argmin", 1), ((5, 1030), "int64")),
    "argmax short": (reduction("argmax", 1), ((1001, 16), U8)),
    "pool": (lambda x: g.max_pool(x, window(3, 2, 1)), ((2, 9, 11, 8), F32)),
    "softmax": (g.softmax, ((13, 1000), F32)),
    "layer norm": (lambda x: g.convert(g.standardize(x, -1, 1e-5), F16), ((3, 9, 70), F16)),
    "odd rows of halves": (lambda x: g.convert(g.softmax(x), F16), ((13, 301), F32)),
    "odd rows of bytes": (lambda x: x - g.reduce("min", x, 1, keepdims=True), ((7, 129), U8)),
    "attention": (attention, ((2, 3, 9, 16), F32), ((2, 3, 131, 16), F32), ((2, 3, 131, 24), F32)),
    "masked attention": (
        lambda x, mask: attention(x, x, x, mask),
        ((1, 2, 7, 32), F16),
        ((7,), F32),
    ),
    "guarded attention": (guarded_attention, ((1, 2, 9, 8), F32)),
    "filled attention": (filled_attention, ((2, 3, 9, 8), F32), ((2, 1, 21, 8), F32)),
    "causal attention": (
        lambda q, k: attention(q, k, k, causal_mask(35, 70)),
        ((1, 2, 35, 80), F32),
        ((1, 2, 70, 80), F32),
    ),
    "attention halves": (
        half_attention,
        ((2, 2, 21, 32), F16),
        ((2, 2, 75, 32), F16),
        ((75,), F32),
    ),
    "matrix by vector": (dot_products, ((1, 700), F32)),
    "blocks by vector": (block_product("q4_1"), ((1, 2080), F32)),
    "gated blocks": (gated_blocks, ((1, 512), F32)),
    "blocks": (block_product("q6_k"), ((21, 256), F32)),
    "matmul one row": (lambda x: g.matmul(x, weights((700, 260))), ((1, 700), F32)),
    "matmul few rows": (lambda x: g.matmul(x, weights((136, 100), I8)), ((3, 136), U8)),
    "matmul": (g.matmul, ((131, 260), F32), ((260, 132), F32)),
    "matmul odd": (g.matmul, ((2, 1, 33, 129), F32), ((3, 129, 31), F32)),
    "matmul halves": (half_matmul, ((2, 65, 264), F16), ((2, 264, 72), F16)),
    "matmul bytes": (g.matmul, ((67, 528), U8), ((528, 36), I8)),
    "conv": (conv((72, 3, 3, 32), window(3, 1, 1)), ((2, 9, 7, 32), F32), ((2, 9, 7, 72), F32)),
    "conv photo": (conv((16, 5, 5, 3), window(5, 2, 2)), ((1, 19, 17, 3), F32)),
    "conv groups": (conv((12, 2, 2, 6), window(2, 1, 0, 2), groups=2), ((2, 7, 8, 12), F32)),
    "conv grey": (
        conv((6, 3, 7, 1), g.Window((3, 7), (2, 1), ((1, 0), (2, 3)), (2, 1))),
        ((2, 9, 8, 1), F32),
    ),
    "conv halves": (conv((40, 3, 3, 24), window(3, 2, 1), F16), ((2, 13, 11, 24), F16)),
    "conv odd halves": (conv((21, 3, 3, 6), window(3, 1, 1), F16), ((1, 7, 9, 6), F16)),
    "conv bytes": (quantized_conv((40, 3, 3, 48), window(3, 1, 1)), ((1, 9, 9, 48), I8)),
    "conv odd bytes": (quantized_conv((21, 3, 3, 12), window(3, 2, 1), U8), ((2, 9, 9, 12), U8)),
    "depthwise": (conv((16, 3, 3, 1), window(3, 1, 1), groups=16), ((2, 9, 15, 16), F32)),
    "depthwise 7x7": (conv((8, 7, 7, 1), window(7, 1, 3), groups=8), ((1, 5, 9, 8), F32)),
    "pair": (
        chain(conv((20, 1, 1, 24), window(1)), conv((20, 3, 3, 1), window(3, 1, 1), groups=20)),
        ((2, 9, 15, 24), F32),
    ),
    "pair of a photo": (
        chain(conv((8, 3, 3, 3), window(3, 2, 1)), conv((8, 5, 5, 1), window(5, 2, 2), F16, 8)),
        ((1, 33, 29, 3), F32),
    ),
    "pair bytes": (
        chain(
            quantized_conv((36, 1, 1, 40), window(1)),
            quantized_conv((36, 3, 3, 1), window(3, 2, 1, 2), groups=36),
        ),
        ((1, 13, 17, 40), I8),
    ),
    "recurrent": (gated_recurrence, ((6, 2, 5, 20), F32), ((2, 5, 20), F32)),
    "depthwise bytes": (
        quantized_conv((6, 3, 3, 1), window(3, 2, 1, 2), groups=6),
        ((1, 13, 17, 6), I8),
    ),
}

"""Functions that move and combine values at random, each of them any number of times."""

import operator

import numpy as np
from hypothesis import strategies as st

from support.steps import weights
from tilework.graph import build as g


def random_function(draw):
    def function(*values):
        pool = list(values)
        for _ in range(draw(st.integers(2, 12))):
            pool.append(_next_value(draw, pool))
        return pool[-1]

    return function


def _next_value(draw, pool):
    x = draw(st.sampled_from(pool[::-1][:4]))
    axis = draw(st.integers(0, x.ndim - 1))
    other = draw(st.sampled_from([y for y in pool if y.shape == x.shape]))
    moves = [
        lambda: g.transpose(x, draw(st.permutations(range(x.ndim)))),
        lambda: g.reshape(x, draw(st.permutations(x.shape))),
        lambda: g.reshape(x, (*x.shape[: min(axis, 3)], -1, 1)),
        lambda: g.slice_axis(x, axis, None, None, draw(st.sampled_from([2, -1]))),
        lambda: g.pad_axis(x, axis, 1, 0, 0.5),
        lambda: g.concat([x, other], axis),
        lambda: g.take_clamped(x, np.array([0, 0, 1], "int32"), axis),
        lambda: g.reduce(draw(st.sampled_from(["sum", "max"])), x, axis, keepdims=True),
        lambda: x + g.reduce("max", x, axis, keepdims=True),
        lambda: g.softmax(x * 0.1, range(axis, x.ndim)),
        lambda: draw(st.sampled_from([operator.add, g.maximum]))(x, other),
        lambda: g.matmul(x, g.relu(weights((x.shape[-1], 3)))),
        lambda: g.matmul(x, g.move_axis(other, -1, -2)),
        lambda: g.matmul(x, g.relu(weights((x.shape[-1],) * 2))) + x + other,
    ]
    return draw(st.sampled_from(moves))()

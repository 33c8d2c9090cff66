"""Random numbers from Philox-2x32-10 (Salmon et al., 2011), which hashes each element's position.

A draw is an ordinary function of a counter that arrives at run time, so it fuses like any other.
"""

import math
from typing import NamedTuple

import numpy as np

from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32, UINT32, Shape
from tilework.graph.build.arithmetic import convert, maximum
from tilework.graph.build.movement import broadcast_to, full, iota, reshape, slice_axis
from tilework.graph.value import Value, constant, elementwise

_ROUNDS, _MULTIPLIER, _KEY_STEP = 10, 0xD256D193, 0x9E3779B9
_WORDS = 2**32
_SHORTEST_ROW = 4096


class Stream(NamedTuple):
    """Draws are independent if they differ in the `key` or in the counter's second word."""

    #: Two `uint32`. An element adds its position to the first.
    counter: Value
    key: int


def bits(stream: Stream, shape: Shape) -> tuple[Value, Value]:
    """Two random `uint32` for each element."""
    if 0 in shape:
        return full(shape, 0, UINT32), full(shape, 0, UINT32)
    first, second = (reshape(slice_axis(stream.counter, 0, at, at + 1), ()) for at in range(2))
    left, right = _counting_from(first, shape), broadcast_to(second, shape)
    for done in range(_ROUNDS):
        key = (stream.key + done * _KEY_STEP) % _WORDS
        high = elementwise("multiply_high", left, _MULTIPLIER)
        left, right = high ^ right ^ key, left * _MULTIPLIER
    return left, right


def uniform(stream: Stream, shape: Shape) -> Value:
    """From 0 up to but not including 1, in steps of 2**-24."""
    return _fraction(bits(stream, shape)[0])


def normal(stream: Stream, shape: Shape) -> Value:
    """By the Box-Muller transform. The radius takes all 32 bits, and so reaches 6.7."""
    left, right = bits(stream, shape)
    tail = (convert(left, FLOAT32) + 0.5) * (1 / _WORDS)
    radius = elementwise("sqrt", maximum(-2 * elementwise("log", tail), 0))
    return radius * elementwise("cos", _fraction(right) * (2 * math.pi))


def gumbel(stream: Stream, shape: Shape) -> Value:
    """Added to log-probabilities, it makes the index of the largest a sample of them."""
    inside = _fraction(bits(stream, shape)[0] | 0x100)
    return -elementwise("log", -elementwise("log1p", -inside))


def _fraction(word: Value) -> Value:
    return convert(word >> 8, FLOAT32) * 2.0**-24


def _counting_from(start: Value, shape: Shape) -> Value:
    """For a fixed size, the sum of a row and a column, so that no table is as large as the draw."""
    size = math.prod(shape)
    if is_open(size):
        return reshape(start + convert(iota(size), UINT32), shape)
    width = min(size, max(_SHORTEST_ROW, 1 << (size.bit_length() // 2)))
    rows = np.arange(0, size, width, dtype=UINT32)[:, None]
    grid = broadcast_to(start, (len(rows), width)) + constant(rows) + np.arange(width, dtype=UINT32)
    return reshape(slice_axis(reshape(grid, (grid.size,)), 0, 0, size), shape)

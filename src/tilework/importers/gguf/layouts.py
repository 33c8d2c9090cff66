"""Where each of GGUF's quantized types keeps its codes and scales within a block of bytes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tilework.core.types import FLOAT16, INT8, UINT8
from tilework.graph import build as g
from tilework.graph.build.blocks import Factors
from tilework.graph.value import Value


class Blocks(NamedTuple):
    #: The bytes of each tensor as `[block, element]`, in a type.
    viewed: Callable[[Any], list[Value]]
    rows: int

    def field(self, start: int, size: int, dtype: Any = UINT8) -> Value:
        """`size` bytes of each block."""
        width = np.dtype(dtype).itemsize
        span = start // width, (start + size) // width
        return g.concat([g.slice_axis(x, 1, *span) for x in self.viewed(dtype)], 0)

    def by_row(self, x: Value) -> Value:
        return g.reshape(x, (self.rows, -1))

    def half(self, start: int) -> Value:
        return self.by_row(self.field(start, 2, FLOAT16))

    def codes(self, start: int, size: int, bits: int, run: int) -> Value:
        """One to a byte. Each `run` of bytes gives all its lowest fields, then all the next."""
        shifts = np.arange(0, 8, bits, dtype=UINT8)[:, None]
        runs = g.reshape(self.field(start, size), (-1, 1, run))
        return self.by_row((runs >> shifts) & (2**bits - 1))

    def nibbles(self, start: int, size: int, run: int, scales: Factors, **options: Any) -> Value:
        """The matrix whose `codes` have four bits. They are never taken apart."""
        codes = self.by_row(self.field(start, size))
        return g.block_quantized(codes, scales, bits=4, block=32, packed=True, run=run, **options)


def q8_0(x: Blocks) -> Value:
    return g.block_quantized(x.by_row(x.field(2, 32, INT8)), x.half(0), bits=8, block=32)


def q4_0(x: Blocks) -> Value:
    return x.nibbles(2, 16, 16, x.half(0), zero=8)


def q4_1(x: Blocks) -> Value:
    return x.nibbles(4, 16, 16, x.half(0), offsets=x.half(2))


def q5_0(x: Blocks) -> Value:
    codes = x.codes(6, 16, 4, 16) | (x.codes(2, 4, 1, 1) << 4)
    return g.block_quantized(codes, x.half(0), bits=5, block=32, zero=16)


def q5_1(x: Blocks) -> Value:
    codes = x.codes(8, 16, 4, 16) | (x.codes(4, 4, 1, 1) << 4)
    return g.block_quantized(codes, x.half(0), bits=5, block=32, offsets=x.half(2))


def q4_k(x: Blocks) -> Value:
    scales, offsets = _six_bit_factors(x)
    return x.nibbles(16, 128, 32, scales, offsets=offsets)


def q5_k(x: Blocks) -> Value:
    codes = x.codes(48, 128, 4, 32) | (x.codes(16, 32, 1, 32) << 4)
    scales, offsets = _six_bit_factors(x)
    return g.block_quantized(codes, scales, bits=5, block=32, offsets=offsets)


def q6_k(x: Blocks) -> Value:
    codes = x.codes(0, 128, 4, 64) | (x.codes(128, 64, 2, 32) << 4)
    scales = x.by_row(x.field(192, 16, INT8)), x.half(208)
    return g.block_quantized(codes, scales, bits=6, block=16, zero=32)


def _six_bit_factors(x: Blocks) -> tuple[tuple[Value, Value], tuple[Value, Value]]:
    """Eight scales and eight minima. The last four of each lie in the first four's spare bits."""
    rest = x.field(12, 4)
    scales, minima = (
        x.by_row(g.concat([first & 63, low | (first >> 6 << 4)], 1))
        for first, low in ((x.field(4, 4), rest & 15), (x.field(8, 4), rest >> 4))
    )
    return (scales, x.half(0)), (minima, -x.half(2))


LAYOUTS = {x.__name__.upper(): x for x in (q8_0, q4_0, q4_1, q5_0, q5_1, q4_k, q5_k, q6_k)}

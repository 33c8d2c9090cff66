"""Block-quantized matrices: their rows of words, and the operators that read them as they are."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np

from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.types import FLOAT32, UINT8, UINT16, UINT32, Array, DType
from tilework.ops.base import Op
from tilework.ops.contraction import Contraction
from tilework.ops.movement import Movement

#: A block is a multiple of so many codes, and a row is padded to a multiple of `ROW_UNIT`.
BLOCK_UNIT, ROW_UNIT = 8, 32
# The host works on so many codes at a time, which then stay in its cache.
_CODES_AT_ONCE = 1 << 19


class Factor(NamedTuple):
    """A number for each `span` codes of a row."""

    role: Literal["scale", "offset", "zero"]
    span: int
    dtype: DType


@dataclass(frozen=True)
class Blocks:
    """A row's elements are `(code - zero) * scale + offset`, or `levels[code] * scale`.

    The scale and the offset are each the product of their factors. A row's words hold the codes'
    low bits, their high bits, and then each factor. Codes of five or six bits have four low ones,
    and their high ones lie so that a shift and a mask add them to every other code of a word.
    """

    depth: int
    bits: int
    factors: tuple[Factor, ...]
    zero: int = 0
    levels: tuple[float, ...] = ()

    @property
    def padded_depth(self) -> int:
        return -(-self.depth // ROW_UNIT) * ROW_UNIT

    @property
    def high_bits(self) -> int:
        return self.bits - 4 if self.bits in (5, 6) else 0

    @property
    def low_bits(self) -> int:
        return self.bits - self.high_bits

    @property
    def block(self) -> int:
        """So many codes have all their factors in common."""
        return math.gcd(*(x.span for x in self.factors))

    @property
    def starts(self) -> list[int]:
        """In words: of the low bits, of the high bits, of each factor, and of the next row."""
        depth = self.padded_depth
        sizes = [depth * self.low_bits // 8, depth * self.high_bits // 8]
        sizes += [-(-depth // x.span) * x.dtype.itemsize for x in self.factors]
        return list(itertools.accumulate((-(-size // 4) for size in sizes), initial=0))

    def parts(self, words: Array) -> list[Array]:
        return [words[:, first:end] for first, end in itertools.pairwise(self.starts)]

    def shares(self, rows: int) -> Iterator[slice]:
        step = max(_CODES_AT_ONCE // self.padded_depth, 1)
        return (slice(first, first + step) for first in range(0, rows, step))

    def values(self, words: Array) -> Array:
        low, high, *stored = self.parts(np.ascontiguousarray(words))
        codes = _fields(low.view(UINT8), self.low_bits).reshape(len(words), -1)
        if self.high_bits:
            fields = _fields(high.view(UINT8), self.high_bits).reshape(
                len(words), -1, 4, 4 // self.high_bits, 2
            )
            codes |= fields.swapaxes(2, 3).reshape(codes.shape) << 4
        codes = codes[:, : self.depth]
        found: dict[str, Array] = {}
        for factor, part in zip(self.factors, stored, strict=True):
            spread = part.view(factor.dtype).astype(FLOAT32)[
                :, np.arange(self.depth) // factor.span
            ]
            found[factor.role] = found.get(factor.role, np.float32(1)) * spread
        levels = np.array(self.levels or np.arange(1 << self.bits) - self.zero, FLOAT32)
        return (levels[codes] - found.get("zero", 0)) * found["scale"] + found.get("offset", 0)


@dataclass(frozen=True)
class PackBlocks(Op):
    """The words of `[rows, depth]` codes and their factors. Signed codes are moved up to 0."""

    blocks: Blocks
    #: The codes are given as they are stored, several to a byte.
    is_packed: bool = False
    #: Packed nibbles may instead come in runs of so many bytes: all the low ones, then the high.
    run: int = 0
    moves_halves = True

    def infer(self, *inputs: Form) -> Form:
        return Form((inputs[0].shape[0], self.blocks.starts[-1]), UINT32)

    def reference(self, *inputs: Array) -> Array:
        blocks, (codes, *factors) = self.blocks, inputs
        words = np.zeros((len(codes), blocks.starts[-1]), UINT32)
        low, high, *stored = blocks.parts(words)
        for factor, part, given in zip(blocks.factors, stored, factors, strict=True):
            part.view(factor.dtype)[:, : given.shape[1]] = given
        for rows in blocks.shares(len(codes)):
            if self.run:
                self._regroup(codes[rows], low[rows])
            elif self.is_packed:
                low[rows].view(UINT8)[:, : codes.shape[1]] = codes[rows]
            elif blocks.bits == 8:
                lift = np.uint8(128 * (codes.dtype.kind == "i"))
                np.add(codes[rows].view(UINT8), lift, low[rows].view(UINT8)[:, : blocks.depth])
            else:
                self._pack(codes[rows], low[rows], high[rows])
        return words

    def _regroup(self, given: Array, low: Array) -> None:
        """Each even byte trades its high nibble for the low one of the next."""
        pairs = np.ascontiguousarray(given).view(UINT16)
        even, odd = (x.astype(UINT8).view(UINT32) for x in (pairs, pairs >> 8))
        traded = even >> 4
        traded ^= odd
        traded &= 0x0F0F0F0F
        odd ^= traded
        traded <<= 4
        even ^= traded
        halves = low.view(f"V{self.run // 2}")
        halves[:, ::2], halves[:, 1::2] = even.view(halves.dtype), odd.view(halves.dtype)

    def _pack(self, given: Array, low: Array, high: Array) -> None:
        blocks, extra = self.blocks, self.blocks.high_bits
        codes = np.zeros((len(given), blocks.padded_depth), UINT8)
        codes[:, : blocks.depth] = given.view(UINT8)
        if given.dtype.kind == "i":
            codes += 1 << blocks.bits - 1
        if extra:
            fields = _paired(codes >> 4, extra).view(UINT32)
            for i in range(count := 4 // extra):
                high |= fields[:, i::count] << 2 * extra * i
        for bits in (2, 4):
            codes = _paired(codes, bits) if blocks.low_bits <= bits else codes
        low[...] = codes.view(UINT32)


@dataclass(frozen=True)
class OneOf(Op):
    """The words of one of several matrices of one form, which share a buffer."""

    number: int

    def infer(self, *inputs: Form) -> Form:
        return inputs[self.number]

    def reference(self, *inputs: Array) -> Array:
        return inputs[self.number]


@dataclass(frozen=True)
class Unblocked(Op):
    """The floats that rows of words stand for. Products and gathers are built on its input."""

    blocks: Blocks
    only_stores = True

    def infer(self, *inputs: Form) -> Form:
        return Form((inputs[0].shape[0], self.blocks.depth), FLOAT32)

    def reference(self, *inputs: Array) -> Array:
        (words,) = inputs
        return np.concatenate(
            [self.blocks.values(words[x]) for x in self.blocks.shares(len(words))]
        )


@dataclass(frozen=True)
class BlockRows(Movement):
    """Those floats for some rows of words. Each index is clamped."""

    blocks: Blocks

    @property
    def traits(self) -> object:
        return self.blocks

    def infer(self, *inputs: Form) -> Form:
        return Form((*inputs[1].shape, self.blocks.depth), FLOAT32)

    def reference(self, *inputs: Array) -> Array:
        words, indices = inputs
        rows = np.take(words, indices.reshape(-1), 0, mode="clip")
        return Unblocked(self.blocks).reference(rows).reshape(*indices.shape, -1)


@dataclass(frozen=True)
class BlockMatMul(Contraction):
    """`[..., M, padded depth]` by the transpose of the floats that rows of words stand for.

    With an `epsilon`, `a` is first divided by its root mean square and multiplied by a third input.
    """

    blocks: Blocks
    epsilon: float | None = None

    @property
    def traits(self) -> object:
        return self.blocks

    def terms(self, *inputs: Form) -> int:
        return self.blocks.depth

    def infer(self, *inputs: Form) -> Form:
        a, words = inputs[:2]
        if a.shape[-1] != self.blocks.padded_depth:
            raise InputError(f"a {a.shape} must have {self.blocks.padded_depth} columns")
        return Form((*a.shape[:-1], words.shape[0]), FLOAT32)

    def reference(self, *inputs: Array) -> Array:
        a, words = inputs[0][..., : self.blocks.depth].astype(np.float64), inputs[1]
        if self.epsilon is not None:
            a = a / np.sqrt(np.mean(a * a, -1, keepdims=True) + self.epsilon) * inputs[2]
        shares = self.blocks.shares(len(words))
        return np.concatenate([a @ self.blocks.values(words[x]).T for x in shares], -1)


def _fields(packed: Array, bits: int) -> Array:
    """Each byte as several numbers along a new axis, the lowest bits first."""
    return packed[..., None] >> np.arange(0, 8, bits, dtype=UINT8) & (1 << bits) - 1


def _paired(codes: Array, bits: int) -> Array:
    """A byte for each two neighbours, with the low bits of both."""
    pairs = codes.view(UINT16) & ((1 << bits) - 1) * 0x101
    pairs |= pairs >> 8 - bits
    return pairs.astype(UINT8)

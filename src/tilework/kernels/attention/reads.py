"""The runs of values that a work-item of the attention kernels holds in registers."""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.core.symbols import is_multiple, same
from tilework.core.types import FLOAT16
from tilework.graph import build as g
from tilework.graph.fused import is_view
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import (
    Coordinates,
    Index,
    broadcast_from,
    flatten,
    lane_index,
    variable,
)
from tilework.kernels.codegen.vector import Vector, join
from tilework.kernels.codegen.views import source_coordinates
from tilework.ops.base import Input


class Reads(NamedTuple):
    #: The batch and the head.
    at: Coordinates
    #: Channels in one access to the keys and the values.
    piece: int

    def tokens(self, code: Expression, first: str, count: int, gap: int, end: int) -> list[Index]:
        """Those from `end` on are the last again."""
        return [code.clamped(code.ahead(first, i * gap), end) for i in range(count)]

    def quads(
        self, code: Expression, tensor: Value, tokens: Sequence[Index], quad: Index
    ) -> list[Vector]:
        """Four channels of each token, as a vector."""
        return [code.at(tensor, (*self.at, x, quad * 4 + lane_index(4)), 4) for x in tokens]

    def channels(
        self, code: Expression, tensor: Value, tokens: Sequence[Index], quad: Index
    ) -> list[Vector]:
        """The same, as single numbers."""
        firsts = [quad * 4 + i + lane_index(self.piece) for i in range(0, 4, self.piece)]
        pieces = (code.at(tensor, (*self.at, x, i), self.piece) for x in tokens for i in firsts)
        return [piece.part(lane) for piece in pieces for lane in range(self.piece)]

    def lines(
        self, code: Expression, tensor: Value, tokens: Sequence[Index], first: Index, count: int
    ) -> list[list[Vector]]:
        """So many quads of each token, from the channel `first` on."""
        quads = (self.quads(code, tensor, tokens, first // 4 + i) for i in range(count))
        return list(map(list, zip(*quads, strict=True)))

    def products(self, code: Expression, keys: Sequence[Sequence[Vector]]) -> list[Vector]:
        """Of such keys with the template's query."""
        sums = (" + ".join(f"asked_{i}_ * {x}" for i, x in enumerate(key)) for key in keys)
        quads = [code.let("float", 4, text) for text in sums]
        return list(map(code.quad_sum, quads))

    def masks_of_keys(
        self, code: Expression, masks: Sequence[Value], query: Index, keys: Sequence[Index]
    ) -> list[list[Vector]]:
        return [[self.mask(code, mask, [query], key) for mask in masks] for key in keys]

    def mask(self, code: Expression, mask: Value, queries: Sequence[Index], key: Index) -> Vector:
        """A lane for each query, or one for all."""
        rows = queries[:1] if same(mask.shape[2], 1) else queries
        places = (broadcast_from((*self.at, row, key), mask.shape) for row in rows)
        return join([code.at(mask, place, 1) for place in places])

    def halves(self, code: Expression, tensor: Value, token: str, chunk: Index) -> Vector:
        """Eight channels as four words. Past the last token they are zeros."""
        count = code.signature.argument("tokens", tensor.shape[2])
        row = code.clamped(code.ahead(token, 0), tensor.shape[2])
        quads = [self.quads(code, tensor, [row], chunk * 2 + i)[0] for i in range(2)]
        words = self.as_halves(code, quads)
        return code.let("uint", 4, f"{token} < {count} ? {words} : make_uint4(0)")

    def copy(self, code: Expression, tensor: Value, token: str, chunks: int, slot: str) -> str:
        """Sends the template's `chunk` of eight channels to `slot`. Past either end it is zeros."""
        (length, channels), chunk = tensor.shape[2:], variable("chunk", chunks)
        wanted, inside = f"{token} < {code.signature.argument('tokens', length)}", chunk
        if channels < 8 * chunks:
            wanted += f" && chunk < {channels // 8}"
            inside = code.clamped(chunk, max(channels // 8, 1))
        source, row = tensor, code.clamped(code.ahead(token, 0), length)
        at = (*self.at, row, inside * 8 + lane_index(8))
        while is_view(source) and not source.is_constant:
            at, source = source_coordinates(source, at), source.inputs[0]
        start = flatten(at, source.shape).run_start(8)
        is_stored = isinstance(source.op, Input) and source.dtype == FLOAT16
        if is_stored and start is not None and start.alignment(8) == 8 and channels % 8 == 0:
            buffer = code.signature.storage(source).buffer
            return f"copy_async(tile, {slot}, {buffer}, {code.integer(start // 8)}, {wanted});"
        padded = g.pad_axis(tensor, 3, 0, 8 * chunks - channels)
        return f"tile[{slot}] = {self.halves(code, padded, token, chunk)};"

    def as_halves(self, code: Expression, quads: Sequence[Vector]) -> Vector:
        return join([code.packed(x, FLOAT16) for x in quads])

    def mask_by_keys(
        self, code: Expression, mask: Value, query: Index, first: str, distance: int
    ) -> Vector:
        """A lane for each of four keys, which start at a multiple of four."""
        length = mask.shape[3]
        if same(length, 1) or not is_multiple(length, 4):
            keys = (code.clamped(code.ahead(first, distance + i), length) for i in range(4))
            return join([self.mask(code, mask, [query], key) for key in keys])
        quad = code.clamped(code.ahead(f"{first} >> 2", 0) * 4 + distance, length, 4)
        return code.at(mask, broadcast_from((*self.at, query, quad + lane_index(4)), mask.shape), 4)

    def mask_of_sums(
        self, code: Expression, mask: Value, queries: Sequence[Index], distance: int, ragged: bool
    ) -> Vector:
        """For each of two queries, the two keys that lie so far past the template's `pair`."""
        length = mask.shape[3]
        key = variable("pair", length) * 2 + distance
        if ragged:
            keys = [code.clamped(key + i, length) for i in range(2)]
            return join([self.mask(code, mask, [row], x) for row in queries for x in keys])
        places = (broadcast_from((*self.at, x, key + lane_index(2)), mask.shape) for x in queries)
        return join([code.at(mask, place, 2) for place in places])

    def mean(self, code: Expression, quotient: str, drops_nans: bool) -> Vector:
        """Four channels of one query's result, whose shares add up to the template's `total`."""
        is_spoilt = "(is_nan(total) | is_equal(total, 0.0f)) != 0 ? make_float4(0) : "
        return code.let("float", 4, f"{is_spoilt * drops_nans}{quotient}")

    def means(
        self, code: Expression, lanes: int, vector: int, vectors: int, drops_nans: bool
    ) -> list[Vector]:
        """Four channels of the result, from the template's sums."""
        total, zeros, found = f"total_{vector}_", f"make_float{lanes}(0)", []
        is_spoilt = f"is_nan{lanes}({total}) | is_equal{lanes}({total}, {zeros})"
        for i in range(4):
            mean = code.let(
                "float", lanes, f"mixed[(part * 4 + {i}) * {vectors} + {vector}] / {total}"
            )
            if drops_nans:
                mean = code.let("float", lanes, f"choose{lanes}({is_spoilt}, {zeros}, {mean})")
            found.append(mean)
        return found

    def result_of_query(self, code: Expression, queries: int) -> Vector:
        """Four channels that a CPU has left in `scores`."""
        lanes = (f"get_lane(float, scores, {i * queries} + query)" for i in range(4))
        return join([code.let("float", 1, lane) for lane in lanes])

"""The runs of values that a work-item of the attention kernels holds in registers."""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.core.symbols import is_multiple, same
from tilework.core.types import FLOAT16
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import Coordinates, Index, broadcast_from, lane_index
from tilework.kernels.codegen.vector import Vector, join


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

    def mean(self, code: Expression, sums: str, drops_nans: bool) -> Vector:
        """Four channels of one query's result."""
        is_spoilt = "(is_nan(total) | is_equal(total, 0.0f)) != 0 ? make_float4(0) : "
        return code.let("float", 4, f"{is_spoilt * drops_nans}{sums} / total")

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

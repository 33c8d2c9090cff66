"""The runs of values that a work-item of attention.jinja holds in registers."""

from collections.abc import Sequence
from typing import NamedTuple

from tilework.core.symbols import same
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

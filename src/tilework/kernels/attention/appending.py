"""The rows that the attention of one query adds to its caches. `appending.jinja` writes them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tilework.core.symbols import gcd
from tilework.graph import build as g
from tilework.graph.graph import substitute
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.map.overwrite import row_length, written_run


class Appended(NamedTuple):
    """The caches that a step writes. All get one row, at the same place."""

    appends: Sequence[Value]

    def place(self, code: Expression) -> Vector:
        places = self.appends[0].inputs[2]
        return code.at(places, (ZERO,) * places.ndim, 1)

    def versions(self, tensor: Value) -> list[Value]:
        """Keys or values: as they are at the new row, and as they are at all the others."""
        if not self.appends:
            return [tensor]
        new = {x: g.broadcast_to(x.inputs[1], x.shape) for x in self.appends}
        return [substitute(tensor, new), substitute(tensor, {x: x.inputs[0] for x in self.appends})]

    def writes(self, code: Expression) -> Iterator[tuple[int, str]]:
        """For each cache, the number of runs and the statements for one."""
        for append in self.appends:
            widest = max(16 // append.dtype.itemsize, code.signature.capabilities.vector_lanes)
            lanes = gcd(row_length(append), widest)
            buffer, runs = code.signature.storage(append.inputs[0]), append.inputs[1].size // lanes
            yield runs, written_run(code.nested(lanes), append, buffer, lanes)

"""A map over a cache's new rows, which writes each at its place and leaves the others alone."""

import math
from collections.abc import Iterator

from tilework.core.symbols import gcd
from tilework.graph.value import Value
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO, broadcast_from, flatten, unflatten, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.family import Family, ceil_div, type_tag
from tilework.kernels.map.family import MapChoice
from tilework.ops.growth import Overwrite

_REPEATS = 64


class OverwriteFamily(Family):
    """The rows are few, so there is nothing to tune."""

    def space(self) -> Iterator[MapChoice]:
        device = self.capabilities
        repeats = _REPEATS if device.walks_memory else 1
        lanes = gcd(row_length(self.step.root), device.vector_lanes)
        yield MapChoice(lanes, 1, repeats, device.group_sizes(64, serial=[1])[0])

    def cost(self, choice: MapChoice) -> float:
        return 1.0

    def unrolled(self, choice: MapChoice) -> tuple[int, ...]:
        return 1, choice.lanes

    def build(self, choice: MapChoice) -> Value:
        root, lanes = self.step.root, choice.lanes
        runs = root.inputs[1].size // lanes
        signature = Signature(self.capabilities, self.constants)
        code = Expression(signature).nested(lanes)
        return signature.launch(
            "map/map.jinja",
            f"append_{type_tag(root.dtype)}_x{lanes}",
            root.form,
            ceil_div(runs, choice.repeats * choice.group_size),
            choice.group_size,
            run_count=runs,
            is_repeated=choice.repeats > 1,
            repeats=choice.repeats,
            statements=lambda: written_run(code, root, signature.output(root.form), lanes),
        )


def written_run(code: Expression, append: Value, buffer: Storage, lanes: int) -> str:
    """The statements that write the template's `run` of so many of the new elements."""
    assert isinstance(append.op, Overwrite)
    (_, rows, places), axis, length = append.inputs, append.op.axis, row_length(append)
    first = variable("run", rows.size // lanes) * lanes
    *outer, row, column = unflatten(first, (*rows.shape[: axis + 1], length))
    at = (*outer, row, *[ZERO] * (rows.ndim - axis - 1))
    wanted = code.at(places, broadcast_from(at, places.shape), 1)
    place = code.index(wanted, append.shape[axis])
    start = flatten((*outer, place, column), (*append.shape[: axis + 1], length))
    piece = min(lanes, code.signature.capabilities.vector_lanes)
    vectors = [code.run(rows, first + i, piece) for i in range(0, lanes, piece)]
    write = code.store(buffer, start, vectors)
    return f"{code.flush()}\n{write}"


def row_length(root: Value) -> int:
    assert isinstance(root.op, Overwrite)
    return math.prod(root.shape[root.op.axis + 1 :])

"""A CPU's map along rows of any length, in vectors of elements or of whole pixels."""

import math
from dataclasses import dataclass

from tilework.core.symbols import gcd, maximum, minimum, same, surely_at_most
from tilework.core.types import Shape
from tilework.graph.value import Value, ancestry
from tilework.kernels.codegen.buffers import Storage
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import (
    ZERO,
    Coordinates,
    flatten,
    is_long,
    lane_index,
    unflatten,
    variable,
)
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, interleaved
from tilework.kernels.family import ceil_div, type_tag
from tilework.ops.elementwise import Pointwise, Where
from tilework.ops.movement import Sample

# A CPU's work-item makes this many runs. With open sizes it is as few as give enough work-items.
FEW_REPEATS, MANY_REPEATS, _ENOUGH_ITEMS = 64, 1024, 256


def repeats_for(runs: int) -> int:
    return minimum(maximum(runs // _ENOUGH_ITEMS, FEW_REPEATS), MANY_REPEATS)


def pixel_grid(shape: Shape) -> Shape:
    """The axes before the channels, up to the last that is long."""
    return shape[: max((axis + 1 for axis, n in enumerate(shape[:-1]) if is_long(n)), default=1)]


@dataclass(frozen=True)
class Strips:
    root: Value
    signature: Signature
    #: The rows are those of an image, and the last axis has each pixel's channels.
    by_pixels: bool

    @property
    def _grid(self) -> Shape:
        return pixel_grid(self.root.shape) if self.by_pixels else self.root.shape

    def launch(self, lanes: int, downward: bool) -> Value:
        """Neighbouring work-items go `downward` if they then read neighbouring memory."""
        *outer, width = self._grid
        rows = math.prod(outer)
        strip_width = lanes * repeats_for(rows * width // lanes)
        strips = maximum(width // strip_width, 1)
        band_height = maximum(strip_width // maximum(width, 1), 1)
        order = [("strip", strips), ("band", ceil_div(rows, band_height))]
        return self.signature.launch(
            "map/strips.jinja",
            f"map_{type_tag(self.root.dtype)}_{'pixels' if self.by_pixels else 'strips'}_x{lanes}",
            self.root.form,
            strips * ceil_div(rows, band_height),
            1,
            code=Expression(self.signature),
            order=order[::-1] if downward else order,
            row_length=width,
            rows=rows,
            strips=strips,
            strip_width=strip_width,
            band_height=band_height,
            lanes=lanes,
            may_be_short=not surely_at_most(lanes, width),
            statements=self._statements,
        )

    def _statements(self, code: Expression, lanes: int) -> str:
        *outer, width = self._grid
        row = unflatten(variable("row", math.prod(outer)), tuple(outer))
        column = variable("column", width - lanes + 1)
        if self.by_pixels and (unit := gcd(width, lanes)) > 1:
            # Neighbours that share their source, as a camera's pixels do, are known by this.
            units = variable(f"(column >> {unit.bit_length() - 1})", (width - lanes) // unit + 1)
            column = code.pinned(units) * unit
        between = [ZERO] * (self.root.ndim - len(outer) - 2)
        channels = (
            [(*between, ZERO + n) for n in range(self.root.shape[-1])] if self.by_pixels else [()]
        )
        places = [(*row, column + lane_index(lanes), *channel) for channel in channels]
        if (choice := self._choice_of_samples()) is None or lanes == 1:
            return self._written(code, places, lanes, [{}] * len(places))
        test, _, other = choice.inputs
        tests = dict.fromkeys(code.broadcast_at(test, at, lanes).text for at in places)
        others = [{choice: code.broadcast_at(other, at, lanes)} for at in places]
        return (
            f"{code.flush()}\nif (any_lane{lanes}({' | '.join(tests)})) {{\n"
            f"{self._written(code.nested(), places, lanes, [{}] * len(places))}\n}} else {{\n"
            f"{self._written(code.nested(), places, lanes, others)}\n}}"
        )

    def _written(
        self,
        code: Expression,
        places: list[Coordinates],
        lanes: int,
        given: list[dict[Value, Vector]],
    ) -> str:
        result: Storage = self.signature.output(self.root.form)
        vectors = [code.at(self.root, at, lanes, x) for at, x in zip(places, given, strict=True)]
        if len(vectors) > 1:
            vectors = interleaved(list(map(code.named, vectors)))
        start = flatten(places[0], self.root.shape).at_lane(0)
        writes = [code.store_unaligned(result, start + n * lanes, x) for n, x in enumerate(vectors)]
        return "\n".join([code.flush(), *writes])

    def _choice_of_samples(self) -> Value | None:
        """A last choice between an image's samples and a constant, as at a warp's border."""
        node = self.root
        while isinstance(node.op, Pointwise) and same(node.shape, self.root.shape):
            if isinstance(node.op, Where) and node.inputs[2].is_constant:
                terms = ancestry(node.inputs[1:2], lambda x: x.is_constant)
                return node if any(isinstance(x.op, Sample) for x in terms) else None
            sources = [x for x in node.inputs if not x.is_constant]
            if len(sources) != 1:
                break
            node = sources[0]
        return None

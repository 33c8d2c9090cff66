"""A matrix product or a convolution as `batches` of `[rows, depth]` by `[depth, columns]`."""

import math
from collections.abc import Callable
from copy import copy as copied
from dataclasses import replace
from typing import Literal, NamedTuple, Self

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import gcd, hint, is_multiple, is_open, same
from tilework.core.types import FLOAT16, Shape
from tilework.graph import build as g
from tilework.graph.fused import narrowed
from tilework.graph.value import Value
from tilework.kernels.codegen.views import view_of
from tilework.kernels.family import likely_sizes
from tilework.ops.contraction import Conv

#: What one multiplication takes: floats, bytes widened to ints, or words of bytes or of halves.
Cell = Literal["float", "int", "uint"]
# A tap of fewer cells is too short for a loop of its own.
_SHORT_TAP = 8


class Workload(NamedTuple):
    """A product's side of its cost, in plain numbers."""

    batches: int
    rows: int
    columns: int
    cells: int
    #: The rows of a matrix, and open ones, must seldom change the kernel with their number.
    has_exact_rows: bool
    #: The greatest power of two, up to 16, that the columns are sure to be a multiple of.
    alignment: int


class Product:
    """`a` keeps its own shape, with a convolution's groups on an axis before its channels."""

    def __init__(
        self,
        anchor: Value,
        capabilities: Capabilities,
        is_direct: bool = False,
        may_pair: bool = False,
    ) -> None:
        """It `is_direct` for `direct.py`. If it `may_pair`, short sums may be halves."""
        self.anchor = anchor
        self.conv = anchor.op if isinstance(anchor.op, Conv) else None
        a, b = map(narrowed, anchor.inputs)
        self.window: Shape = (1, 1)
        if self.conv is not None:
            groups = self.conv.groups
            self.window = b.shape[1:3]
            self.batch_shape: Shape = (groups,)
            self.row_shape = anchor.shape[:3]
            self.a = g.reshape(a, (*a.shape[:3], groups, -1))
            self.b = g.transpose(g.reshape(b, (groups, b.shape[0] // groups, -1)), (0, 2, 1))
        elif same(math.prod(b.shape[:-2]), 1):
            self.batch_shape, self.row_shape = (), a.shape[:-1]
            self.a, self.b = a, g.reshape(b, b.shape[-2:])
        else:
            self.batch_shape, self.row_shape = anchor.shape[:-2], a.shape[-2:-1]
            self.a, self.b = g.broadcast_to(a, self.batch_shape + a.shape[-2:]), b
        self.batches, self.rows = math.prod(self.batch_shape), math.prod(self.row_shape)
        self.has_one_row = same(self.rows, 1)
        self.depth, self.columns = self.b.shape[-2:]
        self.channels = self.a.shape[-1]
        self.taps = math.prod(self.window)
        has_dot = "dot" in capabilities.features
        #: Each cell is two halves, and two sums of halves take their products.
        self.in_pairs = may_pair and self._suits_pairs(capabilities)
        #: Words of bytes are taken apart in registers, so that each read is wide.
        self.unpacks = a.dtype.kind != "f" and not has_dot and is_direct
        in_words = self.in_pairs if a.dtype.kind == "f" else has_dot or self.unpacks
        self.cell: Cell = "uint" if in_words else "float" if a.dtype.kind == "f" else "int"
        #: The device multiplies only unsigned bytes by signed ones.
        self.mixes = self.cell == "uint" and "mixed_dot" in capabilities.features
        #: So `a` is moved by 128 to the other sign, and the product of that 128 is taken off.
        self.flips = self.mixes and a.dtype == b.dtype
        #: Elements of the contracted axis in one cell.
        self.cell_depth = 4 // a.dtype.itemsize if in_words else 1
        self.cells = self.depth // self.cell_depth
        #: It reads a copy of the image that has its border.
        self.has_border = is_direct and self._has_poor_taps()
        #: The taps of a row of the window are read as one run.
        self.joins_taps = self.has_border and self._taps_follow_on
        #: The parts of the depth that each lie together in `a`'s memory.
        self.runs = self.window[0] if self.joins_taps else self.taps

    @property
    def is_padded(self) -> bool:
        return self.conv is not None and not same(self.conv.padding, ((0, 0), (0, 0)))

    @property
    def is_masked(self) -> bool:
        """Its reads must test for the border."""
        return self.is_padded and not self.has_border

    def with_border(self, copy: Callable[[Value], Value]) -> Self:
        """The same convolution with no padding, of an image whose pixels follow each other."""
        assert self.conv
        other, view = copied(self), view_of(self.a)
        other.conv = replace(self.conv, padding=((0, 0), (0, 0)))
        is_dense = view and same(view.strides[2::2], (self.channels, min(self.channels - 1, 1)))
        if self.is_padded or not is_dense:
            other.a = copy(
                g.pad(self.a, [(0, 0), *self.conv.padding, (0, 0), (0, 0)], self.conv.fill)
            )
        return other

    @property
    def _taps_follow_on(self) -> bool:
        conv = self.conv
        return conv is not None and conv.groups == conv.dilation[1] == 1 < self.window[1]

    def _has_poor_taps(self) -> bool:
        if not (self.conv and (self.is_padded or self._taps_follow_on)):
            return False
        cells = self.channels // self.cell_depth
        # Floats that are read one by one would each need a mask too.
        is_odd = self.cell == "float" and self.is_padded and not is_multiple(cells, 2)
        return cells < _SHORT_TAP or is_odd

    def _suits_pairs(self, device: Capabilities) -> bool:
        if device.multiplies_halves or device.half_rate < 2 or "half" not in device.features:
            return False
        are_halves = self.a.dtype == self.b.dtype == FLOAT16
        return are_halves and self.b.is_constant and is_multiple(self.channels, 2)

    @property
    def workloads(self) -> list[Workload]:
        """At the present sizes and, if some are open, at others that are likely."""
        has_exact_rows = self.conv is not None and not is_open(self.rows)
        return [
            Workload(
                hint(self.batches), rows, columns, cells, has_exact_rows, gcd(self.columns, 16)
            )
            for rows, columns, cells in likely_sizes(self.rows, self.columns, self.cells)
        ]

    @property
    def accumulator(self) -> str:
        return "float" if self.a.dtype.kind == "f" else "int"

    @property
    def signs(self) -> str:
        """Of the two operands' bytes, as the dialect's dot products spell them."""
        return "".join("s" if x.dtype.kind == "i" else "u" for x in (self.a, self.b))

    @property
    def operands(self) -> str:
        """As matrix units spell them, if they can take this product."""
        return "half" if self.cell == "float" else self.signs

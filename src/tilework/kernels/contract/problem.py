"""A matrix product or a convolution as `batches` of `[rows, depth]` by `[depth, columns]`."""

import math
from typing import Literal, NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import gcd, hint, is_open, same
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.fused import behind_widening
from tilework.graph.value import Value
from tilework.kernels.family import likely_sizes
from tilework.ops.contraction import Conv

#: What one multiplication takes: floats, bytes widened to ints, or words of four bytes.
Cell = Literal["float", "int", "uint"]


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

    def __init__(self, anchor: Value, capabilities: Capabilities) -> None:
        self.anchor = anchor
        self.conv = anchor.op if isinstance(anchor.op, Conv) else None
        a, b = map(behind_widening, anchor.inputs)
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
        self.cell: Cell = "float" if a.dtype.kind == "f" else "uint" if has_dot else "int"
        #: The device multiplies only unsigned bytes by signed ones.
        self.mixes = self.cell == "uint" and "mixed_dot" in capabilities.features
        #: So `a` is moved by 128 to the other sign, and the product of that 128 is taken off.
        self.flips = self.mixes and a.dtype == b.dtype
        #: Elements of the contracted axis in one cell.
        self.cell_depth = 4 if self.cell == "uint" else 1
        self.cells = self.depth // self.cell_depth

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
        return "float" if self.cell == "float" else "int"

    @property
    def signs(self) -> str:
        """Of the two operands' bytes, as the dialect's dot products spell them."""
        return "".join("s" if x.dtype.kind == "i" else "u" for x in (self.a, self.b))

    @property
    def operands(self) -> str:
        """As matrix units spell them, if they can take this product."""
        return "half" if self.cell == "float" else self.signs

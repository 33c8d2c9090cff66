"""A convolution and the depthwise one after it, with local memory between them."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.fused import behind_widening
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import ZERO, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.contract.epilogue import copier
from tilework.kernels.contract.loaders import ColumnLoader, RowLoader
from tilework.kernels.contract.problem import Product
from tilework.kernels.contract.sums import multiply_add
from tilework.kernels.depthwise.family import likely_shapes
from tilework.kernels.family import Family, ceil_div, geometric_mean, type_tag
from tilework.ops.contraction import Conv

_LANES = 4
_TILES = ((2, 2), (2, 7), (4, 4), (4, 7), (7, 7), (7, 14), (14, 14))


class PairedChoice(NamedTuple):
    """A group makes `height` by `width` pixels of `vectors` of four channels."""

    height: int
    width: int
    vectors: int
    group_size: int


class PairedFamily(Family):
    @cached_property
    def _product(self) -> Product:
        return Product(self.step.anchors[0], self.capabilities)

    def space(self) -> Iterator[PairedChoice]:
        device = self.capabilities
        sizes = device.group_sizes(64, serial=[64])
        for tile, vectors, size in itertools.product(_TILES, (1, 2, 4, 8), sizes):
            choice = PairedChoice(*tile, vectors, size)
            cells = math.prod(self._patch(choice)) * vectors
            fits = 4 * _LANES * cells <= device.local_memory_bytes and cells <= 8 * size
            if fits and (size == sizes[0] or cells > size // 2):
                yield choice

    def cost(self, choice: PairedChoice) -> float:
        between, result = (likely_shapes(anchor.shape) for anchor in self.step.anchors)
        return geometric_mean(map(self._cost_at, between, result, itertools.repeat(choice)))

    expected_cost = cost

    def _cost_at(self, between: Shape, result: Shape, choice: PairedChoice) -> float:
        """The time to issue all the loads, and that of one work-item's chain of them."""
        pixels, cells = math.prod(self._patch(choice)), self._product.cells
        made = math.prod(map(min, self._patch(choice), between[1:3])) * choice.vectors
        rounds = ceil_div(pixels * choice.vectors, choice.group_size)
        groups = ceil_div(math.prod(_grid(result, choice)), self.capabilities.compute_units)
        loads = groups * made * (cells * (1 + 1 / choice.vectors) + 60) / 32
        waves = ceil_div(groups * choice.group_size, 512)
        return loads + waves * rounds * (25 * cells + 150)

    def unrolled(self, choice: PairedChoice) -> tuple[int, ...]:
        return (1,)

    def build(self, choice: PairedChoice) -> Value:
        (dense, depthwise), root, product = self.step.anchors, self.step.root, self._product
        image, weights = depthwise.inputs
        taps = g.transpose(g.reshape(behind_widening(weights), (weights.shape[0], -1)))
        signature = Signature(self.capabilities, self.constants)
        grid = _grid(depthwise.shape, choice)
        a = RowLoader(product, copier(self), _LANES)
        return signature.launch(
            "depthwise/paired.jinja",
            f"conv_{type_tag(product.b.dtype)}_depthwise_{choice.height}x{choice.width}",
            root.form,
            math.prod(grid),
            choice.group_size,
            code=Expression(signature),
            choice=choice,
            product=product,
            a=a,
            # Loads that are under way together, so that their waits overlap.
            pieces=max(
                n for n in range(1, 9) if product.cells // a.piece % n == 0 and n * a.piece <= 16
            ),
            b=ColumnLoader(product, copier(self), _LANES, None),
            dense=dense,
            image=image,
            depthwise=depthwise,
            root=root,
            taps=taps,
            window=weights.shape[1:3],
            patch=self._patch(choice),
            grid=grid,
            base="float" if depthwise.dtype.kind == "f" else "int",
            multiply_add=multiply_add,
            variable=variable,
            zero=ZERO,
            Vector=Vector,
        )

    def _patch(self, choice: PairedChoice) -> Shape:
        """The pixels between the two convolutions that one group needs."""
        depthwise = self.step.anchors[1]
        assert isinstance(depthwise.op, Conv)
        window, stride = depthwise.inputs[1].shape[1:3], depthwise.op.stride
        sides = zip(choice[:2], stride, window, depthwise.op.dilation, strict=True)
        return tuple((n - 1) * step + (size - 1) * gap + 1 for n, step, size, gap in sides)


def _grid(shape: Shape, choice: PairedChoice) -> Shape:
    return tuple(map(ceil_div, shape, (1, choice.height, choice.width, _LANES * choice.vectors)))

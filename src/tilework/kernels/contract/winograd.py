"""A 3x3 convolution with fewer multiplications: two transforms around one batched product.

A tile of `side` by `side` results is `A.T @ (G @ w @ G.T * B.T @ patch @ B) @ A`. Summed over the
channels, each position is a product of `[tiles, channels]` by `[channels, filters]`.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tilework.core.capabilities import MAX_INDEX, MAX_LOOP_ITERATIONS
from tilework.core.spec import Form
from tilework.core.symbols import hint, same
from tilework.core.types import FLOAT16, FLOAT32, Array
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_widening, narrowed
from tilework.graph.graph import substitute
from tilework.graph.value import Value, apply, placeholder
from tilework.kernels.codegen.block import Block
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, suffix
from tilework.kernels.codegen.views import View
from tilework.kernels.contract.epilogue import Epilogue, copier
from tilework.kernels.contract.loaders import viewed
from tilework.kernels.contract.tiles import Tiling
from tilework.kernels.family import Family, ceil_div, per_word, type_tag
from tilework.ops.base import Op
from tilework.ops.contraction import Conv

Matrix = list[list[float]]


class Transforms(NamedTuple):
    patch: Matrix
    weights: Matrix
    sums: Matrix


#: By the side of a tile. Both interpolate at 1, so an input's offset reaches one position only.
TRANSFORMS = {
    # No transformed patch exceeds its largest pixel, so halves can hold it.
    2: Transforms(
        [[0.5, 0, -0.5, 0], [0, 0.5, 0.5, 0], [0, -0.5, 0.5, 0], [0, -0.5, 0, 0.5]],
        [[1, 0, 0], [0.5, 0.5, 0.5], [0.5, -0.5, 0.5], [0, 0, 1]],
        [[2, 2, 2, 0], [0, 2, -2, 2]],
    ),
    # At 0, 1, -1, 1/2 and -2. The usual 2 in the place of 1/2 has 1.6 times the error.
    4: Transforms(
        [
            [1, -1.5, -2, 1.5, 1, 0],
            [0, -1, 0.5, 2.5, 1, 0],
            [0, 1, -2.5, 0.5, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 0.5, -1, -0.5, 1, 0],
            [0, 1, -1.5, -2, 1.5, 1],
        ],
        [
            [1, 0, 0],
            [1 / 3, 1 / 3, 1 / 3],
            [-1 / 3, 1 / 3, -1 / 3],
            [-16 / 15, -8 / 15, -4 / 15],
            [1 / 15, -2 / 15, 4 / 15],
            [0, 0, 1],
        ],
        [
            [1, 1, 1, 1, 1, 0],
            [0, 1, -1, 0.5, -2, 0],
            [0, 1, 1, 0.25, 4, 0],
            [0, 1, -1, 0.125, -8, 1],
        ],
    ),
}
# The error grows as the root of the channels, and is half the tolerance at the most.
_FEWEST_CHANNELS, _MOST_CHANNELS = 8, 1536
# In multiplications: transforming one element, and fetching one weight.
_TRANSFORM_COST, _WEIGHT_COST = 24, 16
# Of a work-item's registers. The rest hold addresses.
_PATCH_SHARE = 0.6


@dataclass(frozen=True)
class WinogradWeights(Op):
    """From `[filters, 3, 3, channels]` to `[positions, channels, filters]`."""

    side: int

    def infer(self, *inputs: Form) -> Form:
        filters, _, _, channels = inputs[0].shape
        return Form(((self.side + 2) ** 2, channels, filters), FLOAT32)

    def reference(self, *inputs: Array) -> Array:
        filters, _, _, channels = inputs[0].shape
        taps = inputs[0].transpose(1, 2, 3, 0).astype(np.float64, order="C").reshape(9, -1)
        matrix = np.array(TRANSFORMS[self.side].weights)
        positions = [(row @ taps).astype(FLOAT32) for row in np.kron(matrix, matrix)]
        return np.reshape(positions, (-1, channels, filters))


def winograds(family: Family) -> dict[int, "Winograd"]:
    """Those that can compute the family's step, by their sides."""
    anchor = family.step.anchors[0]
    conv, weights = anchor.op, behind_widening(anchor.inputs[1])
    if not (isinstance(conv, Conv) and anchor.dtype == FLOAT32 and weights.is_constant):
        return {}
    filters, height, width, channels = weights.shape
    if not same((height, width, *conv.stride, *conv.dilation, conv.groups), (3, 3, *[1] * 5)):
        return {}
    if min(filters, channels) < _FEWEST_CHANNELS or channels > _MOST_CHANNELS:
        return {}
    return {side: way for side in TRANSFORMS if (way := Winograd(family, side)).fits()}


class Winograd:
    """One size of tile for one step. Its choices are those of its product."""

    def __init__(self, family: Family, side: int) -> None:
        self._family, self._side, self._positions = family, side, (side + 2) ** 2
        step, self._anchor = family.step, family.step.anchors[0]
        self._x, self._weights = map(narrowed, self._anchor.inputs)
        self._filters, self._channels = self._anchor.shape[3], self._weights.shape[3]
        #: Of the images, and of the rows and columns of tiles in each.
        self._grid = list(map(ceil_div, self._anchor.shape, (1, side, side)))
        self._tiles = math.prod(self._grid)
        # Rounding the small transforms loses as much again as `precision="fp16"` has already lost.
        stored = {self._x.dtype, self._weights.dtype, step.root.dtype}
        rounds = step.is_watched and stored == {FLOAT16} and side == 2 and self._channels % 2 == 0
        shape = self._positions, self._tiles, self._channels
        self._patches = placeholder(Form(shape, FLOAT16 if rounds else FLOAT32))

    def fits(self) -> bool:
        device, tiles = self._family.capabilities, hint(self._tiles)
        sides = sorted((tiles, self._channels, self._filters + 64))
        largest = self._positions * sides[1] * sides[2]
        # A tile that is not finite is computed again, with these loops.
        iterations = self._side**2 * 9 * (self._channels // math.gcd(self._channels, 4) + 3)
        return largest <= min(device.max_buffer_bytes // 4, MAX_INDEX) and (
            iterations <= MAX_LOOP_ITERATIONS or not device.limits_loops
        )

    @cached_property
    def _product(self) -> Family:
        weights = g.convert(apply(WinogradWeights(self._side), self._weights), self._patches.dtype)
        step = Fused(
            (self._patches,), g.matmul(self._patches, weights), self._family.step.is_watched
        )
        return type(self._family)(step, self._family.capabilities)

    def space(self) -> Iterator[Tiling]:
        return (tiling._replace(winograd=self._side) for tiling in self._product.space())

    def cost(self, choice: Tiling) -> float:
        return self._scale * self._product.cost(choice._replace(winograd=0))

    @cached_property
    def _scale(self) -> float:
        """Where it should win, its best choice comes just after the direct sum's best.

        The two then take turns in a search, which leans to whichever proves faster.
        """
        family, device = self._family, self._family.capabilities
        pixels, tiles = hint(math.prod(self._anchor.shape[:3])), hint(self._tiles)
        share = self._positions * (tiles + _WEIGHT_COST) / (9 * (pixels + _WEIGHT_COST))
        share *= 1 + _TRANSFORM_COST * (1 / self._channels + 1 / self._filters)
        if self._x.dtype == self._weights.dtype != self._patches.dtype:
            share *= 8 if device.has_matrix_units else device.half_rate
        direct, product = (x.cost(x.default()) for x in (family, self._product))
        return max(share, 1.001) * direct / product

    def build(self, choice: Tiling) -> Value:
        image = viewed(
            self._x,
            copier(self._family),
            lambda view: (
                same(view.strides[-1], 1)
                and view.run(self._channels, 4) == math.gcd(self._channels, 4)
            ),
        )
        sums = self._product.build(choice._replace(winograd=0))
        return self._finished(substitute(sums, {self._patches: self._transformed(image)}), image)

    def _transformed(self, image: View) -> Value:
        lanes = max(self._lanes(self._channels, self._positions), per_word(self._patches.dtype))
        signature, form = Signature(self._family.capabilities), self._patches.form
        return self._launch("patches", signature, form, self._channels, lanes, image=image)

    def _finished(self, sums: Value, image: View) -> Value:
        """If the epilogue's operands leave no buffer for the image, a further launch applies it."""
        family, taps = self._family, g.reshape(g.move_axis(self._weights, 0, -1), (9, -1))
        lanes = self._lanes(self._filters, self._side**2 + 2)
        for narrowest in (1, lanes + 1):
            epilogue = Epilogue(family, self._anchor.shape, lanes, narrowest=narrowest)
            signature = epilogue.signature(taps)
            fields = {"image": image, "sums": sums, "taps": taps, "epilogue": epilogue}
            launch = self._launch("tiles", signature, epilogue.form, self._filters, lanes, **fields)
            if len(launch.inputs) < family.capabilities.max_buffers:
                break
        return epilogue.finish(launch)

    def _lanes(self, channels: int, vectors: int) -> int:
        """For a work-item that holds so many vectors. A CPU has its cache for those that spill."""
        device = self._family.capabilities
        lanes = math.gcd(channels, device.vector_lanes)
        room = math.inf if device.has_simd_compiler else _PATCH_SHARE * device.registers
        while lanes > 1 and lanes * vectors > room:
            lanes //= 2
        return lanes

    def _launch(
        self, name: str, signature: Signature, form: Form, depth: int, lanes: int, **fields: object
    ) -> Value:
        """A work-item takes `lanes` of the `depth` channels of one tile."""
        group_size = signature.capabilities.group_sizes(64, serial=[16])[0]
        return signature.launch(
            f"contract/winograd_{name}.jinja",
            f"winograd_{type_tag(form.dtype)}_{name}_{self._side}x{self._side}",
            form,
            ceil_div(self._tiles * (depth // lanes), group_size),
            group_size,
            code=Expression(signature),
            side=self._side,
            lanes=lanes,
            n=suffix(lanes),
            grid=[*self._grid, depth // lanes],
            tasks=self._tiles * (depth // lanes),
            conv=self._anchor.op,
            shape=self._anchor.shape,
            image_shape=self._x.shape,
            transforms=TRANSFORMS[self._side],
            scaled=_scaled,
            weighted=_weighted,
            folded=_folded,
            variable=variable,
            Vector=Vector,
            **fields,
        )


def _scaled(operand: object, factor: float) -> str:
    return "-" * (factor < 0) + f"{operand}" + f" * {float(abs(factor))}f" * (abs(factor) != 1)


def _weighted(factors: Sequence[float], names: str) -> str:
    """A sum of the variables whose numbers go into the format `names`."""
    order = sorted(range(len(factors)), key=lambda i: factors[i] != 1)
    return " + ".join(_scaled(names % i, factors[i]) for i in order if factors[i]).replace(
        "+ -", "- "
    )


def _folded(code: Block, operator: str, vector: Vector) -> Vector:
    """All its lanes, with `operator` between them."""
    while lanes := vector.lanes // 2:
        text = f"{vector.part(0, lanes)} {operator} {vector.part(lanes, lanes)}"
        vector = code.let(vector.base, lanes, text)
    return vector

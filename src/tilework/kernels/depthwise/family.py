"""The depthwise family's parameter space."""

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator

from tilework.core.symbols import hint, surely_at_most
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.graph.fused import behind_widening
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import variable
from tilework.kernels.codegen.vector import Vector
from tilework.kernels.contract.epilogue import Epilogue, copier
from tilework.kernels.contract.loaders import viewed
from tilework.kernels.depthwise.choice import DepthwiseChoice
from tilework.kernels.depthwise.staged import patch_of, staged_choices, staged_cost
from tilework.kernels.family import (
    Family,
    ceil_div,
    geometric_mean,
    likely_sizes,
    spill_factor,
    type_tag,
)
from tilework.ops.contraction import Conv

_MOST_PRODUCTS = 200


class DepthwiseFamily(Family):
    def space(self) -> Iterator[DepthwiseChoice]:
        anchor, device = self.step.anchors[0], self.capabilities
        taps = math.prod(anchor.inputs[1].shape[1:3])
        lanes = math.gcd(anchor.shape[3], device.vector_lanes)
        sizes = device.group_sizes(64, serial=[16])
        _, rows, columns, _ = likely_shapes(anchor.shape)[-1]
        for height, width in itertools.product((1, 2, 4), (1, 2, 4, 7)):
            fits = height <= rows and width <= columns
            unrolled = self._window[1] if height == 1 else taps
            if height * width == 1 or (fits and height * width * unrolled <= _MOST_PRODUCTS):
                for size, images in itertools.product(sizes, self.image_counts):
                    yield DepthwiseChoice(height, width, lanes, size, images)
        yield from staged_choices(anchor, device)

    def cost(self, choice: DepthwiseChoice) -> float:
        shapes, pixels = likely_shapes(self.step.anchors[0].shape), choice.height * choice.width
        if choice.strips:
            costs = (staged_cost(choice, x, self._window, self.capabilities) for x in shapes)
            return geometric_mean(costs)
        if self.capabilities.walks_memory:
            # A small image takes little time in any tile.
            items = math.prod(choice.grid(shapes[-1]))
            return items * self._work(choice) * (1 + 0.02 * pixels)
        crowding = 1 + pixels / 16 + 0.01 * abs(math.log2(choice.group_size / 128))
        fewest = 1024 * self.capabilities.compute_units
        busy = geometric_mean(max(math.prod(choice.grid(x)), fewest) for x in shapes)
        crowding *= spill_factor(self._registers(choice), self.capabilities)
        # These take several times the code.
        if self.capabilities.reads_directly and (choice.height > 1 or choice.width > 4):
            crowding *= 4
        return busy * self._work(choice) * crowding

    expected_cost = cost

    def _work(self, choice: DepthwiseChoice) -> int:
        """The instructions of one work-item."""
        taps, pixels = math.prod(self._window), choice.height * choice.width
        return 3 * (math.prod(self._patch(choice)) + taps) + pixels * (taps + 4) + 20

    def _goes_row_by_row(self, choice: DepthwiseChoice) -> bool:
        """A small GPU's cache of instructions holds a loop, and not a whole window.

        Elsewhere, a loop lets a wide tile share the pixels of a large window.
        """
        is_long = choice.width * math.prod(self._window) > _MOST_PRODUCTS
        return (self.capabilities.reads_directly or is_long) and choice.height == 1 < self._window[
            0
        ]

    def _registers(self, choice: DepthwiseChoice) -> int:
        """For the sums, the weights that are still to be used again, and each column's place."""
        (down, across), pixels = self._window, choice.height * choice.width
        weights = min(choice.height, down) * across if pixels > 1 else 1
        return choice.lanes * (pixels + weights + 1) + 2 * self._patch(choice)[1] + 16

    @property
    def _window(self) -> Shape:
        return self.step.anchors[0].inputs[1].shape[1:3]

    def _patch(self, choice: DepthwiseChoice) -> list[int]:
        """The rows and the columns that a work-item reads."""
        conv = self.step.anchors[0].op
        assert isinstance(conv, Conv)
        return [len(x) for x in map(_readers, choice, self._window, conv.stride, conv.dilation)]

    def unrolled(self, choice: DepthwiseChoice) -> tuple[int, ...]:
        return ((1 if choice.strips else choice.height) * choice.width,)

    def build(self, choice: DepthwiseChoice) -> Value:
        anchor, lanes = self.step.anchors[0], choice.lanes
        conv = anchor.op
        assert isinstance(conv, Conv)
        x, weights = map(behind_widening, anchor.inputs)
        image, taps = (
            viewed(
                value,
                copier(self),
                lambda view: (
                    view.run(lanes, lanes) == lanes and surely_at_most(view.strides[-1], 1)
                ),
            )
            for value in (x, g.transpose(g.reshape(weights, (weights.shape[0], -1))))
        )
        epilogue = Epilogue(self, anchor.shape, lanes)
        signature = epilogue.signature(taps.source)
        signature.read_as_images([image.source, taps.source][: choice.images])
        grid = choice.grid(anchor.shape)
        tile = f"{'staged_' * bool(choice.strips)}{choice.height}x{choice.width}x{lanes}"
        launch = signature.launch(
            f"depthwise/{'staged' if choice.strips else 'depthwise'}.jinja",
            f"depthwise_{type_tag(x.dtype)}_{tile}",
            epilogue.form,
            ceil_div(math.prod(grid), 1 if choice.strips else choice.group_size),
            choice.group_size,
            code=Expression(signature),
            choice=choice,
            conv=conv,
            shape=anchor.shape,
            image_shape=x.shape,
            window=weights.shape[1:3],
            base="float" if anchor.dtype.kind == "f" else "int",
            # Such a GPU multiplies floats far faster, and they hold any window's sum of bytes.
            in_floats=anchor.dtype.kind == "i" and self.capabilities.reads_directly,
            in_loop=self._goes_row_by_row(choice),
            in_pairs=anchor.dtype.kind == "i"
            and lanes >= 4
            and "mixed_dot" in self.capabilities.features,
            image=image,
            taps=taps,
            readers=list(map(_readers, choice, weights.shape[1:3], conv.stride, conv.dilation)),
            patch=patch_of(choice, self._window),
            grid=grid,
            tasks=math.prod(grid),
            epilogue=epilogue,
            variable=variable,
            Vector=Vector,
        )
        return epilogue.finish(launch)


def likely_shapes(shape: Shape) -> list[Shape]:
    """Of an image whose sides may be open."""
    return [(hint(shape[0]), *sides, hint(shape[3])) for sides in likely_sizes(*shape[1:3])]


@functools.cache
def _readers(
    outputs: int, taps: int, stride: int, dilation: int
) -> dict[int, list[tuple[int, int]]]:
    """Along one axis: for each pixel of a patch, the outputs that read it and with which tap."""
    readers = defaultdict(list)
    for output, tap in itertools.product(range(outputs), range(taps)):
        readers[output * stride + tap * dilation].append((output, tap))
    return dict(sorted(readers.items()))

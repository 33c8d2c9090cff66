"""The map family's parameter space."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.family import Family, ceil_div, per_word, powers_of_two, type_tag
from tilework.ops.movement import Movement, Reshape


class MapChoice(NamedTuple):
    lanes: int
    vectors: int
    repeats: int
    group_size: int


class MapFamily(Family):
    def space(self) -> Iterator[MapChoice]:
        root, device = self.step.root, self.capabilities
        groups = [1] if device.serial_groups else powers_of_two(64, min(device.max_group_size, 256))
        for lanes in powers_of_two(per_word(root.dtype), device.vector_lanes):
            for vectors in (1, 2, 4) if lanes == device.vector_lanes else (1,):
                if vectors == 1 or root.size % (lanes * vectors) == 0:
                    for repeats in (64, 1024) if device.serial_groups else (1,):
                        yield from (MapChoice(lanes, vectors, repeats, size) for size in groups)

    def cost(self, choice: MapChoice) -> float:
        root, device = self.step.root, self.capabilities
        # Vectors that straddle rows are gathered lane by lane, which is slow to compile and to run.
        moves = any(
            (isinstance(node.op, Movement) and not isinstance(node.op, Reshape))
            or any(1 < source.size < node.size for source in node.inputs)
            for node in self.step.nodes
        )
        row = root.shape[-1] if moves and root.ndim else 0
        span = choice.lanes * choice.vectors
        best = math.gcd(row, max(16 // root.dtype.itemsize, device.vector_lanes))
        if root.size < 4096 * device.compute_units:
            best = min(best, device.vector_lanes)
        repeats = 1024 if root.size > 1 << 18 else 64
        misfit = abs(math.log2(choice.group_size / 128)) + (choice.repeats != repeats)
        return abs(math.log2(span / best)) + 0.1 * misfit

    def build(self, choice: MapChoice) -> Value:
        root = self.step.root
        span = choice.lanes * choice.vectors
        runs = ceil_div(root.size, span)
        signature = Signature(self.capabilities, self.constants)
        return signature.launch(
            "map/map.jinja",
            f"map_{type_tag(root.dtype)}_x{span}",
            root.form,
            ceil_div(runs, choice.repeats * choice.group_size),
            choice.group_size,
            code=Expression(signature).nested(span, ragged=root.size % span > 0),
            choice=choice,
            root=root,
            run_count=runs,
            start=variable("run", runs) * span,
        )

"""The attention family's parameter space."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tilework.core.types import FLOAT32
from tilework.graph.value import Value
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import broadcast_from, lane_index, unflatten, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, join
from tilework.kernels.family import Family, ceil_div, powers_of_two, type_tag
from tilework.kernels.reduce.monoids import Monoid
from tilework.ops.contraction import Attention

_FEWEST_KEYS = 128


class AttentionChoice(NamedTuple):
    """A team of work-items takes one query: they share its keys, and then its result's channels."""

    lanes: int
    team: int
    group_size: int


class AttentionFamily(Family):
    def space(self) -> Iterator[AttentionChoice]:
        queries, _, values = self.step.anchors[0].inputs[:3]
        device = self.capabilities
        lanes = math.gcd(queries.shape[-1], values.shape[-1], device.vector_lanes)
        if device.serial_groups:
            yield from (AttentionChoice(width, 1, 1) for width in (lanes, 4))
            return
        # Beside the scores, each work-item has two floats of local memory.
        most_rows = max((device.local_memory_bytes - 8 * 256) // (4 * (self._room + lanes)), 1)
        for team in powers_of_two(1, math.gcd(values.shape[-1] // lanes, 32)):
            sizes = powers_of_two(team, min(device.max_group_size, 256, most_rows * team))
            yield from (AttentionChoice(lanes, team, size) for size in sizes[-3:])

    def cost(self, choice: AttentionChoice) -> float:
        misfit = abs(math.log2(choice.team / 8)) + 0.3 * abs(math.log2(choice.group_size / 128))
        return misfit + 4 / choice.lanes

    def build(self, choice: AttentionChoice) -> Value:
        anchor, root = self.step.anchors[0], self.step.root
        assert isinstance(anchor.op, Attention)
        queries, keys, values, *mask = anchor.inputs
        rows = math.prod(queries.shape[:3])
        batch, head, query = unflatten(variable("row", rows), queries.shape[:3])
        signature = Signature(self.capabilities, self.constants)
        return signature.launch(
            "attention/attention.jinja",
            f"attention_{type_tag(root.dtype)}_by{choice.team}",
            root.form,
            ceil_div(rows * choice.team, choice.group_size),
            choice.group_size,
            code=Expression(signature),
            choice=choice,
            anchor=anchor,
            root=root,
            queries=queries,
            keys=keys,
            values=values,
            masks=mask,
            row_count=rows,
            room=self._room,
            at=(batch, head, query),
            start=((batch * queries.shape[2] + query) * queries.shape[1] + head) * values.shape[-1],
            scale=signature.scalar(np.array(anchor.op.scale, FLOAT32)),
            highest=Monoid("max", FLOAT32),
            summed=Monoid("sum", FLOAT32),
            lane=lane_index(choice.lanes),
            broadcast_from=broadcast_from,
            variable=variable,
            Vector=Vector,
            join=join,
        )

    @property
    def _room(self) -> int:
        """Scores that a row has room for. It is coarse, so that a new length seldom compiles."""
        return max(1 << (self.step.anchors[0].inputs[1].shape[2] - 1).bit_length(), _FEWEST_KEYS)

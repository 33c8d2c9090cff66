"""The attention family's parameter space."""

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from tilework.core.capabilities import MAX_LOOP_ITERATIONS
from tilework.core.symbols import hint, same
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.passes.attention import MAX_KEYS
from tilework.graph.value import Value
from tilework.kernels.attention import decoding
from tilework.kernels.attention.appending import Appended
from tilework.kernels.attention.choice import QUAD, AttentionChoice
from tilework.kernels.attention.cooperative import ROWS, Tiles, suits_matrices
from tilework.kernels.attention.matrix import MEMBERS, WARP, WarpTiles, suits_warps
from tilework.kernels.attention.reads import Reads
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import broadcast_from, flatten, lane_index, variable
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.codegen.vector import Vector, join
from tilework.kernels.family import (
    LAST_RESORT,
    Family,
    ceil_div,
    geometric_mean,
    likely_sizes,
    powers_of_two,
    spill_factor,
    type_tag,
    upper_bound,
)
from tilework.ops.contraction import Attention

# On a GPU, more quads of results than this in one work-item overflow its registers.
_MOST_QUADS = 8
_ROOM_FOR_FOUR_QUERIES = 82


class AttentionFamily(Family):
    def space(self) -> Iterator[AttentionChoice]:
        device, anchor = self.capabilities, self.step.anchors[0]
        depth = self._depth
        if not device.shares_work:
            lanes = math.gcd(device.vector_lanes, depth, anchor.shape[3])
            yield AttentionChoice(lanes, 1, 1, rounds=16, by_channels=True)
        elif self._has_one_query:
            yield from decoding.choices(anchor, device)
        if self.step.appends:
            return
        if not device.shares_work:
            shapes = itertools.product({device.vector_lanes, 4}, (1, 2, 3), (8, 16))
            choices = [AttentionChoice(n, 1, 1, vectors, rounds) for n, vectors, rounds in shapes]
        else:
            sizes = device.group_sizes(8, serial=[1])
            points = [*itertools.product([4], powers_of_two(1, 32), sizes, (1, 2), (1, 2))]
            if device.registers < _ROOM_FOR_FOUR_QUERIES:
                points += itertools.product([2], powers_of_two(1, 64), sizes, [1], (1, 2))
            choices = list(filter(self._suits_gpu, (AttentionChoice(*x) for x in points)))
        for choice in choices:
            lines = depth + choice.block + choice.members
            if 4 * choice.lanes * choice.pitch * lines <= device.local_memory_bytes:
                yield choice
        yield from self._cooperative()
        yield from self._matrix()

    @property
    def _has_one_query(self) -> bool:
        return same(self.step.anchors[0].shape[1], 1)

    @property
    def _depth(self) -> int:
        """Queries and keys are read as if zeros filled their last quad."""
        return ceil_div(int(self.step.anchors[0].inputs[0].shape[3]), QUAD) * QUAD

    def _matrix(self) -> Iterator[AttentionChoice]:
        device = self.capabilities
        if not suits_warps(self.step, device):
            return
        for warps, rows, rounds in itertools.product((1, 2, 4, 8), (1, 2), (2, 4, 8)):
            choice = AttentionChoice(4, MEMBERS, warps * WARP, rows, rounds, matrix=True)
            tiles = self._warp_tiles(choice)
            fits = tiles.registers <= device.registers or (rows, rounds) == (1, 2)
            if fits and 16 * tiles.local_vectors <= device.local_memory_bytes:
                yield choice

    def _warp_tiles(self, choice: AttentionChoice) -> WarpTiles:
        sizes = (ceil_div(n, 16) * 16 for n in (self._depth, int(self.step.anchors[0].shape[3])))
        return WarpTiles(choice.group_size // WARP, choice.vectors, choice.block, *sizes)

    def _cooperative(self) -> Iterator[AttentionChoice]:
        device = self.capabilities
        if not suits_matrices(self.step, device):
            return
        members = device.subgroup_size // ROWS
        for subgroups, keys in itertools.product((1, 2, 4, 8), (32, 64)):
            size, rounds = subgroups * device.subgroup_size, keys // (QUAD * members)
            if 2 <= rounds <= _MOST_QUADS and size <= device.max_group_size:
                choice = AttentionChoice(4, members, size, 1, rounds, cooperative=True)
                if 16 * self._tiles(choice).local_vectors <= device.local_memory_bytes:
                    yield choice

    def _tiles(self, choice: AttentionChoice) -> Tiles:
        return Tiles(choice.queries, choice.block, self._depth, int(self.step.anchors[0].shape[3]))

    def cost(self, choice: AttentionChoice) -> float:
        likely = likely_sizes(*(x.shape[2] for x in self.step.anchors[0].inputs[:2]))
        # A new length must seldom change the kernel, so only its magnitude counts.
        lengths = [[1 << (size - 1).bit_length() for size in pair] for pair in likely]
        if not self.capabilities.shares_work:
            # A few queries take little time in any tile.
            return self._serial_cost(choice, lengths[-1][0])
        if choice.by_channels:
            anchor, device = self.step.anchors[0], self.capabilities
            # A cache grows through all the lengths, so the longer ones count for more.
            return sum(decoding.cost(choice, anchor, x, device) for _, x in lengths)
        cost = geometric_mean(self._parallel_cost(choice, *pair) for pair in lengths)
        return cost * (LAST_RESORT if self._has_one_query else 1)

    expected_cost = cost

    def _serial_cost(self, choice: AttentionChoice, tokens: int) -> float:
        if choice.by_channels:
            per_tile = 0.25 + 4 / choice.lanes
        else:
            fits = 5 * choice.vectors + 2 <= (32 if self.capabilities.vector_lanes == 16 else 16)
            per_tile = (
                (max(choice.vectors, 2) + 0.4) * (1 if fits else 1.5) * (1 + 1 / choice.rounds)
            )
        return ceil_div(min(tokens, 32), choice.queries) * per_tile

    def _parallel_cost(self, choice: AttentionChoice, tokens: int, length: int) -> float:
        batch, heads, _, depth = map(hint, self.step.anchors[0].inputs[0].shape)
        device, vectors = self.capabilities, choice.vectors
        if choice.matrix:
            # A compute unit does about 20 of the other schedules' operations in a cycle.
            cycles = self._warp_tiles(choice).cycles(batch * heads, tokens, length, device)
            return 20 * device.compute_units * cycles
        if choice.cooperative:
            tiles = self._tiles(choice)
            items = batch * heads * ceil_div(tokens, choice.queries) * choice.group_size
            operands = tiles.keys * (tiles.depth + tiles.width)
            per_block = (12 * tiles.keys + 2 * tiles.width) / choice.members + 300
            per_block += operands * (1 / 32 + 4 / choice.group_size)
            busy = max(items, 256 * device.compute_units) * (1 if tokens >= ROWS else 2)
            return busy * ceil_div(max(length, 128), choice.block) * per_block
        items = batch * heads * ceil_div(tokens, choice.queries) * choice.members
        scoring = choice.rounds * (depth * (choice.queries + 4) + 10 * choice.queries)
        weighing = self._quads(choice) * choice.block * (choice.queries + 4)
        per_block = scoring + weighing + (2 * choice.members + 150) * vectors
        misfit = 1 + 0.03 * abs(math.log2(choice.group_size / 128))
        # Each query has its results, four scores and its softmax. Four keys are read at once.
        misfit *= spill_factor(choice.queries * (QUAD * self._quads(choice) + 8) + 34, device)
        busy = max(items * max(32 // choice.group_size, 1), 256 * device.compute_units)
        return busy * ceil_div(max(length, 128), choice.block) * per_block * misfit

    def unrolled(self, choice: AttentionChoice) -> tuple[int, ...]:
        if choice.cooperative or choice.matrix:
            return self._quads(choice) * choice.vectors, choice.rounds
        if choice.template == "decoding":
            return 0, choice.splits, choice.vectors * choice.rounds
        if choice.by_channels:
            return self.step.anchors[0].shape[3] // choice.lanes, choice.lanes
        quads = 1 if self.capabilities.prefers_loops else self._quads(choice)
        return quads * choice.vectors, choice.lanes

    def build(self, choice: AttentionChoice) -> Value:
        anchor, root = self.step.anchors[0], self.step.root
        assert isinstance(anchor.op, Attention)
        queries, keys, values = (g.pad_axis(x, 3, 0, -x.shape[3] % QUAD) for x in anchor.inputs[:3])
        grid = (*queries.shape[:2], ceil_div(queries.shape[2], choice.queries))
        on_units = choice.cooperative or choice.matrix
        per_task = choice.group_size if on_units or choice.by_channels else choice.members
        tasks, appended = math.prod(grid) * choice.splits, Appended(self.step.appends)
        signature = Signature(self.capabilities, self.constants)
        singly = self.capabilities.broadcasts_loads and not _holds_halves(keys)
        launch = signature.launch(
            f"attention/{choice.template}.jinja",
            f"attention_{type_tag(root.dtype)}_{f'{choice.template}_' * on_units}"
            f"{choice.queries}by{choice.members}",
            root.form if choice.splits == 1 else decoding.partial_form(anchor, choice),
            ceil_div(tasks * per_task, choice.group_size) + bool(self.step.appends),
            choice.group_size,
            code=Expression(signature),
            choice=choice,
            anchor=anchor,
            root=root,
            queries=queries,
            keys=keys,
            values=values,
            masks=anchor.inputs[3:],
            appended=appended,
            tasks=tasks,
            grid=grid,
            quads=self._quads(choice),
            tiles=self._warp_tiles(choice) if choice.matrix else self._tiles(choice),
            matrix=self.capabilities.matrix_shape("half"),
            reads=Reads(
                (variable("task", grid[0]), variable("head", grid[1])), 1 if singly else QUAD
            ),
            scale=signature.scalar(np.array(anchor.op.scale, FLOAT32)),
            lane_index=lane_index,
            broadcast_from=broadcast_from,
            variable=variable,
            flatten=flatten,
            across=_across,
            lane_sum=_lane_sum,
            Vector=Vector,
        )
        return launch if choice.splits == 1 else decoding.merged(self, launch)

    def _suits_gpu(self, choice: AttentionChoice) -> bool:
        length, depth = self.step.anchors[0].inputs[1].shape[2], self._depth
        quads = self._quads(choice)
        per_block = (
            choice.rounds * (depth // QUAD + 9) + quads * (choice.block + 1) + 2 * choice.members
        )
        most = upper_bound(length, MAX_KEYS)
        # More keys are meant for matrix units, whose driver lets a widened layer's loops run on.
        ends = (
            most > MAX_KEYS or (ceil_div(most, choice.block) + 1) * per_block < MAX_LOOP_ITERATIONS
        )
        return (
            ends and quads * choice.vectors <= _MOST_QUADS and choice.members <= choice.group_size
        )

    def _quads(self, choice: AttentionChoice) -> int:
        """Of the result's channels, for each member."""
        return ceil_div(int(self.step.anchors[0].shape[3]), QUAD * choice.members)


def _across(vectors: Sequence[Vector], lane: int) -> Vector:
    """One lane of each, as a vector."""
    return join([vector.part(lane) for vector in vectors])


def _lane_sum(code: Expression, vector: Vector) -> Vector:
    while half := vector.lanes // 2:
        vector = code.let("float", half, f"{vector.part(0, half)} + {vector.part(half, half)}")
    return vector


def _holds_halves(operand: Value) -> bool:
    while operand.inputs and not operand.is_constant:
        operand = operand.inputs[0]
    return operand.dtype.itemsize == 2

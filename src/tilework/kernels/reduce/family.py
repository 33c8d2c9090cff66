"""The reduce family's parameter space, and the stages of a split reduction."""

import itertools
import math
from collections.abc import Iterator
from functools import cached_property

from tilework.core.symbols import gcd, hint, is_open, maximum, same
from tilework.core.types import FLOAT32, INT32
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import substitute
from tilework.graph.value import Value, apply
from tilework.kernels.codegen.expression import Expression
from tilework.kernels.codegen.index import is_long
from tilework.kernels.codegen.signature import Signature
from tilework.kernels.family import (
    Family,
    ceil_div,
    grown,
    per_word,
    powers_of_two,
    spill_factor,
    type_tag,
)
from tilework.kernels.reduce.monoids import KEYED_POSITIONS, Keyed
from tilework.kernels.reduce.problem import Reduction
from tilework.kernels.reduce.walk import ReduceChoice, Walk
from tilework.ops.movement import Reshape, Slice, Span

# A running float sum loses accuracy with each step; beyond this many, the splits form a tree.
_FLOAT_STEPS = 256
_STEPS = 8192
_UNROLLED_VECTORS = 64
_COMMON_PLACES = 9
# Sixteen bytes for each of four outputs take this many registers once they are unpacked.
_ROOM_FOR_WIDE_READS = 128
_SCRATCH_SHARE = 0.015


class ReduceFamily(Family):
    #: In a second stage: the index that each split of an argmax found, or its product's exponent.
    carried: Value | None = None

    @cached_property
    def _problem(self) -> Reduction:
        return Reduction(self.step.anchors[0])

    def space(self) -> Iterator[ReduceChoice]:
        problem, device = self._problem, self.capabilities
        sizes = device.group_sizes(128, serial=[1, 64])
        for along_rows, run, outputs in self._shapes():
            places = grown(problem.length) // run
            vectors = ceil_div(run * outputs, device.vector_lanes)
            # Unrolled, each length is a kernel of its own, which only many outputs repay.
            unrolled = places * vectors * max(len(problem.prologue) // 4, 1)
            repays = unrolled <= min(_UNROLLED_VECTORS, grown(problem.outputs))
            if repays and not is_open(problem.length):
                yield from (ReduceChoice(along_rows, run, outputs, 0, 1, size, 1) for size in sizes)
            state_bytes = outputs * (8 if problem.source.dtype.itemsize == 8 else 4)
            state_bytes += outputs * 4 * problem.monoid.is_paired
            for size, members in itertools.product(sizes, powers_of_two(1, sizes[-1])):
                fits = device.shares_work and size * state_bytes <= device.local_memory_bytes
                if members > 1 and not (fits and members <= min(size, places)):
                    continue
                for unroll in (1, 2, 4, 8):
                    too_short = unroll == 1 and places >= 4 * members and vectors <= 8
                    too_long = unroll > 1 and (unroll * members > places or unroll * vectors > 32)
                    if too_short or too_long:
                        continue
                    choice = ReduceChoice(along_rows, run, outputs, unroll, members, size, 1)
                    yield from (choice._replace(splits=splits) for splits in self._splits(choice))

    def _shapes(self) -> Iterator[tuple[bool, int, int]]:
        """The direction of the vectors, and the elements and outputs that a work-item spans."""
        problem, device = self._problem, self.capabilities
        least = per_word(self.step.root.dtype)
        widest = max(16 // problem.itemsize, device.vector_lanes)
        if problem.along_rows:
            run = 1 << min(widest, grown(problem.length)).bit_length() - 1
            aligned = gcd(problem.neighbours, run)
            if not same(problem.neighbours, problem.length):
                runs = {aligned}
            elif not is_long(problem.outputs):
                runs = {run}
            else:
                runs = {aligned, run if device.walks_memory else aligned}
            if device.registers < _ROOM_FOR_WIDE_READS:
                runs.add(min(*runs, device.vector_lanes))
            many = {least, 4} if hint(problem.outputs) >= 256 else {least}
            yield from ((True, run, outputs) for run in runs for outputs in many)
        else:
            best = gcd(problem.neighbours, widest * (16 if device.walks_memory else 1))
            can_slide = "unaligned" in device.features and problem.itemsize == 4
            if can_slide and is_open(problem.outputs) and same(problem.neighbours, problem.outputs):
                best = max(best, 4 * widest)
            yield from ((False, 1, max(best // part, least)) for part in (1, 2, 4))

    def _splits(self, choice: ReduceChoice) -> set[int]:
        problem = self._problem
        length, outputs = hint(problem.length), hint(problem.outputs)
        if self.carried is not None and problem.op.gives_index:
            return {1} if _steps(choice, length) <= _STEPS else set()
        fewest = self._fewest_splits(choice, length)
        if is_open(problem.length):
            # A second launch, once it is there, takes as many splits as each length needs.
            fewest = min(self._fewest_splits(choice, grown(problem.length)), 2)
        partial_bytes = outputs * 4 * problem.planes
        affordable = int(_SCRATCH_SHARE * length * outputs * problem.itemsize / partial_bytes)
        groups = ceil_div(ceil_div(outputs, choice.outputs) * choice.members, choice.group_size)
        wanted = (ceil_div(self.capabilities.compute_units * waves, groups) for waves in (2, 8, 32))
        most = min(_steps(choice, length) // 2, affordable)
        return {fewest, *(max(min(count, most), fewest) for count in wanted)}

    def _fewest_splits(self, choice: ReduceChoice, length: int) -> int:
        problem = self._problem
        is_float_sum = problem.source.dtype.kind == "f" and problem.op.monoid == "sum"
        fewest = ceil_div(_steps(choice, length), _FLOAT_STEPS if is_float_sum else _STEPS)
        if isinstance(problem.monoid, Keyed):
            fewest = maximum(fewest, ceil_div(length, KEYED_POSITIONS // 2))
        if problem.op.exact_terms:
            # A sum into int64 is split so that only the second stage needs that type. A split has
            # whole places for each of a sub-group, and the last also has the end of the row.
            share = (problem.op.exact_terms // choice.run - 1) // choice.members * choice.members
            fewest = maximum(fewest, ceil_div(length // choice.run, share))
        return maximum(fewest, 1)

    def _split_count(self, choice: ReduceChoice) -> int:
        length = self._problem.length
        if not is_open(length):
            return choice.splits
        if self.carried is not None and self._problem.op.gives_index:
            return 1
        if choice.splits > 1:
            return maximum(self._fewest_splits(choice, length), choice.splits)
        # The comparison guards the plan against the lengths that need a second launch.
        return (
            1
            if self._fewest_splits(choice, length) <= 1
            else self._split_count(choice._replace(splits=2))
        )

    def cost(self, choice: ReduceChoice) -> float:
        # A longer axis may follow the input's size, and unrolled it would compile for each.
        is_rare = choice.unroll == 0 and self._problem.length // choice.run > _COMMON_PLACES
        return (
            self._microseconds(choice)
            * (2 if is_rare else 1)
            * spill_factor(self._registers(choice), self.capabilities)
        )

    def _registers(self, choice: ReduceChoice) -> int:
        """For the states and what finishes them, and for all that is read at once."""
        problem = self._problem
        if not self.capabilities.shares_work:
            return 0
        places = choice.unroll or problem.length // choice.run
        lanes = min(choice.run, self.capabilities.vector_lanes) * choice.outputs
        words = 2 if problem.source.dtype.itemsize == 8 else 1
        states = lanes * (words + problem.monoid.is_paired)
        return 2 * states + places * choice.run * choice.outputs * words + 20

    def _microseconds(self, choice: ReduceChoice) -> float:
        problem, device = self._problem, self.capabilities
        tasks = ceil_div(problem.outputs, choice.outputs)
        places = problem.length // choice.run
        steps = ceil_div(places, choice.members * choice.splits * (choice.unroll or places))
        span = choice.run if choice.along_rows else choice.outputs
        access = math.gcd(span, problem.neighbours) if problem.outputs > 1 else span
        groups = ceil_div(tasks * choice.members, choice.group_size) * choice.splits
        nbytes = problem.source.size * problem.itemsize
        if not device.shares_work:
            vectors = problem.source.size / min(span, device.vector_lanes)
            work = vectors * (
                1 + 2 / (choice.unroll or 8) + 16 / (span * (not choice.along_rows) or 1e9)
            )
            work += 8 * tasks * choice.splits * choice.outputs + 100 * groups
            # A small reduction is best off with the least code.
            work += 50 * (choice.unroll or places)
            busy = min(groups / (4 * device.compute_units), 1)
            return work / busy / 4000 + 20 * (choice.splits > 1)
        neighbours = choice.members if choice.along_rows else choice.group_size // choice.members
        stretch = neighbours * span * ((choice.unroll == 0 and choice.along_rows and places) or 1)
        coalesced = (
            1.0 if stretch >= problem.neighbours else min(stretch * problem.itemsize / 512, 1)
        )
        share = min(access * problem.itemsize / 16, 1) ** 0.3 * coalesced**0.3
        streaming = nbytes / (22e3 * device.compute_units * share)
        waves = ceil_div(groups * choice.group_size, 1536 * device.compute_units)
        loads = (choice.unroll or places) * (choice.outputs if choice.along_rows else 1)
        waiting = waves * (steps * (0.5 + 0.03 * loads) + 0.06 * math.log2(choice.members) + 0.2)
        return max(streaming, waiting) + 0.3 * min(streaming, waiting) + 5 * (choice.splits > 1)

    def unrolled(self, choice: ReduceChoice) -> tuple[int, ...]:
        places = choice.unroll or hint(self._problem.length) // choice.run
        span = choice.run if choice.along_rows else choice.outputs
        lanes = min(span, self.capabilities.vector_lanes)
        return places * choice.run * choice.outputs // lanes, lanes

    def build(self, choice: ReduceChoice) -> Value:
        problem, root = self._problem, self.step.root
        walk = Walk(
            problem, choice, self._split_count(choice), self.capabilities, root, self.carried
        )
        tiles = ceil_div(walk.tasks * choice.members, choice.group_size)
        signature = Signature(self.capabilities, self.constants)
        direction = "rows" if choice.along_rows else "columns"
        launch = signature.launch(
            "reduce/reduce.jinja",
            f"{problem.op.monoid}_{type_tag(problem.source.dtype)}_{direction}_by{choice.members}",
            walk.partials if walk.is_split else root.form,
            tiles * walk.splits,
            choice.group_size,
            code=Expression(signature),
            problem=problem,
            choice=choice,
            walk=walk,
            tiles=tiles,
        )
        return self._merged(problem, launch) if walk.is_split else launch

    def _merged(self, problem: Reduction, partials: Value) -> Value:
        """The second stage, which also takes the epilogue."""
        anchor = problem.anchor
        count, splits, _ = partials.shape
        spans = Span(0, splits), Span(0, anchor.size)
        planes = [
            apply(Reshape((splits, anchor.size)), apply(Slice((Span(i, 1), *spans)), partials))
            for i in range(count)
        ]
        values = g.convert(planes[0], anchor.dtype) if problem.op.exact_terms else planes[0]
        total = g.reshape(g.reduce(problem.op.monoid, values, 0), anchor.shape)
        root = substitute(self.step.root, {anchor: g.convert(total, anchor.dtype)})
        stage = ReduceFamily(Fused(self.step.parameters, root), self.capabilities, self.constants)
        if problem.planes > 1:
            as_integers = g.bitcast if partials.dtype == FLOAT32 else g.convert
            stage.carried = as_integers(planes[1], INT32)
        return stage.build_default()


def _steps(choice: ReduceChoice, length: int) -> int:
    """The iterations of a work-item's loop, if the axis is not split."""
    return length // choice.run // (choice.members * choice.unroll)

"""Seeded graphs with open sizes, and their kernels at other sizes that pass the guards."""

import dataclasses
import math
from types import SimpleNamespace

import numpy as np

from support import large_graphs as large
from support import random_operators as operators
from support.large_graphs import LargeGraph
from tilework.core.errors import InputError
from tilework.core.guards import LARGEST, Scope
from tilework.core.symbols import map_sizes, new_size
from tilework.graph import build as g
from tilework.graph.fused import behind_reshapes
from tilework.graph.graph import Graph
from tilework.graph.specialization import at_sizes, specialized_step
from tilework.graph.value import placeholder
from tilework.runtime.planning import Traced, make_plan
from tilework.runtime.routines import Call, RoutineCache

_HINTS = [2, 3, 4, 7, 8, 16, 21, 64, 130]
_OTHER_SIZES = [2, 3, 4, 5, 15, 16, 17, 33, 64, 1000, 2049, 70_001]


def reshaped(r, x):
    shuffled = [x.shape[axis] for axis in r.rng.permutation(x.ndim)]
    axis = r.axis(x)
    return g.reshape(x, r.pick([shuffled, (*x.shape[:axis], math.prod(x.shape[axis:]))]))


def padded_by_a_size(r, x):
    return g.pad_axis(x, r.axis(x), r.pick([0, 1, *r.symbols]), r.pick([3, *r.symbols]))


def broadcast(r, x):
    axis = r.pick([r.axis(x), x.ndim])
    shape = (*x.shape[:axis], r.pick([3, 4, *r.symbols]), *x.shape[axis:])
    return g.broadcast_to(g.expand_dims(x, axis), shape)


MOVES = [operators.transposed, reshaped, operators.sliced, operators.padded, operators.joined]
MOVES += [padded_by_a_size, broadcast, large.reversed_axis, large.looked_up, large.cast]
REDUCTIONS = [operators.summed, operators.located, operators.extremum, operators.softmax]
REDUCTIONS += [operators.less_its_peak, operators.combined]


class OpenGraph(LargeGraph):
    """A chain of moves, and of `others` among them, over two open sizes."""

    def __init__(self, seed, others=()):
        self.rng, self._inputs, self._scope = np.random.default_rng(seed), [], Scope()
        self.symbols = n, m = [new_size(self._scope, self.pick(_HINTS), True) for _ in range(2)]
        shapes = [(n,), (3, n), (n, m), (n, n), (n, 16), (2, n, 5), (1, 3, n, m), (n, m, 8)]
        types = ["float32", "float32", "float32", "float16", "uint8", "int64"]
        x = first = self.fresh(self.pick(shapes), self.pick(types))
        length = self.rng.integers(1, 4)
        while length > 0 or x.op.name in ("input", "reshape"):
            try:
                value = self.pick(self.pick([MOVES, others or MOVES]))(self, x)
            except InputError:
                continue
            if 0 < value.ndim <= 5 and value.size and not value.is_constant and value is not first:
                x, length = value, length - 1
        self.graph = Graph(tuple(self._inputs), (x,))

    def planned(self, capabilities):
        traced = Traced(self.graph, self._scope.guards(), self._scope.sizes)
        return make_plan(traced, RoutineCache(capabilities))

    def sizes_within(self, guards):
        """Some that pass the guards, and for each symbol the least and the greatest that do."""
        present = self._scope.sizes
        found = [[self.pick(_OTHER_SIZES) for _ in present] for _ in range(3)]
        for axis, end in ((axis, end) for axis in range(len(present)) for end in (1, LARGEST)):
            passes, fails = present[axis], end
            while abs(fails - passes) > 1:
                middle = (passes + fails) // 2
                holds = guards.hold([*present[:axis], middle, *present[axis + 1 :]])
                passes, fails = (middle, fails) if holds else (passes, middle)
            found.append([*present[:axis], passes, *present[axis + 1 :]])
        return list(filter(guards.hold, found))


def bound_at(routine, sizes):
    """What the checks in `generated` need of a routine, with the same kernels at these sizes."""
    replace = at_sizes(sizes)
    step = specialized_step(routine.step.op, replace)
    tensors = dict(zip(map(behind_reshapes, routine.step.inputs), step.parameters, strict=True))

    def bound(call):
        kernel = call.kernel
        groups, arguments = map_sizes((kernel.groups, kernel.arguments), replace)
        assert all(-(2**31) <= x < 2**31 for x in arguments)
        forms = (
            x if x.is_constant else tensors.get(x, placeholder(map_sizes(x.form, replace)))
            for x in call.tensors
        )
        return Call(dataclasses.replace(kernel, groups=groups, arguments=arguments), tuple(forms))

    inputs = [tensors[behind_reshapes(x)] for x in routine.step.inputs]
    return SimpleNamespace(
        calls=list(map(bound, routine.calls)),
        family=routine.family,
        step=SimpleNamespace(op=step, inputs=inputs),
    )

"""Recurrent layers: one operator if the cell is simple and small, and else a loop."""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from tilework.core.capabilities import Capabilities
from tilework.core.spec import Form
from tilework.core.symbols import is_open
from tilework.core.types import FLOAT32, FLOAT64, INT32, Array
from tilework.graph import build as g
from tilework.graph import loops
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph, rewrite, substitute_all
from tilework.graph.value import Value, ancestry, apply, placeholder
from tilework.ops.base import Op
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Slice, Take

#: From a step's input and the states to the next states, the output first. Each of them is
#: `[directions, batch, width]`.
Cell = Callable[..., Sequence[Value]]


@dataclass(frozen=True, eq=False)
class Recurrence(Op):
    """Steps a cell along `[steps, directions, batch, width]`, from the states side by side.

    It gives the states after each step, side by side too.
    """

    #: For a batch of one. Its weights are constants.
    cell: Graph = field(repr=False)
    #: Sets its results apart from those of other cells, if they are folded.
    token: bytes = field(default_factory=lambda: os.urandom(16))

    @property
    def states(self) -> tuple[Value, ...]:
        return self.cell.inputs[1:]

    @cached_property
    def products(self) -> list[Value]:
        return [node for node in self.cell.nodes() if isinstance(node.op, MatMul)]

    @cached_property
    def stored(self) -> list[Value]:
        """What work-items hand to each other: the states, and what goes in and out of products."""
        around = (x for product in self.products for x in (product.inputs[0], product))
        return list(dict.fromkeys([*self.states, *around]))

    @property
    def stored_bytes(self) -> int:
        return 4 * sum(x.shape[-1] for x in self.stored)

    @property
    def terms(self) -> int:
        """The multiplications in one step of one row."""
        return sum(x.inputs[0].shape[-1] * x.shape[-1] for x in self.products)

    @property
    def traits(self) -> object:
        return [(node.op.name, node.shape[-1]) for node in self.cell.nodes()]

    def infer(self, *inputs: Form) -> Form:
        sequence, start = inputs
        return Form((sequence.shape[0], *start.shape), start.dtype)

    def reference(self, *inputs: Array) -> Array:
        sequence, start = inputs
        cell = self._for_batch(start.shape[1])
        weights = [x for node in cell.nodes() for x in node.inputs if x.is_constant]
        feeds = dict(zip(weights, evaluate(weights, {}), strict=True))
        states = np.split(start, list(accumulate(x.shape[-1] for x in self.states[:-1])), -1)
        results = np.empty((len(sequence), *start.shape), start.dtype)
        for step, x in enumerate(sequence):
            states = evaluate(
                cell.outputs, feeds | dict(zip(cell.inputs, (x, *states), strict=True))
            )
            results[step] = np.concatenate(states, -1)
        return results

    def _for_batch(self, batch: int) -> Graph:
        wider = {
            x: placeholder(Form((x.shape[0], batch, x.shape[2]), x.dtype)) for x in self.cell.inputs
        }

        def rule(node: Value, inputs: tuple[Value, ...]) -> Value:
            inputs = tuple(wider.get(x, x) for x in inputs)
            if isinstance(node.op, Slice):
                start, length, _ = node.op.spans[-1]
                return g.slice_axis(inputs[0], -1, start, start + length)
            return apply(node.op, *inputs)

        outputs = rewrite(self.cell, rule).outputs
        return Graph(tuple(wider.values()), tuple(wider.get(x, x) for x in outputs))


def recur(cell: Cell, sequence: Value, states: Sequence[Value]) -> tuple[Value, list[Value]]:
    """The outputs of all steps, which is the first axis of `sequence`, and the last states."""

    def step(x: Value, *given: Value) -> list[Value]:
        following = cell(x, *(g.convert(a, b.dtype) for a, b in zip(given, states, strict=True)))
        return [g.convert(a, b.dtype) for a, b in zip(following, given, strict=True)]

    is_long = sequence.shape[0] > 1 and sequence.size > 0
    if not (is_long and (op := _as_operator(step, sequence, states))):
        return _as_loop(step, sequence, states)
    start = g.concat([g.convert(x, op.states[0].dtype) for x in states], -1)
    whole, parts = apply(op, sequence, start), []
    for state, end in zip(states, accumulate(x.shape[-1] for x in states), strict=True):
        parts.append(g.convert(g.slice_axis(whole, -1, end - state.shape[-1], end), state.dtype))
    return parts[0], [last_step(part) for part in parts]


def last_step(x: Value) -> Value:
    return g.squeeze(g.slice_axis(x, 0, -1, None), 0)


def _as_operator(step: Cell, sequence: Value, states: Sequence[Value]) -> Recurrence | None:
    """`None` unless each row of the batch keeps to itself, and fits any device's local memory."""
    ways, widths = sequence.shape[1], [x.shape[-1] for x in (sequence, *states)]
    if any(is_open(size) or size < 1 for size in (ways, *widths)):
        return None
    dtypes = [sequence.dtype, *[FLOAT32 if states[0].dtype.kind == "f" else INT32] * len(states)]
    inputs = tuple(placeholder(Form((ways, 1, n), t)) for n, t in zip(widths, dtypes, strict=True))
    op = Recurrence(Graph(inputs, tuple(step(*inputs))))
    # The states are overwritten in place, so only a product may read across their columns.
    own, columnwise = set(inputs), set(op.states)
    for node in op.cell.nodes():
        sources = [x for x in node.inputs if not x.is_constant]
        if not own.issuperset(sources) or node.shape[:-1] != (ways, 1) or node.dtype == FLOAT64:
            return None
        if isinstance(node.op, MatMul):
            fits = node.inputs[1].is_constant
        elif isinstance(node.op, Slice):
            fits = node.op.spans[-1].step == 1 and columnwise.isdisjoint(sources)
        else:
            looks_up = isinstance(node.op, Take) and node.inputs[0].is_constant
            fits = isinstance(node.op, Pointwise) or looks_up
            fits &= all(x.shape == node.shape for x in sources)
            columnwise |= set() if columnwise.isdisjoint(sources) else {node}
        if not fits:
            return None
        own.add(node)
    keeps_forms = all(a.form == b.form for a, b in zip(op.cell.outputs, op.states, strict=True))
    return op if keeps_forms and op.stored_bytes <= Capabilities().local_memory_bytes else None


def _as_loop(step: Cell, sequence: Value, states: Sequence[Value]) -> tuple[Value, list[Value]]:
    def traced() -> list[Value]:
        return list(
            step(
                placeholder(Form(sequence.shape[1:], sequence.dtype)),
                *(placeholder(x.form) for x in states),
            )
        )

    # What two traces of the cell have in common was there before: weights that are not constants.
    first = set(ancestry(traced(), lambda x: x.is_constant))
    second = ancestry(traced(), lambda x: x.is_constant or x in first)
    weights = [x for x in second if x in first and not x.is_constant]

    def trip(
        rows: Sequence[Value], carried: Sequence[Value], captured: Sequence[Any]
    ) -> loops.Trip:
        replacements = dict(zip(weights, captured, strict=True))
        with g.layer(*layers):
            following = substitute_all(tuple(step(*rows, *carried)), replacements)
        return loops.Trip(None, following, following[:1])

    layers = placeholder(Form((), INT32)).layers
    last, (outputs,) = loops.scan(trip, states, [sequence], weights, 1)
    return outputs, last

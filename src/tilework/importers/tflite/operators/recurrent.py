"""Recurrent layers. After its own outputs, each gives the state that it ends in."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.graph.recurrence import recur
from tilework.importers.tflite import cells
from tilework.importers.tflite.cells import Cell, Operands, State
from tilework.importers.tflite.integer_lstm import IntegerLstm
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import FLOAT, operator
from tilework.importers.tflite.variable_tensors import STATE_INPUTS

# Where each direction of a bidirectional layer finds the operands of a plain one, then its
# auxiliary weights. `None` stands for the norms, which a bidirectional LSTM lacks.
_Places = Sequence[int | None]
_LSTM_DIRECTIONS: tuple[_Places, ...] = (
    (0, *range(1, 18), 35, 36, *[None] * 4, *range(40, 44)),
    (0, *range(18, 35), 37, 38, *[None] * 4, *range(44, 48)),
)
_RNN_DIRECTIONS: tuple[_Places, ...] = ((0, 1, 2, 3, 4, 10), (0, 5, 6, 7, 8, 11))
_AUXILIARY_LSTM_INPUT, _AUXILIARY_RNN_INPUT = 39, 9

_MakeCell = Callable[[Operands], Cell]


@operator("RNN", FLOAT)
def rnn(node: Node, x: Value, *rest: Value | None) -> tuple[Value, ...]:
    return _one_step(node, (x, *rest), cells.Rnn)


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", FLOAT)
def sequence_rnn(node: Node, x: Value, *rest: Value | None) -> tuple[Value, ...]:
    return _one_way(node, (x, *rest), cells.Rnn)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT)
def bidirectional_rnn(node: Node, *inputs: Any) -> tuple[Value, ...]:
    return _both_ways(node, inputs, cells.Rnn, _RNN_DIRECTIONS, _AUXILIARY_RNN_INPUT)


@operator("LSTM", (*FLOAT, "int8"))
def lstm(node: Node, x: Value, *rest: Value | None) -> tuple[Value, ...]:
    if node.options.kernel_type:
        raise UnsupportedError("the basic kernel")
    return _one_step(node, (x, *rest), _lstm_cell)


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", (*FLOAT, "int8"))
def sequence_lstm(node: Node, x: Value, *rest: Value | None) -> tuple[Value, ...]:
    return _one_way(node, (x, *rest), _lstm_cell)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", FLOAT)
def bidirectional_lstm(node: Node, *inputs: Any) -> tuple[Value, ...]:
    return _both_ways(node, inputs, cells.Lstm, _LSTM_DIRECTIONS, _AUXILIARY_LSTM_INPUT)


def _lstm_cell(operands: Operands) -> Cell:
    return cells.Lstm(operands) if operands[0].dtype == FLOAT32 else IntegerLstm(operands)


def _one_step(node: Node, inputs: Sequence[Any], make_cell: _MakeCell) -> tuple[Value, ...]:
    cell = make_cell(Operands(node, inputs))
    output, state = _layer(cell, g.expand_dims(inputs[0], 0), time_major=True)
    return g.squeeze(output, 0), *_as_stored(node, state)


def _one_way(node: Node, inputs: Sequence[Any], make_cell: _MakeCell) -> tuple[Value, ...]:
    cell = make_cell(Operands(node, _starting(node, inputs)))
    output, state = _layer(cell, inputs[0], node.options.time_major)
    return output, *_as_stored(node, state)


def _starting(node: Node, inputs: Sequence[Any]) -> Sequence[Any]:
    """The inputs, with zeros for a state that this call does not take over."""
    time = 0 if node.options.time_major else 1
    if not node.forgets_sequences or inputs[0].shape[time : time + 1] == (1,):
        return inputs
    fresh = list(inputs)
    for position in STATE_INPUTS[node.operator]:
        if (x := node.input(position)).is_variable:
            fresh[position] = g.full(x.shape, x.zero if x.is_quantized else 0, x.dtype)
    return fresh


def _as_stored(node: Node, state: State) -> list[Value]:
    """In the types of the file's tensors, and in their shapes unless the batch has changed."""
    stored = []
    for position, value in zip(STATE_INPUTS[node.operator], state, strict=True):
        tensor = node.input(position)
        shape = tensor.shape if math.prod(tensor.shape) == value.size else value.shape
        stored.append(g.reshape(g.convert(value, tensor.dtype), shape))
    return stored


def _layer(cell: Cell, x: Value, time_major: bool, backward: bool = False) -> tuple[Value, State]:
    """The inputs of all steps meet their weights in one product, before the loop."""
    if x.ndim != 3:
        raise InputError(f"a sequence has three axes, not the shape {x.shape}")
    time, order = 0 if time_major else 1, -1 if backward else 1
    projected = g.slice_axis(g.move_axis(cell.project(x), time, 0), 0, None, None, order)
    start = [g.expand_dims(part, 0) for part in cell.start(x.shape[1 - time])]
    outputs, state = recur(
        lambda x, *state: cell.step(x, state), g.expand_dims(projected, 1), start
    )
    outputs = g.move_axis(g.slice_axis(g.squeeze(outputs, 1), 0, None, None, order), 0, time)
    return outputs, tuple(g.squeeze(part, 0) for part in state)


def _both_ways(
    node: Node,
    inputs: Sequence[Any],
    make_cell: _MakeCell,
    directions: Sequence[_Places],
    auxiliary_input: int,
) -> tuple[Value, ...]:
    """An auxiliary input joins both directions if it has weights; else it feeds the backward."""

    def chosen(items: Sequence[Any], places: _Places) -> tuple[Any, ...]:
        return tuple(None if at is None or at >= len(items) else items[at] for at in places)

    inputs = _starting(node, inputs)
    x, extra = chosen(inputs, (0, auxiliary_input))
    outputs: list[Value] = []
    states: State = ()
    for backward, places in enumerate(directions):
        operands = Operands(
            replace(node, inputs=chosen(node.inputs, places)), chosen(inputs, places)
        )
        sequence = extra if backward and extra is not None else x
        if operands.has(len(places) - 1):
            sequence = g.concat([x, extra], -1)
        cell = make_cell(operands)
        output, state = _layer(cell, sequence, node.options.time_major, bool(backward))
        outputs.append(output)
        states += state
    if node.options.merge_outputs:
        outputs = [g.concat(outputs, -1)]
    return *outputs, *_as_stored(node, states)

"""Recurrent layers, unrolled. Every run starts from the state that the file gives, or zeros."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilework.core.errors import InputError, UnsupportedError
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.common import MAX_TRIPS, check_limit, count_layers
from tilework.importers.tflite import cells
from tilework.importers.tflite.cells import Cell, Operands
from tilework.importers.tflite.integer_lstm import IntegerLstm
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.registry import FLOAT, operator

# Where each direction of a bidirectional layer finds the operands of a plain one, then its
# auxiliary weights. `None` stands for the norms, which a bidirectional LSTM lacks.
_Places = Sequence[int | None]
_LSTM_DIRECTIONS: tuple[_Places, ...] = (
    (0, *range(1, 18), 35, 36, *[None] * 4, *range(40, 44)),
    (0, *range(18, 35), 37, 38, *[None] * 4, *range(44, 48)),
)
_RNN_DIRECTIONS: tuple[_Places, ...] = ((0, 1, 2, 3, 4, 10), (0, 5, 6, 7, 8, 11))
_AUXILIARY_LSTM_INPUT, _AUXILIARY_RNN_INPUT = 39, 9


@operator("RNN", FLOAT)
def rnn(node: Node, x: Value, *rest: Value | None) -> Value:
    return _one_step(cells.Rnn(Operands(node, (x, *rest))), x)


@operator("UNIDIRECTIONAL_SEQUENCE_RNN", FLOAT)
def sequence_rnn(node: Node, x: Value, *rest: Value | None) -> Value:
    return _unroll(cells.Rnn(Operands(node, (x, *rest))), x, node.options.time_major)


@operator("BIDIRECTIONAL_SEQUENCE_RNN", FLOAT)
def bidirectional_rnn(node: Node, *inputs: Any) -> tuple[Value, ...]:
    return _both_ways(node, inputs, cells.Rnn, _RNN_DIRECTIONS, _AUXILIARY_RNN_INPUT)


@operator("LSTM", (*FLOAT, "int8"))
def lstm(node: Node, x: Value, *rest: Value | None) -> Value:
    if node.options.kernel_type:
        raise UnsupportedError("the basic kernel")
    return _one_step(_lstm_cell(Operands(node, (x, *rest))), x)


@operator("UNIDIRECTIONAL_SEQUENCE_LSTM", (*FLOAT, "int8"))
def sequence_lstm(node: Node, x: Value, *rest: Value | None) -> Value:
    return _unroll(_lstm_cell(Operands(node, (x, *rest))), x, node.options.time_major)


@operator("BIDIRECTIONAL_SEQUENCE_LSTM", FLOAT)
def bidirectional_lstm(node: Node, *inputs: Any) -> tuple[Value, ...]:
    return _both_ways(node, inputs, cells.Lstm, _LSTM_DIRECTIONS, _AUXILIARY_LSTM_INPUT)


def _lstm_cell(operands: Operands) -> Cell:
    return cells.Lstm(operands) if operands[0].dtype == FLOAT32 else IntegerLstm(operands)


def _one_step(cell: Cell, x: Value) -> Value:
    return g.squeeze(_unroll(cell, g.expand_dims(x, 0), time_major=True), 0)


def _unroll(cell: Cell, x: Value, time_major: bool, backward: bool = False) -> Value:
    """The inputs of all steps meet their weights in one product, before the loop."""
    if x.ndim != 3:
        raise InputError(f"a sequence has three axes, not the shape {x.shape}")
    time = 0 if time_major else 1
    check_limit(x.shape[time], MAX_TRIPS, "loop trips")
    count_layers(x.shape[time])
    projected, state = cell.project(x), cell.start(x.shape[1 - time])
    outputs, order = [], -1 if backward else 1
    for step in range(x.shape[time])[::order]:
        state = cell.step(g.squeeze(g.slice_axis(projected, time, step, step + 1), time), state)
        outputs.append(state[0])
    if not outputs:
        return g.slice_axis(g.expand_dims(state[0], time), time, 0, 0)
    return g.stack(outputs[::order], time)


def _both_ways(
    node: Node,
    inputs: Sequence[Any],
    make_cell: Callable[[Operands], Cell],
    directions: Sequence[_Places],
    auxiliary_input: int,
) -> tuple[Value, ...]:
    """An auxiliary input joins both directions if it has weights; else it feeds the backward."""

    def chosen(items: Sequence[Any], places: _Places) -> tuple[Any, ...]:
        return tuple(None if at is None or at >= len(items) else items[at] for at in places)

    x, extra = chosen(inputs, (0, auxiliary_input))
    outputs = []
    for backward, places in enumerate(directions):
        operands = Operands(
            replace(node, inputs=chosen(node.inputs, places)), chosen(inputs, places)
        )
        sequence = extra if backward and extra is not None else x
        if operands.has(len(places) - 1):
            sequence = g.concat([x, extra], -1)
        cell = make_cell(operands)
        outputs.append(_unroll(cell, sequence, node.options.time_major, bool(backward)))
    return (g.concat(outputs, -1),) if node.options.merge_outputs else tuple(outputs)

"""One step of each float recurrent layer."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import permutations
from typing import Protocol

from tilework.core.errors import ModelError
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import rounding
from tilework.importers.tflite.model import Node
from tilework.importers.tflite.weights import real_weights

State = tuple[Value, ...]

# An LSTM's gates, in the order of its operands. Without an input gate, 1 - forget takes its place.
INPUT, FORGET, CANDIDATE, OUTPUT = range(4)
# Where the operands of each kind start.
WEIGHTS, RECURRENT, BIASES, NORMS, AUXILIARY = 1, 5, 12, 20, 24
PEEPHOLES = {INPUT: 9, FORGET: 10, OUTPUT: 11}
PROJECTION, PROJECTION_BIAS, OUTPUT_STATE, CELL_STATE = range(16, 20)

TANH = 4
_NORM_EPSILON = 1e-8


class Cell(Protocol):
    def project(self, x: Value) -> Value:
        """The part of the gates that depends on the input alone."""

    def start(self, batch: int) -> State:
        """The state, whose first part is a step's output."""

    def step(self, projected: Value, state: State) -> State: ...


@dataclass(frozen=True)
class Operands:
    """A node's inputs by position, where the last ones may be left out."""

    node: Node
    values: Sequence[Value | None]

    def has(self, position: int) -> bool:
        """Converters write an absent operand as an empty tensor too."""
        value = self.values[position] if position < len(self.values) else None
        return value is not None and value.size > 0

    def __getitem__(self, position: int) -> Value:
        value = self.values[position] if position < len(self.values) else None
        if value is None:
            raise ModelError(f"its input {position} is missing")
        return value

    def real(self, position: int) -> Value:
        return real_weights(self.node, position, self[position])

    def weights(self, position: int, auxiliary: int) -> Value:
        """`[inputs, units]`, with the rows for the auxiliary input last."""
        parts = [self.real(at) for at in (position, auxiliary) if self.has(at)]
        return g.transpose(g.concat(parts, 1))

    def state(self, position: int, batch: int, width: int) -> Value:
        """A variable keeps the shape that it was converted with, though the batch may change."""
        tensor = self.node.input(position)
        if tensor.is_variable and tensor.content is None and self[position].size != batch * width:
            return g.full((batch, width), tensor.zero if tensor.is_quantized else 0, tensor.dtype)
        return g.reshape(self[position], (batch, width))


class Rnn:
    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._recurrent = g.transpose(operands.real(2))

    def project(self, x: Value) -> Value:
        return g.matmul(x, self._operands.weights(1, auxiliary=5)) + self._operands[3]

    def start(self, batch: int) -> State:
        return (self._operands.state(4, batch, self._recurrent.shape[0]),)

    def step(self, projected: Value, state: State) -> State:
        return (_activate(self._operands.node, projected + g.matmul(state[0], self._recurrent)),)


class LstmLayout:
    """What the float and the integer LSTM share: all gates lie side by side in one product."""

    def __init__(self, operands: Operands) -> None:
        self.operands = operands
        self.gates = range(INPUT if operands.has(WEIGHTS + INPUT) else FORGET, OUTPUT + 1)
        self.units = operands[WEIGHTS + OUTPUT].shape[0]
        self.has_norms = operands.has(NORMS + FORGET)
        self._check_optional_operands()

    def start(self, batch: int) -> State:
        operands = self.operands
        width = operands[PROJECTION].shape[0] if operands.has(PROJECTION) else self.units
        output = operands.state(OUTPUT_STATE, batch, width)
        return output, operands.state(CELL_STATE, batch, self.units)

    def part(self, joined: Value, gate: int) -> Value:
        start = self.gates.index(gate) * self.units
        return g.slice_axis(joined, -1, start, start + self.units)

    def has_peephole(self, gate: int) -> bool:
        return gate in PEEPHOLES and self.operands.has(PEEPHOLES[gate])

    def _check_optional_operands(self) -> None:
        """Some operands come together, and one alone must not pass unread."""
        needs = {RECURRENT + INPUT: WEIGHTS + INPUT, BIASES + INPUT: WEIGHTS + INPUT}
        needs |= {NORMS + gate: NORMS + FORGET for gate in (INPUT, CANDIDATE, OUTPUT)}
        needs[PROJECTION_BIAS] = PROJECTION
        peepholes = [PEEPHOLES[gate] for gate in self.gates if gate in PEEPHOLES]
        for position, needed in (*needs.items(), *permutations(peepholes, 2)):
            if self.operands.has(position) and not self.operands.has(needed):
                raise ModelError(f"it has the input {position}, but not the input {needed}")


class Lstm(LstmLayout):
    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        matrices = [operands.real(RECURRENT + gate) for gate in self.gates]
        self._is_diagonal = matrices[0].ndim == 1
        self._recurrent = g.transpose(g.concat(matrices, 0))

    def project(self, x: Value) -> Value:
        operands = self.operands
        weights = [operands.weights(WEIGHTS + gate, AUXILIARY + gate) for gate in self.gates]
        product = g.matmul(x, g.concat(weights, 1))
        if self.has_norms:
            return product
        return product + g.concat([operands[BIASES + gate] for gate in self.gates], 0)

    def step(self, projected: Value, state: State) -> State:
        (output, cell), operands = state, self.operands
        node = operands.node
        if self._is_diagonal:
            joined = projected + g.concat([output] * len(self.gates), -1) * self._recurrent
        else:
            joined = projected + g.matmul(output, self._recurrent)
        forget = self._gate(joined, FORGET, cell)
        admit = self._gate(joined, INPUT, cell) if INPUT in self.gates else 1 - forget
        cell = forget * cell + admit * self._gate(joined, CANDIDATE, cell)
        cell = _clipped(cell, node.options.cell_clip)
        output = self._gate(joined, OUTPUT, cell) * _activate(node, cell)
        if operands.has(PROJECTION):
            output = g.matmul(output, g.transpose(operands.real(PROJECTION)))
            if operands.has(PROJECTION_BIAS):
                output = output + operands[PROJECTION_BIAS]
            output = _clipped(output, node.options.proj_clip)
        return output, cell

    def _gate(self, joined: Value, gate: int, cell: Value) -> Value:
        total, operands = self.part(joined, gate), self.operands
        if self.has_peephole(gate):
            total = total + cell * operands.real(PEEPHOLES[gate])
        if self.has_norms:
            normal = g.standardize(total, -1, _NORM_EPSILON)
            total = normal * operands[NORMS + gate] + operands[BIASES + gate]
        if gate == CANDIDATE:
            return _activate(operands.node, total)
        return g.elementwise("sigmoid", total)


def _activate(node: Node, x: Value) -> Value:
    if node.options.fused_activation_function == TANH:
        return g.elementwise("tanh", x)
    return rounding.activate(node, x)


def _clipped(x: Value, bound: float) -> Value:
    return g.clip(x, -bound, bound) if bound > 0 else x

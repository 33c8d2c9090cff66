"""One step of an LSTM with int8 inputs and weights, and int16 gates and cells."""

import math
from functools import cache

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.types import INT8, INT16, INT32, extremes
from tilework.graph import build as g
from tilework.graph.build import Value
from tilework.importers.tflite import cells
from tilework.importers.tflite.cells import CANDIDATE, FORGET, INPUT, OUTPUT, Operands, State
from tilework.importers.tflite.consistency import check_symmetric
from tilework.importers.tflite.gemmlowp import SHORT, halve

# A gate is in Q3 before its activation, and in Q0 after it.
_GATE_BITS = 3
_GATE_SCALE = np.float32(2.0 ** (_GATE_BITS - 15))
_INTERMEDIATES = 5
# LiteRT takes a scale for a power of two if its logarithm is this close to a whole number.
_POWER_TOLERANCE = 1e-3


class IntegerLstm(cells.LstmLayout):
    def __init__(self, operands: Operands) -> None:
        super().__init__(operands)
        node = operands.node
        if self.has_norms or len(node.intermediates) != _INTERMEDIATES:
            raise UnsupportedError("an integer LSTM with layer norms or 8-bit gates")
        if node.options.fused_activation_function != cells.TANH:
            raise UnsupportedError("an integer LSTM with an activation other than tanh")
        check_symmetric(*node.inputs[cells.WEIGHTS : cells.OUTPUT_STATE])
        check_symmetric(node.input(cells.CELL_STATE))
        self._hidden, self._output = node.intermediates[-1], node.input(cells.OUTPUT_STATE)
        self._cell_scale = node.input(cells.CELL_STATE).scale
        bits = 15 + math.log2(self._cell_scale)
        self._cell_bits = round(bits)
        if not 0 <= self._cell_bits <= 6 or abs(bits - self._cell_bits) >= _POWER_TOLERANCE:
            raise ModelError(
                f"its cell's scale, {self._cell_scale}, is no power of two from 2**-15 to 2**-9"
            )

    def project(self, x: Value) -> Value:
        biases = g.concat([self.operands[cells.BIASES + gate] for gate in self.gates], 0)
        return _short(self._product(x, 0, cells.WEIGHTS, biases))

    def step(self, projected: Value, state: State) -> State:
        output, cell = state[0], g.convert(state[1], INT32)
        joined = _short(projected + self._product(output, cells.OUTPUT_STATE, cells.RECURRENT))
        forget = self._gate(joined, FORGET, cell)
        admit = self._gate(joined, INPUT, cell) if INPUT in self.gates else SHORT.one - forget
        added = halve(admit * self._gate(joined, CANDIDATE, cell), 15 + self._cell_bits)
        cell = _short(halve(forget * cell, 15) + added)
        cell = _clipped(cell, self.operands.node.options.cell_clip, self._cell_scale, SHORT.one)
        opened = self._gate(joined, OUTPUT, cell) * _look_up("tanh", self._cell_bits, cell)
        steps = g.rescale(opened, np.float32(2.0**-30 / self._hidden.step))
        return self._output_codes(steps), cell

    def _product(self, x: Value, source: int, first: int, bias: Value | None = None) -> Value:
        """The codes `x` of the operand at `source`, by the weights of all gates, in Q3."""
        node, places = self.operands.node, [first + gate for gate in self.gates]
        weights = g.transpose(g.concat([self.operands[place] for place in places], 0))
        acc = g.matmul_integer(x, weights, node.input(source).zero)
        scales = np.repeat([node.input(place).scale for place in places], self.units)
        real = scales * node.input(source).scale / _GATE_SCALE
        return g.rescale(acc if bias is None else acc + bias, real)

    def _gate(self, joined: Value, gate: int, cell: Value) -> Value:
        total = self.part(joined, gate)
        if self.has_peephole(gate):
            place = cells.PEEPHOLES[gate]
            real = self._cell_scale * self.operands.node.input(place).scale / _GATE_SCALE
            total = _short(total + g.rescale(cell * g.convert(self.operands[place], INT32), real))
        return _look_up("tanh" if gate == CANDIDATE else "logistic", _GATE_BITS, total)

    def _output_codes(self, steps: Value) -> Value:
        operands, node = self.operands, self.operands.node
        if not operands.has(cells.PROJECTION):
            return g.saturate(steps, self._hidden.zero, INT8)
        if self._hidden.zero:
            raise UnsupportedError("an integer projection whose input has a zero point")
        acc = g.matmul(g.saturate(steps, 0, INT8), g.transpose(operands[cells.PROJECTION]))
        if operands.has(cells.PROJECTION_BIAS):
            acc = acc + operands[cells.PROJECTION_BIAS]
        real = node.input(cells.PROJECTION).scale * self._hidden.scale / self._output.scale
        codes = g.saturate(g.rescale(acc, real), self._output.zero, INT8)
        return _clipped(codes, node.options.proj_clip, node.output.scale, 127)


def _short(x: Value) -> Value:
    return g.clip(x, *extremes(INT16))


def _clipped(codes: Value, bound: float, scale: np.float32, highest: int) -> Value:
    code = int(min(float(np.float32(bound) / scale), highest)) if bound > 0 else 0
    return g.clip(codes, -code, code) if code else codes


def _look_up(function: str, whole_bits: int, x: Value) -> Value:
    return g.convert(g.take_clamped(_table(function, whole_bits), x + 2**15), INT32)


@cache
def _table(function: str, whole_bits: int) -> Value:
    words = g.constant(np.arange(-(2**15), 2**15), INT32)
    return g.constant(g.known(getattr(SHORT, function)(words, whole_bits)), INT16)

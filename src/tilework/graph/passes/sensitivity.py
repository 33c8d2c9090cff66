"""Finds the values that need more digits than a half has, by what is made from them."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tilework.core.symbols import hint
from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph.fused import Fused, behind_reshapes, behind_widening
from tilework.graph.magnitudes import magnitudes
from tilework.graph.value import Value, ancestry
from tilework.ops.blocks import BlockMatMul, PackBlocks
from tilework.ops.contraction import Attention, Contraction
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Movement, Pad, Reshape
from tilework.ops.reduction import Reduce
from tilework.ops.sizes import Iota

LARGEST_HALF = float(np.finfo(FLOAT16).max)
_SMALLEST_HALF = float(np.finfo(FLOAT16).smallest_normal)

_SATURATING = {"sigmoid", "tanh", "erf", "sin", "cos", "atan"}
_LOGARITHMS = {"log", "log1p", "asinh", "acosh"}
_ROOTS = {"sqrt", "sqrt_exactly"}
_PRODUCTS = {"multiply", "multiply_exactly"}
_QUOTIENTS = {"divide", "divide_exactly"}
_ADDITIVE = {"add", "add_exactly", "subtract"}
# These turn on an operand's smallest elements, or on the last digits of its largest.
_EXACTING = {
    *(*_LOGARITHMS, *_ROOTS, "power", "asin", "acos", "atanh"),
    *("sin", "cos", "tan", "fmod", "floor", "ceil", "trunc", "round_even", "round_away"),
}
_LINEAR = {*_ADDITIVE, "negative", "convert", "abs"}


@dataclass(frozen=True)
class SumOfSquares(Reduce):
    """A variance's, however its terms were regrouped. Rounding averages out of it."""


class Sensitivity:
    """Follows the operators inside a graph's steps, from one step into the next."""

    def __init__(self, steps: Sequence[Value]) -> None:
        self._makers: dict[Value, Value] = {}
        nodes: list[Value] = []
        for step in steps:
            assert isinstance(step.op, Fused)
            for parameter, given in zip(step.op.parameters, step.inputs, strict=True):
                maker = behind_reshapes(given).op
                if isinstance(maker, Fused):
                    self._makers[parameter] = maker.root
            nodes += step.op.nodes
        #: A constant puts these out of range, as a mask's -1e30 does, or a factor of 1e-8.
        self._out_of_range: set[Value] = set()
        #: Every element must keep its own digits, however small it is beside the others.
        self._delicate: set[Value] = set()
        #: A delicate value is a sum of these, or of their squares, in which most may cancel.
        self._signals: set[Value] = set()
        #: These lead to a count, such as a duration, which the least error may change by one.
        self._decisive: set[Value] = set()
        for node in nodes:
            if self._shrinks(node) or any(map(self.is_out_of_range, _sized_by(node))):
                self._out_of_range.add(node)
        for node in reversed(nodes):
            self._pass_back(node)

    def is_out_of_range(self, value: Value) -> bool:
        if value.is_constant:
            return value.dtype.kind == "f" and magnitudes(value).is_beyond(LARGEST_HALF)
        return self._makers.get(value, value) in self._out_of_range

    def is_exacting(self, value: Value) -> bool:
        """Whether the weights that go into `value` must keep their digits too."""
        return value in self._delicate or value in self._signals or value in self._decisive

    def _pass_back(self, node: Value) -> None:
        name = node.op.name
        if node in self._decisive or self._rounds_to_a_count(node):
            self._decisive.update(self._makers.get(x, x) for x in node.inputs)
        truncates = isinstance(node.op, Convert) and node.dtype.kind in "iu"
        if name in _EXACTING or truncates:
            self._mark(self._delicate, node.inputs)
        elif name in _QUOTIENTS:
            self._mark(self._delicate, node.inputs[1:])
        elif isinstance(node.op, Attention):
            # A mask adds small terms to huge ones, and the softmax takes their differences.
            self._mark(self._delicate, node.inputs[3:])
        if not self.is_exacting(node) or isinstance(node.op, Attention | SumOfSquares):
            return
        if _is_square(node) or isinstance(node.op, Contraction):
            self._mark(self._signals, node.inputs)
        elif name == "sum" and hint(node.inputs[0].size) > 2 * hint(node.size):
            # Rounding averages out of a norm or a mean, and stays in a weighted sum.
            terms = self._origin(node.inputs[0])
            if terms.op.name in _PRODUCTS and any(map(_is_fixed, terms.inputs)):
                self._mark(self._signals, node.inputs)
            elif node in self._delicate and not (_is_square(terms) or terms.op.name == "abs"):
                self._mark(self._delicate, node.inputs)
        elif node in self._delicate:
            if name not in _SATURATING and name != "exp":
                self._mark(self._delicate, node.inputs)
        elif _is_linear(node):
            self._mark(self._signals, node.inputs)

    def _rounds_to_a_count(self, node: Value) -> bool:
        """Quantizing rounds too, but its steps are small unless the data set their scale."""
        if node.op.name not in ("ceil", "round_even"):
            return False
        scaled = self._origin(node.inputs[0])
        return not (scaled.op.name.endswith("_exactly") and any(map(_is_fixed, scaled.inputs)))

    def _shrinks(self, node: Value) -> bool:
        """No alarm tells of an underflow, so one that the graph shows is not left to the data."""
        name = node.op.name
        if not (name in _PRODUCTS or name in _QUOTIENTS or isinstance(node.op, Contraction)):
            return False
        if isinstance(node.op, BlockMatMul) and _has_tiny_scales(node.inputs[1]):
            return True
        factor = next((x for x in node.inputs[::-1] if x.is_constant and x.dtype.kind == "f"), None)
        if factor is None or self._origin(node.inputs[0]).op.name == "sum":
            return False
        peak = magnitudes(factor).peak
        if name in _QUOTIENTS:
            return factor is node.inputs[1] and peak * _SMALLEST_HALF > 1
        return 0 < peak < _SMALLEST_HALF

    def _mark(self, marked: set[Value], values: Sequence[Value]) -> None:
        marked.update(self._makers.get(x, x) for x in values if x.dtype.kind == "f")

    def _origin(self, value: Value) -> Value:
        """The operator that computed the elements which have been moved here."""
        while isinstance((value := self._makers.get(value, value)).op, Movement | Convert):
            value = value.inputs[0]
        return value


def _has_tiny_scales(words: Value) -> bool:
    """Scales that are halves themselves give weights that halves hold."""
    found = ancestry([words], lambda x: isinstance(x.op, PackBlocks))
    scales = (x.inputs[1] for x in found if isinstance(x.op, PackBlocks))
    return any(x.dtype == FLOAT32 and 0 < magnitudes(x).peak < _SMALLEST_HALF for x in scales)


def _is_fixed(value: Value) -> bool:
    """Whether it is a constant, or an open size such as the count of a mean."""
    inner = value
    while isinstance(inner.op, Reshape | Convert):
        inner = inner.inputs[0]
    return behind_widening(value).is_constant or isinstance(inner.op, Iota)


def _is_square(node: Value) -> bool:
    return node.op.name in _PRODUCTS and node.inputs[0] is node.inputs[1]


def _is_linear(node: Value) -> bool:
    if node.op.name in _PRODUCTS or node.op.name in _QUOTIENTS:
        return any(map(_is_fixed, node.inputs))
    return node.op.name in _LINEAR or node.op.name == "sum" or isinstance(node.op, Movement)


def _sized_by(node: Value) -> tuple[Value, ...]:
    """The inputs whose size a float result keeps. A pool's padding never wins."""
    if node.op.name == "maximum":
        # A ReLU, or a clamp whose bound is the largest float and seldom its result.
        return tuple(x for x in node.inputs if not x.is_constant)
    keeps_size = node.op.name in (*_LINEAR, *_PRODUCTS, "where", "max", "min")
    if node.dtype.kind != "f" or not (keeps_size or isinstance(node.op, Movement)):
        return ()
    return node.inputs[:1] if isinstance(node.op, Pad) else node.inputs

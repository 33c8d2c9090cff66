"""Finds the values that halves would spoil: by their range, or by what is made from them."""

from collections.abc import Sequence

import numpy as np

from tilework.core.types import FLOAT16
from tilework.graph.fused import Fused, behind_reshapes, behind_widening
from tilework.graph.passes.magnitudes import magnitudes
from tilework.graph.value import Value
from tilework.ops.contraction import Attention, Contraction
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Movement

LARGEST_HALF = float(np.finfo(FLOAT16).max)
_SMALLEST_HALF = float(np.finfo(FLOAT16).smallest_normal)
_LARGEST_FACTOR = 256

# A value's degree is the power of an ordinary activation that it may be as large as: 2 for a
# square. Two lower degrees yield to any other that they are combined with.
_UNKNOWN, _TINY, _ORDINARY, _SQUARED, _HUGE = -1.0, 0.0, 1.0, 2.0, 16.0

_SATURATING = {"sigmoid", "tanh", "erf", "sin", "cos", "atan"}
_LOGARITHMS = {"log", "log1p", "asinh", "acosh"}
_EXPLOSIVE = {"exp", "sinh", "cosh", "tan", "prod"}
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
        self._degrees: dict[Value, float] = {}
        #: Every element must keep its own digits, however small it is beside the others.
        self._delicate: set[Value] = set()
        #: A delicate value is a sum of these, or of their squares, in which most may cancel.
        self._signals: set[Value] = set()
        #: These lead to a count, such as a duration, which the least error may change by one.
        self._decisive: set[Value] = set()
        for node in nodes:
            if node.dtype.kind == "f":
                self._degrees[node] = self._degree_of(node)
        for node in reversed(nodes):
            self._pass_back(node)

    def suits_halves(self, value: Value) -> bool:
        return self._degree(value) == _ORDINARY and not self.is_exacting(value)

    def is_exacting(self, value: Value) -> bool:
        """Whether the weights that go into `value` must keep their digits too."""
        return value in self._delicate or value in self._signals or value in self._decisive

    def leaves_range(self, value: Value) -> bool:
        return self._degree(value) not in (_ORDINARY, _UNKNOWN)

    def _degree(self, value: Value) -> float:
        """The graph's inputs may be of any size."""
        if value.is_constant:
            return _HUGE if magnitudes(value).peak > LARGEST_HALF else _ORDINARY
        return self._degrees.get(self._makers.get(value, value), _UNKNOWN)

    def _degree_of(self, node: Value) -> float:
        name, first = node.op.name, node.inputs[0]
        if isinstance(node.op, Convert) and first.dtype.kind != "f":
            return _UNKNOWN if first.dtype.itemsize > 1 else _ORDINARY
        if name in _SATURATING or name in _LOGARITHMS or isinstance(node.op, Attention):
            return _ORDINARY
        if name in _EXPLOSIVE:
            return _SQUARED
        if isinstance(node.op, Contraction):
            return self._contracted(*node.inputs)
        if _is_square(node):
            return 2 * max(self._degree(first), _ORDINARY)
        if name in _ROOTS:
            return max(self._degree(first) / 2, _ORDINARY)
        if name == "power":
            return self._raised(*node.inputs)
        if name in _QUOTIENTS and not _is_fixed(node.inputs[1]):
            above, below = map(self._degree, node.inputs)
            if above > max(below, _ORDINARY):
                return above
            is_normalised = below > _ORDINARY or node.inputs[1].size < node.size
            return _ORDINARY if is_normalised else _UNKNOWN
        return self._combined(node)

    def _combined(self, node: Value) -> float:
        name, floats = node.op.name, [x for x in node.inputs if x.dtype.kind == "f"]
        degree = max([self._degree(x) for x in floats if not x.is_constant] or [_ORDINARY])
        # A clamp's bound is often the largest float, and seldom its result.
        constants = [] if name in ("maximum", "minimum") else [x for x in floats if x.is_constant]
        if not constants:
            return degree
        peak = max(magnitudes(x).peak for x in constants)
        if name in _PRODUCTS or name in _QUOTIENTS:
            is_mean = self._origin(node.inputs[0]).op.name == "sum" and constants[0].size == 1
            factor = 1 / peak if peak and name in _QUOTIENTS else peak
            return degree if is_mean and factor < 1 else _scaled(degree, factor)
        if peak > LARGEST_HALF:
            return _HUGE
        is_shifted = degree == _TINY and name in _ADDITIVE and peak >= _SMALLEST_HALF
        return _ORDINARY if is_shifted else degree

    def _contracted(self, *operands: Value) -> float:
        """A trained layer brings its input back to size. A bank of averages does not."""
        degree = max([self._degree(x) for x in operands if not _is_fixed(x)] or [_ORDINARY])
        degree = _ORDINARY if degree == _UNKNOWN else degree
        for weights in (magnitudes(behind_widening(x)) for x in operands if _is_fixed(x)):
            degree = min(degree, _ORDINARY) if weights.is_signed else degree
            degree = _scaled(degree, weights.peak)
        return degree

    def _raised(self, base: Value, exponent: Value) -> float:
        if not exponent.is_constant:
            return _SQUARED
        powers = magnitudes(exponent)
        if powers.is_signed:
            return _UNKNOWN
        return max(max(self._degree(base), _ORDINARY) * powers.peak, _ORDINARY)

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
        if not self.is_exacting(node) or isinstance(node.op, Attention):
            return
        if _is_square(node) or isinstance(node.op, Contraction):
            self._mark(self._signals, node.inputs)
        elif name == "sum" and node.inputs[0].size > 2 * node.size:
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

    def _mark(self, marked: set[Value], values: Sequence[Value]) -> None:
        marked.update(self._makers.get(x, x) for x in values if x.dtype.kind == "f")

    def _origin(self, value: Value) -> Value:
        """The operator that computed the elements which have been moved here."""
        while isinstance((value := self._makers.get(value, value)).op, Movement | Convert):
            value = value.inputs[0]
        return value


def _is_fixed(value: Value) -> bool:
    return behind_widening(value).is_constant


def _is_square(node: Value) -> bool:
    return node.op.name in _PRODUCTS and node.inputs[0] is node.inputs[1]


def _is_linear(node: Value) -> bool:
    if node.op.name in _PRODUCTS or node.op.name in _QUOTIENTS:
        return any(map(_is_fixed, node.inputs))
    return node.op.name in _LINEAR or node.op.name == "sum" or isinstance(node.op, Movement)


def _scaled(degree: float, factor: float) -> float:
    if factor > _LARGEST_FACTOR:
        return max(degree, _HUGE if factor > LARGEST_HALF else _SQUARED)
    return _TINY if 0 < factor < _SMALLEST_HALF and degree <= _ORDINARY else degree

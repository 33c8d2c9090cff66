"""Works out, with no data, the small integer tensors that follow from open sizes and constants.

Exporters also send sizes through floats. Those are followed as fractions while they are exact.
"""

import functools
import math
import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from tilework.core.symbols import as_size, has_open_sizes, is_open, maximum, minimum
from tilework.core.types import BOOL, FLOAT32, FLOAT64, INT32, INT64, Array, extremes
from tilework.graph import fractions
from tilework.graph.value import Value, ancestry
from tilework.ops.base import Constant, Require
from tilework.ops.elementwise import Convert, Elementwise, Where
from tilework.ops.movement import Broadcast, Movement, Pad, Reshape, Take
from tilework.ops.reduction import Reduce
from tilework.ops.sizes import Sizes

#: The most elements of a tensor that counts as shape arithmetic.
MAX_ELEMENTS = 64
_TYPES = (INT32, INT64, BOOL, FLOAT32, FLOAT64)


def _truncated_quotient(a: int, b: int) -> int:
    if b == 0:
        return 0
    return a // b if (a >= 0) == (b > 0) else -(-a // b)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "negative": operator.neg,
    "abs": abs,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "divide": _truncated_quotient,
    "fmod": lambda a, b: a - _truncated_quotient(a, b) * b if b != 0 else 0,
    "maximum": maximum,
    "minimum": minimum,
    "equal": operator.eq,
    "less": operator.lt,
    "less_equal": operator.le,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
}
_MONOIDS = {"sum": operator.add, "prod": operator.mul, "max": maximum, "min": minimum}


class ShapeArithmetic:
    """Gives arrays of Python objects: `int`s, `bool`s and open sizes."""

    def __init__(self, known: Callable[[Value], Array]) -> None:
        """`known` gives the content of a constant."""
        self._known = known
        self._found: dict[Value, Array | None] = {}

    def of(self, value: Value) -> Array | None:
        """`None` if it depends on data, or on arithmetic that sizes do not have."""
        if value.dtype.kind == "f":
            return None
        found = self._found

        def is_leaf(x: Value) -> bool:
            return x in found or x.is_constant or not _is_arithmetic(x) or _counts_ones(x)

        order = [x for x in ancestry([value], is_leaf) if x not in found]
        # Looking first makes no guard for arithmetic that leads nowhere.
        if not all(_is_arithmetic(x) for x in order):
            return None
        for node in order:
            operands = [] if node.is_constant else [found.get(x) for x in node.inputs]
            found[node] = None
            with suppress(fractions.InexactError):
                if node.is_constant:
                    found[node] = _content(self._known(node), node)
                elif _counts_ones(node):
                    count = math.prod(node.inputs[0].shape[axis] for axis in node.op.axes)  # type: ignore[attr-defined]
                    found[node] = _objects([count] * node.size, node)
                elif all(x is not None for x in operands):
                    found[node] = _computed(node, operands)
        return found[value]


def _is_arithmetic(node: Value) -> bool:
    op = node.op
    if is_open(node.size) or node.size > MAX_ELEMENTS or node.dtype not in _TYPES:
        return False
    if node.is_constant or isinstance(op, Sizes | Convert | Where | Require):
        return True
    if isinstance(op, Movement):
        return not isinstance(op, Pad) and not has_open_sizes(op)
    if any(x.dtype.kind == "f" for x in node.inputs):
        return isinstance(op, Elementwise) and op.name in fractions.FUNCTIONS
    return op.name in (_FUNCTIONS if isinstance(op, Elementwise) else _MONOIDS)


def _counts_ones(node: Value) -> bool:
    """As the sum of a mask that hides nothing does."""
    if not (isinstance(node.op, Reduce) and node.op.name == "sum" and node.dtype in (INT32, INT64)):
        return False
    x = node.inputs[0]
    while isinstance(x.op, Broadcast | Convert | Reshape):
        x = x.inputs[0]
    return isinstance(x.op, Constant) and x.size == 1 and x.op.reference().item() == 1


def _content(array: Array, node: Value) -> Array:
    if node.dtype.kind != "f":
        return array.astype(object)
    return _objects(map(fractions.of_float, array.flat), node)


def _computed(node: Value, operands: list[Any]) -> Array | None:
    op = node.op
    if isinstance(op, Sizes):
        return _objects(op.entries, node)
    if isinstance(op, Require):
        return operands[0] if operands[1].item() else None
    if isinstance(op, Movement):
        if isinstance(op, Take):
            operands[1] = operands[1].astype(INT64)
        # NumPy moves positions, since it would ask each size for its number.
        entries = [x for array in operands for x in array.flat]
        ends = np.cumsum([array.size for array in operands])
        places = [
            np.arange(end - x.size, end).reshape(x.shape)
            for end, x in zip(ends, operands, strict=True)
        ]
        moved = (
            op.reference(places[0], operands[1]) if isinstance(op, Take) else op.reference(*places)
        )
        return _objects([entries[i] for i in np.ravel(moved)], node)
    if isinstance(op, Reduce):
        rows = np.moveaxis(operands[0], op.axes, range(-len(op.axes), 0)).reshape(node.size, -1)
        if not rows.size:
            return None
        results = [functools.reduce(_MONOIDS[op.name], row) for row in rows]
    else:
        columns = (np.broadcast_to(x, node.shape).flat for x in operands)
        results = list(map(_function_of(node), *columns))
    if node.dtype.kind == "f":
        if not isinstance(node.op, Where):
            results = [fractions.stored(x, node.dtype) for x in results]
        return _objects(results, node)
    lowest, highest = extremes(node.dtype)
    return _objects(results, node) if all(lowest <= x <= highest for x in results) else None


def _function_of(node: Value) -> Callable[..., Any]:
    reads_floats = node.inputs[0].dtype.kind == "f"
    if isinstance(node.op, Convert):
        if node.dtype.kind == "f":
            return fractions.exact if reads_floats else fractions.Fraction
        if reads_floats:
            return fractions.is_nonzero if node.dtype == BOOL else fractions.truncated
        return bool if node.dtype == BOOL else as_size
    if isinstance(node.op, Where):
        return lambda test, yes, no: yes if test else no
    return (fractions.FUNCTIONS if reads_floats else _FUNCTIONS)[node.op.name]


def _objects(entries: Any, node: Value) -> Array:
    return np.fromiter(entries, object, node.size).reshape(node.shape)

"""Turns float work between one tensor of bytes and the next into a table.

A QDQ file dequantizes before each operator and quantizes after it, even around a reshape.
"""

from typing import NamedTuple

import numpy as np

from tilework.core.types import BYTES, INT32, Array
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, apply
from tilework.ops.elementwise import Elementwise, Pointwise
from tilework.ops.movement import Reshape, Slice, Transpose

_QUANTIZING = Elementwise("divide_exactly")


class _Function(NamedTuple):
    """A value whose every element follows from the byte at the same place of `codes`."""

    codes: Value
    #: A constant with the result for each code, from the lowest on.
    table: Value
    quantizes: bool = False


def tabulate_requantizing(graph: Graph) -> Graph:
    if not any(node.op == _QUANTIZING for node in graph.nodes()):
        return graph
    functions: dict[Value, _Function] = {}

    def function_of(old: Value, new: Value) -> _Function | None:
        if old not in functions and old.dtype in BYTES and not old.is_constant:
            functions[old] = _Function(new, g.constant(_all_codes(old), old.dtype))
        return functions.get(old)

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        # What is moved after a lookup stays so: the lookup is some step's epilogue.
        if isinstance(node.op, Slice | Transpose) and node.dtype in BYTES:
            return None
        found = _composed(node, list(map(function_of, node.inputs, inputs)))
        if found is None:
            return None
        functions[node] = found
        return _looked_up(found) if found.quantizes and node.dtype in BYTES else None

    return rewrite(graph, rule, Pointwise | Reshape | Slice | Transpose)


def _composed(node: Value, operands: list[_Function | None]) -> _Function | None:
    first = next(filter(None, operands), None)
    if first is None:
        return None
    if not isinstance(node.op, Pointwise):
        return first._replace(codes=apply(node.op, first.codes))
    tables = []
    for x, operand in zip(node.inputs, operands, strict=True):
        if operand and operand.codes is first.codes:
            tables.append(operand.table)
        elif x.is_constant and x.size == 1 and x.ndim <= first.codes.ndim:
            tables.append(g.reshape(x, ()))
        else:
            return None
    quantizes = node.op == _QUANTIZING or any(x.quantizes for x in operands if x)
    return _Function(first.codes, apply(node.op, *tables), quantizes)


def _looked_up(function: _Function) -> Value:
    codes, table = function.codes, g.known(function.table)
    every = _all_codes(codes)
    if table.dtype == codes.dtype and np.array_equal(table, every):
        return codes
    # Whole words are the quickest to look up.
    entries = g.take_clamped(g.constant(table, INT32), g.centre(codes, int(every[0])))
    return g.convert(entries, table.dtype)


def _all_codes(x: Value) -> Array:
    return np.arange(256) + np.iinfo(x.dtype).min

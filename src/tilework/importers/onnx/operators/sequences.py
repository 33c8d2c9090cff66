"""Sequences and optionals inside a model. They exist only while it is traced, as lists or None."""

from typing import Any

from onnx import TypeProto

from tilework.core.errors import InputError
from tilework.core.types import BOOL, FLOAT32, INT64, DType
from tilework.graph import build as g
from tilework.graph.value import Value
from tilework.importers.limits import MAX_LAYERS, check_limit
from tilework.importers.onnx.arguments import ints, one_int
from tilework.importers.onnx.body import Subgraph
from tilework.importers.onnx.operators.shapes import pieces
from tilework.importers.onnx.registry import operator

Tensors = list[Value]


@operator("SequenceEmpty")
def sequence_empty(*, dtype: DType = FLOAT32) -> Tensors:
    return []


@operator("SequenceConstruct")
def sequence_construct(*inputs: Value) -> Tensors:
    return list(inputs)


@operator("SequenceLength")
def sequence_length(sequence: Tensors) -> Value:
    return g.constant(len(sequence), INT64)


@operator("SequenceAt")
def sequence_at(sequence: Tensors, position: Value) -> Value:
    return sequence[_position(sequence, position)]


@operator("SequenceInsert")
def sequence_insert(sequence: Tensors, tensor: Value, position: Value | None = None) -> Tensors:
    at_end = position is None or one_int(position) == len(sequence)
    index = len(sequence) if at_end else _position(sequence, position)
    return [*sequence[:index], tensor, *sequence[index:]]


@operator("SequenceErase")
def sequence_erase(sequence: Tensors, position: Value | None = None) -> Tensors:
    index = _position(sequence, position)
    return sequence[:index] + sequence[index + 1 :]


@operator("SequenceMap")
def sequence_map(sequence: Tensors, *others: Any, body: Subgraph) -> tuple[Tensors, ...]:
    inputs = [item if isinstance(item, list) else [item] * len(sequence) for item in others]
    rows = [body(*items) for items in zip(sequence, *inputs, strict=True)]
    return tuple([row[index] for row in rows] for index in range(len(body.body.outputs)))


@operator("SplitToSequence")
def split_to_sequence(
    x: Value, split: Value | None = None, *, axis: int = 0, keepdims: bool = True
) -> Tensors:
    if split is not None and split.ndim:
        return list(pieces(x, axis, ints(split)))
    length, step = x.shape[g.axis_index(axis, x.ndim)], 1 if split is None else one_int(split)
    check_limit(length // step, MAX_LAYERS, "tensors in a sequence")
    parts = pieces(x, axis, [min(step, length - start) for start in range(0, length, step)])
    return [part if keepdims or split is not None else g.squeeze(part, axis) for part in parts]


@operator("ConcatFromSequence")
def concat_from_sequence(sequence: Tensors, *, axis: int, new_axis: bool = False) -> Value:
    return g.stack(sequence, axis) if new_axis else g.concat(sequence, axis)


@operator("Optional")
def optional(x: Any = None, *, type: TypeProto | None = None) -> Any:
    return x


@operator("OptionalHasElement")
def optional_has_element(x: Any = None) -> Value:
    return g.constant(x is not None, BOOL)


@operator("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    if x is None:
        raise InputError("the optional is empty")
    return x


def _position(sequence: Tensors, position: Value | None) -> int:
    index = -1 if position is None else one_int(position)
    if not -len(sequence) <= index < len(sequence):
        raise InputError(f"position {index} is outside a sequence of {len(sequence)} tensors")
    return index % len(sequence)

"""Boxes within a tensor, and tensors that are joined from parts."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from tilework.core.spec import Form
from tilework.core.symbols import same
from tilework.core.types import Shape
from tilework.graph.fused import behind_reshapes
from tilework.graph.value import Value, apply, placeholder
from tilework.ops.base import Input
from tilework.ops.growth import with_length
from tilework.ops.movement import Concat, Slice, Span

#: A span of consecutive indices for each axis.
Box = tuple[Span, ...]


@dataclass(frozen=True)
class Joined(Concat):
    """Of parts that are in memory. The whole is not, and may be larger than any buffer."""


def joined(parts: Sequence[Value], axis: int) -> Value:
    op = Joined(axis)
    flat = [x for part in parts for x in (part.inputs if part.op == op else [part])]
    return apply(op, *flat) if len(flat) > 1 else flat[0]


def parts_of(x: Value) -> list[Value]:
    return [z for y in x.inputs for z in parts_of(y)] if isinstance(x.op, Joined) else [x]


def is_stored(x: Value) -> bool:
    """In these graphs, an input stands for each tensor that is in memory."""
    return isinstance(behind_reshapes(x).op, Input)


def is_read(x: Value) -> bool:
    """Whether all its elements are in memory somewhere."""
    return isinstance(x.op, Joined) or is_stored(x.inputs[0] if isinstance(x.op, Slice) else x)


def whole(shape: Shape) -> Box:
    return tuple(Span(0, size) for size in shape)


def lengths(box: Iterable[Span]) -> Shape:
    return tuple(span.length for span in box)


def with_span(box: Box, axis: int, span: Span) -> Box:
    return (*box[:axis], span, *box[axis + 1 :])


def sliced(x: Value, spans: Sequence[Span]) -> Value:
    if same(tuple(spans), whole(x.shape)):
        return x
    if isinstance(x.op, Slice):
        pairs = zip(x.op.spans, spans, strict=True)
        spans = [Span(a.start + b.start * a.step, b.length, a.step * b.step) for a, b in pairs]
        x = x.inputs[0]
    return apply(Slice(tuple(s._replace(step=1) if same(s.length, 1) else s for s in spans)), x)


def halves(shape: Shape, axis: int, in_vectors: bool = False) -> tuple[Span, Span]:
    """The last axis is always cut between vectors if it is long enough, or else between words."""
    size, middle = shape[axis], shape[axis] // 2
    if in_vectors or axis == len(shape) - 1:
        middle = size // 32 * 16 or size // 8 * 4 or middle
    return Span(0, middle), Span(middle, size - middle)


def in_slabs(form: Form, most_bytes: int) -> Value:
    """How a caller's tensor lies on a device: in runs of consecutive elements, as inputs."""
    if form.nbytes <= most_bytes:
        return placeholder(form)
    axis = next(axis for axis, size in enumerate(form.shape) if size > 1)
    shapes = (with_length(form.shape, axis, span.length) for span in halves(form.shape, axis))
    return joined([in_slabs(Form(shape, form.dtype), most_bytes) for shape in shapes], axis)


def boxes_of(x: Value) -> list[Box]:
    """Where each of its parts lies."""
    if not isinstance(x.op, Joined):
        return [whole(x.shape)]
    boxes, axis, start = [], x.op.axis, 0
    for part in x.inputs:
        for box in boxes_of(part):
            boxes.append(with_span(box, axis, Span(start + box[axis].start, box[axis].length)))
        start += part.shape[axis]
    return boxes

"""Several operators that one step computes together."""

from dataclasses import dataclass
from functools import cached_property

from tilework.core.spec import Form
from tilework.core.types import FLOAT16, FLOAT32, Array
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph
from tilework.graph.value import Value, apply
from tilework.ops.base import Op
from tilework.ops.blocks import BlockRows
from tilework.ops.contraction import Contraction
from tilework.ops.elementwise import Bitcast, Convert, Where
from tilework.ops.growth import Overwrite
from tilework.ops.movement import Broadcast, Reorder, Reshape, Slice, Take, Transpose
from tilework.ops.reduction import Reduce

_LARGE_TABLE = 1 << 16


def _is_float_bits(value: Value) -> bool:
    if isinstance(value.op, Where):
        return all(map(_is_float_bits, value.inputs[1:]))
    if isinstance(value.op, Broadcast | Reshape | Transpose):
        return _is_float_bits(value.inputs[0])
    return isinstance(value.op, Bitcast) and value.inputs[0].dtype == FLOAT32


def is_anchor(value: Value) -> bool:
    """Whether an operator needs a loop of its own, around which the others are fused."""
    return isinstance(value.op, Contraction | Reduce) and not value.is_constant


def table_of(node: Value) -> Value | None:
    """A large table gets a buffer of its own, so that no new input shape packs it again."""
    if isinstance(node.op, BlockRows):
        return node.inputs[0]
    if not isinstance(node.op, Take):
        return None
    table = behind_widening(node.inputs[0])
    return table if table.is_constant and table.ndim > 1 and table.size >= _LARGE_TABLE else None


def behind_reshapes(value: Value) -> Value:
    """The tensor whose memory `value` shares."""
    while isinstance(value.op, Reshape):
        value = value.inputs[0]
    return value


def widens_halves(value: Value) -> bool:
    return value.op == Convert(FLOAT32) and value.inputs[0].dtype == FLOAT16


def behind_widening(value: Value) -> Value:
    return value.inputs[0] if widens_halves(value) else value


def narrowed(value: Value) -> Value:
    """The same elements as halves, if they were widened before any views that lead here."""
    if not (is_view(value) or isinstance(value.op, Reorder)) or widens_halves(value):
        return behind_widening(value)
    source = narrowed(value.inputs[0])
    return value if source is value.inputs[0] else apply(value.op, source, *value.inputs[1:])


def is_view(value: Value) -> bool:
    """Whether an operator only changes the strides by which its input is read."""
    return isinstance(value.op, Reshape | Transpose | Slice | Broadcast) or widens_halves(value)


def behind_views(value: Value) -> Value:
    """The tensor that `value` is a strided view of."""
    while not value.is_constant and is_view(value):
        value = value.inputs[0]
    return value


def overwritten_by(step: Value) -> Value | None:
    """The input whose memory is a step's result, if the step only writes rows into that."""
    if isinstance(step.op, Fused) and isinstance(step.op.root.op, Overwrite):
        return step.inputs[step.op.parameters.index(step.op.root.inputs[0])]
    return None


@dataclass(frozen=True, eq=False)
class Fused(Op):
    """`root` as a function of `parameters`, with its constants inside it."""

    parameters: tuple[Value, ...]
    root: Value
    #: It raises the device's alarm if it writes a float that is not finite.
    is_watched: bool = False

    @cached_property
    def nodes(self) -> list[Value]:
        return Graph(self.parameters, (self.root,)).nodes()

    @cached_property
    def anchors(self) -> list[Value]:
        """A product comes before any sums that its epilogue needs."""
        return sorted(filter(is_anchor, self.nodes), key=lambda x: isinstance(x.op, Reduce))

    @cached_property
    def appends(self) -> list[Value]:
        """Each writes rows into the memory of one of the parameters."""
        return [node for node in self.nodes if isinstance(node.op, Overwrite)]

    @property
    def holds_float_bits(self) -> bool:
        """Whether its integers are floats in disguise, whose last bits are the driver's own."""
        return self.root.dtype.kind != "f" and _is_float_bits(self.root)

    def infer(self, *inputs: Form) -> Form:
        return self.root.form

    def reference(self, *inputs: Array) -> Array:
        return evaluate([self.root], dict(zip(self.parameters, inputs, strict=True)))[0]

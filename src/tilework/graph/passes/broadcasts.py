"""Takes out the broadcasts that exporters write before operators that broadcast by themselves."""

from tilework.core.symbols import same
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.value import Value, ancestry, apply
from tilework.ops.elementwise import Pointwise
from tilework.ops.movement import Broadcast, Reshape, Slice, Span, Transpose


def drop_broadcasts(graph: Graph) -> Graph:
    """Where another operand has the whole shape, as in `x / norm.expand_as(x)`."""

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        operands = [x.inputs[0] if isinstance(x.op, Broadcast) else x for x in inputs]
        is_whole = any(same(x.shape, node.shape) and not x.is_constant for x in operands)
        return apply(node.op, *operands) if is_whole and operands != list(inputs) else None

    return rewrite(graph, rule, Pointwise)


def unspread(result: Value) -> Value:
    """The same with a length of 1 on the axes along which a broadcast has only repeated it."""
    small: dict[Value, Value] = {}
    for node in ancestry([result], _keeps_its_size):
        if not _keeps_its_size(node):
            with g.layer(*node.layers):
                small[node] = _on_less(node, [small.get(x, x) for x in node.inputs])
    return small.get(result, result)


def _keeps_its_size(x: Value) -> bool:
    if x.is_constant:
        return not isinstance(x.op, Broadcast)
    return not isinstance(x.op, Pointwise | Broadcast | Reshape | Slice | Transpose)


def _on_less(node: Value, inputs: list[Value]) -> Value:
    """The inputs have their own ranks, and so has the result."""
    x = inputs[0]
    if isinstance(node.op, Broadcast):
        return g.reshape(x, (1,) * (node.ndim - x.ndim) + x.shape)
    if inputs == list(node.inputs):
        return node
    match node.op:
        case Slice(spans):
            own = (Span(0, 1) if same(n, 1) else y for n, y in zip(x.shape, spans, strict=True))
            return apply(Slice(tuple(own)), x)
        case Reshape(shape):
            before = node.inputs[0].shape
            if not same(*(tuple(n for n in y if not same(n, 1)) for y in (before, shape))):
                return node
            sizes = (n for n, whole in zip(x.shape, before, strict=True) if not same(whole, 1))
            return g.reshape(x, [1 if same(n, 1) else next(sizes) for n in shape])
    return apply(node.op, *inputs)

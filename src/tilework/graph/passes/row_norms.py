"""Lets the dense layers after a layer norm do its work, on a wide GPU's matrix units.

Without its gains, a norm only takes two sums from each row, which a product can add up while it
multiplies.
"""

from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint, is_open, same
from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_reshapes, narrowed
from tilework.graph.graph import Graph, Readers, rewrite, substitute
from tilework.graph.passes.halves import CHUNK
from tilework.graph.passes.matching import behind_recasts, operands_of, same_floats, standardized
from tilework.graph.passes.regions import MAX_ROW, keeps_position
from tilework.graph.value import Value, apply, at_run_time, layer, placeholder
from tilework.ops.contraction import MatMul
from tilework.ops.movement import Reorder, Reshape

# Every tile of columns sums its rows again. So many of them cost what the norm's own reading and
# writing does, and so many elements more, on each compute unit, what its launch does.
_TILE_WIDTH, _FREE_TILES, _ELEMENTS_OF_A_LAUNCH = 128, 12, 170_000
_ROOM = 8
# Subtracting the mean late costs a nearly constant row more digits, the longer it is.
_LONGEST = 1024


class _Norm(NamedTuple):
    x: Value
    epsilon: Value
    #: The `Reorder` by which its step reads the rows of its parameter.
    order: Value | None = None


def row_norm(rows: Value) -> _Norm | None:
    """If `rows` is standardized along its last axis, which is whole accesses."""
    quotient = operands_of(rows, "divide")
    norm = standardized(*quotient) if quotient and rows.ndim else None
    if norm is None or is_open(length := norm.x.shape[-1]) or length % CHUNK or length > _LONGEST:
        return None
    tensors = (rows, behind_reshapes(rows), *(x for x, _ in norm.pairs))
    are_rows = norm.terms == length and all(same(x.shape[-1:], (length,)) for x in tensors)
    if are_rows and all(same(y.shape, (*x.shape[:-1], 1)) for x, y in norm.pairs):
        return _Norm(norm.x, norm.epsilon)
    return None


def absorb_norms(graph: Graph, capabilities: Capabilities) -> Graph:
    """Takes a graph of steps that store halves."""
    if not capabilities.has_wide_units:
        return graph
    readers = graph.readers()
    # For a step, the norm that it takes in.
    taken: dict[Value, Value] = {}
    for node in graph.nodes():
        if _norm_of_step(node) and (takers := _takers(node, readers)).isdisjoint(taken):
            tiles = sum(x.shape[-1] for x in takers) / _TILE_WIDTH
            extra = hint(node.size) * (tiles - _FREE_TILES)
            largest = max(hint(x.form.nbytes) for y in (node, *takers) for x in (y, *y.inputs))
            # A step that is to be computed in parts keeps to one anchor.
            is_whole = _ROOM * largest <= capabilities.max_buffer_bytes
            if is_whole and extra <= _ELEMENTS_OF_A_LAUNCH * capabilities.compute_units:
                taken |= dict.fromkeys(takers, node)

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node not in taken:
            return None
        assert isinstance(node.op, Fused)
        place = node.inputs.index(taken[node])
        step = inputs[place]
        norm, (source,) = _norm_of_step(step), step.inputs
        assert norm is not None
        parameters, given = list(node.op.parameters), list(inputs)
        rows = parameters.pop(place)
        del given[place]
        if source not in given:
            parameters.append(placeholder(source.form))
            given.append(source)
        root = _normalising(node.op, rows, parameters[given.index(source)], norm)
        with layer(*dict.fromkeys((*step.layers, *node.layers))):
            return apply(Fused(tuple(parameters), root, node.op.is_watched), *given)

    return rewrite(graph, rule, Fused)


def _norm_of_step(step: Value) -> _Norm | None:
    """If all that it does is to standardize a tensor of halves."""
    if not isinstance(step.op, Fused) or [x.dtype for x in (step, *step.inputs)] != [FLOAT16] * 2:
        return None
    norm = row_norm(behind_recasts(step.op.root))
    if norm is None or not same(norm.x.shape[-1:], step.shape[-1:]):
        return None
    source = behind_recasts(norm.x)
    if isinstance(source.op, Reorder) and same(source.shape[-1], step.shape[-1]):
        source, norm = behind_recasts(source.inputs[0]), norm._replace(order=source)
    return norm if source in step.op.parameters else None


def _takers(norm: Value, readers: Readers) -> set[Value]:
    """All the steps that read a norm, unless one of them cannot take it in."""
    steps = {x for x in readers[norm] if x is not None and _can_take(x, norm)}
    return steps if len(steps) == len(readers[norm]) else set()


def _can_take(step: Value, rows: Value) -> bool:
    """Whether a product on matrix units reads `rows` only as its own: left of it, or after it."""
    if not isinstance(step.op, Fused) or len(step.op.anchors) != 1:
        return False
    (product,), parameter = step.op.anchors, step.op.parameters[step.inputs.index(rows)]
    if not isinstance(product.op, MatMul) or not same(step.shape[-1:], product.shape[-1:]):
        return False
    a, weights = map(narrowed, product.inputs)
    if not (a.dtype == weights.dtype == FLOAT16 and weights.is_constant and weights.ndim == 2):
        return False
    (depth, columns), length = weights.shape, rows.shape[-1]
    # Rows of whole accesses are finished by the launch that multiplies them.
    if columns % CHUNK or depth > MAX_ROW:
        return False
    made = {parameter}
    for node in (x for x in step.op.nodes if not made.isdisjoint(x.inputs)):
        if node is product:
            if depth != length or behind_recasts(a) is not parameter:
                return False
        elif all(keeps_position(node, x) for x in made.intersection(node.inputs)):
            made.add(node)
        else:
            return False
    return step.op.root not in made or columns == length


def _normalising(step: Fused, rows: Value, x: Value, norm: _Norm) -> Value:
    """The step's root, with `x` standardized in the place of its parameter `rows`."""
    (product,) = step.anchors
    a, weights = product.inputs
    outer = product.shape[:-1]
    length = a.shape[-1] if behind_recasts(a) is rows else product.shape[-1]
    if norm.order is not None:
        unordered, places = norm.order.inputs
        x = apply(norm.order.op, g.reshape(x, unordered.shape), places)
    x = g.widen(g.reshape(x, (*outer, length)))
    # About a row's first element, the squares cancel by no more than the row's length.
    first = g.slice_axis(x, -1, 0, 1)
    offsets = x - first
    shift, squares = (
        g.reduce("sum", terms, -1, keepdims=True) * (1 / length)
        for terms in (offsets, offsets * offsets)
    )
    mean = first + shift
    # A constant row gives zeros, and not the product's rounding over a tiny epsilon.
    varies = g.convert(squares > 0, FLOAT32)
    factor = varies / g.elementwise("sqrt", squares - shift * shift + norm.epsilon)
    changes = {}
    if behind_recasts(a) is rows:
        rounded = g.elementwise("round_to_half", g.widen(narrowed(weights)))
        # As no vector, the sums stay out of the buffer of weights that other plans share.
        totals = g.reshape(g.reduce("sum", rounded, 0), (-1, 2))
        totals = at_run_time(Reshape(product.shape[-1:]), totals)
        changes[product] = (apply(product.op, x, weights) - mean * totals) * factor
    normal = g.reshape((x - mean) * factor, rows.shape)
    widened = (y for y in step.nodes if same_floats(y) and y.inputs[0] is rows)
    changes |= dict.fromkeys(widened, normal) | {rows: g.convert(normal, FLOAT16)}
    return substitute(step.root, changes)

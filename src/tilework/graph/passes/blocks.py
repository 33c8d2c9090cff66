"""Saves launches around products of one row with block-quantized weights, as in a decoder's step.

How the weights lie never depends on the rows, so all of a model's plans read one copy.
"""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import replace

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import same
from tilework.core.types import FLOAT32
from tilework.graph import build as g
from tilework.graph.fused import Fused, behind_reshapes, table_of
from tilework.graph.graph import Graph, rewrite, substitute
from tilework.graph.passes.matching import behind_recasts, number_of, with_constant
from tilework.graph.passes.regions import MAX_OPERATORS, MAX_ROW, keeps_position
from tilework.graph.value import Value, apply, layer
from tilework.ops.blocks import BlockMatMul, OneOf
from tilework.ops.reduction import Reduce

# Every work-item normalises what it reads. Beyond so many weights that costs more than a launch.
_MOST_WEIGHTS = 1 << 25
# Each vector of sums must be stored whole.
_WIDEST_VECTOR = 16
_FEWEST_REGISTERS = 96


def widen_block_products(graph: Graph, capabilities: Capabilities) -> Graph:
    """A GPU with few registers has none for the extra sums, and waits less for its launches."""
    if capabilities.registers < _FEWEST_REGISTERS:
        return graph
    return _fold_norms(_join_siblings(graph, capabilities))


def _join_siblings(graph: Graph, capabilities: Capabilities) -> Graph:
    """Two like matrices that multiply one tensor get one buffer, so that one launch binds both."""
    groups: dict[Hashable, list[Value]] = defaultdict(list)
    for node in graph.nodes():
        if isinstance(node.op, BlockMatMul):
            a, words = node.inputs
            is_small = 4 * words.form.nbytes <= capabilities.max_buffer_bytes
            if is_small and words.shape[0] % _WIDEST_VECTOR == 0:
                groups[a, node.op, words.form].append(node)
    pairs = {node: group for group in groups.values() if len(group) == 2 for node in group}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if node not in pairs:
            return None
        words = apply(OneOf(pairs[node].index(node)), *(x.inputs[1] for x in pairs[node]))
        return apply(node.op, inputs[0], words)

    return rewrite(graph, rule, BlockMatMul)


def _fold_norms(graph: Graph) -> Graph:
    """A product takes in the RMS normalisation before it."""

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        assert isinstance(node.op, BlockMatMul)
        (a, words), depth = inputs, node.op.blocks.padded_depth
        if not same(a.size, depth) or depth > MAX_ROW or depth * words.shape[0] > _MOST_WEIGHTS:
            return None
        if (norm := _rms_norm(a)) is None:
            return None
        x, gains, epsilon = norm
        gains = g.reshape(g.convert(gains, FLOAT32), (depth,))
        with layer(*dict.fromkeys((*behind_recasts(a).layers, *node.layers))):
            return apply(replace(node.op, epsilon=epsilon), g.reshape(x, a.shape), words, gains)

    return rewrite(graph, rule, BlockMatMul)


def pair_gates(graph: Graph) -> Graph:
    """Takes a graph of steps, and joins a product to its sibling, if its epilogue reads that."""
    readers = graph.readers()

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        assert isinstance(node.op, Fused)
        if len(inputs) != 2 or (product := _product_of(node.op)) is None:
            return None
        side = int(behind_recasts(product.inputs[0]) is node.op.parameters[0])
        before, row, gate = inputs[side], inputs[1 - side], node.op.parameters[side]
        if not isinstance(before.op, Fused) or len(readers[node.inputs[side]]) > 1:
            return None
        other = _product_of(before.op)
        if other is None or list(map(behind_reshapes, before.inputs)) != [behind_reshapes(row)]:
            return None
        if _kind(other) != _kind(product) or not _reads_in_place(node.op, gate):
            return None
        if len(node.op.nodes) + len(before.op.nodes) > MAX_OPERATORS:
            return None
        parameter = node.op.parameters[1 - side]
        # Inside a step nothing is rounded to halves.
        opened = substitute(before.op.root, {before.op.parameters[0]: parameter})
        step = Fused((parameter,), substitute(node.op.root, {gate: opened}), node.op.is_watched)
        with layer(*dict.fromkeys((*before.layers, *node.layers))):
            return apply(step, row)

    return rewrite(graph, rule, Fused)


def _product_of(step: Fused) -> Value | None:
    """A step's only anchor, if that multiplies a whole parameter, which is one row, by blocks."""
    if len(step.anchors) != 1 or not isinstance(step.anchors[0].op, BlockMatMul):
        return None
    (product,) = step.anchors
    a, words = product.inputs[:2]
    is_whole = same(product.size, words.shape[0]) and isinstance(words.op, OneOf)
    is_plain = behind_recasts(a) in step.parameters and not any(map(table_of, step.nodes))
    return product if is_whole and is_plain and a.shape[-1] <= MAX_ROW else None


def _kind(product: Value) -> tuple[object, ...]:
    _, words, *gains = product.inputs
    return product.op, *(x.digest for x in (*words.inputs, *gains))


def _reads_in_place(step: Fused, parameter: Value) -> bool:
    """Whether each element of the result needs only the parameter's element at its own place."""
    made = {parameter}
    for node in step.nodes:
        if sources := made.intersection(node.inputs):
            if not all(keeps_position(node, x) for x in sources):
                return False
            made.add(node)
    return True


def _rms_norm(y: Value) -> tuple[Value, Value, float] | None:
    """The `x`, `gains` and `epsilon` of a row `x / sqrt(mean(x * x) + epsilon) * gains`."""
    normal, gains = _with_constant(y, "multiply")
    if gains is None or gains.size != y.size or not same(normal.size, y.size):
        return None
    if normal.op.name not in ("divide", "multiply"):
        return None
    x, root = map(behind_recasts, normal.inputs)
    if normal.op.name == "multiply":
        x, root = (root, x) if same(x.size, 1) else (x, root)
        if root.op.name != "divide" or number_of(root.inputs[0]) != 1:
            return None
        root = behind_recasts(root.inputs[1])
    if root.op.name != "sqrt":
        return None
    mean, epsilon = _with_constant(root.inputs[0], "add")
    if epsilon is None or (amount := number_of(epsilon)) is None or mean.op.name != "divide":
        return None
    total = behind_recasts(mean.inputs[0])
    is_sum = isinstance(total.op, Reduce) and total.op.monoid == "sum" and same(total.size, 1)
    if not is_sum or number_of(mean.inputs[1]) != y.size or not same(x.size, y.size):
        return None
    squares = behind_recasts(total.inputs[0])
    factors = map(behind_recasts, squares.inputs)
    is_square = squares.op.name == "multiply" and all(z is x for z in factors)
    return (x, gains, amount) if is_square and not x.is_constant else None


def _with_constant(value: Value, function: str) -> tuple[Value, Value | None]:
    other, constant = with_constant(behind_recasts(value), function)
    return behind_recasts(other), constant

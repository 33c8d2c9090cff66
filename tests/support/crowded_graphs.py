"""Seeded graphs whose steps want more than one kernel may have. They are small enough to run."""

from support import random_operators as operators
from support.random_graphs import RandomGraph
from tilework.core.errors import InputError
from tilework.graph import build as g
from tilework.graph.evaluate import evaluate
from tilework.graph.graph import Graph


def _like(r, shape, dtype):
    """An input or a constant, perhaps after an empty one, or as a view of something larger."""
    x = r.operand(shape, dtype, 0.2)
    match r.rng.integers(6) if shape else None:
        case 0:
            return g.concat([r.fresh((0, *shape[1:]), dtype), x], 0)
        case 1:
            return g.transpose(r.operand(shape[::-1], dtype, 0.2))
        case 2:
            return g.convert(r.operand(shape, "int8", 0.2) & 1, dtype)
    return x


def _views(r, x, count):
    """Parts of one tensor, which fusion counts as one buffer until it stores them apart."""
    whole = g.concat([x] * count, -1) * r.operand((x.shape[-1] * count,), x.dtype)
    length = x.shape[-1]
    return [g.slice_axis(whole, -1, i * length, (i + 1) * length) for i in range(count)]


def of_many(r, x):
    for _ in range(r.pick([2, 3, 7])):
        x = r.pick([g.maximum, g.minimum])(x, r.pick([r.beside(x), _like(r, x.shape, x.dtype)]))
    return x


def joined_wide(r, x):
    count = r.pick([3, 5, 6])
    parts = r.pick([_views(r, x, count), [_like(r, x.shape, x.dtype) for _ in range(count + 4)]])
    return g.concat([x, *parts][r.pick([0, 1]) :], r.axis(x))


def from_tables(r, x):
    """Each large table takes a buffer."""
    x, rows = g.convert(g.clip(x, 0, 1), "float32"), (1 << 16) // x.shape[-1] + 1
    for _ in range(r.pick([1, 2, 4])):
        table = g.constant(r.array((rows, x.shape[-1]), "float32"))
        x = x + g.take_clamped(table, r.operand(x.shape[:-1], "uint8", 0.2))
    return x


def squared_up(r, x):
    """A product whose operands are copied, and read again by its epilogue."""
    x = g.reshape(g.convert(g.clip(x, 0, 1), "float32"), (-1,))
    side = min(int(x.size**0.5), 12)
    x, y, z = (g.reshape(g.slice_axis(x, 0, 0, side * side), (side, side)), *_pair(r, side))
    return g.matmul(g.transpose(x), r.pick([y, g.transpose(y)])) + x + y + z


def _pair(r, side):
    return (r.operand((side, side), "float32", 0.2) for _ in range(2))


def masked_attention(r, x):
    dtype, depth = r.pick(["float32", "float32", "float16"]), r.pick([4, 8])
    x = g.reshape(g.convert(g.clip(x, 0, 1), dtype), (-1,))
    tokens = min(x.size // (2 * depth), 9)
    if tokens < 2:
        raise InputError("too few queries")
    x = g.reshape(g.slice_axis(x, 0, 0, 2 * tokens * depth), (1, 2, tokens, depth))
    apart = [x, _like(r, x.shape, dtype), _like(r, x.shape, r.pick([dtype, "float16"]))]
    queries, keys, values = r.pick([_views(r, x, 3), apart])
    scores = g.matmul(queries, g.move_axis(keys, -1, -2))
    for _ in range(r.pick([0, 1, 2, 3])):
        shape = r.pick([(tokens, tokens), (1, 2, 1, tokens)])
        added = scores + _like(r, shape, scores.dtype)
        scores = r.pick([added, g.where(r.operand(shape, "bool", 0.2), scores, -3.0)])
    return g.matmul(g.softmax(scores), values)


def less_many_peaks(r, x):
    """Each pass over a row has local memory of its own."""
    for _ in range(r.pick([2, 45])):
        x = g.minimum(x, g.reduce("max", x, -1, keepdims=True))
    return x


_CROWDING = [of_many, of_many, joined_wide, from_tables, squared_up, less_many_peaks]
_CROWDING += [masked_attention] * 2 + [operators.mobile_block, operators.convolved]
_CROWDING += [operators.multiplied, operators.located, operators.summed, operators.gathered]
_CROWDING += [operators.transposed, operators.padded, operators.reshaped, operators.selected]


class CrowdedGraph(RandomGraph):
    """Values from its midst are outputs too, so they are stored where fusion did not expect it."""

    continuous, others = (of_many, operators.transposed), tuple(_CROWDING)
    rounding = (masked_attention,)

    def __init__(self, seed):
        super().__init__(seed)
        share = self.pick([0, 0.3, 1])
        views = [x for x in self.graph.nodes() if x.op.name == "slice" and x not in self.arrays]
        extra = [x for x in views if self.rng.random() < share]
        self.arrays.update(zip(extra, evaluate(extra, self.arrays), strict=True))
        self.graph = Graph(self.graph.inputs, (*self.graph.outputs, *extra))

"""Makes one operator of the products and softmaxes that exporters write for attention."""

import itertools
import math
from collections.abc import Hashable

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint, is_open, same
from tilework.core.types import FLOAT16, FLOAT32, Shape
from tilework.graph import build as g
from tilework.graph.fused import is_view
from tilework.graph.graph import Graph, Readers, rewrite
from tilework.graph.passes.projections import layers_of
from tilework.graph.passes.regions import behind_free, sources_of
from tilework.graph.passes.scores import Scores, only_recasts, regrouped, scores_behind
from tilework.graph.value import Value, apply
from tilework.ops.contraction import Attention, MatMul
from tilework.ops.elementwise import Convert
from tilework.ops.movement import Transpose

#: One work-item walks through all the keys, and on a GPU its loops are limited.
MAX_KEYS = 16384
#: Elsewhere, longer sums would lose too many digits.
MAX_SUMMED_KEYS = 131072
_MAX_HEAD = 256
_FEW_KEYS, _FEW_QUERIES = 512, 16


def fuse_attention(graph: Graph, capabilities: Capabilities, precision: str) -> Graph:
    readers = graph.readers()
    # The layers of a model have the same masks.
    masks: dict[Hashable, list[Value]] = {}
    fused: dict[Value, Value] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if isinstance(node.op, Convert):
            # The cast goes before the moves, which then cancel with those of the next layer.
            mixed = fused.get(node.inputs[0])
            return None if mixed is None else _as_product(g.convert(mixed, node.dtype), node.shape)
        if len(readers[node.inputs[0]]) > 1 or (scores := scores_behind(*inputs)) is None:
            return None
        with layers_of(*scores.path[::-1], node):
            mask = masks.setdefault(tuple(x.key for x in scores.edits), scores.masks())
            heads = _batch_and_heads(node, readers)
            mixed = _attention(node, scores, inputs[1], mask, heads, capabilities)
            if mixed is None or not _is_better_fused(mixed, capabilities, precision):
                return None
            if scores.silenced is not None:
                marks = scores.silenced
                if scores.zeroing is not None:
                    (marks,) = masks.setdefault((scores.zeroing.key, marks.shape), [marks])
                return g.where(marks, 0, _as_product(mixed, node.shape))
            fused[node] = mixed
            return _as_product(mixed, node.shape)

    return rewrite(graph, rule, MatMul | Convert)


def _as_product(mixed: Value, shape: Shape) -> Value:
    return g.reshape(g.transpose(g.slice_axis(mixed, 3, 0, shape[-1]), (0, 2, 1, 3)), shape)


def _batch_and_heads(product: Value, readers: Readers) -> Shape:
    """Divides the outer axes so that the tokens are written where their reader moves them."""
    x = product
    while (reader := readers[x][0]) is not None and len(readers[x]) == 1 and only_recasts(reader):
        x = reader
    if reader is not None and isinstance(reader.op, Transpose):
        place = reader.op.axes.index(x.ndim - 2)
        if reader.op.axes == (*range(place), x.ndim - 2, *range(place, x.ndim - 2), x.ndim - 1):
            return math.prod(x.shape[:place]), math.prod(x.shape[place:-2])
    place = max(product.ndim - 3, min(product.ndim - 2, 1))
    return math.prod(product.shape[:place]), math.prod(product.shape[place:-2])


def attends_by_warps(device: Capabilities) -> bool:
    return {"matrix", "shuffle"} <= device.features


def _is_better_fused(attention: Value, device: Capabilities, precision: str) -> bool:
    (batch, heads, queries, depth), keys = attention.inputs[0].shape, attention.inputs[1].shape[2]
    if 4 * hint(keys) * max(depth, attention.shape[3]) > device.max_buffer_bytes:
        return False
    scores = hint(batch * heads * queries * keys)
    stored = {behind_free(x).dtype for x in attention.inputs[:3]}
    by_warps = attends_by_warps(device) and (precision == "fp16" or stored == {FLOAT16})
    # Over many keys, separate products make better use of a GPU's idle cores, and of one whose
    # matrix units the kernel cannot keep its scores in. Where a mask is gathered lane by lane, two
    # are too slow. Over an open number of keys, separate products would have to copy their operands
    # into whole vectors. A GPU has a schedule for one query, which shares out any number of keys.
    if device.shares_work and same(queries, 1):
        return keys <= MAX_SUMMED_KEYS
    gathers = device.gathers_slowly and any(hint(x.shape[2]) > 1 for x in attention.inputs[4:])
    idles = device.shares_work and hint(queries) < _FEW_QUERIES
    has_many_keys = not is_open(keys) and keys > _FEW_KEYS
    prefers_apart = has_many_keys and (
        (device.has_matrix_units and not by_warps) or idles or gathers
    )
    most_keys = MAX_KEYS if device.limits_loops and not by_warps else MAX_SUMMED_KEYS
    return (not prefers_apart or 4 * scores > device.max_buffer_bytes // 8) and keys <= most_keys


def _attention(
    result: Value,
    scores: Scores,
    values: Value,
    mask: list[Value],
    outer: Shape,
    device: Capabilities,
) -> Value | None:
    most_sources, most_bytes = device.max_buffers - 1, device.max_buffer_bytes
    product, (queries, keys, scale) = scores.path[-1], scores.operands()
    keys, values = _own_view(keys), _own_view(values)
    widest = min(_MAX_HEAD, device.local_memory_bytes // 32)
    if any(is_open(x.shape[-1]) or x.shape[-1] > widest for x in (queries, values)):
        return None

    def joins(parts: list[Value]) -> bool:
        is_crowded = len(sources_of([queries, keys, values, *mask])) > most_sources
        return is_crowded and sum(hint(x.form.nbytes) for x in parts) <= most_bytes

    # The operands that have no buffer of their own must fit in one. Where the scores would
    # not fit either, the step is computed in parts.
    sizes = sorted((hint(x.size) for x in (queries, keys, values, *mask)), reverse=True)
    joined, apart = sum(sizes[most_sources - 1 :]), hint(product.size)
    if mask and FLOAT32.itemsize * joined > most_bytes >= FLOAT16.itemsize * apart:
        return None
    # A decoder's one query, with its mask, is far less to copy than its cache.
    is_decoding = same(queries.shape[-2], 1)
    is_small = sum(hint(x.size) for x in (queries, *mask)) < hint(keys.size + values.size)
    if is_decoding and is_small and queries.dtype == FLOAT32 and joins([queries, *mask]):
        queries, *mask = _in_one_row(queries, *mask)
    if joins([keys, values]):
        pair = [keys, values] if keys.dtype == values.dtype else g.as_reals(keys, values)
        join = _in_one_buffer if same(keys.shape[:-1], values.shape[:-1]) else _in_one_row
        keys, values = join(*pair)
    if len(mask) > 1 and joins(mask):
        mask = _in_one_row(*mask)

    def in_heads(x: Value, own: Shape) -> Value:
        x = regrouped(x, own, scores.path[0].shape[:-2])
        return regrouped(x, result.shape[:-2], outer)

    queries, keys = (in_heads(x, product.shape[:-2]) for x in (queries, keys))
    values = regrouped(values, result.shape[:-2], outer)
    # Several heads may share their keys and values.
    spread = (g.broadcast_to(x, outer + x.shape[-2:]) for x in (queries, keys, values))
    mask = [in_heads(x, scores.mask_axes) for x in mask]
    return apply(Attention(scale, scores.drops_nans), *spread, *mask)


def _own_view(x: Value) -> Value:
    """A decoder's caches are stored as outputs. Reading those instead would take more buffers."""
    return x.reading((_own_view(x.inputs[0]),)) if is_view(x) and not x.is_constant else x


def _in_one_buffer(*parts: Value) -> list[Value]:
    whole = g.concat(parts, -1)
    ends = itertools.accumulate((x.shape[-1] for x in parts), initial=0)
    return [g.slice_axis(whole, -1, *pair) for pair in itertools.pairwise(ends)]


def _in_one_row(*parts: Value) -> list[Value]:
    flat = _in_one_buffer(*(g.reshape(x, (x.size,)) for x in parts))
    return [g.reshape(part, x.shape) for part, x in zip(flat, parts, strict=True)]

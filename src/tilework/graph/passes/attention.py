"""Finds attention among the products and softmaxes that exporters write."""

import itertools
from collections.abc import Hashable
from dataclasses import replace
from typing import NamedTuple

from tilework.core.capabilities import Capabilities
from tilework.core.symbols import hint, is_multiple, is_open, same
from tilework.core.types import FLOAT16, FLOAT32
from tilework.graph import build as g
from tilework.graph.graph import Graph, rewrite
from tilework.graph.passes.folding import cancel
from tilework.graph.passes.projections import layers_of
from tilework.graph.passes.regions import sources_of
from tilework.graph.value import Value, apply
from tilework.ops.contraction import Attention, MatMul
from tilework.ops.elementwise import Where
from tilework.ops.movement import Reshape, Transpose
from tilework.ops.reduction import Reduce

#: One work-item walks through all the keys, and its loops are limited.
MAX_KEYS = 16384
_MAX_HEAD = 256
_FEW_KEYS, _FEW_QUERIES = 512, 16
_MOST_EDITS = 4


class _Edit(NamedTuple):
    """Adds `term` to the scores or, with a `test`, puts it in their place where that is `when`."""

    term: Value
    test: Value | None = None
    when: bool = True

    @property
    def key(self) -> Hashable:
        return *(x.digest or x for x in (self.term, self.test) if x is not None), self.when


class _Scores(NamedTuple):
    product: Value
    scale: float
    edits: tuple[_Edit, ...] = ()


def fuse_attention(graph: Graph, capabilities: Capabilities) -> Graph:
    readers = graph.readers()
    # The layers of a model have the same masks.
    masks: dict[Hashable, list[Value]] = {}

    def rule(node: Value, inputs: tuple[Value, ...]) -> Value | None:
        if len(readers[node.inputs[0]]) > 1:
            return None
        shares, silenced = _before_silencing(inputs[0])
        scores = _before_softmax(shares)
        if scores is None or (found := _before_masks(scores)) is None:
            return None
        with layers_of(found.product, *scores.inputs, scores, shares, inputs[0], node):
            mask = masks.setdefault(tuple(x.key for x in found.edits), _mask(found.edits))
            mixed = _attention(node, found, inputs[1], mask, capabilities)
            if mixed is None or not _is_better_fused(mixed, capabilities):
                return None
            if silenced is not None and _finds_nans(silenced, shares):
                assert isinstance(mixed.op, Attention)
                mixed, silenced = apply(replace(mixed.op, drops_nans=True), *mixed.inputs), None
            result = g.reshape(g.transpose(mixed, (0, 2, 1, 3)), node.shape)
            return result if silenced is None else g.where(silenced, 0, result)

    return rewrite(graph, rule, MatMul)


def _is_better_fused(attention: Value, device: Capabilities) -> bool:
    (batch, heads, queries, depth), keys = attention.inputs[0].shape, attention.inputs[1].shape[2]
    widest = min(_MAX_HEAD, device.local_memory_bytes // 32)
    if any(is_open(n) or n > widest for n in (depth, attention.shape[3])):
        return False
    if 4 * hint(keys) * max(depth, attention.shape[3]) > device.max_buffer_bytes:
        return False
    scores = hint(batch * heads * queries * keys)
    # Over many keys, separate products make better use of matrix units, or of a GPU's idle cores.
    # Where a mask is gathered lane by lane, two are too slow. Over an open number of keys, separate
    # products would have to copy their operands into whole vectors.
    gathers = device.gathers_slowly and any(hint(x.shape[2]) > 1 for x in attention.inputs[4:])
    idles = device.shares_work and hint(queries) < _FEW_QUERIES
    has_many_keys = not is_open(keys) and keys > _FEW_KEYS
    prefers_apart = has_many_keys and (device.has_matrix_units or idles or gathers)
    return (not prefers_apart or 4 * scores > device.max_buffer_bytes // 8) and keys <= MAX_KEYS


def _before_silencing(shares: Value) -> tuple[Value, Value | None]:
    """Exporters put zeros in the rows whose keys are all masked: those marked, or those of NaNs."""
    if isinstance(shares.op, Where) and not shares.is_constant:
        test, zero, plain = shares.inputs
        marks_rows = _finds_nans(test, plain) or test.shape[-1:] in ((), (1,))
        is_zero = zero.is_constant and zero.size == 1 and not g.known(zero).any()
        if is_zero and same(plain.form, shares.form) and marks_rows:
            return plain, test
    return shares, None


def _finds_nans(test: Value, x: Value) -> bool:
    return test.op.name == "isnan" and test.inputs[0] is x


def _before_softmax(shares: Value) -> Value | None:
    if shares.op.name != "divide" or shares.is_constant:
        return None
    powers, total = shares.inputs
    last = (shares.ndim - 1,)
    if powers.op.name != "exp" or total.op != Reduce("sum", last) or total.inputs[0] is not powers:
        return None
    if powers.inputs[0].op.name != "subtract":
        return None
    scores, peak = powers.inputs[0].inputs
    return scores if peak.op == Reduce("max", last) and peak.inputs[0] is scores else None


def _before_masks(scores: Value, edits: tuple[_Edit, ...] = ()) -> _Scores | None:
    if scores.is_constant or len(edits) > _MOST_EDITS:
        return None
    shifts = [x.term for x in edits if x.test is None and x.term.is_constant]
    if len(shifts) > 1 and cancel(*shifts[:2]):
        return None
    product, scale = _unscaled(scores)
    is_product = isinstance(product.op, MatMul) and not product.is_constant
    if is_product and same(product.form, scores.form):
        return _Scores(product, scale, edits)
    ways = []
    if scores.op.name == "add":
        ways = [(inner, _Edit(term)) for inner, term in (scores.inputs, scores.inputs[::-1])]
    elif isinstance(scores.op, Where):
        test, yes, no = scores.inputs
        ways = [(yes, _Edit(no, test, False)), (no, _Edit(yes, test))]
    found = (_before_masks(x, (edit, *edits)) for x, edit in ways if same(x.form, scores.form))
    return next(filter(None, found), None)


def _mask(edits: tuple[_Edit, ...]) -> list[Value]:
    """What the edits make of a score of zero, and where that replaces the score."""
    bias, replaces = None, None
    for term, test, when in edits:
        if test is None:
            bias = term if bias is None else bias + term
        else:
            chosen = test if when else ~test
            bias = g.where(chosen, term, 0 if bias is None else bias)
            replaces = chosen if replaces is None else replaces | chosen
    return [g.convert(x, FLOAT32) for x in (bias, replaces) if x is not None]


def _attention(
    result: Value, scores: _Scores, values: Value, mask: list[Value], device: Capabilities
) -> Value | None:
    most_sources, most_bytes = device.max_buffers - 1, device.max_buffer_bytes
    (queries, first), (keys, second) = map(_unscaled, scores.product.inputs)
    keys = g.move_axis(keys, -1, -2)
    if not 2 <= result.ndim <= 4 or values.dtype.kind != "f":
        return None
    if not all(is_multiple(x.shape[-1], 4) for x in (queries, values)):
        return None

    def joins(parts: list[Value]) -> bool:
        is_crowded = len(sources_of([queries, keys, values, *mask])) > most_sources
        return is_crowded and sum(hint(x.form.nbytes) for x in parts) <= most_bytes

    # The operands that have no buffer of their own must fit in one. Where the scores would
    # not fit either, the step is computed in parts.
    sizes = sorted((hint(x.size) for x in (queries, keys, values, *mask)), reverse=True)
    joined, apart = sum(sizes[most_sources - 1 :]), hint(scores.product.size)
    if mask and FLOAT32.itemsize * joined > most_bytes >= FLOAT16.itemsize * apart:
        return None
    # A decoder's one query, with its mask, is far less to copy than its cache.
    is_decoding = same(queries.shape[-2], 1)
    is_small = sum(hint(x.size) for x in (queries, *mask)) < hint(keys.size + values.size)
    if is_decoding and is_small and queries.dtype == FLOAT32 and joins([queries, *mask]):
        queries, *mask = _in_one_row(queries, *mask)
    if joins([keys, values]):
        if keys.dtype != values.dtype or not same(keys.shape[:-1], values.shape[:-1]):
            return None
        keys, values = _in_one_buffer(keys, values)
    if len(mask) > 1 and joins(mask):
        mask = _in_one_row(*mask)
    # Several heads may share their keys and values.
    spread = (g.broadcast_to(x, result.shape[:-2] + x.shape[-2:]) for x in (queries, keys, values))
    operands = (g.reshape(x, (1,) * (4 - x.ndim) + x.shape) for x in (*spread, *mask))
    return apply(Attention(scores.scale * first * second), *operands)


def _in_one_buffer(*parts: Value) -> list[Value]:
    whole = g.concat(parts, -1)
    ends = itertools.accumulate((x.shape[-1] for x in parts), initial=0)
    return [g.slice_axis(whole, -1, *pair) for pair in itertools.pairwise(ends)]


def _in_one_row(*parts: Value) -> list[Value]:
    flat = _in_one_buffer(*(g.reshape(x, (x.size,)) for x in parts))
    return [g.reshape(part, x.shape) for part, x in zip(flat, parts, strict=True)]


def _unscaled(x: Value) -> tuple[Value, float]:
    """`x` without the constant factors among its last moves, and their product."""
    if x.is_constant:
        return x, 1.0
    if isinstance(x.op, Reshape | Transpose):
        inner, scale = _unscaled(x.inputs[0])
        return x if inner is x.inputs[0] else apply(x.op, inner), scale
    if x.op.name in ("multiply", "divide") and x.dtype == FLOAT32:
        source, factor = x.inputs[
            :: -1 if x.op.name == "multiply" and x.inputs[0].is_constant else 1
        ]
        if factor.is_constant and factor.size == 1 and source.ndim == x.ndim:
            number = g.known(factor).item()
            # An extreme factor may be all that keeps the product in range.
            if 1e-3 < abs(number) < 1e3:
                return source, number if x.op.name == "multiply" else 1 / number
    return x, 1.0

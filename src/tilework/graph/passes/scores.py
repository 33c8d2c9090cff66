"""Reads attention's shares back to the product of its queries and keys, as exporters spell them.

Casts, and reshapes of the axes before the last two, may stand anywhere on the way. Where an einsum
puts the keys first, the scores are *flipped*: their last two axes are swapped.
"""

import math
from collections.abc import Hashable
from typing import NamedTuple

from tilework.core.symbols import same
from tilework.core.types import FLOAT16, FLOAT32, Shape
from tilework.graph import build as g
from tilework.graph.passes.broadcasts import unspread
from tilework.graph.passes.folding import cancel, is_huge
from tilework.graph.passes.matching import number_of, same_floats
from tilework.graph.value import Value, apply, at_run_time
from tilework.ops.contraction import MatMul
from tilework.ops.elementwise import Convert, Where
from tilework.ops.movement import Broadcast, Reshape, Transpose
from tilework.ops.reduction import Reduce

_MOST_EDITS, MOST_OPERATORS = 4, 24
# Beside any other score, the share of one so low is zero.
_MASKING = -3e4


class Edit(NamedTuple):
    """Adds `term` to the scores or, with a `test`, puts it in their place where that is `when`."""

    term: Value
    test: Value | None
    when: bool
    #: The scores' axes before the last two, at this point.
    outer: Shape
    is_flipped: bool
    #: By which the scores are multiplied later.
    factor: float

    @property
    def key(self) -> tuple[Hashable, ...]:
        return *(x.digest or x for x in self[:2] if x is not None), *self[2:]


class Scores(NamedTuple):
    """What is known so far of the way from the product to the shares."""

    #: From the shares back.
    path: tuple[Value, ...]
    is_flipped: bool = False
    scale: float = 1.0
    #: From the product on.
    edits: tuple[Edit, ...] = ()
    #: A factor that differs between heads or queries, and comes before all the edits.
    gain: Value | None = None
    drops_nans: bool = False
    #: Marks the queries whose shares are replaced by zeros.
    silenced: Value | None = None
    #: Puts zeros in the place of single shares.
    zeroing: Edit | None = None

    def before(self, x: Value) -> "Scores":
        return self._replace(path=(*self.path, x))

    def operands(self) -> tuple[Value, Value, float]:
        """The queries and the keys, with their channels last, and the whole scale."""
        (left, first), (right, second) = map(_unscaled, self.path[-1].inputs)
        right = g.move_axis(right, -1, -2)
        queries, keys = (right, left) if self.is_flipped else (left, right)
        if self.gain is not None:
            queries = queries * g.convert(self.gain, queries.dtype)
        return queries, keys, self.scale * first * second

    @property
    def mask_axes(self) -> Shape:
        """The finest division of the outer axes, in which a sum of masks is smallest."""
        return max((x.outer for x in self.edits), key=len, default=())

    def masks(self) -> list[Value]:
        """What the edits make of a score of zero, and where that replaces the score."""
        bias, replaces = None, None
        for edit in self.edits:
            term = g.convert(unspread(edit.term), FLOAT32)
            term = self._placed(term if edit.factor == 1 else term * edit.factor, edit)
            if edit.test is None:
                bias = term if bias is None else bias + term
            else:
                test = unspread(edit.test)
                chosen = self._placed(test if edit.when else ~test, edit)
                bias = g.where(chosen, term, 0 if bias is None else bias)
                replaces = chosen if replaces is None else replaces | chosen
        return [g.convert(x, FLOAT32) for x in (bias, replaces) if x is not None]

    def _placed(self, x: Value, edit: Edit) -> Value:
        if edit.is_flipped:
            x = g.move_axis(with_rank(x, max(x.ndim, 2)), -1, -2)
        return x if same(edit.outer, self.mask_axes) else regrouped(x, edit.outer, self.mask_axes)


def scores_behind(shares: Value, values: Value) -> Scores | None:
    found = Scores((shares,))
    while not (x := found.path[-1]).is_constant and len(found.path) < MOST_OPERATORS:
        # A cast of the shares only brings them to the type of the values.
        if only_recasts(x) or (x.op.name == "round_to_half" and values.dtype == FLOAT16):
            found = found.before(x.inputs[0])
        elif _flips(x):
            found = found.before(x.inputs[0])._replace(is_flipped=not found.is_flipped)
        elif (unsilenced := _before_silencing(found)) is not None:
            found = unsilenced
        else:
            scores = _before_softmax(x, x.ndim - 1 - found.is_flipped)
            whole = None if scores is None else _before_masks(found.before(scores))
            return whole if whole is None or whole.zeroing is None else _masked_twice(whole)
    return None


def only_recasts(x: Value) -> bool:
    """Whether it is its input's matrices, in another type of float or another grouping."""
    regroups = isinstance(x.op, Reshape) and same(x.shape[-2:], x.inputs[0].shape[-2:])
    return regroups or same_floats(x)


def with_rank(x: Value, rank: int) -> Value:
    return g.reshape(x, (1,) * (rank - x.ndim) + x.shape)


def regrouped(x: Value, old: Shape, new: Shape) -> Value:
    """Matrices that broadcast against the outer axes `old`, once those are reshaped to `new`."""
    x = with_rank(x, len(old) + 2)
    if same(old, new):
        return x
    spread: Shape = ()
    merged: Shape = ()
    for end in range(len(old) + 1):
        size, stops = math.prod(old[:end]), range(len(merged), len(new))
        stop = next((i for i in stops if same(math.prod(new[:i]), size)), None)
        if (stop := len(new) if end == len(old) else stop) is not None:
            own, wanted = x.shape[len(spread) : end], new[len(merged) : stop]
            is_shared = all(same(n, 1) for n in own)
            merged += (1,) * len(wanted) if is_shared else wanted
            spread += own if is_shared else old[len(spread) : end]
    if not same(spread, x.shape[:-2]):
        # Even a constant's copies are never made.
        x = at_run_time(Broadcast(spread + x.shape[-2:]), x)
    return g.reshape(x, merged + x.shape[-2:])


def _flips(x: Value) -> bool:
    return x.op == Transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _before_silencing(found: Scores) -> Scores | None:
    """Exporters put zeros in the rows whose keys are all masked: those marked, or those of NaNs."""
    shares = found.path[-1]
    has_zeros = found.drops_nans or found.zeroing or found.silenced is not None
    if not isinstance(shares.op, Where) or has_zeros:
        return None
    test, when = shares.inputs[0], number_of(shares.inputs[1]) == 0
    zero, plain = shares.inputs[1:][:: 1 if when else -1]
    if number_of(zero) != 0 or not same(plain.form, shares.form):
        return None
    if when and test.op.name == "isnan" and test.inputs[0] is plain:
        return found.before(plain)._replace(drops_nans=True)
    if found.is_flipped or test.shape[-1:] not in ((), (1,)):
        edit = Edit(zero, test, when, shares.shape[:-2], found.is_flipped, 1.0)
        return found.before(plain)._replace(zeroing=edit)
    marks = regrouped(test if when else ~test, shares.shape[:-2], found.path[0].shape[:-2])
    return found.before(plain)._replace(silenced=marks)


def _masked_twice(found: Scores) -> Scores | None:
    """Keras zeroes the shares of the keys that it masked. That tells only where all of them are."""
    zeroing, last = found.zeroing, found.edits[-1] if found.edits else None
    assert zeroing is not None and zeroing.test is not None
    if last is None or last.test is None or (number_of(last.term) or 0) * last.factor > _MASKING:
        return None
    if last.key[1:-1] != zeroing.key[1:-1]:
        return None
    masked = with_rank(last.test if last.when else ~last.test, max(last.test.ndim, 2))
    masked = g.move_axis(masked, -1, -2) if last.is_flipped else masked
    marks = g.reduce("min", masked, -1, keepdims=True)
    return found._replace(silenced=regrouped(marks, last.outer, found.path[0].shape[:-2]))


def _before_softmax(shares: Value, axis: int) -> Value | None:
    if shares.op.name != "divide":
        return None
    powers, total = shares.inputs
    if powers.op.name != "exp" or total.op != Reduce("sum", (axis,)):
        return None
    if total.inputs[0] is not powers or powers.inputs[0].op.name != "subtract":
        return None
    scores, peak = powers.inputs[0].inputs
    return scores if peak.op == Reduce("max", (axis,)) and peak.inputs[0] is scores else None


def _before_masks(found: Scores) -> Scores | None:
    scores = found.path[-1]
    if scores.is_constant or len(found.edits) > _MOST_EDITS or len(found.path) > MOST_OPERATORS:
        return None
    if isinstance(scores.op, MatMul):
        return found
    if found.gain is not None and not isinstance(scores.op, Convert):
        return None
    inner, factor = _without_factor(scores)
    if inner is not scores:
        return _before_masks(found.before(inner)._replace(scale=found.scale * factor))
    if only_recasts(scores) or _flips(scores):
        is_flipped = found.is_flipped != _flips(scores)
        return _before_masks(found.before(scores.inputs[0])._replace(is_flipped=is_flipped))
    ways = []
    if scores.op.name == "add":
        left, right = scores.inputs
        ways = [_edited(found, left, right), _edited(found, right, left)]
    elif isinstance(scores.op, Where):
        test, yes, no = scores.inputs
        ways = [_edited(found, yes, no, test, False), _edited(found, no, yes, test)]
    elif scores.op.name == "multiply" and not found.is_flipped:
        inner, gain = scores.inputs
        if gain.is_constant and gain.shape[-1:] == (1,) and not is_huge(gain):
            ways = [found.before(inner)._replace(gain=gain)]
    whole = (x for x in ways if x is not None and same(x.path[-1].form, scores.form))
    return next(filter(None, map(_before_masks, whole)), None)


def _edited(
    found: Scores, inner: Value, term: Value, test: Value | None = None, when: bool = True
) -> Scores | None:
    edit = Edit(term, test, when, inner.shape[:-2], found.is_flipped, found.scale)
    later = next((x for x in found.edits if x.test is None and x.term.is_constant), None)
    if test is None and term.is_constant and later is not None:
        # Two terms that cancel are there for the rounding that they cause.
        pair = found._replace(edits=(edit, later))
        placed = (pair._placed(g.convert(x.term, FLOAT32), x) for x in pair.edits)
        if len(terms := [x for x in placed if x.is_constant]) == 2 and cancel(*terms):
            return None
    return found.before(inner)._replace(edits=(edit, *found.edits))


def _unscaled(x: Value, factors: int = 2) -> tuple[Value, float]:
    """`x` without the constant factors among its last moves, and their product."""
    if isinstance(x.op, Reshape | Transpose) and not x.is_constant:
        inner, scale = _unscaled(x.inputs[0], factors)
        return x if inner is x.inputs[0] else apply(x.op, inner), scale
    inner, factor = _without_factor(x) if factors else (x, 1.0)
    inner, scale = (x, 1.0) if inner is x else _unscaled(inner, factors - 1)
    return inner, scale * factor


def _without_factor(x: Value) -> tuple[Value, float]:
    if x.op.name in ("multiply", "divide") and x.dtype in (FLOAT16, FLOAT32) and not x.is_constant:
        is_swapped = x.op.name == "multiply" and x.inputs[0].is_constant
        source, factor = x.inputs[:: -1 if is_swapped else 1]
        if factor.is_constant and factor.size == 1 and source.ndim == x.ndim:
            number = g.known(factor).item()
            # An extreme factor may be all that keeps the product in range.
            if 1e-3 < abs(number) < 1e3:
                return source, number if x.op.name == "multiply" else 1 / number
    return x, 1.0

"""Padding with copies of a tensor's own elements, in the modes of NumPy's `pad`."""

from typing import Literal

from tilework.core.symbols import same
from tilework.graph.build.arithmetic import clip, minimum, remainder
from tilework.graph.build.movement import iota, take_clamped
from tilework.graph.value import Value

Mode = Literal["edge", "wrap", "reflect", "symmetric"]


def extend(x: Value, axis: int, before: int, after: int, mode: Mode) -> Value:
    if same((before, after), (0, 0)):
        return x
    places = iota(before + x.shape[axis] + after, -before)
    return take_clamped(x, _inside(places, x.shape[axis], mode), axis)


def _inside(places: Value, length: int, mode: Mode) -> Value:
    """The element that each place, within an axis or beyond it, is a copy of."""
    if mode == "edge":
        return clip(places, 0, length - 1)
    if mode == "wrap":
        return remainder(places, length)
    repeats_edge = int(mode == "symmetric")
    period = 2 * (length - 1 + repeats_edge)
    phase = remainder(places, period)
    return minimum(phase, period - repeats_edge - phase)

"""Checks of the arguments that several operators share. Each error names its argument."""

from typing import Any

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import Shape
from tilework.graph import build as g

Pair = int | tuple[int, int]
Padding = int | str | tuple[int, int] | tuple[tuple[int, int], tuple[int, int]]


def is_integer(value: Any) -> bool:
    return isinstance(value, int | np.integer) and not isinstance(value, bool)


def one_of(value: Any, choices: tuple[Any, ...], argument: str) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise InputError(f"{argument} must be one of {choices}, not {value!r}")


def integers(value: Any, argument: str, least: int = 0) -> Shape:
    """An integer or a sequence of them, as a tuple."""
    listed = value.tolist() if isinstance(value, np.ndarray) else value
    items = listed if isinstance(listed, tuple | list) else (listed,)
    if not all(is_integer(item) and item >= least for item in items):
        raise InputError(f"{argument} must be integers from {least}, not {value!r}")
    return tuple(map(int, items))


def pair(value: Any, argument: str, least: int = 1) -> Shape:
    """`(height, width)`; one integer stands for both."""
    sizes = integers(value, argument, least) * (2 if is_integer(value) else 1)
    if len(sizes) != 2:
        raise InputError(f"{argument} must be an integer or a pair of them, not {value!r}")
    return sizes


def window(images: g.Value, kernel: Any, stride: Any, padding: Any, dilation: Any) -> g.Window:
    """The geometry of a window that slides over NHWC `images`."""
    size, steps, gaps = pair(kernel, "kernel"), pair(stride, "stride"), pair(dilation, "dilation")
    if isinstance(padding, str):
        one_of(padding, ("valid", "same"), "padding")
        if padding == "same":
            return g.Window(size, steps, g.same_padding(images.shape[1:3], size, steps, gaps), gaps)
        padding = 0
    sides = (padding, padding) if is_integer(padding) else padding
    if not isinstance(sides, tuple) or len(sides) != 2:
        raise InputError(
            'padding must be an integer, (h, w), ((top, bottom), (left, right)), "valid" or '
            f'"same", not {padding!r}'
        )
    (top, bottom), (left, right) = (pair(side, "padding", 0) for side in sides)
    return g.Window(size, steps, ((top, bottom), (left, right)), gaps)


def to_nhwc(x: g.Value, layout: str, argument: str = "x") -> g.Value:
    one_of(layout, ("NHWC", "NCHW"), "layout")
    if x.ndim != 4:
        raise InputError(f"{argument} must have four axes, not the shape {x.shape}")
    return g.channels_last(x) if layout == "NCHW" else x


def from_nhwc(x: g.Value, layout: str) -> g.Value:
    return g.channels_first(x) if layout == "NCHW" else x

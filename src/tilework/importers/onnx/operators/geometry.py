"""The window attributes that convolutions and pools share."""

from typing import Literal

from tilework.core.errors import InputError
from tilework.core.types import Shape
from tilework.graph import build as g
from tilework.importers.limits import check_shape
from tilework.importers.onnx.arguments import Ints
from tilework.ops.movement import Padding

# Some exporters write an empty string for NOTSET.
AutoPad = Literal["NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER"]


def window_of(
    image: Shape, size: Ints, auto_pad: AutoPad, pads: Ints, strides: Ints, dilations: Ints
) -> g.Window:
    rank = len(image)
    size = per_axis(size, rank, "kernel_shape")
    strides, dilations = per_axis(strides, rank, "strides"), per_axis(dilations, rank, "dilations")
    padding = paired(() if auto_pad == "VALID" else pads, rank)
    if auto_pad.startswith("SAME"):
        padding = g.same_padding(image, size, strides, dilations)
    if auto_pad == "SAME_LOWER":
        padding = tuple((after, before) for before, after in padding)
    check_shape([length + sum(pair) for length, pair in zip(image, padding, strict=True)])
    return g.Window(size, strides, padding, dilations)


def per_axis(values: Ints, rank: int, name: str) -> Ints:
    """Positive numbers, which default to 1."""
    if values and (len(values) != rank or any(n < 1 for n in values)):
        raise InputError(f"{name} {list(values)} must be {rank} positive numbers")
    check_shape(values)
    return values or (1,) * rank


def paired(pads: Ints, rank: int) -> Padding:
    if pads and (len(pads) != 2 * rank or min(pads) < 0):
        raise InputError(f"pads {list(pads)} must be {2 * rank} numbers that are not negative")
    return tuple(zip(pads[:rank], pads[rank:], strict=True)) or ((0, 0),) * rank

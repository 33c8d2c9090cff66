"""Operators that take a camera's frames to a model's input: colour, warps and crops."""

from collections.abc import Sequence

import numpy as np

from tilework.api.arguments import Pair, from_nhwc, one_of, pair, to_nhwc
from tilework.api.dispatch import call
from tilework.api.images import restored
from tilework.api.promotion import floating
from tilework.api.quantization import per_tensor
from tilework.api.tensors import Tensor, TensorLike
from tilework.api.tracing import Term
from tilework.core.errors import InputError
from tilework.core.types import BOOL, FLOAT32, INT32, typed_scalar
from tilework.graph import build as g
from tilework.graph.build import colour, warps


def yuv_to_rgb(
    frames: TensorLike, format: str, *, standard: str = "bt601", full_range: bool = False
) -> Tensor:
    """Frames of bytes as RGB bytes, `[..., height, width, 3]`.

    The `format` "nv12" or "i420" is `[..., height * 3 / 2, width]`, and "yuyv" is
    `[..., height, width, 2]`. `standard` is "bt601" or "bt709".
    """
    options = {"format": format, "standard": standard, "full_range": bool(full_range)}
    return call("yuv_to_rgb", _yuv_to_rgb, {"frames": frames}, **options)


def warp_affine(
    x: TensorLike,
    matrix: TensorLike,
    size: Pair,
    *,
    inverse: bool = False,
    border: str = "constant",
    fill: float | Sequence[float] = 0,
    layout: str = "NHWC",
) -> Tensor:
    """Images moved by `matrix`, `[2, 3]` or `[n, 2, 3]`, onto a canvas of `(height, width)`.

    The matrix takes a source's `(x, y, 1)` to the result's `(x, y)`, or back if `inverse`. Beyond
    the source is `fill`, or its nearest pixel if `border` is "edge".
    """
    options = {"size": size, "inverse": bool(inverse), "border": border, "layout": layout}
    return call("warp_affine", _warp, {"x": x, "matrix": matrix}, rows=2, fill=fill, **options)


def warp_perspective(
    x: TensorLike,
    matrix: TensorLike,
    size: Pair,
    *,
    inverse: bool = False,
    border: str = "constant",
    fill: float | Sequence[float] = 0,
    layout: str = "NHWC",
) -> Tensor:
    """As `warp_affine`, for a homography: `[3, 3]` or `[n, 3, 3]`."""
    options = {"size": size, "inverse": bool(inverse), "border": border, "layout": layout}
    return call("warp_perspective", _warp, {"x": x, "matrix": matrix}, rows=3, fill=fill, **options)


def crop_and_resize(
    x: TensorLike,
    boxes: TensorLike,
    size: Pair,
    *,
    batch_indices: TensorLike | None = None,
    layout: str = "NHWC",
) -> Tensor:
    """An image of `(height, width)` for each of `boxes`: left, top, right and bottom in pixels.

    `batch_indices` has the image of each box, and is needed unless there is one image.
    """
    operands = {"x": x, "boxes": boxes}
    if batch_indices is not None:
        operands["batch_indices"] = batch_indices
    return call("crop_and_resize", _crop_and_resize, operands, size=size, layout=layout)


def _yuv_to_rgb(frames: Term, *, format: str, standard: str, full_range: bool) -> g.Value:
    one_of(format, colour.FORMATS, "format")
    one_of(standard, tuple(colour.STANDARDS), "standard")
    return colour.yuv_to_rgb(frames.value, format, standard, full_range)


def _warp(
    x: Term,
    matrix: Term,
    *,
    fill: float | tuple[float, ...],
    rows: int,
    size: Pair,
    inverse: bool,
    border: str,
    layout: str,
) -> Term:
    one_of(border, ("constant", "edge"), "border")
    images, entries = _images(x, layout), g.convert(floating(matrix), FLOAT32)
    if entries.ndim not in (2, 3) or entries.shape[-2:] != (rows, 3):
        raise InputError(f"matrix must be [{rows}, 3] or [n, {rows}, 3], not {entries.shape}")
    levels = fill if isinstance(fill, tuple) else (fill,)
    if len(levels) not in (1, images.shape[3]):
        raise InputError(f"fill must be a number or one for each channel, not {fill!r}")
    colours = g.constant(np.stack([typed_scalar(n, images.dtype, "fill") for n in levels]))
    matrices = entries if entries.ndim == 3 else g.expand_dims(entries, 0)
    beyond = colours if border == "constant" else None
    return _like(x, warps.warp(images, matrices, pair(size, "size"), inverse, beyond), layout)


def _crop_and_resize(
    x: Term, boxes: Term, batch_indices: Term | None = None, *, size: Pair, layout: str
) -> Term:
    images, sides, batch = _images(x, layout), g.convert(floating(boxes), FLOAT32), None
    if sides.ndim != 2 or sides.shape[1] != 4:
        raise InputError(f"boxes must have the shape [n, 4], not {sides.shape}")
    if batch_indices is not None:
        given = batch_indices.value
        if given.shape != sides.shape[:1] or given.dtype.kind not in "iu":
            raise InputError(f"batch_indices must be an integer for each box, not {given.form}")
        batch = g.convert(g.checked_indices(given, images.shape[0]), INT32)
    elif images.shape[0] != 1:
        raise InputError(f"batch_indices must say which of {images.shape[0]} images has each box")
    return _like(x, warps.crop_and_resize(images, sides, batch, pair(size, "size")), layout)


def _images(x: Term, layout: str) -> g.Value:
    if x.value.dtype == BOOL:
        raise InputError("x is bool, which has nothing between its values")
    return to_nhwc(x.value, layout)


def _like(x: Term, images: g.Value, layout: str) -> Term:
    return Term(from_nhwc(restored(images, x.value.dtype), layout), per_tensor(x, "x"))

"""A camera's YUV frames as RGB. Each pixel takes the colour of its block, as in OpenCV."""

import numpy as np

from tilework.core.errors import InputError
from tilework.core.types import INT32, UINT8
from tilework.graph.build.arithmetic import clip, convert, maximum
from tilework.graph.build.movement import broadcast_to, pad_axis, reshape, slice_axis
from tilework.graph.value import Value, constant, elementwise

#: The shares of red and of blue in each standard's luma.
STANDARDS = {"bt601": (0.299, 0.114), "bt709": (0.2126, 0.0722)}
FORMATS = ("nv12", "i420", "yuyv")
_BITS = 20


def yuv_to_rgb(frames: Value, format: str, standard: str, full_range: bool) -> Value:
    """`[..., height, width, 3]` in bytes."""
    if frames.dtype != UINT8:
        raise InputError(f"frames must be uint8, not {frames.dtype}")
    (y, u, v), image = _packed(frames) if format == "yuyv" else _planar(frames, format)
    # All are spread before they are converted, so that none is worth a launch of its own.
    y, u, v = (
        convert(reshape(broadcast_to(x, (*y.shape[:-1], channels)), (*image, channels)), INT32)
        for x, channels in ((y, 3), (u, 2), (v, 2))
    )
    red, blue = STANDARDS[standard]
    green = 1 - red - blue
    black, luma, chroma = (0, 1.0, 2.0) if full_range else (16, 255 / 219, 255 / 112)
    by_u = chroma * (1 - blue) * np.array([0, -blue / green, 1])
    by_v = chroma * (1 - red) * np.array([1, -red / green, 0])
    # In fixed point every device gives the same bytes. A luma below black counts as black.
    gain, from_u, from_v = (np.rint(x * (1 << _BITS)).astype(INT32) for x in (luma, by_u, by_v))
    start = (1 << _BITS - 1) - black * gain - 128 * (from_u + from_v)
    # Red has nothing of u, nor blue of v. A kernel that goes by pixels skips a term of padding.
    total = maximum(y, black) * constant(gain) + pad_axis(u * constant(from_u[1:]), -1, 1, 0)
    total = total + pad_axis(v * constant(from_v[:2]), -1, 0, 1)
    levels = elementwise("shift_right", total + constant(start, INT32), _BITS)
    return convert(clip(levels, 0, 255), UINT8)


def _packed(frames: Value) -> tuple[list[Value], tuple[int, ...]]:
    if frames.ndim < 3 or frames.shape[-1] != 2 or frames.shape[-2] % 2:
        raise InputError(
            f"yuyv frames are [..., height, width, 2] with an even width, not {frames.shape}"
        )
    rows, columns = frames.shape[:-2], frames.shape[-2] // 2
    pairs = reshape(frames, (*rows, columns, 2, 2))
    y, colours = (slice_axis(pairs, -1, n, n + 1) for n in range(2))
    return [y, *(slice_axis(colours, -2, n, n + 1) for n in range(2))], (*rows, 2 * columns)


def _planar(frames: Value, format: str) -> tuple[list[Value], tuple[int, ...]]:
    if frames.ndim < 2 or frames.shape[-2] % 3 or frames.shape[-1] % 2:
        raise InputError(
            f"{format} frames are [..., height * 3 / 2, width] with an even height and width, "
            f"not {frames.shape}"
        )
    batch, rows, columns = frames.shape[:-2], frames.shape[-2] // 3, frames.shape[-1] // 2
    axis = len(batch)
    y = reshape(slice_axis(frames, axis, 0, 2 * rows), (*batch, rows, 2, columns, 2, 1))
    shape, at = ((rows, columns, 2), -1) if format == "nv12" else ((2, rows, columns), axis)
    colours = reshape(slice_axis(frames, axis, 2 * rows, None), (*batch, *shape))
    blocks = (*batch, rows, 1, columns, 1, 1)
    u, v = (reshape(slice_axis(colours, at, n, n + 1), blocks) for n in range(2))
    return [y, u, v], (*batch, 2 * rows, 2 * columns)

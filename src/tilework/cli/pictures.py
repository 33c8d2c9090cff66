"""A model's only output as a picture: an image, a mask, or the best class at each pixel."""

import numpy as np
from PIL import Image

from tilework.cli.detectors import Size
from tilework.cli.drawing import colour_of
from tilework.cli.normalisation import holds_pixels
from tilework.cli.photos import channel_axis
from tilework.cli.writing import Destination
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import INT8, Array

# A narrower result is a table, such as a row of numbers for each box.
_MAX_ASPECT = 16
# Some models leave the last enlargement of their scores to the caller.
_STRIDES = (1, 2, 4, 8)


def check_shape(spec: Spec, size: Size | None, destination: Destination) -> None:
    """Raises if the sizes that are known before a run show that there will be no picture."""
    if spec.is_static and all(isinstance(side, int) for side in size or ()):
        blank = np.broadcast_to(0, spec.shape)  # type: ignore[arg-type]
        if _class_axis(blank, size) is None:
            _as_picture(blank, destination)


def picture(
    codes: Array, real: Array, spec: Spec, size: Size | None, is_bgr: bool, destination: Destination
) -> Image.Image:
    if (axis := _class_axis(real, size)) is not None:
        return _image(real.argmax(axis)[0, ..., None].astype(np.uint8), True, False)
    _as_picture(codes, destination)
    levels = _as_picture(_levels(codes, real, spec, destination), destination)
    return _image(levels, codes.dtype.itemsize > 1 and codes.dtype.kind in "iu", is_bgr)


def _class_axis(array: Array, size: Size | None) -> int | None:
    """Where the array has a score for each class at each of the input's pixels, if it has."""
    grids = (
        [[1, -(-size[0] // stride), -(-size[1] // stride)] for stride in _STRIDES] if size else []
    )
    for axis in (1, 3) if array.ndim == 4 else ():
        *image, classes = np.moveaxis(array, axis, 3).shape
        if image in grids and (classes == 2 or 4 < classes <= 256):
            return axis
    return None


def _as_picture(array: Array, destination: Destination) -> Array:
    """`[height, width, channels]`, if the array is one image or mask."""
    picture = array[0] if array.ndim == 4 and len(array) == 1 else array
    if picture.ndim == 2:
        picture = picture[None]
    if picture.ndim == 3:
        # With fewer than four axes, a leading 1 is the batch of a mask.
        axis = 0 if len(picture) == 1 and array.ndim < 4 else channel_axis(picture.shape)
        if axis is not None:
            picture = np.moveaxis(picture, axis, 2)
            short, long = sorted(picture.shape[:2])
            if short > 1 and long <= _MAX_ASPECT * short:
                return picture
    raise InputError(
        f"{destination} needs an image or a mask, and the result has the shape "
        f"{list(array.shape)}; name a .npy file"
    )


def _levels(codes: Array, real: Array, spec: Spec, destination: Destination) -> Array:
    """Integers keep their values, and real numbers of 0 to 1 become 0 to 255."""
    if codes.dtype.kind in "iu" and holds_pixels(spec):
        levels = codes.astype(np.float64) + (128 if codes.dtype == INT8 and spec.quant else 0)
        fits = levels.min() >= 0 and levels.max() <= 255
    else:
        levels = real.astype(np.float64) * 255
        # Filters overshoot a little at sharp edges.
        fits = np.abs(levels - levels.clip(0, 255)).mean() < 1
    if not fits:
        raise InputError(
            f"{destination} holds floats of 0 to 1 or integers of 0 to 255, and the result runs "
            f"from {real.min():.4g} to {real.max():.4g}; name a .npy file"
        )
    return np.rint(levels.clip(0, 255)).astype(np.uint8)


def _image(levels: Array, are_classes: bool, is_bgr: bool) -> Image.Image:
    channels = levels.shape[2]
    if is_bgr and channels > 1:
        levels = levels[..., [2, 1, 0, 3][:channels]]
    image = Image.fromarray(levels if channels > 1 else levels[..., 0])
    if are_classes and channels == 1:
        # As greys, small numbers would all look black.
        image.putpalette([part * bool(n) for n in range(256) for part in colour_of(n)])
    return image

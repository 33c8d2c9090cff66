"""From a photo on disk to a model's input."""

import struct
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tilework.cli.metadata import Metadata
from tilework.cli.normalisation import Normalisation, given_normalisation, level_values
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import Array

_MODES = {3: "RGB", 1: "L", 4: "RGBA"}
_LETTERBOX_GREY = 114
# A JPEG is decoded at no less than this multiple of the size wanted, which keeps the resize smooth.
_DRAFT_MARGIN = 2
# Pillow applies its own limit before a JPEG is reduced, and so refuses 200-megapixel photos.
_MAX_PIXELS = 180_000_000
Image.MAX_IMAGE_PIXELS = None
# Its warnings are about metadata that is not used.
warnings.filterwarnings("ignore", module=r"PIL\.")
_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


@dataclass(frozen=True)
class PhotoOptions:
    resize: str | None = None
    bgr: bool = False
    mean: str | None = None
    std: str | None = None
    #: For a command whose result does not depend on the values, where nothing else gives them.
    fallback: Normalisation | None = None


@dataclass(frozen=True)
class Placement:
    """Where a model's input lies in an upright photo. All are an x and a y, in its pixels."""

    photo: tuple[int, int]
    corner: tuple[float, float]
    extent: tuple[float, float]

    def pixels(self, box: Sequence[float]) -> list[float]:
        """Left, top, right and bottom, from top, left, bottom and right as fractions."""
        corners = np.nan_to_num(np.reshape(box, (2, 2))[:, ::-1]) * self.extent + self.corner
        return list(np.sort(corners.clip(0, self.photo), 0).round(1).ravel().tolist())


def is_photo(path: Path) -> bool:
    readable = Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN
    # Pillow knows these formats by name, but they are not photos.
    return readable and path.suffix.lower() not in (".h5", ".hdf", ".mpg", ".mpeg", ".eps", ".ps")


def channel_axis(shape: Sequence[object]) -> int | None:
    """Which end of an image's three axes has its channels; `None` if neither or either could."""
    for channels in _MODES:
        if axes := [axis for axis in (0, 2) if shape[axis] == channels]:
            return axes[0] if len(axes) == 1 else None
    return None


class PhotoReader:
    """Reads photos for one input, whose shape gives the layout and the size."""

    def __init__(self, spec: Spec, options: PhotoOptions, metadata: Metadata) -> None:
        self._spec = spec
        self._resize = options.resize or metadata.resize
        image = spec.shape[-3:]
        axis = channel_axis(image) if len(spec.shape) in (3, 4) else None
        if axis is None or spec.dtype.kind == "b":
            raise InputError(
                f"the model takes {spec}, which is not a photo of a clear layout; "
                f"give it a .npy file{'' if spec.is_static else ', or its sizes with --shape'}"
            )
        self._channel_axis, self._channels = axis, int(image[axis])  # type: ignore[arg-type]
        self._height, self._width = image[1:] if axis == 0 else image[:2]
        if metadata.size and not (isinstance(self._height, int) or isinstance(self._width, int)):
            self._height, self._width = metadata.size
        self._is_bgr = options.bgr or metadata.is_bgr
        given = given_normalisation(options.mean, options.std, self._channels)
        self._table = level_values(
            spec, self._channels, given, metadata.normalisation, options.fallback
        )

    @property
    def keeps_size(self) -> bool:
        """Whether the model leaves a side to the photo."""
        return not (isinstance(self._width, int) and isinstance(self._height, int))

    def read(self, path: Path) -> tuple[Array, Placement]:
        sides = [side for side in (self._width, self._height) if isinstance(side, int)]
        least = None if self.keeps_size else _DRAFT_MARGIN * max(sides)
        image, size = decoded(path, _MODES[self._channels], least)
        pixels = np.atleast_3d(self._resized(image))
        order = [2, 1, 0, 3] if self._is_bgr and self._channels > 1 else range(4)
        planes = [
            values.take(pixels[..., c]) for values, c in zip(self._table, order, strict=False)
        ]
        array = np.stack(planes, self._channel_axis)
        batch = [size if isinstance(size, int) else 1 for size in self._spec.shape[:-3]]
        return np.broadcast_to(array, (*batch, *array.shape)), self._placed(size, pixels.shape)

    def size_of(self, array: Array) -> tuple[int, int]:
        """The height and the width of what `read` gave."""
        height, width = array.shape[-2:] if self._channel_axis == 0 else array.shape[-3:-1]
        return height, width

    def _placed(self, photo: tuple[int, int], shape: Sequence[int]) -> Placement:
        if self._resize == "stretch":
            return Placement(photo, (0, 0), photo)
        scale = (min if self._resize == "crop" else max)(photo[0] / shape[1], photo[1] / shape[0])
        width, height = shape[1] * scale, shape[0] * scale
        centred = (photo[0] - width) / 2, (photo[1] - height) / 2
        return Placement(photo, centred if self._resize == "crop" else (0, 0), (width, height))

    def _resized(self, image: Image.Image) -> Array:
        width = self._width if isinstance(self._width, int) else image.width
        height = self._height if isinstance(self._height, int) else image.height
        size, method = (width, height), Image.Resampling.BILINEAR
        if self._resize == "crop":
            return np.asarray(ImageOps.fit(image, size, method))
        if self._resize == "stretch":
            return np.asarray(image.resize(size, method))
        scale = min(width / image.width, height / image.height)
        inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        canvas = Image.new(image.mode, size, (_LETTERBOX_GREY,) * self._channels)
        canvas.paste(image.resize(inner, method))
        return np.asarray(canvas)


def decoded(path: Path, mode: str, least: int | None = None) -> tuple[Image.Image, tuple[int, int]]:
    """The upright photo, which may be reduced to sides of `least`, and its full size."""
    with path.open("rb") as file:
        try:
            image = Image.open(file)
            full = image.size
            if least:
                image.draft(None, (least, least))
            if image.width * image.height > _MAX_PIXELS:
                raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels")
            if image.mode == "F" or (image.mode, image.format) == ("I", "TIFF"):
                raise ValueError("nothing says which of its levels is white; give a .npy file")
            stored, upright = image.size, _converted(_upright(image), mode)
            return upright, full if upright.size == stored else (full[1], full[0])
        except Image.UnidentifiedImageError:
            raise InputError(
                "it is not a photo that Pillow reads, such as a JPEG or a PNG, nor a .npy or .npz"
            ) from None
        except Exception as error:  # Each decoder has its own ways to fail.
            raise InputError(f"the photo cannot be decoded: {error}") from None


def image_size(inputs: Iterable[Array | Spec]) -> tuple[Any, Any] | None:
    """The height and the width of the first input that is an image."""
    for shape in (x.shape[-3:] for x in inputs if len(x.shape) in (3, 4)):
        if (axis := channel_axis(shape)) is not None:
            return (shape[1], shape[2]) if axis == 0 else (shape[0], shape[1])
    return None


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on a malformed one."""
    image.load()
    try:
        transpose = _TRANSPOSES.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        transpose = None
    return image if transpose is None else image.transpose(transpose)


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit levels at 255, where they need scaling.
        image = Image.fromarray((np.clip(np.asarray(image), 0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)

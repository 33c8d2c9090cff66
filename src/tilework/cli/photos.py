"""From a photo on disk to a model's input."""

import struct
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageOps

from tilework.cli.output import note
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import INT8, Array, extremes

_MODES = {3: "RGB", 1: "L", 4: "RGBA"}
_LETTERBOX_GREY = 114
# A JPEG is decoded at no less than this multiple of the size wanted, which keeps the resize smooth.
_DRAFT_MARGIN = 2
_IMAGENET = ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375])
# Pillow applies its own limit before a JPEG is reduced, and so refuses 200-megapixel photos.
_MAX_PIXELS = 180_000_000
Image.MAX_IMAGE_PIXELS = None
# Its warnings are about metadata that is not used.
warnings.filterwarnings("ignore", module=r"PIL\.")
_TURNS = {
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
    resize: str = "stretch"
    bgr: bool = False
    mean: str | None = None
    std: str | None = None


def is_photo(path: Path) -> bool:
    readable = Image.registered_extensions().get(path.suffix.lower()) in Image.OPEN
    # Pillow knows these formats by name, but they are not photos.
    return readable and path.suffix.lower() not in (".h5", ".hdf", ".mpg", ".mpeg", ".eps", ".ps")


class PhotoReader:
    """Reads photos for one input, whose shape gives the layout and the size."""

    def __init__(
        self, spec: Spec, options: PhotoOptions, embedded: tuple[Array, Array] | None
    ) -> None:
        self._spec, self._options = spec, options
        image = spec.shape[-3:] if len(spec.shape) in (3, 4) else ()
        layouts = [(axis, n) for n in _MODES for axis in (2, 0) if image and image[axis] == n]
        if not layouts:
            raise InputError(f"the model takes {spec}, which is not a photo; give it a .npy file")
        self._channel_axis, self._channels = layouts[0]
        self._height, self._width = image[1:] if self._channel_axis == 0 else image[:2]
        self._table = self._values_of_pixels(embedded)

    def read(self, path: Path) -> Array:
        pixels = np.atleast_3d(self._resized(self._decoded(path)))
        order = [2, 1, 0, 3] if self._options.bgr and self._channels > 1 else range(4)
        planes = [
            values.take(pixels[..., c]) for values, c in zip(self._table, order, strict=False)
        ]
        array = np.stack(planes, self._channel_axis)
        batch = [size if isinstance(size, int) else 1 for size in self._spec.shape[:-3]]
        return np.broadcast_to(array, (*batch, *array.shape))

    def _decoded(self, path: Path) -> Image.Image:
        with path.open("rb") as file:
            try:
                image = Image.open(file)
                if isinstance(self._width, int) and isinstance(self._height, int):
                    side = _DRAFT_MARGIN * max(self._width, self._height)
                    image.draft(None, (side, side))
                if image.width * image.height > _MAX_PIXELS:
                    raise ValueError(f"it has more than {_MAX_PIXELS:,} pixels")
                return _converted(_upright(image), _MODES[self._channels])
            except Image.UnidentifiedImageError:
                raise InputError("it is not a photo, a .npy or a .npz file") from None
            except Exception as error:  # Each decoder has its own ways to fail.
                raise InputError(f"the photo cannot be decoded: {error}") from None

    def _resized(self, image: Image.Image) -> Array:
        width = self._width if isinstance(self._width, int) else image.width
        height = self._height if isinstance(self._height, int) else image.height
        size, method = (width, height), Image.Resampling.BILINEAR
        if self._options.resize == "crop":
            return np.asarray(ImageOps.fit(image, size, method))
        if self._options.resize == "stretch":
            return np.asarray(image.resize(size, method))
        scale = min(width / image.width, height / image.height)
        inner = max(round(image.width * scale), 1), max(round(image.height * scale), 1)
        canvas = Image.new(image.mode, size, (_LETTERBOX_GREY,) * self._channels)
        canvas.paste(image.resize(inner, method))
        return np.asarray(canvas)

    def _values_of_pixels(self, embedded: tuple[Array, Array] | None) -> Array:
        """For each of the model's channels, what each of the 256 levels becomes."""
        dtype, quant = self._spec.dtype, self._spec.quant
        levels = np.tile(np.arange(256), (self._channels, 1))
        if self._options.mean is not None or self._options.std is not None:
            mean = _numbers("--mean", self._options.mean or "0")
            std = _numbers("--std", self._options.std or "1")
            if std.max() < 1:
                note("--mean and --std apply to pixels of 0-255; for 0-1, multiply both by 255.")
        elif dtype.kind == "f":
            mean, std = embedded or self._usual_normalisation()
        else:
            return (levels - 128 if dtype == INT8 else levels).astype(dtype)
        if not {mean.size, std.size} <= {1, self._channels} or not std.all():
            raise InputError(
                f"--mean and --std need one number or {self._channels}, and --std cannot be 0"
            )
        values = (np.float32(levels) - mean[:, None]) / std[:, None]
        if dtype.kind != "f":
            scale, zero_point = quant.arrays(0) if quant and quant.axis is None else (1, 0)
            values = np.clip(np.rint(values / scale) + zero_point, *extremes(dtype))
        return np.asarray(values, dtype)

    def _usual_normalisation(self) -> tuple[Array, Array]:
        """The custom of the frameworks that use each layout: PyTorch's, and TensorFlow's."""
        if self._channels != 3:
            mean, std = [0.0], [255.0]
        elif self._channel_axis == 0:
            mean, std = (values[:: -1 if self._options.bgr else 1] for values in _IMAGENET)
        else:
            mean, std = [127.5], [127.5]
        listed = (",".join(f"{value:g}" for value in values) for values in (mean, std))
        note("The model does not say how to scale pixels; using --mean {} --std {}".format(*listed))
        return np.array(mean, np.float32), np.array(std, np.float32)


def _upright(image: Image.Image) -> Image.Image:
    """`ImageOps.exif_transpose` also rewrites the other tags, and fails on a malformed one."""
    image.load()
    try:
        turn = _TURNS.get(image.getexif().get(ExifTags.Base.Orientation, 1))
    except (SyntaxError, ValueError, struct.error):
        turn = None
    return image if turn is None else image.transpose(turn)


def _converted(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith("I"):
        # Pillow would clip 16-bit levels at 255, where they need scaling.
        image = Image.fromarray((np.clip(np.asarray(image), 0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data and mode != "RGBA":
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image if image.mode == mode else image.convert(mode)


def _numbers(option: str, text: str) -> Array:
    try:
        numbers = np.array([float(part) for part in text.replace(",", " ").split()], np.float32)
    except ValueError:
        numbers = np.array([])
    if not numbers.size or not np.isfinite(numbers).all():
        raise InputError(f"{option} must be numbers with commas between them, not {text!r}")
    return numbers

"""`run --output`: results as arrays or as a picture, with a mark that readers ignore."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin

from tilework.cli.drawing import colour_of, draw_boxes
from tilework.cli.findings import Finding
from tilework.cli.job import Job, holds_arrays
from tilework.cli.normalisation import holds_pixels
from tilework.cli.photos import channel_axis, decoded, image_size
from tilework.cli.writing import MARK, Destination
from tilework.core.errors import InputError
from tilework.core.spec import Spec
from tilework.core.types import INT8, Array

#: Takes an input's position, its raw and its real-valued outputs, and what was found in them.
Save = Callable[[int, Mapping[str, Array], Mapping[str, Array], list[Finding] | None], None]

PICTURES = (".png", ".jpg", ".jpeg")

_MARK = MARK.encode()
# A zip's comment and the bytes after an array are at the end, and a PNG's text is at the start.
_PNG_TEXT, _PNG_TEXT_AT = b"tEXtComment\0" + _MARK, 37
_JPEG_TEXT, _JPEG_TEXT_AT = b"\xff\xfe\0" + bytes([len(_MARK) + 2]) + _MARK, 20
# A narrower result is a table, such as a row of numbers for each box.
_MAX_ASPECT = 16


@contextmanager
def saving(
    path: Path, force: bool, job: Job, inputs: Sequence[Path], *read: Path | None
) -> Iterator[Save]:
    """Refuses at once what it can. The file appears at the end, and only if there was a result."""
    suffix, specs = path.suffix.lower(), job.model.outputs
    destination = Destination("--output", path, force, "a result", _is_marked)
    destination.check_spares([*job.files, *inputs, *read])
    if suffix not in (".npz", ".npy", *PICTURES):
        raise InputError(f"{destination} must end in .npz, .npy, .png or .jpg")
    is_on_photo = suffix in PICTURES and not any(map(holds_arrays, inputs))
    # Only their values tell whether such outputs are boxes.
    may_be_boxes = is_on_photo and (
        len(specs) > 1 or all(len(x.shape) == 3 for x in specs.values())
    )
    if suffix != ".npz" and len(inputs) * (1 if may_be_boxes else len(specs)) != 1:
        many = f"{len(inputs)} inputs" if len(inputs) > 1 else f"the outputs {list(specs)}"
        raise InputError(f"{destination} holds one result, and there are {many}; name a .npz file")
    spec = next(iter(specs.values()))
    size = image_size(job.specs[job.photo_input].shape) if is_on_photo else None
    if suffix in PICTURES and spec.is_static and not may_be_boxes:
        blank = np.broadcast_to(0, spec.shape)  # type: ignore[arg-type]
        if _class_axis(blank, size) is None:
            _as_picture(blank, destination)
    destination.check_free()
    archive = None

    def save(
        position: int,
        raw: Mapping[str, Array],
        real: Mapping[str, Array],
        found: list[Finding] | None,
    ) -> None:
        nonlocal archive
        if suffix == ".npz":
            if archive is None:
                file = stack.enter_context(destination.opened())
                archive = stack.enter_context(_new_archive(file, inputs))
            _add(archive, raw, f"{position}/" if len(inputs) > 1 else "")
            return
        with destination.opened() as file:
            if suffix == ".npy":
                np.save(file, next(iter(raw.values())))
                file.write(_MARK)
            elif may_be_boxes and found is not None and all("pixels" in x for x in found):
                photo = decoded(inputs[position], "RGB")[0]
                draw_boxes(photo, found)
                _write(file, photo, suffix)
            else:
                _write(file, picture(raw, real), suffix)

    def picture(raw: Mapping[str, Array], real: Mapping[str, Array]) -> Image.Image:
        if len(raw) > 1:
            raise InputError(
                f"{destination} holds one result, and the outputs {list(raw)} are not known as "
                "boxes; give --detector, or name a .npz file"
            )
        (codes,), (values,) = raw.values(), real.values()
        if (axis := _class_axis(values, size)) is not None:
            return _image(values.argmax(axis)[0, ..., None].astype(np.uint8), True, False)
        _as_picture(codes, destination)
        levels = _as_picture(_levels(codes, values, spec, destination), destination)
        return _image(levels, codes.dtype.itemsize > 1 and codes.dtype.kind in "iu", job.is_bgr)

    with ExitStack() as stack:
        yield save


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        head = file.read(_PNG_TEXT_AT + len(_PNG_TEXT))
        if head.endswith(_PNG_TEXT) or head.startswith(_JPEG_TEXT, _JPEG_TEXT_AT):
            return True
        file.seek(0)
        is_numpy = file.read(6).startswith((b"PK\3\4", b"\x93NUMPY"))
        file.seek(max(path.stat().st_size - len(_MARK), 0))
        return is_numpy and file.read() == _MARK


def _new_archive(file: BinaryIO, inputs: Sequence[Path]) -> zipfile.ZipFile:
    archive = zipfile.ZipFile(file, "w")
    archive.comment = _MARK
    if len(inputs) > 1:
        _add(archive, {"inputs": np.array([str(name) for name in inputs])}, "")
    return archive


def _add(archive: zipfile.ZipFile, arrays: Mapping[str, Array], prefix: str) -> None:
    for name, array in arrays.items():
        with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array)


def _class_axis(array: Array, size: tuple[int, int] | None) -> int | None:
    """Where the array has a score for each class at each of the input's pixels, if it has."""
    for axis in (1, 3) if array.ndim == 4 and size else ():
        *image, classes = np.moveaxis(array, axis, 3).shape
        if (1, *(size or ())) == tuple(image) and (classes == 2 or 4 < classes <= 256):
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


def _write(file: BinaryIO, image: Image.Image, suffix: str) -> None:
    if suffix != ".png":
        image.convert("RGB").save(file, "JPEG", quality=90, comment=_MARK)
        return
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", MARK)
    image.save(file, "PNG", pnginfo=text)

"""`run --output`: results as arrays or as a picture, with a mark that readers ignore."""

import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np
from PIL import Image, PngImagePlugin

from tilework.cli.detectors import Size
from tilework.cli.drawing import draw_boxes
from tilework.cli.findings import Finding
from tilework.cli.job import Job, holds_arrays
from tilework.cli.photos import decoded, image_size
from tilework.cli.pictures import check_shape, picture
from tilework.cli.writing import MARK, Destination
from tilework.core.errors import InputError
from tilework.core.types import Array

Arrays = Mapping[str, Array]
#: Takes an input's position, its raw and its real-valued outputs, what was found in them, and the
#: size of the image that the model was given.
Save = Callable[[int, Arrays, Arrays, list[Finding] | None, Size | None], None]

PICTURES = (".png", ".jpg", ".jpeg")

_MARK = MARK.encode()
# A zip's comment and the bytes after an array are at the end, and a PNG's text is at the start.
_PNG_TEXT, _PNG_TEXT_AT = b"tEXtComment\0" + _MARK, 37
_JPEG_TEXT, _JPEG_TEXT_AT = b"\xff\xfe\0" + bytes([len(_MARK) + 2]) + _MARK, 20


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
    if suffix in PICTURES and not may_be_boxes:
        check_shape(spec, image_size(job.specs.values()), destination)
    destination.check_free()
    archive = None

    def save(
        position: int, raw: Arrays, real: Arrays, found: list[Finding] | None, size: Size | None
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
            elif len(raw) == 1:
                (codes,), (values,) = raw.values(), real.values()
                _write(file, picture(codes, values, spec, size, job.is_bgr, destination), suffix)
            else:
                raise InputError(
                    f"{destination} holds one result, and the outputs {list(raw)} are not known as "
                    "boxes; give --detector, or name a .npz file"
                )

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


def _add(archive: zipfile.ZipFile, arrays: Arrays, prefix: str) -> None:
    for name, array in arrays.items():
        with archive.open(f"{prefix}{name}.npy", "w", force_zip64=True) as member:
            np.save(member, array)


def _write(file: BinaryIO, image: Image.Image, suffix: str) -> None:
    if suffix != ".png":
        image.convert("RGB").save(file, "JPEG", quality=90, comment=_MARK)
        return
    text = PngImagePlugin.PngInfo()
    text.add_text("Comment", MARK)
    image.save(file, "PNG", pnginfo=text)

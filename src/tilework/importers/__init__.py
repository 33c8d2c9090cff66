"""From a model file to a blueprint. The format is told from the content, never from the suffix."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tilework.core.errors import InputError, ModelError
from tilework.core.files import read_range
from tilework.graph.blueprint import Blueprint
from tilework.importers.contents import Contents

Source = str | os.PathLike[str] | bytes | bytearray | memoryview

#: The importers' host steps, by the names that a stored plan may call them by.
HOST_FUNCTIONS = frozenset(
    f"{__name__}.{name}"
    for name in (
        "onnx.operators.selection:_Suppression",
        "onnx.operators.selection:_Unique",
        "tflite.operators.detection:_Detector",
        "tflite.operators.detection:_soft_suppression",
        "tflite.operators.indexing:_unique",
    )
)

# A protocol buffer has no signature, but it starts with the tag of one of its fields. These are
# the tags of `ModelProto`, by their first byte.
_ONNX_TAGS = b"\x08\x12\x1a\x22\x28\x32\x3a\x42\x72\xa2\xca\xd2"

_LOOK_ALIKES = {
    b"version https://git-lfs": "a Git LFS pointer, not the model itself: run `git lfs pull`",
    b"<": "a web page or other markup, not a model: download the raw file",
    b"PK\x03\x04": "a zip archive, not a model: unpack it, or export it as ONNX or TFLite",
    b"\x1f\x8b": "a gzip archive, not a model: unpack it",
}


@dataclass(frozen=True)
class ModelFile:
    """A model's bytes, and the path that its external data are found by."""

    name: str
    data: bytes | memoryview = field(repr=False)
    path: Path | None

    def __reduce__(self) -> tuple[Any, ...]:
        return ModelFile, (self.name, bytes(self.data), self.path)

    @staticmethod
    def read(source: Source | ModelFile) -> ModelFile:
        if isinstance(source, ModelFile):
            return source
        if isinstance(source, bytes | bytearray | memoryview):
            return ModelFile("the source", bytes(source), None)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"source must be a path or bytes, not {type(source).__name__}")
        path = Path(source)
        try:
            if path.exists() and not path.is_file():
                raise ModelError(f"{path} is not a file")
            with path.open("rb") as file:
                data = read_range(file, 0, os.fstat(file.fileno()).st_size)
            return ModelFile(str(path), data, path.absolute())
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        except ValueError as error:
            raise ModelError(f"cannot read {source!r}: {error}") from None

    def contents(self) -> Contents:
        """So far without any external data."""
        return Contents(self.data, self.path)

    def blueprint(
        self, stateful: bool | None = None, contents: Contents | None = None
    ) -> Blueprint:
        """External data are read into `contents`, unless they are there already."""
        contents = contents or self.contents()
        if not self.data:
            raise ModelError(f"{self.name} is empty")
        if self.data[4:8] == b"TFL3":
            from tilework.importers import tflite

            return tflite.load(contents, stateful)
        if self.data[0] in _ONNX_TAGS:
            from tilework.importers import onnx

            return onnx.load(contents)
        if self.data[:4] == b"GGUF":
            use = "use tw.LanguageModel or `tilework generate`"
            raise ModelError(f"{self.name} is a language model in GGUF: {use}")
        kind = look_alike(bytes(self.data[:1024])) or "neither an ONNX nor a TFLite model"
        raise ModelError(f"{self.name} is {kind}")


def look_alike(start: bytes) -> str | None:
    """What a file that starts so is, if it is often taken for a model."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((kind for prefix, kind in _LOOK_ALIKES.items() if start.startswith(prefix)), None)


def read_model(source: Source) -> Blueprint:
    """The model at a path, or in some bytes."""
    return ModelFile.read(source).blueprint()

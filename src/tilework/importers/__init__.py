"""From a model file to a blueprint. The format is told from the content, never from the suffix."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.files import read_range
from tilework.graph.blueprint import Blueprint
from tilework.importers.advice import with_advice
from tilework.importers.contents import Contents
from tilework.importers.view import WHOLE, View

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
        # Whoever has a `ModelProto` has imported its package, which is slow to import.
        if isinstance(source, getattr(sys.modules.get("onnx"), "ModelProto", ())):
            return ModelFile("the source", _serialized(source), None)
        if not isinstance(source, str | os.PathLike):
            kinds = "a path or bytes, or an onnx.ModelProto"
            raise InputError(f"source must be {kinds}, not {type(source).__name__}")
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

    @property
    def is_tflite(self) -> bool:
        return self.data[4:8] == b"TFL3"

    @property
    def is_onnx(self) -> bool:
        return bool(self.data) and self.data[0] in _ONNX_TAGS and not self.is_tflite

    def metadata(self) -> dict[str, str]:
        if self.is_tflite:
            from tilework.importers.tflite.reader import read_header

            return read_header(self.data).metadata
        from tilework.importers.onnx.header import Header

        return Header(self.data).metadata.custom_metadata_map

    def signatures(self) -> dict[str, dict[str, list[str]]]:
        if not self.is_tflite:
            return {}
        from tilework.importers.tflite.reader import read_header

        found = read_header(self.data).signatures.items()
        return {name: {"inputs": [*x.inputs], "outputs": [*x.outputs]} for name, x in found}

    def contents(self, maps: bool = False) -> Contents:
        """So far without any external data."""
        return Contents(self.data, self.path, maps)

    def blueprint(
        self, stateful: bool | None = None, contents: Contents | None = None, view: View = WHOLE
    ) -> Blueprint:
        """External data are read into `contents`, unless they are there already."""
        contents = contents or self.contents()
        if not self.data:
            raise ModelError(f"{self.name} is empty")
        if self.is_tflite:
            from tilework.importers import tflite

            return _advising(partial(tflite.load, contents, stateful, view))
        if self.data[4:8] == b"ORTM":
            use = "load the .onnx file that it was converted from"
            raise UnsupportedError(f"{self.name} is in ONNX Runtime's own .ort format: {use}")
        if self.is_onnx:
            from tilework.importers import onnx

            if view.entry is not None:
                raise InputError(f"{self.name} is an ONNX model, and only TFLite has signatures")
            return _advising(partial(onnx.load, contents, view))
        if self.data[:4] == b"GGUF":
            use = "use tw.LanguageModel or `tilework generate`"
            raise ModelError(f"{self.name} is a language model in GGUF: {use}")
        kind = look_alike(bytes(self.data[:1024])) or "neither an ONNX nor a TFLite model"
        raise ModelError(f"{self.name} is {kind}")


def _advising(load: Callable[[], Blueprint]) -> Blueprint:
    try:
        return load()
    except UnsupportedError as error:
        raise with_advice(error) from None


def _serialized(model: Any) -> bytes:
    from google.protobuf.message import EncodeError

    try:
        return model.SerializeToString()
    except (EncodeError, ValueError) as error:
        remedy = "save one of over 2 GB with external data, and load it by its path"
        raise ModelError(f"the ModelProto cannot be serialized ({error}): {remedy}") from None


def look_alike(start: bytes) -> str | None:
    """What a file that starts so is, if it is often taken for a model."""
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    return next((kind for prefix, kind in _LOOK_ALIKES.items() if start.startswith(prefix)), None)


def read_model(source: Source) -> Blueprint:
    """The model at a path, or in some bytes."""
    return ModelFile.read(source).blueprint()

"""A GGUF file's metadata and its table of tensors. The weights stay mapped, and are not read."""

import math
import mmap
import struct
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from tilework.core.errors import ModelError, UnsupportedError
from tilework.core.files import MappedFile
from tilework.core.types import UINT8, Array, Shape
from tilework.importers import look_alike
from tilework.importers.gguf.tables import (
    GGML_QUANT_SIZES,
    GGUF_DEFAULT_ALIGNMENT,
    GGMLQuantizationType,
    GGUFValueType,
)

T = TypeVar("T")

# A damaged count must not be believed for long. Real files have a tenth of these at most.
_HEADER_BYTES, _ENTRIES, _STRINGS = 1 << 27, 1 << 16, 1 << 22
_MAX_RANK = 4
_LENGTH = struct.Struct("<Q")
_NUMBERS = {
    kind: np.dtype(kind.name.lower()).newbyteorder("<")
    for kind in GGUFValueType
    if kind not in (GGUFValueType.STRING, GGUFValueType.ARRAY)
}


class Stored(NamedTuple):
    """One tensor. Its `data` has the bytes of each row, if its type is a known one."""

    kind: str
    shape: Shape
    data: Array


class GGUFFile:
    def __init__(self, path: Path) -> None:
        self.name = str(path)
        try:
            with path.open("rb") as file:
                self._check_start(file.read(1024))
                self.mapped = MappedFile(file)
        except OSError as error:
            raise ModelError(f"cannot read {path}: {error.strerror}") from None
        self.data = memoryview(self.mapped.data)
        try:
            self.metadata, self.tensors = _parsed(self.mapped.data)
        except ModelError as error:
            raise ModelError(f"{path} is damaged: {error}") from None
        if (parts := self.get("split.count", int, 1)) > 1:
            raise UnsupportedError(
                f"{path} is one of {parts} split files: join them with `llama-gguf-split --merge`"
            )

    def get(self, key: str, kind: type[T], default: T | None = None) -> T:
        """A piece of metadata. Without a `default`, the file must have it."""
        value = self.metadata.get(key, default)
        if value is None:
            raise ModelError(f"{self.name} lacks {key}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:
            raise ModelError(f"{key} in {self.name} is not of the type {kind.__name__}")
        return value

    def positive(self, key: str, kind: type[Any], default: Any = None) -> Any:
        if not 0 < (value := self.get(key, kind, default)) < math.inf:
            raise ModelError(f"{key} in {self.name} must be positive, not {value}")
        return value

    def _check_start(self, start: bytes) -> None:
        if not start.startswith(b"GGUF"):
            kind = look_alike(start) or "not a GGUF file"
            raise ModelError(f"{self.name} is {kind if start else 'empty'}")
        if len(start) < 8:
            raise ModelError(f"{self.name} is damaged: it is cut short")
        if int.from_bytes(start[4:8], "big") in (2, 3):
            raise UnsupportedError(f"{self.name} is a big-endian GGUF file")
        if (version := int.from_bytes(start[4:8], "little")) not in (2, 3):
            raise UnsupportedError(f"{self.name} has GGUF version {version}, and not 2 or 3")


class _Cursor:
    def __init__(self, data: mmap.mmap, position: int) -> None:
        self._data, self.position = data, position
        self._end = min(len(data), _HEADER_BYTES)
        self._strings_left = _STRINGS

    def numbers(self, dtype: Any, count: int) -> Array:
        start, self.position = self.position, self.position + count * np.dtype(dtype).itemsize
        if self.position > self._end:
            raise ModelError("its header is cut short, or a length in it is wrong")
        return np.frombuffer(self._data, dtype, count, start)

    def number(self, dtype: Any) -> Any:
        return self.numbers(dtype, 1).item()

    def strings(self, count: int) -> list[str]:
        """A vocabulary has hundreds of thousands, so the loop is kept bare."""
        data, end, last, found = self._data, self.position, self._end - _LENGTH.size, []
        self._strings_left -= count
        for _ in range(count if self._strings_left >= 0 else 0):
            if end > last:
                break
            start = end + 8
            end = start + _LENGTH.unpack_from(data, end)[0]
            if end > self._end:
                break
            found.append(data[start:end].decode("utf-8", "replace"))
        if len(found) < count:
            raise ModelError("its header is cut short, or a length in it is wrong")
        self.position = end
        return found

    def value(self) -> Any:
        kind = self.number("<u4")
        if kind == GGUFValueType.STRING:
            return self.strings(1)[0]
        if kind != GGUFValueType.ARRAY:
            return self.number(_number_type(kind))
        kind, count = self.number("<u4"), self.number("<u8")
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        return self.numbers(_number_type(kind), count).copy()


def _number_type(kind: int) -> Any:
    if kind not in _NUMBERS:
        raise ModelError(f"a piece of its metadata has the type {kind}")
    return _NUMBERS[kind]  # type: ignore[index]


def _parsed(data: mmap.mmap) -> tuple[dict[str, Any], dict[str, Stored]]:
    cursor = _Cursor(data, 8)
    tensor_count, key_count = cursor.numbers("<u8", 2).tolist()
    if max(tensor_count, key_count) > _ENTRIES:
        raise ModelError(f"it claims {tensor_count} tensors and {key_count} pieces of metadata")
    metadata = {cursor.strings(1)[0]: cursor.value() for _ in range(key_count)}
    entries = {}
    for _ in range(tensor_count):
        (name,), rank = cursor.strings(1), cursor.number("<u4")
        if not 1 <= rank <= _MAX_RANK or name in entries:
            raise ModelError(f"the tensor {name[:80]!r} has {rank} axes, or comes twice")
        shape = tuple(cursor.numbers("<u8", rank).tolist()[::-1])
        entries[name] = shape, cursor.number("<u4"), cursor.number("<u8")
    alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
    if type(alignment) is not int or alignment.bit_count() != 1 or alignment < 0:
        raise ModelError("general.alignment is not a power of two")
    weights = np.frombuffer(data, UINT8)[cursor.position + -cursor.position % alignment :]
    return metadata, {x: _stored(x, *entry, weights, alignment) for x, entry in entries.items()}


def _stored(
    name: str, shape: Shape, code: int, offset: int, weights: Array, alignment: int
) -> Stored:
    if code not in GGML_QUANT_SIZES:
        return Stored(f"number {code}", shape, weights[:0])
    kind = GGMLQuantizationType(code)
    block, block_bytes = GGML_QUANT_SIZES[kind]
    if 0 in shape or shape[-1] % block:
        raise ModelError(f"the tensor {name[:80]!r} of {kind.name} has the shape {list(shape)}")
    end = offset + math.prod(shape) // block * block_bytes
    if end > weights.size or offset % alignment:
        raise ModelError(f"it is cut short, or the tensor {name[:80]!r} is out of place")
    return Stored(kind.name, shape, weights[offset:end].reshape(math.prod(shape[:-1]), -1))

"""The bytes of a model's files. They are read at load, so that none can change."""

import hashlib
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tilework.core.errors import ModelError
from tilework.core.files import THREADS, MappedFile, digest_of, read_into
from tilework.core.threads import mapped
from tilework.core.types import UINT8, Array
from tilework.graph.value import LARGE_BYTES, Value, file_constant

_ALIGNMENT = 64


class Extent(NamedTuple):
    """A stretch of a file that lies beside the model."""

    location: str
    offset: int
    size: int


class _Block:
    def __init__(self, data: bytes | memoryview) -> None:
        self.bytes = np.frombuffer(data, UINT8)
        self.address: int = self.bytes.ctypes.data
        self.digest = digest_of(self.bytes.data)


class Contents:
    """What has been read for the model whose own file, at `path`, holds `data`."""

    def __init__(
        self, data: bytes | memoryview = b"", path: Path | None = None, maps: bool = False
    ) -> None:
        """If it `maps` external data instead, `check_unchanged` must surround their use."""
        self.data, self._path = data, path
        self._maps, self._mapped = maps, dict[Path, MappedFile]()
        self._own = _Block(data)
        self._external: dict[Extent, _Block] = {}
        self._by_address: dict[int, Extent] = {}
        #: Where the large constants lie, by their digests: in which extent, and how far in.
        self.places: dict[bytes, tuple[Extent | None, int]] = {}

    @property
    def digest(self) -> bytes:
        """Of the model's own file."""
        return self._own.digest

    @property
    def extents(self) -> tuple[Extent, ...]:
        return tuple(self._external)

    def external_digest(self) -> bytes:
        return hashlib.sha256(b"".join(x.digest for x in self._external.values())).digest()

    def read(self, extents: Sequence[Extent]) -> None:
        """Each is read only the first time."""
        missing = [extent for extent in extents if extent not in self._external]
        paths = _paths_of(missing, self._path)
        blocks = self._map_all(missing, paths) if self._maps else _read_all(missing, paths)
        for extent, block in zip(missing, blocks, strict=True):
            address = self._external.setdefault(extent, block).address
            # An empty one may lie where the next starts.
            if extent.size:
                self._by_address[address] = extent

    def check_unchanged(self) -> None:
        for file in list(self._mapped.values()):
            file.check_unchanged()

    def external(self, extent: Extent) -> memoryview:
        self.read([extent])
        return self._external[extent].bytes.data

    def constant(self, array: Array) -> Value:
        """A large one is known by its place in these files, which is the same in every process."""
        if array.nbytes < LARGE_BYTES or not array.flags.c_contiguous:
            return file_constant(array)
        extent = self._by_address.get(address := array.ctypes.data)
        block = self._own if extent is None else self._external[extent]
        offset = address - block.address
        is_inside = 0 <= offset <= block.bytes.size - array.nbytes
        origin = (block.digest, offset) if is_inside else digest_of(array.view(UINT8).ravel().data)
        digest = hashlib.sha256(repr((origin, array.dtype.str, array.shape)).encode()).digest()
        if is_inside:
            self.places[digest] = extent, offset
        return file_constant(array, digest)

    def bytes_at(self, extent: Extent | None, offset: int) -> Array:
        """All that follow one of the `places`."""
        return (self._own if extent is None else self._external[extent]).bytes[offset:]

    def _map_all(self, extents: Sequence[Extent], paths: dict[str, Path]) -> list[_Block]:
        views = [self._view(x, paths[x.location]) if x.size else b"" for x in extents]
        return list(mapped(_Block, views, THREADS))

    def _view(self, extent: Extent, path: Path) -> memoryview:
        if path not in self._mapped:
            try:
                with path.open("rb") as file:
                    self._mapped.setdefault(path, MappedFile(file))
            except (OSError, ValueError) as error:
                raise _unreadable(extent.location, error) from None
        return memoryview(self._mapped[path].data)[extent.offset :][: extent.size]


def _paths_of(extents: Sequence[Extent], model: Path | None) -> dict[str, Path]:
    found = {x: _located(x, model) for x in dict.fromkeys(x.location for x in extents)}
    for location, offset, size in extents:
        if not 0 <= offset <= found[location][1] - size:
            raise ModelError(f"the external data {location!r} do not fill their tensor")
    return {location: path for location, (path, _) in found.items()}


def _read_all(extents: Sequence[Extent], paths: dict[str, Path]) -> list[_Block]:
    """Into one array, which gets huge pages where hundreds of small ones would not."""
    # Each gets an aligned address of its own, even an empty one.
    *starts, total = accumulate(((x.size | _ALIGNMENT - 1) + 1 for x in extents), initial=0)
    memory = np.empty(total, UINT8).data

    def block(place: tuple[Extent, int]) -> _Block:
        (location, offset, size), start = place
        try:
            with paths[location].open("rb", buffering=0) as file:
                return _Block(read_into(file, offset, memory[start : start + size]))
        except OSError as error:
            raise _unreadable(location, error) from None

    return list(mapped(block, zip(extents, starts, strict=True), THREADS))


def _located(location: str, model: Path | None) -> tuple[Path, int]:
    """A file of external data, and its size."""
    if model is None:
        raise ModelError(f"the weights are in {location!r}: load the model by its path")
    outside = ModelError(f"the external data {location!r} are outside the model's folder")
    # On Windows, merely resolving a path may connect to a host that it names.
    if Path(location).anchor:
        raise outside
    try:
        path = (model.parent / location).resolve()
        # In Hugging Face's cache a model and its data are both links, into one other folder.
        inside = (
            path.is_relative_to(model.parent.resolve()) or path.parent == model.resolve().parent
        )
        if not inside:
            raise outside
        if not path.is_file():
            raise ModelError(f"the external data {location!r} are missing")
        return path, path.stat().st_size
    except (OSError, RuntimeError) as error:
        raise _unreadable(location, error) from None


def _unreadable(location: str, error: Exception) -> ModelError:
    return ModelError(f"cannot read the external data {location!r}: {error}")

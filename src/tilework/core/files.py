"""Reading and hashing large files quickly, and writing a file whole or not at all."""

import errno
import hashlib
import mmap
import os
import secrets
import shutil
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from tilework.core.errors import ModelError
from tilework.core.threads import mapped

_CHUNK_BYTES = 4 << 20
THREADS = min(os.cpu_count() or 1, 8)


def read_range(file: BinaryIO, offset: int, size: int) -> memoryview:
    """A private copy. Most of its cost is new memory, so it asks for huge pages, as NumPy does."""
    import numpy as np  # The command line starts without it.

    return read_into(file, offset, np.empty(size, np.uint8).data)


def read_into(file: BinaryIO, offset: int, data: memoryview) -> memoryview:
    """Fills `data`, and gives a view of it that cannot be written."""
    size = len(data)

    def fill(start: int) -> None:
        end = min(start + _CHUNK_BYTES, size)
        while start < end:
            if hasattr(os, "preadv"):
                count = os.preadv(file.fileno(), [data[start:end]], offset + start)
            else:
                file.seek(offset + start)
                count = file.readinto(data[start:end])  # type: ignore[attr-defined]
            if not count:
                raise OSError(errno.EIO, "it was cut short while being read")
            start += count

    list(mapped(fill, range(0, size, _CHUNK_BYTES), THREADS if hasattr(os, "preadv") else 1))
    return data.toreadonly()


class MappedFile:
    """Its `data` are no copy, so they cost no memory of their own, and can change."""

    def __init__(self, file: BinaryIO) -> None:
        """The file is not empty, and may be closed afterwards."""
        # Its path may come to mean another file.
        self._name, self._descriptor = file.name, os.dup(file.fileno())
        weakref.finalize(self, os.close, self._descriptor)
        self._modified = os.fstat(self._descriptor).st_mtime_ns
        self.data = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def check_unchanged(self) -> None:
        """Comes before the data are read, since a mapping beyond its file's end is a crash, and
        again before anything that follows from them is given or stored.
        """
        now = os.fstat(self._descriptor)
        if (now.st_mtime_ns, now.st_size) != (self._modified, len(self.data)):
            raise ModelError(f"{self._name} has changed since it was loaded")


def digest_of(data: memoryview) -> bytes:
    """The SHA-256 of those of its chunks, which threads can share."""
    chunks = [data[start : start + _CHUNK_BYTES] for start in range(0, len(data), _CHUNK_BYTES)]
    digests = mapped(lambda chunk: hashlib.sha256(chunk).digest(), chunks, THREADS)
    return hashlib.sha256(b"".join(digests)).digest()


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A new file that takes the place of `path`, or of what it links to, if the block succeeds.

    A pipe or a terminal has nothing to lose, and is written directly.
    """
    if path.is_fifo() or path.is_char_device():
        with path.open("wb") as stream:
            yield stream
        return
    target = Path(os.path.realpath(path))
    draft = target.with_name(f".tilework-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            with suppress(OSError):  # There may be no earlier file, and some disks have no modes.
                shutil.copymode(target, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except BaseException:
        with suppress(OSError):
            draft.unlink()
        raise

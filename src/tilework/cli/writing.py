"""Where a command may write: never over what it reads, and unasked only over Tilework's work."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

from tilework.cli.photos import is_photo
from tilework.core.cache import open_cache
from tilework.core.errors import InputError
from tilework.core.files import replacing

MARK = "Written by Tilework"

_SUFFIXES = {".npy", ".npz", ".onnx", ".tflite", ".json", ".csv", ".html", ".zip", ".gz"}


@dataclass(frozen=True)
class Destination:
    option: str
    path: Path
    force: bool
    #: Such as "a trace".
    kind: str
    #: Whether a file's content shows that this command wrote it.
    is_ours: Callable[[Path], bool]

    def check_suffix(self, content: str, *own: str) -> None:
        """Refuses a name that promises another format."""
        suffix = self.path.suffix.lower()
        if suffix not in own and (suffix in _SUFFIXES or is_photo(self.path)):
            raise InputError(f"{self} would hold {content}; end its name with {own[0]}")

    def check_spares(self, read: Iterable[Path | None]) -> None:
        if self.path.is_file() and any(
            path and path.exists() and self.path.samefile(path) for path in read
        ):
            raise InputError(f"{self} would overwrite a file that this command reads")
        if os.path.realpath(self.path) == os.path.realpath(open_cache().path):
            raise InputError(f"{self} is the cache itself; write to another file")

    def check_free(self) -> None:
        target = Path(os.path.realpath(self.path))
        if self.path.is_fifo() or self.path.is_char_device():
            return
        if not target.parent.is_dir():
            raise InputError(f"{self} cannot be written: there is no folder {target.parent}")
        exists = os.path.lexists(target)
        if exists and not target.is_file():
            raise InputError(f"{self} is not a file")
        if not os.access(target.parent, os.W_OK) or (exists and not os.access(target, os.W_OK)):
            raise InputError(f"{self} cannot be written: it or its folder is read-only")
        if exists and target.stat().st_size and not self.force and not self.is_ours(target):
            raise InputError(
                f"{self} would overwrite a file that is not {self.kind} from Tilework; "
                "give another name, or --force"
            )

    @contextmanager
    def opened(self) -> Iterator[BinaryIO]:
        with replacing(self.path) as file:
            yield file
            # Something else may have taken the name during a long run.
            self.check_free()

    def __str__(self) -> str:
        return f"{self.option} {self.path}"

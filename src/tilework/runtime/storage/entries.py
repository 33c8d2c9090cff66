"""The cache's entries for one model: named by all that shapes them, and sealed."""

import hashlib
import hmac
import logging
import math
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from tilework.core.cache import open_cache
from tilework.core.cache_format import PLAN, Key
from tilework.runtime.storage.encoding import Codec

_PACKAGE = Path(__file__).parents[2]
_SEAL_BYTES = 32

_log = logging.getLogger("tilework")


def _source_files() -> Iterator[str]:
    for folder, folders, names in os.walk(_PACKAGE):
        folders[:] = sorted(set(folders) - {"__pycache__"})
        yield from (folder + os.sep + x for x in sorted(names) if x.endswith((".py", ".jinja")))


def _file_digest(path: str) -> bytes:
    # Every start reads hundreds, and `pathlib` would double the time.
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123
        return hashlib.sha256(file.read()).digest() + os.fsencode(path.rpartition(os.sep)[2])


def code_digest() -> bytes | None:
    """Of Tilework's own source, unless that is not on the disk to be read."""
    try:
        parts = list(map(_file_digest, _source_files()))
    except OSError:
        return None
    return hashlib.sha256(b"".join(parts)).digest() if parts and __file__.endswith(".py") else None


#: Taken on import, because the files may later be those of another version than the one running.
CODE = code_digest()


@dataclass(frozen=True)
class Entries:
    """A seal is keyed by the content of the model's files, which the cache does not hold.

    So whoever has only the cache can neither alter an entry nor move it to another name.
    """

    codec: Codec
    secret: bytes
    identity: str = ""
    driver_version: str = ""

    def under(self, *facts: Any) -> "Entries":
        """Those that also depend on these."""
        return replace(self, secret=self._signed(b"under", self.codec.spelled(facts)))

    def name(self, *facts: Any) -> str:
        return self._signed(b"name", self.codec.spelled(facts)).hex()[:32]

    def names(self, prefix: str) -> list[str]:
        return open_cache().names(self._key(prefix))

    def get(self, name: str, kind: type) -> Any:
        """Gives `None` for an entry that is missing or unsound. Storing it again replaces that."""
        if (value := open_cache().plan(self._key(name))) is None:
            return None
        seal, data = value[:_SEAL_BYTES], value[_SEAL_BYTES:]
        try:
            if hmac.compare_digest(seal, self._signed(name.encode(), data)):
                item = self.codec.decode(data)
                return item if type(item) is kind else None
        except Exception as error:
            _log.debug("a stored plan cannot be read: %r", error)
        return None

    def sealed(self, items: Mapping[str, Any]) -> dict[Key, bytes]:
        """For the cache to store."""
        encoded = {name: self.codec.encode(item) for name, item in items.items()}
        return {self._key(x): self._signed(x.encode(), data) + data for x, data in encoded.items()}

    def _key(self, name: str) -> Key:
        return Key(PLAN, self.identity, self.driver_version, name)

    def _signed(self, purpose: bytes, data: bytes) -> bytes:
        return hmac.digest(self.secret, purpose + b"\0" + data, "sha256")


class Storage(NamedTuple):
    """Where a model's plans are kept."""

    entries: Entries
    #: A call with more inputs has met variables, whose order depends on the calls before it.
    inputs: float = math.inf
    #: Gives the model's other entries that the cache lacks, which go along with its plans.
    missing: Callable[[], Mapping[Key, bytes]] = dict
    #: Raises an error if the files are no longer those that `entries` is named after.
    check: Callable[[], None] = lambda: None


def own_storage(name: str) -> Storage | None:
    """For one of Tilework's own functions, which follows from its source alone."""
    return Storage(Entries(Codec(), CODE).under(name)) if CODE else None

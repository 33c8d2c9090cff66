"""The store of tuned choices, probed facts and compiled binaries: one checksummed SQLite file.

The cache only ever saves time, so a run never fails because of it. What cannot be written lasts
for the process, and what cannot be read is done without.
"""

import hashlib
import logging
import os
import sqlite3
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import platformdirs

from tilework.core.errors import InputError

FORMAT = 1
FILE_NAME = "cache.sqlite"
CHOICE, FACT, BINARY = "choice", "fact", "binary"
#: Python code, so it is never exported, imported or read from an export.
TEMPLATE = "template"

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    kind TEXT, identity TEXT, driver_version TEXT, name TEXT, value BLOB, checksum BLOB,
    PRIMARY KEY (kind, identity, driver_version, name)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
_EXPORT_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_SHARED = f"entries WHERE kind != '{TEMPLATE}'"
_LOCK_TIMEOUT_SECONDS = 10
# These say something about the disk or about other processes. Any other failure is damage.
_CIRCUMSTANCES = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_FULL,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_LOCKED,
    sqlite3.SQLITE_PERM,
    sqlite3.SQLITE_READONLY,
}
# SQLite quotes a damaged schema in its message, which then may not decode.
_FAILURES = (sqlite3.Error, UnicodeDecodeError)

T = TypeVar("T")


class Key(NamedTuple):
    kind: str
    identity: str
    #: Empty for a choice, which outlives the driver that it was tuned on.
    driver_version: str
    name: str


class Holding(NamedTuple):
    """How much of one kind the cache holds for one device."""

    identity: str
    kind: str
    entries: int
    nbytes: int


class _NewerFormatError(Exception):
    """The file belongs to a later Tilework."""


class Cache:
    """The cache in a folder; or an exported file, which is only ever read."""

    def __init__(self, location: Path) -> None:
        is_missing = location.suffix in _EXPORT_SUFFIXES and not os.access(location, os.F_OK)
        if is_missing:
            # Unlike a warning, a log record never becomes an error.
            logging.getLogger("tilework").warning(
                "the exported cache %s is missing: nothing tuned or compiled is kept", location
            )
        self._exported = is_missing or os.path.isfile(location)  # noqa: PTH113 - is_file may raise
        self.path = location if self._exported else location / FILE_NAME
        #: Every entry that this process has found or stored: what its models need.
        self.used: set[Key] = set()
        #: The binaries that this process had to compile.
        self.compiled: set[Key] = set()
        self._texts: dict[Key, str] = {}
        self._lock = threading.RLock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        # A stopped process may hold its lock for good, and a model looks up hundreds of entries.
        self._waits = True

    def choice(self, identity: str, key: str) -> str | None:
        return self._text(Key(CHOICE, identity, "", key))

    def store_choice(self, identity: str, key: str, value: str) -> None:
        self._store_text(Key(CHOICE, identity, "", key), value)

    def fact(self, identity: str, driver_version: str, name: str) -> str | None:
        return self._text(Key(FACT, identity, driver_version, name))

    def store_fact(self, identity: str, driver_version: str, name: str, value: str) -> None:
        self._store_text(Key(FACT, identity, driver_version, name), value)

    def binary(self, identity: str, driver_version: str, source: str) -> bytes | None:
        return self._value(Key(BINARY, identity, driver_version, _digest(source)))

    def store_binaries(
        self, identity: str, driver_version: str, by_source: Mapping[str, bytes]
    ) -> None:
        """An empty one stands for a kernel that was compiled and gave no binary."""
        keys = [Key(BINARY, identity, driver_version, _digest(source)) for source in by_source]
        self.compiled.update(keys)
        self._store({key: x for key, x in zip(keys, by_source.values(), strict=True) if x})

    def template(self, name: str) -> bytes | None:
        key = Key(TEMPLATE, "", "", name)
        return None if self._exported else self._attempt(lambda db: _read(db, key))

    def store_template(self, name: str, code: bytes) -> None:
        self._attempt(lambda db: _write(db, {Key(TEMPLATE, "", "", name): code}))

    def holdings(self) -> list[Holding]:
        query = f"SELECT identity, kind, count(*), sum(length(value)) FROM {_SHARED} GROUP BY 1, 2"
        return self._attempt(lambda db: [Holding(*row) for row in db.execute(query)]) or []

    def clear(self) -> None:
        self._texts.clear()
        if not self._attempt(lambda db: db.executescript("DELETE FROM entries; VACUUM;")):
            raise InputError(f"the cache at {self.path} cannot be written")

    def export(self, path: Path, keys: Iterable[Key] | None = None) -> int:
        """Writes some entries, or all, to a file that is itself a cache. Gives their number."""
        with suppress(OSError):
            if path.samefile(self.path):
                raise InputError(f"{path} is the cache itself; export to another file")
        if keys is None:
            entries = self._attempt(_read_all) or {}
        else:
            entries = {key: value for key in sorted(keys) if (value := self._value(key))}
        with closing(sqlite3.connect(":memory:")) as db:
            db.executescript(_SCHEMA)
            _write(db, entries)
            path.write_bytes(db.serialize())
        return len(entries)

    def merge(self, path: Path) -> int:
        """Adds the entries of an exported file, all or none. Gives their number."""
        try:
            with closing(_connect(path, "ro")) as db:
                entries = _read_all(db)
        except _NewerFormatError:
            raise InputError(f"{path} was exported by a newer Tilework") from None
        except _FAILURES as error:
            raise InputError(f"{path} is damaged, or is not an exported cache: {error}") from None
        self._texts.clear()
        if not self._attempt(lambda db: _write(db, entries)):
            raise InputError(f"the cache at {self.path} cannot be written")
        return len(entries)

    def _text(self, key: Key) -> str | None:
        if key not in self._texts and (value := self._value(key)) is not None:
            self._texts.setdefault(key, value.decode())
        return self._texts.get(key)

    def _store_text(self, key: Key, text: str) -> None:
        self._texts[key] = text
        self._store({key: text.encode()})

    def _value(self, key: Key) -> bytes | None:
        value = self._attempt(lambda db: _read(db, key))
        if value is not None:
            self.used.add(key)
        return value

    def _store(self, entries: Mapping[Key, bytes]) -> None:
        if entries:
            self.used.update(entries)
            self._attempt(lambda db: _write(db, entries))

    def _attempt(self, action: Callable[[sqlite3.Connection], T]) -> T | None:
        """Runs an action on the file, and once more on a new file if that one was damaged."""
        with self._lock:
            for _ in range(2):
                try:
                    result = action(db := self._open())
                    if not self._waits and db.total_changes:
                        self._waits = True
                        self._close()
                    return result
                except (OSError, _NewerFormatError):
                    break
                except _FAILURES as error:
                    self._close()
                    code = getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)
                    self._waits &= code & 0xFF != sqlite3.SQLITE_BUSY
                    if code & 0xFF not in _CIRCUMSTANCES:
                        self._set_aside()
                    elif code != sqlite3.SQLITE_READONLY_DBMOVED:
                        break
        return None

    def _open(self) -> sqlite3.Connection:
        if self._connection is None:
            if not self._exported:
                self.path.parent.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):
                self._inode = self.path.stat().st_ino
            self._connection = _connect(self.path, "ro" if self._exported else "rwc", self._waits)
            self._inode = self.path.stat().st_ino
        return self._connection

    def _close(self) -> None:
        if self._connection is not None:
            self._connection.close()
            self._connection = None

    def _set_aside(self) -> None:
        with suppress(OSError):
            # Another process may have got there first, and started a sound file.
            if not self._exported and self.path.stat().st_ino == self._inode:
                self.path.rename(self.path.with_name(f"{FILE_NAME}.damaged-{time.time_ns()}"))


def _connect(path: Path, mode: str, waits: bool = True) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    timeout = _LOCK_TIMEOUT_SECONDS if waits else 0
    db = sqlite3.connect(uri, uri=True, timeout=timeout, check_same_thread=False)
    try:
        (version,) = db.execute("PRAGMA user_version").fetchone()
        if version > FORMAT:
            raise _NewerFormatError
        if version < FORMAT and mode != "ro":
            db.executescript(_SCHEMA)
    except BaseException:
        db.close()
        raise
    return db


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def _checksum(key: Key, value: bytes) -> bytes:
    return hashlib.sha256("\0".join((*key, "")).encode() + value).digest()


def _checked(key: Key, value: object, checksum: object) -> bytes:
    sound_key = all(isinstance(part, str) for part in key)
    if not (sound_key and isinstance(value, bytes) and checksum == _checksum(key, value)):
        raise sqlite3.DatabaseError("an entry does not match its checksum")
    return value


def _read(db: sqlite3.Connection, key: Key) -> bytes | None:
    where = "kind = ? AND identity = ? AND driver_version = ? AND name = ?"
    rows = db.execute(f"SELECT value, checksum FROM entries WHERE {where}", key).fetchall()
    return _checked(key, *rows[0]) if rows else None


def _read_all(db: sqlite3.Connection) -> dict[Key, bytes]:
    rows = db.execute(
        f"SELECT kind, identity, driver_version, name, value, checksum FROM {_SHARED}"
    )
    return {Key(*key): _checked(Key(*key), value, checksum) for *key, value, checksum in rows}


def _write(db: sqlite3.Connection, entries: Mapping[Key, bytes]) -> bool:
    """Stores entries in one transaction, and drops what other versions of their drivers left."""
    drivers = {(key.identity, key.driver_version) for key in entries if key.kind != CHOICE}
    with db:
        db.executemany(
            "DELETE FROM entries WHERE kind IN (?, ?) AND identity = ? AND driver_version != ?",
            [(FACT, BINARY, *driver) for driver in drivers],
        )
        db.executemany(
            "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)",
            [(*key, value, _checksum(key, value)) for key, value in entries.items()],
        )
    return True


_caches: dict[tuple[int, Path], Cache] = {}


def is_cache(path: Path) -> bool:
    """Whether a file is a cache that this version reads, rather than some other database."""
    try:
        with closing(_connect(path, "ro")) as db:
            db.execute("SELECT kind, identity, driver_version, checksum FROM entries LIMIT 1")
            return bool(db.execute("PRAGMA user_version").fetchone()[0] <= FORMAT)
    except (*_FAILURES, _NewerFormatError):
        return False


def open_cache() -> Cache:
    """The cache at `TILEWORK_CACHE_DIR`, else in the user's cache folder."""
    location = os.environ.get("TILEWORK_CACHE_DIR") or platformdirs.user_cache_dir("tilework")
    # A connection must not cross a fork, so each process has its own.
    key = (os.getpid(), Path(location).absolute())
    return _caches.get(key) or _caches.setdefault(key, Cache(key[1]))

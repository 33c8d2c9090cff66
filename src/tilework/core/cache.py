"""The store of tuned choices, probed facts, plans and binaries: one checksummed SQLite file.

The cache only ever saves time, so a run never fails because of it. What cannot be written lasts
for the process, and what cannot be read is done without. Each call tries the file again, and each
cause of trouble is logged once.
"""

import hashlib
import logging
import math
import os
import re
import sqlite3
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing, suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import platformdirs

from tilework.core.cache_format import (
    BINARY,
    CHOICE,
    FACT,
    FAILURES,
    FORMAT,
    MAX_BINARY_BYTES,
    PLAN,
    TEMPLATE,
    Key,
    NewerFormatError,
    check_format,
    checked,
    evict,
    evict_plans,
    has_only_entries,
    insert,
    renew,
    salvaged_choices,
    serialized,
)
from tilework.core.errors import InputError
from tilework.core.files import replacing
from tilework.core.threads import Lock

FILE_NAME = "cache.sqlite"

_EXPORT_SUFFIXES = (".sqlite", ".sqlite3", ".db")
_SHARED = f"entries WHERE kind != '{TEMPLATE}'"
_LOCK_TIMEOUT_SECONDS = 10
# A use is written down only once this share of the limit is newer, so most starts write nothing.
_RECENT_SHARE = 8
_READ_ONLY = "is read-only"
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

T = TypeVar("T")


class Holding(NamedTuple):
    """How much of one kind the cache holds for one device."""

    identity: str
    kind: str
    entries: int
    nbytes: int


class _UnusableError(Exception):
    """Says what the file is, such as "is missing"."""


class Cache:
    """The cache in a folder; or an exported file, which is only ever read."""

    def __init__(self, location: Path) -> None:
        is_missing = location.suffix in _EXPORT_SUFFIXES and not os.access(location, os.F_OK)
        self._exported = is_missing or os.path.isfile(location)  # noqa: PTH113 - is_file may raise
        self.path = location if self._exported else location / FILE_NAME
        #: Every entry that this process has found or stored: what its models need.
        self.used: set[Key] = set()
        #: The binaries that this process had to compile.
        self.compiled: set[Key] = set()
        self._texts: dict[Key, str] = {}
        # Tuning is slow, so a choice that could not be stored goes along with the next write.
        self._unsaved: dict[Key, bytes] = {}
        self._reported: set[str] = set()
        self._lock = Lock()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        # A stopped process may hold its lock for good, and a model looks up hundreds of entries.
        self._waits = True

    def choice(self, identity: str, key: str) -> str | None:
        return self._text(Key(CHOICE, identity, "", key))

    def has_choices(self, identity: str) -> bool:
        return self._has_any(CHOICE, identity, "")

    def has_binaries(self, identity: str, driver_version: str) -> bool:
        return self._has_any(BINARY, identity, driver_version)

    def store_choice(self, identity: str, key: str, value: str) -> None:
        self._store_text(Key(CHOICE, identity, "", key), value)

    def fact(self, identity: str, driver_version: str, name: str) -> str | None:
        return self._text(Key(FACT, identity, driver_version, name))

    def store_fact(self, identity: str, driver_version: str, name: str, value: str) -> None:
        self._store_text(Key(FACT, identity, driver_version, name), value)

    def binary(self, identity: str, driver_version: str, source: str) -> bytes | None:
        return self._value(Key(BINARY, identity, driver_version, _digest(source)))

    def note_use(self, identity: str, driver_version: str, sources: Iterable[str]) -> None:
        """Their binaries will be the last to be dropped."""
        keys = [Key(BINARY, identity, driver_version, _digest(source)) for source in sources]
        if keys and not self._exported:
            self._attempt(lambda db: renew(db, keys, self._binary_limit() // _RECENT_SHARE))

    def store_binaries(
        self, identity: str, driver_version: str, by_source: Mapping[str, bytes]
    ) -> None:
        """An empty one stands for a kernel that was compiled and gave no binary."""
        keys = [Key(BINARY, identity, driver_version, _digest(source)) for source in by_source]
        self.compiled.update(keys)
        self._store({key: x for key, x in zip(keys, by_source.values(), strict=True) if x})

    def plan(self, key: Key) -> bytes | None:
        return self._value(key)

    def names(self, prefix: Key) -> list[str]:
        """Those that start with this key's, and otherwise have the same key."""
        where = "kind = ? AND identity = ? AND driver_version = ? AND name BETWEEN ? AND ?"
        query, bounds = f"SELECT name FROM entries WHERE {where}", (*prefix, f"{prefix.name}~")
        return [x for (x,) in self._attempt(lambda db: db.execute(query, bounds).fetchall()) or []]

    def store_plans(self, entries: Mapping[Key, bytes]) -> None:
        self._store(entries)

    def template(self, name: str) -> bytes | None:
        key = Key(TEMPLATE, "", "", name)
        return None if self._exported else self._attempt(lambda db: _read(db, key))

    def store_template(self, name: str, code: bytes) -> None:
        self._attempt(lambda db: self._save(db, {Key(TEMPLATE, "", "", name): code}))

    def holdings(self) -> list[Holding]:
        query = f"SELECT identity, kind, count(*), sum(length(value)) FROM {_SHARED} GROUP BY 1, 2"
        return [
            Holding(*row) for row in self._attempt(lambda db: db.execute(query).fetchall()) or []
        ]

    def flush(self) -> None:
        """Raises unless the file can be written, and holds every choice of this process."""
        self._insist(self._flush)

    def clear(self) -> None:
        self._texts, self._unsaved = {}, {}
        self._insist(lambda db: db.executescript("DELETE FROM entries; VACUUM;"))

    def export(self, path: Path, keys: Iterable[Key] | None = None) -> int:
        """Writes some entries, or all, to a file that is itself a cache. Gives their number."""
        with suppress(OSError):
            if path.samefile(self.path):
                raise InputError(f"{path} is the cache itself; export to another file")
        wanted = None if keys is None else sorted(keys)
        entries = self._insist(lambda db: _read_many(db, wanted), "read")
        with replacing(path) as file:
            file.write(serialized(entries))
        return len(entries)

    def merge(self, path: Path) -> int:
        """Adds the entries of an exported file, all or none. Gives their number."""
        try:
            with closing(_connect(path, "ro")) as db:
                check_format(db, may_write=False)
                entries = _read_many(db, None)
        except NewerFormatError:
            raise InputError(f"{path} was exported by a newer Tilework") from None
        except FAILURES as error:
            raise InputError(f"{path} is damaged, or is not an exported cache: {error}") from None
        self._texts = {}
        self._insist(lambda db: self._save(db, entries))
        return len(entries)

    def _has_any(self, *start: str) -> bool:
        query = "SELECT 1 FROM entries WHERE (kind, identity, driver_version) = (?, ?, ?) LIMIT 1"
        return bool(self._attempt(lambda db: db.execute(query, start).fetchone()))

    def _text(self, key: Key) -> str | None:
        texts = self._texts
        if key not in texts and (value := self._value(key)) is not None:
            texts.setdefault(key, value.decode())
        return texts.get(key)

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
            self._attempt(lambda db: self._save(db, entries), entries)

    def _save(self, db: sqlite3.Connection, entries: Mapping[Key, bytes]) -> None:
        _write(db, {**self._unsaved, **entries}, self._binary_limit())
        self._unsaved = {}

    def _binary_limit(self) -> int:
        if wanted := os.environ.get("TILEWORK_CACHE_MB"):
            with suppress(ValueError):
                if 0 <= (nbytes := float(wanted) * 2**20) < math.inf:
                    return int(nbytes)
            self._report(f"keeps its usual size, as TILEWORK_CACHE_MB={wanted!r} is not a size")
        return MAX_BINARY_BYTES

    def _flush(self, db: sqlite3.Connection) -> None:
        self._save(db, {})
        # With nothing to store, only a write shows that there could be one.
        db.execute(f"PRAGMA user_version = {FORMAT}")

    def _attempt(
        self, action: Callable[[sqlite3.Connection], T], at_stake: Mapping[Key, bytes] = {}
    ) -> T | None:
        """For a run, which goes on without the file."""

        def attempt() -> T | None:
            choices = {key: value for key, value in at_stake.items() if key.kind == CHOICE}
            self._unsaved |= choices
            try:
                return self._run(action)
            except _UnusableError as error:
                # A cache is made read-only on purpose, and then only tuning is a loss.
                if choices or str(error) != _READ_ONLY:
                    self._report(f"{error}: what is tuned or compiled is not kept")
                return None

        return self._lock.holding(attempt)

    def _insist(self, action: Callable[[sqlite3.Connection], T], use: str = "written") -> T:
        """For a command whose whole purpose is the file."""
        try:
            return self._lock.holding(lambda: self._run(action))
        except _UnusableError as error:
            raise InputError(f"the cache at {self.path} {error}, and cannot be {use}") from None

    def _run(self, action: Callable[[sqlite3.Connection], T]) -> T:
        """Runs an action on the file, and once more if that was damaged or has been replaced."""
        try:
            try:
                return self._connected(action)
            except FAILURES as error:
                if self._is_damage(error):
                    self._replace_damaged()
                elif _code_of(error) != sqlite3.SQLITE_READONLY_DBMOVED:
                    raise
            return self._connected(action)
        except (OSError, NewerFormatError, *FAILURES) as error:
            self._waits &= _code_of(error) & 0xFF != sqlite3.SQLITE_BUSY
            raise _UnusableError(self._trouble(error)) from None

    def _connected(self, action: Callable[[sqlite3.Connection], T]) -> T:
        """A connection is kept only after a success, so none is ever found in a transaction."""
        db, self._connection = self._connection, None
        try:
            if db is None:
                db = self._open()
                check_format(db, may_write=not self._exported)
            result = action(db)
        except BaseException:
            if db is not None:
                # A traceback may keep a cursor alive, and then closing alone would not unlock.
                with suppress(*FAILURES):
                    db.rollback()
                db.close()
            raise
        if not self._waits and db.total_changes:
            self._waits = True
            db.close()
        else:
            self._connection = db
        return result

    def _open(self) -> sqlite3.Connection:
        if not self._exported:
            self.path.parent.mkdir(parents=True, exist_ok=True)
        db = _connect(self.path, "ro" if self._exported else "rwc", self._waits)
        self._inode = self.path.stat().st_ino
        return db

    def _is_damage(self, error: Exception) -> bool:
        """Whether the fault is in the content of a file that is ours to replace."""
        if self._exported:
            return False
        if _code_of(error) == sqlite3.SQLITE_READONLY:
            # One byte of SQLite's header can forbid writing.
            return os.access(self.path, os.W_OK) and os.access(self.path.parent, os.W_OK)
        return _code_of(error) & 0xFF not in _CIRCUMSTANCES

    def _replace_damaged(self) -> None:
        # Another process may have got there first, and started a sound file.
        if self.path.stat().st_ino != self._inode:
            return
        aside = self.path.with_name(f"{FILE_NAME}.damaged-{time.time_ns()}")
        try:
            with replacing(self.path) as new, replacing(aside) as old:
                old.write(damaged := self.path.read_bytes())
                new.write(serialized(choices := salvaged_choices(damaged)))
        except PermissionError:
            # Windows replaces no file that another process has open, and each try would add a copy.
            aside.unlink(missing_ok=True)
            raise
        self._report(f"was damaged, and starts anew with the {len(choices)} tuned choices left")

    def _trouble(self, error: Exception) -> str:
        code = _code_of(error) & 0xFF
        if isinstance(error, NewerFormatError):
            return "is from a newer Tilework (give this one another TILEWORK_CACHE_DIR)"
        if self._exported and not os.access(self.path, os.F_OK):
            return "is missing"
        if isinstance(error, OSError):
            return f"is out of reach ({error.strerror})"
        if code == sqlite3.SQLITE_READONLY:
            return _READ_ONLY
        return f"is {'out of reach' if code in _CIRCUMSTANCES else 'damaged'} ({error})"

    def _report(self, trouble: str) -> None:
        if trouble not in self._reported:
            self._reported.add(trouble)
            # Unlike a warning, a log record never becomes an error.
            logging.getLogger("tilework").warning("Tilework's cache at %s %s", self.path, trouble)


def _code_of(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", sqlite3.SQLITE_CORRUPT)


def _connect(path: Path, mode: str, waits: bool = True) -> sqlite3.Connection:
    # SQLite takes a network share's host only as a part of the path.
    uri = re.sub("^file://(?!/)", "file:////", f"{path.absolute().as_uri()}?mode={mode}")
    timeout = _LOCK_TIMEOUT_SECONDS if waits else 0
    return sqlite3.connect(uri, uri=True, timeout=timeout, check_same_thread=False)


def _digest(source: str) -> str:
    return hashlib.sha256(source.encode()).hexdigest()


def _read(db: sqlite3.Connection, key: Key) -> bytes | None:
    where = "kind = ? AND identity = ? AND driver_version = ? AND name = ?"
    rows = db.execute(f"SELECT value, checksum FROM entries WHERE {where}", key).fetchall()
    return checked(key, *rows[0]) if rows else None


def _read_many(db: sqlite3.Connection, keys: Iterable[Key] | None) -> dict[Key, bytes]:
    """Those of the keys that have an entry, or with no keys, all that may be shared."""
    if keys is not None:
        return {key: value for key in keys if (value := _read(db, key))}
    rows = db.execute(f"SELECT * FROM {_SHARED}").fetchall()
    return {Key(*key): checked(Key(*key), value, checksum) for *key, value, checksum in rows}


def _write(db: sqlite3.Connection, entries: Mapping[Key, bytes], binary_limit: int) -> None:
    """Stores entries in one transaction, and drops what other versions of their drivers left."""
    drivers = {(key.identity, key.driver_version) for key in entries if key.kind != CHOICE}
    with db:
        db.executemany(
            "DELETE FROM entries WHERE kind IN (?, ?, ?) AND identity = ? AND driver_version != ?",
            [(FACT, BINARY, PLAN, *driver) for driver in drivers],
        )
        insert(db, entries)
        if any(key.kind == PLAN for key in entries):
            evict_plans(db)
        if has_binaries := any(key.kind == BINARY for key in entries):
            evict(db, BINARY, binary_limit)
    if has_binaries:
        _shrink(db)


def _shrink(db: sqlite3.Connection) -> None:
    """SQLite reuses free pages, so a file is rewritten only when most of it is free."""
    free, pages = (db.execute(f"PRAGMA {x}_count").fetchall()[0][0] for x in ("freelist", "page"))
    if 2 * free > pages:
        with suppress(sqlite3.OperationalError):
            db.execute("VACUUM")


_caches: dict[tuple[int, Path], Cache] = {}


def is_cache(path: Path) -> bool:
    """Whether a file is a cache that this version reads, with nothing else in it."""
    try:
        with closing(_connect(path, "ro")) as db:
            check_format(db, may_write=False)
            return has_only_entries(db)
    except (*FAILURES, NewerFormatError):
        return False


def open_cache() -> Cache:
    """The cache at `TILEWORK_CACHE_DIR`, else in the user's cache folder."""
    location = os.environ.get("TILEWORK_CACHE_DIR") or platformdirs.user_cache_dir("tilework")
    # A connection must not cross a fork, so each process has its own.
    key = (os.getpid(), Path(location).absolute())
    return _caches.get(key) or _caches.setdefault(key, Cache(key[1]))

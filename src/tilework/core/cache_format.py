"""The layout of a cache file: telling it from a newer one, and reading what is left of one."""

import hashlib
import sqlite3
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from itertools import accumulate
from typing import NamedTuple

#: A later format takes a number below `_FORMAT_LIMIT`. If that number is one bit away from an
#: earlier format's, its tables must differ too, or the earlier Tilework takes it for damage.
FORMAT = 1
_FORMAT_LIMIT = 1 << 16

CHOICE, FACT, BINARY, PLAN = "choice", "fact", "binary", "plan"
#: Beyond either of these, the plans that were stored first make room.
MAX_PLAN_BYTES, MAX_PLAN_ENTRIES = 256 << 20, 4096
#: Beyond this, the binaries that were used longest ago make room. `TILEWORK_CACHE_MB` changes it.
MAX_BINARY_BYTES = 512 << 20
#: Python code, so it is never exported, imported or read from an export.
TEMPLATE = "template"

# SQLite quotes a damaged schema in its message, which then may not decode.
FAILURES = (sqlite3.Error, UnicodeDecodeError)

_SCHEMA = f"""
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS entries (
    kind TEXT, identity TEXT, driver_version TEXT, name TEXT, value BLOB, checksum BLOB,
    PRIMARY KEY (kind, identity, driver_version, name)
);
PRAGMA user_version = {FORMAT};
COMMIT;
"""
#: Each column's table, name, type and place in the primary key.
_COLUMNS = {
    ("entries", "kind", "TEXT", 1),
    ("entries", "identity", "TEXT", 2),
    ("entries", "driver_version", "TEXT", 3),
    ("entries", "name", "TEXT", 4),
    ("entries", "value", "BLOB", 0),
    ("entries", "checksum", "BLOB", 0),
}
# In SQLite's header. With 0 there, it goes by the size of the file.
_PAGE_COUNT = slice(28, 32)
# A damaged header may not tell which it is. The usual one comes first.
_PAGE_SIZES = (4096, 512, 1024, 2048, 8192, 16384, 32768, 65536)


class Key(NamedTuple):
    kind: str
    identity: str
    #: Empty for a choice, which outlives the driver that it was tuned on.
    driver_version: str
    name: str


class NewerFormatError(Exception):
    """The file belongs to a later Tilework."""


def check_format(db: sqlite3.Connection, may_write: bool) -> None:
    """Raises unless the file has this format. Sets up a new one, and mends a damaged version."""
    (version,) = db.execute("PRAGMA user_version").fetchone()
    is_familiar = has_only_entries(db)
    looks_damaged = version >= _FORMAT_LIMIT or (version ^ FORMAT).bit_count() == 1
    if version > FORMAT and not (is_familiar and looks_damaged):
        raise NewerFormatError
    if version != FORMAT and may_write:
        try:
            db.executescript(_SCHEMA)
        except sqlite3.OperationalError:
            db.rollback()
            # Entries have checksums, so they can be read under a version that cannot be mended.
            if not is_familiar:
                raise
    if not is_familiar and not _columns(db) >= _COLUMNS:
        raise sqlite3.DatabaseError("it has no table of entries")


def has_only_entries(db: sqlite3.Connection) -> bool:
    return _columns(db) == _COLUMNS


def checked(key: Key, value: object, checksum: object) -> bytes:
    sound_key = all(isinstance(part, str) for part in key)
    if not (sound_key and isinstance(value, bytes) and checksum == _checksum(key, value)):
        raise sqlite3.DatabaseError("an entry does not match its checksum")
    return value


def insert(db: sqlite3.Connection, entries: Mapping[Key, bytes]) -> None:
    db.executemany(
        "INSERT OR REPLACE INTO entries VALUES (?, ?, ?, ?, ?, ?)",
        [(*key, value, _checksum(key, value)) for key, value in entries.items()],
    )


def evict_plans(db: sqlite3.Connection) -> None:
    evict(db, PLAN, MAX_PLAN_BYTES, MAX_PLAN_ENTRIES)


def evict(db: sqlite3.Connection, kind: str, nbytes: int, count: int | None = None) -> None:
    rows = _beyond(db, kind, nbytes, count)
    db.executemany("DELETE FROM entries WHERE rowid = ?", [(row,) for row in rows])


def renew(db: sqlite3.Connection, keys: Iterable[Key], nbytes: int) -> None:
    """Makes these binaries the newest, unless they are among the newest `nbytes` already.

    The rows' numbers are their order of use, so the format needs no column for it.
    """
    where = "kind = ? AND identity = ? AND driver_version = ? AND name = ?"
    query = f"SELECT rowid FROM entries WHERE {where}"
    rows = [row for key in keys for (row,) in db.execute(query, key).fetchall()]
    newest_old = _first_beyond(db, BINARY, nbytes, min(rows)) if rows else None
    if newest_old is not None:
        with db:
            update = (
                "UPDATE entries SET rowid = (SELECT max(rowid) FROM entries) + 1 WHERE rowid = ?"
            )
            db.executemany(update, [(row,) for row in rows if row <= newest_old])


def _first_beyond(db: sqlite3.Connection, kind: str, nbytes: int, oldest: int) -> int | None:
    """The newest row that `_beyond` would give. It reads no row before that, or before `oldest`."""
    # The plus keeps SQLite from using the index of kinds, which is in another order.
    where = "+kind = ? AND rowid >= ? ORDER BY rowid DESC"
    query = f"SELECT rowid, coalesce(length(value), 0) FROM entries WHERE {where}"
    with closing(db.execute(query, (kind, oldest))) as newest_first:
        for row, size in newest_first:
            if (nbytes := nbytes - size) < 0:
                return int(row)
    return None


def _beyond(db: sqlite3.Connection, kind: str, nbytes: int, count: int | None = None) -> list[int]:
    """The rows of a kind that are left once the newest have filled these limits."""
    query = "SELECT rowid, coalesce(length(value), 0) FROM entries WHERE kind = ?"
    newest_first = sorted(db.execute(query, (kind,)).fetchall(), reverse=True)
    totals = accumulate(size for _, size in newest_first[:count])
    return [row for row, _ in newest_first[sum(total <= nbytes for total in totals) :]]


def serialized(entries: Mapping[Key, bytes], page_size: int = 4096) -> bytes:
    """The content of a file that holds these entries."""
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(f"PRAGMA page_size = {page_size}; {_SCHEMA}")
        insert(db, entries)
        db.commit()
        return db.serialize()


def salvaged_choices(damaged: bytes) -> dict[Key, bytes]:
    """The tuned choices that still match their checksums. All else can be made again."""
    for page_size in _PAGE_SIZES:
        # The first page holds only the header and the schema, so a new file's can stand in for it.
        content = bytearray(damaged)
        content[:page_size] = serialized({}, page_size)[:page_size]
        content[_PAGE_COUNT] = bytes(4)
        if rows := _sound_rows(content):
            return {key: value for key, value in rows.items() if key.kind == CHOICE}
    return {}


def _sound_rows(content: bytearray) -> dict[Key, bytes]:
    found: dict[Key, bytes] = {}
    with closing(sqlite3.connect(":memory:")) as db:
        db.deserialize(content)
        db.text_factory = lambda text: text.decode(errors="replace")
        # A damaged page ends a scan, so there is one from each end.
        for order in ("ASC", "DESC"):
            query = f"SELECT * FROM entries NOT INDEXED ORDER BY rowid {order}"
            with suppress(*FAILURES):
                for *key, value, checksum in db.execute(query):
                    with suppress(sqlite3.DatabaseError):
                        found[Key(*key)] = checked(Key(*key), value, checksum)
    return found


def _columns(db: sqlite3.Connection) -> set[tuple[str, str, str, int]]:
    query = """SELECT t.name, c.name, c.type, c.pk
        FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"""
    return set(db.execute(query).fetchall())


def _checksum(key: Key, value: bytes) -> bytes:
    return hashlib.sha256("\0".join((*key, "")).encode() + value).digest()

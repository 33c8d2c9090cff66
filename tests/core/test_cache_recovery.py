"""Nothing turns the cache off for good, or without a word."""

import os
import resource
import signal
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from itertools import count
from pathlib import Path

import pytest

from tilework.core.cache import FILE_NAME, FORMAT, Cache, is_cache
from tilework.core.errors import InputError

FORMAT_1 = (Path(__file__).parent / "samples" / "format-1.sqlite").read_bytes()
TUNED = '{"rows": 6}'
PAGE = 4096
slow = pytest.mark.slow


def folder_with(content, folder, script=""):
    folder.mkdir(exist_ok=True)
    (folder / FILE_NAME).write_bytes(content)
    if script:
        with closing(sqlite3.connect(folder / FILE_NAME)) as db:
            db.executescript(script)
    return folder


def flipped(content, at, bit):
    return content[:at] + bytes([content[at] ^ 1 << bit]) + content[at + 1 :]


def assert_caches(folder):
    Cache(folder).store_binaries("board", "1.0", {"new": b"code"})
    assert Cache(folder).binary("board", "1.0", "new") == b"code"


@pytest.mark.parametrize("bits", [[1], pytest.param(range(8), marks=slow)], ids=str)
def test_no_flipped_bit_of_the_header_costs_the_cache_or_a_choice(tmp_path, bits):
    for at in range(100):
        for bit in bits:
            folder = folder_with(flipped(FORMAT_1, at, bit), tmp_path / f"{at}.{bit}")
            assert_caches(folder)
            assert Cache(folder).choice("board", "gemm") == TUNED, (at, bit)


@pytest.mark.parametrize("version", [0, -1, -(2**31), 3, 129, 257, 2**30 + 1, 0x12345678])
def test_a_damaged_version_is_mended_and_nothing_is_lost(tmp_path, caplog, version):
    path = folder_with(FORMAT_1, tmp_path, f"PRAGMA user_version = {version}") / FILE_NAME
    assert Cache(path).choice("board", "gemm") == TUNED, "an export is read as it is"
    assert is_cache(path)
    assert Cache(tmp_path).binary("board", "1.0", "source")
    with closing(sqlite3.connect(path)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (FORMAT,)
    assert (list(tmp_path.iterdir()), caplog.messages) == ([path], [])


@pytest.mark.parametrize(
    "script",
    [
        "PRAGMA user_version = 2",
        "PRAGMA user_version = 99",
        "PRAGMA user_version = 3; CREATE TABLE plans (x)",
        "PRAGMA user_version = 1000000; ALTER TABLE entries ADD COLUMN age",
    ],
)
def test_a_newer_cache_is_left_whole_and_named_once(tmp_path, caplog, script):
    before = (folder_with(FORMAT_1, tmp_path, script) / FILE_NAME).read_bytes()
    cache = Cache(tmp_path)
    for name in "ab":
        assert cache.choice("board", name) is None
        cache.store_choice("board", name, "1")
    assert ["newer Tilework" in message for message in caplog.messages] == [True]
    for command in (cache.clear, cache.flush, lambda: cache.export(tmp_path / "export")):
        with pytest.raises(InputError, match="newer"):
            command()
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


@pytest.mark.parametrize(
    "script",
    [
        "DROP TABLE entries",
        "ALTER TABLE entries RENAME TO others",
        "ALTER TABLE entries RENAME COLUMN name TO nane",
        "DROP TABLE entries; CREATE TABLE entries (x); PRAGMA user_version = 0",
    ],
)
def test_a_cache_without_its_table_starts_anew(tmp_path, script):
    assert_caches(folder_with(FORMAT_1, tmp_path, script))


def test_choices_outlive_the_damage_around_them(tmp_path, caplog):
    names = [f"step {n:03}" for n in range(60)]
    cache = Cache(tmp_path / "sound")
    for name in names:
        cache.store_choice("board", name, name * 40)
    sound = cache.path.read_bytes()
    start = sound.index(names[30].encode() * 40) // PAGE * PAGE
    damages = {
        "first page": (bytes(PAGE) + sound[PAGE:], 60),
        "index": (sound[: 2 * PAGE] + b"\xff" * PAGE + sound[3 * PAGE :], 60),
        "entry": (sound.replace(names[30].encode() * 2, b"x" * 16, 1), 59),
        "page of entries": (sound[:start] + bytes(PAGE) + sound[start + PAGE :], 45),
        "truncated": (sound[:start], 20),
    }
    for what, (content, least) in damages.items():
        caplog.clear()
        cache = Cache(folder_with(content, tmp_path / what))
        cache.choice("board", names[30])
        kept = {name: x for name in names if (x := Cache(tmp_path / what).choice("board", name))}
        assert all(value == name * 40 for name, value in kept.items())
        assert len(kept) >= least, what
        assert [f"{len(kept)} tuned choices" in message for message in caplog.messages] == [True]


@contextmanager
def locked(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


@contextmanager
def disk_full(path):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@contextmanager
def folder_in_the_way(path):
    path.rename(path.with_name("away"))
    path.mkdir()
    yield
    path.rmdir()
    path.with_name("away").rename(path)


@pytest.mark.parametrize("trouble", [locked, disk_full, folder_in_the_way])
def test_trouble_that_passes_is_named_once_and_loses_no_choice(
    tmp_path, monkeypatch, caplog, trouble
):
    monkeypatch.setattr("tilework.core.cache._LOCK_TIMEOUT_SECONDS", 0.01)
    cache = Cache(folder_with(FORMAT_1, tmp_path / "cache"))
    (export := tmp_path / "export").write_bytes(FORMAT_1)
    with trouble(cache.path):
        cache.store_choice("board", "a", "1")
        cache.store_choice("board", "b", "2")
        with pytest.raises(InputError, match="cannot be written"):
            cache.flush()
        with pytest.raises((InputError, OSError)):
            cache.export(export)
    assert ["is not kept" in message for message in caplog.messages] == [True]
    assert export.read_bytes() == FORMAT_1
    cache.store_fact("board", "1.0", "later", "yes")
    later = Cache(tmp_path / "cache")
    assert [later.choice("board", name) for name in ("gemm", "a", "b")] == [TUNED, "1", "2"]
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["cache", FILE_NAME, "export"]


def test_a_cache_that_is_deleted_in_use_is_made_again(tmp_path):
    cache = Cache(folder_with(FORMAT_1, tmp_path / "cache"))
    assert cache.choice("board", "gemm") == TUNED
    cache.path.unlink()
    cache.path.parent.rmdir()
    cache.store_choice("board", "new", "1")
    assert Cache(tmp_path / "cache").choice("board", "new") == "1"


def test_an_export_is_silent_until_tuning_would_be_lost(tmp_path, caplog):
    cache = Cache(folder_with(FORMAT_1, tmp_path) / FILE_NAME)
    cache.store_binaries("board", "1.0", {"new": b"code"})
    assert not caplog.messages
    cache.store_choice("board", "new", "1")
    assert ["read-only" in message for message in caplog.messages] == [True]


def test_a_damaged_export_is_named(tmp_path, caplog):
    cache = Cache(folder_with(FORMAT_1[:700], tmp_path) / FILE_NAME)
    assert cache.choice("board", "gemm") is cache.choice("board", "other") is None
    assert ["is damaged" in message for message in caplog.messages] == [True]


def interrupted(action, line):
    """Raises at an action's nth line of Tilework. Gives the exception, which holds its frames."""
    lines = count(1)

    def trace(frame, event, _):
        if f"{os.sep}tilework{os.sep}core{os.sep}" not in frame.f_code.co_filename:
            return None
        if event == "line" and next(lines) == line:
            raise KeyboardInterrupt
        return trace

    sys.settrace(trace)
    try:
        action()
    except KeyboardInterrupt as error:
        return error
    finally:
        sys.settrace(None)
    return None


@pytest.mark.parametrize(
    "content",
    [pytest.param(b"", marks=slow), FORMAT_1, pytest.param(flipped(FORMAT_1, 0, 0), marks=slow)],
    ids=["new", "sound", "damaged"],
)
def test_ctrl_c_at_any_line_leaves_the_cache_working(tmp_path, monkeypatch, content):
    monkeypatch.setattr("tilework.core.cache._LOCK_TIMEOUT_SECONDS", 0)
    other = ThreadPoolExecutor(1)
    for line in count(1):
        folder = folder_with(content, tmp_path / str(line))
        cache = Cache(folder)
        error = interrupted(lambda: cache.store_choice("board", "a", "1"), line)  # noqa: B023
        assert_caches(folder)
        other.submit(cache.store_choice, "board", "b", "2").result(timeout=20)
        assert Cache(folder).choice("board", "b") == "2", line
        assert Cache(folder).choice("board", "gemm") == (TUNED if content else None), line
        if error is None:
            break
    assert line > 30

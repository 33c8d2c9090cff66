"""The cache's store: it may lose entries, but never gives a wrong one and never fails a run."""

import random
import shutil
import sqlite3
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tilework.core.cache import FILE_NAME, FORMAT, Cache, open_cache
from tilework.core.errors import InputError

FORMAT_1 = Path(__file__).parent / "samples" / "format-1.sqlite"
BINARY = bytes(range(256)) * 4
FILLED = ('{"rows": 6}', "true", BINARY)


def fill(cache):
    cache.store_choice("board", "gemm", FILLED[0])
    cache.store_fact("board", "1.0", "dot", FILLED[1])
    cache.store_binaries("board", "1.0", {"source": BINARY})
    return cache


def content(cache):
    version = ("board", "1.0")
    return (
        cache.choice("board", "gemm"),
        cache.fact(*version, "dot"),
        cache.binary(*version, "source"),
    )


def test_entries_outlast_the_process(tmp_path):
    assert content(Cache(tmp_path)) == (None, None, None)
    fill(Cache(tmp_path))
    assert content(Cache(tmp_path)) == FILLED


def test_there_is_one_cache_for_each_folder(tmp_path, monkeypatch):
    other = open_cache()
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path / "a b?#é"))
    assert fill(open_cache()) is open_cache() is not other
    assert (tmp_path / "a b?#é" / FILE_NAME).exists()


def test_a_new_driver_drops_binaries_and_facts_but_not_choices(tmp_path):
    cache = fill(Cache(tmp_path))
    cache.store_fact("other board", "9", "dot", "false")
    assert cache.binary("board", "2.0", "source") is None
    cache.store_fact("board", "2.0", "dot", "false")
    assert content(Cache(tmp_path)) == (FILLED[0], None, None)
    assert Cache(tmp_path).fact("other board", "9", "dot") == "false"


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[: len(data) // 2],
        lambda data: b"<html>" * 999,
        lambda data: data.replace(BINARY[:9], b"123456789", 1),
        lambda data: data.replace(b"checksum", b"\xffhecksum"),
    ],
    ids=["truncated", "garbage", "binary", "schema"],
)
def test_a_damaged_file_is_set_aside_and_replaced(tmp_path, damage):
    damaged = damage(FORMAT_1.read_bytes())
    (tmp_path / FILE_NAME).write_bytes(damaged)
    cache = Cache(tmp_path)
    assert cache.binary("board", "1.0", "source") is None
    assert [path.read_bytes() for path in tmp_path.glob("*.damaged-*")] == [damaged]
    fill(cache)
    assert content(Cache(tmp_path)) == FILLED


def test_no_flipped_bit_gives_an_error_or_a_wrong_entry(tmp_path):
    sound = FORMAT_1.read_bytes()
    meaningful = [at for at, byte in enumerate(sound) if byte and at > 108]
    choose = random.Random(0)
    for at in [*range(108), *choose.sample(meaningful, 200)]:
        data = bytearray(sound)
        data[at] ^= 1 << choose.randrange(8)
        (tmp_path / str(at)).mkdir()
        (tmp_path / str(at) / FILE_NAME).write_bytes(data)
        cache = Cache(tmp_path / str(at))
        assert all(got in (None, due) for got, due in zip(content(cache), FILLED, strict=True))
        cache.store_choice("board", "new", "1")
        assert cache.choice("board", "new") == "1"


def test_a_cache_that_cannot_be_created_lasts_for_the_process(tmp_path):
    (tmp_path / "file").write_text("notes")
    for location in (tmp_path / "file" / "folder", tmp_path / "file"):
        assert content(fill(Cache(location))) == (*FILLED[:2], None)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["notes"]


def test_format_1_is_read_in_place_and_never_written(tmp_path):
    path = Path(shutil.copy(FORMAT_1, tmp_path))
    cache = Cache(path)
    cache.store_choice("board", "new", "1")
    assert (content(cache), cache.choice("board", "new")) == (FILLED, "1")
    with pytest.raises(InputError, match="cannot be written"):
        cache.clear()
    assert path.read_bytes() == FORMAT_1.read_bytes()


def test_a_missing_export_is_named_once_and_nothing_takes_its_place(tmp_path, monkeypatch, caplog):
    path = tmp_path / "models" / "fleet.sqlite"
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(path))
    assert content(fill(open_cache())) == (*FILLED[:2], None)
    assert not list(tmp_path.iterdir())
    path.parent.mkdir()
    shutil.copy(FORMAT_1, path)
    assert content(open_cache()) == FILLED
    assert [f"{path} is missing" in message for message in caplog.messages] == [True]


def test_a_folder_may_have_any_name(tmp_path, caplog):
    (tmp_path / "old.sqlite").mkdir()
    for name in ("old.sqlite", "new.v2"):
        fill(Cache(tmp_path / name))
        assert content(Cache(tmp_path / name)) == FILLED
    assert not caplog.messages


def test_a_newer_format_is_left_untouched(tmp_path):
    path = Path(shutil.copy(FORMAT_1, tmp_path / FILE_NAME))
    with closing(sqlite3.connect(path)) as db:
        db.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = path.read_bytes()
    assert content(Cache(tmp_path)) == (None, None, None)
    fill(Cache(tmp_path))
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]
    with pytest.raises(InputError, match="newer"):
        Cache(tmp_path / "other").merge(path)


def test_an_export_holds_the_entries_that_were_used(tmp_path):
    fill(Cache(tmp_path)).store_choice("board", "another model's", "2")
    cache = Cache(tmp_path)
    content(cache)
    assert cache.export(tmp_path / "used", cache.used) == 3
    assert cache.export(tmp_path / "all") == 4
    board = Cache(tmp_path / "board")
    assert board.merge(tmp_path / "used") == 3
    assert (content(board), board.choice("board", "another model's")) == (FILLED, None)
    board.clear()
    assert (content(board), board.holdings()) == ((None, None, None), [])


def test_a_damaged_export_imports_nothing(tmp_path):
    (tmp_path / "export").write_bytes(FORMAT_1.read_bytes().replace(BINARY[:3], b"123", 1))
    with pytest.raises(InputError, match="damaged"):
        Cache(tmp_path).merge(tmp_path / "export")
    assert Cache(tmp_path).holdings() == []


@pytest.mark.parametrize("lock", ["EXCLUSIVE", "IMMEDIATE"])
def test_a_lock_that_is_never_released_is_waited_for_once(tmp_path, monkeypatch, lock):
    monkeypatch.setattr("tilework.core.cache._LOCK_TIMEOUT_SECONDS", 0.05)
    cache, connect, waits = Cache(tmp_path), sqlite3.connect, []

    def watched(*arguments, timeout, **options):
        waits.append(timeout > 0)
        return connect(*arguments, timeout=timeout, **options)

    fill(Cache(tmp_path))
    with closing(connect(cache.path)) as stopped_process:
        stopped_process.execute(f"BEGIN {lock}")
        monkeypatch.setattr(sqlite3, "connect", watched)
        for _ in range(2):
            content(fill(cache))
        assert sum(waits) == 1
    cache.store_choice("board", "later", "stored")
    assert content(cache) == FILLED
    assert waits[-1], "once the file can be written, brief locks are waited for again"
    assert Cache(tmp_path).choice("board", "later") == "stored"


def test_threads_share_a_cache(tmp_path):
    cache = Cache(tmp_path)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda n: cache.store_choice("board", str(n), str(n)), range(40)))
    assert [Cache(tmp_path).choice("board", str(n)) for n in range(40)] == [*map(str, range(40))]


def test_four_processes_share_an_empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE_DIR", str(tmp_path))
    code = (
        "import sys; from tilework.core.cache import open_cache; print(flush=True); input()\n"
        "for n in range(20): open_cache().store_choice(sys.argv[1], str(n), 'x')"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen([sys.executable, "-c", code, name], **pipes) for name in "abcd"]
    for worker in workers:
        worker.stdout.readline()
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda worker: worker.communicate(b"\n", timeout=120), workers))
    assert [worker.returncode for worker in workers] == [0] * 4
    assert [holding.entries for holding in open_cache().holdings()] == [20] * 4

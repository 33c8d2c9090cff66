"""Whatever happens to the cache, runs are right and say nothing."""

import json
import os
import signal
import sqlite3
from contextlib import closing

import pytest
from support.workload import X, check, finish, network, start

import tilework as tw
from tilework.core.cache import BINARY, CHOICE, FILE_NAME, FORMAT, Cache, open_cache
from tilework.runtime import choices


@pytest.fixture
def restart(device, monkeypatch):
    """Runs the network as a new process with this cache would, and gives the binaries loaded."""
    if not hasattr(device, "build"):
        pytest.skip("the reference has no cache")
    build = device.build
    assert device.capabilities, "probed before any build is counted"

    def run(folder):
        loaded = []

        def watched(jobs):
            loaded.extend(binary for _, binary in jobs if binary)
            return build(jobs)

        monkeypatch.setenv("TILEWORK_CACHE_DIR", str(folder))
        monkeypatch.setattr(device, "build", watched)
        device._programs.clear()
        check(tw.compile(network, device=device)(X))
        return loaded

    return run


def stored(path, kind):
    with closing(sqlite3.connect(path)) as db:
        return dict(db.execute("SELECT name, value FROM entries WHERE kind = ?", [kind]))


def flipped(binary):
    return binary[:-9] + bytes([binary[-9] ^ 0x10]) + binary[-8:]


def test_a_damaged_cache_is_set_aside_and_never_reaches_the_driver(restart, tmp_path):
    restart(tmp_path)
    sound, binaries = (tmp_path / FILE_NAME).read_bytes(), stored(tmp_path / FILE_NAME, BINARY)
    damages = {"truncated": sound[: len(sound) // 3], "garbage": b"garbage" * 1000}
    if binaries:
        with closing(sqlite3.connect(tmp_path / FILE_NAME)) as db:
            db.create_function("flipped", 1, flipped)
            db.execute("UPDATE entries SET value = flipped(value) WHERE kind = ?", [BINARY])
            db.commit()
            damages["flipped"] = db.serialize()
    for name, content in damages.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / FILE_NAME).write_bytes(content)
        assert set(restart(tmp_path / name)) <= set(binaries.values())
        assert [path.read_bytes() for path in (tmp_path / name).glob("*.damaged-*")] == [content]
        assert len(restart(tmp_path / name)) == len(binaries)


def test_a_cache_that_cannot_be_created(restart, tmp_path):
    (tmp_path / "file").touch()
    assert not restart(tmp_path / "file" / "cache")


@pytest.mark.parametrize("named", ["", FILE_NAME], ids=["cache", "export"])
def test_a_file_of_a_newer_format_is_neither_used_nor_touched(restart, tmp_path, named):
    restart(tmp_path / "old")
    (folder := tmp_path / "new").mkdir()
    Cache(tmp_path / "old").export(folder / FILE_NAME)
    with closing(sqlite3.connect(folder / FILE_NAME)) as db:
        assert db.execute("PRAGMA user_version").fetchone() == (FORMAT,)
        db.execute(f"PRAGMA user_version = {FORMAT + 1}")
    before = (folder / FILE_NAME).read_bytes()
    assert not restart(folder / named)
    assert [path.read_bytes() for path in folder.iterdir()] == [before]


def test_a_damaged_or_missing_export_is_left_as_it_is(restart, tmp_path):
    restart(tmp_path / "old")
    (folder := tmp_path / "board").mkdir()
    damaged = (tmp_path / "old" / FILE_NAME).read_bytes()[:5000]
    (folder / "damaged.sqlite").write_bytes(damaged)
    assert not restart(folder / "damaged.sqlite") + restart(folder / "missing.sqlite")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == {
        "damaged.sqlite": damaged
    }


def test_a_changed_driver_rebuilds_its_binaries(restart, device, tmp_path, monkeypatch):
    restart(tmp_path)
    count = len(restart(tmp_path))
    assert count == len(stored(tmp_path / FILE_NAME, BINARY))
    monkeypatch.setattr(device, "driver_version", "a later one")
    # SPIR-V does not depend on the driver.
    assert len(restart(tmp_path)) == (count if device.backend == "vulkan" else 0)
    assert len(restart(tmp_path)) == count


def test_a_choice_that_this_version_lacks_is_ignored(restart, device, tmp_path, monkeypatch):
    keys, key_of = [], choices.tuning_key
    monkeypatch.setattr(choices, "tuning_key", lambda step: keys.append(key_of(step)) or keys[-1])
    restart(tmp_path)
    assert keys
    for key in keys:
        open_cache().store_choice(device.identity, key, json.dumps({"schedule": "unheard of"}))
    restart(tmp_path)


def test_four_processes_share_an_empty_cache_and_a_fifth_only_reads_it(device, tmp_path):
    code = """
        from tilework.core.cache import open_cache
        check(model(X))
        print(len(open_cache().compiled))
    """
    for process in [start(code, device, tmp_path) for _ in range(4)]:
        finish(process)
    path = tmp_path / FILE_NAME
    assert list(tmp_path.iterdir()) == [path]
    before = path.read_bytes()
    path.chmod(0o444)
    tmp_path.chmod(0o555)
    # Root obeys permissions only once it has given up the right to override them.
    unprivileged = ["setpriv", "--bounding-set=-dac_override"] if os.getuid() == 0 else []
    more = "assert np.array_equal((tw.tensor(X) // 3).numpy(), X // 3)"
    compiled = int(finish(start(code + "    " + more, device, tmp_path, unprivileged)))
    tmp_path.chmod(0o755)
    assert compiled == 0 or not stored(path, BINARY)
    assert path.read_bytes() == before


def test_kill_9_while_tuning_loses_at_most_the_entry_in_progress(device, tmp_path):
    """The process dies within the transaction of its second choice."""
    code = """
        import signal
        from tilework.core import cache
        write, written = cache._write, []

        def dying(db, entries, *limits):
            for key, value in entries.items():
                if key.kind == cache.CHOICE and written:
                    db.execute("DELETE FROM entries")
                    os.kill(os.getpid(), signal.SIGKILL)
                if key.kind == cache.CHOICE:
                    written.append(key)
                    print(key.name, flush=True)
            return write(db, entries, *limits)

        cache._write = dying
        model.tune({"x": X}, mode="rapid", budget=1)
    """
    name = finish(start(code, device, tmp_path), -signal.SIGKILL).strip()
    assert Cache(tmp_path).choice(device.identity, name)
    assert list(stored(tmp_path / FILE_NAME, CHOICE)) == [name]
    finish(start("check(model(X))", device, tmp_path))
    assert not list(tmp_path.glob("*.damaged-*"))

"""The cache keeps to a size, and compiling shows its progress."""

import os
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress

import numpy as np
import pytest
from support.commands import colour_classifier, saved

import tilework as tw
from tilework.core.cache import Cache, is_cache

MEGABYTE = bytes(1 << 20)


def held(cache, names):
    return "".join(name for name in names if cache.binary("gpu", "1", name))


def test_binaries_used_longest_ago_go_and_choices_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE_MB", "3")
    cache = Cache(tmp_path)
    cache.store_choice("gpu", "step", "tuned")
    for name in "abc":
        cache.store_binaries("gpu", "1", {name: MEGABYTE})
    Cache(tmp_path).note_use("gpu", "1", ["a"])
    cache.store_binaries("gpu", "1", {"d": MEGABYTE})
    assert held(cache, "abcd") == "acd"
    monkeypatch.setenv("TILEWORK_CACHE_MB", "0.5")
    cache.store_binaries("gpu", "1", {"e": b"small"})
    assert held(cache, "abcde") == "e"
    assert cache.path.stat().st_size < len(MEGABYTE) // 2
    assert Cache(tmp_path).choice("gpu", "step") == "tuned"
    with closing(sqlite3.connect(cache.path)) as db:
        assert is_cache(cache.path) and db.execute("PRAGMA user_version").fetchall() == [(1,)]


def test_using_a_recent_binary_writes_nothing(tmp_path):
    cache = Cache(tmp_path)
    cache.store_binaries("gpu", "1", {"a": MEGABYTE, "b": MEGABYTE})
    before = cache.path.read_bytes()
    cache.note_use("gpu", "1", ["a"])
    assert cache.path.read_bytes() == before


@pytest.mark.parametrize("size", ["lots", "-1", "nan"])
def test_a_size_that_is_none_warns_once_and_drops_nothing(tmp_path, monkeypatch, caplog, size):
    monkeypatch.setenv("TILEWORK_CACHE_MB", size)
    cache = Cache(tmp_path)
    for name in "ab":
        cache.store_binaries("gpu", "1", {name: b"binary"})
    assert held(cache, "ab") == "ab"
    assert ["TILEWORK_CACHE_MB" in message for message in caplog.messages] == [True]


def test_each_compiled_kernel_is_logged(device, own_cache, caplog):
    _ = device.capabilities
    caplog.clear()
    model = tw.compile(lambda x: tw.softmax(tw.cumsum(tw.erf(x) ** x, 0), 1), device=device)
    for _ in range(2):
        model(np.ones((3, 13), "float32"))
    total = model.stats().compiles
    assert total > 1
    counts = [record.kernels for record in caplog.records if hasattr(record, "kernels")]
    assert counts == [(done, total) for done in range(total + 1)]


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it needs a pseudo-terminal")
def test_a_terminal_shows_progress_and_is_left_clean(one_device, own_cache, tmp_path):
    path, (reader, terminal) = tmp_path / "model.tflite", os.openpty()
    saved(path, colour_classifier())
    command = [sys.executable, "-m", "tilework", "verify", path, "--device", one_device.id]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=terminal, check=True)
    os.close(terminal)
    shown = b""
    with suppress(OSError), os.fdopen(reader, "rb", buffering=0) as screen:
        while piece := screen.read(4096):
            shown += piece
    assert b"\rCompiling kernels: 0 of " in shown and shown.endswith(b" \r")
    assert b"Compiling" not in done.stdout

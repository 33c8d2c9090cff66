"""A stored plan is used only for what it was made from, and only as it was stored."""

import dataclasses
import json
import os
import pickle
import shutil
import sqlite3
import struct
import zlib
from contextlib import closing

import numpy as np
import onnx
import pytest
from support.warm import W, check_dense, dense, no_tracing, onnx_model

import tilework as tw
from tilework.core import cache_format
from tilework.core.cache import FILE_NAME, Cache, open_cache
from tilework.core.cache_format import PLAN, Key
from tilework.runtime import choices
from tilework.runtime.storage import entries
from tilework.runtime.storage.encoding import Codec, NotStorableError

pytestmark = pytest.mark.usefixtures("own_cache")

DENSE = dense().SerializeToString()


@pytest.fixture
def device(one_device):
    return one_device


def plans(device, source=DENSE, weights=W, rows=(10,), **options):
    """How many a new model makes. Its answers are checked."""
    model = tw.load(source, device=device, **options)
    for count in rows:
        check_dense(model, count, weights, 1e-2 if options else 1e-5)
    return model.stats().plans


def stored(path):
    with closing(sqlite3.connect(path)) as db:
        rows = db.execute("SELECT * FROM entries WHERE kind = ?", [PLAN])
        return {Key(*key): value for *key, value, _ in rows}


@pytest.mark.parametrize("is_external", [False, True])
def test_weights_that_change_in_place(device, tmp_path, is_external):
    def saved(weights):
        (tmp_path / "w").unlink(missing_ok=True)
        onnx.save(dense(weights), path, save_as_external_data=is_external, location="w")
        for file in (path, tmp_path / "w")[: 1 + is_external]:
            os.utime(file, (0, 0))
        return path

    path, other = tmp_path / "m.onnx", W.copy()
    other[-1, -1] = 3
    assert [plans(device, saved(x), x) for x in (W, other, W, other)] == [1, 1, 0, 0]

    # It has read its files but parsed none, and must do so for a size that has no plan.
    model = tw.load(path, device=device)
    for file in (path, tmp_path / "w"):
        file.write_bytes(b"")
    for rows in (10, 20):
        check_dense(model, rows, other)
    assert model.stats().plans == 1


def test_external_data_that_decide_a_shape(device, tmp_path):
    text = "g (float[8, 600] x) => (float[A, B] y) { y = Reshape (x, shape) }"
    for shape in ((2, 2400), (4, 1200)):
        (tmp_path / "w").unlink(missing_ok=True)
        model, path = onnx_model(text, shape=np.array(shape)), tmp_path / "m.onnx"
        onnx.save(model, path, save_as_external_data=True, location="w", size_threshold=0)
        loaded = tw.load(path, device=device)
        assert loaded.outputs["y"].shape == loaded(W).shape == shape


def test_missing_external_data_are_refused_on_a_warm_start_too(device, tmp_path):
    onnx.save(dense(), path := tmp_path / "m.onnx", save_as_external_data=True, location="w")
    plans(device, path)
    (tmp_path / "w").unlink()
    with pytest.raises(tw.ModelError, match="missing"):
        tw.load(path, device=device)


def test_options_capabilities_drivers_and_code(device, monkeypatch):
    assert [plans(device), plans(device)] == [1, 0]
    assert [plans(device, precision="fp16"), plans(device, stateful=True)] == [1, 1]
    fewer = dataclasses.replace(device.capabilities, max_buffer_bytes=1 << 26)
    for change in (
        (device, "_capabilities", fewer),
        (entries, "CODE", b"other"),
        (device, "driver_version", "later"),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(*change)
            assert [plans(device), plans(device)] == [1, 0]
    assert {key.driver_version for key in stored(open_cache().path)} == {"", "later"}


def test_any_change_to_the_source_is_other_code(tmp_path, monkeypatch):
    digests = [entries.code_digest()]
    tree = shutil.copytree(
        entries._PACKAGE, tmp_path / "tree", ignore=shutil.ignore_patterns("__pycache__")
    )
    monkeypatch.setattr(entries, "_PACKAGE", tree)
    assert entries.code_digest() == digests[0], "where it is installed does not matter"
    for name in ("graph/passes/fusion.py", "kernels/map/map.jinja"):
        (tree / name).write_bytes((tree / name).read_bytes()[:-1] + b" ")
        digests.append(entries.code_digest())
    assert len(set(digests)) == 3


def test_only_the_choices_of_its_own_steps_matter(device, monkeypatch):
    keys, key_of = [], choices.tuning_key
    monkeypatch.setattr(choices, "tuning_key", lambda step: keys.append(key_of(step)) or keys[-1])
    assert plans(device, rows=(10, 12)) == 2
    open_cache().store_choice(device.identity, "another model's", "{}")
    assert plans(device) == 0
    assert plans(device, rows=(10, 12)) == 1, "an open plan now keeps to the sizes of its choices"
    open_cache().store_choice(device.identity, keys[0], json.dumps({"schedule": "unheard of"}))
    assert [plans(device), plans(device)] == [1, 0]


def test_plans_go_along_with_an_export(device, tmp_path, monkeypatch):
    plans(device)
    open_cache().export(export := tmp_path / "fleet.sqlite", open_cache().used)
    Cache(tmp_path / "board").merge(export)
    shipped = export.read_bytes()
    for location in (tmp_path / "board", export):
        monkeypatch.setenv("TILEWORK_CACHE_DIR", str(location))
        with no_tracing():
            assert plans(device) == 0
    assert plans(device, rows=[5]) == 1
    assert export.read_bytes() == shipped


def test_altered_entries_are_made_again_even_with_right_checksums(device, tmp_path):
    plans(device, dense(-W).SerializeToString(), -W)
    foreign = max(stored(tmp_path / FILE_NAME).values(), key=len)
    open_cache().clear()
    plans(device)
    sound = stored(tmp_path / FILE_NAME)
    assert len(sound) == 4
    for key, value in sound.items():
        flipped = value[:-1] + bytes([value[-1] ^ 1])
        for altered in (value[: len(value) // 2], b"", flipped, foreign, pickle.dumps(print)):
            open_cache().store_plans({key: altered})
            # The file's interface and the note of its latest start are no plans.
            assert plans(device) == (" " in key.name)
            with no_tracing():
                assert plans(device) == 0


@pytest.mark.parametrize(
    "row",
    [
        ["os:system", 0],
        ["builtins:eval", 0],
        ["function", 1],
        ["tilework.core.cache:Cache", 0],
        ["tilework.core.cache:Path", 0],
        ["tilework.core.files:replacing", 0],
        ["tilework.core.cache:os.system", 0],
        ["tilework.importers:ModelFile", 0, 0, 0],
    ],
)
def test_reading_calls_nothing_but_the_constructors_of_plain_data(row):
    table = zlib.compress(json.dumps(["0", "os:getpid", row]).encode())
    with pytest.raises(NotStorableError):
        Codec().decode(struct.pack("<Q", len(table)) + table)


def test_what_is_not_plain_data_is_traced_at_each_start(device, monkeypatch):
    with pytest.raises(NotStorableError):
        Codec().encode((1, lambda: 2))
    monkeypatch.setattr("tilework.importers.stored._ALLOWED", frozenset())
    assert [plans(device), plans(device)] == [1, 1]


@pytest.mark.parametrize("bound", [("MAX_PLAN_BYTES", 3500), ("MAX_PLAN_ENTRIES", 3)])
def test_the_oldest_plans_make_room(tmp_path, monkeypatch, bound):
    monkeypatch.setattr(cache_format, *bound)
    cache = Cache(tmp_path)
    cache.store_choice("a GPU", "key", "tile" * 1000)
    for name in "abcde":
        cache.store_plans({Key(PLAN, "a GPU", "1", name): bytes(1000)})
    assert sorted(key.name for key in stored(cache.path)) == ["c", "d", "e"]
    assert Cache(tmp_path).choice("a GPU", "key")

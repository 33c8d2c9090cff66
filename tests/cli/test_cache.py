import re
import sqlite3
from contextlib import closing

import numpy as np
from support import tflite_models as tfl
from support.commands import refusal, saved, tilework

from tilework.core.cache import BINARY, CHOICE, FILE_NAME, PLAN, Cache


def entries(location):
    return {held.kind: held.entries for held in Cache(location).holdings()}


def test_a_fleet_starts_from_an_export_with_nothing_compiled(
    classifier, device, tmp_path, monkeypatch
):
    def on(cache, *arguments):
        return tilework(*arguments, "--device", device.id, TILEWORK_CACHE_DIR=cache)

    def compiled(cache, model):
        return on(cache, "bench", model, "--runs", "1", "--json").records[0]["kernels_compiled"]

    bench, export = tmp_path / "bench", tmp_path / "fleet.sqlite"
    x = tfl.given(np.zeros(5, "float32"))
    other = saved(tmp_path / "other.tflite", tfl.chain(tfl.Op("ADD", [x, x], [tfl.result()])))
    assert compiled(bench, other)
    on(bench, "tune", classifier, "--budget", "0.5")
    on(bench, "cache", "export", export, classifier)
    assert entries(export)[CHOICE] == entries(bench)[CHOICE]
    assert PLAN in entries(export)
    shipped = export.read_bytes()
    # A driver need not give out its binaries.
    if BINARY in entries(bench):
        assert compiled(export, classifier) == 0
    assert compiled(export, other), "the export holds only what its models need"
    assert export.read_bytes() == shipped
    if device.backend == "gles" and "llvmpipe" in device.name:
        monkeypatch.setenv("MESA_SHADER_CACHE_DISABLE", "true")
        assert compiled(export, classifier), "Mesa then refuses binaries, and bench says so"


def test_show_export_import_and_clear(tmp_path):
    def cache(folder, *arguments):
        return tilework("cache", *arguments, TILEWORK_CACHE_DIR=tmp_path / folder).out

    Cache(tmp_path / "first").store_choice("a GPU", "key", "tile")
    assert re.search(r"a GPU +choice +1 ", cache("first"))
    assert "Exported 1 entries" in cache("first", "export", tmp_path / "all.sqlite")
    assert "Imported 1 entries" in cache("second", "import", tmp_path / "all.sqlite")
    assert Cache(tmp_path / "second").choice("a GPU", "key") == "tile"
    cache("second", "clear")
    assert "empty" in cache("second", "show")


def test_mistakes_lose_nothing(classifier, tmp_path):
    def refused(*arguments):
        return refusal("cache", *arguments, TILEWORK_CACHE_DIR=tmp_path)

    Cache(tmp_path).store_choice("a GPU", "key", "tile")
    model = classifier.read_bytes()
    assert "name the export first" in refused("export", classifier)
    with closing(sqlite3.connect(other := tmp_path / "mine.db")) as db:
        db.execute("CREATE TABLE mine (x)")
    assert "not an export" in refused("export", other)
    assert "the cache itself" in refused("export", tmp_path / FILE_NAME)
    assert "not an exported cache" in refused("import", classifier)
    assert "absent.sqlite" in refused("import", "absent.sqlite")
    assert classifier.read_bytes() == model
    assert entries(tmp_path) == {CHOICE: 1}

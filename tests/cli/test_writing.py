"""A file holds what its name says, and nothing of the user's is lost to it."""

import json
import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image
from support.commands import ROOT, mirror, saved

from tilework.api.model import Model
from tilework.core.cache import Cache

RAMP = np.linspace(0, 1, 48, dtype="float32").reshape(6, 8)
LEVELS = np.rint(RAMP.astype(float) * 255)
COLOURS = np.dstack([LEVELS, 255 - LEVELS, LEVELS // 2]).astype("uint8")


def giving(array, scale=None, zero=0):
    """The command for a model whose result is this array."""
    np.save("x.npy", array)
    return (
        "run",
        saved(Path("m.tflite"), mirror(array.shape, array.dtype.name, scale, zero)),
        "x.npy",
    )


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("array", "quantization", "want"),
    [
        (RAMP[None, ..., None], (), LEVELS),
        (RAMP[None, None], (), LEVELS),
        (RAMP[None] > 0.5, (), (RAMP > 0.5) * 255),
        (np.arange(48).reshape(1, 6, 8), (), np.arange(48).reshape(6, 8)),
        (COLOURS[None], (), COLOURS),
        (np.float32(COLOURS.transpose(2, 0, 1)[None] / 255), (), COLOURS),
        (np.int8(LEVELS[None, ..., None] - 128), (1 / 256, -128), LEVELS),
    ],
    ids=["NHWC mask", "NCHW mask", "bool", "classes", "bytes", "NCHW image", "quantized"],
)
def test_a_png_shows_the_result(cli, array, quantization, want):
    cli(*giving(array, *quantization), "--output", "out.PNG")
    with Image.open("out.PNG", formats=["PNG"]) as image:
        np.testing.assert_array_equal(np.asarray(image), want)


def test_an_image_from_a_blue_first_model_keeps_its_colours(cli, tmp_path):
    Image.fromarray(COLOURS).save("photo.png")
    model = saved(tmp_path / "m.tflite", mirror((1, 6, 8, 3)))
    cli("run", model, "photo.png", "--bgr", "--output", "out.png")
    np.testing.assert_array_equal(np.asarray(Image.open("out.png")), COLOURS)


def test_numpy_reads_only_the_results(cli):
    command = giving(RAMP)
    for name in ("out.npy", "out.npz"):
        cli(*command, "--output", name)
    np.testing.assert_array_equal(np.load("out.npy", mmap_mode="r"), RAMP)
    with np.load("out.npz") as arrays:
        assert list(arrays) == ["seen"]


@pytest.mark.parametrize(
    "shape", [(1, 1, 13, 3), (1, 900, 6), (1, 6, 8, 21), (2, 6, 8, 3)], ids=str
)
def test_points_tables_and_batches_are_no_pictures(refused, shape):
    assert "needs an image" in refused(*giving(np.zeros(shape, "float32")), "--output", "out.png")


@pytest.mark.parametrize("array", [RAMP * 9 - 4, RAMP * np.nan, np.arange(300).reshape(20, 15)])
def test_values_that_a_png_cannot_hold(cli, refused, tmp_path, array):
    command = giving(array)
    before = contents(tmp_path)
    assert "name a .npy" in refused(*command, "--output", "out.png")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("photos/red.png --output out.png", "needs an image or a mask"),
        ("photos/red.png --output out.gif", ".npy, .png or .jpg"),
        ("photos/red.png --output out", ".npy, .png or .jpg"),
        ("photos --output out.npy", "3 inputs"),
        ("photos --output absent/out.npz", "no folder"),
        ("photos --output folder.npz --force", "not a file"),
    ],
)
def test_a_name_that_cannot_be_right_stops_all_work(
    refused, classifier, photos, tmp_path, monkeypatch, arguments, message
):
    (tmp_path / "folder.npz").mkdir()
    monkeypatch.delattr(Model, "run")
    before = contents(tmp_path)
    assert message in refused("run", classifier, *arguments.split())
    assert contents(tmp_path) == before


def own_database(path):
    with closing(sqlite3.connect(path)) as db:
        db.execute("CREATE TABLE entries (kind, identity, driver_version, checksum, mine)")


#: Each file that a command writes, and how a user makes one of the same format.
WRITERS = {
    "out.npz": ("run m.tflite x.npy --output", lambda path: np.savez(path, seen=RAMP)),
    "out.npy": ("run m.tflite x.npy --output", lambda path: np.save(path, RAMP)),
    "out.png": ("run m.tflite x.npy --output", Image.fromarray(COLOURS).save),
    "out.json": ("profile m.tflite --trace", lambda path: path.write_text('{"traceEvents": []}')),
    "out.sqlite": ("cache export", own_database),
}


@pytest.mark.parametrize("linked", [False, True], ids=["file", "link"])
@pytest.mark.parametrize("name", WRITERS)
def test_only_tileworks_own_file_is_replaced_unasked(cli, refused, tmp_path, name, linked):
    giving(RAMP)
    command, write = WRITERS[name]
    target = tmp_path / (f"real-{name}" if linked else name)
    write(target)
    target.chmod(0o640)
    if linked:
        (tmp_path / name).symlink_to(target)
    before = contents(tmp_path)
    assert "--force" in refused(*command.split(), name)
    assert contents(tmp_path) == before
    cli(*command.split(), name, "--force")
    assert target.read_bytes() != before[target]
    cli(*command.split(), name)
    assert ((tmp_path / name).is_symlink(), target.stat().st_mode & 0o777) == (linked, 0o640)
    assert contents(tmp_path).keys() == before.keys()


def test_an_export_of_format_1_is_tileworks_own(cli):
    shutil.copyfile(ROOT / "tests/core/samples/format-1.sqlite", "fleet.sqlite")
    cli("cache", "export", "fleet.sqlite")
    assert Cache(Path("fleet.sqlite")).choice("board", "gemm") is None


def test_force_never_reaches_what_is_read(cli, refused, tmp_path):
    model = onnx.parser.parse_model("""<ir_version: 8, opset_import: ["": 17]>
        g (float[6, 8] x) => (float[6, 8] y) { y = Add(x, w) }""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(RAMP, "w"))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="weights", size_threshold=0)
    cli(*giving(RAMP), "--output", "ours.npy")
    Path("soft.npy").symlink_to("ours.npy")
    Path("hard.npy").hardlink_to("ours.npy")
    before = contents(tmp_path)
    for command in (
        "run m.onnx ours.npy --output ours.npy",
        "run m.onnx ours.npy --output soft.npy",
        "run m.onnx soft.npy --output hard.npy",
        "profile m.onnx --trace weights",
        "cache export weights m.onnx",
        "cache export m.tflite m.tflite",
    ):
        assert "reads" in refused(*command.split(), "--force"), command
    assert "name the export first" in refused("cache", "export", "m.tflite", "m.onnx", "--force")
    assert "JSON" in refused("profile", "m.onnx", "--trace", "trace.png")
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("failure", "status"), [(KeyboardInterrupt, 130), (MemoryError, 1)])
def test_a_run_that_is_cut_short_loses_nothing(
    cli, classifier, photos, tmp_path, monkeypatch, failure, status
):
    cli("run", classifier, photos, "--output", "out.npz")
    before, results = contents(tmp_path), [{"scores": np.zeros((1, 3), "float32")}]

    def run(model, inputs):
        if not results:
            raise failure
        return results.pop()

    monkeypatch.setattr(Model, "run", run)
    cli("run", classifier, photos, "--output", "out.npz", status=status)
    assert contents(tmp_path) == before


def test_a_file_that_appears_during_the_run_is_kept(cli, classifier, photos, monkeypatch):
    run = Model.run
    monkeypatch.setattr(Model, "run", lambda *x: Path("out.npz").write_text("mine") and run(*x))
    assert "--force" in cli("run", classifier, photos, "--output", "out.npz", status=1).err
    assert Path("out.npz").read_text() == "mine"


def test_a_trace_may_go_to_a_pipe(cli, classifier):
    reading, writing = os.pipe()
    cli("profile", classifier, "--trace", f"/dev/fd/{writing}")
    os.close(writing)
    with os.fdopen(reading) as pipe:
        assert json.load(pipe)["traceEvents"]


def test_tuning_that_could_not_be_kept_does_not_start(cli, refused, classifier, monkeypatch):
    cli("cache", "export", "fleet.sqlite")
    monkeypatch.setenv("TILEWORK_CACHE_DIR", "fleet.sqlite")
    assert "read-only" in refused("tune", classifier)

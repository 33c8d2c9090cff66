"""`tilework kernels`."""

import re
import sys

from support.commands import execute

TARGET = ("--target", "mali-g610")


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def test_it_opens_no_driver_and_always_writes_the_same(classifier, tmp_path):
    command = sys.executable, "-X", "importtime", "-m", "tilework", "kernels", classifier, *TARGET
    for seed in "12":
        folder = tmp_path / seed / "new"
        out, err = execute(*command, "--output", folder, PYTHONHASHSEED=seed, TILEWORK_DEVICE="x")
        assert not re.search(r"pyopencl|OpenGL|backends\.(discovery|gles|vulkan)", err)
    written = contents(folder)
    assert written == contents(tmp_path / "1" / "new")
    assert out.startswith(f"{len(written)} kernel")
    for name, text in written.items():
        kernel = re.match(rb"#version 310 es\n// (\w+)\n", text)[1].decode()
        assert name.startswith(kernel) and name.endswith(".comp")


def test_other_files_are_spared(cli, refused, classifier, tmp_path):
    folder = tmp_path / "kernels"
    folder.mkdir()
    (folder / "mine.comp").write_text("mine")
    command = "kernels", classifier, *TARGET, "--output", folder
    assert "left as they were" in cli(*command).err
    first = contents(folder)
    cli(*command)
    assert contents(folder) == first and first["mine.comp"] == b"mine"
    edited = folder / min(set(first) - {"mine.comp"})
    edited.write_text("edited")
    assert "--force" in refused(*command) and edited.read_text() == "edited"
    cli(*command, "--force")
    assert contents(folder) == first


def test_mistakes_leave_no_folder(refused, classifier, tmp_path):
    assert "adreno-660" in refused("kernels", classifier, "--target", "abacus", "--output", "out")
    assert "absent.onnx" in refused("kernels", "absent.onnx", *TARGET, "--output", "out")
    assert "not a folder" in refused("kernels", classifier, *TARGET, "--output", classifier)
    assert not (tmp_path / "out").exists()

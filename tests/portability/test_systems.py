"""Windows and macOS, as far as Linux can play them."""

import ctypes
import json
import sqlite3
import sys
from pathlib import Path, PureWindowsPath
from types import SimpleNamespace

import pytest
from support.commands import ROOT, colour_classifier, colour_photos, execute, saved
from support.environment import missing, open_device

from tilework.backends.opencl import reported, runtimes
from tilework.core import cache

EVERY_MODULE = """
import pkgutil, tilework
for module in pkgutil.walk_packages(tilework.__path__, "tilework."):
    if not module.name.endswith("__main__"):
        __import__(module.name)
"""
PRODUCTS = """
import numpy as np, tilework as tw
x = np.arange(24, dtype="float32").reshape(4, 6)
for backend in {}:
    model = tw.compile(lambda x: tw.matmul(x, tw.transpose(x)), device=backend)
    assert np.array_equal(model(x), x @ x.T)
    assert model.profile(dict.fromkeys(model.inputs, x))[0].seconds > 0
    assert model.submit(dict.fromkeys(model.inputs, x)).result()
    print(model.device.backend)
"""
COMMANDS = """
import sys
from tilework.cli import main
for line in {}:
    sys.argv = ["tilework", *line.split()]
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, line
"""


@pytest.fixture
def on(tmp_path):
    def run(system, script, **variables):
        command = sys.executable, "-X", "warn_default_encoding", "-m", "support.systems"
        path = f"{ROOT / 'src'}:{ROOT / 'tests'}"
        variables |= {"PYTHONPATH": path, "TILEWORK_CACHE_DIR": tmp_path / "cache"}
        return execute(*command, system, tmp_path, script, cwd=tmp_path, **variables)

    return run


def test_windows_imports_all_and_runs_on_every_back_end(on):
    backends = [open_device(x).backend for x in ("opencl", "vulkan", "gles")]
    assert on("win32", EVERY_MODULE + PRODUCTS.format(backends)).out.split() == backends


def test_macos_runs_on_opencl_and_on_a_portability_driver(on, tmp_path):
    open_device("opencl"), open_device("vulkan")
    manifests = list(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    manifest = json.loads((manifests or missing("lavapipe is not installed"))[0].read_text())
    # The loader now hides lavapipe as it does MoltenVK.
    manifest["file_format_version"], manifest["ICD"]["is_portability_driver"] = "1.0.1", True
    (tmp_path / "icd.json").write_text(json.dumps(manifest))
    script = PRODUCTS.format(["opencl", "vulkan"]) + COMMANDS.format(["devices"])
    script += "assert 'OpenGL' not in sys.modules"
    out = on("darwin", script, VK_ICD_FILENAMES=tmp_path / "icd.json").out
    assert out.split()[:2] == ["opencl", "vulkan"]
    assert "gles: " in out and "apt install" not in out


@pytest.mark.slow
def test_windows_replaces_no_open_file_and_assumes_no_encoding(on, tmp_path):
    saved(tmp_path / "m.tflite", colour_classifier())
    colour_photos(tmp_path / "photos")
    (tmp_path / "labels.txt").write_text("红\n绿\n蓝\n", "utf-8")
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / cache.FILE_NAME).write_bytes(b"damaged" * 1000)
    lines = [
        "run m.tflite photos --labels labels.txt --output out.npz",
        "profile m.tflite --trace trace.json",
        "kernels m.tflite --target intel-xe --output kernels",
        "cache export fleet.sqlite",
        "cache import fleet.sqlite",
    ]
    variables = {"TILEWORK_DEVICE": "reference", "PYTHONIOENCODING": "cp1252"}
    out, err = on("win32", COMMANDS.format([*lines, *lines, "cache clear"]), **variables)
    assert ascii("红")[1:-1] in out and "starts anew" in err


def test_a_damaged_cache_that_another_process_holds_is_not_copied_again_and_again(
    tmp_path, monkeypatch
):
    real, path = Path.replace, tmp_path / cache.FILE_NAME

    def replace(draft, target):
        if target == path:
            raise PermissionError(13, "Access is denied")
        return real(draft, target)

    path.write_bytes(b"damaged" * 1000)
    monkeypatch.setattr(Path, "replace", replace)
    assert [cache.Cache(tmp_path).choice("device", key) for key in "ab"] == [None, None]
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize(
    ("path", "uri"),
    [(r"C:\my cache\c", "file:///C:/my%20cache/c"), (r"\\host\share\c", "file:////host/share/c")],
)
def test_sqlite_is_given_a_windows_path_with_no_authority(monkeypatch, path, uri):
    monkeypatch.setattr(sqlite3, "connect", lambda given, **_: given)
    named = SimpleNamespace(absolute=lambda: PureWindowsPath(path))
    assert cache._connect(named, "ro") == f"{uri}?mode=ro"


def test_the_cpu_extra_is_found_where_windows_puts_it(tmp_path, monkeypatch):
    library = tmp_path / "Library" / "bin" / "intelocl64.dll"
    library.parent.mkdir(parents=True)
    library.touch()
    path = [str(tmp_path / "Lib" / "site-packages")]
    monkeypatch.setattr(runtimes, "sys", SimpleNamespace(platform="win32", prefix="", path=path))
    variables = runtimes.startup_variables()
    assert str(library) in variables["OCL_ICD_FILENAMES"]
    assert variables["PATH"].startswith(str(library.parent))


def test_apple_s_event_times_are_mach_ticks(monkeypatch):
    def timebase(ratio):
        ratio[:] = 125, 3

    def tick(platform):
        return reported.seconds_per_tick(SimpleNamespace(platform=SimpleNamespace(name=platform)))

    monkeypatch.setattr(ctypes, "CDLL", lambda _: SimpleNamespace(mach_timebase_info=timebase))
    assert (tick("Apple"), tick("rusticl")) == (pytest.approx(41.667e-9, 1e-4, 0), 1e-9)

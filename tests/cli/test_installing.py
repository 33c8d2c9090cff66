"""Installing as a user does: outside the checkout, with no system driver and no variables set."""

import subprocess
import sys

import pytest
from support.commands import ROOT, execute

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("way", ["wheel", "git"])
def test_a_new_environment_classifies_a_photo(shared, tmp_path, way):
    execute(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, tilework = (tmp_path / "venv" / "bin" / name for name in ("pip", "tilework"))
    if way == "wheel":
        execute(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (source,) = (wheel.as_uri() for wheel in tmp_path.glob("*-py3-none-any.whl"))
    else:
        source = f"git+file://localhost{ROOT}"
    execute(pip, "install", f"tilework[cpu] @ {source}")
    (tmp_path / "no drivers").mkdir()
    files = (
        shared / "models" / f for f in ("tflite/mobilenet_v2_int8.tflite", "inputs/coffee.png")
    )
    variables = {"HOME": str(tmp_path), "OCL_ICD_VENDORS": str(tmp_path / "no drivers")}
    command = [tilework, "run", *files, "--device", "opencl", "--top", "1"]
    out = subprocess.check_output(command, cwd=tmp_path, env=variables, text=True, timeout=600)
    assert out.split()[-1] == "espresso"

"""Generated kernels against the languages' own checkers, which are stricter than our drivers."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.candidates import Case, covering
from support.environment import EXHAUSTIVE, open_device, program
from support.steps import STEPS, function_steps

from tilework.runtime.routines import Routine


def test_shaders_are_valid_es_310(tmp_path):
    validator, rng = program("glslangValidator"), np.random.default_rng(0)
    device, sources = open_device("gles minimum"), set()
    for step in [*STEPS.values(), *function_steps(device)]:
        case = Case(device, *step)
        for choice in covering(case.family.choices(), rng, 3):
            calls = Routine(case.step, case.family, choice).calls
            sources.update(device.dialect.source(call.kernel.text) for call in calls)
    for number, source in enumerate(sources):
        assert source.startswith("#version 310 es")
        assert "__" not in source, "such names belong to the driver"
        (tmp_path / f"{number}.comp").write_text(source)
    checked = subprocess.run([validator, *tmp_path.iterdir()], capture_output=True, text=True)
    assert checked.returncode == 0, [x for x in checked.stdout.splitlines() if "ERROR" in x][:10]


def under_oclgrind(*arguments):
    """What it reports. Its compiler takes OpenCL C 1.2, and it checks every access."""
    command = [program("oclgrind"), "--data-races", "--uniform-writes", "--local-mem-size", "65536"]
    command += ["--build-options", "-cl-std=CL1.2", sys.executable, "-m", "support.simulated"]
    settings = os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    run = subprocess.run([*command, *arguments], capture_output=True, text=True, env=settings)
    assert run.returncode == 0, run.stderr
    return run.stderr


QUICK = ["map bytes", "max ragged", "layer norm", "conv groups", "depthwise bytes"]


@pytest.mark.parametrize(
    "names",
    [QUICK, *(pytest.param([x], marks=pytest.mark.slow, id=x) for x in STEPS if x not in QUICK)],
)
def test_no_access_is_out_of_bounds_or_races(names):
    choices = "4" if EXHAUSTIVE or names == QUICK else "2"
    assert under_oclgrind(choices, *names) == ""


def test_oclgrind_would_notice():
    reports = under_oclgrind("faults")
    assert "Invalid write" in reports and "data race" in reports


@pytest.mark.slow
def test_every_function_is_opencl_c_12():
    assert under_oclgrind("functions") == ""

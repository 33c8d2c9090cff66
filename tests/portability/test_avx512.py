"""PoCL's compiler finishes on kernels for AVX-512, whichever processor runs the tests."""

import dataclasses
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest
from support.candidates import Case
from support.environment import missing, program
from support.pretend import PROFILES

from tilework.backends.opencl.dialect import OpenCLDialect
from tilework.graph import build as g
from tilework.runtime.routines import Routine

POCL_FILES = Path("/usr/share/pocl")
BUILT_INS = POCL_FILES / "kernel-x86_64-pc-linux-gnu-avx512.bc"
CAPABILITIES = dataclasses.replace(PROFILES["processor"], int64=True)


def compile_for_avx512(source):
    """As PoCL 3.1 does. A compiler that loops also grows, so its time and memory have caps."""
    if not BUILT_INS.exists():
        missing("this PoCL has no built-in functions for AVX-512")
    command = [program("prlimit"), "--cpu=20", f"--data={2 << 30}", program("clang-15")]
    command += ["-x", "cl", "-cl-std=CL1.2", "-cl-no-stdinc", "-w", "-O3", "-march=skylake-avx512"]
    command += ["-Dcl_khr_int64", "-Dcl_khr_fp64", "-DPOCL_DEVICE_ADDRESS_BITS=64"]
    command += ["-include", POCL_FILES / "include" / "_kernel.h"]
    command += ["-Xclang", "-mlink-builtin-bitcode", "-Xclang", BUILT_INS, "-S", "-o", "-", "-"]
    run = subprocess.run(command, input=source, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr or "the compiler did not finish"


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["int32", "int64"])
@pytest.mark.parametrize("length", [4, 8, 12, 16, 32])
def test_counting_comparisons_along_short_rows(length, dtype):
    def count(x, y):
        return g.reduce("sum", g.convert(g.elementwise("less", x, y), dtype), 1)

    device = SimpleNamespace(capabilities=CAPABILITIES)
    case = Case(device, count, *[((100, length), "float32")] * 2)
    dialect = OpenCLDialect(CAPABILITIES, frozenset())
    for choice in {choice.unroll: choice for choice in case.family.choices()}.values():
        for call in Routine(case.step, case.family, choice).calls:
            compile_for_avx512(dialect.source(call.kernel.text))

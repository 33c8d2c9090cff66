"""GLSL to SPIR-V, by Khronos's glslang. Each kernel has a process, so they compile side by side."""

import os
import shutil
import subprocess
import sysconfig
import tempfile
from pathlib import Path

from tilework.backends.process import NO_CONSOLE
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelSource

# It was renamed in version 12.3.
_NAMES = ("glslang", "glslangValidator")
_OPTIONS = ("--target-env", "vulkan1.1", "--stdin", "-S", "comp")
_MAGIC, _HEADER_BYTES = (0x07230203).to_bytes(4, "little"), 20
_MISSING = (
    "glslang, the GLSL compiler, is not installed: "
    "apt install glslang-tools, brew install glslang, or conda install -c conda-forge glslang"
)


def is_spirv(binary: bytes) -> bool:
    """A driver may crash on anything else."""
    return binary.startswith(_MAGIC) and len(binary) > _HEADER_BYTES and len(binary) % 4 == 0


def find_compiler() -> str:
    """The one on the path, else that of Python's own environment, which need not be activated."""
    folders = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    for name in _NAMES:
        if found := shutil.which(name, path=folders):
            return found
    raise DeviceError(_MISSING)


def compiler_version() -> str | None:
    """It changes when glslang does, and is found without running it."""
    try:
        facts = Path(find_compiler()).stat()
    except (DeviceError, OSError):
        return None
    return f"{facts.st_size} {facts.st_mtime_ns}"


def to_spirv(source: KernelSource) -> bytes:
    """It is not optimised: drivers do that themselves."""
    compiler = find_compiler()
    try:
        with tempfile.TemporaryDirectory(prefix="tilework-") as folder:
            output = Path(folder, "kernel.spv")
            command = [compiler, *_OPTIONS, "-o", str(output)]
            text = source.text.encode()
            run = subprocess.run(command, input=text, capture_output=True, creationflags=NO_CONSOLE)
            if run.returncode == 0:
                return output.read_bytes()
    except OSError as error:
        raise DeviceError(f"{compiler} cannot be run: {error}") from None
    raise DeviceError((run.stdout + run.stderr).decode(errors="replace"))

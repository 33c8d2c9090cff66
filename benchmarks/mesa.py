"""Mesa's compilers for Mali, Adreno and the Raspberry Pi, with no GPU.

Debian builds them only for Arm, so its packages are unpacked into a folder and emulated.
"""

import os
import re
import subprocess
import sys
import tempfile
import threading
from pathlib import Path
from typing import NamedTuple

import platformdirs
from mesa_worker import END

FOLDER = platformdirs.user_cache_path("tilework-benchmarks") / "mesa"
#: Each target's driver, and the settings that make it compile for that GPU at once.
TARGETS = {
    "mali-g52": ("panfrost", {"PAN_GPU_ID": "7212"}),
    "mali-g610": ("panfrost", {"PAN_GPU_ID": "a867"}),
    "adreno-660": (
        "freedreno",
        {
            "FD_GPU_ID": "660",
            "FD_MESA_DEBUG": "shaderdb",
            "GALLIUM_THREAD": "0",
            "MESA_LOADER_DRIVER_OVERRIDE": "msm",
        },
    ),
    "videocore-6": ("v3d", {"V3D_DEBUG": "precompile"}),
}
#: The prefix of a Mesa that was built here with `-Dtools=drm-shim`, which is ten times as quick.
NATIVE = os.environ.get("TILEWORK_MESA")
_ARCHIVE = "http://deb.debian.org/debian trixie main"
_KEYS = "/usr/share/keyrings/debian-archive-keyring.gpg"
_PACKAGES = ("python3", "libegl1", "libgles2", "libgl1-mesa-dri", "mesa-drm-shim")
_WORKER = Path(__file__).with_name("mesa_worker.py")
_MOST_SECONDS, _MOST_BYTES = 150, 6 << 30
_SPILLS = re.compile(r"shader: (\d+) inst.* (\d+)(?::| stp, )(\d+) (?:spills|ldp)")
_BRANCH_BACK = re.compile(r"BRANCHZ.*offset:-(\d+)")


class Statistics(NamedTuple):
    instructions: int
    #: Stores to a work-item's memory, and loads from it.
    spills: int
    fills: int
    #: Of multiply-adds in the innermost loop that has the most of them. It needs a listing.
    share: float | None = None


class CompilerError(Exception):
    pass


def install():
    """Needs apt and `qemu-user`, but no root."""
    if NATIVE or (FOLDER / "root/lib").exists():
        return
    for name in ("lists/partial", "archives/partial", "root"):
        (FOLDER / name).mkdir(parents=True, exist_ok=True)
    (FOLDER / "status").touch()
    (FOLDER / "sources.list").write_text(f"deb [arch=arm64 signed-by={_KEYS}] {_ARCHIVE}\n")
    settings = {
        "APT::Architecture": "arm64",
        "APT::Architectures": "arm64",
        "Debug::NoLocking": "true",
        "Dir::Cache": FOLDER,
        "Dir::Etc::SourceList": FOLDER / "sources.list",
        "Dir::Etc::SourceParts": FOLDER / "none",
        "Dir::State::Lists": FOLDER / "lists",
        "Dir::State::Status": FOLDER / "status",
    }
    apt = ["apt-get", "-qq", *(f"-o{name}={value}" for name, value in settings.items())]
    subprocess.run([*apt, "update"], check=True)
    subprocess.run([*apt, "install", "-yd", "--no-install-recommends", *_PACKAGES], check=True)
    for package in (FOLDER / "archives").glob("*.deb"):
        subprocess.run(["dpkg", "-x", package, FOLDER / "root"], check=True)
    (FOLDER / "root/lib").symlink_to("usr/lib")


class Compiler:
    """One process serves many kernels, because starting it takes longer than most of them do."""

    def __init__(self, target, lists=False):
        """Only the G610's compiler `lists` its machine code."""
        self._command, self._process = _command(target, lists), None

    def __enter__(self):
        return self

    def __exit__(self, *_):
        if self._process:
            self._process.kill()
            self._process.communicate()
            self._process = None

    def output(self, source):
        """All that the driver prints about a kernel."""
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        self._process = process = self._process or subprocess.Popen(
            self._command, text=True, errors="replace", **pipes
        )
        timer, lines = threading.Timer(_MOST_SECONDS, process.kill), []
        with tempfile.NamedTemporaryFile("w") as file:
            print(source, file=file, flush=True)
            print(file.name, file=process.stdin, flush=True)
            timer.start()
            try:
                while (line := process.stdout.readline()) and line.strip() != END:
                    lines.append(line)
            finally:
                timer.cancel()
        if not line:
            self.__exit__()
            raise CompilerError(f"the compiler crashed or took too long: {''.join(lines[-3:])}")
        return "".join(lines)

    def statistics(self, source):
        text = self.output(source)
        if not (found := _SPILLS.findall(text)):
            raise CompilerError(text.strip()[-300:])
        loop = main_loop(text)
        return Statistics(*map(int, found[-1]), _multiply_adds(loop) / len(loop) if loop else None)


def main_loop(listing):
    """The machine code follows the last brace of the compiler's intermediate forms."""
    code = [x.strip() for x in listing.rpartition("\n}")[2].splitlines() if x.startswith("   ")]
    branches = ((end, _BRANCH_BACK.match(line)) for end, line in enumerate(code, 1))
    loops = [range(end - int(back[1]), end) for end, back in branches if back]
    inner = (x for x in loops if not any(x.start < y.start and y.stop <= x.stop for y in loops))
    return max((code[x.start : x.stop] for x in inner), key=_multiply_adds, default=[])


def _multiply_adds(code):
    return sum(line.startswith("FMA.") for line in code)


def _command(target, lists):
    (driver, settings), root = TARGETS[target], FOLDER / "root"
    libraries = Path(NATIVE, "lib") if NATIVE else root / "usr/lib/aarch64-linux-gnu"
    settings = settings | {
        "BIFROST_MESA_DEBUG": "shaders" * lists,
        "LD_LIBRARY_PATH": libraries,
        "LD_PRELOAD": libraries / f"lib{driver}_noop_drm_shim.so",
        "MESA_SHADER_CACHE_DISABLE": "true",
    }
    capped = ["prlimit", f"--as={_MOST_BYTES}"]
    if NATIVE:
        assigned = (f"{name}={value}" for name, value in settings.items())
        return [*capped, "env", *assigned, sys.executable, "-S", _WORKER]
    settings["PYTHONHOME"] = root / "usr"
    settings["__EGL_VENDOR_LIBRARY_DIRS"] = root / "usr/share/glvnd/egl_vendor.d"
    assigned = (word for name, value in settings.items() for word in ("-E", f"{name}={value}"))
    return [*capped, "qemu-aarch64", "-L", root, *assigned, root / "usr/bin/python3", "-S", _WORKER]

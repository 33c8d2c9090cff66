"""The variables that make the ICD loader find every runtime, and each runtime start well."""

import atexit
import os
import re
import shutil
import site
import sys
import sysconfig
import tempfile
from pathlib import Path

from tilework.backends.families import SOFTWARE_SETTINGS

INTEL_TARGET = "CL_CONFIG_CPU_TARGET_ARCH"
POCL = "Portable Computing Language"

# Which parent of site-packages is an environment's root, and where the runtime lies below that.
_INTEL_ON_WINDOWS, _INTEL_ELSEWHERE = (1, "Library/bin/intelocl64.dll"), (2, "lib/libintelocl.so")
_AVX2 = {"avx2", "fma", "f16c", "bmi1", "bmi2", "movbe"}
_SKYLAKE = _AVX2 | {"avx512f", "avx512cd", "avx512bw", "avx512dq", "avx512vl"}
_INTEL_TARGETS = {"cascadelake": _SKYLAKE | {"avx512_vnni"}, "skx": _SKYLAKE, "core-avx2": _AVX2}


def startup_variables() -> dict[str, str]:
    """What to set while the runtimes load. The user's own settings stand."""
    variables = {name: os.environ.get(name, x) for name, x in SOFTWARE_SETTINGS.items()}
    if libraries := unregistered_libraries():
        # The loader adds these to the drivers that ICD files name.
        named = os.environ.get("OCL_ICD_FILENAMES")
        variables["OCL_ICD_FILENAMES"] = os.pathsep.join(filter(None, [named, *libraries]))
        if sys.platform == "win32":
            # A DLL does not look beside itself for those that it needs.
            folders = [str(Path(library).parent) for library in libraries]
            variables["PATH"] = os.pathsep.join([*folders, *os.get_exec_path()])
    if target := os.environ.get(INTEL_TARGET) or intel_target(_cpu_description()):
        variables[INTEL_TARGET] = target
    if sys.platform != "win32" and not _is_writable(_pocl_folder()):
        variables["POCL_CACHE_DIR"] = scratch = tempfile.mkdtemp(prefix="tilework-pocl-")
        atexit.register(_remove_scratch, scratch, os.getpid())
    return variables


def unregistered_libraries() -> list[str]:
    """Runtimes that come with no usable ICD file: the `cpu` extra's, and Mali's."""
    prefixes = [sys.prefix, sysconfig.get_path("data"), site.getuserbase()]
    # An environment may also see the packages of the one that it was made from.
    sites = [Path(entry) for entry in sys.path if entry.endswith("site-packages")]
    depth, place = _INTEL_ON_WINDOWS if sys.platform == "win32" else _INTEL_ELSEWHERE
    prefixes += [str(root) for folder in sites for root in folder.parents[depth : depth + 1]]
    intel = [Path(prefix, place) for prefix in prefixes]
    folders = os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)
    folders += [f"/usr/lib/{sysconfig.get_config_var('MULTIARCH')}", "/usr/lib", "/usr/lib64"]
    names = ["libmali.so", "libmali.so.1", "libMali.so"]
    mali = [Path(folder, name) for folder in folders if folder for name in names]
    found = (next((str(p) for p in paths if os.access(p, os.R_OK)), "") for paths in (intel, mali))
    return [library for library in found if library]


def intel_target(cpu_description: str) -> str | None:
    """The widest target that an AMD processor runs; left alone, Intel's runtime picks too low."""
    words = set(cpu_description.split())
    if "AuthenticAMD" not in words:
        return None
    return next((target for target, flags in _INTEL_TARGETS.items() if flags <= words), None)


def usable_instructions(platform: str, version: str, target: str) -> frozenset[str]:
    """The sets that a CPU runtime is sure to take. `target` is that of Intel's, or none."""
    words = frozenset(_cpu_description().split())
    if platform == POCL:
        # It says itself what it compiles for, and takes any other instruction as assembly.
        return words & {"avx512_vnni"} if pocl_takes_assembly(version) else frozenset()
    if "Intel" not in platform or not (target or "GenuineIntel" in words):
        return frozenset()
    is_recent = not target or target.startswith(("icelake", "sapphirerapids", "graniterapids"))
    known = _INTEL_TARGETS.get("cascadelake" if is_recent else target, set())
    return words & known if words >= _AVX2 else frozenset()


def pocl_takes_assembly(version: str) -> bool:
    """Versions 4 to 6 mistake it for a call that allocates local memory, and abort the process.

    Those before 3.1 are untried.
    """
    number = tuple(map(int, re.findall(r"\d+", version)[:2]))
    return number == (3, 1) or number >= (7,)


def _cpu_description() -> str:
    try:
        with Path("/proc/cpuinfo").open(encoding="ascii", errors="replace") as description:
            return description.read(8192)
    except OSError:
        return ""


def _pocl_folder() -> Path:
    home = os.environ.get("XDG_CACHE_HOME") or Path(os.environ.get("HOME", "/tmp"), ".cache")
    return Path(os.environ.get("POCL_CACHE_DIR") or Path(home, "pocl", "kcache")).absolute()


def _is_writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.parents) if os.access(path, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def _remove_scratch(folder: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(folder, ignore_errors=True)

"""Runs a script as if on Windows or macOS: `python -m support.systems win32 FOLDER SCRIPT`.

Tilework's modules get that system's `sys.platform`, `os` and library names, and Linux's drivers
answer to those names. Other packages see Linux. It shows what Tilework asks of the system, and
nothing of how that system's drivers behave.
"""

import builtins
import ctypes
import ctypes.util
import os
import sys
import warnings
from pathlib import Path

POSIX_MODULES = {"fcntl", "grp", "pty", "pwd", "resource", "termios"}
LINUX_ONLY = {"sched_getaffinity", "sched_setaffinity", "fdatasync", "pipe2", "memfd_create"}
POSIX_ONLY = {
    *("fork", "register_at_fork", "sysconf", "uname", "getuid", "geteuid", "setsid", "killpg"),
    *("pread", "preadv", "pwrite", "fchmod", "statvfs", "O_NONBLOCK", "O_CLOEXEC", "O_NOFOLLOW"),
    *("RTLD_NOLOAD", "RTLD_GLOBAL", "RTLD_NOW"),
}


class Altered:
    """A module without some of its names, and with others replaced."""

    def __init__(self, module, missing=(), **replaced):
        self._module, self._missing = module, missing
        vars(self).update(replaced)

    def __getattr__(self, name):
        if name in self._missing:
            raise AttributeError(name)
        return getattr(self._module, name)


def libraries(system, folder):
    """The real library for each name that the system knows."""
    os.environ["PYOPENCL_NO_CACHE"] = "1"
    import pyopencl as cl

    opencl = cl._cl.__file__
    if system == "darwin":
        return {opencl: opencl, "/opt/homebrew/lib/libvulkan.1.dylib": "libvulkan.so.1"}
    # As pyopencl's wheel for Windows is laid out.
    cl._cl.__file__ = str(folder / "pyopencl" / "_cl.pyd")
    bundled = folder / "pyopencl.libs" / "opencl-9c0d8560.dll"
    bundled.parent.mkdir(exist_ok=True)
    bundled.touch()
    angle = {"libEGL.dll": "libEGL.so.1", "libGLESv2.dll": "libGLESv2.so.2"}
    return {str(bundled): opencl, "vulkan-1.dll": "libvulkan.so.1", **angle}


def loader(real, system, known):
    def load(name, *options):
        if name is None and system == "win32":
            raise TypeError("argument of type 'NoneType' is not iterable")
        if name not in known:
            raise OSError(f"{system} has no {name}")
        return real(known[name], *options)

    return load


def refusing_open_files(change):
    def changed(*paths, **options):
        opened = {os.path.realpath(x) for x in Path("/proc/self/fd").iterdir()}
        if opened.intersection(map(os.path.realpath, paths)):
            raise PermissionError(13, "The file is being used by a process", str(paths[-1]))
        return change(*paths, **options)

    return changed


def pretend(system, folder):
    known, is_windows = libraries(system, folder), system == "win32"

    def find_library(name):
        return f"{name}.dll" if f"{name}.dll" in known else None

    modules = {
        "sys": Altered(sys, platform=system),
        "os": Altered(os, LINUX_ONLY | (POSIX_ONLY if is_windows else set())),
        "ctypes": Altered(
            ctypes,
            CDLL=loader(ctypes.CDLL, system, known),
            PyDLL=loader(ctypes.PyDLL, system, known),
            util=Altered(ctypes.util, find_library=find_library),
        ),
    }
    real_import = builtins.__import__

    def importing(name, globals=None, *others, **options):
        module = real_import(name, globals, *others, **options)
        if not (globals or {}).get("__name__", "").startswith("tilework"):
            return module
        if is_windows and name in POSIX_MODULES:
            raise ModuleNotFoundError(name)
        return modules.get(module.__name__, module)

    builtins.__import__ = importing
    if is_windows:
        os.replace, os.rename, os.unlink = map(
            refusing_open_files, (os.replace, os.rename, os.unlink)
        )
        warnings.filterwarnings("error", category=EncodingWarning, module="tilework")


if __name__ == "__main__":
    pretend(sys.argv[1], Path(sys.argv[2]))
    exec(sys.argv[3], {"__name__": "script"})

"""Finding the devices that work, best first, while opening no more drivers than it takes."""

import importlib
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from types import ModuleType

from tilework.backends.common import CachingDriver
from tilework.backends.device import Driver
from tilework.backends.families import FAMILIES, UNKNOWN
from tilework.backends.process import ForkGuard
from tilework.core.errors import DeviceError
from tilework.core.threads import Lock

KINDS = ("gpu", "cpu")
BROKEN = "is listed but does not work"
#: The back ends, fastest first.
_ADVICE = {
    "opencl": "install your GPU's OpenCL driver, or a CPU one: pip install 'tilework[cpu]' on "
    "x86-64, or apt install pocl-opencl-icd",
    "vulkan": "install your GPU's Vulkan 1.1 driver (Mesa's is apt install mesa-vulkan-drivers), "
    "and a GLSL compiler (apt install glslang-tools)",
    "gles": "install your GPU's EGL and OpenGL ES 3.1 driver; Mesa's is "
    "apt install libegl1 libgles2 libgl1-mesa-dri",
}
if sys.platform == "win32":
    _ADVICE = {
        "opencl": "install your GPU's driver from its maker, or pip install 'tilework[cpu]'",
        "vulkan": "install your GPU's driver from its maker, and glslang from the Vulkan SDK",
        "gles": "put ANGLE's libEGL.dll and libGLESv2.dll on the PATH, or use another back end",
    }
elif sys.platform == "darwin":
    _ADVICE = {
        "opencl": "macOS has its own driver, which a virtual machine may lack",
        "vulkan": "brew install molten-vk vulkan-loader glslang",
        "gles": "macOS has no OpenGL ES 3.1 of its own: use another back end",
    }


class Backend:
    """One back end's devices. Each is tried when it is first asked for, and numbered if it works.

    Its `loader` module has `list_drivers(guard)`, which gives a driver or an error for each device.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.faults: list[str] = []
        self._guard = ForkGuard(name)
        self._lock = Lock()
        self._untried: list[CachingDriver] | None = None
        self._usable: list[Driver] = []

    def devices(self, kind: str) -> Iterator[Driver]:
        index = 0
        while driver := self._device(index, kind):
            if driver.kind == kind:
                yield driver
            index += 1

    def _device(self, index: int, worst_kind: str) -> Driver | None:
        self._guard.enter()
        return self._lock.holding(lambda: self._find(index, worst_kind))

    def _find(self, index: int, worst_kind: str) -> Driver | None:
        if self._untried is None:
            self._untried = sorted(self._list(), key=lambda driver: KINDS.index(driver.kind))
        while index >= len(self._usable) and self._untried:
            if KINDS.index(self._untried[0].kind) > KINDS.index(worst_kind):
                break
            if self._untried[0] not in self._usable:
                self._try(self._untried[0])
            del self._untried[0]
        return self._usable[index] if index < len(self._usable) else None

    def _list(self) -> list[CachingDriver]:
        try:
            listed = _loader(self.name).list_drivers(self._guard)
        except Exception as error:  # A binding without its library fails in any way it likes.
            listed = [error]
        self.faults += [_one_line(item) for item in listed if isinstance(item, Exception)]
        return [item for item in listed if not isinstance(item, Exception)]

    def _try(self, driver: CachingDriver) -> None:
        driver.id = f"{self.name}:{len(self._usable)}"
        try:
            driver.check_compiler()
        except DeviceError as error:
            self.faults.append(f"{driver.name} {BROKEN}: {_one_line(error)}")
        else:
            self._usable.append(driver)


_BACKENDS = {name: Backend(name) for name in _ADVICE}
BACKENDS = tuple(_BACKENDS)


def devices(backends: Iterable[str] = ()) -> list[Driver]:
    """Usable devices: GPUs before CPUs, and among each OpenCL, then Vulkan, then GLES."""
    return list(_search(*(backends or _BACKENDS)))


def find_device(wanted: str | None) -> Driver:
    """The best device with this id, back end or kind, or with this in its name."""
    text = (wanted or "").strip().casefold()
    backend = text.partition(":")[0]
    if backend in _BACKENDS:
        searched = [backend]
        found = (driver for driver in _search(backend) if text in (driver.id, backend))
    else:
        searched = list(_BACKENDS)
        if text in KINDS:
            found = (driver for name in searched for driver in _BACKENDS[name].devices(text))
        else:
            found = (driver for driver in _search(*searched) if text in driver.name.casefold())
    if driver := next(found, None):
        return driver
    existing = ", ".join(f"{driver.id} ({driver.name})" for driver in devices())
    reasons = [f"{name}: {why}" for name, why in problems().items() if name in searched]
    if not existing:
        raise DeviceError(". ".join(["no usable device was found", *reasons]))
    mismatch = f"no device matches {wanted!r}; there are {existing}"
    raise DeviceError(". ".join([mismatch, *reasons]))


def import_for(wanted: str) -> None:
    """The Python code that `find_device` needs first. Most of what is left then needs no GIL."""
    backend = wanted.strip().casefold().partition(":")[0]
    # The search meets a fault again, and reports it.
    with suppress(Exception):
        _loader(backend if backend in BACKENDS else BACKENDS[0])


def find_replaying(wanted: str | None) -> Driver:
    """The best GPU, on Vulkan if it is so wide that OpenCL's host could not keep it busy.

    There a call is one submission, and on OpenCL it is one for each launch.
    """
    best = find_device(wanted)
    if best.kind != "gpu" or not FAMILIES.get(best.family, UNKNOWN).typical.is_wide:
        return best
    others = (x for x in _BACKENDS["vulkan"].devices("gpu") if x.compiler_version is not None)
    return next((x for x in others if x.family == best.family), best)


def problems(backends: Iterable[str] = ()) -> dict[str, str]:
    """For each back end that is missing or has a broken device: why, and what to install."""
    found = {}
    for name in backends or _BACKENDS:
        faults = _BACKENDS[name].faults
        if not list(_search(name)) or faults:
            found[name] = "; ".join([*(faults or ["no device is listed"]), _ADVICE[name]])
    return found


def _loader(backend: str) -> ModuleType:
    return importlib.import_module(f"tilework.backends.{backend}.loader")


def _search(*backends: str) -> Iterator[Driver]:
    for kind in KINDS:
        limited = []
        for driver in (x for name in backends for x in _BACKENDS[name].devices(kind)):
            if driver.compiler_version is not None:
                yield driver
            else:
                limited.append(driver)
        yield from limited


def _one_line(error: Exception) -> str:
    return re.sub(r"\s+", " ", str(error) or type(error).__name__).strip()[:300]

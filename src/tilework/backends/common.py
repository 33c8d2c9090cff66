"""What the back ends share: folding grids, reusing programs, and probing a device once."""

import re
from abc import abstractmethod
from collections import OrderedDict
from collections.abc import Sequence
from functools import cached_property, partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from tilework.backends.builders import Builders, builder_count
from tilework.backends.device import Driver, Program
from tilework.backends.process import ForkGuard
from tilework.backends.progress import compiled, compiling
from tilework.core.cache import open_cache
from tilework.core.capabilities import MAX_GRID_GROUPS, Capabilities
from tilework.core.counters import Counters, current_counters
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelSource
from tilework.core.threads import Lock
from tilework.core.types import UINT8, Array

MAX_GROUP_SIZE = 1024
#: Beyond those that plans use. A driver holds megabytes for each, and reloads one in milliseconds.
KEPT_PROGRAMS = 32


def fold_grid(groups: int) -> tuple[int, int]:
    """The columns and rows of a grid with at least this many groups."""
    rows = max(-(-groups // MAX_GRID_GROUPS), 1)
    return max(-(-groups // rows), 1), rows


def bytes_of(array: Array, limit: int) -> Array:
    """A flat view of a C-ordered array that fits in `limit` bytes."""
    if array.nbytes > limit or not array.flags.c_contiguous:
        raise DeviceError(f"a copy needs a C-ordered array of at most {limit} bytes")
    return np.frombuffer(array, UINT8)


def without_versions(name: str) -> str:
    """Mesa puts the versions of LLVM and Linux in a device's name; tuned choices outlive those."""

    def shorten(details: re.Match[str]) -> str:
        return ", ".join(x for x in details[0].split(", ") if not re.search(r"\d\.\d", x))

    return re.sub(r"(?<=\()[^()]*(?=\))", shorten, name)


class Built(NamedTuple):
    program: Program | DeviceError
    #: What to cache, if the program was compiled from source. Empty if the driver gives nothing.
    binary: bytes | None = None


def noted(built: Built) -> Built:
    """`build` passes each result through this as it comes, so that progress shows."""
    if built.binary is not None:
        compiled()
    return built


class CachingDriver(Driver):
    """A driver that builds each source once, and probes its features once."""

    #: The least kernel that a working compiler builds.
    trial: KernelSource
    guard: ForkGuard
    #: Whether `build` itself uses all cores. If not, large batches go to `Builders`.
    builds_side_by_side = False

    def __init__(self) -> None:
        self._programs: WeakValueDictionary[KernelSource, Program] = WeakValueDictionary()
        self._recent: OrderedDict[Program, None] = OrderedDict()
        self._programs_lock = Lock()
        self._capabilities: Capabilities | None = None

    @property
    @abstractmethod
    def limits(self) -> Capabilities:
        """The capabilities that the driver reports, without the probed features."""

    @abstractmethod
    def build(self, jobs: Sequence[tuple[KernelSource, bytes | None]]) -> list[Built]:
        """Builds each source from its cached binary, or from its text if that is refused.

        Several threads may be here at once, and need not hold the device.
        """

    @property
    def binary_key(self) -> tuple[str, str]:
        """The identity and the version under which the cache holds its binaries."""
        return self.identity, self.driver_version

    @property
    def capabilities(self) -> Capabilities:
        if self._capabilities is None:
            return self.holding(self._probe)
        return self._capabilities

    def compile(self, sources: Sequence[KernelSource]) -> list[Program | DeviceError]:
        self.guard.enter()
        found: dict[KernelSource, Program | DeviceError] = {
            source: known for source in sources if (known := self._programs.get(source))
        }
        if missing := [source for source in dict.fromkeys(sources) if source not in found]:
            found |= self._build_through_cache(missing)
        self._programs_lock.holding(partial(self._remember, found))
        return [found[source] for source in sources]

    def check_compiler(self) -> None:
        """Raises unless the device builds a kernel: a listed device is not a working one.

        Only success is remembered, so that a repaired installation is noticed at once.
        """
        cache = open_cache()
        if cache.fact(self.identity, self.driver_version, "builds") is None:
            (built,) = self.holding(lambda: self.build([(self.trial, None)]))
            if isinstance(built.program, DeviceError):
                raise built.program
            cache.store_fact(self.identity, self.driver_version, "builds", "true")

    def _expect_kernels(self) -> None:
        """With an empty cache a model is sure to compile, so builders start during the probes."""
        if (count := self._builder_count()) and not open_cache().has_binaries(*self.binary_key):
            self._builders.start(count)

    def _builder_count(self) -> int:
        return 0 if self.builds_side_by_side else builder_count(self.limits.max_buffer_bytes)

    def _remember(self, found: dict[KernelSource, Program | DeviceError]) -> None:
        for source, program in found.items():
            # A failure is not remembered: its cause may pass, as a lack of memory does.
            if isinstance(program, Program):
                self._programs[source] = program
                self._recent.pop(program, None)
                self._recent[program] = None
        while len(self._recent) > KEPT_PROGRAMS:
            self._recent.popitem(last=False)

    def _probe(self) -> Capabilities:
        from tilework.backends.features import probe

        # Its kernels are the device's, and not those of the model that happens to come first.
        self._capabilities = self._capabilities or Counters().during(probe, self, self.limits)
        return self._capabilities

    def _build_through_cache(
        self, sources: Sequence[KernelSource]
    ) -> dict[KernelSource, Program | DeviceError]:
        cache, driver = open_cache(), self.binary_key
        binaries = {source: cache.binary(*driver, source.text) for source in sources}
        built: dict[KernelSource, Built] = {}

        def build_here(source: KernelSource) -> None:
            (built[source],) = self.build([(source, None)])

        def build_all() -> dict[KernelSource, bytes | None]:
            fresh = self._builders.binaries(uncached, self._builder_count(), build_here)
            jobs = [(x, binaries[x] or fresh.get(x)) for x in sources if x not in built]
            built.update(zip((source for source, _ in jobs), self.build(jobs), strict=True))
            return fresh

        cache.note_use(*driver, [x.text for x, binary in binaries.items() if binary is not None])
        uncached = [source for source, binary in binaries.items() if binary is None]
        fresh = compiling(len(uncached), build_all)
        new = {x.text: result.binary or fresh.get(x, result.binary) for x, result in built.items()}
        current_counters().compiles += sum(x is not None for x in new.values())
        cache.store_binaries(*driver, {text: x for text, x in new.items() if x is not None})
        return {source: result.program for source, result in built.items()}

    @cached_property
    def _builders(self) -> Builders:
        return Builders(self.backend, self.identity)

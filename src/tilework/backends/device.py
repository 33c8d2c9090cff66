"""The narrow interface that every back end implements."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple, TypeVar

from tilework.backends.process import ForkGuard
from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError
from tilework.core.kernel import Dialect, KernelSource
from tilework.core.types import Array

R = TypeVar("R")


class Device(ABC):
    """Somewhere to run: `id` is like "opencl:0", and `kind` is "gpu" or "cpu"."""

    id: str
    name: str
    backend: str
    kind: str
    guard: ForkGuard | None = None

    @abstractmethod
    def finish(self) -> None:
        """Waits for all queued work."""

    def warm_up(self) -> None:  # noqa: B027
        """Does now, in a thread of its own, what the first use would wait for."""

    def __repr__(self) -> str:
        return f"<Device {self.id}: {self.name}>"


class Buffer:
    """Device memory, freed when the last reference to it goes, from whichever thread."""

    nbytes: int


class Region(NamedTuple):
    """Part of a buffer. To be bound, its offset and size must be multiples of `ALIGNMENT`."""

    buffer: Buffer
    offset: int
    nbytes: int


class Program:
    """A compiled kernel."""


class LinkProgram(Program):
    """One of a compiled chain's kernels. A recording joins such launches where they are neighbours.

    Their groups cannot be resized.
    """

    def __init__(self, chain: Program, position: int) -> None:
        self.chain, self.position = chain, position


class Launch(ABC):
    """A program with its grid and integer arguments bound ahead of its runs."""

    #: As it was prepared.
    groups: int
    arguments: Sequence[int]

    @abstractmethod
    def bind(self, index: int, region: Region | None) -> None:
        """Sets one of the kernel's buffers and keeps it alive; `None` lets go of it."""


class Recording(list[Launch], ABC):
    """Launches that are replayed together, which a back end with command buffers submits at once.

    It follows their later bindings. Two launches depend on each other only where the region that
    one writes, which is its last, overlaps a region of the other.
    """

    @abstractmethod
    def resize(self, groups: Array, arguments: Array) -> None:
        """Sets each launch's groups, and all their arguments, end to end. Both are int32.

        Launches that are queued keep what they had.
        """


class Driver(Device):
    """A device behind a real driver, with one in-order queue.

    Unless it says otherwise, a method is called inside `holding`. Whatever the driver refuses is
    a `DeviceError`.
    """

    #: Names the hardware and the driver but not its version: tuned choices are stored under it.
    identity: str
    #: Everything else that shapes a compiled binary.
    driver_version: str
    #: The name of its entry in the table of families.
    family = "unknown"

    @property
    def borrows(self) -> bool:
        """Whether kernels are as quick on the host's own memory, so that `borrow` spares a copy."""
        return False

    @property
    def compiler_version(self) -> str | None:
        """Of a compiler that is no part of the driver. A newer one may have more features.

        If it is missing, which is `None`, the device runs only the kernels that the cache has.
        """
        return ""

    @property
    @abstractmethod
    def capabilities(self) -> Capabilities: ...

    @property
    @abstractmethod
    def dialect(self) -> Dialect: ...

    @abstractmethod
    def holding(self, action: Callable[[], R]) -> R:
        """Calls `action` with sole use of the device. It may be nested.

        Whichever line an exception comes from, the device is let go and stays usable.
        """

    def holding_briefly(self, action: Callable[[], R]) -> R:
        """`holding`, for an action that queues under a millisecond of work and waits for it.

        A CPU may do that work in the caller's thread.
        """
        return self.holding(action)

    @abstractmethod
    def allocate(self, nbytes: int) -> Buffer: ...

    def allocate_input(self, nbytes: int) -> Buffer:
        """For what the host writes before each run, and never reads."""
        return self.allocate(nbytes)

    def borrow(self, address: int, nbytes: int, *, is_written: bool) -> Buffer:
        """A buffer over the host's memory, which the caller keeps until the device has finished.

        Both numbers are multiples of `ALIGNMENT`, but a region that is only read may start at any
        word. What kernels wrote is sure to be there after a `read` into that same memory.
        """
        raise NotImplementedError

    @abstractmethod
    def write(self, region: Region, array: Array) -> None:
        """Queues a copy of a C-ordered array, which the caller may change once this returns."""

    def upload(self, array: Array, buffer: Buffer | int) -> Buffer | None:
        """Copies a C-ordered array while queued work runs, and without `holding`.

        It goes into a buffer that no queued work uses, or into a new one of so many bytes. A
        device that cannot do this, or would gain nothing by it, gives `None`.
        """
        return None

    @abstractmethod
    def read(self, copies: Sequence[tuple[Region, Array]]) -> None:
        """Waits once for queued work, and fills each C-ordered array from its region's start."""

    @abstractmethod
    def compile(self, sources: Sequence[KernelSource]) -> list[Program | DeviceError]:
        """Builds side by side where the driver can, through the cache of binaries.

        A source that does not build, or cannot run at its group size, gives its error. The caller
        need not hold the device, and other threads use it meanwhile.
        """

    @abstractmethod
    def prepare(
        self, program: Program, groups: int, arguments: Sequence[int], status: Buffer | None = None
    ) -> Launch:
        """`status` is for a kernel that counts or watches. A device has only one."""

    @abstractmethod
    def record(self, launches: Sequence[Launch], open_grids: Collection[int] = ()) -> Recording:
        """A launch is in at most one recording, and can still be queued without the others.

        `resize` may change the groups only of the launches whose positions are in `open_grids`.
        """

    @abstractmethod
    def launch(self, launches: Sequence[Launch]) -> None:
        """Queues a recording, or any launches; each sees all that the earlier ones wrote."""

    def flush(self) -> None:
        """Starts what is queued. Until this or a wait, a driver may hold it back."""

    @abstractmethod
    def time(self, launches: Sequence[Launch]) -> list[float]:
        """Runs launches in order and gives the seconds that each took on the device."""

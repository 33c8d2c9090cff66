"""Compiles in other processes, because a driver's compiler serves one thread at a time."""

import importlib
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import IO, Any

from tilework.backends.process import NO_CONSOLE, ForkGuard, private_output
from tilework.backends.progress import compiled
from tilework.core.errors import DeviceError
from tilework.core.kernel import KernelSource
from tilework.core.threads import in_background

#: Fewer kernels are done sooner than a process starts.
FEWEST_JOBS = 8
_MOST_BUILDERS = 12
# A driver opens its device for one process at a time, and holds up the others meanwhile.
_STARTED_AT_ONCE = 6
# Each builder opens the device, so small machines get few or none.
_HOST_BYTES_EACH, _DEVICE_BYTES_EACH = 4 << 30, 256 << 20
_IDLE_SECONDS = 10
_BROKEN = (OSError, EOFError, pickle.PickleError)

_Reply = queue.SimpleQueue[tuple[KernelSource, bytes | None]]


def builder_count(largest_buffer: int) -> int:
    """`TILEWORK_BUILDERS`, else what the machine can spare."""
    if wanted := os.environ.get("TILEWORK_BUILDERS"):
        if not wanted.isdecimal():
            raise DeviceError(f"TILEWORK_BUILDERS must be a number of processes, not {wanted!r}")
        return int(wanted)
    if sys.platform != "linux":
        return 0
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    spare_cores = len(os.sched_getaffinity(0)) - 2
    affordable = min(memory // _HOST_BYTES_EACH, largest_buffer // _DEVICE_BYTES_EACH)
    return max(min(spare_cores, affordable, _MOST_BUILDERS), 0)


class Builders:
    """Processes start for work that is here or expected, and leave after a while without any."""

    def __init__(self, backend: str, identity: str) -> None:
        self._device = backend, identity
        self._jobs: queue.SimpleQueue[tuple[KernelSource, _Reply]] = queue.SimpleQueue()
        #: A token for each thread that attends a process.
        self._attendants: set[object] = set()
        self._is_broken = False

    def start(self, count: int) -> bool:
        """Brings the processes nearer to this count, and tells whether there will be any."""
        missing = 0 if self._is_broken else min(count - len(self._attendants), _STARTED_AT_ONCE)
        for _ in range(missing):
            in_background(self._attend)
        return missing > 0 or bool(self._attendants)

    def binaries(
        self, sources: Sequence[KernelSource], count: int, here: Callable[[KernelSource], None]
    ) -> dict[KernelSource, bytes | None]:
        """The caller builds its share through `here`, so it never waits for a process to start.

        A source that a builder could not build has no binary, and the caller's try says why.
        """
        kernels = sum(source.kernels for source in sources)
        wanted = min(count, kernels // 2, len(sources) - 1) if kernels >= FEWEST_JOBS else 0
        if not self.start(wanted):
            return {}
        replies = _Reply()
        binaries: dict[KernelSource, bytes | None] = {}

        def collect() -> None:
            source, binary = replies.get()
            binaries[source] = binary
            if binary:
                compiled()

        for source in sorted(sources, key=lambda source: -len(source.text)):
            self._jobs.put((source, replies))
        with suppress(queue.Empty):
            while True:
                source, reply = self._jobs.get_nowait()
                reply.put((source, None))
                if source in sources:
                    here(source)
                while not replies.empty():
                    collect()
        while len(binaries) < len(set(sources)):
            collect()
        return binaries

    def _attend(self) -> None:
        self._attendants.add(token := object())
        try:
            # In a session of its own, Ctrl-C does not reach it: it leaves when its input ends.
            with subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *self._device],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
                creationflags=NO_CONSOLE,
            ) as process:
                assert process.stdin is not None and process.stdout is not None
                # Its first reply shows whether this driver gives binaries at all.
                self._is_broken = pickle.load(process.stdout) is None
                while not self._is_broken:
                    self._pass_on(process.stdin, process.stdout)
        except queue.Empty:
            pass
        except _BROKEN:
            self._is_broken = True
        finally:
            self._attendants.remove(token)

    def _pass_on(self, requests: IO[bytes], replies: IO[bytes]) -> None:
        source, reply = self._jobs.get(timeout=_IDLE_SECONDS)
        binary = None
        try:
            _send(source, requests)
            binary = pickle.load(replies)
        finally:
            reply.put((source, binary))


def _send(message: Any, pipe: IO[bytes]) -> None:
    pickle.dump(message, pipe)
    pipe.flush()


def _serve(backend: str, identity: str) -> None:
    replies = private_output()
    listed = importlib.import_module(f"tilework.backends.{backend}.loader").list_drivers(
        ForkGuard(backend)
    )
    driver = next(x for x in listed if getattr(x, "identity", None) == identity)
    with suppress(EOFError):
        source = driver.trial
        while True:
            _send(driver.holding(partial(driver.build, [(source, None)]))[0].binary, replies)
            source = pickle.load(sys.stdin.buffer)


if __name__ == "__main__":
    _serve(*sys.argv[1:])

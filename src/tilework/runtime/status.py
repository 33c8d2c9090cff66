"""A few words on the device, by which queued work proves that it ran and stayed finite.

A launch adds one to the first as it ends, and a watched one sets the second if it writes an
infinity or a NaN. Both come back with each read, so nothing waits for them alone. A GPU that is
reset drops work, often with no error, and the count then falls short. An upload that no launch
need follow is followed by a stamp in one of the other words.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Driver, Launch, R, Region
from tilework.core.capabilities import ALIGNMENT
from tilework.core.counters import current_counters
from tilework.core.errors import DeviceError
from tilework.core.types import Array
from tilework.runtime.plan import KernelCall

_LOST = (
    "the device did not finish its work, as when a GPU is reset after a kernel that ran too long; "
    "what it had queued must be computed again"
)
# A run that may have to be examined keeps its inputs alive, so only so many stay unread.
_MOST_SUSPECTS, _MOST_SUSPECT_BYTES = 32, 256 << 20
#: Small results lie behind the words, so that one copy brings them all.
ROOM_BYTES = 256 << 10
_FIRST_STAMP, _WORDS = 2, ALIGNMENT // 4


class Batch:
    """The work that is queued between two reads."""

    def __init__(self, start: int, unsure: int = 0) -> None:
        #: The device's count before it.
        self.start = start
        #: The fewest and the most launches. They differ if an exception came while queueing.
        self.launches = 0, unsure
        self.stamps: list[int] = []
        self.is_lost = False
        #: Each watched run's examination, which raises if that run's results are wrong.
        self.suspects: dict[object, Callable[[], None]] = {}
        self.suspect_bytes = 0


class Launches(NamedTuple):
    """Some that are queued together."""

    launches: Sequence[Launch]
    calls: Sequence[KernelCall]
    #: How many of them count themselves.
    counted: int
    is_watched: bool

    @staticmethod
    def of(launches: Sequence[Launch], calls: Sequence[KernelCall]) -> Launches:
        texts = [call.text for call in calls]
        return Launches(launches, calls, sum(x.counts for x in texts), any(x.watch for x in texts))

    @staticmethod
    def joined(parts: Sequence[Launches]) -> Launches:
        launches = [launch for part in parts for launch in part.launches]
        return Launches.of(launches, [call for part in parts for call in part.calls])

    def bursts(self) -> list[Launches]:
        """What lies between two flushes."""
        starts = [i for i, call in enumerate(self.calls) if call.follows_flush or not i]
        spans = itertools.starmap(slice, itertools.pairwise([*starts, len(self.calls)]))
        return [Launches.of(self.launches[span], self.calls[span]) for span in spans]


class Receipt(NamedTuple):
    """A run that a tensor depends on. `run` is `None` for all those that are not watched."""

    batch: Batch
    run: object = None


class Status:
    """All launches and reads go through here. The caller holds the device, except for `check`."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self.buffer = driver.allocate(ALIGNMENT + ROOM_BYTES)
        self._region = Region(self.buffer, 0, ALIGNMENT + ROOM_BYTES)
        self._copy = np.empty(self._region.nbytes, np.uint8)
        self._words = self._copy[:ALIGNMENT].view(np.uint32)
        driver.write(self._region, np.zeros(_WORDS, np.uint32))
        self._stamps = itertools.count(1)
        self._batch = Batch(0)
        self._own: tuple[Batch | None, frozenset[Receipt]] = None, frozenset()
        #: How often work has been lost. Uploads from before the last time may be among it.
        self.losses = 0
        #: A watched launch may have raised the alarm since the last read.
        self.is_armed = False

    def queue(self, burst: Launches) -> None:
        """A flush or a read must follow."""
        self._counted(self._driver.launch, burst, 1)

    def launch(self, launches: Launches) -> None:
        for burst in launches.bursts():
            self.queue(burst)
            self._driver.flush()

    def time(self, launches: Launches) -> list[float]:
        """A driver whose clock was disturbed runs them again."""
        bursts = launches.bursts()
        current_counters().waits += len(bursts)
        return [x for burst in bursts for x in self._counted(self._driver.time, burst, 2)]

    def read(self, copies: Sequence[tuple[Region, Array]]) -> bool:
        """Fills the arrays, and tells whether the alarm was raised. Raises if work was lost."""
        batch, end, near, far = self._batch, self._words.nbytes, [], []
        for region, array in copies:
            if region.buffer is self.buffer:
                near.append((region.offset, array))
                end = max(end, region.offset + array.nbytes)
            else:
                far.append((region, array))
        fewest, most = batch.launches
        current_counters().waits += 1
        # A read that is dropped must not leave a count that passes.
        self._words[0] = (batch.start - 1) % 2**32
        try:
            self._driver.read([*far, (self._region, self._copy[:end])])
        except DeviceError:
            self._lose(Batch(batch.start, most))
            raise
        count, alarm, *stamps = self._words[: _FIRST_STAMP + len(batch.stamps)].tolist()
        finished = (count - batch.start) % 2**32
        if not fewest <= finished <= most or stamps != batch.stamps:
            was_read = finished != 2**32 - 1
            self._lose(Batch(count) if was_read else Batch(batch.start, most))
            raise DeviceError(_LOST)
        if not alarm:
            batch.suspects.clear()
        self._batch = Batch(count)
        if alarm:
            self._driver.write(self._region, np.array([count, 0], np.uint32))
        self.is_armed = False
        for offset, array in near:
            array[...] = np.ndarray(array.shape, array.dtype, self._copy, offset)
        return bool(alarm)

    def stamp(self) -> Receipt:
        """After an upload, so that its loss shows too."""
        if _FIRST_STAMP + len(self._batch.stamps) == _WORDS:
            self.read([])
        batch, stamp = self._batch, next(self._stamps) % 2**32
        word = Region(self.buffer, 4 * (_FIRST_STAMP + len(batch.stamps)), 4)
        self._driver.write(word, np.array([stamp], np.uint32))
        batch.stamps.append(stamp)
        return Receipt(batch)

    def receipts(self, inherited: Sequence[Receipt]) -> frozenset[Receipt]:
        """For the results of the latest run, which depend on the `inherited` ones too."""
        if self._own[0] is not self._batch:
            self._own = self._batch, frozenset([Receipt(self._batch)])
        own = self._own[1]
        return own | self.unsettled(inherited) if inherited else own

    def suspect(self, examine: Callable[[], None], nbytes: int) -> Receipt:
        """For a watched run, whose examination holds so many bytes."""
        batch, run = self._batch, object()
        batch.suspects[run] = examine
        batch.suspect_bytes += nbytes
        if len(batch.suspects) >= _MOST_SUSPECTS or batch.suspect_bytes >= _MOST_SUSPECT_BYTES:
            self.read([])
        return Receipt(batch, run)

    def unsettled(self, receipts: Iterable[Receipt]) -> frozenset[Receipt]:
        """Without those whose runs are known to be right."""
        now = self._batch
        return frozenset(
            [x for x in receipts if x.batch is now or x.batch.is_lost or x.run in x.batch.suspects]
        )

    def check(self, receipts: Iterable[Receipt]) -> bool:
        """Whether these runs are known to be right. Raises if one is known to have gone wrong."""
        now, are_right = self._batch, True
        for batch, run in receipts:
            if batch.is_lost:
                raise DeviceError(_LOST)
            if batch is now:
                are_right = False
            elif examine := batch.suspects.get(run):
                examine()
                batch.suspects.pop(run, None)
        return are_right

    def _counted(self, run: Callable[[Sequence[Launch]], R], launches: Launches, tries: int) -> R:
        batch = self._batch
        fewest, most = batch.launches
        self.is_armed |= launches.is_watched
        most += tries * launches.counted
        batch.launches = fewest, most
        result = run(launches.launches)
        batch.launches = fewest + launches.counted, most
        current_counters().launches += len(launches.launches)
        return result

    def _lose(self, following: Batch) -> None:
        self._batch.is_lost = True
        self._batch.suspects.clear()
        self.losses += 1
        self._batch = following


@functools.cache
def status_of(driver: Driver) -> Status:
    """The first caller holds the device."""
    return Status(driver)

"""The device memory that the plans of one model share."""

import os
import weakref
from collections import deque
from collections.abc import Hashable, Iterable, Iterator, Sequence
from functools import partial
from typing import Protocol

from tilework.backends.device import Buffer, Driver, Region
from tilework.core.threads import Job, in_background
from tilework.core.types import Array
from tilework.graph.value import Value
from tilework.kernels.codegen.buffers import packed_bytes
from tilework.runtime.resident import Allocation, check_fits, padded, pool_of
from tilework.runtime.status import status_of

_PACKING_THREADS = min(os.cpu_count() or 1, 8)
# Packs in the making are this share of all at most, so that the host never has a second copy.
_PACKING_SHARE, _FEW_BYTES = 0.25, 1 << 18


class User(Protocol):
    def vacate(self) -> None:
        """Lets go of the workspace's blocks."""


class Workspace:
    """Plans run one at a time on an in-order queue, so they all use the same blocks.

    The caller holds the device, except for `weights`.
    """

    def __init__(self, driver: Driver, origin: object = None) -> None:
        """`origin` marks its plans' results."""
        self.driver = driver
        self.status = status_of(driver)
        self._losses = self.status.losses
        self.origin = origin
        self.users: weakref.WeakSet[User] = weakref.WeakSet()
        #: Goes up before a block is replaced, so that no plan can take itself to be still bound.
        self.generation = 0
        self._blocks: dict[Hashable, Buffer] = {}
        self._weights: weakref.WeakValueDictionary[bytes, Allocation] = (
            weakref.WeakValueDictionary()
        )

    @property
    def is_intact(self) -> bool:
        """False once the device has lost work, which may have included uploads of weights."""
        return self._losses == self.status.losses

    def reserve(self, name: Hashable, nbytes: int, *, is_input: bool = False) -> Buffer:
        """A block of at least this size. To grow, it is first taken from every plan."""
        if name in self._blocks and self._blocks[name].nbytes < nbytes:
            self.generation += 1
            for user in list(self.users):
                user.vacate()
            self.users.clear()
            del self._blocks[name]
        if name not in self._blocks:
            self._blocks[name] = pool_of(self.driver).new_buffer(nbytes, is_input=is_input)
        return self._blocks[name]

    def weights(self, packs: Iterable[Value]) -> dict[bytes, Allocation]:
        """Packed constants by digest, each uploaded once and kept while some plan holds it."""
        wanted, device = {pack.digest: pack for pack in packs}, self.driver.capabilities
        held = {digest: memory for digest in wanted if (memory := self._weights.get(digest))}
        missing = [pack for digest, pack in wanted.items() if digest not in held]
        for pack in missing:
            check_fits(pack.form, device)
        for pack, job in _packing(missing):
            memory = self.driver.holding(
                partial(self._uploaded, job.result(), padded(pack.form.nbytes))
            )
            del job
            held[pack.digest] = self._weights[pack.digest] = memory
        if missing:
            self.driver.holding(self.status.stamp)
        return held

    def _uploaded(self, array: Array, size: int) -> Allocation:
        memory = Allocation(Region(pool_of(self.driver).new_buffer(size), 0, size))
        self.driver.write(memory.region, array)
        return memory

    @property
    def weight_bytes(self) -> int:
        # Another thread may be adding some.
        return sum(x.region.nbytes for held in self._weights.valuerefs() if (x := held()))


def _packing(packs: Sequence[Value]) -> Iterator[tuple[Value, Job[Array]]]:
    """Each with the job that packs it. Other threads have started on the next few."""
    room = _PACKING_SHARE * sum(pack.form.nbytes for pack in packs)
    started: deque[tuple[Value, Job[Array]]] = deque()
    # All others would wait for a table that fills the room by itself, so it is made beside them.
    table = max(packs, key=lambda pack: pack.form.nbytes, default=None)
    aside = [_started(table)] if table is not None and table.form.nbytes > room else []
    for pack in packs:
        if aside and pack is table:
            continue
        while started and (
            len(started) > _PACKING_THREADS
            or pack.form.nbytes + sum(x.form.nbytes for x, _ in started) > room
        ):
            yield started.popleft()
        started.append(_started(pack))
    started += aside
    while started:
        yield started.popleft()


def _started(pack: Value) -> tuple[Value, Job[Array]]:
    job = Job(partial(packed_bytes, pack))
    if pack.form.nbytes > _FEW_BYTES:
        in_background(job.attempt)
    return pack, job


_common: dict[Driver, Workspace] = {}


def common_workspace(driver: Driver) -> Workspace:
    """For single operators, whose many cached plans would otherwise each keep a block."""
    if driver not in _common or not _common[driver].is_intact:
        _common[driver] = Workspace(driver)
    return _common[driver]

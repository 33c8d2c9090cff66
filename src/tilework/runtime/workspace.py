"""The device memory that the plans of one model share."""

import weakref
from collections.abc import Hashable, Iterable, Sequence
from functools import partial
from itertools import accumulate
from typing import Protocol

from tilework.backends.device import Buffer, Driver, Region
from tilework.core.types import Array
from tilework.graph.value import Value
from tilework.runtime.packing import packing
from tilework.runtime.resident import Allocation, check_fits, padded, pool_of
from tilework.runtime.status import status_of

# A shared buffer lasts as long as any of its weights, so large ones have their own.
_SMALL_BYTES = 256 << 10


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
        if "chain" in device.features and missing:
            held |= self.driver.holding(partial(self._side_by_side, missing))
        for pack, offset, job in packing(missing):
            self.driver.holding(partial(self._upload, held, pack, offset, job.result()))
            del job
        self._weights.update(held)
        if missing:
            self.driver.holding(self.status.stamp)
        return held

    def _upload(self, held: dict[bytes, Allocation], pack: Value, offset: int, data: Array) -> None:
        size = padded(pack.form.nbytes)
        if pack.digest not in held:
            held[pack.digest] = Allocation(Region(pool_of(self.driver).new_buffer(size), 0, size))
        buffer, start, _ = held[pack.digest].region
        self.driver.write(Region(buffer, start + offset, size - offset), data)

    def _side_by_side(self, packs: Sequence[Value]) -> dict[bytes, Allocation]:
        """One buffer for the small ones, since a chain takes longer to queue with each."""
        small = {x.digest: n for x in packs if (n := padded(x.form.nbytes)) <= _SMALL_BYTES}
        starts = [0, *accumulate(small.values())]
        if not 0 < starts[-1] <= self.driver.capabilities.max_buffer_bytes:
            return {}
        block = pool_of(self.driver).new_buffer(starts[-1])
        regions = map(partial(Region, block), starts, small.values())
        return dict(zip(small, map(Allocation, regions), strict=True))

    @property
    def weight_bytes(self) -> int:
        # Another thread may be adding some.
        return sum(x.region.nbytes for held in self._weights.valuerefs() if (x := held()))


_common: dict[Driver, Workspace] = {}


def common_workspace(driver: Driver) -> Workspace:
    """For single operators, whose many cached plans would otherwise each keep a block."""
    if driver not in _common or not _common[driver].is_intact:
        _common[driver] = Workspace(driver)
    return _common[driver]

"""The device memory that the plans of one model share."""

import weakref
from collections.abc import Hashable
from typing import Protocol

from tilework.backends.device import Buffer, Driver, Region
from tilework.graph.value import Value
from tilework.kernels.codegen.signature import packed_bytes
from tilework.runtime.resident import Lease, check_fits, padded


class Tenant(Protocol):
    def vacate(self) -> None:
        """Lets go of the workspace's blocks."""


class Workspace:
    """Plans run one at a time on an in-order queue, so they all use the same blocks.

    The caller holds the device's lock.
    """

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self.tenants: weakref.WeakSet[Tenant] = weakref.WeakSet()
        self._blocks: dict[Hashable, Buffer] = {}
        self._weights: weakref.WeakValueDictionary[bytes, Lease] = weakref.WeakValueDictionary()

    def reserve(self, name: Hashable, nbytes: int) -> Buffer:
        """A block of at least this size. To grow, it is first taken from every plan."""
        if name in self._blocks and self._blocks[name].nbytes < nbytes:
            for tenant in list(self.tenants):
                tenant.vacate()
            self.tenants.clear()
            del self._blocks[name]
        if name not in self._blocks:
            self._blocks[name] = self.driver.allocate(nbytes)
        return self._blocks[name]

    def weights(self, pack: Value) -> Lease:
        """Packed constants, uploaded once. They stay for as long as some plan holds them."""
        lease = self._weights.get(pack.digest)
        if lease is None:
            check_fits(pack.form, self.driver.capabilities)
            size = padded(pack.size)
            lease = Lease(Region(self.driver.allocate(size), 0, size))
            self.driver.write(lease.region, packed_bytes(pack, self.driver.capabilities))
            self._weights[pack.digest] = lease
        return lease

    @property
    def weight_bytes(self) -> int:
        return sum(lease.region.nbytes for lease in self._weights.values())

"""Tensors that stay on a device between runs, and the pool that their memory comes from."""

from __future__ import annotations

import functools
import operator
import weakref
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Protocol

import numpy as np

from tilework.backends.device import Buffer, Device, Driver, Region
from tilework.core.capabilities import ALIGNMENT, MAX_INDEX, Capabilities
from tilework.core.errors import DeviceError
from tilework.core.spec import Form
from tilework.core.types import Array, Shape
from tilework.graph.parts.boxes import in_slabs, parts_of
from tilework.runtime.recycling import new_array
from tilework.runtime.status import Receipt, status_of

_SPARE_BYTES = 1 << 30
_SPARE_BUFFERS = 64
# A loop may hold several large results at once, so spares beyond the limit last so many calls.
_GRACE_CALLS = 64
_IDLE_BYTES = 16 << 20
_SIZE_BITS = 4
_NBYTES = operator.attrgetter("nbytes")


def padded(nbytes: int) -> int:
    return max(-(-nbytes // ALIGNMENT), 1) * ALIGNMENT


def check_fits(form: Form, capabilities: Capabilities) -> None:
    """Refuses a tensor that one buffer cannot hold, or that 32-bit indices cannot reach."""
    if form.nbytes > capabilities.max_buffer_bytes:
        limit = capabilities.max_buffer_bytes
        raise DeviceError(f"a tensor of {form} exceeds the device's largest buffer, {limit} bytes")
    check_size(form)


def check_size(form: Form) -> None:
    if form.size > MAX_INDEX:
        raise DeviceError(f"a tensor of {form} has more elements than 32-bit indices can reach")


def slab_forms(form: Form, most_bytes: int) -> list[Form]:
    return [x.form for x in parts_of(in_slabs(form, most_bytes))]


def slabs_of(array: Array, most_bytes: int) -> list[Array]:
    """Views of a plain array, each of which fits a buffer."""
    forms = slab_forms(Form(array.shape, array.dtype), most_bytes)
    runs = np.split(array.reshape(-1), list(accumulate(x.size for x in forms[:-1])))
    return [run.reshape(form.shape) for run, form in zip(runs, forms, strict=True)]


class Allocation:
    """Memory from a pool, which goes back to it when the last reference goes."""

    __slots__ = ("__weakref__", "region")
    #: Whether the pool keeps its buffer afterwards.
    is_pooled = False

    def __init__(self, region: Region) -> None:
        self.region = region


class _Pooled(Allocation):
    __slots__ = ("_returned",)
    is_pooled = True

    def __init__(self, region: Region, returned: deque[Buffer]) -> None:
        self.region, self._returned = region, returned

    def __del__(self) -> None:
        if hasattr(self, "_returned"):
            self._returned.append(self.region.buffer)


class Binder(Protocol):
    def unbind(self) -> None:
        """Lets go of the pool's buffers."""


class Pool:
    """Keeps some freed buffers, because drivers allocate far more slowly than they launch.

    The queue is in order, so a buffer can be handed out again while work that reads it is queued.
    """

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        # Finalizers run in any thread and at any moment, so they only append here.
        self._returned: deque[Buffer] = deque()
        self._spare: list[Buffer] = []
        # A tensor that dies in a cycle would take its buffer along, and return it already freed.
        self._lent: set[Buffer] = set()
        self._limit = min(_SPARE_BYTES, driver.capabilities.max_buffer_bytes // 2)
        self._calls_beyond = 0
        #: Plans whose launches still have their last run's buffers, as the next may bring the same.
        self.binders: set[weakref.ref[Binder]] = set()

    def allocate(self, nbytes: int) -> Allocation:
        """The caller holds the device's lock."""
        return self.allocate_all([nbytes])[0]

    def allocate_all(self, sizes: Sequence[int]) -> list[Allocation]:
        """A call's results: there is room for as many spares as the next such call needs."""
        self._collect()
        found = list(map(self._take, map(_capacity, sizes)))
        if self._spare:
            self._trim(sizes, all(found))
        else:
            self._calls_beyond = 0
        return list(map(self._lend, sizes, found))

    def _lend(self, size: int, spare: Buffer | None) -> Allocation:
        buffer = spare or self.new_buffer(_capacity(size))
        region = Region(buffer, 0, buffer.nbytes)
        if size > self._limit:
            return Allocation(region)
        allocation = _Pooled(region, self._returned)
        self._lent.add(buffer)
        return allocation

    def _trim(self, sizes: Sequence[int], were_found: bool) -> None:
        spare = self._spare
        if (surplus := len(spare) - max(_SPARE_BUFFERS, len(sizes))) > 0:
            self._drop(surplus)
        # A size that no spare has suggests that shapes are changing, and old ones will not return.
        limit = self._limit if were_found else min(self._limit, max(_IDLE_BYTES, 2 * sum(sizes)))
        excess = sum(map(_NBYTES, spare)) - limit
        self._calls_beyond = self._calls_beyond + 1 if excess > 0 else 0
        while excess > 0 and not (were_found and self._calls_beyond < _GRACE_CALLS):
            excess -= spare[0].nbytes
            self._drop(1)

    def _drop(self, count: int) -> None:
        """The oldest spares."""
        for reference in list(self.binders):
            if binder := reference():
                binder.unbind()
        self.binders.clear()
        del self._spare[:count]

    def _collect(self) -> None:
        while self._returned:
            returned = self._returned.popleft()
            self._lent.discard(returned)
            self._spare.append(returned)

    def _take(self, capacity: int) -> Buffer | None:
        for place in reversed(range(len(self._spare))):
            if self._spare[place].nbytes == capacity:
                return self._spare.pop(place)
        return None

    def new_buffer(self, size: int, *, is_input: bool = False) -> Buffer:
        """One that does not come back to the pool. Spares give way to it if memory is short."""
        allocate = self._driver.allocate_input if is_input else self._driver.allocate
        try:
            return allocate(size)
        except DeviceError:
            self._collect()
            self._drop(len(self._spare))
            return allocate(size)


@functools.lru_cache(1024)
def _capacity(nbytes: int) -> int:
    """Small buffers come in few sizes, so that a tensor which grows mostly finds a spare."""
    size = padded(nbytes)
    unit = 1 << max(size.bit_length() - _SIZE_BITS, 0) if size < _IDLE_BYTES else 1
    return -(-size // unit) * unit


@functools.cache
def pool_of(driver: Driver) -> Pool:
    return Pool(driver)


# A frozen one takes five times as long to make.
@dataclass(eq=False)
class Resident:
    """An immutable tensor on a device. On the reference device its memory is an array."""

    device: Device
    form: Form
    memory: Allocation | Array
    #: The runs that made it, if the host had not seen their outcome then.
    receipts: frozenset[Receipt] = frozenset()
    #: Stands for the executor that made it.
    origin: object = None

    @staticmethod
    def upload(array: Array, device: Device) -> Resident:
        """Copies an array that `plain_array` has passed."""
        form = Form(array.shape, array.dtype)
        if not isinstance(device, Driver):
            return Resident(device, form, array.copy())
        if array.nbytes > (most := device.capabilities.max_buffer_bytes):
            return Slabs.of(form, [Resident.upload(x, device) for x in slabs_of(array, most)])
        return device.holding(functools.partial(_uploaded, array, form, device))

    @property
    def shape(self) -> Shape:
        return self.form.shape

    @property
    def region(self) -> Region:
        assert isinstance(self.memory, Allocation)
        return self.memory.region

    def download(self) -> Array:
        if not isinstance(self.memory, Allocation):
            return self.memory.reshape(self.shape).copy()
        device = self.device
        assert isinstance(device, Driver)
        array = new_array(self.form) if device.borrows else np.empty(*self.form)
        _read(device, [(self.region, array)], self.receipts)
        return array

    def reshaped(self, shape: Shape) -> Resident:
        """The same memory under another shape of the same size."""
        return replace(self, form=Form(shape, self.form.dtype))


@dataclass(eq=False, kw_only=True)
class Slabs(Resident):
    """A tensor that no buffer holds. Its `memory` is only that of the first of its slabs.

    They follow from its form, so it has other slabs under another shape.
    """

    slabs: tuple[Resident, ...] = field(repr=False)

    @staticmethod
    def of(form: Form, slabs: Sequence[Resident]) -> Slabs:
        receipts = frozenset(receipt for x in slabs for receipt in x.receipts)
        return Slabs(slabs[0].device, form, slabs[0].memory, receipts, slabs=tuple(slabs))

    def download(self) -> Array:
        device, array = self.device, np.empty(*self.form)
        assert isinstance(device, Driver)
        places = slabs_of(array, device.capabilities.max_buffer_bytes)
        copies = [(x.region, place) for x, place in zip(self.slabs, places, strict=True)]
        _read(device, copies, self.receipts)
        return array


Data = Array | Resident


def _uploaded(array: Array, form: Form, driver: Driver) -> Resident:
    check_fits(form, driver.capabilities)
    allocation = pool_of(driver).allocate(array.nbytes)
    driver.write(allocation.region, array)
    return Resident(driver, form, allocation, frozenset([status_of(driver).stamp()]))


def _read(driver: Driver, copies: list[tuple[Region, Array]], receipts: Iterable[Receipt]) -> None:
    """Fills the arrays in one wait, and raises if a run that made them went wrong."""
    driver.holding(lambda: status_of(driver).read(copies))
    status_of(driver).check(receipts)


def check_inputs(inputs: Iterable[Data]) -> None:
    """Raises for a tensor that is known to be wrong. The caller does not hold the device."""
    checked, left = None, frozenset[Receipt]()
    for item in inputs:
        if isinstance(item, Resident) and (receipts := item.receipts):
            # The results of one run share theirs.
            if receipts is not checked:
                left = frozenset() if status_of(item.device).check(receipts) else receipts
            checked, item.receipts = receipts, left


def form_of(data: Data) -> Form:
    return data.form if isinstance(data, Resident) else Form(data.shape, data.dtype)


def on_host(data: Data) -> Array:
    return data.download() if isinstance(data, Resident) else data


def all_on_host(items: Sequence[Data]) -> list[Array]:
    """In one wait, if they are plain tensors of one device."""
    tensors = [x for x in items if type(x) is Resident]
    if len(tensors) < max(len(items), 1) or not isinstance(device := tensors[0].device, Driver):
        return list(map(on_host, items))
    copies = [(x.region, np.empty(*x.form)) for x in tensors]
    _read(device, copies, (receipt for x in tensors for receipt in x.receipts))
    return [array for _, array in copies]

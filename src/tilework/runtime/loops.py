"""Runs a loop: each trip is a call of its body, on tensors that stay on the device."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np

from tilework.backends.device import Device, Driver, Region
from tilework.core.errors import InputError
from tilework.core.spec import Form
from tilework.core.symbols import is_open
from tilework.core.types import Array
from tilework.graph.loops import MAX_TRIPS, Loop, check_trips
from tilework.graph.shape_arithmetic import MAX_ELEMENTS
from tilework.runtime.resident import Allocation, Data, Resident, form_of, on_host, padded, pool_of
from tilework.runtime.status import Receipt, status_of

if TYPE_CHECKING:
    from tilework.runtime.stages import Call, Run, Stage

#: A block of rows, if the loop has a bound on its trips and if it has none.
_LARGEST_BLOCK_BYTES, _USUAL_BLOCK_BYTES = 64 << 20, 1 << 20
# The host must not get so far ahead that the queue takes much memory, or delays an interrupt.
_QUEUED_TRIPS = 1024


def stays_on_host(form: Form) -> bool:
    """A counter, a size or a condition, which the host may have to decide by."""
    return form.dtype.kind in "iub" and not is_open(form.size) and form.size <= MAX_ELEMENTS


def in_slots(rows: Form) -> Form:
    """How a scan's rows are stored. Each starts where a launch can bind it."""
    (count, *row), dtype = rows
    return Form((count, padded(Form(tuple(row), dtype).nbytes) // dtype.itemsize), dtype)


@dataclass
class Trips:
    """Those of all the loops of one call."""

    device: Device
    #: Brings a call of a loop's body to its last stage.
    find: Callable[[Loop, Sequence[Data], Trips], Call]
    count: int = 0
    #: For each stage of a body: its first run, and how often it has run.
    runs: dict[Stage, Run] = field(default_factory=dict)
    times: dict[Stage, int] = field(default_factory=dict)

    def run(self, loop: Loop, operands: Sequence[Data]) -> list[tuple[Data, Form]]:
        """The last carried values, and then the scans `in_slots`, unless there was no trip."""
        most, going, *inputs = (on_host(x) if stays_on_host(form_of(x)) else x for x in operands)
        bound = int(on_host(most))
        scans = [_Scan(self.device, bound) for _ in range(loop.scans)]

        def slot(position: int, form: Form) -> Allocation | None:
            return scans[position].next_slot(form) if position < len(scans) else None

        number = 0
        while number < bound and on_host(going):
            self.count += 1
            check_trips(self.count)
            if not self.count % _QUEUED_TRIPS:
                self.device.finish()
            call = self.find(loop, [np.array(number, np.int32), *inputs], self)
            results = self._last_run(call).results(True, place=slot)
            for scan, row in zip(scans, results, strict=False):
                scan.add(row)
            going, *inputs[: loop.carried] = results[len(scans) :]
            number += 1
        carried = [(x, form_of(x)) for x in inputs[: loop.carried]]
        return carried + [scan.result() for scan in scans if number]

    def _last_run(self, call: Call) -> Run:
        assert call.last
        for stage in (*call.questions, call.last):
            if stage not in self.runs:
                self.runs[stage] = call.run_of(stage)
            self.times[stage] = self.times.get(stage, 0) + 1
        return call.run_of()


class _Slot(Allocation):
    """A row of a block, which it keeps alive."""

    __slots__ = ("block",)

    def __init__(self, block: Allocation, offset: int, nbytes: int) -> None:
        super().__init__(Region(block.region.buffer, block.region.offset + offset, nbytes))
        self.block = block


class _Scan:
    """Each trip writes its row straight into a block. A block that is full moves to the host."""

    def __init__(self, device: Device, bound: int) -> None:
        self._device, self._bound = device, bound
        self._row: Form | None = None
        self._moved: list[Array] = []
        self._slot: _Slot | None = None
        self._used = 0
        self._receipts: frozenset[Receipt] = frozenset()

    def next_slot(self, form: Form) -> Allocation:
        """The caller holds the device."""
        self._check(form)
        stride, block = padded(form.nbytes), self._slot.block if self._slot else None
        if block and (self._used + 1) * stride > block.region.nbytes:
            self._moved.append(self._filled().download())
            block, self._used = None, 0
        if block is None:
            room = _LARGEST_BLOCK_BYTES if self._bound <= MAX_TRIPS else _USUAL_BLOCK_BYTES
            assert isinstance(self._device, Driver)
            room = min(room, self._device.capabilities.max_buffer_bytes)
            count = min(max(room // stride, 1), self._bound)
            block = pool_of(self._device).allocate(count * stride)
        self._slot = _Slot(block, self._used * stride, stride)
        return self._slot

    def add(self, row: Data) -> None:
        assert isinstance(row, Resident)
        device, slot = self._device, self._slot
        if not (isinstance(device, Driver) and slot):
            self._check(row.form)
            self._moved.append(np.zeros(*in_slots(Form((1, *row.shape), row.form.dtype))))
            self._moved[-1][0, : row.form.size] = row.download().ravel()
            return
        if row.memory is not slot:
            # The plan has found it equal to another of its tensors.
            array = row.download()
            device.holding(lambda: device.write(slot.region, array))
        self._used += 1
        self._receipts = status_of(device).unsettled(self._receipts | row.receipts)

    def result(self) -> tuple[Data, Form]:
        assert self._row
        data: Data
        if self._moved:
            data = np.concatenate(self._moved + ([self._filled().download()] if self._used else []))
        else:
            data = self._filled()
        return data, Form((data.shape[0], *self._row.shape), self._row.dtype)

    def _filled(self) -> Resident:
        assert self._row and self._slot
        form = in_slots(Form((self._used, *self._row.shape), self._row.dtype))
        return Resident(self._device, form, self._slot.block, self._receipts)

    def _check(self, form: Form) -> None:
        if self._row not in (None, form):
            raise InputError(f"a loop's scan output changes from {self._row} to {form}")
        self._row = form

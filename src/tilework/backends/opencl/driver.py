"""An OpenCL device as a `Driver`."""

import ctypes
import os
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import cast

import numpy as np
import pyopencl as cl

from tilework.backends.common import (
    MAX_GROUP_SIZE,
    Built,
    CachingDriver,
    bytes_of,
    noted,
    without_versions,
)
from tilework.backends.device import Buffer, Launch, LinkProgram, Program, R, Recording, Region
from tilework.backends.opencl import reported
from tilework.backends.opencl.calls import buffer_at, create_context
from tilework.backends.opencl.chains import Counts, Link
from tilework.backends.opencl.dialect import OpenCLDialect, subgroup_size
from tilework.backends.opencl.immediate import ImmediateQueue, immediate_queue
from tilework.backends.opencl.launches import OpenCLLaunch, OpenCLRecording, enqueue
from tilework.backends.opencl.programs import OpenCLBuffer, OpenCLProgram, build_program
from tilework.backends.opencl.runtimes import INTEL_TARGET, POCL, usable_instructions
from tilework.backends.opencl.transfer import (
    DirectTransfer,
    MappedTransfer,
    StagedTransfer,
    bring_up_to_date,
)
from tilework.backends.process import ForkGuard, Handles, environment
from tilework.core.capabilities import ALIGNMENT, Capabilities
from tilework.core.errors import DeviceError
from tilework.core.kernel import Dialect, KernelSource
from tilework.core.threads import Lock, mapped
from tilework.core.types import Array

# An offset is a 32-bit count of words.
_ADDRESSABLE_BYTES = 4 << 32


class OpenCLDriver(CachingDriver, Handles):
    backend = "opencl"
    trial = KernelSource("trial", "kernel void trial(global int *out) { out[0] = 1; }", 1)

    def __init__(self, device: cl.Device, guard: ForkGuard, intel_target: str) -> None:
        super().__init__()
        self.guard = guard
        self._device, self._maps = device, reported.maps_buffers(device)
        self._intel_target = intel_target
        self._lock, self._compiler_lock, self._upload_lock = Lock(), Lock(), Lock()
        #: Takes the queue's place while the device is held briefly.
        self._instead: ImmediateQueue | None = None
        platform = device.platform
        self.name = device.name.strip()
        self.kind = "gpu" if device.type & cl.device_type.GPU else "cpu"
        self.identity = f"opencl | {platform.name} | {without_versions(self.name)}"
        self.family = reported.family(device).name
        versions = [platform.version, device.version, device.driver_version]
        if self.name not in self.identity:
            versions.append(self.name)
        if self.kind == "cpu" and "Intel" in platform.name:
            # Equally named processors of a cloud differ in their instructions.
            versions += [intel_target, f"{device.native_vector_width_float} lanes"]
        self.driver_version = " | ".join(versions)

    @cached_property
    def limits(self) -> Capabilities:
        device, is_serial = self._device, reported.runs_groups_serially(self._device)
        largest = min(device.max_mem_alloc_size, _ADDRESSABLE_BYTES)
        return reported.family(device).member(
            max_group_size=min(
                device.max_work_group_size, device.max_work_item_sizes[0], MAX_GROUP_SIZE
            ),
            local_memory_bytes=device.local_mem_size,
            max_buffer_bytes=largest // ALIGNMENT * ALIGNMENT,
            compute_units=reported.compute_units(device),
            fast_local_memory=reported.has_fast_local_memory(device),
            max_texels=reported.max_texels(device),
            serial_groups=is_serial,
            vector_lanes=min(max(device.native_vector_width_float, 4), 16) if is_serial else 4,
            # A card's reset ends its contexts. An integrated GPU's driver may kill just one job.
            stops_at_faults=not (self.kind == "cpu" or device.host_unified_memory),
            int64=device.profile == "FULL_PROFILE" or "cles_khr_int64" in device.extensions,
            subgroup_size=0 if is_serial else subgroup_size(device.extensions.split()),
        )

    @cached_property
    def dialect(self) -> Dialect:
        platform = self._device.platform.name
        extensions = frozenset(self._device.extensions.split())
        return OpenCLDialect(
            self.limits,
            extensions,
            usable_instructions(platform, self._device.driver_version, self._intel_target)
            if self.kind == "cpu"
            else frozenset(),
            parameter_bytes=self._device.max_parameter_size,
            compares_nans=bool(self._device.single_fp_config & cl.device_fp_config.INF_NAN),
        )

    @cached_property
    def borrows(self) -> bool:
        # Only these have kernels that read vectors from any word on.
        return self.limits.has_simd_compiler and bool(self._device.host_unified_memory)

    @cached_property
    def _context(self) -> cl.Context:
        # Intel's runtime reads its target when the first context opens.
        is_wanted = self.kind == "cpu" and self._intel_target
        with environment({INTEL_TARGET: self._intel_target} if is_wanted else {}):
            return create_context(self._device)

    @cached_property
    def _queue(self) -> cl.CommandQueue:
        queue = cl.CommandQueue(self._context)
        if self._device.platform.name == POCL:
            # PoCL compiles at a kernel's first launch, through files that an exiting child removes.
            self.guard.waits.append(queue.finish)
        return queue

    @cached_property
    def _immediate(self) -> ImmediateQueue | None:
        return immediate_queue(self._context) if self.kind == "cpu" else None

    @cached_property
    def _timing_queue(self) -> cl.CommandQueue:
        """Apart from the main queue, where time stamps would slow every launch."""
        profiling = cl.command_queue_properties.PROFILING_ENABLE
        return cl.CommandQueue(self._context, properties=profiling)

    @cached_property
    def _counts(self) -> Counts:
        return Counts(self._context, self.limits.compute_units)

    @cached_property
    def _transfer(self) -> DirectTransfer | StagedTransfer:
        return self._transfer_on(self._queue)

    @cached_property
    def _uploader(self) -> DirectTransfer | StagedTransfer:
        """With a queue of its own, a copy overlaps the kernels of the main one."""
        return self._transfer_on(cl.CommandQueue(self._opened()))

    def holding(self, action: Callable[[], R]) -> R:
        self.guard.enter()
        return self._lock.holding(action)

    def holding_briefly(self, action: Callable[[], R]) -> R:
        self.guard.enter()
        return self._lock.holding(partial(self._at_once, action) if self.kind == "cpu" else action)

    def warm_up(self) -> None:
        # A CPU opens at once, and sets variables, which is not safe beside other threads.
        if self.kind == "gpu" and self._capabilities is None:
            self.holding(lambda: self._transfer)
            self._expect_kernels()
            _ = self.capabilities

    def finish(self) -> None:
        try:
            self.holding(lambda: self._queue.finish())
        except cl.Error as error:
            raise self._failure("waiting", error) from None

    def allocate(self, nbytes: int) -> Buffer:
        try:
            memory = self._new_memory(max(nbytes, 4))
            if not self._device.host_unified_memory:
                # A card's driver finds the memory at its first use, and would fail only then.
                cl.enqueue_fill_buffer(self._queue, memory, np.zeros(1, np.uint32), 0, 4)
        except cl.Error as error:
            raise self._failure(f"allocating {nbytes} bytes of memory", error) from None
        return OpenCLBuffer(self.guard, memory, nbytes)

    def borrow(self, address: int, nbytes: int, *, is_written: bool) -> Buffer:
        access = cl.mem_flags.READ_WRITE if is_written else cl.mem_flags.READ_ONLY
        buffer = OpenCLBuffer(self.guard, buffer_at(self._context, access, address, nbytes), nbytes)
        buffer.address = address
        return buffer

    def write(self, region: Region, array: Array) -> None:
        if array.size:
            memory = cast("OpenCLBuffer", region.buffer).memory
            try:
                transfer = self._instead or self._transfer
                transfer.write(memory, region.offset, bytes_of(array, region.nbytes))
            except cl.Error as error:
                raise self._failure("writing", error) from None

    def upload(self, array: Array, buffer: Buffer | int) -> Buffer | None:
        self.guard.enter()
        # A CPU would copy with the threads that run its kernels, and can read the host's copy.
        if self.kind == "cpu":
            return None
        try:
            return self._upload_lock.holding(partial(self._upload, array, buffer))
        except cl.Error as error:
            raise self._failure("uploading", error) from None

    def read(self, copies: Sequence[tuple[Region, Array]]) -> None:
        wanted = []
        try:
            for (found, offset, nbytes), array in copies:
                buffer: OpenCLBuffer = found  # type: ignore[assignment]
                if buffer.address and buffer.address + offset == array.ctypes.data:
                    bring_up_to_date(
                        self._instead.queue if self._instead else self._queue, buffer.memory
                    )
                elif array.size:
                    wanted.append((buffer.memory, offset, bytes_of(array, nbytes)))
            if not wanted:
                return self.finish()
            (self._instead or self._transfer).read(wanted)
        except cl.Error as error:
            raise self._failure("reading", error) from None

    def compile(self, sources: Sequence[KernelSource]) -> list[Program | DeviceError]:
        # Opening needs no GIL, unlike reading the cache, so it overlaps the decoding of a plan.
        self._opened()
        return super().compile(sources)

    def build(self, jobs: Sequence[tuple[KernelSource, bytes | None]]) -> list[Built]:
        context = self._opened()
        builds = [partial(build_program, self.guard, context, *job) for job in jobs]
        if not self.limits.serial_groups:
            # Other compilers take threads one at a time, or crash; they get `Builders` instead.
            return [noted(self._compiler_lock.holding(build)) for build in builds]
        return list(map(noted, mapped(lambda build: build(), builds, os.cpu_count() or 1)))

    def prepare(
        self, program: Program, groups: int, arguments: Sequence[int], status: Buffer | None = None
    ) -> Launch:
        words = cast("OpenCLBuffer | None", status)
        try:
            if isinstance(program, LinkProgram):
                chain = cast("OpenCLProgram", program.chain)
                return Link(chain, program.position, groups, arguments, words, self._counts)
            built = cast("OpenCLProgram", program)
            return OpenCLLaunch(self._queue, built, groups, arguments, words)
        except cl.Error as error:
            raise self._failure("preparing a launch", error) from None

    def record(self, launches: Sequence[Launch], open_grids: Collection[int] = ()) -> Recording:
        return OpenCLRecording(cast("Sequence[OpenCLLaunch]", launches))

    def launch(self, launches: Sequence[Launch]) -> None:
        prepared = cast("Sequence[OpenCLLaunch]", launches)
        if self._instead:
            return enqueue(self._instead.handle, prepared)
        enqueue(ctypes.c_void_p(self._queue.int_ptr), prepared)
        try:
            self._queue.flush()
        except cl.Error as error:
            raise self._failure("launching", error) from None

    def time(self, launches: Sequence[Launch]) -> list[float]:
        self.finish()
        try:
            queue = self._timing_queue
            try:
                events = [
                    cl.enqueue_nd_range_kernel(queue, one.kernel, one.global_size, one.local_size)
                    for one in cast("Sequence[OpenCLLaunch]", launches)
                ]
                queue.finish()
            except BaseException:
                # The main queue would not wait for these, and Ctrl-C can strike in a `finally`.
                queue.finish()
                raise
            tick = reported.seconds_per_tick(self._device)
            return [(event.profile.end - event.profile.start) * tick for event in events]
        except cl.Error as error:
            raise self._failure("timing", error) from None

    def _at_once(self, action: Callable[[], R]) -> R:
        """Should an exception leave the immediate queue in use, all work still runs in order."""
        if not self._immediate:
            return action()
        try:
            self._queue.finish()
        except cl.Error as error:
            raise self._failure("waiting", error) from None
        try:
            self._instead = self._immediate
            return action()
        finally:
            self._instead = None

    def _opened(self) -> cl.Context:
        """The context, for a thread that need not hold the device. Only one may open it."""
        return self._context if "_context" in vars(self) else self.holding(lambda: self._context)

    def _new_memory(self, nbytes: int) -> cl.Buffer:
        # Left to find the memory at its first use, PoCL aborts the process if there is none.
        on_host = cl.mem_flags.ALLOC_HOST_PTR if self.kind == "cpu" or self._maps else 0
        return cl.Buffer(self._context, cl.mem_flags.READ_WRITE | on_host, nbytes)

    def _transfer_on(self, queue: cl.CommandQueue) -> DirectTransfer | StagedTransfer:
        if self._maps:
            return MappedTransfer(queue)
        return DirectTransfer(queue) if self._device.host_unified_memory else StagedTransfer(queue)

    def _upload(self, array: Array, buffer: Buffer | int) -> Buffer:
        transfer = self._uploader
        if isinstance(buffer, int):
            buffer = OpenCLBuffer(self.guard, self._new_memory(buffer), buffer)
        transfer.write(cast("OpenCLBuffer", buffer).memory, 0, bytes_of(array, buffer.nbytes))
        transfer.finish()
        return buffer

    def _failure(self, action: str, error: Exception) -> DeviceError:
        return DeviceError(f"{action} failed on {self.name}: {error}")

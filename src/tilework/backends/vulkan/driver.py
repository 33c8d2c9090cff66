"""A Vulkan 1.1 device as a `Driver`."""

import atexit
import os
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property, partial
from typing import cast

from tilework.backends.common import Built, CachingDriver, bytes_of, noted, without_versions
from tilework.backends.device import Buffer, Launch, Program, R, Recording, Region
from tilework.backends.glsl.dialect import PROBED_ON_VULKAN, GLSLDialect
from tilework.backends.process import ForkGuard
from tilework.backends.vulkan.compiler import compiler_version
from tilework.backends.vulkan.launches import Context, VulkanLaunch, VulkanRecording, recorded
from tilework.backends.vulkan.memory import Memory, VulkanBuffer
from tilework.backends.vulkan.physical import PhysicalDevice
from tilework.backends.vulkan.programs import Layout, VulkanProgram, build_program
from tilework.backends.vulkan.queue import Queue
from tilework.backends.vulkan.timing import time_by_timestamps, time_by_waiting
from tilework.backends.vulkan.transfer import Transfer, write_in_place
from tilework.core.cache import open_cache
from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError
from tilework.core.kernel import Dialect, KernelSource
from tilework.core.threads import Lock, mapped
from tilework.core.types import Array

_TRIAL = """#version 450
layout(local_size_x = 1) in;
layout(std430, binding = 2) buffer Out { int result; };
void main() { result = 1; }
"""


class VulkanDriver(CachingDriver):
    backend = "vulkan"
    trial = KernelSource("trial", _TRIAL, 1)
    builds_side_by_side = True

    def __init__(self, physical: PhysicalDevice, guard: ForkGuard) -> None:
        super().__init__()
        self._physical, self.guard = physical, guard
        self._lock = Lock()
        self._opened: Context | None = None
        self.name, self.kind = physical.name, "cpu" if physical.is_cpu else "gpu"
        self.identity = f"vulkan | {physical.driver_name} | {without_versions(self.name)}"
        self.driver_version, self.family = physical.driver_version, physical.family.name

    @property
    def binary_key(self) -> tuple[str, str]:
        """SPIR-V serves every device, and outlasts an upgrade of its driver."""
        return "vulkan | SPIR-V", "1.1"

    @cached_property
    def limits(self) -> Capabilities:
        return self._physical.capabilities()

    @cached_property
    def dialect(self) -> Dialect:
        return GLSLDialect(self.limits, (*PROBED_ON_VULKAN, *self._physical.extensions.features))

    @cached_property
    def compiler_version(self) -> str | None:
        return compiler_version()

    def check_compiler(self) -> None:
        """The trial goes through the cache, so that an export serves where there is no compiler."""
        cache, fact = open_cache(), (self.identity, self.driver_version, "builds")
        if cache.binary(*self.binary_key, _TRIAL) is None or cache.fact(*fact) is None:
            (program,) = self.compile([self.trial])
            if isinstance(program, DeviceError):
                raise program
            cache.store_fact(*fact, "true")

    def holding(self, action: Callable[[], R]) -> R:
        self.guard.enter()
        return self._lock.holding(action)

    def warm_up(self) -> None:
        if self.kind == "gpu" and self._opened is None:
            self.holding(lambda: (self._context, self.capabilities))

    def finish(self) -> None:
        self.holding(lambda: self._context.queue.finish())

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes > self.limits.max_buffer_bytes:
            raise DeviceError(f"{nbytes} bytes of memory are more than one buffer can have")
        return self._context.memory.allocate(nbytes)

    def allocate_input(self, nbytes: int) -> Buffer:
        if nbytes > self.limits.max_buffer_bytes:
            return self.allocate(nbytes)
        return self._context.memory.allocate_input(nbytes)

    def write(self, region: Region, array: Array) -> None:
        if array.size:
            self._context.transfer.write(region, bytes_of(array, region.nbytes))

    def upload(self, array: Array, buffer: Buffer | int) -> Buffer | None:
        self.guard.enter()
        if self.kind == "cpu":
            return None
        target = self._context.memory.writable(buffer) if isinstance(buffer, int) else buffer
        if target:
            write_in_place(Region(target, 0, target.nbytes), bytes_of(array, target.nbytes))
        return target

    def read(self, copies: Sequence[tuple[Region, Array]]) -> None:
        wanted = [(region, bytes_of(x, region.nbytes)) for region, x in copies if x.size]
        self._context.transfer.read(wanted)

    def build(self, jobs: Sequence[tuple[KernelSource, bytes | None]]) -> list[Built]:
        context = self._context
        build = partial(build_program, context.queue, context.layout, self._physical, self.limits)
        return list(map(noted, mapped(lambda job: build(*job), jobs, os.cpu_count() or 1)))

    def prepare(
        self, program: Program, groups: int, arguments: Sequence[int], status: Buffer | None = None
    ) -> Launch:
        built, words = cast("VulkanProgram", program), cast("VulkanBuffer | None", status)
        return VulkanLaunch(self._context, built, groups, arguments, words)

    def record(self, launches: Sequence[Launch], open_grids: Collection[int] = ()) -> Recording:
        return VulkanRecording(self._context, cast("Sequence[VulkanLaunch]", launches), open_grids)

    def launch(self, launches: Sequence[Launch]) -> None:
        context = self._context
        if type(launches) is VulkanRecording:
            context.queue.add(*launches.command_buffers())
        elif launches:
            commands = recorded(context, cast("Sequence[VulkanLaunch]", launches))
            context.queue.add(commands.handle)

    def flush(self) -> None:
        self._context.queue.submit()

    def time(self, launches: Sequence[Launch]) -> list[float]:
        prepared = cast("Sequence[VulkanLaunch]", launches)
        if prepared and self._physical.timestamp_bits:
            return time_by_timestamps(self._context, self._physical, prepared)
        return time_by_waiting(self._context, prepared)

    @property
    def _context(self) -> Context:
        return self._opened or self.holding(self._open)

    def _open(self) -> Context:
        if self._opened is None:
            physical = self._physical
            queue = Queue(physical.open(), physical.queue_family, polls=not physical.shares_memory)
            memory, layout = Memory(queue, physical), Layout(queue.device, self.limits.max_buffers)
            unit = max(physical.limits.minUniformBufferOffsetAlignment // 4, 4)
            atexit.register(self._before_exit)
            self._opened = Context(queue, memory, Transfer(queue, memory), layout, unit)
        return self._opened

    def _before_exit(self) -> None:
        """A driver's threads must not still be at work when its library is taken apart."""
        with suppress(DeviceError):
            self.finish()

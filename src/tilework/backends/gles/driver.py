"""An OpenGL ES 3.1 device as a `Driver`."""

import re
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import cast

from tilework.backends.common import Built, CachingDriver, bytes_of, without_versions
from tilework.backends.device import Buffer, Launch, Program, R, Recording, Region
from tilework.backends.families import family_of
from tilework.backends.gles.buffers import GLESBuffer, StagedTransfer, Transfer
from tilework.backends.gles.calls import GLES3, RESET, check_errors, discard_errors, gl, text
from tilework.backends.gles.context import Context
from tilework.backends.gles.limits import query_limits
from tilework.backends.gles.programs import (
    GLESLaunch,
    GLESProgram,
    GLESRecording,
    build_programs,
    dispatch,
    rehearse,
)
from tilework.backends.gles.timing import abandon_query, has_timer, time_by_queries, time_by_waiting
from tilework.backends.glsl.dialect import GLSLDialect
from tilework.backends.process import ForkGuard
from tilework.core.capabilities import Capabilities
from tilework.core.errors import DeviceError
from tilework.core.kernel import Dialect, KernelSource
from tilework.core.threads import is_alone
from tilework.core.types import Array

_TRIAL = """#version 310 es
layout(local_size_x = 1) in;
layout(std430, binding = 0) buffer Out { int result; };
void main() { result = 1; }
"""


class GLESDriver(CachingDriver):
    backend = "gles"
    trial = KernelSource("trial", _TRIAL, 1)

    def __init__(self, context: Context, guard: ForkGuard) -> None:
        super().__init__()
        self._context, self.guard = context, guard
        self._was_reset = self._is_untidy = False
        context.holding(self._identify)

    def _identify(self) -> None:
        self.name, version = text(GLES3.GL_RENDERER), text(GLES3.GL_VERSION)
        if [int(number) for number in re.findall(r"\d+", version)[:2]] < [3, 1]:
            raise DeviceError(f"{self.name} has {version}, and compute shaders need 3.1")
        self.identity = f"gles | {text(GLES3.GL_VENDOR)} | {without_versions(self.name)}"
        self.driver_version = f"{version} | {self.name}"
        extensions = text(GLES3.GL_EXTENSIONS).split()
        family = family_of(self.name)
        self.kind, self.family = family.kind, family.name
        self._limits = query_limits(family)
        is_shared = family.maps_buffers(self.name)
        self._transfer = Transfer() if is_shared else StagedTransfer(self._context)
        # A software renderer's timer covers drawing only.
        self._has_timer = self.kind == "gpu" and has_timer(extensions)
        self._reset_status = _reset_query(extensions) if self._context.reports_resets else None

    @property
    def limits(self) -> Capabilities:
        return self._limits

    @cached_property
    def dialect(self) -> Dialect:
        return GLSLDialect()

    def holding(self, action: Callable[[], R]) -> R:
        self.guard.enter()
        if self._context.is_held:
            return action()
        return self._context.holding(partial(self._tidily, action))

    def finish(self) -> None:
        self.holding(self._finish)

    def allocate(self, nbytes: int) -> Buffer:
        # NVIDIA's driver accepts any size, and writes to it, without an error.
        if nbytes > self._limits.max_buffer_bytes:
            raise DeviceError(f"{nbytes} bytes of memory are more than one buffer can have")
        self._context.collect()
        return GLESBuffer(self._context, nbytes)

    def write(self, region: Region, array: Array) -> None:
        if array.size:
            buffer = cast("GLESBuffer", region.buffer)
            self._transfer.write(buffer, region.offset, bytes_of(array, region.nbytes))

    def upload(self, array: Array, buffer: Buffer | int) -> Buffer | None:
        self.guard.enter()
        context = self._context

        def copied() -> Buffer:
            target = GLESBuffer(context, buffer) if isinstance(buffer, int) else buffer
            # The transfer belongs to whoever holds the device.
            cast("GLESBuffer", target).write(0, bytes_of(array, target.nbytes))
            return target

        spare = context.spare() if self.kind == "gpu" else None
        return context.aside(spare, copied) if spare else None

    def read(self, copies: Sequence[tuple[Region, Array]]) -> None:
        wanted = [
            (cast("GLESBuffer", buffer), offset, bytes_of(array, nbytes))
            for (buffer, offset, nbytes), array in copies
            if array.size
        ]
        if not wanted:
            return self._finish()
        self._transfer.read(wanted)
        self._check_reset()

    def build(self, jobs: Sequence[tuple[KernelSource, bytes | None]]) -> list[Built]:
        context = self._context
        # A second context costs time and memory, which a program with one thread is spared.
        spare = None if context.is_held or is_alone() else context.spare()
        if spare is None:
            return self.holding(partial(self._build_here, jobs))
        built = context.aside(spare, partial(self._build_aside, spare, jobs))
        # Each context has its own machine code, but finds the other's in Mesa's cache.
        for program in self._unfinished(built):
            self.holding(partial(rehearse, context, program))
        return built

    def prepare(
        self, program: Program, groups: int, arguments: Sequence[int], status: Buffer | None = None
    ) -> Launch:
        counters = cast("GLESBuffer | None", status)
        return GLESLaunch(cast("GLESProgram", program), groups, arguments, counters)

    def record(self, launches: Sequence[Launch], open_grids: Collection[int] = ()) -> Recording:
        return GLESRecording(cast("Sequence[GLESLaunch]", launches))

    def launch(self, launches: Sequence[Launch]) -> None:
        dispatch(cast("Sequence[GLESLaunch]", launches))
        gl.Flush()
        check_errors("launching")

    def time(self, launches: Sequence[Launch]) -> list[float]:
        prepared = cast("Sequence[GLESLaunch]", launches)
        return (self._has_timer and time_by_queries(prepared)) or time_by_waiting(prepared)

    def _build_here(self, jobs: Sequence[tuple[KernelSource, bytes | None]]) -> list[Built]:
        self._context.collect()
        return build_programs(self._context, jobs)

    def _build_aside(
        self, spare: Context, jobs: Sequence[tuple[KernelSource, bytes | None]]
    ) -> list[Built]:
        built = build_programs(self._context, jobs)
        for program in self._unfinished(built):
            spare.dispatched.append(program)
            rehearse(self._context, program)
            del spare.dispatched[:-1]
        return built

    def _unfinished(self, built: Sequence[Built]) -> list[GLESProgram]:
        """Those whose first dispatch would compile them further."""
        return [x for x, _ in built if self.kind == "cpu" and isinstance(x, GLESProgram)]

    def _tidily(self, action: Callable[[], R]) -> R:
        """An action that was cut short may have left a mapping, a query or an error behind."""
        if self._is_untidy:
            self._transfer.unmap()
            if self._has_timer:
                abandon_query()
            discard_errors()
        self._is_untidy = True
        result = action()
        self._is_untidy = False
        return result

    def _finish(self) -> None:
        gl.Finish()
        check_errors("waiting")
        self._check_reset()

    def _check_reset(self) -> None:
        """A reset drops the queued work and sets no error. The driver may tell of it only once."""
        if self._was_reset or (self._reset_status and self._reset_status()):
            self._was_reset = True
            raise DeviceError(RESET)


def _reset_query(extensions: Sequence[str]) -> Callable[[], int] | None:
    authors = (author for author in ("KHR", "EXT") if f"GL_{author}_robustness" in extensions)
    return next((getattr(gl, f"GetGraphicsResetStatus{author}") for author in authors), None)

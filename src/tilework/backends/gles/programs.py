"""Building compute programs, and dispatching them."""

import ctypes
import struct
import weakref
from collections.abc import Callable, Sequence

import numpy as np

from tilework.backends.common import Built, fold_grid, noted
from tilework.backends.device import Launch, Program, Recording, Region
from tilework.backends.gles.buffers import GLESBuffer
from tilework.backends.gles.calls import GLES3, discard_errors, gl, integer
from tilework.backends.gles.context import Context
from tilework.backends.gles.images import Textures
from tilework.backends.tables import Table
from tilework.core.capabilities import MAX_BUFFERS
from tilework.core.errors import DeviceError
from tilework.core.kernel import Image, KernelSource
from tilework.core.types import Array

_STORAGE = GLES3.GL_SHADER_STORAGE_BUFFER
_COUNTERS = GLES3.GL_ATOMIC_COUNTER_BUFFER
_INDIRECT = GLES3.GL_DISPATCH_INDIRECT_BUFFER
_NO_GROUPS = np.zeros(12, np.uint8)
_STORAGE_BARRIER = GLES3.GL_SHADER_STORAGE_BARRIER_BIT
# A cached binary starts with the number of its format.
_FORMAT = struct.Struct("<I")
_LOG_BYTES = 4096
_COUNTER_BYTES = 8


class GLESProgram(Program):
    def __init__(self, context: Context, images: Sequence[Image] = ()) -> None:
        self.context, self.images = context, images
        self.name: int = gl.CreateProgram()
        #: False if the kernel has no integer arguments, or the compiler found no use for them.
        self.takes_arguments = False
        garbage = (gl.DeleteProgram, self.name)
        weakref.finalize(self, context.garbage.append, garbage).atexit = False

    def load(self, binary: bytes) -> bool:
        if len(binary) <= _FORMAT.size:
            return False
        (binary_format,) = _FORMAT.unpack_from(binary)
        body = binary[_FORMAT.size :]
        gl.ProgramBinary(self.name, binary_format, body, len(body))
        discard_errors()
        return self._is_linked()

    def start_compiling(self, text: str) -> int:
        """Gives the shader. Asking nothing about it lets the driver work in the background."""
        shader: int = gl.CreateShader(GLES3.GL_COMPUTE_SHADER)
        gl.ShaderSource(shader, 1, ctypes.byref(ctypes.c_char_p(text.encode())), None)
        gl.CompileShader(shader)
        gl.AttachShader(self.name, shader)
        gl.ProgramParameteri(self.name, GLES3.GL_PROGRAM_BINARY_RETRIEVABLE_HINT, 1)
        gl.LinkProgram(self.name)
        return shader

    def finish_compiling(self, shader: int, source: KernelSource) -> Built:
        if self._is_linked():
            built = Built(self, self._binary() or b"")
        else:
            log = _log(gl.GetShaderInfoLog, shader) + _log(gl.GetProgramInfoLog, self.name)
            built = Built(DeviceError(f"kernel {source.name} does not build: {log}"))
        gl.DetachShader(self.name, shader)
        gl.DeleteShader(shader)
        discard_errors()
        return built

    def _is_linked(self) -> bool:
        linked = bool(self._parameter(GLES3.GL_LINK_STATUS))
        self.takes_arguments = linked and gl.GetUniformLocation(self.name, b"arguments") >= 0
        return linked

    def _binary(self) -> bytes | None:
        if not integer(GLES3.GL_NUM_PROGRAM_BINARY_FORMATS):
            return None
        body = ctypes.create_string_buffer(self._parameter(GLES3.GL_PROGRAM_BINARY_LENGTH))
        length, binary_format = ctypes.c_int(), ctypes.c_uint()
        results = ctypes.byref(length), ctypes.byref(binary_format)
        gl.GetProgramBinary(self.name, len(body), *results, body)
        if not length.value:
            return None
        return _FORMAT.pack(binary_format.value) + body.raw[: length.value]

    def _parameter(self, name: int) -> int:
        value = ctypes.c_int()
        gl.GetProgramiv(self.name, name, ctypes.byref(value))
        return value.value


def _log(get_log: Callable[..., None], name: int) -> str:
    log = ctypes.create_string_buffer(_LOG_BYTES)
    get_log(name, _LOG_BYTES, None, log)
    return log.value.decode(errors="replace")


def build_programs(
    context: Context, jobs: Sequence[tuple[KernelSource, bytes | None]]
) -> list[Built]:
    started = []
    for source, binary in jobs:
        program = GLESProgram(context, source.images)
        loaded = binary is not None and program.load(binary)
        started.append((program, None if loaded else program.start_compiling(source.text), source))
    return [
        Built(program) if shader is None else noted(program.finish_compiling(shader, source))
        for program, shader, source in started
    ]


def rehearse(context: Context, program: GLESProgram) -> None:
    """Dispatches no work-groups: a software renderer makes its machine code at a first dispatch."""
    # Mesa skips a direct dispatch that is empty.
    grid = GLESBuffer(context, _NO_GROUPS.nbytes)
    grid.write(0, _NO_GROUPS)
    gl.BindBuffer(_INDIRECT, grid.name)
    gl.UseProgram(program.name)
    gl.DispatchComputeIndirect(0)
    gl.UseProgram(0)
    discard_errors()


class GLESLaunch(Launch):
    """The arguments of each call that a dispatch makes, ready to be passed."""

    def __init__(
        self, program: GLESProgram, groups: int, arguments: Sequence[int], status: GLESBuffer | None
    ) -> None:
        self.program, self.status = program, status
        self.groups, self.arguments = groups, arguments
        self.grid: Sequence[int] = (*fold_grid(groups), 1)
        self.use_integers(np.array([*arguments, *[0] * (-len(arguments) % 4)], np.int32))
        self.bindings: dict[int, tuple[int, int, int, int, int]] = {}
        self.textures = Textures(program.context, program.images) if program.images else None
        self._regions: list[Region | None] = [None] * MAX_BUFFERS

    def use_integers(self, integers: Array) -> None:
        """Each dispatch passes what the array then holds."""
        # Elements that the compiler has dropped from the array's end are ignored by GLES.
        values = (ctypes.c_int * integers.size).from_buffer(integers.data)
        is_wanted = integers.size and self.program.takes_arguments
        self.uniforms = (0, integers.size // 4, values) if is_wanted else None

    def bind(self, index: int, region: Region | None) -> None:
        self._regions[index] = region
        if self.textures:
            self.textures.bind(index, region)
        if region is None:
            self.bindings.pop(index, None)
        else:
            buffer, offset, nbytes = region
            assert isinstance(buffer, GLESBuffer)
            self.bindings[index] = (_STORAGE, index, buffer.name, offset, nbytes)


class GLESRecording(Recording):
    """GLES has no command buffers, so this only keeps the launches' integers."""

    def __init__(self, launches: Sequence[GLESLaunch]) -> None:
        super().__init__(launches)
        self._launches = launches
        self._table: Table | None = None

    def resize(self, groups: Array, arguments: Array) -> None:
        table = self._table or self._open_table()
        table.fill(groups, arguments)
        for launch, grid in zip(self._launches, table.grids.tolist(), strict=True):
            launch.grid = grid

    def _open_table(self) -> Table:
        table = Table(self._launches, 4)
        for launch, integers in zip(self._launches, table.rows, strict=True):
            launch.use_integers(integers)
        self._table = table
        return table


def dispatch(launches: Sequence[GLESLaunch]) -> None:
    use, bind, set_uniforms = gl.UseProgram, gl.BindBufferRange, gl.Uniform4iv
    run, barrier = gl.DispatchCompute, gl.MemoryBarrier
    if status := next((launch.status for launch in launches if launch.status), None):
        bind(_COUNTERS, 0, status.name, 0, _COUNTER_BYTES)
    for launch in launches:
        use(launch.program.name)
        for binding in launch.bindings.values():
            bind(*binding)
        if launch.textures:
            launch.textures.use()
        # Launches share their programs, and uniforms belong to the program.
        if launch.uniforms:
            set_uniforms(*launch.uniforms)
        run(*launch.grid)
        barrier(_STORAGE_BARRIER)

"""What a device can do. Kernels choose their schedules from this, never from a name."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

# The portable rules, which hold on every device so that one schedule fits all.
MAX_BUFFERS = 4
MAX_LOOP_ITERATIONS = 60_000
MAX_GRID_GROUPS = 65_535
# The most elements in a tensor. Work-items count a little past its end, in 32 bits.
MAX_INDEX = 2**31 - 2**20
# Where a device allows more buffers, few steps could use more than this.
MOST_BUFFERS = 8
# The most work between two flushes. The strictest watchdog, Panfrost's, allows five times as much.
BURST_SECONDS = 0.1

# Every tensor's memory starts at, and is padded to, a multiple of this many bytes. GLES may need
# that of a block's offset, and it lets the last vector of a tensor be read and written whole.
ALIGNMENT = 256


class MatrixShape(NamedTuple):
    """A cooperative product of `[rows, depth]` by `[depth, columns]`."""

    #: "half", or the signs of the two operands' bytes: "ss", "su", "us" or "uu".
    operands: str
    rows: int
    columns: int
    depth: int

    @property
    def divides_tiles(self) -> bool:
        """Tiles are made of 16 by 16 sums over 32 bytes, and local memory of 16-byte vectors."""
        nbytes = self.depth * (2 if self.operands == "half" else 1)
        return 16 % self.rows == 0 and self.columns in (8, 16) and nbytes in (16, 32)


@dataclass(frozen=True)
class Capabilities:
    """The defaults are the least that OpenGL ES 3.1 guarantees."""

    max_group_size: int = 128
    local_memory_bytes: int = 16 * 1024
    max_buffer_bytes: int = 128 * 1024 * 1024
    #: Cores or multiprocessors; an estimate where the driver does not say.
    compute_units: int = 1
    #: The work-items of a group run one after another, as on a CPU, so a work-item must bring its
    #: own vectors. What follows from that is below, and other code asks only for those.
    serial_groups: bool = False
    #: Local memory is faster than cached global memory, so staging tiles through it pays.
    fast_local_memory: bool = False
    #: Floats in the widest vector worth using: 4 on a GPU, the SIMD width on a CPU.
    vector_lanes: int = 4
    #: The language has a 64-bit integer type. Without one, kernels compute int64 in two words.
    int64: bool = False
    #: A fault drops all the later work too, so only a run's last launch need prove that it ran.
    stops_at_faults: bool = False
    #: The dialect's optional words that this device compiles and computes correctly.
    features: frozenset[str] = frozenset()
    #: Buffers of tensors in one launch. With more, fewer values are stored between steps.
    max_buffers: int = MAX_BUFFERS
    #: So many neighbouring work-items share a sub-group, in a kernel that uses sub-groups.
    subgroup_size: int = 0
    #: One for each kind of operands that cooperative matrices multiply correctly.
    matrix_shapes: tuple[MatrixShape, ...] = ()
    #: The 32-bit values that a work-item can hold before its compiler spills some to memory.
    registers: int = 255
    #: The largest `code_size` of a kernel. A compiler's time and memory outgrow its input, and CPU
    #: drivers compile this much in a few seconds.
    max_code: int = 16384
    #: Multiplications of halves in the time of one of floats. Kernels need the feature "half".
    half_rate: int = 1
    #: One instruction gives the high word of a product of two words.
    fast_high_words: bool = True
    #: In an image over a buffer. It is 0 unless images work, and may be read faster than buffers.
    max_texels: int = 0
    #: What one compute unit surely computes and moves in a second. 0 if no watchdog times it.
    operations_rate: int = 0
    bytes_rate: int = 0

    def group_sizes(self, least: int, serial: Sequence[int]) -> list[int]:
        """The work-groups worth trying: from `least` up, or `serial` where they only batch work."""
        if self.serial_groups:
            return list(serial)
        return [n for n in (8, 16, 32, 64, 128, 256) if least <= n <= self.max_group_size]

    def matrix_shape(self, operands: str) -> MatrixShape | None:
        return next((x for x in self.matrix_shapes if x.operands == operands), None)

    def stores_singly(self, nbytes: int) -> bool:
        """Whether work-items may each write an element of this size, side by side."""
        return nbytes >= 4 or f"store{8 * nbytes}" in self.features

    @property
    def has_matrix_units(self) -> bool:
        return "matrix" in self.features or bool(self.matrix_shapes)

    @property
    def multiplies_halves(self) -> bool:
        """On matrix units."""
        return "matrix" in self.features or self.matrix_shape("half") is not None

    @property
    def shares_work(self) -> bool:
        """A work-group gains from dividing one sum or tile among its work-items."""
        return not self.serial_groups

    @property
    def reads_directly(self) -> bool:
        """A GPU's work-items each read their own operands, since staging them gains nothing."""
        return self.shares_work and not self.fast_local_memory

    @property
    def is_wide(self) -> bool:
        """So many work-items run at once that the best schedule depends on the amount of work."""
        return not self.serial_groups and self.compute_units >= 8

    @property
    def has_wide_units(self) -> bool:
        """Products of halves are so quick that the launches and the copies around them count."""
        # No tile on matrix units has fewer sub-groups.
        has_room = 4 * self.subgroup_size <= self.max_group_size
        return self.is_wide and self.multiplies_halves and has_room

    @property
    def has_watchdog(self) -> bool:
        return self.operations_rate > 0

    @property
    def limits_loops(self) -> bool:
        """A watchdog or a driver may end a kernel that passes `MAX_LOOP_ITERATIONS`."""
        return not self.serial_groups

    @property
    def walks_memory(self) -> bool:
        """A work-item should read a long run in order, since its neighbours' reads do not merge."""
        return self.serial_groups

    @property
    def gathers_slowly(self) -> bool:
        """A vector whose lanes lie apart in memory is put together one lane at a time."""
        return self.serial_groups

    @property
    def broadcasts_loads(self) -> bool:
        """One word is spread over a vector as it is loaded, which a wider load would prevent."""
        return self.serial_groups

    @property
    def has_cheap_branches(self) -> bool:
        """Work-items never wait for each other's branches, so a path for the usual case pays."""
        return self.serial_groups

    @property
    def prefers_loops(self) -> bool:
        """Outside the innermost loop, a loop is as fast as its copies and compiles far sooner."""
        return self.serial_groups

    @property
    def has_simd_compiler(self) -> bool:
        """A CPU's compiler maps the kernel's vectors to SIMD instructions, and has its quirks."""
        return self.serial_groups

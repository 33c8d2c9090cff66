"""What a device can do. Kernels choose their schedules from this, never from a name."""

from dataclasses import dataclass

# The portable rules, which hold on every device so that one schedule fits all.
MAX_BUFFERS = 4
MAX_LOOP_ITERATIONS = 60_000
MAX_GRID_GROUPS = 65_535
# The most elements in a tensor. Work-items count a little past its end, in 32 bits.
MAX_INDEX = 2**31 - 2**20

# Every tensor's memory starts at, and is padded to, a multiple of this many bytes. GLES may need
# that of a block's offset, and it lets the last vector of a tensor be read and written whole.
ALIGNMENT = 256


@dataclass(frozen=True)
class Capabilities:
    """The defaults are the least that OpenGL ES 3.1 guarantees."""

    max_group_size: int = 128
    local_memory_bytes: int = 16 * 1024
    max_buffer_bytes: int = 128 * 1024 * 1024
    #: Cores or multiprocessors; an estimate where the driver does not say.
    compute_units: int = 1
    #: The work-items of a group run one after another, as on a CPU, so a work-item must bring its
    #: own vectors and walk memory in order.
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

"""Devices that we do not have, played by one that we do."""

import dataclasses
import functools
import re

from support import chains, subgroups
from tilework.backends.device import Driver
from tilework.backends.opencl.runtimes import POCL
from tilework.backends.targets import TARGETS, target
from tilework.core.capabilities import Capabilities, MatrixShape
from tilework.runtime.status import status_of

_KIB, _MIB = 1 << 10, 1 << 20
_OPTIONAL_FEATURES = frozenset({"dot", "matrix", "warpgroup"})

#: The families of users' GPUs. A name alone is the family on GLES.
FAMILIES = [name for name in TARGETS if name not in ("nvidia", "apple")]
PROFILES = {
    **{name: target(name).capabilities for name in FAMILIES},
    **{f"{x} {y}": target(x, y).capabilities for x in FAMILIES for y in ("opencl", "vulkan")},
    "gles minimum": Capabilities(),
    "staging": Capabilities(
        1024, 32 * _KIB, 256 * _MIB, 2, fast_local_memory=True, max_texels=1 << 16
    ),
    "processor": Capabilities(1024, 32 * _KIB, 256 * _MIB, 2, True, vector_lanes=16),
    "desktop": Capabilities(
        1024, 224 * _KIB, 1024 * _MIB, 16, False, True, features=_OPTIONAL_FEATURES
    ),
    "warps": Capabilities(
        *(1024, 224 * _KIB, 1024 * _MIB, 16, False, True),
        features=frozenset({"matrix", "shuffle"}),
        subgroup_size=32,
    ),
    "chains": Capabilities(
        *(1024, 48 * _KIB, 1024 * _MIB, 16, False, True),
        features=frozenset({"chain"}),
        subgroup_size=32,
    ),
    # Its shapes are those of several makers, and like most it lacks one pair of signs.
    "cooperative": Capabilities(
        *(1024, 48 * _KIB, 1024 * _MIB, 16, False, True),
        features=frozenset({"dot", "shuffle", "store8", "store16"}),
        subgroup_size=64,
        matrix_shapes=(
            MatrixShape("half", 8, 16, 16),
            MatrixShape("ss", 16, 16, 16),
            MatrixShape("us", 4, 16, 16),
            MatrixShape("uu", 16, 8, 32),
        ),
    ),
}

# The optional words in plain OpenCL C. A warp's work-items meet in `exchange`.
_PLAIN_WORDS = """
#define DOT(name, A, B) int name(uint a, uint b, int sum) { \\
    int4 p = convert_int4(as_##A(a)) * convert_int4(as_##B(b)); \\
    return sum + p.x + p.y + p.z + p.w; }
DOT(dot_ss, char4, char4) DOT(dot_su, char4, uchar4)
DOT(dot_us, uchar4, char4) DOT(dot_uu, uchar4, uchar4)
float dot_half(uint a, uint b, float sum) {
    return sum + dot(vload_half2(0, (const half*)&a), vload_half2(0, (const half*)&b));
}
#define copy_async(tile, slot, buffer, i, wanted) \\
    *(__local uint4*)&tile[slot] = (wanted) ? ((__global const uint4*)buffer)[i] : (uint4)(0)
#define commit_copies()
#define await_copies(pending)
__local const uint8* meet(__local uint8* exchange, uint8 mine) {
    barrier(CLK_LOCAL_MEM_FENCE);
    exchange[get_local_id(0)] = mine;
    barrier(CLK_LOCAL_MEM_FENCE);
    return exchange + (get_local_id(0) & ~31);
}
uint4 fragments(__local uint8* exchange, uint4 row, bool transposed) {
    __local const ushort* rows = (__local const ushort*)meet(exchange, (uint8)(row, row));
    int line = get_local_id(0) % 32 / 4, pair = get_local_id(0) % 4 * 2;
    ushort halves[8];
    for (int i = 0; i < 8; i++)
        halves[i] = rows[i / 2 * 128 +
            (transposed ? (pair + i % 2) * 16 + line : line * 16 + pair + i % 2)];
    return as_uint4(vload8(0, halves));
}
#define load_matrices(tile, slot) fragments(exchange, tile[slot], false)
#define load_transposed(tile, slot) fragments(exchange, tile[slot], true)
#define PRODUCT(name, T) \\
    T##4 product_##name(__local uint8* exchange, uint4 a, uint2 b, T##4 sums) { \\
    __local const uint8* warp = meet(exchange, (uint8)(a, b, b)); \\
    int row = get_local_id(0) % 32 / 4, column = get_local_id(0) % 4 * 2; \\
    for (int k = 0; k < 4; k++) { \\
        uint8 r = warp[row * 4 + k], c = warp[column * 4 + k], d = warp[column * 4 + 4 + k]; \\
        sums.x = dot_##name(r.s0, c.s4, dot_##name(r.s2, c.s5, sums.x)); \\
        sums.y = dot_##name(r.s0, d.s4, dot_##name(r.s2, d.s5, sums.y)); \\
        sums.z = dot_##name(r.s1, c.s4, dot_##name(r.s3, c.s5, sums.z)); \\
        sums.w = dot_##name(r.s1, d.s4, dot_##name(r.s3, d.s5, sums.w)); \\
    } return sums; }
PRODUCT(half, float) PRODUCT(ss, int) PRODUCT(su, int) PRODUCT(us, int) PRODUCT(uu, int)
uint4 left_operand(float4 low, float4 high) {
    uint4 words;
    vstore_half8_rte((float8)(low, high), 0, (half*)&words);
    return words;
}
#define rough_exp_two2 exp2
#define rough_exp_two4 exp2
#define publish_copies()
#define begin_products()
#define overlap_products()
#define commit_products()
#define await_products(pending)
#define settle_float(sum)
#define settle_int(sum)
uint word_at(__local uint4* tile, int slot, int row, int k) {
    return ((__local uint*)tile)[((slot + row * 8 + k / 4) ^ (row & 7)) * 4 + k % 4];
}
uint transposed_at(__local uint4* tile, int slot, int column, int k) {
    uint2 pair = (uint2)(word_at(tile, slot + column / 64 * 512, 2 * k, column % 64 / 2),
        word_at(tile, slot + column / 64 * 512, 2 * k + 1, column % 64 / 2));
    pair = pair >> column % 2 * 16 & 0xffff;
    return pair.x | pair.y << 16;
}
#define WIDE(name, dot, T, b_at) T wide_##name(__local uint4* tile, int a, int b, int i, T sum) { \\
    int item = get_local_id(0) % 128, row = item / 32 * 16 + item % 32 / 4 + i % 4 / 2 * 8; \\
    int column = i / 4 * 8 + item % 4 * 2 + i % 2; \\
    for (int k = 0; k < 8; k++) \\
        sum = dot(word_at(tile, a, row, k), b_at(tile, b, column, k), sum); \\
    return sum; }
WIDE(half, dot_half, float, word_at) WIDE(transposed, dot_half, float, transposed_at)
WIDE(ss, dot_ss, int, word_at) WIDE(su, dot_su, int, word_at)
WIDE(us, dot_us, int, word_at) WIDE(uu, dot_uu, int, word_at)
"""
_OPTIONAL = re.compile(
    r"\b(copy_async|left_operand|\w+_(?:copies|products)|(?:load|settle|rough)_\w+)\("
)
# A GPU's compiler fuses a product with a sum across statements; a CPU's has to be asked.
_FUSE_FREELY = "#pragma clang fp contract(fast)\n"


class _Dialect:
    """The real dialect, within the pretended limits and with the optional words emulated."""

    def __init__(self, real, limits, preamble):
        self._real, self._limits, self._preamble = real, limits, preamble

    def source(self, kernel):
        assert kernel.group_size <= self._limits.max_group_size, kernel.name
        assert len(kernel.buffers) <= self._limits.max_buffers, kernel.name
        assert local_bytes(kernel) <= self._limits.local_memory_bytes, kernel.name
        if "matrix" not in self._limits.features or not _OPTIONAL.search(kernel.body):
            return self._preamble + self._with_subgroups(kernel)
        # The prefix hides the words from the dialect, which would define them its own way.
        body = _OPTIONAL.sub(r"plain_\1(", kernel.body)
        body = re.sub(r"\bmatrices_(\w+)\(", r"product_\1(exchange, ", body)
        body = re.sub(r"\bproducts_([a-z]+)\d+\((.*)\);", _sum_by_sum, body)
        local = kernel.local_memory.replace("SHUFFLED", "")
        local += f"\nGROUP_SHARED uint8 exchange[{kernel.group_size}];"
        source = self._with_subgroups(dataclasses.replace(kernel, body=body, local_memory=local))
        return self._preamble + _PLAIN_WORDS + source.replace("plain_", "")

    def chain_source(self, chain):
        return self._preamble + chains.emulated(self._real, chain)

    def _with_subgroups(self, kernel):
        if self._preamble and subgroups.USED.search(kernel.body):
            return subgroups.emulated(self._real, kernel, self._limits)
        return self._real.source(kernel)


def _sum_by_sum(call):
    tile, a, b, *sums = call[2].split(", ")
    return " ".join(
        f"{x} = wide_{call[1]}({tile}, {a}, {b}, {i}, {x});" for i, x in enumerate(sums)
    )


def local_bytes(kernel):
    arrays = re.findall(r"GROUP_SHARED (\D+?)(\d*) \w+\[(\d+)\]", kernel.local_memory)
    return sum(
        (8 if kind in ("long", "wide", "double") else 4) * int(n or 1) * int(size)
        for kind, n, size in arrays
    )


class Pretender(Driver):
    """Plans for a profile and runs on a real driver. A launch beyond the profile fails."""

    capabilities = dialect = None

    def __init__(self, real, profile):
        wanted, actual = PROFILES[profile], real.capabilities
        # OpenCL C can emulate all but halves. Elsewhere a word must be the driver's own.
        emulated = wanted.features & actual.features
        if real.backend == "opencl":
            emulated = wanted.features - ({"half"} if POCL in real.identity else set())
        elif wanted.subgroup_size:
            wanted = dataclasses.replace(wanted, subgroup_size=actual.subgroup_size)
        self.capabilities = dataclasses.replace(
            wanted,
            int64=actual.int64,
            max_group_size=min(wanted.max_group_size, actual.max_group_size),
            max_buffers=min(wanted.max_buffers, actual.max_buffers),
            max_buffer_bytes=min(wanted.max_buffer_bytes, actual.max_buffer_bytes),
            local_memory_bytes=min(wanted.local_memory_bytes, actual.local_memory_bytes),
            features=emulated | (actual.features & {"accurate_math", "double", "set_lane"}),
        )
        preamble = _FUSE_FREELY if real.backend == "opencl" else ""
        self.dialect = _Dialect(real.dialect, self.capabilities, preamble)
        self.id, self.name, self.kind, self.backend = profile, profile, "gpu", real.backend
        self.identity, self.driver_version = f"{profile} on {real.identity}", real.driver_version
        self._real = real

    def allocate(self, nbytes):
        assert nbytes <= self.capabilities.max_buffer_bytes
        return self._real.allocate(nbytes)

    def holding(self, action):
        return self._real.holding(action)

    def finish(self):
        self._real.finish()

    def write(self, region, array):
        self._real.write(region, array)

    def read(self, copies):
        self._real.read(copies)

    def compile(self, sources):
        return self._real.compile(sources)

    def prepare(self, program, groups, arguments, status=None):
        return self._real.prepare(program, groups, arguments, status)

    def record(self, launches, open_grids=()):
        return self._real.record(launches, open_grids)

    def launch(self, launches):
        self._real.launch(launches)

    def flush(self):
        self._real.flush()

    def time(self, launches):
        return self._real.time(launches)


@functools.cache
def with_buffers(device, nbytes=1 << 14):
    small = Pretender(device, "gles minimum")
    # Its status needs more than a tiny buffer.
    small.holding(lambda: status_of(small))
    small.capabilities = dataclasses.replace(small.capabilities, max_buffer_bytes=nbytes)
    return small

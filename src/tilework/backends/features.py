"""Finds which optional words work on a device, by compiling and checking a small kernel."""

import dataclasses
import hashlib
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from tilework.backends.device import Driver, Region
from tilework.core.cache import open_cache
from tilework.core.capabilities import ALIGNMENT, Capabilities, MatrixShape
from tilework.core.errors import DeviceError
from tilework.core.kernel import Image, KernelSource, KernelText
from tilework.core.types import Array, quietly

_ITEMS = 32
_BYTES = 512
_LOCAL_KIB = (224, 160, 96)


class _Trial(NamedTuple):
    """Each of 32 work-items reads `x` and writes four words, which `expected` gives from `x`."""

    body: str
    expected: Callable[[Array], Array]
    local_memory: str = ""
    #: Those beyond the first 32 only help.
    group_size: int = _ITEMS
    written_bytes: int = 4
    images: tuple[Image, ...] = ()
    #: Each further launch reads what the one before wrote, and overwrites what that one read.
    launches: int = 1


def _dots(x: Array) -> Array:
    signs = [x.view(dtype).reshape(_ITEMS, 4, 4).astype(np.int32) for dtype in (np.int8, np.uint8)]
    return np.stack([(a[:, 0] * b[:, 1]).sum(1) + 7 for a in signs for b in signs], 1)


def _mixed_dots(x: Array) -> Array:
    lows = x.view(np.int16).reshape(_ITEMS, 4, 2)[..., 0].astype(np.int32)
    return _dots(x)[:, 2:3] + lows * np.roll(lows, -1, 1)


def _tile_product(x: Array) -> Array:
    """16 rows of 32 signed bytes by their first 8 as unsigned ones, as a warp holds the result."""
    rows = np.where(np.arange(_BYTES) // 16 == 5, 0, x).reshape(16, 32)
    product = rows.view(np.int8).astype(np.int32) @ rows[:8].T + 7
    return product.reshape(2, 8, 4, 2).transpose(1, 2, 0, 3).reshape(_ITEMS, 4)


def _digits_of_roots(x: Array) -> Array:
    """Digits that lie beyond a float's, and well short of a double's last."""
    roots = np.sqrt(x.view(np.uint32).reshape(_ITEMS, 4).astype(np.float64))
    return (np.modf(roots * 16)[0] * 2**20).astype(np.int32)


# Half of these floats lie midway between two halves. The last two are subnormal, or near overflow.
_KEPT_BITS, _LEAST_BITS = (0x87FFF000, 0x87FFFFFF, 0x87FFF000, 0x80FFF000), (120, 120, 100, 142)


def _rounded_to_halves(x: Array) -> Array:
    bits = (x.view(np.uint32).reshape(_ITEMS, 4) & _KEPT_BITS) + np.left_shift(_LEAST_BITS, 23)
    return np.tile(quietly(bits.astype(np.uint32).view("f4").astype, "f2").view(np.int32), 2)


def _quotients(x: Array) -> Array:
    floats = (x.view(np.uint32).reshape(_ITEMS, 4) & 0xFFFFFF | 0x3F000000).view(np.float32)
    return (floats[:, None] / floats[..., None]).view(np.int32).sum(1, np.int32)


def _half_sums(x: Array) -> Array:
    """These halves lie between 1 and 2, in quarters, so nothing is rounded."""
    halves = (x.view(np.uint32) & 0x83008300 | 0x3C003C00).view("f2").reshape(_ITEMS, 4, 2)
    total = (halves[:, 0] * halves[:, 1] + halves[:, 2]).sum(1, keepdims=True)
    return np.tile(16 * total, 4)


def _counts(x: Array) -> Array:
    done, unchanged, _, drawn = (x.view(np.int32).reshape(_ITEMS, 4) & 3).T
    return np.stack([(done + 1) % 4, unchanged, drawn, (drawn + 1) % 4], 1)


def _scattered(nbytes: int) -> _Trial:
    """Neighbours in memory are written by different work-items."""
    return _Trial(
        f"""uint word = x_read4(item_index()).x;
        for (int i = item_index(); i < {_BYTES // nbytes}; i += {_ITEMS}) y_write(i, word);""",
        lambda x: np.resize(x.reshape(_ITEMS, 16)[:, :nbytes], (_ITEMS, 16)).view(np.int32),
        written_bytes=nbytes,
    )


_TRIALS = {
    "even_halves": _Trial(
        f"""uint4 bits = x_read4(item_index()) & make_uint4({"u, ".join(map(str, _KEPT_BITS))}u);
        uint2 words = pack_even_half4(from_bits4(bits + (make_uint4{_LEAST_BITS} << 23)));
        y_write4(item_index(), words.xyxy);""",
        _rounded_to_halves,
    ),
    "half": _Trial(
        """uint4 w = (x_read4(item_index()) & 0x83008300u) | 0x3c003c00u;
        float total = pair_total(half_product(w.x, w.y, w.z));
        y_write4(item_index(), to_uint4(make_int4(to_int(16.0f * total))));""",
        _half_sums,
    ),
    "exact_division": _Trial(
        """float4 f = from_bits4((x_read4(item_index()) & 0xffffffu) | 0x3f000000u);
        uint16 bits = to_bits16((float16)(f, f, f, f) / (float16)(f.xxxx, f.yyyy, f.zzzz, f.wwww));
        y_write4(item_index(), bits.lo.lo + bits.lo.hi + bits.hi.lo + bits.hi.hi);""",
        _quotients,
    ),
    "nan_tests": _Trial(
        """float4 floats = from_bits4(x_read4(item_index()) | 0x7f000000u);
        y_write4(item_index(), to_uint4(tests_nan4(floats)));""",
        lambda x: (x.view(np.uint32).reshape(_ITEMS, 4) & 0xFFFFFF) > 0x800000,
    ),
    "store8": _scattered(1),
    "store16": _scattered(2),
    "double": _Trial(
        """double4 roots = sqrt(to_double4(x_read4(item_index()))) * 16.0;
        y_write4(item_index(), double_to_uint4((roots - floor(roots)) * 1048576.0));""",
        _digits_of_roots,
    ),
    "dot": _Trial(
        """uint4 w = x_read4(item_index());
        y_write4(item_index(), to_uint4(make_int4(dot_ss(w.x, w.y, 7), dot_su(w.x, w.y, 7),
            dot_us(w.x, w.y, 7), dot_uu(w.x, w.y, 7))));""",
        _dots,
    ),
    "mixed_dot": _Trial(
        """uint4 w = x_read4(item_index());
        int16 bytes = mixed_dots16(make_uint16(w.x), make_uint16(w.y), make_int16(7));
        y_write4(item_index(), to_uint4(pair_dots4(w, w.yzwx & 0xffffu, bytes.scdef)));""",
        _mixed_dots,
    ),
    "matrix": _Trial(
        """int item = item_index();
        copy_async(tile, item, x, item, item != 5);
        commit_copies();
        await_copies(0);
        group_barrier();
        uint4 a = load_matrices(tile, (item & 15) * 2 + (item >> 4));
        y_write4(item, to_uint4(matrices_su(a, a.xz, make_int4(7))));""",
        _tile_product,
        "GROUP_SHARED uint4 tile[32];",
    ),
    "chain": _Trial(
        """__global uint* count = y + 4 * item_index();
        y_write4(item_index(), x_read4(item_index()) & 3u);
        count_done(count, 3);
        await_count(count + 1, 0);
        partial_barrier(32);
        count[2] = draw_ticket(count + 3, 3);""",
        _counts,
    ),
    "warpgroup": _Trial(
        f"""int row = item_index() >> 1, chunk = item_index() & 1, i = item_index() & 31;
        copy_async(tile, row * 8 + (chunk ^ (row & 7)), x, i, i != 5);
        commit_copies();
        await_copies(0);
        publish_copies();
        group_barrier();
        int {", ".join(f"sum_{i}_ = 7" for i in range(32))};
        begin_products();
        products_su4(tile, 0, 0, {", ".join(f"sum_{i}_" for i in range(32))});
        commit_products();
        await_products(0);
        {" ".join(f"settle_int(sum_{i}_);" for i in range(4))}
        if (row < 16) y_write4(i, to_uint4(make_int4(sum_0_, sum_1_, sum_2_, sum_3_)));""",
        _tile_product,
        "GROUP_SHARED uint4 tile[512] SHUFFLED;",
        128,
    ),
}


def probe(driver: Driver, limits: Capabilities) -> Capabilities:
    """`limits` with the dialect's features that the device has. The caller holds its lock."""
    dialect = driver.dialect
    trials = _TRIALS | {"shuffle": _shuffle(limits.subgroup_size or _ITEMS)}
    found = dialect.guaranteed | {x for x in dialect.optional if _works(driver, x, trials[x])}
    local_bytes = limits.local_memory_bytes
    if "matrix" in found:
        # Such devices report far less local memory than they have, and their tiles need it.
        larger = (size << 10 for size in _LOCAL_KIB if size << 10 > local_bytes)
        local_bytes = next(
            (n for n in larger if _works(driver, "local", _reversal(n))), local_bytes
        )
    shapes = (x for x in limits.matrix_shapes if _works(driver, "shape", _cooperation(x, limits)))
    if limits.max_texels and not _works(driver, "images", _through_images(limits.max_texels)):
        limits = dataclasses.replace(limits, max_texels=0)
    return dataclasses.replace(
        limits, features=found, local_memory_bytes=local_bytes, matrix_shapes=tuple(shapes)
    )


def _shuffle(size: int) -> _Trial:
    """Only a work-item whose partner is in its own sub-group counts on the answer."""
    has_partner = (np.arange(_ITEMS) % size < min(size, _ITEMS) - 3)[:, None]
    return _Trial(
        f"""uint4 words = from_item4(x_read4(item_index() & 31), item_index() + 3);
        bool has_partner = (item_index() & {size - 1}) < {min(size, _ITEMS) - 3};
        if (item_index() < 32) y_write4(item_index(), has_partner ? words : make_uint4(0));""",
        lambda x: np.roll(x.view(np.int32).reshape(_ITEMS, 4), -3, 0) * has_partner,
        group_size=max(size, _ITEMS),
    )


def _cooperation(shape: MatrixShape, limits: Capabilities) -> _Trial:
    """Rows of 32 bytes by themselves. The answer is the first 8 rows of 16 sums."""
    kind, rows, columns, depth = shape
    # These halves lie between 1 and 2, in quarters, so their sums are exact.
    mask, ones = (0x83008300, 0x3C003C00) if kind == "half" else (0xFFFFFFFF, 0)
    sums = "to_uint4(to_int4(from_bits4(%s) * 16.0f))" if kind == "half" else "%s"

    def expected(x: Array) -> Array:
        words, product = (x.view(np.uint32) & mask | ones).reshape(16, 8), np.zeros((16, 16))
        types = ["f2"] * 2 if kind == "half" else ["i1" if sign == "s" else "u1" for sign in kind]
        a, b = (words.view(dtype)[:, :depth].astype(float) for dtype in types)
        product[:rows, :columns] = a[:rows] @ b[:columns].T * (16 if kind == "half" else 1)
        return product[:8].reshape(_ITEMS, 4)

    return _Trial(
        f"""int item = item_index() & 31;
        if (item_index() < 32) {{
            tile[item] = (x_read4(item) & {mask}u) | {ones}u;
            tile[32 + item] = make_uint4(0);
        }}
        group_barrier();
        if (subgroup_index() == 0) {{
            matrix_a_{kind} a;
            matrix_b_{kind} b;
            load_by_rows(a, tile, 0, 2);
            load_by_columns(b, tile, 0, 2);
            matrix_sums_{kind} sums = multiply_matrices(a, b, zero_sums(matrix_sums_{kind}));
            store_by_rows(sums, tile, 32, 4);
        }}
        group_barrier();
        if (item_index() < 32) y_write4(item, {sums % "tile[32 + item]"});""",
        expected,
        "GROUP_SHARED uint4 tile[96];",
        max(limits.subgroup_size, _ITEMS),
    )


def _through_images(max_texels: int) -> _Trial:
    """A driver that copies the buffer, or leaves its texture cache stale, gets this wrong."""
    return _Trial(
        """int item = item_index();
        uint4 parts = make_uint4(x_read(4 * item), x_read(4 * item + 1), x_read2(2 * item + 1));
        y_write4(item, x_read4(item) + 2u * parts);""",
        lambda x: x.view(np.int32).reshape(_ITEMS, 4) * 27,
        images=tuple(Image(0, words, max_texels) for words in (1, 2, 4)),
        launches=3,
    )


def _reversal(nbytes: int) -> _Trial:
    last = nbytes // 16 - 1
    return _Trial(
        f"""for (int i = item_index(); i <= {last}; i += {_ITEMS}) tile[i] = x_read4(item_index());
        group_barrier();
        y_write4(item_index(), tile[{last} - item_index()]);""",
        lambda x: x.view(np.int32).reshape(_ITEMS, 4)[::-1],
        f"GROUP_SHARED uint4 tile[{last + 1}];",
    )


def _works(driver: Driver, feature: str, trial: _Trial) -> bool:
    parts = "", trial.local_memory, trial.body
    reads = [("x", image.words) for image in trial.images] or [("x", 4)]
    accesses = *reads, ("y", 4 if trial.written_bytes == 4 else 1)
    kernel = KernelText(f"try_{feature}", ("x", "y"), (), trial.group_size, *parts, accesses)
    kernel = dataclasses.replace(kernel, written_bytes=trial.written_bytes, images=trial.images)
    source = KernelSource(
        kernel.name, driver.dialect.source(kernel), trial.group_size, trial.images
    )
    fact = f"{feature}:{hashlib.sha256(source.text.encode()).hexdigest()[:16]}"
    cache = open_cache()
    answer = cache.fact(driver.identity, driver.driver_version, fact)
    if answer != "yes" and answer != (refusal := f"no {driver.compiler_version or ''}".strip()):
        answer = "yes" if _passes(driver, source, trial) else refusal
        cache.store_fact(driver.identity, driver.driver_version, fact, answer)
    return answer == "yes"


def _passes(driver: Driver, source: KernelSource, trial: _Trial) -> bool:
    (program,) = driver.compile([source])
    if isinstance(program, DeviceError):
        return False
    x = np.random.default_rng(0).integers(0, 256, _BYTES, np.uint8)
    y = np.empty((_ITEMS, 4), np.int32)
    try:
        # They lie as tensors do in an arena.
        block = driver.allocate(ALIGNMENT + 2 * _BYTES)
        regions = [Region(block, ALIGNMENT + offset, _BYTES) for offset in (0, _BYTES)]
        driver.write(regions[0], x)
        launches = [driver.prepare(program, 1, ()) for _ in range(trial.launches)]
        for turn, launch in enumerate(launches):
            for index in (0, 1):
                launch.bind(index, regions[(turn + index) % 2])
        driver.launch(launches)
        driver.read([(regions[1], y)])
    except DeviceError:
        return False
    return np.array_equal(y, trial.expected(x))

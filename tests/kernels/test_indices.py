"""Index arithmetic at real sizes: on devices for frames, and on the host up to 2**31 elements."""

import dataclasses
import itertools

import numpy as np
import pytest
from support.generated import check_addresses, check_limits, check_safety, roomy, routines
from support.interpreter import Fault
from support.large_graphs import LOOPS, LargeGraph
from support.steps import attention, block_product, chain, conv, quantized_conv, window

import tilework as tw
from tilework.core.capabilities import MAX_INDEX, Capabilities
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.build.colour import yuv_to_rgb
from tilework.graph.graph import Graph
from tilework.graph.value import placeholder
from tilework.kernels.codegen import block
from tilework.kernels.codegen.index import Variable, flatten, unflatten, variable
from tilework.kernels.codegen.ranges import ANY_INT, held
from tilework.kernels.codegen.signature import Signature

slow = pytest.mark.slow
PROFILES = ["gles minimum", "processor", "staging", "desktop"]
F32, F16 = "float32", "float16"


def traced(function, *forms):
    inputs = tuple(placeholder(Form(shape, np.dtype(dtype))) for shape, dtype in forms)
    return Graph(inputs, (function(*inputs),))


def channels_last(x):
    return g.transpose(g.convert(x, F16), (0, 2, 3, 1))


@pytest.mark.parametrize("seeds", [range(100), pytest.param(range(100, 1000), marks=slow)])
def test_chains_of_moves_read_the_true_addresses(seeds):
    for seed in seeds:
        case = LargeGraph(seed)
        limits = roomy(case.pick(PROFILES))
        for routine in routines(case.graph, limits, rng=case.rng if seed % 2 else None):
            check_limits(routine)
            (check_addresses if len(routine.calls) == 1 else check_safety)(routine, case.rng)


FRAMES = (86, 2160, 3840, 3)
LAYERS = {
    "first layer": (conv((4, 3, 3, 3), window(3, 2, 1)), (FRAMES, F32)),
    "planar first layer": (
        chain(channels_last, conv((8, 5, 5, 3), window(5, 2, 2), F16)),
        ((86, 3, 2160, 3840), F16),
    ),
    "bytes": (quantized_conv((16, 3, 3, 16), window(3, 1, 1)), ((16, 2160, 3840, 16), "int8")),
    "odd bytes": (quantized_conv((13, 1, 1, 4), window(1)), ((19, 2160, 3840, 4), "int8")),
    "far windows": (
        conv((8, 3, 3, 8), window(3, 1 << 16, 1 << 28, 1 << 20)),
        ((1, 9, 4001, 8), F32),
    ),
    "depthwise": (conv((16, 3, 3, 1), window(3, 1, 1), groups=16), ((16, 2160, 3840, 16), F32)),
    "far taps": (
        conv((4, 3, 3, 1), window(3, 1 << 16, 1 << 29, 1 << 20), groups=4),
        ((1, 9, 4001, 4), F32),
    ),
    "product": (g.matmul, ((46_301, 46_304), F16), ((46_304, 46_296), F16)),
    "batches": (g.matmul, ((8191, 511, 512), F32), ((8191, 512, 508), F32)),
    "by a vector": (g.matmul, ((1, 46_301), F32), ((46_301, 46_307), F32)),
    "sum": (lambda x: g.reduce("sum", x, None), ((MAX_INDEX,), F32)),
    "argmax": (lambda x: g.reduce("argmax", x, 0), ((715_400_001, 3), "uint8")),
    "pixels": (lambda x: g.slice_axis(x, 3, None, None, -1), (FRAMES, "uint8")),
    "nv12": (lambda x: yuv_to_rgb(x, "nv12", "bt601", False), ((86, 3240, 3838), "uint8")),
    "columns": (lambda x, at: g.take_clamped(x, at, 2), (FRAMES, "uint8"), ((64,), "int32")),
    "pool": (lambda x: g.max_pool(x, window(13, 1, 6)), (FRAMES, "uint8")),
    "softmax": (lambda x: g.convert(g.softmax(x), F16), ((262_000, 8191), F16)),
    "blocks": (block_product("q6_k"), ((8_000_000, 256), F32)),
    "attention": (lambda x: attention(x, x, x), ((127, 64, 4095, 64), F32)),
}


@pytest.mark.parametrize("others", [0, pytest.param(2, marks=slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_every_family_stays_inside_the_largest_tensors(name, others):
    rng, graph = np.random.default_rng(0), traced(*LAYERS[name])
    for profile, picks in itertools.product([*PROFILES, "cooperative"], [rng] * others or [None]):
        for routine in routines(graph, roomy(profile), rng=picks):
            check_limits(routine)
            check_safety(routine, rng, 1)


@slow
def test_large_graphs_of_every_family():
    for seed in range(100):
        case = LargeGraph(seed, LOOPS)
        for routine in routines(case.graph, roomy(case.pick(PROFILES)), case.precision):
            if routine.step.size > MAX_INDEX:
                # A plan refuses bytes that pass the limit once they are padded to whole words.
                break
            check_limits(routine)
            check_safety(routine, case.rng, 2)


def test_the_lanes_past_the_end_of_a_reversed_repeat():
    """Their quotients have negative dividends."""

    def reversed_repeat(x):
        return g.slice_axis(g.reshape(g.broadcast_to(x, (7, 3)), (-1,)), 0, None, None, -1)

    (routine,) = routines(traced(reversed_repeat, ((7, 1), "uint8")), roomy("gles minimum"))
    check_addresses(routine, np.random.default_rng(0))


def test_the_host_would_notice(monkeypatch):
    rng, graph = np.random.default_rng(0), traced(channels_last, ((1, 3, 224, 224), F32))
    (routine,) = routines(graph, roomy("gles minimum"))
    (call,) = routine.calls
    arguments = dict(zip(call.kernel.text.arguments, call.kernel.arguments, strict=True))
    for offset, error in ((1, AssertionError), (1 << 20, Fault)):
        wrong = tuple((arguments | {"sourceA_offset": offset}).values())
        routine.calls = [call._replace(kernel=dataclasses.replace(call.kernel, arguments=wrong))]
        with pytest.raises(error):
            check_addresses(routine, rng)
    monkeypatch.setattr(block, "adds_safely", lambda _: True)
    with pytest.raises(Fault, match="overflows"):
        check_safety(*routines(graph, roomy("gles minimum")), rng)


@pytest.mark.parametrize("profile", PROFILES)
@pytest.mark.parametrize("groups", [1, 64])
def test_an_ordinary_layer_keeps_signed_indices(profile, groups):
    """A CPU's compiler turns only those into pointers."""
    layer = conv((64, 3, 3, 64 // groups), window(3, 1, 1), groups=groups)
    (routine,) = routines(traced(layer, ((8, 320, 320, 64), F32)), roomy(profile))
    assert "* to_uint(" not in routine.calls[0].kernel.text.body


def test_ranges_hold_every_value():
    def value(index, i):
        atoms = (
            n * (i if isinstance(x, Variable) else value(x.dividend, i) // x.divisor)
            for x, n in index.terms.items()
        )
        return index.constant + sum(atoms)

    rng = np.random.default_rng(0)
    for _ in range(200):
        shape = tuple(rng.integers(2, 7, 3).tolist())
        index = variable("i", int(np.prod(shape)))
        for _ in range(rng.integers(1, 4)):
            order, at = rng.permutation(3), unflatten(index, shape)
            index = flatten([at[i] for i in order], tuple(shape[i] for i in order))
        lowest, highest = held(index - 5)
        assert all(lowest <= value(index, i) - 5 <= highest for i in range(np.prod(shape)))
    i = variable("i", 2**31)
    assert held(i - i // 1000 * 1000) == (0, 999)
    assert held(i + 1) == held((i - 1) // 3) == ANY_INT


def test_an_argument_is_never_wrapped():
    with pytest.raises(tw.DeviceError, match="32-bit"):
        Signature(Capabilities()).argument("stride", 2**31)


def depth_to_space(lib, x):
    _, _, height, width = x.shape
    blocks = x.reshape(1, 3, 2, 2, height // 2, width // 2)
    return blocks.transpose(0, 4, 2, 5, 3, 1).reshape(1, height, width, 3)


def letterbox(lib, x):
    planes = lib.pad(x[:, ::-1, 1:, ::-1], ((0, 0), (0, 0), (12, 13), (3, 0)))
    return planes.transpose(0, 2, 3, 1)


def focus(lib, x):
    corners = [x[:, :, i::2, j::2] for i in (0, 1) for j in (0, 1)]
    return lib.concatenate(corners, 1).transpose(0, 2, 3, 1)


def interleaved(lib, x):
    return x.transpose(0, 2, 3, 1)


def check_frame(device, move, dtype, size):
    x = np.random.default_rng(0).integers(0, 128, (1, 3, *size), "uint8").astype(dtype)
    np.testing.assert_array_equal(tw.compile(lambda x: move(tw, x), device=device)(x), move(np, x))


@pytest.mark.parametrize(
    ("move", "dtype"),
    [(interleaved, "uint8"), (depth_to_space, F16), (letterbox, "int8"), (focus, F16)],
)
def test_moves_of_a_photo(any_device, move, dtype):
    for side in (224, 640):
        check_frame(any_device, move, dtype, (side, side))


@slow
@pytest.mark.parametrize(
    ("move", "dtype"),
    [(interleaved, F16), (depth_to_space, "uint8"), (letterbox, "uint8"), (focus, "int8")],
)
def test_moves_of_a_4k_frame(any_device, move, dtype):
    check_frame(any_device, move, dtype, (2160, 3840))

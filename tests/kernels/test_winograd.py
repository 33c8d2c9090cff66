"""Winograd's convolution gives the direct sum's answers, and only the tuner chooses it."""

import numpy as np
import pytest
from support.candidates import Case
from support.environment import open_device
from support.generated import check_limits, check_safety, roomy
from support.operators import assert_close, patches
from support.pretend import PROFILES
from support.steps import F16, F32, conv, quantized_conv, window

import tilework as tw
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph.fused import Fused
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.value import placeholder
from tilework.kernels.catalogue import family_of
from tilework.kernels.contract.family import ContractFamily
from tilework.runtime.routines import Routine
from tilework.runtime.tuning.bench import Bench

SIDES = (2, 4)
LOPSIDED = g.Window((3, 3), (1, 1), ((0, 3), (2, 1)), (1, 1))


def best(family, side):
    return next(x for x in family.choices() if x.winograd == side)


def family_for(function, operands, capabilities):
    inputs = tuple(placeholder(Form(shape, np.dtype(dtype))) for shape, dtype in operands)
    nodes = lower(Graph(inputs, (function(*inputs),)), capabilities).graph.nodes()
    (step,) = (x for x in nodes if isinstance(x.op, Fused))
    return step, family_of(step.op, capabilities)


def from_planes(x):
    return conv((8, 3, 3, 8), window(3, 1, 1))(g.transpose(x, (0, 2, 3, 1)))


LAYERS = {
    "residual": (conv((24, 3, 3, 16), LOPSIDED), ((2, 6, 9, 16), F32), ((2, 7, 10, 24), F32)),
    "odd halves": (conv((11, 3, 3, 9), window(3), F16), ((3, 7, 5, 9), F16)),
    "one pixel": (conv((8, 3, 3, 8), window(3, 1, 1)), ((1, 1, 1, 8), F32)),
    "planes": (from_planes, ((1, 8, 5, 6), F32)),
}


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=pytest.mark.slow if i else ()) for i, x in enumerate(LAYERS)]
)
def test_it_agrees_with_the_reference(device, name, side):
    case = Case(device, *LAYERS[name])
    case.check([best(case.family, side)])


@pytest.fixture
def tuned(monkeypatch, own_cache):
    """A layer on which the tuner has timed one side of tile as the fastest."""

    def tuning(device, side, x, filters):
        def layer(x):
            return tw.conv2d(x, filters, padding="same")

        def seconds(bench, plans, *tensors):
            return [1 - 0.5 * (f"tiles_{side}x" in x.plan.steps[0].name) for x in plans]

        def choices(family):
            space = sorted(family.space(), key=family.cost)
            return [next(x for x in space if x.winograd == n) for n in (0, side)]

        with monkeypatch.context() as patch:
            patch.setattr(Bench, "seconds", seconds)
            patch.setattr(ContractFamily, "choices", choices)
            patch.setattr("tilework.runtime.tuning.search.CANDIDATES", {"rapid": 1})
            first = tw.compile(layer, device=device)
            assert first.tune({"x": x}, mode="rapid").discarded == 0
        model = tw.compile(layer, device=device)
        assert f"tiles_{side}x" in model.profile({"x": x})[0].kernel
        return model

    return tuning


def direct(x, filters):
    windows = patches(x.astype(np.float64), (3, 3), (1, 1), ((1, 1), (1, 1)), (1, 1))
    with np.errstate(invalid="ignore"):
        return np.einsum("bhwijc,fijc->bhwf", windows, filters.astype(np.float64))


def centred(shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("side", SIDES)
def test_infinities_and_nans_go_where_the_direct_sum_puts_them(device, tuned, side):
    x, filters = centred((2, 9, 10, 16)), centred((16, 3, 3, 16), 1) / 64
    model = tuned(device, side, x, filters)
    assert_close(model(x), direct(x, filters))
    x[0, 0, 0, 3], x[0, 5, 6, 15], x[1, 3, 4, 0] = np.inf, -np.inf, np.nan
    # These are finite, and so are their direct sums, but their transforms are not.
    x[1, 7:, 8:, 2] = [[3e38, -3e38], [-3e38, 3e38]]
    assert_close(model(x), direct(x, filters))


@pytest.mark.slow
@pytest.mark.parametrize("side", SIDES)
def test_the_most_channels_and_a_large_offset_hold_the_tolerance(device, tuned, side):
    x, filters = centred((1, 8, 8, 1536)), centred((8, 3, 3, 1536), 1)
    model = tuned(device, side, x, filters)
    for image in (x, x + 1000):
        assert_close(model(image), direct(image, filters))


@pytest.mark.parametrize(("precision", "stored"), [("fp32", "f32"), ("fp16", "f16")])
def test_only_precision_fp16_rounds_the_transforms(device, precision, stored):
    filters = g.constant(centred((16, 3, 3, 32)) / 256, F16)

    def layer(x):
        return g.convert(g.conv(x, filters, window(3, 1, 1)), F16)

    case = Case(device, layer, ((1, 7, 6, 32), F16), precision=precision)
    small, large = (best(case.family, side) for side in SIDES)
    assert Routine(case.step, case.family, small).name.startswith(f"winograd_{stored}_patches")
    assert Routine(case.step, case.family, large).name.startswith("winograd_f32_patches")
    case.check([small])
    # An overflow on the way would raise the alarm.
    case.arrays[0] = np.sign(case.arrays[0]) * np.float16(65504)
    case.check([small])


@pytest.mark.slow
@pytest.mark.parametrize("wanted", [None, "desktop", "cooperative", "staging"])
def test_every_schedule_takes_its_product(one_device, wanted):
    device = open_device(wanted) if wanted else one_device
    layer = conv((40, 3, 3, 128), window(3, 1, 1), F16)
    case = Case(device, layer, ((1, 9, 7, 128), F16), precision="fp16")
    # Emulated, a large tile takes the compiler very long.
    small = [x for x in case.family.choices() if x.winograd == 2 and x.rows * x.vectors <= 8]
    small.sort(key=lambda x: (x.splits > 1, x.images, -case.family.cost(x)))
    case.check({x.schedule: x for x in small}.values())


@pytest.mark.parametrize("profile", ["processor", "mali-g52 opencl", "desktop"])
def test_a_rapid_search_meets_it_where_it_should_win_but_it_is_no_default(profile):
    def family_at(channels, pixels):
        layer = conv((channels, 3, 3, channels), window(3, 1, 1))
        _, family = family_for(layer, [((1, pixels, pixels, channels), F32)], PROFILES[profile])
        assert not family.default().winograd
        return family

    assert {x.winograd for x in family_at(128, 28).choices()[:12]} == {0, 2, 4}
    for family in (family_at(8, 28), family_at(256, 2)):
        assert family.cost(best(family, 2)) > 1.5 * family.cost(family.default())


@pytest.mark.parametrize(
    ("function", "operands"),
    [
        (conv((16, 3, 3, 16), window(3, 2, 1)), [((1, 9, 9, 16), F32)]),
        (conv((16, 3, 3, 16), window(3, 1, 1, 2)), [((1, 9, 9, 16), F32)]),
        (conv((16, 3, 3, 8), window(3), groups=2), [((1, 9, 9, 16), F32)]),
        (conv((16, 5, 5, 16), window(5)), [((1, 9, 9, 16), F32)]),
        (conv((8, 3, 3, 2048), window(3)), [((1, 9, 9, 2048), F32)]),
        (quantized_conv((16, 3, 3, 16), window(3)), [((1, 9, 9, 16), "int8")]),
        (lambda x, w: g.conv(x, w, window(3)), [((1, 9, 9, 16), F32), ((16, 3, 3, 16), F32)]),
        (conv((16, 3, 3, 16), window(3)), [((1, 1400, 1400, 16), F32)]),
    ],
    ids=["stride", "dilation", "groups", "5x5", "deep", "bytes", "computed weights", "large"],
)
def test_it_is_not_offered(function, operands):
    _, family = family_for(function, operands, PROFILES["gles minimum"])
    assert not any(x.winograd for x in family.space())


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("profile", ["processor", "gles minimum"])
def test_no_index_overflows_in_the_largest_tensors(profile, side):
    layer = conv((16, 3, 3, 16), LOPSIDED)
    step, family = family_for(layer, [((3, 1801, 1203, 16), F32)], roomy(profile))
    routine = Routine(step, family, best(family, side))
    assert routine.choice.winograd == side
    assert not any("__" in name for x in routine.calls for name in x.kernel.text.arguments)
    check_limits(routine)
    check_safety(routine, np.random.default_rng(0))

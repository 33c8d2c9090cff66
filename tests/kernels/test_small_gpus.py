"""What GPUs with few registers get: direct reads, bytes in floats, and sums of halves."""

import numpy as np
import pytest
from support.candidates import Case, covering
from support.environment import open_device
from support.operators import assert_close, assert_equal, random_array
from support.steps import (
    F16,
    F32,
    I8,
    STEPS,
    U8,
    conv,
    half_matmul,
    quantized_conv,
    weights,
    window,
)

import tilework as tw
from tilework.core.fixed_point import multiply_fixed
from tilework.graph import build as g
from tilework.runtime.routines import Routine

slow = pytest.mark.slow
# Each has runs of another kind: joined, masked, with a tail, or longer than a partial sum.
RUNS = {
    "photo": (conv((8, 7, 7, 3), window(7, 2, 3)), ((1, 17, 19, 3), F32)),
    "unpadded photo": (conv((5, 2, 2, 3), window(2, 2)), ((2, 8, 6, 3), F32)),
    "planes": (
        lambda x: conv((8, 3, 3, 2), window(3))(g.transpose(x, (0, 2, 3, 1))),
        ((1, 2, 7, 9), F32),
    ),
    "dilated": (conv((12, 3, 3, 3), window(3, 1, 2, 2)), ((1, 6, 7, 3), F32)),
    "groups": (conv((16, 3, 3, 4), window(3, 1, 1), groups=4), ((2, 5, 7, 16), F32)),
    "prime depth": (lambda x: g.matmul(x, weights((131, 19))), ((37, 131), F32)),
    "one tap of a tail": (conv((24, 3, 3, 22), window(3, 1, 1)), ((1, 5, 6, 22), F32)),
    "photo of bytes": (quantized_conv((16, 3, 3, 4), window(3, 2, 1), U8), ((1, 9, 9, 4), U8)),
    "deep bytes": (quantized_conv((8, 3, 3, 332), window(3, 1, 1), U8), ((1, 4, 5, 332), U8)),
    "split": (lambda x: g.matmul(x, weights((17_000, 8), I8)), ((5, 17_000), U8)),
    "split taps": (conv((4, 3, 3, 2000), window(3, 1, 1)), ((1, 3, 2, 2000), F32)),
}
HALVES = {
    "conv": STEPS["conv halves"],
    "odd": STEPS["conv odd halves"],
    "deep": (lambda x: half_matmul(x, weights((1030, 24), F16)), ((19, 1030), F16)),
    "batches": (lambda x: half_matmul(x, weights((2, 44, 20), F16)), ((2, 9, 44), F16)),
}


@pytest.mark.parametrize("count", [0, pytest.param(8, marks=slow)])
@pytest.mark.parametrize("name", RUNS)
def test_runs_of_every_kind(name, count):
    case = Case(open_device("mali-g610"), *RUNS[name])
    choices = [x for x in case.family.choices() if x.schedule == "registers"]
    case.check([choices[0], *covering(choices, np.random.default_rng(0), count)])


@pytest.mark.parametrize(("a", "b"), [(255, 255), (255, -128), (-128, -128)])
def test_the_largest_bytes_are_summed_exactly_in_floats(a, b):
    left, right = (np.full((6, 4100), x, U8 if x > 0 else I8) for x in (a, b))
    left[:, ::7] = right[:, ::5] = 127
    got = tw.matmul_integer(tw.tensor(left, device=open_device("mali-g610")), right.T)
    assert_equal(got.numpy(), left.astype("int32") @ right.T)


def test_the_fixed_point_product_needs_no_high_word():
    edges = [-(2**31), -(2**31) + 1, -65536, -32769, -1, 0, 1, 32768, 65535, 2**30, 2**31 - 1]
    values = np.int32([*edges, *np.random.default_rng(0).integers(-(2**31), 2**31, 117)])
    case = Case(
        open_device("mali-g610"),
        lambda a, b: g.elementwise("multiply_fixed", a, b),
        ((128, 1), "int32"),
        ((127,), "int32"),
    )
    case.arrays = [values[:, None].copy(), values[1:].copy()]
    (call,) = Routine(case.step, case.family, case.family.default()).calls
    assert "signed_high_word" not in call.kernel.text.code
    assert multiply_fixed(values[0], values[10]) == -(2**31) + 1
    case.check([case.family.default()])


def multiplies_halves(routine):
    return any("half_products" in call.kernel.text.body for call in routine.calls)


@pytest.mark.parametrize("count", [0, pytest.param(6, marks=slow)])
@pytest.mark.parametrize("profile", ["mali-g610 vulkan", "mali-g610 opencl", "amd-rdna vulkan"])
@pytest.mark.parametrize("name", HALVES)
def test_products_of_halves(name, profile, count):
    case = Case(open_device(profile), *HALVES[name], precision="fp16")
    choices = [x for x in case.family.choices() if not x.winograd]
    assert multiplies_halves(Routine(case.step, case.family, choices[0]))
    case.check([choices[0], *covering(choices, np.random.default_rng(0), count)])


def test_halves_are_multiplied_as_floats_unless_fp16_is_asked_for():
    case = Case(open_device("mali-g610 vulkan"), *HALVES["conv"])
    assert not multiplies_halves(Routine(case.step, case.family, case.family.default()))


@pytest.mark.parametrize("profile", ["mali-g610 vulkan", "amd-rdna vulkan"])
def test_a_sum_of_halves_that_overflows_is_noticed_behind_a_clamp(profile):
    """The first products overflow, and the later ones outweigh them."""
    rng = np.random.default_rng(0)
    x = np.full((8, 256), 100, F16)
    matrix = np.full((256, 32), -20, F16)
    matrix[:32] = 100
    calm = random_array(rng, x.shape, F16) / 100
    model = tw.compile(
        lambda x: tw.clip(x @ matrix, 0, 6), device=open_device(profile), precision="fp16"
    )
    assert_close(model(calm), np.clip(calm.astype(float) @ matrix, 0, 6), F16)
    assert_equal(model(x), np.zeros((8, 32), F16))


def test_small_weights_do_not_make_denormals_of_the_sums(own_cache):
    """The two layers share their kernel, and not their scales."""
    rng = np.random.default_rng(0)
    x = (rng.normal(size=(16, 1024)) / 50).astype(F16)
    first, second = ((rng.normal(size=(1024, 8)) * size).astype(F16) for size in (2e-4, 0.3))
    first[:, 0] *= 1000
    model = tw.compile(
        lambda x: (x @ first, x @ second), device=open_device("mali-g610 vulkan"), precision="fp16"
    )
    for got, matrix in zip(model(x), (first, second), strict=True):
        assert_close(got[:, 1:], x.astype(float) @ matrix[:, 1:], F16)

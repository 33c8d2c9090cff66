"""Every family has a key and a space, and each point of the space gives the reference's answer."""

import itertools
import os
from operator import itemgetter

import numpy as np
import pytest
from support.candidates import Case, covering, spanning
from support.environment import EXHAUSTIVE, open_device
from support.pretend import Pretender
from support.steps import STEPS, attention, causal_mask, conv, half_attention, weights, window

from tilework.graph import build as g
from tilework.graph.passes.attention import MAX_KEYS, MAX_SUMMED_KEYS
from tilework.kernels.family import Family
from tilework.kernels.map.overwrite import OverwriteFamily
from tilework.runtime.choices import spelled, tuning_key
from tilework.runtime.routines import Routine

# A real GPU compiles on many cores, so its runs ask for more.
SAMPLE = int(os.environ.get("TILEWORK_TEST_CANDIDATES", "3"))
#: A step for each kind of space. On each back end's best device, it gets every pair of values.
PAIRWISE = [
    *("map", "transpose", "sum rows", "sum columns", "softmax", "attention"),
    *("conv", "conv bytes", "depthwise", "pair"),
]


def sample(case, name, most=SAMPLE, schedule=None):
    choices = [x for x in case.family.choices() if schedule in (None, x[0])]
    return covering(choices, np.random.default_rng(list(name.encode())), most)


def test_every_family_is_walked_and_has_keys_and_a_space(device):
    cases = [Case(device, *step) for step in STEPS.values()]
    # Appending has one schedule, and is never tuned. The tests of growing caches run it.
    assert {type(x.family) for x in cases} == set(Family.__subclasses__()) - {OverwriteFamily}
    assert len({tuning_key(case.step.op) for case in cases}) == len(cases)
    for case in cases:
        choices = case.family.choices()
        assert len(set(map(spelled, choices))) == len(choices) > 1
        assert case.family.cost(case.family.default()) == case.family.cost(choices[0]) >= 0


@pytest.mark.parametrize("name", STEPS)
def test_a_sample_of_candidates(device, name):
    case = Case(device, *STEPS[name])
    case.check(sample(case, name))


@pytest.mark.slow
@pytest.mark.parametrize("name", STEPS)
def test_candidates_with_every_value_of_each_parameter(any_device, name):
    """Each driver has a draw of its own."""
    case = Case(any_device, *STEPS[name])
    rng = np.random.default_rng(list(f"{name} {any_device.id}".encode()))
    together = 2 if name in PAIRWISE and any_device is open_device(any_device.backend) else 1
    choices = case.family.choices()
    case.check(choices if EXHAUSTIVE else spanning(choices, rng, together))


@pytest.mark.parametrize("together", [1, 2])
def test_a_span_leaves_out_no_combination(together):
    choices = Case(open_device("gles minimum"), *STEPS["conv"]).family.choices()
    some = spanning(choices, np.random.default_rng(0), together)
    assert len(some) < len(choices) / 2
    for fields in itertools.combinations(range(len(choices[0])), together):
        assert set(map(itemgetter(*fields), some)) == set(map(itemgetter(*fields), choices))


PRODUCTS = [name for name in STEPS if name.startswith(("conv", "matmul"))]


@pytest.mark.parametrize(
    "count", [1, pytest.param(12 if EXHAUSTIVE else 3, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", PRODUCTS)
def test_the_gpu_schedules_with_emulated_instructions(name, count):
    case = Case(open_device("desktop"), *STEPS[name])
    for schedule in sorted({choice.schedule for choice in case.family.choices()}):
        # Emulated, a large tile takes the compiler very long.
        small = [x for x in sample(case, name, 24, schedule) if x.rows * x.vectors <= 16]
        case.check(small[:count])


@pytest.mark.parametrize("count", [1, pytest.param(6, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [x for x in PRODUCTS if x.endswith(("halves", "bytes"))])
def test_emulated_cooperative_matrices(name, count):
    case = Case(open_device("cooperative"), *STEPS[name])
    small = [x for x in sample(case, name, 24, "cooperative") if x.rows * x.vectors <= 16]
    case.check(small[:count])


def rolled_rows(dtype):
    def function(x):
        rolled = g.concat([g.slice_axis(x, 1, 9, 37), g.slice_axis(x, 1, 0, 5)], 1)
        return g.matmul(rolled, weights((48, 40), dtype))

    return function, ((3, 37, 48), dtype)


@pytest.mark.parametrize(
    "dtype", ["float16", *(pytest.param(x, marks=pytest.mark.slow) for x in ("float32", "int8"))]
)
def test_a_product_reads_its_rows_in_another_order(device, dtype):
    case = Case(device, *rolled_rows(dtype))
    assert len(Routine(case.step, case.family, case.family.default()).calls) == 1
    for schedule in sorted({choice.schedule for choice in case.family.choices()}):
        case.check(sample(case, dtype, SAMPLE // 3 or 1, schedule))


LARGE_WINDOWS = {
    "7x7": (conv((20, 7, 7, 1), window(7, 1, 3), "float16", 20), ((2, 15, 17, 20), "float16")),
    "5x9 with a residual": (
        conv((12, 5, 9, 1), g.Window((5, 9), (1, 1), ((0, 1), (6, 0)), (1, 1)), groups=12),
        *(((2, *sides, 12), "float32") for sides in ((9, 21), (6, 19))),
    ),
}


@pytest.mark.parametrize("count", [1, pytest.param(21, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LARGE_WINDOWS)
def test_depthwise_windows_in_local_memory(device, name, count):
    has_it = device.capabilities.fast_local_memory
    case = Case(device if has_it else Pretender(device, "staging"), *LARGE_WINDOWS[name])
    choices = [x for x in case.family.choices() if x.strips]
    case.check(covering(choices, np.random.default_rng(list(device.backend.encode())), count))


@pytest.mark.parametrize("wanted", ["cooperative", "vulkan"])
@pytest.mark.parametrize("name", ["conv odd halves", "conv odd bytes", "depthwise bytes"])
def test_rows_that_end_inside_a_word_take_no_second_launch(wanted, name):
    case = Case(open_device(wanted), *STEPS[name])
    whole = [x for x in case.family.choices() if getattr(x, "splits", 1) == 1]
    small = min([x for x in whole if x[0] == "cooperative"] or whole, key=case.family.unrolled)
    text = Routine(case.step, case.family, small).calls[-1].kernel.text
    assert text.name.startswith(name.split()[0]) and text.written_bytes < 4
    case.check([small])


def in_halves(name, *shapes):
    function = STEPS[name][0]
    return lambda *xs: g.convert(function(*xs), "float16"), *((x, "float16") for x in shapes)


# The first key outweighs each other by about 1e8, and has no value.
FAINT_MASK = g.constant((np.arange(500) == 0) * 18.5, "float32")
FAINT_VALUES = g.constant(np.sign(np.indices((1, 1, 500, 32))[2]) * 1000, "float16")
HALF_ATTENTIONS = {
    "ragged": STEPS["attention halves"],
    "unmasked": in_halves("attention", (1, 2, 130, 48), (1, 2, 129, 48), (1, 2, 129, 96)),
    "one query": in_halves("attention", (3, 1, 1, 128), (3, 1, 5, 128), (3, 1, 5, 32)),
    "guarded": in_halves("guarded attention", (1, 2, 9, 32)),
    "filled": in_halves("filled attention", (2, 3, 9, 32), (2, 1, 21, 32)),
    "faint shares": (
        lambda q, k: g.convert(attention(q, k, FAINT_VALUES, FAINT_MASK), "float16"),
        *[((1, 1, tokens, 32), "float16") for tokens in (16, 500)],
    ),
    "causal": (
        lambda q, k: half_attention(q, k, causal_mask(35, 140)),
        *[((1, 2, tokens, 64), "float16") for tokens in (35, 140)],
    ),
}


@pytest.mark.parametrize("count", [1, pytest.param(8, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", HALF_ATTENTIONS)
def test_attention_on_cooperative_matrices(one_device, name, count):
    """They are emulated unless the tests run on a device that has them."""
    has_them = one_device.capabilities.matrix_shapes
    case = Case(one_device if has_them else open_device("cooperative"), *HALF_ATTENTIONS[name])
    choices = [x for x in case.family.choices() if x.cooperative]
    case.check(covering(choices, np.random.default_rng(list(name.encode())), count))


def packed_heads(x):
    """Four heads of queries share two of keys and values, all where one projection left them."""
    heads = g.transpose(g.reshape(x, (2, 70, 8, 24)), (0, 2, 1, 3))
    queries, *shared = (g.slice_axis(heads, 1, *ends) for ends in ((0, 4), (4, 6), (6, 8)))
    twice = (g.broadcast_to(g.expand_dims(y, 2), (2, 2, 2, 70, 24)) for y in shared)
    return g.convert(attention(queries, *(g.reshape(y, queries.shape) for y in twice)), "float16")


WARP_ATTENTIONS = HALF_ATTENTIONS | {
    "packed": (packed_heads, ((2, 70, 192), "float16")),
    "whole blocks": in_halves("attention", *[(2, 2, 128, 16)] * 3),
    "odd heads": in_halves("attention", (1, 2, 19, 13), (1, 2, 197, 13), (1, 2, 197, 20)),
}


@pytest.mark.parametrize(
    "name",
    [
        x if x in ("packed", "filled") else pytest.param(x, marks=pytest.mark.slow)
        for x in WARP_ATTENTIONS
    ],
)
def test_attention_on_the_matrix_units_of_warps(one_device, name):
    """They are emulated unless the tests run on a device that has them."""
    has_them = (
        "matrix" in one_device.capabilities.features
        and "shuffle" in one_device.capabilities.features
    )
    case = Case(one_device if has_them else open_device("warps"), *WARP_ATTENTIONS[name])
    choices, rng = (
        [x for x in case.family.choices() if x.matrix],
        np.random.default_rng(list(name.encode())),
    )
    if has_them:
        case.check([choices[0], *covering(choices, rng, SAMPLE)])
    else:
        # Emulated, a large tile takes the compiler very long.
        case.check(covering([x for x in choices if x.vectors * x.rounds <= 4], rng, 1))


@pytest.mark.parametrize("profile", ["cooperative", "warps"])
@pytest.mark.parametrize(("dtype", "result"), [("float32", "float16"), ("float16", "float32")])
def test_attention_rounds_no_operand_and_no_share_of_a_float32_result(dtype, result, profile):
    case = Case(
        open_device(profile),
        lambda x: g.convert(attention(x, x, x), result),
        ((1, 2, 64, 64), dtype),
    )
    assert not any(x.cooperative or x.matrix for x in case.family.choices())


def test_halves_that_are_reshaped_once_they_are_widened_reach_the_matrix_units():
    def layer(x):
        image = g.reshape(g.widen(x), (1, 12, 12, 64))
        return g.conv(image, g.widen(weights((64, 1, 1, 64), "float16")), window(1))

    case = Case(open_device("desktop"), layer, ((144, 64), "float16"))
    case.check(sample(case, "", 1, "matrix"))


def test_signs_that_no_cooperative_matrix_has_go_to_other_schedules():
    case = Case(open_device("cooperative"), g.matmul, ((67, 528), "int8"), ((528, 36), "uint8"))
    assert {choice.schedule for choice in case.family.choices()} == {"registers", "staged"}


@pytest.mark.parametrize("count", [2, pytest.param(12, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", [x for x in STEPS if x.startswith(("sum", "arg", "soft", "att"))])
def test_emulated_shuffles(name, count):
    case = Case(open_device("cooperative"), *STEPS[name])
    case.check(sample(case, name, count))


@pytest.mark.parametrize(("precision", "may_round"), [("fp32", False), ("fp16", True)])
def test_a_photo_is_rounded_for_the_matrix_units_only_in_fp16(precision, may_round):
    def first_layer(x):
        return g.conv(x, g.convert(weights((8, 3, 3, 3), "float16"), "float32"), window(3))

    case = Case(open_device("desktop"), first_layer, ((1, 9, 9, 3), "float32"), precision=precision)
    assert any(choice.schedule == "matrix" for choice in case.family.choices()) == may_round


@pytest.mark.parametrize(("keys", "channels"), [(1, 4), (MAX_KEYS, 256)])
def test_attention_is_one_step_from_the_least_to_the_most_that_it_takes(device, keys, channels):
    case = Case(
        device,
        lambda q, k: attention(q * 0.1, k, k),
        ((1, 1, 17, channels), "float32"),
        ((1, 1, keys, channels), "float32"),
    )
    case.check([case.family.default()])


@pytest.mark.parametrize("queries", [1, 5])
def test_a_processor_attends_to_far_more_keys(queries):
    case = Case(
        open_device("processor"),
        lambda q, k: attention(q * 0.1, k, k),
        ((1, 1, queries, 4), "float32"),
        ((1, 1, MAX_SUMMED_KEYS, 4), "float32"),
    )
    case.arrays[1] += 3
    case.check([case.family.default()])

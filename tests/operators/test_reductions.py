import numpy as np
import pytest
from hypothesis import strategies as st
from support.operators import (
    assert_close,
    assert_equal,
    assert_matches,
    assert_within_one_step,
    generators,
    random_array,
    random_quant,
    real_values,
    together,
)

import tilework as tw

TYPES = ["float32", "float16", "int32", "int16", "int8", "uint8"]
ORACLES = {
    tw.sum: np.sum,
    tw.mean: np.mean,
    tw.prod: np.prod,
    tw.sum_square: lambda x, axis, keepdims: np.sum(x * x, axis, keepdims=keepdims),
    tw.min: np.min,
    tw.max: np.max,
}
# Short rows, long rows, few and many columns, a middle axis, and stages.
SCHEDULES = [((300, 16), 1), ((3, 70_001), 1), ((70_001, 3), 0), ((16, 1030), 0), ((5, 601, 7), 1)]


@st.composite
def shapes_and_axes(draw):
    rank = draw(st.sampled_from([3, 2, 1, 4, 5, 0]))
    sizes = st.sampled_from([13, 4, 1, 2, 7, 33] if rank < 4 else [3, 1, 2, 5])
    shape = draw(st.tuples(*[sizes] * rank))
    if not rank:
        return shape, draw(st.sampled_from([None, ()]))
    one = st.integers(-rank, rank - 1)
    several = st.lists(one, unique_by=lambda axis: axis % rank).map(tuple)
    return shape, draw(one | several | st.none())


def result_type(operator, dtype):
    if np.dtype(dtype).kind == "f" or operator in (tw.min, tw.max):
        return dtype
    return "float32" if operator is tw.mean else "int64"


@pytest.mark.parametrize("dtype", TYPES)
def test_reductions_match_numpy(for_all, dtype):
    @for_all(2)
    def _(draw, device):
        (shape, axis), keepdims, rng = (
            draw(shapes_and_axes()),
            draw(st.booleans()),
            draw(generators),
        )
        x = random_array(rng, shape, dtype)
        if x.dtype.kind == "f":
            # Near one in size, so that products stay in range; mostly positive, so sums do too.
            x = np.asarray(rng.uniform(0.97, 1.03, shape) * np.where(x < -1, -1, 1), dtype)
        results = together(device, lambda x: [f(x, axis, keepdims=keepdims) for f in ORACLES], x)
        for got, (operator, oracle) in zip(results, ORACLES.items(), strict=True):
            kind = result_type(operator, dtype)
            wide = x.astype(np.float64 if np.dtype(kind).kind == "f" else np.int64)
            assert_matches(got, oracle(wide, axis, keepdims=keepdims), kind)


@pytest.mark.parametrize("dtype", TYPES)
def test_first_of_equals_and_nan_win(for_all, dtype):
    @for_all(3)
    def _(draw, device):
        (shape, axis), keepdims, rng = (
            draw(shapes_and_axes()),
            draw(st.booleans()),
            draw(generators),
        )
        axis = None if isinstance(axis, tuple) else axis
        pool = random_array(rng, 4, dtype)
        if pool.dtype.kind == "f":
            pool[:2] = draw(st.sampled_from([(np.nan, 1), (np.inf, -np.inf), (0.0, -0.0)]))
        x = np.asarray(rng.choice(pool, shape, p=[0.05, 0.05, 0.45, 0.45]))
        index = draw(st.sampled_from(["int64", "int32", "uint32"]))
        options = {"axis": axis, "keepdims": keepdims}
        highest, lowest = together(
            device, lambda x: [f(x, dtype=index, **options) for f in (tw.argmax, tw.argmin)], x
        )
        assert_equal(highest, np.argmax(x, **options), index)
        assert_equal(lowest, np.argmin(x, **options), index)


@pytest.mark.parametrize("length", [7, 8, 9, 16])
def test_counting_comparisons(any_device, length):
    x = random_array(np.random.default_rng(length), (100, length), "float32")
    (counts,) = together(any_device, lambda x: [tw.sum((x > 0).astype("int32"), 1)], x)
    assert_equal(counts, (x > 0).sum(1))


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize(("shape", "axis"), SCHEDULES)
def test_every_schedule(device, shape, axis, dtype):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 200, shape).astype(dtype)
    x = x / x.dtype.type(256) if x.dtype.kind == "f" else x
    total, best = together(device, lambda x: (tw.sum(x, axis), tw.argmax(x, axis)), x)
    assert_matches(total, x.sum(axis, np.float64), result_type(tw.sum, dtype))
    assert_equal(best, x.argmax(axis))


@pytest.mark.parametrize(("shape", "axis"), SCHEDULES)
def test_a_nan_wins_in_every_schedule(device, shape, axis):
    rng = np.random.default_rng(1)
    x = random_array(rng, shape, "float32")
    x[rng.random(shape) < 1 / shape[axis]] = np.nan
    best, lowest = together(device, lambda x: (tw.argmax(x, axis), tw.min(x, axis)), x)
    assert_equal(best, x.argmax(axis))
    assert_equal(lowest, x.min(axis))


@pytest.mark.parametrize(
    "dtype", [pytest.param(t, marks=[] if t == "uint8" else pytest.mark.slow) for t in TYPES]
)
def test_twenty_million_elements(device, dtype):
    x = np.resize(np.random.default_rng(2).integers(1, 100, 10_007).astype(dtype), 20_000_003)
    x[[2**24 + 1, 2**24 + 4, -1]] = 120
    x[-2] = 0
    resident = tw.tensor(x, device=device)
    assert tw.argmax(resident).item() == 2**24 + 1
    assert tw.argmin(resident, dtype="uint32").item() == x.size - 2
    assert_close(tw.mean(resident), x.mean(dtype=np.float64), result_type(tw.mean, dtype))


@pytest.mark.parametrize("dtype", ["int8", "uint8"])
def test_quantized_reductions_are_those_of_the_real_values(for_all, dtype):
    @for_all(2)
    def _(draw, device):
        (shape, axis), keepdims, rng = (
            draw(shapes_and_axes()),
            draw(st.booleans()),
            draw(generators),
        )
        codes, quant = random_array(rng, shape, dtype), random_quant(rng, dtype, 0.005)
        out_quant = random_quant(rng, dtype, 0.1) if draw(st.booleans()) else None
        results = together(
            device,
            lambda x: [f(x, axis, keepdims=keepdims, out_quant=out_quant) for f in ORACLES],
            tw.tensor(codes, device=device, quant=quant),
        )
        for got, (operator, oracle) in zip(results, ORACLES.items(), strict=True):
            real = oracle(real_values(codes, quant), axis, keepdims=keepdims)
            assert_within_one_step(got, real, out_quant or quant, dtype)
            if operator in (tw.min, tw.max) and out_quant is None:
                assert_equal(got, oracle(codes, axis, keepdims=keepdims))


def test_a_quantized_sum_beyond_int32_does_not_wrap(device):
    codes, quant, out_quant = np.full(70_001, 255, "uint8"), tw.Quant(1.0), tw.Quant(2e7)
    got = tw.sum_square(tw.tensor(codes, device=device, quant=quant), out_quant=out_quant)
    assert_within_one_step(got, 70_001 * 255.0**2, out_quant, "uint8")


@pytest.mark.slow
def test_twenty_million_codes_cancel_exactly(device):
    codes = np.repeat(np.array([127, -127, 5], "int8"), [10_000_000, 10_000_000, 3])
    assert tw.sum(tw.tensor(codes, device=device, quant=tw.Quant(0.3))).item() == 15


def test_channels_with_their_own_scales(device):
    codes = random_array(np.random.default_rng(3), (5, 3), "int8")
    quant, out_quant = tw.Quant([0.1, 0.01, 0.5], [0, 3, -9], axis=1), tw.Quant(0.7, 2)
    x, real = tw.tensor(codes, device=device, quant=quant), real_values(codes, quant)
    means = tw.mean(x, 0)
    assert means.quant == tw.Quant(quant.scale, quant.zero_point, axis=0)
    assert np.all(np.abs(real_values(means.numpy(), means.quant) - real.mean(0)) <= quant.scale)
    assert_within_one_step(tw.sum(x, 1, out_quant=out_quant), real.sum(1), out_quant, "int8")
    assert_equal(tw.argmax(x, 1), real.argmax(1))
    with pytest.raises(tw.InputError, match="out_quant"):
        tw.sum(x, 1)


def test_reductions_over_nothing(device):
    x = tw.tensor(np.zeros((3, 0), "float32"), device=device)
    for operator, answer in [(tw.sum, 0), (tw.sum_square, 0), (tw.prod, 1), (tw.mean, np.nan)]:
        assert_equal(operator(x, 1), np.full(3, answer, "float32"))
    assert_equal(tw.max(x, 0), np.zeros(0, "float32"))
    assert_equal(tw.argmax(x, 0), np.zeros(0, "int64"))


def test_halves_accumulate_in_float32(device):
    x = tw.tensor(np.full((112, 112), 8, "float16"), device=device)
    assert_equal(tw.mean(x), np.float16(8))


def test_other_integer_types(device):
    x = np.array([2**32 - 1, 2**31, 7], "uint32")
    total, largest, count = together(device, lambda x: (tw.sum(x), tw.max(x), tw.sum(x > 7)), x)
    assert_equal(total, x.sum(dtype="int64"))
    assert_equal(largest, x.max())
    assert_equal(count, np.int64(2))


@pytest.mark.parametrize(
    ("shape", "axis", "dtype"),
    [((3, 5), 0, "int8"), ((2, 300, 3), 1, "float32"), ((17, 1), None, "float16")],
)
def test_running_totals(device, shape, axis, dtype):
    rng = np.random.default_rng(4)
    x = random_array(rng, shape, dtype)
    x = rng.uniform(0.9, 1.1, shape).astype(dtype) if x.dtype.kind == "f" else x
    sums, products = together(device, lambda x: (tw.cumsum(x, axis), tw.cumprod(x, axis)), x)
    wide = x.astype(np.float64 if x.dtype.kind == "f" else np.int64)
    assert_matches(sums, np.cumsum(wide, axis), result_type(tw.sum, dtype))
    assert_matches(products, np.cumprod(wide, axis), result_type(tw.sum, dtype))


def test_a_long_running_sum_stays_accurate(device):
    x = np.full(70_001, 0.1, "float32")
    assert_close(tw.cumsum(tw.tensor(x, device=device)), np.cumsum(x, dtype=np.float64))

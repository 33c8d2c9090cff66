"""Random operands, ways to run an operator, and comparisons with NumPy in float64."""

import numpy as np
from hypothesis import strategies as st

import tilework as tw

TOLERANCE = {"float32": 1e-5, "float16": 2e-3}

generators = st.integers(0, 2**16).map(np.random.default_rng)


def random_array(rng, shape, dtype):
    """Floats are centred on 0.5, so that their sums do not cancel; integers span their type."""
    dtype = np.dtype(dtype)
    if dtype.kind == "f":
        return np.asarray(rng.normal(0.5, 1, shape), dtype)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    limits = np.iinfo(dtype)
    return np.asarray(rng.integers(limits.min, limits.max, shape, endpoint=True), dtype)


def normal(*shape):
    """The same floats for the same shape."""
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def leaves(got, want):
    """The pairs of items in two results that must be nested alike."""
    assert type(got) is type(want)
    if isinstance(want, dict):
        assert list(got) == list(want)
        yield from leaves(list(got.values()), list(want.values()))
    elif isinstance(want, list | tuple):
        for pair in zip(got, want, strict=True):
            yield from leaves(*pair)
    else:
        yield got, want


def random_quant(rng, dtype, scale=0.02):
    return tw.Quant(scale * rng.uniform(0.5, 2), int(random_array(rng, (), dtype)))


def real_values(codes, quant):
    shape = [1] * codes.ndim
    if quant.axis is not None:
        shape[quant.axis] = -1
    zero, scale = np.reshape(quant.zero_point, shape), np.reshape(quant.scale, shape)
    return (codes.astype(np.float64) - zero) * scale


def nearest_codes(real, quant, dtype):
    limits = np.iinfo(dtype)
    return np.clip(np.rint(real / quant.scale) + quant.zero_point, limits.min, limits.max)


def together(device, fn, *operands):
    """The results of `fn` as tensors, from one plan, whose kernels are built side by side."""
    results = tw.compile(fn, device=device)(*(tw.tensor(x, device=device) for x in operands))
    return results if isinstance(results, tuple) else (results,)


def assert_equal(got, want, dtype=None):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, np.dtype(dtype or want.dtype))
    np.testing.assert_array_equal(got, want)


def assert_close(got, want, dtype="float32"):
    """NaNs and infinities must match; the rest is held to the type's relative tolerance."""
    got, want = np.asarray(got), np.asarray(want, np.float64)
    assert (got.shape, got.dtype) == (want.shape, np.dtype(dtype))
    with np.errstate(over="ignore"):
        finite = np.isfinite(want.astype(dtype))
        np.testing.assert_array_equal(got[~finite], want[~finite].astype(dtype))
    error = np.linalg.norm(got[finite] - want[finite])
    underflow = float(np.finfo(dtype).smallest_subnormal if dtype == "float16" else 1.2e-38)
    allowed = TOLERANCE[got.dtype.name] * np.linalg.norm(want[finite])
    assert error <= allowed + underflow * np.sqrt(got.size)


def assert_matches(got, want, dtype):
    """Close for floats; for integers, equal once `want` has wrapped into the type."""
    if np.dtype(dtype).kind == "f":
        assert_close(got, want, dtype)
    else:
        assert_equal(got, np.asarray(want).astype(dtype))


def assert_within_one_step(got, real, quant, dtype):
    assert (got.quant, got.dtype, got.shape) == (quant, np.dtype(dtype), np.shape(real))
    assert np.all(np.abs(got.numpy() - nearest_codes(real, quant, dtype)) <= 1)


def patches(x, kernel, stride, padding, dilation):
    """The windows of zero-padded NHWC images: `[N, OH, OW, KH, KW, C]`."""
    padded = np.pad(x, ((0, 0), *padding, (0, 0)))
    rows, columns = (
        np.arange(0, length - (size - 1) * gap, step)[:, None] + np.arange(size) * gap
        for length, size, step, gap in zip(padded.shape[1:3], kernel, stride, dilation, strict=True)
    )
    return padded[:, rows[:, None, :, None], columns[None, :, None, :]]


@st.composite
def geometries(draw):
    """An image's size, and a window that fits it."""
    kernel, stride, dilation = (
        draw(st.tuples(*[st.sampled_from(sizes)] * 2)) for sizes in ([3, 1, 2], [1, 2, 3], [1, 2])
    )
    padding = draw(st.tuples(*[st.tuples(*[st.sampled_from([1, 0, 2])] * 2)] * 2))
    image = draw(st.tuples(*[st.sampled_from([9, 7, 5, 12])] * 2))
    return image, kernel, {"stride": stride, "padding": padding, "dilation": dilation}


def fixed_point_stage(acc, multiplier, shift):
    """The two-step rescale, in Python's unbounded integers."""

    def one(acc, multiplier, shift):
        lifted = min(max(int(acc) * 2 ** max(-int(shift), 0), -(2**31)), 2**31 - 1)
        high, divisor = (lifted * int(multiplier) + 2**30) >> 31, 2 ** max(int(shift), 0)
        return (2 * abs(high) + divisor) // (2 * divisor) * (1 if high >= 0 else -1)

    return np.vectorize(one, otypes=[np.int64])(acc, multiplier, shift)

import itertools
import math

import numpy as np
import pytest
from hypothesis import strategies as st
from support.operators import (
    assert_close,
    assert_equal,
    assert_matches,
    fixed_point_stage,
    generators,
    geometries,
    patches,
    random_array,
    random_quant,
    together,
)

import tilework as tw

SIGN_PAIRS = list(itertools.product(["int8", "uint8"], repeat=2))
SIZES = st.sampled_from([13, 4, 1, 15, 21, 58, 64])
ACTIVATIONS = {None: (-np.inf, np.inf), "relu": (0, np.inf), "relu6": (0, 6)}


@st.composite
def matrix_shapes(draw):
    m, k, n = draw(st.tuples(SIZES, SIZES, SIZES))
    return draw(
        st.sampled_from(
            [
                ((m, k), (k, n)),
                ((2, 1, m, k), (3, k, n)),
                ((3, m, k), (k, n)),
                ((m, k), (2, k, n)),
                ((k,), (2, k, n)),
                ((m, k), (k,)),
                ((k,), (k,)),
            ]
        )
    )


@st.composite
def convolutions(draw):
    """The shapes of NHWC images and OHWI weights, and the options."""
    image, kernel, options = draw(geometries())
    groups, depth, filters = draw(
        st.sampled_from([(1, 13, 15), (1, 3, 8), (5, 1, 1), (2, 3, 5), (4, 1, 2), (1, 1, 1)])
    )
    options |= {"groups": groups, "activation": draw(st.sampled_from(list(ACTIVATIONS)))}
    x_shape = (draw(st.sampled_from([2, 1])), *image, groups * depth)
    return x_shape, (groups * filters, *kernel, depth), options


def convolve(x, weights, stride, padding, dilation, groups, **_):
    windows = patches(x, weights.shape[1:3], stride, padding, dilation)
    parts = zip(np.split(windows, groups, -1), np.split(weights, groups), strict=True)
    return np.concatenate([np.einsum("nhwyxc,oyxc->nhwo", *part) for part in parts], -1)


def output_stage(acc, scale, out_quant, dtype, activation=None):
    fractions, exponents = np.frexp(np.asarray(scale) / out_quant.scale)
    codes = fixed_point_stage(acc, np.floor(fractions * 2**31 + 0.5), -exponents)
    bounds = (np.floor(bound / out_quant.scale + 0.5) for bound in ACTIVATIONS[activation])
    codes = np.clip(codes, *bounds) + out_quant.zero_point
    return np.clip(codes, np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def weight_quant(draw, rng, dtype, channels, axis):
    if draw(st.booleans()):
        return random_quant(rng, dtype)
    zero = random_array(rng, channels, dtype) if draw(st.booleans()) else 0
    return tw.Quant(rng.uniform(0.01, 0.03, channels), zero, axis)


def centred(codes, quant):
    zero = np.array(quant.zero_point)
    return codes.astype(np.int64) - (
        zero if quant.axis != 0 else zero.reshape(-1, *[1] * (codes.ndim - 1))
    )


def apply(draw, device, operator, x, *parameters):
    """Weights come as inputs of an eager call, or as constants of a compiled one."""
    x = tw.tensor(x, device=device)
    if draw(st.booleans()):
        return operator(x, *parameters)
    return together(device, lambda x: operator(x, *parameters), x)[0]


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32"])
def test_matmul(for_all, dtype):
    @for_all(3)
    def _(draw, device):
        rng = draw(generators)
        a, b = (random_array(rng, shape, dtype) for shape in draw(matrix_shapes()))
        wide = np.int64 if dtype == "int32" else np.float64
        assert_matches(apply(draw, device, tw.matmul, a, b), a.astype(wide) @ b.astype(wide), dtype)


@pytest.mark.parametrize(
    ("a_type", "b_type", "depth", "dtype"),
    [
        ("int16", "int16", 9, "int64"),
        ("uint16", "uint16", 1, "int64"),
        ("uint16", "int8", 300, "int64"),
        ("int16", "int8", 9, "int64"),
        ("uint8", "uint8", 9, "int32"),
        ("uint8", "uint8", 33_100, "int64"),
    ],
)
def test_products_of_narrow_integers_do_not_wrap(device, a_type, b_type, depth, dtype):
    a = np.full((2, depth), np.iinfo(a_type).max, a_type)
    b = np.repeat(np.array([[np.iinfo(b_type).max], [np.iinfo(b_type).min]], b_type), depth, 1)
    got = tw.fully_connected(tw.tensor(a, device=device), b, np.int32([1, 2]))
    want = a.astype(np.int64) @ b.T.astype(np.int64)
    assert_equal(got, want + np.int32([1, 2]), dtype)
    assert_equal(tw.tensor(a[0], device="reference") @ b.T, want[0], dtype)


def test_matmul_over_nothing_and_over_very_much(device):
    empty = tw.tensor(np.ones((3, 0), "float32"), device=device) @ np.ones((0, 2), "float32")
    assert_equal(empty, np.zeros((3, 2), "float32"))
    rng = np.random.default_rng(0)
    a, b = random_array(rng, (2, 300_007), "float32"), random_array(rng, (300_007, 3), "float32")
    assert_close(tw.tensor(a, device=device) @ b, a.astype(np.float64) @ b)


@pytest.mark.parametrize(("a_type", "b_type"), SIGN_PAIRS)
def test_matmul_integer_is_exact(for_all, a_type, b_type):
    @for_all(3)
    def _(draw, device):
        rng, (a_shape, b_shape) = draw(generators), draw(matrix_shapes())
        a, b = random_array(rng, a_shape, a_type), random_array(rng, b_shape, b_type)
        zeros = []
        for dtype, lines in ((a_type, a_shape[-2:-1]), (b_type, b_shape[1:][-1:])):
            options = [int(random_array(rng, (), dtype)), 0, random_array(rng, lines, dtype)]
            zeros.append(options[draw(st.integers(0, 2))])
        a_zero = np.reshape(zeros[0], (-1, 1)) if np.ndim(zeros[0]) else zeros[0]
        want = (a.astype(np.int64) - a_zero) @ (b.astype(np.int64) - zeros[1])
        assert_equal(apply(draw, device, tw.matmul_integer, a, b, *zeros), want, "int32")


@pytest.mark.parametrize(("a_type", "b_type"), SIGN_PAIRS)
def test_extreme_bytes_do_not_saturate(device, a_type, b_type):
    a, b = (
        np.resize([np.iinfo(t).min, np.iinfo(t).max], (64, 2)).astype(t) for t in (a_type, b_type)
    )
    got = tw.matmul_integer(tw.tensor(a.T, device=device), b)
    assert_equal(got, a.T.astype(np.int64) @ b, "int32")


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_requantize(for_all, dtype):
    @for_all(2)
    def _(draw, device):
        rng, channels = draw(generators), draw(st.sampled_from([(13,), ()]))
        acc = random_array(rng, (30, 13), "int32") >> rng.integers(0, 32, (30, 13), "int32")
        acc[0, :4] = -(2**31), 2**31 - 1, 0, -1
        # A multiplier of a half makes ties, in both roundings.
        multiplier = np.where(
            rng.random(channels) < 0.5, 2**30, rng.integers(2**30, 2**31, channels)
        )
        shift, zero = rng.integers(-6, 32, channels), int(random_array(rng, (), dtype))
        got = apply(
            draw,
            device,
            lambda *given: tw.requantize(*given, dtype=dtype),
            acc,
            multiplier,
            shift,
            zero,
        )
        limits = np.iinfo(dtype)
        want = np.clip(fixed_point_stage(acc, multiplier, shift) + zero, limits.min, limits.max)
        assert_equal(got, want, dtype)


@pytest.mark.parametrize(("a_type", "b_type"), SIGN_PAIRS)
def test_quantized_matmul(for_all, a_type, b_type):
    @for_all(2)
    def _(draw, device):
        rng, (a_shape, b_shape) = draw(generators), draw(matrix_shapes())
        a, b = random_array(rng, a_shape, a_type), random_array(rng, b_shape, b_type)
        a_quant, b_quant = random_quant(rng, a_type), random_quant(rng, b_type)
        if b.ndim > 1:
            b_quant = weight_quant(draw, rng, b_type, b_shape[-1], -1)
        out_quant = random_quant(rng, a_type, 0.01 * a_shape[-1])
        got = apply(
            draw,
            device,
            lambda a, b: tw.matmul(a, b, out_quant=out_quant),
            tw.tensor(a, device=device, quant=a_quant),
            tw.tensor(b, device=device, quant=b_quant),
        )
        acc = centred(a, a_quant) @ centred(b, b_quant)
        assert got.quant == out_quant
        assert_equal(
            got, output_stage(acc, np.multiply(a_quant.scale, b_quant.scale), out_quant, a_type)
        )


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_conv2d(for_all, layout, dtype):
    order = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)

    @for_all(3)
    def _(draw, device):
        rng, (x_shape, w_shape, options) = draw(generators), draw(convolutions())
        x, w, bias = (random_array(rng, shape, dtype) for shape in (x_shape, w_shape, w_shape[0]))
        got = apply(
            draw,
            device,
            lambda *operands: tw.conv2d(*operands, layout=layout, **options),
            x.transpose(order),
            w.transpose(order),
            bias,
        )
        want = convolve(x.astype(np.float64), w.astype(np.float64), **options) + bias
        assert_close(
            got, np.clip(want, *ACTIVATIONS[options["activation"]]).transpose(order), dtype
        )


@pytest.mark.parametrize(("x_type", "w_type"), SIGN_PAIRS)
def test_quantized_conv2d(for_all, x_type, w_type):
    @for_all(3)
    def _(draw, device):
        rng, (x_shape, w_shape, options) = draw(generators), draw(convolutions())
        layout, order = draw(st.sampled_from([("NHWC", (0, 1, 2, 3)), ("NCHW", (0, 3, 1, 2))]))
        x, w = random_array(rng, x_shape, x_type), random_array(rng, w_shape, w_type)
        bias = rng.integers(-5000, 5000, w_shape[0], "int32")
        x_quant, w_quant = random_quant(rng, x_type), weight_quant(draw, rng, w_type, len(w), 0)
        out_quant = random_quant(rng, x_type, 0.01 * math.prod(w_shape[1:]))
        got = apply(
            draw,
            device,
            lambda *operands: tw.conv2d(*operands, layout=layout, out_quant=out_quant, **options),
            tw.tensor(x.transpose(order), device=device, quant=x_quant),
            tw.tensor(w.transpose(order), device=device, quant=w_quant),
            bias,
        )
        acc = convolve(centred(x, x_quant), centred(w, w_quant), **options) + bias
        scale = np.multiply(x_quant.scale, w_quant.scale)
        want = output_stage(acc, scale, out_quant, x_type, options["activation"])
        assert got.quant == out_quant
        assert_equal(got, want.transpose(order))


@pytest.mark.parametrize(
    ("padding", "sides"),
    [
        (2, ((2, 2), (2, 2))),
        ((1, 0), ((1, 1), (0, 0))),
        ("valid", ((0, 0), (0, 0))),
        ("same", ((0, 1), (1, 1))),
    ],
)
def test_ways_to_give_padding(padding, sides):
    rng = np.random.default_rng(1)
    x, w = random_array(rng, (1, 6, 7, 2), "float32"), random_array(rng, (3, 3, 3, 2), "float32")
    got = tw.conv2d(tw.tensor(x, device="reference"), w, stride=2, padding=padding)
    assert_close(got, convolve(x.astype(np.float64), w, (2, 2), sides, (1, 1), 1))


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8", "uint8"])
def test_fully_connected(for_all, dtype):
    @for_all(3)
    def _(draw, device):
        rng, outputs = draw(generators), draw(SIZES)
        shape, depth = draw(
            st.sampled_from(
                [((2, 3, 3, 5), 45), ((1, 258), 258), ((2, 5, 13), 13), ((21,), 21), ((3, 2, 4), 8)]
            )
        )
        activation = draw(st.sampled_from(list(ACTIVATIONS)))
        x, w = random_array(rng, shape, dtype), random_array(rng, (outputs, depth), dtype)
        rows = x if shape[-1] == depth else x.reshape(len(x), depth)
        if x.dtype.kind == "f":
            bias, out_quant = random_array(rng, outputs, dtype), None
            want = np.clip(rows.astype(np.float64) @ w.T + bias, *ACTIVATIONS[activation])
        else:
            x_quant, w_quant = random_quant(rng, dtype), weight_quant(draw, rng, dtype, outputs, 0)
            bias = rng.integers(-5000, 5000, outputs, "int32")
            out_quant = random_quant(rng, dtype, 0.01 * depth)
            acc = centred(rows, x_quant) @ centred(w, w_quant).T + bias
            scale = np.multiply(x_quant.scale, w_quant.scale)
            want = output_stage(acc, scale, out_quant, dtype, activation)
            x, w = (
                tw.tensor(x, device=device, quant=x_quant),
                tw.tensor(w, device=device, quant=w_quant),
            )
        options = {"activation": activation, "out_quant": out_quant}
        got = apply(draw, device, lambda *given: tw.fully_connected(*given, **options), x, w, bias)
        assert_matches(got, want, dtype)


@pytest.mark.parametrize("layout", ["NHWC", "NCHW"])
def test_fully_connected_after_a_convolution_of_odd_halves(device, layout):
    rng, order = np.random.default_rng(2), (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)
    x, w, dense = (random_array(rng, s, "float16") for s in [(3, 5, 5, 2), (7, 3, 3, 2), (5, 63)])
    (got,) = together(
        device,
        lambda x: tw.fully_connected(tw.conv2d(x, w.transpose(order), layout=layout), dense),
        x.transpose(order),
    )
    features = convolve(x.astype(np.float64), w, (1, 1), ((0, 0), (0, 0)), (1, 1), 1)
    assert_close(got, features.transpose(order).reshape(3, -1) @ dense.T, "float16")

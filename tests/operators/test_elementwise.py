import math
import operator

import numpy as np
import pytest
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes
from support.operators import (
    assert_close,
    assert_equal,
    assert_matches,
    generators,
    nearest_codes,
    random_array,
    real_values,
    together,
)

import tilework as tw

ARITHMETIC = [operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod]
COMPARISONS = [operator.lt, operator.le, operator.gt, operator.ge, operator.eq, operator.ne]
BITWISE = [operator.and_, operator.or_, operator.xor]

erf = np.vectorize(math.erf)


def logistic(x):
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS = {
    tw.relu: lambda x: np.maximum(x, 0),
    tw.sigmoid: logistic,
    tw.tanh: np.tanh,
    tw.erf: erf,
    tw.swish: lambda x: x * logistic(x),
    tw.gelu: lambda x: x * (1 + erf(x / np.sqrt(2))) / 2,
    lambda x: tw.gelu(x, approximate="tanh"): lambda x: (
        x * (1 + np.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * x**3))) / 2
    ),
    tw.softplus: lambda x: np.logaddexp(0, x),
    tw.elu: lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))),
    lambda x: tw.leaky_relu(x, 0.2): lambda x: np.where(x > 0, x, 0.2 * x),
    tw.hard_sigmoid: lambda x: np.clip(0.2 * x + 0.5, 0, 1),
    tw.hard_swish: lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
}


def stacked(device, functions, *operands):
    """Results of one type and shape, from as few kernels as can be."""
    return together(device, lambda *xs: tw.stack([f(*xs) for f in functions]), *operands)[0].numpy()


@pytest.mark.parametrize(
    ("a_type", "b_type"),
    [
        ("float32", "float32"),
        ("float16", "int8"),
        ("int32", "int16"),
        ("uint8", "uint8"),
        ("int8", "uint8"),
    ],
)
def test_operators_broadcast_and_promote_as_numpy(for_all, a_type, b_type):
    @for_all(2)
    def _(draw, device):
        rng = draw(generators)
        shapes = draw(
            mutually_broadcastable_shapes(num_shapes=2, min_dims=1, max_dims=4, max_side=5)
        )
        a, b = map(random_array, [rng] * 2, shapes.input_shapes, (a_type, b_type))
        b[b == 0] = 1
        dtype = np.result_type(a, b)
        wide = [x.astype(np.float64 if dtype.kind == "f" else np.int64) for x in (a, b)]
        functions = ARITHMETIC + ([] if dtype.kind == "f" else BITWISE)
        for got, function in zip(stacked(device, functions, a, b), functions, strict=True):
            assert_matches(got, function(*wide), dtype.name)
        assert_equal(stacked(device, COMPARISONS, a, b), [f(*wide) for f in COMPARISONS])


@pytest.mark.parametrize(
    ("dtype", "function", "result"),
    [
        ("float16", lambda x: x * 2.5, "float16"),
        ("float16", lambda x: 1 - x, "float16"),
        ("float16", lambda x: x + np.ones(3), "float32"),
        ("float32", lambda x: np.arange(3) * x, "float32"),
        ("float32", lambda x: np.float32(2) / x, "float32"),
        ("float32", lambda x: np.ones((2, 3)) @ x, "float32"),
        ("float32", lambda x: (-x) ** 2 + 2**x + x**0.5, "float32"),
        ("uint8", lambda x: x + 254, "uint8"),
        ("uint8", lambda x: x - 127.5, "float32"),
        ("uint8", lambda x: x / 256, "float32"),
        ("uint8", lambda x: x < 300, "bool"),
        ("uint8", lambda x: x > -1, "bool"),
        ("int32", lambda x: abs(-x) // 2 + (x << 2) + (~x >> 1) + x**3, "int32"),
        ("int32", lambda x: (x > 1) * 2, "int32"),
        ("int32", lambda x: ~(x > 2) * (x > 1) + (x == 3), "bool"),
        ("int32", lambda x: x * [1, 2, 3], "int64"),
    ],
)
def test_result_types(dtype, function, result):
    x = np.array([1, 2, 3], dtype)
    got = function(tw.tensor(x, device="reference"))
    assert isinstance(got, tw.Tensor)
    assert_matches(got, function(x), result)


def test_activations_near_and_far_from_zero(device):
    near = np.random.default_rng(0).normal(0, 2, 64)
    x = np.stack([near, near * 1e-4, near * 30, near * 1e6, near * 1e25]).astype("float32")
    results = stacked(device, ACTIVATIONS, x)
    for result, oracle in zip(results, ACTIVATIONS.values(), strict=True):
        for got, row in zip(result, x, strict=True):
            assert_close(got, oracle(row.astype(np.float64)))


def test_activations_keep_halves():
    x = np.linspace(-300, 300, 2001).astype("float16")
    for got, oracle in zip(stacked("reference", ACTIVATIONS, x), ACTIVATIONS.values(), strict=True):
        assert_close(got, oracle(x.astype(np.float64)), "float16")


def test_functions_under_numpys_names(device):
    names = ["exp", "log", "sqrt", "sin", "cos", "abs", "floor", "ceil", "round"]
    x = np.arange(1, 40, dtype="float32") / 4
    for got, name in zip(stacked(device, [getattr(tw, n) for n in names], x), names, strict=True):
        assert_close(got, getattr(np, name)(x.astype(np.float64)))
    names = ["add", "subtract", "multiply", "divide", "power", "maximum", "minimum"]
    results = stacked(device, [getattr(tw, n) for n in names], x, x[::-1])
    for got, name in zip(results, names, strict=True):
        assert_close(got, getattr(np, name)(x.astype(np.float64), x[::-1]))


def test_clip_and_where(device):
    x = np.array([-3, 0, 0.5, np.nan, 7], "float32")
    functions = [
        lambda m, x: m.clip(x, 0, 6),
        lambda m, x: m.clip(x, None, 0.25),
        lambda m, x: m.where(x > 0, x, -1),
        lambda m, x: m.where(x, 1.5, x),
        lambda m, x: m.maximum(1, x),
    ]
    got = stacked(device, [lambda x, f=f: f(tw, x) for f in functions], x)
    assert_equal(got, [f(np, x) for f in functions])


def test_astype(device):
    x = np.array([0, 0.9, 1.5, 100.75, 126.1], "float32")
    types = ["float16", "int64", "uint32", "int16", "int8", "bool"]
    for got, dtype in zip(
        together(device, lambda x: list(map(x.astype, types)), x), types, strict=True
    ):
        assert_equal(got, x.astype(dtype))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_softmax(for_all, dtype):
    @for_all(2)
    def _(draw, device):
        shape, axis = draw(st.sampled_from([((3, 1001), -1), ((7, 5, 3), 1), ((2, 3, 4), (0, 2))]))
        x = random_array(draw(generators), shape, dtype) * 20 + 500
        wide = x.astype(np.float64) - x.max(axis, keepdims=True)
        logs = wide - np.log(np.exp(wide).sum(axis, keepdims=True))
        got, got_logs = together(
            device, lambda x: (tw.softmax(x, axis), tw.log_softmax(x, axis)), x
        )
        assert_close(got, np.exp(logs), dtype)
        assert_close(got_logs, logs, dtype)


def test_normalisations(device):
    rng = np.random.default_rng(1)
    x = random_array(rng, (2, 5, 3, 5), "float32")
    scale, bias, mean, var = rng.uniform(0.5, 2, (4, 5)).astype("float32")
    last, first, layer, rms = together(
        device,
        lambda x: (
            tw.batch_normalization(x, scale, bias, mean, var, epsilon=0.1),
            tw.batch_normalization(x, scale, bias, mean, var, epsilon=0.1, layout="NCHW"),
            tw.layer_normalization(x, scale, bias, axis=2),
            tw.rms_normalization(x, scale),
        ),
        x,
    )
    x = x.astype(np.float64)
    assert_close(last, (x - mean) / np.sqrt(var + 0.1) * scale + bias)
    assert_close(
        first, ((x.swapaxes(1, 3) - mean) / np.sqrt(var + 0.1) * scale + bias).swapaxes(1, 3)
    )
    spread = np.sqrt(x.var((2, 3), keepdims=True) + 1e-5)
    assert_close(layer, (x - x.mean((2, 3), keepdims=True)) / spread * scale + bias)
    assert_close(rms, x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * scale)


def test_quantized_operands_count_as_real_values(device):
    x, quant = np.array([-99, -0.75, -0.25, 0.25, 0.3, 0.75, 999], "float32"), tw.Quant(0.5, 7)
    codes = tw.quantize(tw.tensor(x, device=device), quant, "uint8")
    assert codes.quant == quant
    assert_equal(codes, nearest_codes(x, quant, "uint8"), "uint8")
    real = real_values(codes.numpy(), quant)
    assert_equal(tw.dequantize(codes), real, "float32")
    assert_equal(codes * 2, real * 2, "float32")
    assert tw.relu(codes).quant == quant
    assert_equal(tw.relu(codes), np.maximum(codes.numpy(), 7))


@pytest.mark.parametrize(
    ("value", "dtype"),
    [
        (-(2**31), "int32"),
        (2**24 + 1, "int64"),
        (2**32 - 1, "uint32"),
        (-32768, "int16"),
        (255, "uint8"),
        (-128, "int8"),
        (65504, "float16"),
        (np.nan, "float16"),
        (-np.inf, "float32"),
        (0.1, "float32"),
        (True, "bool"),
    ],
)
def test_full_holds_any_value_exactly(device, value, dtype):
    got = tw.full((3, 7), value, dtype, device=device)
    assert got.device is device
    assert_equal(got, np.full((3, 7), value, dtype))


def test_full_takes_a_real_value_for_codes(device):
    quant = tw.Quant([0.5, 0.25], 10, axis=0)
    got = tw.full((2, 3), -1.0, "uint8", device=device, quant=quant)
    assert got.quant == quant
    assert_equal(got, [[8] * 3, [6] * 3], "uint8")
    assert_equal(tw.full((), 2, "int8", device=device), np.int8(2))
    assert_equal(tw.full((2, 0), 2, "int8", device=device), np.zeros((2, 0), "int8"))

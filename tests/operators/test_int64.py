"""All 64 bits of int64, whether or not the device's language has the type."""

import dataclasses
import itertools
import subprocess

import numpy as np
import onnx.parser
import pytest
from support.candidates import Case
from support.environment import open_device, program
from support.operators import assert_equal, together
from support.pretend import Pretender

import tilework as tw
from tilework.backends.opencl.dialect import OpenCLDialect
from tilework.graph import build as g
from tilework.runtime.routines import Routine

LOWEST, HIGHEST = -(2**63), 2**63 - 1
EDGES = [
    *(
        sign * (2**bits + near)
        for bits in (0, 5, 6, 31, 32, 62)
        for near in (-1, 0, 1)
        for sign in (1, -1)
    ),
    *(LOWEST, LOWEST + 1, HIGHEST),
]


def of_every_size(shape, seed=0):
    rng = np.random.default_rng(seed)
    return rng.integers(LOWEST, HIGHEST, shape, endpoint=True) >> rng.integers(0, 64, shape)


def pairs():
    """Every pair of edges, random pairs, and dividends at and beside a multiple of the divisor."""
    a, b = np.array(list(itertools.product(EDGES, repeat=2))).T
    x, y = of_every_size((2, 4000))
    with np.errstate(all="ignore"):
        multiples = x - np.fmod(x, y)
    return np.concatenate([a, x, multiples, multiples - 1]), np.concatenate([b, y, y, y])


def wrapped(numbers):
    return np.array([(int(x) - LOWEST) % 2**64 + LOWEST for x in numbers])


@pytest.fixture(
    scope="module",
    params=["gles", *(pytest.param(x, marks=pytest.mark.slow) for x in ("opencl", "embedded"))],
)
def place(request):
    if request.param != "embedded":
        return open_device(request.param)
    device = Pretender(open_device("opencl"), "staging")
    device.capabilities = dataclasses.replace(device.capabilities, int64=False)
    device.dialect = OpenCLDialect(device.capabilities, frozenset())
    return device


def test_arithmetic_wraps_at_64_bits(place):
    def several(a, b, xp=tw):
        extremes = xp.maximum(a, b) ^ (xp.minimum(a, b) >> 1)
        tests = (a < b).astype("int8") + (a <= b).astype("int8") * 2 + (a == b).astype("int8") * 4
        bits = (a & b) + (a | ~b) * 3
        return a + b, a - b, a * b, -a ^ xp.abs(b), extremes, tests, bits, a << b, a >> b

    a, b = pairs()
    for got, want in zip(together(place, several, a, b), several(a, b, np), strict=True):
        assert_equal(got, want)


def test_division_is_exact(place):
    a, b = pairs()
    quotient, rest = together(place, lambda a, b: (a // b, a % b), a, b)
    exact = [divmod(int(x), int(y)) if y else (0, 0) for x, y in zip(a, b, strict=True)]
    assert_equal(quotient, wrapped(x for x, _ in exact))
    assert_equal(rest, wrapped(x for _, x in exact))


def test_powers(place):
    def power(base, exponent):
        return pow(base, abs(exponent), 2**64) if exponent >= 0 or abs(base) == 1 else 0

    a, b = pairs()
    (got,) = together(place, lambda a, b: a**b, a, b)
    assert_equal(got, wrapped(map(power, a.tolist(), b.tolist())))


def test_to_float_rounds_once(place):
    ties = [
        sign * ((((2**23 + odd) * 2 + 1) << shift) + near)
        for sign, odd, shift, near in itertools.product((1, -1), (0, 1), range(38), (-1, 0, 1))
    ]
    x = np.concatenate([EDGES, ties, of_every_size(2000)])
    assert_equal(tw.tensor(x, device=place).astype("float32"), x.astype("float32"))


def test_from_float_truncates_and_saturates(place):
    finite = np.concatenate([EDGES, of_every_size(2000) / 3, [1e19, -1e19, 3e38, -0.9]])
    x = np.float32([*finite, np.inf, -np.inf, np.nan])
    want = [min(max(int(number), LOWEST), HIGHEST) for number in x[:-3]] + [HIGHEST, LOWEST, 0]
    assert_equal(tw.tensor(x, device=place).astype("int64"), want)


def test_to_and_from_other_integers(place):
    x, types = np.concatenate([EDGES, of_every_size(100)]), ("uint32", "int32", "int8", "bool")

    def there_and_back(x):
        return sum(x.astype(dtype).astype("int64") * 3**i for i, dtype in enumerate(types))

    assert_equal(*together(place, there_and_back, x), there_and_back(x))


def test_constants_scalars_and_moves(place):
    x, table = of_every_size((5, 7)), of_every_size((7, 9), 1)
    rows = np.array([8, -9, 3, 0])

    def moved(x, rows, xp=tw):
        padded = xp.pad(x.T, 1, constant_values=LOWEST)[1:-1]
        joined = xp.concatenate([padded, xp.take(table, rows, 1)], 1)
        return xp.where(joined > 2**40, HIGHEST, joined + 2**32)

    assert_equal(*together(place, moved, x, rows), moved(x, rows, np))


@pytest.mark.parametrize("index", [2**32, 2**32 + 1, -(2**32), LOWEST])
def test_an_index_is_not_judged_by_its_low_word(place, index):
    with pytest.raises(tw.InputError, match="out of range"):
        tw.take(tw.tensor(np.arange(4.0), device=place), np.array([0, index])).numpy()


@pytest.mark.parametrize(("shape", "axis"), [((70_001,), 0), ((301, 6), 0)])
def test_reductions(place, shape, axis):
    x, names = of_every_size(shape) | 1, ("sum", "prod", "min", "argmax")
    results = together(place, lambda x: tuple(getattr(tw, name)(x, axis) for name in names), x)
    for name, got in zip(names, results, strict=True):
        assert_equal(got, getattr(np, name)(x, axis))


def test_scans_sorts_products_and_pools(place):
    x = of_every_size((6, 70))
    x[0, :66] = LOWEST

    def several(x):
        pooled = tw.max_pool(x[None, :, :, None], (1, 2), padding=((0, 0), (1, 0)))
        centred = x - tw.max(x, 1, keepdims=True)
        return tw.cumsum(x, 1), tw.top_k(x, 5)[1], x @ x.T, pooled[0, :, :, 0], centred

    wanted = (
        x.cumsum(1),
        np.argsort(~x, 1, kind="stable")[:, :5],
        x @ x.T,
        np.maximum(x, np.pad(x, ((0, 0), (1, 0)), constant_values=LOWEST)[:, :-1]),
        x - x.max(1, keepdims=True),
    )
    for got, want in zip(together(place, several, x), wanted, strict=True):
        assert_equal(got, want)


def test_index_arithmetic_is_one_launch(place):
    model = tw.compile(lambda ids: (ids * 31 + 7) % 1000, device=place)
    assert len(model.profile({"ids": np.arange(128)})) == 1


def test_a_clamped_index_is_judged_by_both_words(place):
    case = Case(place, g.take_clamped, ((9,), "float32"), ((len(EDGES),), "int64"))
    case.arrays[1] = np.array(EDGES)
    case.check([case.family.default()])


def load(text, device):
    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 18]> {text}')
    return tw.load(model.SerializeToString(), device=device)


def test_scatters(place):
    model = load(
        """g (int64[5] x, int64[9] at, int64[9] updates) => (int64[5] y) {
        y = ScatterElements<reduction="add">(x, at, updates)
    }""",
        place,
    )
    x, at, updates = of_every_size(5), np.arange(9) % 4 - 1, of_every_size(9, 1)
    got = model(x, at, updates)
    np.add.at(x, at, updates)
    assert_equal(got, x)


@pytest.mark.parametrize(("dtype", "unit"), [("int32", 2**29), ("int64", 2**61)])
def test_a_range_that_spans_more_than_its_type_holds(dtype, unit):
    ends = f"{dtype} a = {{{-3 * unit}}}, {dtype} b = {{{3 * unit}}}"
    model = load(
        f"g ({dtype} step) => ({dtype}[N] y) <{ends}> {{ y = Range(a, b, step) }}", "reference"
    )
    assert_equal(model(np.array(unit, dtype)), np.arange(-3, 3) * unit, dtype)


def test_moves_and_conversions_are_valid_es_310(tmp_path):
    def everything(x, real):
        mixed = g.pad(x, ((4, 4),), LOWEST) + g.convert(real, "int64")
        narrow = (
            g.convert(g.convert(mixed, dtype), "int64") for dtype in ("bool", "uint32", "float32")
        )
        return g.take_clamped(real, sum(narrow))

    device = open_device("gles minimum")
    case = Case(device, everything, ((8,), "int64"), ((16,), "float32"))
    (call,) = Routine(case.step, case.family, case.family.default()).calls
    (tmp_path / "step.comp").write_text(device.dialect.source(call.kernel.text))
    checked = subprocess.run(
        [program("glslangValidator"), tmp_path / "step.comp"], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stdout

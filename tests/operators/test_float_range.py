"""Float functions over the whole range of float32, element by element against float64."""

import math

import numpy as np
import pytest
from support.onnx_models import one_node

import tilework as tw

RANDOM = np.random.default_rng(0)
# Shuffled, so that huge and tiny numbers share their vectors.
SIZES = RANDOM.permutation(
    np.concatenate(
        [
            RANDOM.integers(0x00800000, 0x7F800000, 8000).astype("uint32").view("float32"),
            RANDOM.uniform(0, 2, 2000),
            RANDOM.uniform(0, 1e7, 2000),
            np.arange(1, 2001) * np.pi / 2,
            1 + np.arange(-100, 100) * 2.0**-23,
            # The last is the float that is nearest to a multiple of a quarter turn.
            [0, 0.75, np.inf, np.nan, 3.4028235e38, 88.7, 89.4, 16367173 * 2.0**72],
        ]
    )
).astype("float32")
X = np.concatenate([SIZES, -SIZES])
OTHERS = ["Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh", "Asinh", "Acosh", "Atanh", "Exp", "Log"]


def check(device, name, exact, *operands, tolerance=1e-5, **attributes):
    model, _ = one_node(name, *operands, fed=len(operands), **attributes)
    got = tw.load(model.SerializeToString(), device=device)(*operands)
    with np.errstate(all="ignore"):
        want = exact(*(x.astype("float64") for x in operands)).astype("float32")
    # Denormal results may be flushed.
    np.testing.assert_allclose(got, want, tolerance, 2e-38)


@pytest.mark.parametrize(
    "name", ["Sin", *(pytest.param(x, marks=pytest.mark.slow) for x in ("Cos", "Tan"))]
)
def test_every_phase_is_reduced_exactly(any_device, name):
    check(any_device, name, getattr(np, name.lower()), X, tolerance=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*OTHERS, "Erf"])
def test_other_functions(device, name):
    exact = np.vectorize(math.erf) if name == "Erf" else getattr(np, name.lower())
    check(device, name, exact, X)


def test_remainders_are_exact(device):
    check(device, "Mod", np.fmod, X, np.roll(X, 1), tolerance=0, fmod=1)


def test_powers(device):
    exponents = np.random.default_rng(1).uniform(-40, 40, X.size).astype("float32")
    for y in (exponents / 10, np.round(exponents), np.where(np.abs(X) > 2, np.roll(X, 1), 0)):
        check(device, "Pow", np.power, X, y)


def test_powers_of_two_are_exact(device):
    exponents = np.arange(-120, 128, dtype="float32")
    check(device, "Pow", np.power, np.full_like(exponents, 2), exponents, tolerance=0)

"""Block-quantized weights stay packed, in every schedule and in gathers."""

import numpy as np
import pytest
from support.blocks import FORMATS, block_matrix
from support.candidates import Case, covering
from support.environment import open_device
from support.operators import assert_close

from tilework.core.errors import InputError
from tilework.graph import build as g
from tilework.graph.build.blocks import block_rows
from tilework.graph.evaluate import evaluate
from tilework.runtime.executor import Executor

slow = pytest.mark.slow
QUICK = ("q4_0", "q5_k")
NAMES = [x if x in QUICK else pytest.param(x, marks=slow) for x in FORMATS]


def depth_of(name):
    """Where the format allows, it ends inside a block."""
    return 512 if name.endswith("_k") else 288 if name.startswith("q") else 224


def dense(name, columns=76, dtype="float32"):
    matrix, _ = block_matrix(name, columns, depth_of(name))
    bias = np.linspace(-1, 1, columns, dtype=np.float32)
    return lambda x: g.convert(g.relu(g.matmul(x, g.transpose(matrix)) + bias), dtype)


@pytest.mark.parametrize("name", FORMATS)
def test_the_reference_is_the_formula(name):
    matrix, want = block_matrix(name, 21, depth_of(name))
    np.testing.assert_allclose(g.known(matrix), want, rtol=1e-6, atol=1e-7)
    x = np.random.default_rng(0).standard_normal((3, depth_of(name)), np.float32)
    joined = g.concat([g.slice_axis(matrix, 0, 5, None), g.take(matrix, [4, 0])], 0)
    assert g.is_block_quantized(joined)
    (got,) = evaluate([g.matmul(g.constant(x), g.transpose(joined))], {})
    assert_close(got, x @ want[[*range(5, 21), 4, 0]].T, got.dtype)


@pytest.mark.parametrize("rows", [1, 19])
@pytest.mark.parametrize("name", NAMES)
def test_products(device, name, rows):
    case = Case(device, dense(name), ((rows, depth_of(name)), "float32"))
    case.check([case.family.default()])


@pytest.mark.parametrize(
    "name", ["q4_0", *(pytest.param(x, marks=slow) for x in ("q6_k", "q4_k", "q8_0"))]
)
@pytest.mark.parametrize(
    ("profile", "schedule"),
    [
        ("desktop", "staged"),
        ("desktop", "matrix"),
        ("cooperative", "cooperative"),
        pytest.param("desktop", "warpgroup", marks=slow),
    ],
)
def test_tiled_schedules(profile, schedule, name):
    case = Case(
        open_device(profile),
        dense(name, 72, "float16"),
        ((37, depth_of(name)), "float16"),
        precision="fp16",
    )
    choices = [x for x in case.family.choices() if x.schedule == schedule]
    case.check(covering(choices, np.random.default_rng(list(name.encode())), 1))


@slow
@pytest.mark.parametrize("name", ["q4_0", "q6_k"])
def test_each_schedule_of_the_device_in_halves(device, name):
    case = Case(
        device, dense(name, 200, "float16"), ((150, depth_of(name)), "float16"), precision="fp16"
    )
    choices, rng = case.family.choices(), np.random.default_rng(0)
    for schedule in sorted({x.schedule for x in choices}):
        case.check(covering([x for x in choices if x.schedule == schedule], rng, 3))


@pytest.mark.parametrize("name", NAMES)
def test_gathers(device, name):
    matrix, _ = block_matrix(name, 37, depth_of(name) - 3 * (not name.startswith("q")))
    case = Case(device, lambda ids: block_rows(matrix, ids) * 2, ((3, 25), "uint8"))
    case.check([case.family.default()])


def test_factors_that_do_not_suit_are_refused():
    codes = g.constant(np.zeros((4, 64), np.uint8))
    with pytest.raises(InputError, match="scales"):
        g.block_quantized(codes, g.constant(np.ones((4, 3), np.float32)), bits=4, block=32)
    with pytest.raises(InputError, match="blocks of 12"):
        g.block_quantized(codes, g.constant(np.ones((4, 6), np.float32)), bits=4, block=12)


@slow
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "columns", "depth"), [("q5_0", 1, 32), ("zeros", 17, 45), ("q4_1", 7, 16_448)]
)
def test_awkward_sizes(device, name, columns, depth, dtype):
    matrix, real = block_matrix(name, columns, depth)

    def trace(inputs):
        product = g.matmul(g.move_axis(inputs["x"], 1, 2), g.transpose(matrix))
        rows = g.pad_axis(g.take(matrix, inputs["ids"]), -1, 1, 2)
        return {"y": g.convert(product, dtype), "rows": g.convert(g.transpose(rows), dtype)}

    executor, rng = Executor(trace, device), np.random.default_rng(0)
    for batch, count in ((1, 1), (2, 3), (2, 11)):
        x = rng.standard_normal((batch, depth, count)).astype(dtype)
        ids = rng.integers(-columns, columns, count)
        got = executor.run({"x": x, "ids": ids})
        assert_close(got["y"], x.swapaxes(1, 2) @ real.T, np.dtype(dtype))
        assert_close(got["rows"], np.pad(real[ids], ((0, 0), (1, 2))).T, np.dtype(dtype))

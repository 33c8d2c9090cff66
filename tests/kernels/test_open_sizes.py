"""Maps and reductions that were planned at one size, at others."""

import dataclasses

import numpy as np
import pytest
from support.environment import open_device
from support.generated import check_addresses, check_safety, roomy
from support.open_graphs import REDUCTIONS, OpenGraph, bound_at
from support.operators import assert_close, assert_equal, random_array
from support.steps import window

from tilework.graph import build as g
from tilework.runtime import executor
from tilework.runtime.executor import Executor

pytestmark = pytest.mark.usefixtures("whole_ranges")

F32, F16, U8, I64 = "float32", "float16", "uint8", "int64"
N = None


def positions(x):
    length = x.shape[-1]
    return g.where(g.iota(length) <= g.reshape(g.iota(length), (length, 1)), x, -1.0)


def padded_and_joined(x):
    return g.concat([g.pad_axis(x, -1, 3, 2), g.slice_axis(x, -1, 1, None)], -1)


def reduction(monoid, axes):
    return lambda x: g.reduce(monoid, x, axes)


def by_rows(x):
    return x - g.reduce("min", x, -1, keepdims=True)


QUICK = {
    "bias of planes": (lambda x, y: x * y, ((2, 3, N), F32), ((3, 1), F32)),
    "pads and joins": (padded_and_joined, ((3, N), F32)),
    "softmax": (g.softmax, ((3, N), F32)),
    "sum of rows": (reduction("sum", -1), ((3, N), F32)),
    "max of columns": (reduction("max", 0), ((5, N), F32)),
}
OTHERS = {
    "flat": (lambda x: g.relu(x + 1), ((3, N), F32)),
    "outer axis": (lambda x, y: x + y, ((N, 48), F32), ((48,), F32)),
    "causal mask": (positions, ((N, N), F32)),
    "mask of bools": (lambda x, y: x < y, ((N, N), F32), ((N,), F32)),
    "from narrow types": (
        lambda x, y, z: g.convert(x, F32) + g.convert(y, F32) * g.convert(z, F32),
        *(((3, N), U8), ((N,), F16), ((N,), I64)),
    ),
    "to planes": (lambda x: g.transpose(x, (0, 2, 1)), ((2, N, 24), F32)),
    "from planes": (lambda x: g.transpose(x, (0, 2, 1)), ((2, 32, N), F32)),
    "transposed bytes": (lambda x: g.transpose(x, (2, 0, 1)), ((3, N, N), U8)),
    "joined bytes": (padded_and_joined, ((3, N), U8)),
    "joined rows": (lambda x, y: g.concat([x, y], 1), ((2, N, 16), F32), ((2, 1, 16), F32)),
    "reversed": (lambda x: g.slice_axis(x, -1, None, None, -1) + x, ((3, N), F32)),
    "looked up": (lambda x, i: g.take_clamped(x, i, 1), ((3, N), F32), ((N,), "int8")),
    "masked softmax": (lambda x, y: g.softmax(x + y), ((2, N, N), F32), ((N,), F32)),
    "softmax of halves": (g.softmax, ((5, N), F16)),
    "layer norm": (lambda x: g.standardize(x, -1, 1e-5), ((N, 48), F32)),
    "odd fixed rows": (lambda x, y: x + y, ((N, 37), F32), ((37,), F32)),
    "softmax of odd fixed rows": (lambda x, y: g.softmax(x + y), ((N, 37), F32), ((37,), F32)),
    "rows of bytes": (by_rows, ((5, N), U8)),
    "rows of ints": (by_rows, ((5, N), "int32")),
    "pixels": (lambda x: g.slice_axis(x, -1, None, None, -1), ((2, 5, N, 3), F32)),
    "sum of columns": (reduction("sum", 1), ((2, N, 32), F32)),
    "sum of an image": (reduction("sum", (1, 2)), ((1, 24, N, 8), F32)),
    "sum of batches": (reduction("sum", 1), ((2, 5, N), F16)),
    "sum of all": (reduction("sum", None), ((3, N), U8)),
    "argmax of rows": (reduction("argmax", -1), ((3, N), F32)),
    "argmax of bytes": (reduction("argmax", None), ((N, N), U8)),
    "argmin of columns": (reduction("argmin", 0), ((N, 6), F32)),
    "pool": (lambda x: g.max_pool(x, window(3, 2, 1)), ((1, 5, N, 8), F32)),
}
# Each side of a vector, of two, and of a strip, and 100 times the size that was planned for.
SIZES = (2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 64, 100, 257, 1023, 1024, 2047, 2048, 2300)


class Open:
    """A function whose operands have the same size on each axis that is `N`."""

    def __init__(self, device, monkeypatch, function, *operands):
        def trace(inputs):
            return {"result": function(*inputs.values())}

        def counted(*arguments, **options):
            self.plans += 1
            return make_plan(*arguments, **options)

        make_plan, self.plans, self._operands = executor.make_plan, 0, operands
        monkeypatch.setattr(executor, "make_plan", counted)
        self._runs = Executor(trace, device), Executor(trace, open_device("reference"))

    def check(self, size):
        rng = np.random.default_rng(size)
        inputs = {
            str(i): random_array(rng, tuple(size if n is N else n for n in shape), dtype)
            for i, (shape, dtype) in enumerate(self._operands)
        }
        got, want = (run.run(inputs)["result"] for run in self._runs)
        assert_close(got, want, want.dtype) if want.dtype.kind == "f" else assert_equal(got, want)


def check_one_plan(device, monkeypatch, function, *operands):
    case = Open(device, monkeypatch, function, *operands)
    is_square = any(shape.count(N) > 1 for shape, _ in operands)
    case.check(21)
    case.check(80)
    for size in sorted(SIZES, reverse=True):
        if size <= 257 or not is_square:
            plans = case.plans
            case.check(size)
            assert case.plans == plans or size <= 4, size
    return case


@pytest.mark.parametrize("name", QUICK)
def test_one_plan_serves_every_length(device, monkeypatch, name):
    check_one_plan(device, monkeypatch, *QUICK[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_one_plan_serves_other_steps(device, monkeypatch, name):
    check_one_plan(device, monkeypatch, *OTHERS[name]).check(1)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["softmax", "sum of rows", "argmax of bytes", "rows of bytes"])
def test_one_plan_serves_a_gpu(monkeypatch, name):
    check_one_plan(open_device("mali-g52 opencl"), monkeypatch, *(QUICK | OTHERS)[name])


def check_on_the_host(seed, others=()):
    case = OpenGraph(seed, others)
    limits = roomy(case.pick(["processor", "processor", "gles minimum", "desktop"]))
    if limits.serial_groups:
        limits = dataclasses.replace(limits, features=frozenset({"unaligned"}))
    plan, routines = case.planned(limits)
    for sizes in case.sizes_within(plan.guards):
        for routine in routines:
            only_moves = len(routine.calls) == 1 and not others
            (check_addresses if only_moves else check_safety)(bound_at(routine, sizes), case.rng, 2)


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 150), marks=pytest.mark.slow)])
def test_indices_are_right_up_to_the_edges_of_the_guards(seeds):
    for seed in seeds:
        check_on_the_host(seed)
        check_on_the_host(seed, REDUCTIONS)

"""A compiled function runs at any size from one plan, unless it reads the size itself."""

import copy
import json
import pickle

import numpy as np
import pytest
from onnx import helper
from support.environment import open_device
from support.onnx_models import assert_close, model_of
from support.plans import counted_plans

import tilework as tw
from tilework.api.shapes import TracedShape
from tilework.core.guards import LARGEST, Scope
from tilework.core.symbols import new_size

pytestmark = pytest.mark.usefixtures("whole_ranges")

WIDTH = 8
WEIGHTS = np.random.default_rng(0).standard_normal((12, WIDTH), np.float32)
CODES = tw.Quant(0.1, 3)
#: Two calls show that the first axis varies. The others meet every chance equality.
WARM_UP, LATER = (5, 19), (2, 3, 4, WIDTH, 12, 16, 17, 64, 300)


def attention(x):
    return tw.softmax(x @ x.T * 0.3) @ x


def padded(x):
    modes = ("constant", "edge", "reflect", "symmetric", "wrap")
    return tw.stack([tw.pad(x, ((4, 7), (0, 1)), mode) for mode in modes])


def indexed(x):
    rows = tw.argmax(x, 0)
    return x[-1], x[::-1, 1:], x[rows], tw.take_along_axis(x, tw.argmin(x, 1, keepdims=True))


def quantized(x):
    codes = tw.quantize(x, CODES)
    relabelled = tw.tensor(codes, quant=tw.Quant(np.linspace(0.1, 0.3, WIDTH), 0, 1))
    return tw.mean(codes, 0), tw.mean(relabelled, 0), tw.max(codes, 0)


def joined(x):
    first, second = tw.split(tw.concatenate([x, 2 * x]), 2)
    return first - second, tw.split(x, [3], 1)[1].reshape(-1)


FUNCTIONS = {
    "dense": lambda x: tw.gelu(tw.fully_connected(tw.rms_normalization(x, 2.0), WEIGHTS)),
    "means": lambda x: (x - tw.mean(x, 0), tw.mean(x > 0), tw.sum(x > 0, 0)),
    "resized": lambda x: tw.resize(x[None, :, :, None], (7, 3)),
    "scans": lambda x: (tw.cumsum(x, 0), tw.cumsum(x > 0)),
    **{fn.__name__: fn for fn in (attention, padded, indexed, quantized, joined)},
}


def rows(count):
    return np.random.default_rng(count).standard_normal((count, WIDTH), np.float32)


def listed(results):
    return list(results) if isinstance(results, tuple) else [results]


def plans_for(fn, device, later=LATER):
    """Those that the `later` sizes take. Every result is checked."""
    model, oracle = (tw.compile(fn, device=place) for place in (device, "reference"))
    for count in WARM_UP:
        model(rows(count))
    with counted_plans() as plans:
        for count in later:
            assert_close(listed(model(rows(count))), listed(oracle(rows(count))), 1e-5)
    return plans


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_read_no_size(name):
    assert not plans_for(FUNCTIONS[name], open_device("opencl"))


@pytest.mark.slow
@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_are_right_beyond_their_guards(name, device):
    assert plans_for(FUNCTIONS[name], device, (*LATER, 1, 2, 4200, 7))


def test_a_model_inside_a_function_keeps_its_sizes_open():
    file = model_of([helper.make_node("Softmax", ["x"], ["y"], axis=0)], {"x": rows(2)})
    file.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows"
    inner = tw.load(file.SerializeToString(), device="reference")
    assert not plans_for(lambda x: inner(x + 1), open_device("opencl"))


def test_a_size_that_is_read_gets_plans_of_its_own():
    device = open_device("opencl")
    assert not plans_for(lambda x: x * x.shape[1] + len(x.shape), device)
    assert len(plans_for(lambda x: x * x.shape[0], device, (3, 4, 3))) == 2


@pytest.mark.parametrize(
    ("read", "want", "pinned"),
    [
        (len, 3, ""),
        (lambda shape: shape[1], 7, "1"),
        (lambda shape: shape[-1:], (9,), "2"),
        (lambda shape: next(iter(shape)), 5, "0"),
        (lambda shape: (1, *shape), (1, 5, 7, 9), "012"),
        ((1,).__add__, (1, 5, 7, 9), "012"),
        (lambda shape: shape + shape[:1], (5, 7, 9, 5), "012"),
        (lambda shape: shape == (5, 7, 9), True, "012"),
        (lambda shape: {(5, 7, 9): "found"}[shape], "found", "012"),
        (lambda shape: f"{shape}", "(5, 7, 9)", "012"),
        (json.dumps, "[5, 7, 9]", "012"),
        (lambda shape: np.zeros(shape).shape, (5, 7, 9), "012"),
        (lambda shape: pickle.loads(pickle.dumps(shape)), (5, 7, 9), "012"),
        (copy.deepcopy, (5, 7, 9), "012"),
    ],
)
def test_a_shape_guards_what_is_read(read, want, pinned):
    scope = Scope()
    got = read(TracedShape(new_size(scope, size, True) for size in (5, 7, 9)))
    assert got == want and type(got) is type(want)
    ranges = scope.guards().ranges
    assert "".join(str(axis) for axis in range(3) if ranges[axis][1] < LARGEST) == pinned

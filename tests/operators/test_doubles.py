"""Float64 keeps its digits: on a device that has doubles, and on the host for one that has not."""

import math
import pickle

import numpy as np
import pytest
from onnx import TensorProto, helper
from onnx.reference import ReferenceEvaluator
from support.environment import open_device
from support.onnx_models import model_of, one_node

import tilework as tw

RANDOM = np.random.default_rng(0)
X = RANDOM.standard_normal((6, 20))
IMAGE = RANDOM.standard_normal((2, 4, 7, 6))
CHANNELS = RANDOM.uniform(1, 2, (4, 4))
SPECIAL = np.array([0.0, -0.0, np.nan, np.inf, -np.inf, 1e300, -1e300, 1e-300, 2.5, -3.5, 1, -1])


def same(got, want):
    got, want = np.asarray(got), np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.linalg.norm(got - want) <= 1e-12 * np.linalg.norm(want)


def run(device, function, *arrays, **options):
    specs = (tw.Spec(x.shape, x.dtype) for x in arrays)
    return tw.compile(function, *specs, device=device, **options)(*arrays)


def draw(*shape):
    return RANDOM.standard_normal(shape)


NODES = {
    "product": one_node("MatMul", draw(2, 3, 9), draw(9, 5)),
    "grouped": one_node(
        "Conv", IMAGE, draw(6, 2, 3, 2), draw(6), group=2, pads=[1, 0, 2, 1], strides=[2, 1]
    ),
    "best": one_node("TopK", 1 + X * 1e-12, np.array([3]), outputs=2),
    "softmax": one_node("LogSoftmax", X * 100),
    "running": one_node("CumSum", X, np.array(1)),
}
MORE_NODES = {
    "gemm": one_node("Gemm", X, draw(3, 20), draw(3), fed=2, alpha=0.25, transB=1),
    "depthwise": one_node("Conv", IMAGE, draw(4, 1, 2, 2), fed=2, group=4, dilations=[2, 3]),
    "transposed": one_node("ConvTranspose", IMAGE, draw(4, 2, 3, 3), strides=[2, 2]),
    "einsum": one_node("Einsum", X, draw(20, 6), equation="ij,ji->i"),
    "batch norm": one_node("BatchNormalization", IMAGE, *CHANNELS),
    "instance norm": one_node("InstanceNormalization", IMAGE, *CHANNELS[:2]),
    "pool": one_node("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 1, 1, 1]),
    "resize": one_node("Resize", IMAGE, None, np.float32([1, 1, 2, 4]), mode="linear"),
    "power": one_node("Pow", np.abs(X), X),
    "leaky": one_node("LeakyRelu", X),
    "softplus": one_node("Softplus", X),
    "norm": one_node("ReduceL2", X * 1e100),
    "log sum": one_node("ReduceLogSumExp", X),
    "range": one_node("Range", 1e9 + 0.1, 1e9 + 2, 0.25),
    "scatter": one_node("ScatterND", X, np.array([[1], [4], [1]]), draw(3, 20), reduction="add"),
    "determinant": one_node("Det", draw(4, 4)),
    "fourier": one_node("DFT", draw(1, 1200, 2)),
    "recurrent": one_node("LSTM", draw(2, 1, 3), draw(1, 8, 3), draw(1, 8, 2), hidden_size=2),
    "gather": one_node("Gather", X, np.array(2), fed=0),
    "empty": one_node("Exp", X[:0]),
}


def check_node(device, model, inputs):
    results = tw.load(model.SerializeToString(), device=device).run(inputs)
    for got, want in zip(
        results.values(), ReferenceEvaluator(model).run(None, inputs), strict=True
    ):
        same(got, want)


@pytest.mark.parametrize("name", NODES)
def test_operators_of_files(device, name):
    check_node(device, *NODES[name])


@pytest.mark.parametrize("name", MORE_NODES)
def test_no_importer_goes_through_float32(name):
    check_node("reference", *MORE_NODES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", MORE_NODES)
def test_more_operators_of_files(device, name):
    check_node(device, *MORE_NODES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Sin", "Tan", "Exp", "Log", "Tanh", "Round", "Erf"])
def test_functions_of_huge_and_tiny_neighbours(any_device, name):
    x = np.concatenate([SPECIAL, draw(500) * 10.0 ** RANDOM.integers(-30, 30, 500)])
    model, _ = one_node(name, x)
    exact = np.vectorize(math.erf) if name == "Erf" else getattr(np, name.lower())
    with np.errstate(all="ignore"):
        want = exact(x)
    got = tw.load(model.SerializeToString(), device=any_device)(x)
    np.testing.assert_allclose(got, want, 1e-12)


def test_special_values(device):
    def function(a, b):
        return tw.maximum(a, b), tw.minimum(a, b), tw.where(a < b, a, 0.1), a.astype("int32")

    a, b = (x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL))
    whole = np.clip(np.nan_to_num(a), -(2**31), 2**31 - 1).astype("int32")
    wanted = np.maximum(a, b), np.minimum(a, b), np.where(a < b, a, 0.1), whole
    for got, want in zip(run(device, function, a, b), wanted, strict=True):
        np.testing.assert_array_equal(got, want, strict=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "axis"), [("opencl", 0), ("opencl:1", 1), ("staging", 0), ("staging", 1)]
)
def test_long_reductions_on_every_kind_of_device(name, axis):
    def function(x, factors):
        return tw.sum(x, axis), tw.argmax(x, axis), tw.prod(factors, axis), tw.softmax(x, 1 - axis)

    x = np.moveaxis(1 + draw(100_002, 3) * 1e-9, 0, axis)
    # Every second factor alone would overflow.
    fractions = 1 + draw(*x.shape) * 1e-3
    factors = fractions * np.expand_dims(np.resize([2.0**600, 2.0**-600], 100_002), 1 - axis)
    total, best, product, shares = run(open_device(name), function, x, factors)
    same(total, x.sum(axis))
    same(best, x.argmax(axis))
    same(product, fractions.astype(np.longdouble).prod(axis).astype("float64"))
    same(shares, np.exp(x) / np.exp(x).sum(1 - axis, keepdims=True))


def test_products_of_extremes(device):
    rows = np.array(
        [[5e-324, 1e300, 1e100], [0, 1e300, 1e300], [-np.inf, 1e-300, 1], [np.nan, 1, 0]]
    )
    np.testing.assert_allclose(run(device, lambda x: tw.prod(x, 1), rows), rows.prod(1), 1e-12)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_the_host_takes_neighbouring_doubles_at_once_and_only_if_it_must(device, precision):
    def spread(counts):
        wide = (counts + 1).astype("float64")
        gaps = wide - tw.mean(wide)
        return tw.sqrt(tw.mean(tw.where(~(gaps > 5), gaps * gaps, 0)).astype("float32"))

    counts = 2 * 10**9 + np.arange(64, dtype="int32") % 3
    model = tw.compile(spread, device=device, precision=precision)
    np.testing.assert_allclose(model(counts), counts.std(), 1e-6)
    places = [step.device for step in model.profile({"counts": counts})]
    if "double" in device.capabilities.features:
        assert set(places) == {device.id}
    else:
        assert places == [device.id, "host", device.id]


def test_a_file_keeps_doubles_at_its_edges(device):
    nodes = [
        helper.make_node("Mul", ["x", "w"], ["y"]),
        helper.make_node("Cast", ["y"], ["narrow"], to=TensorProto.FLOAT),
        helper.make_node("Neg", ["w"], ["fixed"]),
    ]
    file = model_of(nodes, {"x": X}, ["y", "narrow", "fixed"], {"w": X[0]})
    model = tw.load(file.SerializeToString(), device=device)
    assert model.inputs["x"].dtype == model.outputs["y"].dtype == "float64"
    for given in (X, X.tolist(), X.astype(">f8"), X.astype("float32"), tw.tensor(X, device=device)):
        y, narrow, fixed = model(given)
        same(y, np.asarray(given) * X[0])
        same(narrow, np.asarray(y).astype("float32"))
        same(fixed, -X[0])
    assert isinstance(y, tw.Tensor)
    # A pickle names its device, which a profile is not.
    copy = pickle.loads(pickle.dumps(y)) if device in tw.devices() else y
    same(model(copy)[0], y.numpy() * X[0])
    with pytest.raises(tw.InputError, match="expected float64"):
        model(X.astype("int32"))


FUNCTIONS = {
    "scalars": (lambda x: tw.clip(x * 0.1 + 1e-3, None, 0.2), np.minimum(X * 0.1 + 1e-3, 0.2)),
    "arrays": (lambda x: tw.concatenate([x, X]) @ X.T, np.concatenate([X, X]) @ X.T),
    "slope": (lambda x: tw.leaky_relu(x, 0.1), np.where(X < 0, X * 0.1, X)),
    "pad": (lambda x: tw.pad(x, 1, constant_values=0.1), np.pad(X, 1, constant_values=0.1)),
    "full": (lambda x: x + tw.full(20, 0.1, "float64", device="reference"), X + 0.1),
    "running": (lambda x: tw.cumprod(x, 1), np.cumprod(X, 1)),
    "dense": (
        lambda x: tw.conv2d(x[None, None], X[:, None, None], X[:, 0])[0, 0],
        X @ X.T + X[:, 0],
    ),
    "norm": (
        lambda x: tw.layer_normalization(x, 0.1, X[0]),
        (X - X.mean(1, keepdims=True)) / np.sqrt(X.var(1, keepdims=True) + 1e-5) * 0.1 + X[0],
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_operators_keep_the_digits_of_all_that_meets_a_float64_tensor(name):
    function, want = FUNCTIONS[name]
    same(run("reference", function, X), want)
    zeros = tw.tensor(np.zeros(X.shape, "int8"), device="reference")
    same(function(zeros.astype("float64") + X), want)


def test_arrays_are_narrowed_unless_doubles_are_asked_for():
    x = tw.tensor(X, device="reference")
    assert x.dtype == (x + X).dtype == (x * x.astype("int32")).dtype == "float32"
    narrow = tw.compile(lambda x: x * X, tw.Spec(X.shape, "float32"), device="reference")
    assert narrow(X).dtype == narrow(x.astype("float64")).dtype == "float32"
    wide = x.astype("float64") * 0.1
    same(tw.compile(lambda x: x + wide, device="reference")(x), x.numpy() + wide.numpy())

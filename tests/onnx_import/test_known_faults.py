"""Faults that other runtimes have shipped, and their kinds on other axes, ranks and types."""

import json
import math

import numpy as np
import pytest
from onnx import helper
from support.onnx_draws import Draw, sweep
from support.onnx_models import assert_close, model_of, one_node, run

import tilework as tw


def array_of(entry):
    values = np.array(list(map(float, entry["values"]))).astype(entry["dtype"])
    return np.resize(values, entry["shape"])


def test_the_published_cases(shared, device):
    for case in json.loads((shared / "cases" / "cases.json").read_text())["cases"]:
        path = shared / "cases" / f"{case['name']}.onnx"
        with tw.load(path, device=device, precision=case["precision"]) as model:
            results = model.run({name: array_of(x) for name, x in case["inputs"].items()})
        tolerance = case["tolerance"]
        try:
            assert_close(
                [results[name] for name in case["outputs"]],
                list(map(array_of, case["outputs"].values())),
                tolerance.get("relative", 0),
                tolerance.get("steps", 0),
            )
        except AssertionError as error:
            error.add_note(f"{case['name']}: {case['fault']}")
            raise


def tied(draw):
    """Few distinct values, some NaNs if they are floats, and an axis that may be long."""
    shape = draw.ints(draw.int(1, 4), 1, 5)
    axis = draw.int(-len(shape), len(shape) - 1)
    shape[axis] = draw.pick(1, 7, 130, 2051)
    x = draw.indices(0, 3, *shape).astype(draw.pick("float32", "float16", "int8", "uint8", "int32"))
    if x.dtype.kind == "f" and draw.flag():
        x[draw.rng.random(shape) < 1 / shape[axis]] = np.nan
    return x, axis


def first_of_equals(draw):
    (x, axis), name, last = tied(draw), draw.pick("Max", "Min"), draw.flag()
    search = getattr(np, f"arg{name.lower()}")
    want = x.shape[axis] - 1 - search(np.flip(x, axis), axis) if last else search(x, axis)
    return one_node(f"Arg{name}", x, axis=axis, keepdims=0, select_last_index=last), [want]


def best_few(draw):
    (x, axis), largest = tied(draw), draw.flag()
    x = np.nan_to_num(x)
    k = min(draw.int(1, 9), x.shape[axis])
    order = np.argsort(x.astype(float) * (-1 if largest else 1), axis, stable=True)
    order = order.take(range(k), axis)
    case = one_node("TopK", x, [k], axis=axis, largest=largest, outputs=2)
    return case, [np.take_along_axis(x, order, axis), order]


def extremum_keeps_nan(draw):
    (x, axis), name = tied(draw), draw.pick("Max", "Min")
    if draw.flag():
        pair = [x, np.flip(x)]
        return one_node(name, *pair, fed=2), [getattr(np, name.lower())(pair, 0)]
    return one_node(f"Reduce{name}", x, [axis]), [getattr(np, name.lower())(x, axis, keepdims=True)]


def far_from_zero(draw):
    x = np.array([-6e4, -3000, -120, -60, -11, -0.5, 0, 1, 12, 48, 95, 400, 6e4])
    x = np.tile(x, (3, 1)) * [[1], [-1], [0.5]]
    softplus, sigmoid, axis = np.logaddexp(0, x), (1 + np.tanh(x / 2)) / 2, draw.flag()
    logarithms = x - np.logaddexp.reduce(x, axis, keepdims=True)
    cubic = np.sqrt(2 / np.pi) * (x + 0.044715 * x**3)
    name, attributes, want = draw.pick(
        ("Softplus", {}, softplus),
        ("Mish", {}, x * np.tanh(softplus)),
        ("Sigmoid", {}, sigmoid),
        ("Tanh", {}, np.tanh(x)),
        ("Swish", {}, x * sigmoid),
        (draw.pick("Elu", "Celu"), {}, np.where(x < 0, np.expm1(np.minimum(x, 0)), x)),
        ("Gelu", {}, x * (1 + np.vectorize(math.erf)(x / 2**0.5)) / 2),
        ("Gelu", {"approximate": "tanh"}, x * (1 + np.tanh(cubic)) / 2),
        ("Softmax", {"axis": axis}, np.exp(logarithms)),
        ("LogSoftmax", {"axis": axis}, logarithms),
        ("ReduceLogSumExp", {}, np.logaddexp.reduce(x.reshape(-1, 1), keepdims=True)),
    )
    dtype = "float32" if name == "LogSoftmax" else draw.pick("float32", "float16")
    return one_node(name, x.astype(dtype), **attributes), [want.astype(dtype)]


def broadcast(draw):
    shape, dtype = draw.ints(draw.int(1, 5), 2, 5), draw.pick("float32", "float16", "int8", "int64")
    a, b = (
        draw.indices(-9, 9, *[draw.pick(1, n) for n in shape[draw.int(0, len(shape)) :]])
        for _ in "ab"
    )
    a, b = a.astype(dtype), b.astype(dtype)
    if draw.int(0, 2) == 0:
        return one_node("Expand", a, np.int64(b.shape)), [a * np.ones_like(b)]
    name, function = draw.pick(("Mul", np.multiply), ("Sub", np.subtract), ("Less", np.less))
    return one_node(name, a, b, fed=draw.int(1, 2)), [function(a, b)]


def over_nothing(draw):
    x = np.zeros((*draw.pick((), (2,)), 3, 0), draw.pick("float32", "float16"))
    name, operand, fill, columns = draw.pick(
        ("MatMul", np.zeros((0, 4), x.dtype), 0, 4),
        ("ReduceSum", [-1], 0, 1),
        ("ReduceProd", [-1], 1, 1),
        ("ReduceMax", [-1], -np.inf, 1),
        ("ReduceLogSumExp", [-1], -np.inf, 1),
    )
    want = np.full((*x.shape[:-1], columns), fill, x.dtype)
    return one_node(name, x, operand, fed=draw.int(1, 2)), [want]


def output_used_again(draw):
    inputs = {"x": draw.floats(2, 3, 4, 5)}
    w, bias = draw.floats(4, 3, 1, 1), draw.floats(4, 1, 1)
    product = np.einsum("nchw,fc->nfhw", inputs["x"], w[..., 0, 0])
    values = inputs | {"c": product, "s": product * bias, "r": np.maximum(product * bias, 0)}
    values |= {"same": values["r"], "y": values["r"] + product}
    nodes = [
        helper.make_node("Conv", "xw", "c"),
        helper.make_node("Mul", "cb", "s"),
        helper.make_node("Relu", "s", "r"),
        helper.make_node("Identity", "r", ["same"]),
        helper.make_node("Add", "rc", "y"),
    ]
    names = [name for name in values if name == "y" or draw.flag()]
    model = model_of(nodes, inputs, names, {"w": w, "b": bias})
    return (model, inputs), [values[name] for name in names]


def check(case, want, device):
    tolerance = 2e-3 if want[0].dtype == np.float16 else 1e-5
    assert_close(run(*case, device), list(map(np.asarray, want)), tolerance)


test_on_the_reference, test_on_a_device, test_at_length = sweep(
    *(first_of_equals, best_few, extremum_keeps_nan, far_from_zero),
    *(broadcast, over_nothing, output_used_again),
    check=check,
)


@pytest.mark.parametrize(("dtype", "precision"), [("float32", "fp16"), ("float16", "fp32")])
def test_sums_beyond_the_range_of_a_half_stay_finite(device, dtype, precision):
    x = np.full((1, 2, 96, 96), 300, dtype)
    x[..., ::2] = 100
    nodes = [
        helper.make_node("ReduceMean", ["x", "axes"], ["mean"]),
        helper.make_node("AveragePool", ["x"], ["pool"], kernel_shape=[96, 96]),
        helper.make_node("ReduceL2", ["x", "axes"], ["norm"]),
        helper.make_node("InstanceNormalization", ["x", "ones", "ones"], ["normal"]),
    ]
    constants = {"axes": np.array([2, 3]), "ones": np.ones(2, dtype)}
    model = model_of(nodes, {"x": x}, [node.output[0] for node in nodes], constants)
    want = [np.full((1, 2, 1, 1), value, dtype) for value in (200, 200, 96 * 5e4**0.5)]
    assert_close(run(model, {"x": x}, device, precision), [*want, (x - 100) / 100], 2e-3)


def test_rows_of_odd_length_pass_between_steps_under_fp16(device):
    inputs = {"x": Draw(0).floats(7, 7)}
    model = model_of(
        [helper.make_node("Softmax", "x", "s"), helper.make_node("MatMul", "sx", "y")], inputs
    )
    assert_close(run(model, inputs, device, "fp16"), run(model, inputs), 2e-3)

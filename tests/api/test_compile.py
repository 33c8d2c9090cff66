import pickle
import subprocess
import sys

import numpy as np
import pytest
from support.operators import assert_close, assert_equal

import tilework as tw

X = np.arange(6, dtype="float32").reshape(2, 3)
MATRIX, ROWS = tw.Spec((2, 3), "float32"), tw.Spec(("n", 3), "float32")


def on_reference(fn, *specs):
    return tw.compile(fn, *specs, device="reference")


def counted(fn):
    def wrapper(x):
        wrapper.runs += 1
        return fn(x)

    wrapper.runs = 0
    return wrapper


def test_names_and_specs():
    net = on_reference(lambda a, *rest: (a + rest[1], tw.argmax(rest[0], 0)), *[MATRIX] * 3)
    assert list(net.inputs) == ["a", "rest_0", "rest_1"]
    assert net.outputs == {"output_0": MATRIX, "output_1": tw.Spec((3,), "int64")}
    assert_equal(net.run({"rest_1": X, "a": X, "rest_0": X})["output_0"], X * 2)


def test_without_specs_each_signature_is_traced_once():
    fn = counted(lambda x: x + x)
    net = on_reference(fn)
    assert net.inputs == net.outputs == {}
    for x in (X, X[:1], X.astype("int8"), X + 1, X[:1]):
        assert_equal(net(x), x + x)
        assert net.inputs == {"x": tw.Spec(x.shape, x.dtype)}
        assert net.outputs == {"output_0": tw.Spec(x.shape, x.dtype)}
    assert fn.runs == 3


def test_quantization_is_part_of_the_signature():
    net = on_reference(lambda x: (tw.dequantize(x), x.T))
    for quant in (tw.Quant(1), tw.Quant(2), tw.Quant(1)):
        real, codes = net(tw.tensor(np.int8([3]), device="reference", quant=quant))
        assert (real.item(), codes.quant) == (3 * quant.scale, quant)
        assert net.inputs["x"].quant == net.outputs["output_1"].quant == quant


def test_a_quantized_input_takes_raw_codes_or_its_own_quant():
    net = on_reference(tw.dequantize, tw.Spec((), "int8", tw.Quant(0.1, 1)))
    assert_close(net(np.int8(3)), 0.2)
    assert_close(net(3), 0.2)
    assert_close(
        net(tw.tensor(np.int8(3), device="reference", quant=tw.Quant(np.float32(0.1), 1))), 0.2
    )
    with pytest.raises(tw.InputError, match="expected Quant"):
        net(tw.tensor(np.int8(3), device="reference", quant=tw.Quant(0.2, 1)))


def test_static_specs_run_the_function_once():
    fn = counted(tw.relu)
    net = on_reference(fn, MATRIX)
    assert fn.runs == 1
    net(X)
    net.close()
    assert_equal(on_reference(lambda x: net(-x) + net(x))(X), X)
    assert_equal(net(X), X)
    assert fn.runs == 1


@pytest.mark.parametrize("spec", [MATRIX, ROWS])
def test_specs_bring_errors_early(spec):
    with pytest.raises(tw.InputError, match="do not multiply"):
        on_reference(lambda x: x @ np.ones((4, 4)), spec)


@pytest.mark.parametrize("specs", [(), (ROWS,)])
def test_closed_over_arrays_are_copied(specs):
    weights = np.ones((4, 3), "float32")
    net = on_reference(lambda x: x @ weights.T, *specs)
    before = net(X)
    weights[:] = 0
    assert_equal(net(X), before)
    assert_equal(net(X[:1]), before[:1])


def test_a_size_that_no_trial_reached_still_gives_its_own_results():
    net = on_reference(lambda x: (x, -x) if len(x) == 2 else x, ROWS)
    assert list(net.outputs) == ["output_0"]
    assert_equal(net.run({"x": X})["output_1"], -X)


def test_an_array_that_the_function_refills_is_read_anew():
    scratch = np.zeros(3, "float32")

    def fn(x):
        for step in (1, len(x)):
            scratch[:] = step
            x = x + scratch
        return x

    net = on_reference(fn)
    assert_equal(net(X), X + 3)
    assert_equal(net(X[:1]), X[:1] + 2)


def test_constants_fold_without_a_device(monkeypatch):
    closed_over = tw.tensor(X, device="reference")
    monkeypatch.setenv("TILEWORK_DEVICE", "no such device")
    net = on_reference(lambda x: x + tw.exp(closed_over - tw.tensor(X)) * tw.full(3, 2, "float32"))
    assert_equal(net(X), X + 2)
    assert [step.layers for step in net.profile({"x": X})] == [("add_0",)]


@pytest.mark.parametrize(
    "read", [tw.Tensor.numpy, np.asarray, np.exp, bool, float, int, lambda x: x[x > 0]]
)
def test_reading_a_traced_value_is_refused(read):
    with pytest.raises(tw.InputError, match="traced"):
        on_reference(read)(X[:1, 0])


def test_a_traced_tensor_is_of_no_use_elsewhere():
    kept = []
    on_reference(lambda x: kept.append(x) or x)(X)
    with pytest.raises(tw.InputError, match="traced"):
        tw.relu(kept[0])
    with pytest.raises(tw.InputError, match="traced"):
        on_reference(lambda x: x + kept[0])(X)


def test_a_nested_function_may_use_the_outer_tensors():
    assert_equal(on_reference(lambda x: on_reference(lambda y: x * y)(x + 1))(X), X * (X + 1))


@pytest.mark.parametrize(
    "arguments",
    [
        (None,),
        (abs, (2, 3)),
        (abs, MATRIX, MATRIX),
        (lambda x: None, MATRIX),
        (lambda x: (), MATRIX),
    ],
)
def test_wrong_functions_and_specs_are_refused(arguments):
    with pytest.raises(tw.InputError):
        on_reference(*arguments)


def test_outputs_that_are_inputs_constants_or_repeats(device):
    results = tw.compile(lambda x, unused: (x, x, X, x.reshape(-1)), device=device)(X, X)
    for index, result in enumerate(results):
        assert_equal(result.reshape(X.shape), X)
        assert not any(np.shares_memory(result, other) for other in (X, *results[:index]))
        assert result.flags.writeable


def test_fp16_keeps_the_types_of_inputs_and_outputs(device):
    net = tw.compile(lambda x: tw.softmax(x @ X.T / 50) @ X, device=device, precision="fp16")
    powers = np.exp(X @ X.T / 50)
    result = net(X)
    assert result.dtype == np.float32
    assert_close(result.astype("float16"), powers / powers.sum(1, keepdims=True) @ X, "float16")


def test_a_compiled_function_pickles():
    assert_equal(pickle.loads(pickle.dumps(on_reference(tw.relu, ROWS)))(-X), X * 0)


def test_prepare_without_specs_traces_what_will_run():
    fn = counted(lambda x: tw.max(x, 0))
    net = on_reference(fn)
    net.prepare({"x": (range(3), 3)})
    runs = fn.runs
    assert_equal(net(X), X[1])
    assert fn.runs == runs


@pytest.mark.parametrize(
    ("fn", "shapes", "inferred"),
    [
        (lambda x: tw.sum(x, 1), [(2, 3)], (2,)),
        (lambda x: tw.sum(x, 1), [("n", 3)], ("n",)),
        (lambda x: tw.sum(x, 0), [(None, 3)], (3,)),
        (lambda x: x.T, [("a", "b", None)], (None, "b", "a")),
        (lambda x: x[:200], [("n",)], (None,)),
        (lambda x: x[:, :16000], [("b", "n")], ("b", None)),
        (lambda x: x[16000:], [("n",)], (None,)),
        (lambda x: x @ np.ones((784, 10), "float16"), [("n", None)], ("n", 10)),
        (lambda x: x + np.ones(7), [("n", "c")], ("n", 7)),
        (lambda x: x + np.ones(50)[: x.shape[0]], [("n",)], ("n",)),
        (lambda x: tw.reshape(x, (-1, 11)), [("n",)], (None, 11)),
        (lambda x: x + np.ones(1), [("n",)], ("n",)),
        (lambda x, y: tw.concatenate([x, y]), [("n", 2), ("n", 2)], (None, 2)),
        (lambda x, y: x @ y, [("m", "k"), ("k", "n")], ("m", "n")),
        (
            lambda x: tw.max_pool(x, 3, padding=1, stride=(1, 2)),
            [("n", "h", "w", 4)],
            ("n", "h", None, 4),
        ),
    ],
)
def test_infer(fn, shapes, inferred):
    assert tw.infer(fn, *(tw.Spec(shape, "float16") for shape in shapes)).shape == inferred


def test_infer_gives_types_and_quants():
    codes, out_quant = tw.Spec((2, 3), "uint8", tw.Quant(1)), tw.Quant(3, 4)
    assert tw.infer(lambda x: (tw.sum(x, 0, out_quant=out_quant), tw.argmax(x)), codes) == (
        tw.Spec((3,), "uint8", out_quant),
        tw.Spec((), "int64"),
    )


def test_importing_and_inferring_load_no_driver():
    script = """
import sys, tilework as tw
assert "numpy" not in sys.modules
assert tw.infer(lambda x: x + tw.full(3, 1, "int8"), tw.Spec((3,), "int8")).shape == (3,)
assert not {"pyopencl", "OpenGL", "onnx", "tflite"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True, timeout=60)

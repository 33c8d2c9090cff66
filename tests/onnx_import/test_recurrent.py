"""Long recurrent layers: a few launches if they are small, and a loop if they are not."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import assert_close, model_of, session

import tilework as tw
from tilework.graph.passes import recurrences
from tilework.runtime import executor

pytestmark = pytest.mark.usefixtures("whole_ranges")

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
RNG = np.random.default_rng(0)


def floats(*shape):
    return RNG.uniform(-1, 1, shape).astype(np.float32)


def checker(operator, units, device, fed=("x",), precision="fp32", **attributes):
    ways, rows = 1 + (attributes.get("direction") == "bidirectional"), GATES[operator] * units
    tensors = {"w": floats(ways, rows, 6), "r": floats(ways, rows, units) / np.float32(units**0.5)}
    tensors |= {"b": floats(ways, 2 * rows), "x": floats(2, 2, 6), "n": np.int32([1, 1])}
    outputs = ["y", "h", "c"][: 2 + (operator == "LSTM")]
    names = ["x", "w", "r", "b", "n"][: 4 + ("n" in fed)]
    node = helper.make_node(operator, names, outputs, hidden_size=units, **attributes)
    constants = {name: tensors[name] for name in names if name not in fed}
    model = model_of([node], {name: tensors[name] for name in fed}, outputs, constants)
    for value in model.graph.input:
        for size in value.type.tensor_type.shape.dim[: {"x": 2, "n": 1}.get(value.name, 0)]:
            size.Clear()
    loaded = tw.load(model.SerializeToString(), device=device, precision=precision)
    oracle = session(model)

    def check(steps, batch):
        given = {"x": floats(steps, batch, 6), "n": RNG.integers(1, steps + 1, batch, np.int32)}
        inputs = {name: (tensors | given)[name] for name in fed}
        tolerance = 1e-5 if precision == "fp32" else 1e-2
        assert_close(list(loaded.run(inputs).values()), oracle.run(None, inputs), tolerance)
        return inputs

    return loaded, check


def test_a_long_lstm_takes_a_few_launches_and_new_lengths_no_plan(any_device, monkeypatch):
    model, check = checker("LSTM", 128, any_device)
    assert len(model.profile(check(2000, 1))) <= 6
    assert model.verify(check(40, 1)).ok
    monkeypatch.delattr(executor, "make_plan")
    for steps in (2, 17, 64, 301):
        check(steps, 1)


@pytest.mark.parametrize(
    ("operator", "units", "options"),
    [
        ("GRU", 21, {"direction": "bidirectional", "fed": ("x", "n")}),
        ("GRU", 8, {"direction": "reverse", "linear_before_reset": 1, "precision": "fp16"}),
        ("RNN", 1, {}),
    ],
)
def test_a_small_layer_is_one_kernel(device, operator, units, options):
    model, check = checker(operator, units, device, **options)
    assert [row.kernel for row in model.profile(check(19, 11))].count("recurrent_f32") == 1


def test_a_long_sequence_takes_several_launches_on_a_gpu(device, monkeypatch):
    monkeypatch.setattr(recurrences, "MAX_LOOP_ITERATIONS", 200)
    model, check = checker("LSTM", 8, device)
    launches = [row.kernel for row in model.profile(check(43, 2))].count("recurrent_f32")
    assert launches == (1 if device.capabilities.serial_groups else 4)


def test_a_layer_whose_weights_are_inputs_is_a_loop(device):
    model, check = checker("LSTM", 8, device, fed=("x", "r", "n"), direction="bidirectional")
    assert len(model.profile(check(50, 2))) < 30


@pytest.mark.slow
@pytest.mark.parametrize(("units", "steps"), [(128, 20_000), (600, 300), (1024, 20)])
def test_large_and_long_layers(any_device, units, steps):
    checker("LSTM", units, any_device)[1](steps, 1)

import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.operators import assert_close, assert_equal

import tilework as tw
from tilework.backends.device import Driver

X, STATE = np.arange(8, dtype="float32").reshape(2, 4), np.ones((2, 3), "float32")
INPUTS = {"x": X, "state": STATE}


@pytest.fixture
def model(model_path, device):
    with tw.load(model_path, device=device) as opened:
        yield opened


@pytest.fixture
def reference(model_path):
    return tw.load(model_path, device="reference")


def test_specs_are_the_files(reference):
    assert list(reference.inputs.items()) == [
        ("x", tw.Spec(("batch", 4), "float32")),
        ("state", tw.Spec(("batch", 3), "float32")),
    ]
    assert list(reference.outputs) == ["scores", "next"]
    reference.inputs.clear()
    assert len(reference.inputs) == 2


def test_arrays_in_give_arrays_out(model, weights):
    outputs = model.run({"state": STATE, "x": X.astype(np.float64)})
    assert list(outputs) == ["scores", "next"]
    assert all(type(output) is np.ndarray for output in outputs.values())
    assert_close(outputs["scores"], X @ weights + STATE)
    scores, following = model(X[:1], STATE[:1])
    assert_close(scores, X[:1] @ weights + 1)
    assert_equal(following, -STATE[:1])


def test_state_stays_on_the_device(model, weights):
    states = [tw.tensor(STATE, device=model.device)]
    for _ in range(3):
        scores, state = model(X, states[-1])
        states.append(state)
    assert scores.device is model.device
    model.close()
    assert [state[0, 0].item() for state in states] == [1, -1, 1, -1]
    assert_close(model(X, STATE)[0], X @ weights + STATE)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"x": X}, "'state' is missing"),
        ({**INPUTS, "weights": X}, r"expected the inputs \['x', 'state'\].*'weights' is unknown"),
        ({**INPUTS, "x": X.T}, r"'x': expected float32 of shape \('batch', 4\).*\(4, 2\)"),
        ({**INPUTS, "x": X[0]}, "'x': expected"),
        ({**INPUTS, "x": X.astype("float16")}, "expected float32.*not float16"),
        ({**INPUTS, "x": X.astype("int32")}, "expected float32.*not int32"),
        ({**INPUTS, "x": "photo.png"}, "'x'"),
        ({**INPUTS, "x": None}, "'x'"),
        ({**INPUTS, "state": np.ones((3, 3), "float32")}, "carry"),
        (X, "dict"),
    ],
)
@pytest.mark.parametrize("method", ["run", "profile", "verify", "tune", "memory"])
def test_wrong_inputs_are_refused(reference, method, inputs, message):
    reference.run(INPUTS)
    with pytest.raises(tw.InputError, match=message):
        getattr(reference, method)(inputs)


def test_wrong_options_are_refused(reference, model_path):
    with pytest.raises(tw.InputError, match="expected 2 inputs"):
        reference(X)
    with pytest.raises(tw.InputError, match="mode"):
        reference.tune(INPUTS, mode="quick")
    with pytest.raises(tw.InputError, match="budget"):
        reference.tune(INPUTS, budget=-1)
    with pytest.raises(tw.InputError, match="precision"):
        tw.load(model_path, precision="int8")
    with pytest.raises(tw.DeviceError):
        tw.load(model_path, device="no such device")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"\n\n<!DOCTYPE html><html></html>", "web page"),
        (b"PK\x03\x04" + bytes(40), "zip"),
        (b"\x89PNG\r\n\x1a\n", "neither"),
        (b"\x08\xff\xff", None),
        (b"\xff\xff\xff\x7fTFL3", None),
    ],
)
def test_what_is_not_a_model(tmp_path, content, message):
    path = tmp_path / "model.onnx"
    path.write_bytes(content)
    for source in (path, content):
        with pytest.raises(tw.ModelError, match=message):
            tw.load(source, device="reference")


def test_the_format_comes_from_the_content(model_path, tmp_path):
    renamed = model_path.rename(tmp_path / "step.tflite")
    for source in (str(renamed), bytearray(renamed.read_bytes())):
        assert list(tw.load(source, device="reference").inputs) == ["x", "state"]
    for missing in (model_path, tmp_path):
        with pytest.raises(tw.ModelError, match=missing.name):
            tw.load(missing, device="reference")


def test_a_pickle_reopens_without_the_file(model_path, device, weights):
    model = tw.load(model_path, device=device)
    model(X, STATE)
    model_path.unlink()
    copy = pickle.loads(pickle.dumps(model))
    assert_close(copy(X, STATE)[0], X @ weights + STATE)
    assert (copy.device, copy.inputs) == (device, model.inputs)


def test_a_pickle_chooses_its_device_on_first_use(model_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_DEVICE", "reference")
    pickled = pickle.dumps(tw.load(model_path, precision="fp16"))
    monkeypatch.setenv("TILEWORK_DEVICE", "no such device")
    copy = pickle.loads(pickled)
    assert copy.precision == "fp16"
    with pytest.raises(tw.DeviceError):
        copy(X, STATE)


def test_threads_share_a_model_and_the_operators(model, weights):
    def work(number):
        rows = 1 + number % 2
        scores, _ = model(X[:rows] + number, STATE[:rows])
        assert_close(scores, (X[:rows] + number) @ weights + 1)
        assert_equal(tw.tensor(X, device=model.device) * number, X * number)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(24)))


def test_prepared_shapes_need_no_compiler(model, monkeypatch, weights):
    model.prepare({"x": (range(1, 6), 4)})
    if isinstance(model.device, Driver):
        built = model.device.compile
        monkeypatch.setattr(
            model.device,
            "compile",
            lambda sources: pytest.fail("compiled") if sources else built(sources),
        )
    for rows in range(1, 6):
        x = np.ones((rows, 4), "float32")
        assert_close(model(x, x[:, 1:])[0], x @ weights + 1)


@pytest.mark.parametrize(
    "shapes",
    [{}, {"y": (1, 4)}, {"x": (1, 5)}, {"x": (1,)}, {"x": (-1, 4)}, {"x": (3, 4), "state": (2, 3)}],
)
def test_wrong_shapes_to_prepare_are_refused(reference, shapes):
    with pytest.raises(tw.InputError):
        reference.prepare(shapes)


def test_profile_verify_tune_and_memory(model, weights, own_cache):
    steps = model.profile(INPUTS)
    assert {step.device for step in steps} == {model.device.id}
    assert {name for step in steps for name in step.layers} == {"dense", "carry", "flip"}
    assert model.verify(INPUTS).ok
    assert model.memory(INPUTS).planned >= 0
    model.tune(INPUTS, mode="rapid", budget=0.5)
    assert_close(model(X, STATE)[0], X @ weights + STATE)


def test_a_model_joins_the_plan_of_a_function(model, weights):
    net = tw.compile(lambda x: tw.argmax(model(x - 3, STATE)[0], -1), device=model.device)
    assert_equal(net(X), ((X - 3) @ weights).argmax(-1))
    layers = {name for step in net.profile({"x": X}) for name in step.layers}
    assert {"dense", "argmax_0"} <= layers
    with pytest.raises(tw.InputError, match="'x': expected"):
        net(X.T)

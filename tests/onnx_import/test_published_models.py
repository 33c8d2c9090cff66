"""Published ONNX models against ONNX Runtime, and against their known answers."""

import gzip
import re
import wave

import numpy as np
import pytest
from PIL import Image
from support.environment import open_device
from support.onnx_models import assert_close, session

import tilework as tw

slow = pytest.mark.slow

FLOAT_MODELS = [
    *("mnist_cntk", "silero_vad_op18", "ppocr_v2_cls", "super_resolution"),
    *("ultraface_rfb_320", "vittrack", "yolox_nano"),
]
QUANTIZED_MODELS = ["shufflenet_v2_qoperator", "retinaface_qdq"]
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}


def quick_first(names, count):
    return [*names[:count], *(pytest.param(name, marks=slow) for name in names[count:])]


def path_of(shared, name):
    return shared / "models" / "onnx" / f"{name}.onnx"


def photo(shared, name):
    return Image.open(shared / "models" / "inputs" / name).convert("RGB")


def planes(image, height, width):
    pixels = np.asarray(image.resize((width, height), Image.BILINEAR), np.float32)
    return pixels.transpose(2, 0, 1)[None]


def speech(shared):
    with wave.open(str(shared / "models" / "inputs" / "yes_1000ms.wav")) as sound:
        return np.frombuffer(sound.readframes(sound.getnframes()), "<i2").astype(np.float32) / 32768


def inputs_for(shared, name, model):
    if name == "silero_vad_op18":
        chunks = speech(shared)[7616:8768].reshape(2, 576)
        return {"input": chunks, "sr": np.array(16000), "state": np.zeros((2, 2, 128), np.float32)}
    image, inputs = photo(shared, "grace_hopper.bmp"), {}
    for key, spec in model.inputs.items():
        size = (48, 192) if name == "ppocr_v2_cls" else spec.shape[2:]
        pixels = planes(image, *size)[:, : spec.shape[1]]
        scale = {"yolox_nano": 1, "retinaface_qdq": 1}.get(name, 1 / 128)
        inputs[key] = (pixels if name == "yolox_nano" else pixels - 128) * np.float32(scale)
    return inputs


def check(shared, name, device, precision, tolerance):
    with tw.load(path_of(shared, name), device=device, precision=precision) as model:
        inputs = inputs_for(shared, name, model)
        want = session(path_of(shared, name)).run(None, inputs)
        assert_close(list(model.run(inputs).values()), want, tolerance)
        return [] if device == "reference" else model.profile(inputs)


@pytest.mark.parametrize("name", FLOAT_MODELS)
def test_a_float_model_means_what_onnx_runtime_computes(shared, name):
    check(shared, name, "reference", "fp32", 1e-4)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize("name", quick_first(FLOAT_MODELS, 1))
def test_a_float_model_runs_on_the_device(shared, device, name, precision):
    steps = check(shared, name, device, precision, TOLERANCES[precision])
    assert {step.device for step in steps} == {device.id}


@slow
@pytest.mark.parametrize("profile", ["gles minimum", "videocore-6", "mali-g52 opencl", "staging"])
def test_models_run_within_the_limits_of_small_gpus(shared, profile):
    check(shared, "ppocr_v2_cls", open_device(profile), "fp32", TOLERANCES["fp32"])
    check(shared, "shufflenet_v2_qoperator", open_device(profile), "fp32", 0.15)


@pytest.mark.parametrize("name", quick_first(QUANTIZED_MODELS, 1))
def test_a_quantized_model_runs_on_the_integer_kernels(shared, device, name):
    steps = check(shared, name, device, "fp32", 0.15)
    assert {step.device for step in steps} == {device.id}
    products = re.findall(
        r"\b(?:conv|depthwise|matmul)_(\w)", " ".join(step.kernel for step in steps)
    )
    assert products and set(products) <= {"i", "u"}


@pytest.mark.parametrize("backend", quick_first(["opencl", "gles"], 1))
def test_mnist_scores_as_published(shared, backend):
    def read(name, header):
        data = gzip.decompress((shared / "models" / "eval" / f"mnist_t10k-{name}.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    digits = read("images-idx3-ubyte", 16).reshape(-1, 1, 1, 28, 28).astype(np.float32) / 255
    with tw.load(path_of(shared, "mnist_cntk"), device=open_device(backend)) as model:
        guesses = [model(digit).argmax() for digit in digits]
    assert np.sum(guesses == read("labels-idx1-ubyte", 8)) == 9890


def test_silero_hears_speech_with_its_state_on_the_device(shared, device):
    samples = np.concatenate([np.zeros(64, np.float32), speech(shared)])
    state, heard = tw.tensor(np.zeros((2, 1, 128), np.float32), device=device), []
    with tw.load(path_of(shared, "silero_vad_op18"), device=device) as model:
        for start in range(0, 18 * 512, 512):
            chance, state = model(samples[None, start : start + 576], 16000, state)
            heard.append(chance.numpy().item())
    np.testing.assert_allclose(heard[14:], [0.0196, 0.8368, 0.9955, 0.9992], atol=1e-3)


def test_silero_takes_its_other_branch_for_another_rate(shared):
    path = path_of(shared, "silero_vad_op18")
    model, oracle = tw.load(path, device="reference"), session(path)
    for rate, length in ((16000, 576), (8000, 288), (16000, 576)):
        inputs = inputs_for(shared, "silero_vad_op18", model)
        inputs |= {"input": inputs["input"][:, :length], "sr": np.array(rate)}
        assert_close(list(model.run(inputs).values()), oracle.run(None, inputs), 1e-4)


@slow
def test_yolox_finds_the_known_objects(shared, device):
    person, tie, cat, cup, table = 0, 27, 15, 41, 60
    known = {
        "chelsea.png": {cat: 0.623},
        "coffee.png": {cup: 0.899, table: 0.732},
        "grace_hopper.bmp": {person: 0.939, tie: 0.836},
        "rocket.jpg": {},
    }
    with tw.load(path_of(shared, "yolox_nano"), device=device) as model:
        for name, objects in known.items():
            image = photo(shared, name)
            height, width = (int(n * 416 / max(image.size)) for n in image.size[::-1])
            canvas = np.full((1, 3, 416, 416), 114, np.float32)
            canvas[..., :height, :width] = planes(image, height, width)[:, ::-1]
            (rows,) = model(canvas)
            best = (rows[:, 4:5] * rows[:, 5:]).max(0)
            found = {kind: best[kind] for kind in np.flatnonzero(best > 0.3)}
            assert found == pytest.approx(objects, abs=1e-3), name

"""Published TFLite models against LiteRT, and against their known answers."""

from functools import cache

import numpy as np
import pytest
from ai_edge_litert.interpreter import OpResolverType
from PIL import Image
from support.tflite_oracle import assert_same, litert, relative_error, run, with_every_tensor

import tilework as tw


def slow(*names):
    return [pytest.param(name, marks=pytest.mark.slow) for name in names]


INTEGER_MODELS = [
    "anomaly_autoencoder_int8",
    "kws_dscnn_int8",
    "micro_speech_int8",
    "resnet8_cifar10_int8",
    "mobilenet_v1_025_128_uint8",
    *slow("deeplabv3_mnv2_dm05_uint8", "movenet_lightning_int8"),
]
FLOAT_MODELS = ["mobilenet_v1_025_224_f32", "blazeface_short_f16", "selfie_segmentation_f16"]
TOLERANCES = {"fp32": 1e-4, "fp16": 2e-2}


@cache
def contents(shared, name):
    return (shared / "models" / "tflite" / f"{name}.tflite").read_bytes()


def photo(shared, name, size):
    image = Image.open(shared / "models" / "inputs" / name).convert("RGB")
    return np.asarray(image.resize(size[::-1], Image.Resampling.BILINEAR))[None]


def sample(shared, model, seed=0):
    """A photo for an image, and noise for anything else."""
    rng, arrays = np.random.default_rng(seed), []
    for spec in model.inputs.values():
        shape = [size or 1 for size in spec.shape]
        if len(shape) == 4 and shape[3] == 3:
            codes = photo(shared, "grace_hopper.bmp", shape[1:3])
        else:
            codes = rng.integers(0, 256, shape, np.uint8)
        if spec.dtype.kind == "f":
            arrays.append(codes / np.float32(255))
        else:
            arrays.append((codes.astype(int) + np.iinfo(spec.dtype).min).astype(spec.dtype))
    return arrays


def test_mobilenet_v2_is_exact_before_and_after_tuning(shared, device, own_cache):
    data = contents(shared, "mobilenet_v2_int8")
    model = tw.load(data, device=device)
    answers = {
        "chelsea.png": (286, 200),
        "coffee.png": (968, 217),
        "rocket.jpg": (658, 146),
        "grace_hopper.bmp": (653, 186),
    }
    for name, answer in answers.items():
        image = photo(shared, name, (224, 224))
        scores, (want,) = model(image), litert(data, [image])
        np.testing.assert_array_equal(scores, want)
        assert (scores.argmax(), scores.max()) == answer
    inputs = dict.fromkeys(model.inputs, image)
    assert {step.device for step in model.profile(inputs)} == {device.id}
    assert model.tune(inputs, mode="rapid", budget=2).kernels > 0
    np.testing.assert_array_equal(model(image), want)


@pytest.mark.parametrize("name", ["micro_speech_int8", *slow("mobilenet_v2_int8")])
def test_a_longer_search_changes_no_code(shared, device, name, own_cache):
    data = contents(shared, name)
    model = tw.load(data, device=device)
    inputs = sample(shared, model)
    tuning = model.tune(dict(zip(model.inputs, inputs, strict=True)), mode="rapid", budget=60)
    assert tuning.candidates > 0
    assert_same(run(model, inputs), litert(data, inputs), 0)


@pytest.mark.parametrize("name", INTEGER_MODELS)
def test_integer_models_are_exact(shared, device, name):
    data = contents(shared, name)
    model = tw.load(data, device=device)
    inputs = sample(shared, model)
    assert_same(run(model, inputs), litert(data, inputs), 0)
    steps = model.profile(dict(zip(model.inputs, inputs, strict=True)))
    assert {step.device for step in steps} == {device.id}


@pytest.mark.parametrize(
    "name",
    [
        "mobilenet_v1_025_128_uint8",
        "movenet_lightning_int8",
        *slow("deeplabv3_mnv2_dm05_uint8", "mobilenet_v2_int8"),
    ],
)
def test_every_layer_is_exact(shared, name):
    data = with_every_tensor(contents(shared, name))
    model = tw.load(data, device="reference")
    inputs = sample(shared, model)
    assert_same(run(model, inputs), litert(data, inputs), 0)


@pytest.mark.parametrize("name", ["kws_dscnn_int8", "anomaly_autoencoder_int8"])
def test_the_batch_may_change(shared, name):
    data = contents(shared, name)
    model = tw.load(data, device="reference")
    batch = np.concatenate([sample(shared, model, seed)[0] for seed in range(3)])
    np.testing.assert_array_equal(model(batch), litert(data, [batch])[0])


def check_float_model(shared, device, name, precision):
    data = contents(shared, name)
    model = tw.load(data, device=device, precision=precision)
    inputs = sample(shared, model)
    # Only the default resolver runs the selfie model's custom operator.
    resolver = OpResolverType.AUTO if "selfie" in name else OpResolverType.BUILTIN_REF
    assert_same(run(model, inputs), litert(data, inputs, resolver), TOLERANCES[precision])
    return model.profile(dict(zip(model.inputs, inputs, strict=True)))


@pytest.mark.parametrize("name", [*FLOAT_MODELS[:2], *slow(*FLOAT_MODELS[2:])])
def test_float_models_match(shared, device, name):
    assert {step.device for step in check_float_model(shared, device, name, "fp32")} == {device.id}


@pytest.mark.parametrize("name", FLOAT_MODELS[1:])
def test_float16_weights_match_on_the_reference(shared, name):
    check_float_model(shared, "reference", name, "fp32")


@pytest.mark.parametrize("name", [FLOAT_MODELS[0], *slow(*FLOAT_MODELS[1:])])
def test_float_models_match_in_halves(shared, device, name):
    check_float_model(shared, device, name, "fp16")


@pytest.mark.slow
def test_a_narrow_mobilenet_matches_on_noise_in_halves(shared, device):
    data = contents(shared, "mobilenet_v1_025_224_f32")
    model = tw.load(data, device=device, precision="fp16")
    for image in np.random.default_rng(0).uniform(-1, 1, (8, 1, 224, 224, 3)).astype("float32"):
        assert_same(run(model, [image]), litert(data, [image]), TOLERANCES["fp16"])


@pytest.mark.parametrize("precision", ["fp32", *slow("fp16")])
@pytest.mark.parametrize("name", ["dtln_1_hybrid", "kws_dscnn_hybrid"])
def test_dynamic_range_models_match_in_the_median(shared, device, name, precision):
    data = contents(shared, name)
    model = tw.load(data, device=device, precision=precision)
    samples = [sample(shared, model, seed) for seed in range(20)]
    errors = [list(map(relative_error, run(model, x), litert(data, x))) for x in samples]
    assert np.median(errors, axis=0).max() <= 0.03


def check_detections(shared, device, name, label, score):
    data, image = contents(shared, "ssd_mobilenet_v1_uint8"), photo(shared, name, (300, 300))
    model = tw.load(data, device=device)
    got, want = model(image), litert(data, [image])
    np.testing.assert_array_equal(got[1], want[1])
    for ours, theirs in zip(got, want, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-5, strict=True)
    labels = (shared / "models" / "labels" / "coco_labels.txt").read_text().splitlines()
    assert labels[int(got[1][0, 0])].split()[-1] == label
    assert got[2][0, 0] == pytest.approx(score, abs=1e-3)
    return model.profile(dict.fromkeys(model.inputs, image))


@pytest.mark.parametrize("answer", [("chelsea.png", "cat", 0.6328), ("coffee.png", "cup", 0.7852)])
def test_ssd_finds_the_known_objects(shared, answer):
    check_detections(shared, "reference", *answer)


def test_ssd_only_chooses_its_boxes_on_the_host(shared, device):
    steps = check_detections(shared, device, "grace_hopper.bmp", "person", 0.7109)
    assert [step.kernel for step in steps if step.device == "host"] == ["detection"]

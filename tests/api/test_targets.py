"""With no device, a model gets the very sources that a device of those capabilities compiles."""

import numpy as np
import pytest
from support.onnx_models import parsed

import tilework as tw
from tilework.api.samples import sample_inputs
from tilework.api.targets import default_kernels
from tilework.backends import targets
from tilework.core.cache import Cache
from tilework.runtime import executor

GRAPHS = {
    "questions": """g (float[40, 8] x, float[8, 8] w) => (float[N, 8] y)
        <int64[1] one = {1}, int64 first = {0}, int64 few = {20}, float level = {9}> {
        features = MatMul (x, w)
        logits = MatMul (features, w)
        scores = ReduceMax <keepdims = 0> (logits, one)
        passed = Greater (scores, level)
        found = NonZero (passed)
        rows = Gather (found, first)
        count = Size (rows)
        are_few = Less (count, few)
        y = If (are_few) <
            then_branch = a () => (float[N, 8] t) { t = Gather (features, rows) },
            else_branch = b () => (float[N, 8] e) { e = Gather (logits, rows) }>
    }""",
    "growing loop": """g (float[3, 4] x) => (float[M, 4] y, float[N, 1, 4] z) <int64 n = {12}> {
        y, z = Loop (n, "", x) <body = b (int64 i, bool c, float[K, 4] past)
            => (bool d, float[J, 4] all, float[1, 4] row) {
            d = Identity (c)
            axes = Constant <value_ints = [0]> ()
            mean = ReduceMean (past, axes)
            row = Cos (mean)
            all = Concat <axis = 0> (past, row)
        }>
    }""",
    "tokens": """g (int64[batch, length] ids, float[9, 16] table, float[16, 16] w)
        => (float[B, L, 16] y) {
        rows = Gather (table, ids)
        mixed = MatMul (rows, w)
        weights = Softmax (mixed)
        y = MatMul (weights, w)
    }""",
}


def serialized(name):
    return parsed(GRAPHS[name]).SerializeToString()


@pytest.fixture
def compare(device, sources, monkeypatch):
    own = targets.Target(device.capabilities, device.dialect)
    monkeypatch.setattr(targets, "target", lambda *_: own)
    executor._copier.cache_clear()

    def check(source, precision="fp32"):
        planned = default_kernels(source, "this device", precision=precision)
        assert planned and not sources
        with tw.load(source, device=device, precision=precision) as model:
            inputs = sample_inputs(model.inputs)
            model.run(inputs)
            assert sorted(planned.values()) == sorted(set(sources))
            steps = [row.kernel for row in model.profile(inputs) if row.device != "host"]
        for kernel in "+".join(steps).split("+"):
            assert not kernel or any(name.startswith(kernel) for name in planned)

    return check


@pytest.mark.parametrize(
    ("name", "precision"), [*((name, "fp32") for name in GRAPHS), ("tokens", "fp16")]
)
def test_the_sources_are_those_that_a_device_compiles(compare, name, precision):
    compare(serialized(name), precision)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["onnx/silero_vad_op18.onnx", "tflite/ssd_mobilenet_v1_uint8.tflite"]
)
def test_so_are_those_of_published_models(compare, shared, name):
    compare(shared / "models" / name)


@pytest.mark.slow
def test_every_published_model_has_kernels(shared):
    paths = [*shared.glob("models/onnx/*"), *shared.glob("models/tflite/*")]
    for number, path in enumerate(sorted(paths)):
        target = targets.TARGETS[number % len(targets.TARGETS)]
        assert default_kernels(path, target, precision=("fp32", "fp16")[number % 2])


@pytest.mark.parametrize(
    ("backend", "mark"),
    [("gles", "#version 310 es"), ("vulkan", "#version 450"), ("opencl", "__kernel")],
)
def test_every_target_in_every_dialect(backend, mark):
    for target in targets.TARGETS:
        texts = default_kernels(serialized("tokens"), target, backend).values()
        assert texts and all(mark in text for text in texts)


def test_an_input_is_a_shape_or_an_array():
    def kernels(**inputs):
        return default_kernels(serialized("tokens"), "mali-g610", inputs=inputs)

    assert kernels(ids=(1, 1)) == kernels(ids=np.zeros((1, 1), np.int64)) != kernels()
    with pytest.raises(tw.InputError, match="tokens"):
        kernels(tokens=(1, 1))


def test_no_device_s_tuned_choices_are_asked_for(monkeypatch):
    identities = set()
    monkeypatch.setattr(Cache, "choice", lambda _, identity, key: identities.add(identity))
    assert default_kernels(serialized("tokens"), "mali-g610")
    assert identities <= {""}

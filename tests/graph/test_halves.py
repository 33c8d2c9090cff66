"""What `precision="fp16"` narrows, and what it must leave in float32."""

import numpy as np
import pytest
from onnx import helper
from support.onnx_models import model_of, run
from support.steps import attention, weights, window
from support.tflite_oracle import relative_error

import tilework as tw
from tilework.core.capabilities import Capabilities
from tilework.core.spec import Form
from tilework.graph import build as g
from tilework.graph import magnitudes
from tilework.graph.build.activation import elu, gelu, hard_swish, silu, softplus
from tilework.graph.build.quantized import quantize
from tilework.graph.evaluate import evaluate
from tilework.graph.fused import Fused, widens_halves
from tilework.graph.graph import Graph
from tilework.graph.passes import lower
from tilework.graph.value import placeholder
from tilework.importers.onnx.operators.normalization import local_response_normalization
from tilework.runtime.executor import Executor

NOISE = np.random.default_rng(0).normal(size=(8, 64)).astype("float32")
ANGLES = np.outer(np.arange(64), np.arange(32)) * 2 * np.pi / 64
BANDS = np.repeat(np.eye(8, dtype="float32"), 4, 0)
MIXER = np.linalg.qr(np.random.default_rng(1).normal(size=(64, 64)))[0].astype("float32")


def lowered(function, shape):
    x = placeholder(Form(shape, np.dtype("float32")))
    graph = Graph((x,), (function(x),))
    return graph, lower(graph, Capabilities(), "fp16").graph


def narrowed(function, shape):
    """Whether each large intermediate is in halves; and the sizes of the narrow weights."""
    steps = [x for x in lowered(function, shape)[1].nodes() if isinstance(x.op, Fused)]
    widened = (x.inputs[0] for step in steps for x in step.op.nodes if widens_halves(x))
    tensors = [x.dtype == "float16" for x in steps[:-1] if x.size >= 64]
    return tensors, [x.size for x in widened if x.is_constant]


def dense(x, scale=1.0):
    return g.matmul(x, g.constant(MIXER * np.float32(scale)))


def stored(x):
    """A product reads only memory, so `x` must pass between two steps."""
    return g.matmul(x, g.constant(np.eye(x.shape[-1], dtype="float32")))


def power_spectrum(x):
    real, imaginary = (g.matmul(x, g.constant(f(ANGLES), "float32")) for f in (np.cos, np.sin))
    return real * real + imaginary * imaginary


def log(x):
    return g.elementwise("log", x)


def exp(x):
    return g.elementwise("exp", x)


def local_response(x):
    image = g.channels_first(g.reshape(dense(x), (1, 4, 8, 16)))
    return local_response_normalization(image, size=5)


# Each function, and the size of its input.
BEYOND_HALVES = {
    "loud mel spectrum": (lambda x: log(g.matmul(power_spectrum(x), g.constant(BANDS))), 3e3),
    "quiet mel spectrum": (lambda x: log(g.matmul(power_spectrum(x), g.constant(BANDS))), 1e-6),
    "no logarithm": (lambda x: g.matmul(power_spectrum(x), g.constant(BANDS)), 3e3),
    "local response": (local_response, 300),
    "exponentials": (lambda x: stored(exp(dense(x))), 6),
    "fourth powers": (lambda x: stored(g.power(dense(x), 4.0)), 20),
    "reciprocals": (lambda x: stored(1 / dense(x)), 1e-6),
    "inverse roots": (lambda x: g.power(stored(g.elementwise("abs", dense(x))), -0.5), 1e-8),
    "log of a softmax": (lambda x: log(stored(g.softmax(g.relu(dense(x))))), 8),
    "phases": (lambda x: g.elementwise("sin", stored(dense(x))), 1e3),
    "coordinates": (lambda x: g.elementwise("fmod", stored(dense(x)), 1.0), 300),
    "durations": (lambda x: g.elementwise("ceil", exp(dense(g.relu(dense(x)))) * 9), 1),
    "a large input": (lambda x: dense(g.relu(x), 1e-3), 1e6),
    "a large factor": (lambda x: dense(g.relu(dense(x) * 5e4)), 1),
    "large weights": (lambda x: dense(g.relu(dense(x, 1e5))), 1),
    "a tiny factor": (lambda x: g.standardize(stored(dense(x) * 1e-8), -1, 0.0), 1),
    "tiny weights": (lambda x: g.standardize(stored(dense(x, 1e-8)), -1, 0.0), 1),
    "wide integers": (lambda x: stored(g.convert(g.convert(x, "int32"), "float32") * 0.5), 1e6),
}


@pytest.mark.parametrize("name", BEYOND_HALVES)
def test_what_halves_cannot_hold(device, name):
    function, size = BEYOND_HALVES[name]
    graph, _ = lowered(function, NOISE.shape)
    (want,) = evaluate(graph.outputs, {graph.inputs[0]: NOISE * size})
    executor = Executor(lambda given: {"y": function(given["x"])}, device, "fp16")
    assert relative_error(executor.run({"x": NOISE * size})["y"], want) < 2e-3


@pytest.mark.parametrize("low", [-np.inf, -1e30])
def test_a_mask_needs_no_data_to_stay_wide(low):
    def masked(x):
        return dense(g.softmax(stored(g.where(x < 0, low, dense(x))) + 1))

    assert narrowed(masked, NOISE.shape)[0][0] is False


@pytest.mark.parametrize(
    "shrunk",
    [
        lambda x: g.relu(dense(x)) * 1e-9,
        lambda x: g.relu(dense(x, 1e-8)),
        lambda x: g.relu(x) / 1e7,
    ],
)
def test_a_tiny_factor_needs_no_data_to_stay_wide(shrunk):
    assert narrowed(lambda x: dense(shrunk(x)), NOISE.shape)[0] == [False]


def test_a_padded_pool_is_no_mask():
    def network(x):
        x = g.max_pool(g.conv(x, weights((8, 1, 1, 8)), window(1)), window(3, padding=1))
        return g.conv(x, weights((8, 1, 1, 8)), window(1))

    assert narrowed(network, (1, 6, 6, 8))[0] == [True, True]


@pytest.mark.parametrize("frames", [1, 8])
def test_a_quiet_band_beside_a_loud_one(device, frames):
    """Rounding the signal or the transform's weights would leak the tone into every band."""
    time = np.arange(128)
    basis = np.cos(np.outer(time, time + 0.5) * np.pi / 64).astype("float32")[:, :64]
    basis = np.linalg.qr(basis)[0]
    signal = np.tile(1e4 * basis[:, 3] + basis.sum(1), (frames, 1))

    def log_spectrum(x):
        spectrum = (x * 0.5) @ basis
        return tw.log(spectrum * spectrum)

    got = tw.compile(log_spectrum, device=device, precision="fp16")(signal)
    assert relative_error(got, np.log((signal.astype(float) / 2 @ basis) ** 2)) < 2e-2


def rms_norm(x):
    return x * g.power(g.mean(x * x, -1, keepdims=True) + 1e-6, -0.5)


def moments_norm(x):
    mean = g.mean(x, -1, keepdims=True)
    return (x - mean) / g.elementwise("sqrt", g.mean(x * x, -1, keepdims=True) - mean * mean)


def self_attention(x):
    heads = g.transpose(g.reshape(x, (1, 8, 2, 32)), (0, 2, 1, 3))
    return g.reshape(attention(heads, heads, heads), x.shape)


LAYERS = {
    **{f.__name__: f for f in (g.relu, silu, gelu, elu, softplus, hard_swish, g.softmax)},
    **{f.__name__: f for f in (rms_norm, moments_norm, self_attention)},
    "tanh gelu": lambda x: gelu(x, approximate=True),
    "layer norm": lambda x: g.standardize(x, -1, 1e-5),
    "gate": lambda x: x * silu(x + 1),
}


@pytest.mark.parametrize("name", LAYERS)
def test_ordinary_layers_stay_in_halves(name):
    tensors, sizes = narrowed(lambda x: dense(LAYERS[name](dense(x) + 1) + 1, 0.5), NOISE.shape)
    assert set(tensors) == {True} and sizes == [MIXER.size] * 2


def test_a_logarithm_reaches_back_only_to_the_last_activation():
    def network(x):
        return log(dense(silu(dense(g.relu(dense(x, 0.25)), 0.5))))

    assert narrowed(network, NOISE.shape) == ([True, False], [MIXER.size] * 2)


@pytest.mark.parametrize(
    ("gain", "expected"), [(1, ([True] * 4, [64] * 3)), (30, ([False] * 2 + [True] * 2, []))]
)
def test_depthwise_filters_and_what_they_magnify(gain, expected):
    def network(x):
        for size, groups, scale in ((1, 1, 1), (1, 1, 2), (3, 8, gain), (1, 1, 3)):
            filters = weights((8, size, size, 8 // groups)) * (scale / 4)
            x = g.relu(g.conv(x, filters, window(size), groups))
        return g.max_pool(x, window(2))

    assert narrowed(network, (1, 6, 6, 8)) == expected


def test_a_new_shape_does_not_read_the_weights_again(monkeypatch):
    reads = []
    monkeypatch.setattr(magnitudes, "known", lambda x: reads.append(x.size) or g.known(x))
    for rows in (3, 4, 5):
        lowered(lambda x: g.matmul(x, weights((64, 77)) * 0.123), (rows, 64))
    assert reads.count(64 * 77) == 1


@pytest.mark.parametrize(("stretch", "expected"), [(8, [True, True]), (64, [False, True])])
def test_what_a_vocoder_stretches(stretch, expected):
    def network(x):
        for filters, length in ((8, 8), (8 * stretch, 8 * stretch), (2, 8 * stretch)):
            x = g.relu(g.conv(x, weights((filters, 1, 1, 8)), window(1)))
            x = g.reshape(x, (1, 1, length, -1))
        return x

    assert narrowed(network, (1, 1, 8, 8))[0] == expected


@pytest.mark.parametrize("rows", [1, 100])
def test_rounding_changes_no_shape(device, rows):
    """As halves, the two sums would be equal."""
    inputs = {"x": np.float32([[1, 1e-4], *[[1, 0]] * rows])}
    nodes = [
        helper.make_node("MatMul", ["x", "ones"], ["sums"]),
        helper.make_node("MatMul", ["sums", "ones"], ["totals"]),
        helper.make_node("Greater", ["totals", "two"], ["above"]),
        helper.make_node("NonZero", ["above"], ["y"]),
    ]
    constants = {"ones": np.ones((2, 2), "float32"), "two": np.array(2, "float32")}
    (found,) = run(model_of(nodes, inputs, ["y"], constants), inputs, device, "fp16")
    np.testing.assert_array_equal(found, [[0, 0], [0, 1]])


def test_verify_allows_for_narrowed_weights(device):
    model = tw.compile(lambda x: x @ MIXER, device=device, precision="fp16")
    assert model.verify({"x": NOISE}).ok


@pytest.mark.parametrize("is_measured", [False, True])
def test_what_leads_to_dynamic_quantization(is_measured):
    def network(x):
        y = g.relu(dense(g.relu(dense(g.relu(dense(x))))))
        scale = g.reduce("max", y, None) / 255 if is_measured else 0.1
        return quantize(y, scale, 0, np.dtype("uint8"))

    assert any(narrowed(network, (8, 64))[0]) != is_measured

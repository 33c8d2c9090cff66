"""Small files with every kind of plan, and starting them as a new process would."""

from contextlib import contextmanager
from unittest import mock

import numpy as np
from onnx import numpy_helper, parser

import tilework as tw
from tilework.core import templates
from tilework.importers import ModelFile

RNG = np.random.default_rng(0)
W = RNG.normal(0, 0.2, (8, 600)).astype("float32")
ROWS = RNG.normal(size=(40, 8)).astype("float32")


def onnx_model(text, **weights):
    model = parser.parse_model('<ir_version: 10, opset_import: ["": 21]>' + text)
    model.graph.initializer.extend(numpy_helper.from_array(x, key) for key, x in weights.items())
    return model


def dense(weights=W):
    text = """g (float[N, 8] x) => (float[N, 600] y) {
        product = MatMul (x, w)
        y = Tanh (product)
    }"""
    return onnx_model(text, w=weights)


def check_dense(model, rows, weights=W, tolerance=1e-5):
    got = model(ROWS[:rows])
    np.testing.assert_allclose(got, np.tanh(ROWS[:rows] @ weights), atol=tolerance)
    return got


@contextmanager
def no_tracing():
    """Inside it, parsing a file or rendering a kernel fails."""
    with (
        mock.patch.object(ModelFile, "blueprint", side_effect=AssertionError("it is parsed")),
        mock.patch.object(templates.Vocabulary, "_define", side_effect=AssertionError("rendered")),
    ):
        yield


def bits(results):
    results = results if isinstance(results, tuple) else (results,)
    return [(x.dtype, x.shape, x.tobytes()) for x in map(np.asarray, results)]


def assert_starts_warm(source, calls, device, **options):
    """Makes the calls on a new model, and then on one that may not trace. Gives the results."""
    cold = tw.load(source, device=device, **options)
    results = [cold(*inputs) for inputs in calls]
    with no_tracing():
        warm = tw.load(source, device=device, **options)
        assert (warm.inputs, warm.outputs) == (cold.inputs, cold.outputs)
        assert [bits(warm(*inputs)) for inputs in calls] == list(map(bits, results))
    assert cold.stats().plans > 0 == warm.stats().plans == warm.stats().compiles
    return results

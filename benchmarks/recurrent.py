"""An LSTM of 128 units: its first call over 2,000 steps, and lengths that it has never seen."""

import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnxruntime
from harness import check, empty_cache, faster
from onnx import TensorProto, helper, numpy_helper
from varying import MANY_SIZES, memory_growth, shuffled

import tilework as tw

UNITS, FEATURES, STEPS = 128, 64, 2000
_WARM_UPS, _LENGTHS = 3, 30


def first_call(options):
    """Each start is a new process, and the first of them fills the cache."""
    with empty_cache() as folder:
        path = Path(folder) / "lstm.onnx"
        path.write_bytes(_lstm())
        command = [sys.executable, __file__, path, options.device.id]
        starts = [subprocess.check_output(command).split() for _ in range(4)]
    loading, first, second = np.median(np.array(starts[1:], float), axis=0)
    case = f"LSTM, first call over {STEPS} steps"
    yield faster(case, first, "its second call", second, 0.5, **{"loading before it": loading})


def new_lengths(options):
    data, totals = _lstm(), np.zeros(3)
    oracle = onnxruntime.InferenceSession(data)
    lengths = np.random.default_rng(0).permutation(np.arange(10, STEPS))[: _WARM_UPS + _LENGTHS]
    with empty_cache(), tw.load(data, device=options.device) as model:
        for length in lengths[:_WARM_UPS]:
            model(_sequence(length))
        for x in map(_sequence, lengths[_WARM_UPS:]):
            (new, got), (seen, _) = _timed(model, x), _timed(model, x)
            theirs, (want,) = _timed(oracle.run, None, {"x": x})
            check(got, want, 1e-4)
            totals += new, seen, theirs
    new, seen, theirs = totals.tolist()
    yield faster(f"LSTM, {_LENGTHS} new lengths", new, "seen before", seen, 0.8, onnxruntime=theirs)


def memory(options):
    lengths = shuffled(range(10, STEPS), MANY_SIZES)
    first, feeds = (
        ({"x": _sequence(n)} for n in x) for x in ([*lengths[:_WARM_UPS], STEPS], lengths)
    )
    yield memory_growth("LSTM", _lstm(), first, feeds, options.device)


def _lstm():
    rng = np.random.default_rng(0)
    shapes = {"w": (1, 4 * UNITS, FEATURES), "r": (1, 4 * UNITS, UNITS), "b": (1, 8 * UNITS)}
    graph = helper.make_graph(
        [helper.make_node("LSTM", ["x", *shapes], ["y"], hidden_size=UNITS)],
        "lstm",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["steps", 1, FEATURES])],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, ["steps", 1, 1, UNITS])],
        [
            numpy_helper.from_array(rng.normal(0, UNITS**-0.5, shape).astype(np.float32), name)
            for name, shape in shapes.items()
        ],
    )
    opsets = [helper.make_opsetid("", 21)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString()


def _sequence(length):
    return np.random.default_rng(length).normal(size=(length, 1, FEATURES)).astype(np.float32)


def _timed(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def _start(path, device):
    (loading, model), x = _timed(lambda: tw.load(path, device=device)), _sequence(STEPS)
    (first, got), (second, _) = _timed(model, x), _timed(model, x)
    check(got, onnxruntime.InferenceSession(path).run(None, {"x": x})[0], 1e-4)
    print(loading, first, second)


if __name__ == "__main__":
    _start(*sys.argv[1:])

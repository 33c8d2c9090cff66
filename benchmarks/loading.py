"""What loading a file costs: a warm start's time, the host's memory, and the device's."""

import compileall
import json
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import tilework as tw

_STARTS, _WARM_SECONDS, _MOST_WEIGHTS = 5, 0.2, 1.15


def warm_start(options):
    """`tw.load` and the first call, in a new process that has opened its device."""
    from harness import faster

    figures = _starts(options.device)
    # The limit is for a GPU. A CPU driver packs, loads and runs on the same few cores.
    target = 1.0 if options.device.kind == "gpu" else None
    extra = {"loading alone": figures["load"], "a second call": figures["second"]}
    seconds = figures["load"] + figures["first"]
    yield faster("ResNet-50, a warm start", seconds, "the limit", _WARM_SECONDS, target, **extra)


def host_memory(options):
    """The peak of the memory that Python and NumPy hold. A CPU driver's buffers are not in it."""
    from harness import Row

    figures = _starts(options.device, "heap")
    twice = 2 * figures["file"] / 1e6
    for case in ("cold", "warm"):
        peak, extra = figures[case]["heap"] / 1e6, {"the process grew by": figures[case]["grown"]}
        name = f"ResNet-50, the heap's peak in a {case} start"
        yield Row(name, "MB", peak, "two copies of the file", twice, twice / peak, 1.0, extra)


def device_weights(options):
    """After calls of many sizes, with the answer of each checked."""
    import networks
    import onnx
    import onnxruntime
    from cpu import _minilm, _tokens
    from harness import Row, check, empty_cache

    lengths = [(1, 128), (1, 7), (8, 33), (1, 1), (3, 500), (32, 16)]
    for name, data, calls in (
        (
            "ResNet-50",
            networks.resnet50().SerializeToString(),
            [[networks.images(batch)] for batch in (1, 2, 8, 1)],
        ),
        ("MiniLM", Path(_minilm()).read_bytes(), [_tokens(*sizes) for sizes in lengths]),
    ):
        if options.only not in name:
            continue
        oracle, most = onnxruntime.InferenceSession(data), 0
        with empty_cache(), tw.load(data, device=options.device) as model:
            for arrays in calls:
                inputs = dict(zip(model.inputs, arrays, strict=True))
                check(model(*arrays), oracle.run(None, inputs)[0], 1e-3)
                most = max(most, model.memory(inputs).weights / 1e6)
        tensors = onnx.ModelProto.FromString(data).graph.initializer
        stored = sum(onnx.numpy_helper.to_array(x).nbytes for x in tensors) / 1e6
        case, target = f"{name}, weights after {len(calls)} calls", 1 / _MOST_WEIGHTS
        yield Row(case, "MB", most, "in the file", stored, stored / most, target)


def _starts(device, measure="time"):
    import networks
    import onnxruntime
    from harness import check, empty_cache

    # As pip does when it installs.
    compileall.compile_dir(Path(tw.__file__).parent, quiet=2)
    with empty_cache() as folder:
        path, x = Path(folder, "resnet50.onnx"), networks.images(1)
        path.write_bytes(networks.resnet50().SerializeToString())
        np.save(path.with_suffix(".npy"), x)
        command = [sys.executable, __file__, path, device.id, measure]
        count = 1 + (_STARTS if measure == "time" else 1)
        cold, *warm = (json.loads(subprocess.check_output(command)) for _ in range(count))
        check(cold["scores"], onnxruntime.InferenceSession(path).run(None, {"input": x})[0], 1e-3)
        assert all(start["scores"] == cold["scores"] and not start["plans"] for start in warm)
        middle = sorted(warm, key=lambda start: start["load"] + start["first"])[len(warm) // 2]
        return middle | {"cold": cold, "warm": middle, "file": path.stat().st_size}


def _start(path, device, measure):
    import tracemalloc

    x, load = np.load(Path(path).with_suffix(".npy")), tw.load
    tw.tensor(0.0, device=device).numpy()
    before = _megabytes("VmRSS:")
    if measure == "heap":
        tracemalloc.start()
    marks = [time.perf_counter()]
    model = load(path, device=device)
    marks.append(time.perf_counter())
    for _ in range(2):
        scores = model(x)
        marks.append(time.perf_counter())
    figures = dict(zip(("load", "first", "second"), np.diff(marks).tolist(), strict=True))
    figures |= {"heap": tracemalloc.get_traced_memory()[1], "grown": _megabytes("VmHWM:") - before}
    print(json.dumps(figures | {"plans": model.stats().plans, "scores": scores.tolist()}))


def _megabytes(field):
    words = Path("/proc/self/status").read_text().split()
    return int(words[words.index(field) + 1]) * 1024 / 1e6 if field in words else 0


if __name__ == "__main__":
    _start(*sys.argv[1:])

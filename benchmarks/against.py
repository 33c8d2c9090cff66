"""Times whole models, untuned, beside another checkout of Tilework. The two take turns."""

import argparse
import itertools
import os
import pickle
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import networks
import numpy as np
from harness import check, median_seconds
from onnx import helper, numpy_helper

_TURNS = 9
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.1}
_PUBLISHED = {
    "tflite/mobilenet_v2_int8.tflite": ((1, 224, 224, 3), "uint8"),
    "onnx/yolox_nano.onnx": ((1, 3, 416, 416), "float32"),
    "onnx/super_resolution.onnx": ((1, 1, 224, 224), "float32"),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the other checkout's src folder")
    parser.add_argument("--devices", nargs="+", default=["opencl"])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16"])
    parser.add_argument("--batches", nargs="+", type=int, default=[1, 32])
    parser.add_argument("--models", type=Path, default=Path("../shared/models"))
    parser.add_argument("--only", default="", help="run the cases whose names hold this text")
    parser.add_argument("--seconds", type=float, default=0.1, help="of each turn")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        sources = Path(__file__).parents[1] / "src", options.source
        workers = [_start(source, f"{folder}/{i}") for i, source in enumerate(sources)]
        for device, (case, *job) in itertools.product(options.devices, _cases(options, folder)):
            if options.only not in case:
                continue
            for worker in workers:
                _send(worker, (device, *job))
            check(*(pickle.load(worker.stdout) for worker in workers), _TOLERANCES[job[1]])
            turns = [[_timed(x, options.seconds) for x in workers] for _ in range(_TURNS)]
            ours, theirs = 1e3 * np.median(turns, axis=0)
            ratio = statistics.median(other / own for own, other in turns)
            print(f"{device}: {case}: {ours:.4g} ms, {theirs:.4g}, ratio {ratio:.3f}", flush=True)
        for worker in workers:
            worker.communicate()


def _cases(options, folder):
    rng = np.random.default_rng(0)
    for name, build in (networks.NETWORKS | {"Encoder": networks.encoder}).items():
        path = Path(folder, f"{name}.onnx")
        path.write_bytes(build().SerializeToString())
        for precision, batch in itertools.product(options.precisions, options.batches):
            shape = (batch, 128, 384) if name == "Encoder" else (batch, 3, 224, 224)
            x = rng.standard_normal(shape, np.float32)
            yield f"{name} {precision}, batch {batch}", path, precision, x
    # The host's own time bounds these.
    for name, (inputs, layers) in {"2 small layers": (1, 2), "420 small layers": (60, 7)}.items():
        path = Path(folder, f"{name}.onnx")
        path.write_bytes(_small_layers(inputs, layers).SerializeToString())
        yield name, path, "fp32", list(rng.standard_normal((inputs, 20, 8), np.float32))
    for name, (shape, dtype) in _PUBLISHED.items():
        yield name, options.models / name, "fp32", rng.integers(0, 256, shape).astype(dtype)


def _small_layers(inputs, layers):
    """One chain. Each input joins it, and gives an output after so many layers."""
    rng, nodes, weights, last = np.random.default_rng(0), [], [], "x0"
    for i, j in itertools.product(range(inputs), range(layers)):
        if i and not j:
            nodes.append(helper.make_node("Add", [f"x{i}", last], [last := f"sum{i}"]))
        weights.append(numpy_helper.from_array(rng.random((8, 8), np.float32) - 0.5, f"w{i}_{j}"))
        nodes.append(helper.make_node("MatMul", [last, f"w{i}_{j}"], [f"product{i}_{j}"]))
        nodes.append(helper.make_node("Tanh", [f"product{i}_{j}"], [last := f"y{i}_{j}"]))
    edges = (
        [helper.make_tensor_value_info(x.format(i), 1, ["rows", 8]) for i in range(inputs)]
        for x in ("x{}", f"y{{}}_{layers - 1}")
    )
    graph = helper.make_graph(nodes, "small layers", *edges, weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])


def _start(source, cache):
    paths = os.pathsep.join([str(source), os.environ.get("PYTHONPATH", "")])
    settings = os.environ | {"PYTHONPATH": paths, "TILEWORK_CACHE_DIR": cache}
    command = [sys.executable, __file__, "--serve"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=settings)


def _send(worker, message):
    pickle.dump(message, worker.stdin)
    worker.stdin.flush()


def _timed(worker, seconds):
    _send(worker, seconds)
    return pickle.load(worker.stdout)


def _serve():
    import tilework as tw

    # Drivers print to standard output, so the replies get a descriptor of their own.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    while sys.stdin.buffer.peek(1):
        match pickle.load(sys.stdin.buffer):
            case (device, path, precision, x):
                model = tw.load(path, device=device, precision=precision)
                x = x if isinstance(x, list) else [x]
                reply = model(*x)
            case seconds:
                reply = median_seconds(lambda model=model, x=x: model(*x), at_least=seconds)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    _serve() if sys.argv[1:] == ["--serve"] else main()

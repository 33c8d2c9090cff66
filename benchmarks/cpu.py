"""A CPU's OpenCL driver, beside NumPy, ONNX Runtime and LiteRT on all the same cores."""

import itertools
import os
from functools import partial

import networks
import numpy as np
import onnxruntime
from harness import (
    Row,
    check,
    faster,
    median_seconds,
    model_beside_peers,
    operator_times,
)
from shapes import REDUCTION_TYPES, reduction_shapes

import tilework as tw

BUDGET = 90
_BYTES = 64 << 20
_TOLERANCES = {"float32": 1e-5, "float16": 2e-3}


def reductions(options):
    rng = np.random.default_rng(0)
    for dtype in map(np.dtype, REDUCTION_TYPES):
        size = _BYTES // dtype.itemsize
        floats = dtype.kind == "f"
        flat = rng.normal(2**14 / size, 1, size) if floats else rng.integers(0, 256, size)
        shapes = reduction_shapes(size, 4096).items()
        for kind, (label, (shape, axis)) in itertools.product(("sum", "argmax"), shapes):
            if options.only in (case := f"{kind} {dtype}, {label}"):
                yield _reduction(
                    case, kind, flat.astype(dtype).reshape(shape), axis, options.device
                )


def models(options):
    image = np.random.default_rng(0).random((1, 3, 416, 416), np.float32)
    for case, source, x, target in (
        ("ResNet-50", networks.resnet50().SerializeToString(), networks.images(1), 0.5),
        ("yolox_nano", options.models / "onnx/yolox_nano.onnx", 255 * image, 0.8),
        (
            "super_resolution",
            options.models / "onnx/super_resolution.onnx",
            image[:, :1, :224, :224].copy(),
            0.8,
        ),
    ):
        if options.only in case:
            yield _beside_onnx_runtime(case, source, [x], options.device, target)
    if options.only in "mobilenet_v2_int8":
        yield _beside_litert(options.models / "tflite/mobilenet_v2_int8.tflite", options.device)


def minilm(options):
    for batch in (1, 32):
        case, inputs = f"MiniLM, batch {batch}", _tokens(batch, 128)
        yield _beside_onnx_runtime(case, _minilm(), inputs, options.device, 1 / 1.5)


def memory(options):
    """The ratio is the largest set of tensors alive at once, over the memory planned for them."""
    for (name, build), batch in itertools.product(networks.NETWORKS.items(), (1, 32)):
        network = build()
        with tw.load(network.SerializeToString(), device=options.device) as model:
            model(networks.images(2))
            use = model.memory({"input": networks.images(batch)})
        stored = sum(len(tensor.raw_data) for tensor in network.graph.initializer)
        planned, alive = use.planned / 1e6, use.largest_live_set / 1e6
        extra = {"weights on the device": use.weights / 1e6, "weights in the file": stored / 1e6}
        yield Row(
            f"{name}, batch {batch}",
            "MB",
            planned,
            "largest live set",
            alive,
            alive / planned,
            0.8,
            extra,
        )


def _minilm():
    from huggingface_hub import hf_hub_download

    return hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")


def _tokens(batch, length):
    ids = np.random.default_rng(0).integers(1000, 20000, (batch, length))
    return [ids, np.ones_like(ids), np.zeros_like(ids)]


def _reduction(case, kind, x, axis, device):
    operator, peer = getattr(tw, kind), getattr(np, kind)
    tolerance = _TOLERANCES.get(x.dtype.name, 0) if kind == "sum" else 0
    want = peer(x, axis) if kind == "argmax" else x.sum(axis, np.float64 if tolerance else np.int64)
    operands = [tw.tensor(x, device=device)]
    untuned, tuned, scratch = operator_times(
        lambda x: operator(x, axis), operands, want, tolerance, seconds=0.2
    )
    scratch /= x.nbytes
    assert scratch < 0.02, f"the scratch memory is {scratch:.1%} of the input"
    theirs = median_seconds(lambda: peer(x, axis), at_least=0)
    row = faster(case, tuned, "NumPy", theirs, 1.0, untuned=untuned)
    return row._replace(extra=row.extra | {"scratch, % of input": 100 * scratch})


def _beside_onnx_runtime(case, source, arrays, device, target):
    settings = onnxruntime.SessionOptions()
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(source, settings, providers=["CPUExecutionProvider"])
    feeds = {given.name: x for given, x in zip(session.get_inputs(), arrays, strict=True)}
    peer = partial(session.run, None, feeds)
    untuned, tuned, theirs = _times(source, arrays, peer()[0], 1e-4, peer, device)
    return faster(case, tuned, "ONNX Runtime", theirs, target, untuned=untuned)


def _beside_litert(path, device):
    from ai_edge_litert.interpreter import Interpreter, OpResolverType

    photo = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)

    def opened(resolver):
        peer = Interpreter(
            str(path), experimental_op_resolver_type=resolver, num_threads=os.cpu_count()
        )
        peer.allocate_tensors()

        def run():
            peer.set_tensor(peer.get_input_details()[0]["index"], photo)
            peer.invoke()
            return peer.get_tensor(peer.get_output_details()[0]["index"])

        return run

    want, xnnpack = opened(OpResolverType.BUILTIN_REF)(), opened(OpResolverType.AUTO)
    check(xnnpack(), want, 0.25)
    untuned, tuned, theirs = _times(path, [photo], want, 0, xnnpack, device)
    return faster(path.stem, tuned, "LiteRT with XNNPACK", theirs, 0.5, untuned=untuned)


def _times(source, arrays, want, tolerance, peer, device):
    load = partial(tw.load, source, device=device)
    return model_beside_peers(load, arrays, want, tolerance, peer, budget=BUDGET, seconds=3)

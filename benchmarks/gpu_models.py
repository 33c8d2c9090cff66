"""Whole models on an NVIDIA GPU, from a host array to a host array, beside PyTorch."""

import compileall
import itertools
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import networks
import numpy as np
import torch_peer
from harness import Row, check, empty_cache, faster, model_beside_peers

import tilework as tw

_times = partial(model_beside_peers, seconds=0.6)
_BUDGET = 30
_PEER = "PyTorch, CUDA graph"
_TOLERANCES = {"fp32": 1e-3, "fp16": 0.1}
_FIRST_RESULT = """
import sys, time, numpy, tilework as tw
tw.devices()
start = time.perf_counter()
tw.load(sys.argv[1], device=sys.argv[2])(numpy.zeros((1, 3, 224, 224), "float32"))
print(time.perf_counter() - start)
"""


def fp32(options):
    yield from _networks(options, "fp32")


def fp16(options):
    yield from _networks(options, "fp16")


def int8(options):
    """The published quantized MobileNetV2, beside the float network. Its bits must not change."""
    path, image = options.models / "tflite/mobilenet_v2_int8.tflite", networks.images(1)
    peer, _ = torch_peer.as_cuda_graph(
        torch_peer.convolutional(networks.mobilenet_v2(), "fp32"), image
    )
    photo = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
    want = tw.load(path, device="reference")(photo)
    load = partial(tw.load, path, device=options.device)
    untuned, tuned, theirs = _times(
        load, [photo], want, 0, partial(peer, image), budget=_BUDGET * options.effort
    )
    case, target = "MobileNetV2 int8, batch 1", 2.0 if options.device.backend == "vulkan" else 0.7
    yield faster(case, tuned, f"{_PEER}, fp32", theirs, target, untuned=untuned)


def encoder(options):
    network = networks.encoder()
    for batch in (1, 32):
        tokens = np.random.default_rng(0).standard_normal((batch, 128, 384), np.float32)
        peers = torch_peer.as_cuda_graph(torch_peer.encoder(network), tokens)
        yield _beside(f"Encoder fp32, batch {batch}", network, tokens, peers, options, "fp32", 0.8)


def startup(options):
    """From `tw.load` to the first result, in a new process whose devices are listed."""
    # As pip does when it installs.
    compileall.compile_dir(Path(tw.__file__).parent, quiet=2)
    with empty_cache() as folder:
        path = Path(folder, "resnet50.onnx")
        path.write_bytes(networks.resnet50().SerializeToString())
        command = [sys.executable, "-c", _FIRST_RESULT, path, options.device.id]
        settings = os.environ | {"CUDA_CACHE_PATH": f"{folder}/driver"}
        taken = float(subprocess.check_output(command, env=settings))
    yield Row("ResNet-50, first result, empty caches", "s", taken, "limit", 5, 5 / taken, 1.0)


def _networks(options, precision):
    for (name, build), batch in itertools.product(networks.NETWORKS.items(), (1, 32)):
        case = f"{name} {precision}, batch {batch}"
        if options.only in case:
            network, images = build(), networks.images(batch)
            peers = torch_peer.as_cuda_graph(torch_peer.convolutional(network, precision), images)
            level = batch == 32 or (name, precision) == ("ResNet-50", "fp32")
            targets = {"gles": 0.5, "vulkan": 1.3 if batch == 1 else 1.0}
            target = targets.get(options.device.backend, 1.0 if level else 0.8)
            yield _beside(case, network, images, peers, options, precision, target)


def _beside(case, network, x, peers, options, precision, target):
    load = partial(tw.load, network.SerializeToString(), device=options.device, precision=precision)
    want, calls = peers[0](x), [partial(peer, x) for peer in peers]
    check(peers[1](x), want, _TOLERANCES[precision])
    times = _times(load, [x], want, _TOLERANCES[precision], *calls, budget=_BUDGET * options.effort)
    untuned, tuned, theirs, pinned = times
    extra = {"untuned": untuned, "peer, pinned": pinned}
    return faster(case, tuned, _PEER, theirs, target, **extra)

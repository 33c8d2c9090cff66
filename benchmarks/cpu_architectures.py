"""Today's architectures on a CPU's OpenCL driver, beside ONNX Runtime with its optimisations."""

import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import platformdirs
from harness import check, faster, in_turns, untuned_and_tuned

import tilework as tw

_TARGET = 0.8
#: Each case's function in `exports.py`, the tolerance of its outputs, and its seconds of tuning.
_NETWORKS = {
    "U-Net, 64x64": ("unet", 1e-4, 90),
    "ViT-B/16, float16": ("vit_float16", 2e-2, 90),
    "DINOv2-small, QDQ": ("dinov2_qdq", 0.15, 90),
    "RT-DETR-R18, 640x640": ("rt_detr", 1e-4, 50),
}


def on_cpu(options):
    for case, (network, *limits) in _NETWORKS.items():
        if options.only in case:
            yield _beside_onnx_runtime(case, _exported(network), *limits, options.device)


def _exported(network):
    """Only the first run needs PyTorch."""
    path = (
        platformdirs.user_cache_path("tilework-benchmarks", ensure_exists=True) / f"{network}.onnx"
    )
    if not path.exists():
        unfinished, script = path.with_suffix(".part"), Path(__file__).with_name("exports.py")
        subprocess.run([sys.executable, script, network, unfinished], check=True)
        unfinished.rename(path)
    return path


def _beside_onnx_runtime(case, path, tolerance, budget, device):
    settings, rng = onnxruntime.SessionOptions(), np.random.default_rng(0)
    settings.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, settings, providers=["CPUExecutionProvider"])
    load = partial(tw.load, path, device=device)
    with load() as model:
        feeds = {x: rng.standard_normal(y.shape).astype(y.dtype) for x, y in model.inputs.items()}
    peer = partial(session.run, None, feeds)
    with untuned_and_tuned(load, list(feeds.values()), budget=budget) as models:
        for model in models:
            for got, want in zip(model.run(feeds).values(), peer(), strict=True):
                # Queries whose scores are almost tied may change places.
                settled = partial(np.sort, axis=1) if path.stem == "rt_detr" else np.asarray
                check(settled(got), settled(want), tolerance)
        untuned, tuned, theirs = in_turns([*(partial(x.run, feeds) for x in models), peer], 3)
    return faster(case, tuned, "ONNX Runtime", theirs, _TARGET, untuned=untuned)

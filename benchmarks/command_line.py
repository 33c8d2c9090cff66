"""The `tilework` executable: how soon it answers, and how fast it gets through a folder."""

import json
import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from harness import Row, empty_cache, faster, median_seconds
from PIL import Image

import tilework as tw

EXECUTABLE = Path(sys.executable).with_name("tilework")
PHOTOS, FEW, PHOTO_SIZE, SIDE = 1000, 100, (2048, 1536), 224
_HELP_SECONDS = 0.3


def command_line(options):
    if options.only in (case := "tilework --help"):
        seconds = median_seconds(lambda: subprocess.check_output([EXECUTABLE, "--help"]))
        yield faster(case, seconds, "the limit", _HELP_SECONDS, 1.0)
    if options.only in "a folder of photos":
        with empty_cache(), tempfile.TemporaryDirectory() as folder:
            yield from _folder(options, Path(folder))


def _folder(options, folder):
    model = options.models / "tflite/mobilenet_v2_int8.tflite"
    with Image.open(options.models / "inputs/coffee.png") as photo:
        photo.convert("RGB").resize(PHOTO_SIZE).save(folder / "0.jpg", quality=90)
    paths = [folder / f"{number}.jpg" for number in range(PHOTOS)]
    for path in paths[1:]:
        path.hardlink_to(paths[0])

    start = time.perf_counter()
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        *_, pixels = threads.map(_decode, paths)
    decoding = (time.perf_counter() - start) / PHOTOS
    with tw.load(model, device=options.device) as network:
        running = median_seconds(lambda: network(pixels), calls=20, at_least=3)
    # A CPU driver and the decoder share the same cores.
    best = 1 / (decoding + running if options.device.kind == "cpu" else max(decoding, running))

    _run(model, paths[:2], options.device)  # Leaves no kernel to compile.
    _, small_peak = _run(model, paths[:FEW], options.device)
    rate, peak = _run(model, [folder], options.device)
    alone = {"decoding alone": 1 / decoding, "model alone": 1 / running}
    peer = "decoding and the model"
    yield Row("a folder of photos", "photos/s", rate, peer, best, rate / best, 0.8, alone)
    case, peer = f"peak memory for {PHOTOS} photos", f"{FEW} photos"
    yield Row(case, "MB", peak, peer, small_peak, small_peak / peak, 0.95)


def _decode(path):
    with Image.open(path) as image:
        image.draft("RGB", (2 * SIDE, 2 * SIDE))
        return np.asarray(image.resize((SIDE, SIDE), Image.Resampling.BILINEAR))[None]


def _run(model, inputs, device):
    """Photos a second from the first result to the last, and the process's peak memory in MB."""
    command = [EXECUTABLE, "run", model, *inputs, "--json", "--device", device.id]
    stamps, peak = [], 0
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        for line in process.stdout:
            stamps.append(time.perf_counter())
            assert json.loads(line)["top"][0]["label"] == "espresso"
            if len(stamps) % 20 == 0:
                peak = max(peak, _peak_megabytes(process.pid))
    assert process.returncode == 0
    return (len(stamps) - 1) / (stamps[-1] - stamps[0]), peak


def _peak_megabytes(pid):
    """A child's `ru_maxrss` would start from its parent's. 0 for a process that has just ended."""
    words = Path(f"/proc/{pid}/status").read_text().split()
    return int(words[words.index("VmHWM:") + 1]) * 1024 / 1e6 if "VmHWM:" in words else 0

"""Classifies a photo, and prints the best labels, the device and the time.

With --model, other options go to `tilework run`, such as --mean 0 --std 255.
"""

import argparse
import statistics
import subprocess
import sys
import timeit
from importlib.resources import files

import numpy as np
from PIL import Image
from resnet50 import load_labels, load_resnet50, pixels_of

import tilework as tw

RUNS = 10


def with_resnet50(photo):
    with Image.open(photo) as image:
        pixels = pixels_of(image)
    print("Fetching ResNet-50's weights (100 MB, once) and building kernels...", file=sys.stderr)
    model, labels = load_resnet50(), load_labels()
    (probabilities,) = model(pixels)
    print(photo)
    for index in np.argsort(-probabilities)[:5]:
        print(f"  {probabilities[index]:8.4f}  {index:4}  {labels[index]}")
    seconds = statistics.median(timeit.repeat(lambda: model(pixels), number=1, repeat=RUNS))
    print(f"device  {model.device.id} ({model.device.name})")
    print(f"median  {seconds * 1e3:.1f} ms over {RUNS} runs, untuned")


def with_file(model, photo, more):
    """The command line knows how to feed a photo to any model."""
    for command in (["run", *more], ["bench", f"--runs={RUNS}"]):
        if status := subprocess.call([sys.executable, "-m", "tilework", *command, model, photo]):
            sys.exit(status)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="an ONNX or TFLite file (default: ResNet-50)")
    parser.add_argument("--photo", default=str(files("skimage") / "data" / "coffee.png"))
    options, more = parser.parse_known_args()
    if more and not options.model:
        parser.error(f"{more[0]} needs --model")
    try:
        if options.model:
            with_file(options.model, options.photo, more)
        else:
            with_resnet50(options.photo)
    except (tw.Error, OSError) as error:
        sys.exit(f"error: {error}")

"""Prints the three best labels for each photo in a folder.

MODEL takes RGB bytes as `[1, height, width, 3]` and gives class scores, as quantized TFLite
classifiers do.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import tilework as tw

SUFFIXES = {".jpg", ".jpeg", ".png", ".bmp", ".webp"}


def photos_in(folder):
    return sorted(path for path in Path(folder).iterdir() if path.suffix.lower() in SUFFIXES)


def read_photo(path):
    with Image.open(path) as image:
        return np.asarray(ImageOps.exif_transpose(image).convert("RGB"))


def check_labels(labels, classes):
    if len(labels) != classes:
        sys.exit(f"error: there are {len(labels)} labels, but the model has {classes} classes")


def classifier(model):
    """Resizing, the network and `top_k` as one plan, which takes a frame of any size."""
    (spec,) = model.inputs.values()

    def classify(frame):
        scores = model(tw.resize(frame[None], spec.shape[1:3], antialias=True))[0]
        return tw.top_k(tw.dequantize(scores) if scores.quant else scores, 3)

    return tw.compile(classify, device=model.device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "labels", "folder"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    labels = options.labels.read_text("utf-8-sig").rstrip().splitlines()
    model = tw.load(options.model)
    (scores,) = model.outputs.values()
    check_labels(labels, scores.shape[-1])
    classify = classifier(model)
    for path in photos_in(options.folder):
        best = zip(*classify(read_photo(path)), strict=True)
        print(f"{path.name}:", "; ".join(f"{labels[index]} {score:.2f}" for score, index in best))

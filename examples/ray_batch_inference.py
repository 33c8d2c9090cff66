"""Classifies a folder of photos with Ray Data: a pool of actors, with one model in each.

Needs `pip install "tilework[ray]"`. MODEL takes RGB bytes as `[1, height, width, 3]`.
"""

import argparse
import io
from pathlib import Path

import numpy as np
import ray
from classify_folder import photos_in
from PIL import Image, ImageOps

import tilework as tw


class Classify:
    """Ray pickles the model to each actor, where it opens on that machine's best device."""

    def __init__(self, model):
        self.model = model
        (spec,) = model.inputs.values()
        self.size = spec.shape[2], spec.shape[1]

    def __call__(self, batch):
        best = [self.model(self.pixels(photo)).argmax() for photo in batch["bytes"]]
        return {"path": batch["path"], "class": np.array(best)}

    def pixels(self, content):
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(content))).convert("RGB")
        return np.asarray(upright.resize(self.size, Image.Resampling.BILINEAR))[None]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("folder")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--address", help="a cluster to join (default: start one on this machine)")
    options = parser.parse_args()
    # An idle actor holds its CPU, so reading gets one of its own.
    local = {"address": "local", "num_cpus": options.workers + 1, "include_dashboard": False}
    ray.init(**({"address": options.address} if options.address else local))
    paths = [str(path.absolute()) for path in photos_in(options.folder)]
    results = ray.data.read_binary_files(paths, include_paths=True).map_batches(
        Classify,
        fn_constructor_args=[tw.load(options.model)],
        compute=ray.data.ActorPoolStrategy(size=options.workers),
        batch_size=32,
    )
    for row in results.iter_rows():
        print(f"{Path(row['path']).name}: class {row['class']}")

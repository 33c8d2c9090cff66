"""Finds objects in a video with YOLOX, decoding the next frames while the device works.

MODEL is a YOLOX export such as yolox_nano.onnx. Each line is a frame's number, and for each object
its class, its score and its box in pixels.
"""

import argparse
import os
import sys
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cv2
import numpy as np
from detect_objects import detector

import tilework as tw

READ_AHEAD = 2
# Each of FFmpeg's threads holds a frame back, and by default there is one for each core.
CODEC_THREADS = min(4, os.cpu_count() or 1)


def frames_of(path):
    video = cv2.VideoCapture(str(path), cv2.CAP_ANY, [cv2.CAP_PROP_N_THREADS, CODEC_THREADS])
    if not video.isOpened():
        sys.exit(f"error: {path} cannot be read as a video")
    count, promised = 0, video.get(cv2.CAP_PROP_FRAME_COUNT)
    try:
        # A thread decodes ahead, while this one submits frames and uses the results.
        with ThreadPoolExecutor(1) as decoder:
            reads = deque(decoder.submit(video.read) for _ in range(READ_AHEAD))
            while (read := reads.popleft().result())[0]:
                # To make the array itself, OpenCV would wait for the GIL a second time.
                reads.append(decoder.submit(video.read, np.empty_like(read[1])))
                count += 1
                yield read[1]
    finally:
        video.release()
    # OpenCV reports damage as it does the end. Some containers' counts are only estimates.
    if count < 0.9 * promised:
        sys.exit(f"error: {path} cannot be decoded beyond frame {count} of {promised:.0f}")


def stream(model, frames):
    """Each frame's results, in order. Only a few frames wait, so memory stays constant."""
    # They even out a GPU's short calls. On a CPU, more would only crowd the caches.
    waiting, most = deque(), 1 if model.device.kind == "cpu" else 3
    for frame in frames:
        # Each frame is a new array, which nothing changes.
        waiting.append(model.submit({"frame": frame}, copy=False))
        if len(waiting) > most:
            yield waiting.popleft().result()
    while waiting:
        yield waiting.popleft().result()


def print_objects(model, video):
    number = 0
    for number, found in enumerate(stream(model, frames_of(video))):
        if not number:
            start = time.perf_counter()  # The first frame compiles the kernels.
        boxes, scores, classes = found.values()
        # On the host, so that it does not wait behind the frames that are on the device.
        on_host = tw.tensor(boxes, device="reference")
        kept = tw.nms(on_host, scores, iou=0.45, score=0.3, limit=50, classes=classes).numpy()
        objects = (f"{classes[n]} {scores[n]:.2f} {[*map(round, boxes[n])]}" for n in kept)
        print(f"{number}:", "; ".join(objects))
    if number:
        print(f"{number / (time.perf_counter() - start):.1f} frames a second", file=sys.stderr)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "video"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--device")
    options = parser.parse_args()
    try:
        print_objects(detector(tw.load(options.model, device=options.device)), options.video)
    except (tw.Error, OSError) as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)

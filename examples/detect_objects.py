"""Finds objects with YOLOX, prints them, and saves the photo with their boxes drawn.

MODEL is a YOLOX export such as yolox_nano.onnx, and LABELS names COCO's classes, one on each line.
"""

import argparse
import sys
from pathlib import Path

import numpy as np
from classify_folder import check_labels, read_photo
from PIL import Image, ImageDraw

import tilework as tw

STRIDES = (8, 16, 32)
CANDIDATES, GREY = 200, 114


def anchors(width, height):
    """For each row of the network's output: its cell's x and y, and the cell's size."""
    cells = [(x, y, s) for s in STRIDES for y in range(height // s) for x in range(width // s)]
    return np.split(np.array(cells, "float32"), [2], axis=1)


def detector(model):
    """One plan from a raw RGB frame to its best boxes, as x0, y0, x1, y1 in the frame's pixels."""
    spec, *others = model.inputs.values()
    side = spec.shape[-1]
    if others or len(model.outputs) > 1 or spec.shape[1:] != (3, side, side):
        raise tw.ModelError("a YOLOX export has one input of (1, 3, side, side), and one output")
    cells, strides = anchors(side, side)

    def candidates(frame):
        scale = side / max(frame.shape[:2])
        height, width = (max(int(size * scale), 1) for size in frame.shape[:2])
        small = tw.resize(frame[None], (height, width), antialias=True)
        margins = (0, 0), (0, side - height), (0, side - width), (0, 0)
        square = tw.pad(small, margins, constant_values=GREY)
        # YOLOX was trained on BGR.
        rows = model(square[..., ::-1].transpose(0, 3, 1, 2).astype("float32"))[0]
        if rows.ndim != 2 or len(rows) != len(cells):
            raise tw.ModelError(f"a YOLOX export gives {len(cells)} rows, not {rows.shape}")

        centres, halves = (rows[:, :2] + cells) * strides, tw.exp(rows[:, 2:4]) * strides / 2
        boxes = tw.concatenate([centres - halves, centres + halves], 1) / scale
        scores, best = tw.top_k(rows[:, 4] * tw.max(rows[:, 5:], 1), CANDIDATES)
        corner = np.float32(2 * frame.shape[1::-1])
        return tw.clip(boxes[best], 0, corner), scores, tw.argmax(rows[:, 5:], 1)[best]

    return tw.compile(candidates, device=model.device)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "labels", "photo", "output"):
        parser.add_argument(name, type=Path)
    options = parser.parse_args()
    if options.output.exists():
        sys.exit(f"error: {options.output} exists; give another name")
    # Some lists of COCO's classes have placeholders for the numbers that it never used.
    lines = options.labels.read_text("utf-8-sig").splitlines()
    labels = [name for name in lines if name not in ("n/a", "???", "")]
    model = tw.load(options.model)
    (rows,) = model.outputs.values()
    check_labels(labels, rows.shape[-1] - 5)
    frame = read_photo(options.photo)
    boxes, scores, classes = detector(model)(frame)
    image = Image.fromarray(frame)
    pen = ImageDraw.Draw(image)
    for kept in tw.nms(boxes, scores, iou=0.45, score=0.3, limit=50, classes=classes).numpy():
        box, caption = boxes[kept].round().tolist(), f"{labels[classes[kept]]} {scores[kept]:.2f}"
        pen.rectangle(box, outline="yellow", width=3)
        pen.text((max(box[0], 0) + 6, max(box[1], 0) + 4), caption, "yellow", font_size=16)
        print(caption, box)
    image.save(options.output)

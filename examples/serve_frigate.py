"""Serves detections to Frigate, over the protocol of its `zmq` detector.

Frigate sends its own model, which stays in memory under its name: restart this server after
changing that file. The protocol has no passwords, so the default endpoint is a local socket.
Mount its folder into Frigate's container, and give Frigate the same socket as `endpoint`.

The boxes are those of Frigate's own detectors, and a few more: it gives corners to an NMS that
expects sizes, and so drops some boxes that barely overlap.
"""

import argparse
import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import numpy as np
import zmq
from detect_objects import STRIDES, anchors

import tilework as tw

ENDPOINT = "ipc://tilework-detector.sock"
ROWS, SCORE, IOU = 20, 0.4, 0.4
# Frigate gives up for good on a model that takes 30 s, and restarts after a frame that takes 10 s.
MODEL_SECONDS, FRAME_SECONDS = 20, 1
REPLY_BYTES, LARGEST_MESSAGE = ROWS * 6 * 4, 1 << 30
#: The widths and heights that Frigate assumes for the boxes of each of a YOLO's heads.
PRIORS = (12, 16, 19, 36, 40, 28), (36, 75, 76, 55, 72, 146), (142, 110, 192, 243, 459, 401)


def best_of(centres, sizes, by_class):
    corners = np.hstack([centres - sizes / 2, centres + sizes / 2])
    return corners, by_class.max(1), by_class.argmax(1)


def ssd(outputs, size):
    boxes, classes, scores, count = outputs
    found = slice(int(count.item()))
    return boxes[0, found][:, [1, 0, 3, 2]] * np.tile(size, 2), scores[0, found], classes[0, found]


def yolox(outputs, size):
    ((rows,),), (cells, strides) = outputs, anchors(*size)
    centres, sizes = (rows[:, :2] + cells) * strides, np.exp(rows[:, 2:4]) * strides
    return best_of(centres, sizes, rows[:, 4:5] * rows[:, 5:])


def head_rows(head, stride, priors):
    """An older YOLO has an output for each stride, with three boxes in each cell."""
    cells = head.reshape(3, -1, *head.shape[2:]).transpose(2, 3, 0, 1)
    corners = np.dstack(np.indices(head.shape[2:])[::-1])[:, :, None]
    centres = (2 * cells[..., :2] - 0.5 + corners) * stride
    sizes = (2 * cells[..., 2:4]) ** 2 * np.reshape(priors, (3, 2))
    return np.concatenate([centres, sizes, cells[..., 4:]], -1).reshape(-1, cells.shape[-1])


def yologeneric(outputs, size):
    if len(outputs) != 1:
        rows = np.vstack([head_rows(*x) for x in zip(outputs, STRIDES, PRIORS, strict=False)])
        return best_of(rows[:, :2], rows[:, 2:4], rows[:, 4:5] * rows[:, 5:])
    table = outputs[0][0]
    rows = table.T if len(table) < table.shape[1] else table
    return best_of(rows[:, :2], rows[:, 2:4], rows[:, 4:])


def yolonas(outputs, size):
    rows = outputs[0][outputs[0][:, 6] >= 0]
    return rows[:, 1:5], rows[:, 5], rows[:, 6]


def dfine(outputs, size):
    (classes,), (boxes,), (scores,) = outputs
    return boxes, scores, classes


def rfdetr(outputs, size):
    (boxes,), (logits,) = outputs
    powers = np.exp(logits - logits.max(1, keepdims=True))
    by_class = powers[:, 1:] / powers.sum(1, keepdims=True)
    return best_of(boxes[:, :2] * size, boxes[:, 2:] * size, by_class)


#: From the outputs and (width, height) to x0, y0, x1, y1 in pixels, scores and classes.
DECODERS = {f.__name__: f for f in (ssd, yolox, yologeneric, yolonas, dfine, rfdetr)}
#: These have an NMS of their own.
FINAL = ("ssd", "yolonas")


class Detector:
    def __init__(self):
        self.name = self.model = self.first_run = self.first_of = None
        self.compiler = ThreadPoolExecutor(1)

    def answer(self, frames):
        """The reply to a request. Frigate takes one that it cannot read for an empty result."""
        try:
            header = json.loads(frames[0])
            if header.get("model_request"):
                is_held = self.model is not None and header["model_name"] == self.name
                reply = {"model_available": is_held, "model_loaded": is_held}
            elif len(frames) != 2:
                raise ValueError(f"expected a header and its data, not {len(frames)} frames")
            elif header.get("model_data"):
                self.load(header["model_name"], frames[1])
                reply = {"model_saved": True, "model_loaded": True}
            else:
                return self.detect(header, frames[1]).tobytes()
        except Exception as error:  # No request may end the server.
            reply = {"error": f"{type(error).__name__}: {error}"[:500]}
            print(json.dumps(reply), file=sys.stderr, flush=True)
        text = json.dumps(reply).encode()
        return text + b" " * (len(text) == REPLY_BYTES)  # That many bytes would pass for boxes.

    def load(self, name, data):
        model = tw.load(data)
        spec = next(iter(model.inputs.values()))
        if all(isinstance(size, int) for size in spec.shape[1:]):
            image = np.zeros((1, *spec.shape[1:]), spec.dtype)
            if self.is_compiled(model, image, MODEL_SECONDS):
                self.first_run.result()  # Raises if the model cannot run.
        if self.model is not None:
            self.compiler.submit(self.model.close)
        self.name, self.model = name, model

    def is_compiled(self, model, image, seconds):
        """A first run may take longer than Frigate waits, so it goes on in another thread."""
        if self.first_of != (model, image.shape):
            self.first_of = model, image.shape
            self.first_run = self.compiler.submit(run, model, image)
        return bool(wait([self.first_run], seconds).done)

    def detect(self, header, data):
        if self.model is None:
            # After a restart here, Frigate sends its model again only if a reply comes too late.
            time.sleep(FRAME_SECONDS)
            raise ValueError("no model has been sent")
        if header["model_type"] not in DECODERS:
            raise ValueError(f"model_type must be one of {list(DECODERS)}")
        image = np.frombuffer(data, header["dtype"]).reshape(header["shape"])
        if not self.is_compiled(self.model, image, FRAME_SECONDS):
            raise TimeoutError("the model's kernels are still compiling")
        outputs, size = run(self.model, image)
        boxes, scores, classes = DECODERS[header["model_type"]](outputs, size)
        on_host = tw.tensor(boxes, device="reference")
        # As in Frigate, all classes compete, so that a car is not also a truck.
        iou = np.inf if header["model_type"] in FINAL else IOU
        kept = tw.nms(on_host, scores, iou=iou, score=SCORE, limit=ROWS).numpy()
        corners = np.clip(boxes[kept] / np.tile(size, 2), 0, 1)[:, [1, 0, 3, 2]]
        rows = np.zeros((ROWS, 6), "float32")
        rows[: len(kept)] = np.column_stack([classes[kept], scores[kept], corners])
        return rows


def run(model, image):
    """The outputs as real numbers, and the image's width and height."""
    if image.ndim != 4 or len(image) != 1:
        raise ValueError(f"expected one image, not the shape {image.shape}")
    height, width = image.shape[2:] if image.shape[1] == 3 else image.shape[1:3]
    # D-FINE's second input is the size to scale its boxes to.
    arrays = dict(zip(model.inputs, [image, np.int64([[width, height]])], strict=False))
    outputs = [
        tw.dequantize(tw.tensor(x, device="reference", quant=spec.quant)).numpy()
        if spec.quant
        else x
        for x, spec in zip(model.run(arrays).values(), model.outputs.values(), strict=True)
    ]
    return outputs, (width, height)


def serve(endpoint):
    path = Path(endpoint.removeprefix("ipc://"))
    # ZeroMQ would delete whatever is there.
    if endpoint.startswith("ipc://") and path.exists() and not path.is_socket():
        sys.exit(f"error: {path} exists, and is no socket")
    detector = Detector()
    with zmq.Context() as context, context.socket(zmq.REP) as socket:
        socket.maxmsgsize, socket.linger = LARGEST_MESSAGE, 0
        try:
            socket.bind(endpoint)
        except zmq.ZMQError as error:
            sys.exit(f"error: {error}")
        print(f"listening on {endpoint}", flush=True)
        while True:
            socket.send(detector.answer(socket.recv_multipart()))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--endpoint", default=ENDPOINT, help="default: %(default)s")
    with suppress(KeyboardInterrupt):
        serve(parser.parse_args().endpoint)

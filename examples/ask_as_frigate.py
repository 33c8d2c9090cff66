"""Tries serve_frigate.py as Frigate would: sends it a model and a photo, and prints the boxes."""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import zmq
from classify_folder import read_photo
from PIL import Image
from serve_frigate import DECODERS, ENDPOINT, REPLY_BYTES

WAIT_MS = 30_000


def ask(socket, header, *data):
    socket.send_multipart([json.dumps(header).encode(), *data])
    try:
        reply = socket.recv()
    except zmq.Again:
        sys.exit("error: the server does not answer")
    if len(reply) == REPLY_BYTES:
        return np.frombuffer(reply, "float32").reshape(-1, 6)
    record = json.loads(reply)
    if record.get("error", "").startswith("TimeoutError"):
        return None  # The server is still compiling.
    if "error" in record:
        sys.exit(f"error: {record['error']!r}")
    return record


def tensor_of(options):
    photo = Image.fromarray(read_photo(options.photo))
    pixels = np.asarray(photo.resize((options.size,) * 2, Image.Resampling.BILINEAR))[None]
    pixels = pixels[..., ::-1] if options.bgr else pixels
    pixels = pixels.transpose(0, 3, 1, 2) if options.nchw else pixels
    if options.dtype == "int":
        return pixels
    return pixels.astype("float32") / (255 if options.dtype == "float" else 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("photo", type=Path)
    parser.add_argument("--type", choices=DECODERS, default="ssd")
    parser.add_argument("--size", type=int, default=320, help="the side of the model's input")
    parser.add_argument("--dtype", choices=["int", "float", "float_denorm"], default="int")
    parser.add_argument("--nchw", action="store_true")
    parser.add_argument("--bgr", action="store_true")
    parser.add_argument("--endpoint", default=ENDPOINT, help="default: %(default)s")
    options = parser.parse_args()
    tensor, named = tensor_of(options), {"model_name": options.model.name}
    with zmq.Context() as context, context.socket(zmq.REQ) as socket:
        socket.rcvtimeo, socket.linger = WAIT_MS, 0
        socket.connect(options.endpoint)
        if not ask(socket, {"model_request": True, **named})["model_loaded"]:
            ask(socket, {"model_data": True, **named}, options.model.read_bytes())
        header = {"shape": tensor.shape, "dtype": tensor.dtype.name, "model_type": options.type}
        while (rows := ask(socket, header, tensor.tobytes())) is None:
            print("waiting for the kernels to compile", file=sys.stderr)
        for number, score, *box in rows.tolist():
            if score:
                print(f"class {number:.0f} {score:.4f}", [round(side, 3) for side in box])

"""Running the `tilework` executable and the examples as a user does, and tiny models for them."""

import io
import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema
from PIL import Image

from support import tflite_models as tfl

ROOT = Path(__file__).resolve().parents[2]
EXECUTABLE = Path(sys.executable).with_name("tilework")
COLOURS = ["red", "green", "blue"]


class Outcome(NamedTuple):
    out: str
    err: str

    @property
    def records(self):
        return [json.loads(line) for line in self.out.splitlines()]


def execute(*command, status=0, cwd=None, **variables):
    done = subprocess.run(
        list(map(str, command)),
        env=os.environ | {name: str(value) for name, value in variables.items()},
        cwd=cwd,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return Outcome(done.stdout, done.stderr)


def tilework(*arguments, **options):
    """On the reference device, which starts at once, unless `--device` names another."""
    return execute(EXECUTABLE, *arguments, **{"TILEWORK_DEVICE": "reference"} | options)


def refusal(*arguments, status=1, **options):
    """The one line that a mistake gets."""
    out, err = tilework(*arguments, status=status, **options)
    assert not out
    (line,) = err.splitlines()
    assert line.startswith("error: ")
    return line


def mirror(shape, dtype="uint8", scale=None, zero=0):
    """A model whose output, "seen", is its input."""
    x = tfl.given(np.zeros(shape, dtype), scale, zero, name="image")
    seen = tfl.result(dtype, scale, zero, shape=shape, name="seen")
    return tfl.chain(tfl.Op("RESHAPE", [x, list(shape)], [seen]))


def colour_classifier():
    """A model whose three scores are the mean levels of its 8x8 input, from 0 to 1."""
    x = tfl.given(np.zeros((1, 8, 8, 3), "uint8"), 1 / 255, name="image")
    real, scores = tfl.result(name="real"), tfl.result(shape=(1, 3), name="scores")
    mean = tfl.Op("MEAN", [real, [1, 2]], [scores], tfl.options("Reducer"))
    return tfl.chain(tfl.Op("DEQUANTIZE", [x], [real]), mean)


def saved(path, graph, metadata=None, files=None):
    """Writes a TFLite file, with a metadata buffer and packed files if they are given."""
    model = tfl.unpacked(graph)
    if metadata is not None:
        model.metadata = [schema.MetadataT("TFLITE_METADATA", len(model.buffers))]
        model.buffers.append(schema.BufferT(np.frombuffer(metadata, np.uint8)))
    content = io.BytesIO(tfl.packed(model))
    if files:
        with zipfile.ZipFile(content, "a") as archive:
            for name, text in files.items():
                archive.writestr(name, text)
    path.write_bytes(content.getvalue())
    return path


def metadata_of(mean, std, label_file):
    """TFLite's `ModelMetadata`, by the field numbers of its schema."""
    builder = flatbuffers.Builder()

    def table(offsets, enums=()):
        builder.StartObject(8)
        for field, offset in offsets.items():
            builder.PrependUOffsetTRelativeSlot(field, offset, 0)
        for field, value in enums:
            builder.PrependUint8Slot(field, value, 0)
        return builder.EndObject()

    def list_of(offset):
        builder.StartVector(4, 1, 4)
        builder.PrependUOffsetTRelative(offset)
        return builder.EndVector()

    vectors = [builder.CreateNumpyVector(np.array(v, "float32")) for v in (mean, std)]
    normalisation = table({1: table(dict(enumerate(vectors)))}, [(0, 1)])
    file = table({0: builder.CreateString(label_file)}, [(2, 2)])
    inputs, outputs = table({4: list_of(normalisation)}), table({6: list_of(file)})
    builder.Finish(table({3: list_of(table({2: list_of(inputs), 3: list_of(outputs)}))}), b"M001")
    return bytes(builder.Output())


def colour_photos(folder):
    """Makes a folder with blue.png, green.png and red.png."""
    folder.mkdir()
    for name, colour in zip(COLOURS, [(204, 51, 0), (0, 204, 51), (51, 0, 204)], strict=True):
        Image.new("RGB", (20, 10), colour).save(folder / f"{name}.png")
    return folder

"""What a model's file says about its pixels, labels and detections.

TFLite's metadata is a flatbuffer of its own, and the files that it names are a zip archive at the
end of the model. Its schema has no small reader, so the few fields needed are read by number.
"""

import io
import re
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import numpy as np
from flatbuffers.number_types import Float32Flags, Uint8Flags
from flatbuffers.table import Table

from tilework.cli.labels import literal, parse_labels
from tilework.cli.normalisation import ZERO_TO_ONE, Normalisation
from tilework.cli.output import note
from tilework.core.errors import INCONSISTENCIES
from tilework.core.types import Array

_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS, _SUBGRAPH_OUTPUTS = 2, 3
_TENSOR_PROCESS_UNITS, _TENSOR_FILES = 4, 6
_UNIT_TYPE, _UNIT_OPTIONS, _NORMALIZATION = 0, 1, 1
_NORMALIZATION_MEAN, _NORMALIZATION_STD = 0, 1
_FILE_NAME, _FILE_TYPE, _LABEL_TYPES = 0, 2, (2, 3)

_MAX_ENTRIES = 64
_MAX_LABEL_BYTES = 16 << 20
_MAX_EXPORT_BYTES, _MAX_SIDE = 1 << 20, 1 << 14
_EXPORT_FILES = ("metadata.json", "TFLITE_ULTRALYTICS_METADATA.json", "temp_meta.txt", "meta.txt")
_DAMAGE = (struct.error, zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, *INCONSISTENCIES)


#: The mean and the deviation for each value of ONNX's `Image.NominalPixelRange`.
_PIXEL_RANGES = {
    "nominalrange_0_255": (0, 1),
    "normalized_0_1": (0, 255),
    "normalized_1_1": (127.5, 127.5),
    "nominalrange_16_235": (-16 * 255 / 219, 255 / 219),
}
#: How Ultralytics gives a photo the model's size, for each task that does not stretch it.
_RESIZES = dict.fromkeys(("detect", "segment", "pose", "obb"), "letterbox") | {"classify": "crop"}
_CONVERSIONS = ("CAST", "DEQUANTIZE", "QUANTIZE", "RESHAPE", "SQUEEZE")


@dataclass(frozen=True)
class Detector:
    """TFLite's detection operator."""

    classes: int
    rows_per_box: int
    #: Where the boxes, the classes, the scores and their count are among the model's outputs.
    outputs: tuple[int, ...]


@dataclass(frozen=True)
class Metadata:
    #: For the first input.
    normalisation: Normalisation | None = None
    labels: list[str] | None = None
    is_bgr: bool = False
    detector: Detector | None = None
    external_files: frozenset[str] = frozenset()
    #: The height and the width that it was trained at.
    size: tuple[int, int] | None = None
    #: In an export from Ultralytics: "detect", "pose" and so on.
    task: str | None = None
    #: It is Ultralytics' RT-DETR, whose table looks like a YOLO's.
    is_detr: bool = False
    #: It is an export from Ultralytics that needs no NMS.
    is_final: bool = False

    @property
    def resize(self) -> str:
        return "stretch" if self.is_detr else _RESIZES.get(self.task or "", "stretch")


def read_metadata(data: bytes | memoryview) -> Metadata:
    """Damaged metadata is reported, and the model still runs."""
    if data[4:8] != b"TFL3":
        return _onnx_metadata(data)
    metadata = replace(_tflite_metadata(data), detector=_detector(data))
    return _with_export(metadata, _packed_export(data))


def _with_export(metadata: Metadata, said: Mapping[str, Any]) -> Metadata:
    """Adds what YOLO's exporters write."""
    names, size = literal(said.get("names")), literal(said.get("imgsz"))
    if isinstance(names, dict):
        by_number = {str(number): name for number, name in names.items()}
        names = [by_number.get(str(number)) for number in range(len(names))]
    if isinstance(names, list) and names and all(isinstance(name, str) for name in names):
        metadata = replace(metadata, labels=metadata.labels or names)
    sides = size if isinstance(size, list | tuple) else [size, size]
    if len(sides) == 2 and all(type(side) is int and 0 < side <= _MAX_SIDE for side in sides):
        metadata = replace(metadata, size=(sides[0], sides[1]))
    if said.get("author") == "Ultralytics":
        normalisation = metadata.normalisation or ZERO_TO_ONE
        # Older exports name the model only in their description.
        is_detr = bool(re.search("rt-?detr", str(said.get("head", said.get("description"))), re.I))
        task = str(said.get("task"))
        metadata = replace(metadata, normalisation=normalisation, task=task, is_detr=is_detr)
        options = literal(said.get("args"))
        if literal(said.get("end2end")) or (isinstance(options, dict) and options.get("nms")):
            metadata = replace(metadata, is_final=True)
    return metadata


def _packed_export(data: bytes | memoryview) -> Mapping[str, Any]:
    with suppress(*_DAMAGE), zipfile.ZipFile(io.BytesIO(data)) as archive:
        for name in filter(archive.namelist().__contains__, _EXPORT_FILES):
            with archive.open(name) as packed:
                if isinstance(said := literal(packed.read(_MAX_EXPORT_BYTES).decode()), dict):
                    return said
    return {}


def _onnx_metadata(data: bytes | memoryview) -> Metadata:
    import onnx
    from google.protobuf.message import DecodeError

    from tilework.importers.onnx.wire import without_weights

    try:
        model = onnx.ModelProto.FromString(without_weights(data)[0])
    except DecodeError:
        return Metadata()  # Loading it says what is wrong.
    said = {str(entry.key).lower(): str(entry.value).lower() for entry in model.metadata_props}
    numbers = _PIXEL_RANGES.get(said.get("image.nominalpixelrange", ""))
    mean, std = np.array(numbers or (), np.float32).reshape(2, -1)
    metadata = Metadata(
        (mean, std) if numbers else None,
        is_bgr=said.get("image.bitmappixelformat") in ("bgr8", "bgra8"),
        external_files=frozenset(_locations(model.graph)),
    )
    return _with_export(metadata, {entry.key: entry.value for entry in model.metadata_props})


def _locations(graph: Any) -> Iterator[str]:
    attributes = [attribute for node in graph.node for attribute in node.attribute]
    for tensor in (*graph.initializer, *(attribute.t for attribute in attributes)):
        yield from (str(entry.value) for entry in tensor.external_data if entry.key == "location")
    for attribute in attributes:
        yield from _locations(attribute.g)


def _detector(data: bytes | memoryview) -> Detector | None:
    if not re.search(b"TFLite_Detection_PostProcess", data):
        return None
    from tilework.importers.tflite.reader import read

    main = read(data)[0]
    sources = list(main.outputs)
    for node in reversed(main.nodes):
        if node.operator in _CONVERSIONS:
            sources = [node.input(0) if x in node.outputs else x for x in sources]
        elif node.operator == "TFLite_Detection_PostProcess" and set(node.outputs) <= set(sources):
            is_regular = node.setting("use_regular_nms", False)
            rows = 1 if is_regular else int(node.setting("max_classes_per_detection"))
            places = tuple(map(sources.index, node.outputs))
            return Detector(int(node.setting("num_classes")), rows, places)
    return None


def _tflite_metadata(data: bytes | memoryview) -> Metadata:
    try:
        subgraph = next(_subgraphs(data), None)
        if subgraph is None:
            return Metadata(None, _labels(data, None))
        return Metadata(_normalisation(subgraph), _labels(data, _label_file(subgraph)))
    except _DAMAGE as error:
        note(f"The model's metadata is damaged, and is not used: {error}")
        return Metadata()


def _subgraphs(data: bytes | memoryview) -> Iterator[Table]:
    import tflite

    model = tflite.Model.GetRootAs(data, 0)
    for entry in map(model.Metadata, range(min(model.MetadataLength(), _MAX_ENTRIES))):
        if entry.Name() == b"TFLITE_METADATA":
            buffer = model.Buffers(entry.Buffer())
            if buffer.Offset() > 1:
                content = bytes(data[buffer.Offset() : buffer.Offset() + buffer.Size()])
            else:
                content = bytes(buffer.DataAsNumpy())
            yield from _tables(Table(content, *struct.unpack_from("<I", content)), _MODEL_SUBGRAPHS)


def _normalisation(subgraph: Table) -> Normalisation | None:
    for tensor in islice(_tables(subgraph, _SUBGRAPH_INPUTS), 1):
        for unit in _tables(tensor, _TENSOR_PROCESS_UNITS):
            if _byte(unit, _UNIT_TYPE) == _NORMALIZATION:
                options = Table(unit.Bytes, unit.Indirect(unit.Pos + _place(unit, _UNIT_OPTIONS)))
                return _floats(options, _NORMALIZATION_MEAN), _floats(options, _NORMALIZATION_STD)
    return None


def _label_file(subgraph: Table) -> str | None:
    for tensor in _tables(subgraph, _SUBGRAPH_OUTPUTS):
        for file in _tables(tensor, _TENSOR_FILES):
            if _byte(file, _FILE_TYPE) in _LABEL_TYPES:
                return str(file.String(file.Pos + _place(file, _FILE_NAME)).decode())
    return None


def _labels(data: bytes | memoryview, name: str | None) -> list[str] | None:
    """Where the metadata names no label file, one that is called so will do."""
    if name is None and not zipfile.is_zipfile(io.BytesIO(data)):
        return None
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        name = name or next((n for n in archive.namelist() if "label" in n.lower()), None)
        if name is None or name in _EXPORT_FILES:
            return None
        with archive.open(name) as packed:
            return parse_labels(packed.read(_MAX_LABEL_BYTES), name)


def _place(table: Table, field: int) -> int:
    """Where a field lies in its table; 0 if it is absent."""
    return int(table.Offset(4 + 2 * field))


def _tables(table: Table, field: int) -> Iterator[Table]:
    if place := _place(table, field):
        for index in range(min(table.VectorLen(place), _MAX_ENTRIES)):
            yield Table(table.Bytes, table.Indirect(table.Vector(place) + 4 * index))


def _byte(table: Table, field: int) -> int:
    return int(table.GetSlot(4 + 2 * field, 0, Uint8Flags))


def _floats(table: Table, field: int) -> Array:
    if not (place := _place(table, field)):
        raise ValueError("a normalisation lacks its mean or its standard deviation")
    return np.array(table.GetVectorAsNumpy(Float32Flags, place))

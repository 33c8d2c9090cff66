"""From a file's bytes to its subgraphs. Nothing later touches the flatbuffer."""

import re
import struct
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache
from typing import Any, TypeVar

import numpy as np
import tflite
from flatbuffers import Builder, number_types
from flatbuffers.table import Table

from tilework.core.errors import INCONSISTENCIES, ModelError, UnsupportedError
from tilework.core.types import Array
from tilework.importers.limits import MAX_LAYERS, check_limit, check_shape
from tilework.importers.tflite.model import (
    PACKED,
    Header,
    Node,
    Options,
    Signature,
    Subgraph,
    Tensor,
)
from tilework.importers.tflite.storage import READABLE, Level, Sparsity, decode
from tilework.ops.blocks import BLOCK_UNIT

T = TypeVar("T")

_SCHEMA_VERSION = 3
_ABSENT = -1
_BUILTIN_CODE = 3
# Tables may share their vectors, so without a bound a small file could take hours to read.
_READS_PER_BYTE = 4

#: Among a node's options: the names of the fields that are set, though our schema lacks them.
UNKNOWN_OPTIONS = "unknown_options"
# Fields of later schemas, by their place in their table.
_EXTERNAL_BUFFER, _BLOCKWISE = 10, 2
_LATER_VECTORS = {("FullyConnectedOptions", 5): "quant_spec"}
_LATER_TYPES = {19: "int2", 20: "uint4", 21: "float8_e4m3fn", 22: "float8_e5m2"}


def read(data: bytes | memoryview) -> tuple[Subgraph, ...]:
    """The first subgraph is the model; the others are the bodies of its control flow."""
    return _read(data, _Reader.subgraphs)


def read_header(data: bytes | memoryview) -> Header:
    return _read(data, _Reader.header)


def _read(data: bytes | memoryview, part: Callable[["_Reader"], T]) -> T:
    try:
        return part(_Reader(data))
    except (struct.error, *INCONSISTENCIES) as error:
        raise ModelError(f"the TFLite file is truncated or damaged: {error}") from error


class _Reader:
    def __init__(self, data: bytes | memoryview) -> None:
        self._data = data
        self._allowance = _READS_PER_BYTE * len(data)
        if not tflite.Model.ModelBufferHasIdentifier(data, 0):
            raise ModelError("this is not a TFLite file")
        self._model = tflite.Model.GetRootAs(data, 0)
        if self._model.Version() != _SCHEMA_VERSION:
            raise UnsupportedError(f"version {self._model.Version()} of the TFLite schema")
        self._buffers = list(map(self._buffer, self._tables(self._model, "Buffers")))
        self._operators = list(map(self._operator, self._tables(self._model, "OperatorCodes")))
        self._contents: dict[tuple[Any, ...], Array] = {}

    def subgraphs(self) -> tuple[Subgraph, ...]:
        subgraphs = tuple(map(self._subgraph, self._tables(self._model, "Subgraphs")))
        if not subgraphs or not subgraphs[0].outputs:
            raise ModelError("the TFLite file has no graph with an output")
        return subgraphs

    def header(self) -> Header:
        tables = self._tables(self._model, "SignatureDefs")
        signatures = {self._text(x.SignatureKey()): self._signature(x) for x in tables}
        description = self._text(self._model.Description())
        metadata = {"description": description} if description else {}
        for entry in self._tables(self._model, "Metadata"):
            self._spend((content := self._buffers[entry.Buffer()]).size)
            with suppress(UnicodeDecodeError):
                if "\0" not in (text := content.tobytes().rstrip(b"\0").decode()):
                    metadata[self._text(entry.Name())] = text
        return Header(signatures, metadata, self._operators)

    def _signature(self, table: Any) -> Signature:
        inputs, outputs = (
            {self._text(x.Name()): x.TensorIndex() for x in self._tables(table, side)}
            for side in ("Inputs", "Outputs")
        )
        index, highest = table.SubgraphIndex(), max([-1, *inputs.values(), *outputs.values()])
        is_defined = index < self._model.SubgraphsLength()
        if not is_defined or highest >= self._model.Subgraphs(index).TensorsLength():
            raise ModelError("a signature names a subgraph or a tensor that is never defined")
        return Signature(index, inputs, outputs)

    def _subgraph(self, table: Any) -> Subgraph:
        check_limit(table.OperatorsLength(), MAX_LAYERS, "layers")
        tables = list(self._tables(table, "Tensors"))
        plain = list(map(self._tensor, tables))
        tensors = {i: _with_blocks(x, tables[i].Quantization(), plain) for i, x in enumerate(plain)}
        nodes = tuple(self._node(node, tensors) for node in self._tables(table, "Operators"))
        inputs, outputs = (self._listed(table, name, tensors) for name in ("Inputs", "Outputs"))
        return Subgraph(inputs, outputs, nodes, tuple(tensors.values()))

    def _node(self, table: Any, tensors: dict[int, Tensor]) -> Node:
        operator = self._operators[table.OpcodeIndex()]
        outputs = self._listed(table, "Outputs", tensors)
        custom = self._vector(table, "CustomOptions")
        if not custom.size:
            custom = self._appended(
                table.LargeCustomOptionsOffset(), table.LargeCustomOptionsSize()
            )
            self._spend(custom.size)
        return Node(
            operator,
            name=outputs[0].name if outputs and outputs[0].name else operator,
            inputs=self._listed(table, "Inputs", tensors, optional=True),
            outputs=outputs,
            intermediates=self._listed(table, "Intermediates", tensors),
            options=self._options(table),
            custom_options=custom.tobytes(),
        )

    def _listed(
        self, table: Any, name: str, tensors: dict[int, Tensor], optional: bool = False
    ) -> tuple[Any, ...]:
        indices = self._vector(table, name).tolist()
        for index in indices:
            if index not in tensors and not (optional and index == _ABSENT):
                raise ModelError(f"the tensor {index} is used but never defined")
        return tuple(map(tensors.get, indices))

    def _options(self, node: Any) -> Options:
        for union in ("BuiltinOptions", "BuiltinOptions2"):
            kind = _names(getattr(tflite, union)).get(getattr(node, f"{union}Type")(), "NONE")
            place = getattr(node, union)()
            if kind != "NONE" and place is not None:
                table = getattr(tflite, kind)()
                table.Init(place.Bytes, place.Pos)
                fields = {key: self._field(table, name) for key, name in _fields(kind).items()}
                if unknown := tuple(self._unknown_fields(kind, place)):
                    fields[UNKNOWN_OPTIONS] = unknown
                return Options(fields)
        return Options(None)

    def _unknown_fields(self, kind: str, table: Table) -> Iterator[str]:
        """A field that was added later may change the operator's meaning."""
        layout = table.Pos - table.Get(number_types.SOffsetTFlags, table.Pos)
        count = table.Get(number_types.VOffsetTFlags, layout) // 2 - 2
        for slot in range(_slot_count(kind), count):
            self._spend(1)
            if offset := _offset(table, slot):
                name = _LATER_VECTORS.get((kind, slot))
                if name is None or table.VectorLen(offset):
                    yield name or f"number {slot} of {kind}"

    def _field(self, table: Any, name: str) -> Any:
        if hasattr(table, f"{name}AsNumpy"):
            return tuple(self._vector(table, name).tolist())
        value = getattr(table, name)()
        return self._text(value) if isinstance(value, bytes) else value

    def _tensor(self, table: Any) -> Tensor:
        name = self._text(table.Name())
        code = table.Type()
        known = _LATER_TYPES.get(code) or _names(tflite.TensorType).get(code)
        kind = known.lower() if known else f"number {code}"
        shape = tuple(self._vector(table, "Shape").tolist())
        signature = tuple(self._vector(table, "ShapeSignature").tolist())
        check_shape(shape)
        scales, zeros, axis, needs = np.empty(0, np.float32), np.empty(0, np.int64), 0, None
        if (quantization := table.Quantization()) is not None:
            scales, zeros = (self._vector(quantization, part) for part in ("Scale", "ZeroPoint"))
            axis = quantization.QuantizedDimension()
            if quantization.DetailsType() not in (0, _BLOCKWISE):
                needs = "custom quantization"
        external = _offset(table._tab, _EXTERNAL_BUFFER)
        if external and table._tab.Get(number_types.Uint32Flags, table._tab.Pos + external):
            needs = "weights in another file"
        if kind not in READABLE:
            needs = f"the type {kind}"
        return Tensor(
            name,
            kind,
            shape,
            signature if len(signature) == len(shape) else shape,
            scales,
            zeros,
            axis,
            is_variable=table.IsVariable(),
            content=None if needs else self._content(table, name, kind, shape),
            needs=needs,
        )

    def _content(self, table: Any, name: str, kind: str, shape: tuple[int, ...]) -> Array | None:
        index = table.Buffer()
        if not index or not self._buffers[index].size:
            return None
        sparsity = None if table.Sparsity() is None else self._sparsity(table.Sparsity())
        key = index, kind, shape, sparsity
        if key not in self._contents:
            self._spend(self._buffers[index].size)
            try:
                self._contents[key] = decode(self._buffers[index], kind, shape, sparsity)
            except ModelError as error:
                raise ModelError(f"the tensor {name!r} {error}") from None
        return self._contents[key]

    def _sparsity(self, table: Any) -> Sparsity:
        def indices(level: Any, name: str) -> Array:
            vector = getattr(
                tflite, _names(tflite.SparseIndexVector)[getattr(level, f"{name}Type")()]
            )()
            place = getattr(level, name)()
            vector.Init(place.Bytes, place.Pos)
            return self._vector(vector, "Values").astype(np.int64)

        levels = tuple(
            level.DenseSize()
            if level.Format() == tflite.DimensionType.DENSE
            else Level(indices(level, "ArraySegments"), indices(level, "ArrayIndices"))
            for level in self._tables(table, "DimMetadata")
        )
        return Sparsity(
            self._field(table, "TraversalOrder"), self._field(table, "BlockMap"), levels
        )

    def _buffer(self, table: Any) -> Array:
        appended = self._appended(table.Offset(), table.Size())
        return appended if appended.size else self._vector(table, "Data")

    def _appended(self, offset: int, size: int) -> Array:
        """Bytes that a large model keeps behind its flatbuffer. The offsets 0 and 1 mean none."""
        return np.frombuffer(self._data, np.uint8, size if offset > 1 else 0, offset)

    def _operator(self, table: Any) -> str:
        # A writer may fill either field. `BuiltinCode` gives the old one for any small number.
        code = table._tab.GetSlot(4 + 2 * _BUILTIN_CODE, 0, number_types.Int32Flags)
        code = max(code, table.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return self._text(table.CustomCode())
        return _names(tflite.BuiltinOperator).get(code, f"number {code}")

    def _tables(self, table: Any, name: str) -> Iterator[Any]:
        count = getattr(table, f"{name}Length")()
        self._spend(4 * count)
        return map(getattr(table, name), range(count))

    def _vector(self, table: Any, name: str) -> Array:
        vector = getattr(table, f"{name}AsNumpy")()
        if isinstance(vector, int):
            return np.empty(0, np.int32)
        self._spend(vector.nbytes)
        return vector

    def _text(self, text: bytes | None) -> str:
        self._spend(len(text or b""))
        return (text or b"").decode(errors="replace")

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise ModelError("the TFLite file is damaged: its tables hold more than its bytes can")


def _with_blocks(tensor: Tensor, quantization: Any, tensors: list[Tensor]) -> Tensor:
    """Blockwise quantization names other tensors for its scales and its zero points."""
    if quantization is None or quantization.DetailsType() != _BLOCKWISE or tensor.needs:
        return tensor
    details = quantization.Details()
    scales, zeros, size = (details.GetSlot(4 + 2 * i, 0, number_types.Int32Flags) for i in range(3))
    is_matrix = tensor.content is not None and len(tensor.shape) == 2 and tensor.content.size
    # Writers that have no zero points give -1 for them, or leave the field out.
    points = tensors[zeros].content if zeros > 0 else np.zeros(())
    is_plain = points is not None and not points.any() and not _offset(details, 3)
    if not (is_matrix and is_plain and tensor.type in ("int8", *PACKED) and size % BLOCK_UNIT == 0):
        return replace(tensor, content=None, needs="this kind of blockwise quantization")
    (rows, depth), found = tensor.shape, tensors[scales].content if scales >= 0 else None
    if (
        size < 1
        or found is None
        or found.dtype.kind != "f"
        or found.size != rows * -(-depth // size)
    ):
        raise ModelError(f"the tensor {tensor} does not have one scale for each block")
    return replace(tensor, scales=np.empty(0, np.float32), blocks=(size, found.reshape(rows, -1)))


def _offset(table: Table, slot: int) -> int:
    """Where a table holds its field number `slot`, or 0 if it leaves that out."""
    return int(table.Offset(4 + 2 * slot))


@cache
def _slot_count(kind: str) -> int:
    """How many fields our schema gives a table, with the deprecated ones."""
    builder = Builder(0)
    getattr(tflite, f"{kind}Start")(builder)
    return len(builder.current_vtable)


@cache
def _names(enumeration: type) -> dict[int, str]:
    return {code: name for name, code in vars(enumeration).items() if not name.startswith("_")}


@cache
def _fields(kind: str) -> dict[str, str]:
    """The accessors of a generated class, by the names that the schema gives their fields."""
    helpers = re.compile(r"_.*|Init|GetRootAs.*|.*(BufferHasIdentifier|AsNumpy|IsNone)")
    names = [name for name in vars(getattr(tflite, kind)) if not helpers.fullmatch(name)]
    lengths = {f"{name}Length" for name in names}
    return {
        re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower(): name for name in names if name not in lengths
    }

"""What an ONNX file says about itself, in ONNX Runtime's terms."""

from dataclasses import dataclass, field
from typing import Any

from onnx import TensorProto, TypeProto, ValueInfoProto, helper

from tilework.core.spec import Dimension
from tilework.core.types import DType
from tilework.importers.onnx.model import OVERRIDES_SINCE, decode
from tilework.importers.onnx.wire import without_weights


@dataclass(frozen=True)
class NodeArg:
    """An input or an output. `type` is spelled as in `tensor(float)` or `seq(tensor(int64))`."""

    name: str
    type: str
    shape: list[Dimension] = field(hash=False)


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class Header:
    def __init__(self, data: bytes | memoryview) -> None:
        model = decode(without_weights(data)[0])
        graph = model.graph
        stored = {x.name for x in graph.initializer}
        stored |= {x.values.name for x in graph.sparse_initializer}
        self.inputs = [_argument(x) for x in graph.input if x.name not in stored]
        self.outputs = [_argument(x) for x in graph.output]
        overrides = model.ir_version >= OVERRIDES_SINCE
        self.defaults = [_argument(x) for x in graph.input if x.name in stored and overrides]
        #: The element type of each input that has one.
        self.dtypes = {x.name: dtype for x in graph.input if (dtype := _dtype(x.type)) is not None}
        #: The inputs that are declared to have no axis.
        self.scalars = [x.name for x in graph.input if _is_scalar(x.type.tensor_type)]
        #: The outputs whose shape the file leaves out.
        self.shapeless = {x.name for x in graph.output if not x.type.tensor_type.HasField("shape")}
        #: The keys of each output that is a list of dicts.
        self.keys = {
            name: [_text(x) for labels in node.attribute for x in labels.strings]
            or [x for labels in node.attribute for x in labels.ints]
            for node in graph.node
            if node.op_type == "ZipMap"
            for name in node.output
            if any(name == x.name for x in self.outputs)
        }
        texts = model.producer_name, graph.name, model.domain, model.doc_string, graph.doc_string
        producer, name, domain, about, about_graph = map(_text, texts)
        version = model.model_version if model.HasField("model_version") else 2**63 - 1
        custom = {_text(x.key): _text(x.value) for x in model.metadata_props}
        self.metadata = ModelMetadata(producer, name, domain, about, about_graph, version, custom)


def _text(text: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return text if isinstance(text, str) else text.decode(errors="replace")


def _argument(value: ValueInfoProto) -> NodeArg:
    kind = (
        value.type.optional_type.elem_type if value.type.HasField("optional_type") else value.type
    )
    shape = [_size(size) for size in kind.tensor_type.shape.dim]
    return NodeArg(value.name, _spelled(value.type), shape)


def _is_scalar(kind: TypeProto.Tensor) -> bool:
    return kind.HasField("shape") and not kind.shape.dim


def _size(size: Any) -> Dimension:
    if size.HasField("dim_value"):
        return size.dim_value if size.dim_value >= 0 else None
    return size.dim_param or None


def _spelled(kind: TypeProto) -> str:
    match kind.WhichOneof("value"):
        case "sequence_type":
            return f"seq({_spelled(kind.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(kind.optional_type.elem_type)})"
        case "map_type":
            return f"map({_element(kind.map_type.key_type)},{_spelled(kind.map_type.value_type)})"
    return f"tensor({_element(kind.tensor_type.elem_type)})"


def _element(code: int) -> str:
    is_known = code in TensorProto.DataType.values()
    return TensorProto.DataType.Name(code).lower() if is_known else str(code)


def _dtype(kind: TypeProto) -> DType | None:
    if (which := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        return _dtype(getattr(kind, which).elem_type)
    code = kind.tensor_type.elem_type
    return helper.tensor_dtype_to_np_dtype(code) if code in helper.get_all_tensor_dtypes() else None

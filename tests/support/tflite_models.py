"""Small TFLite files, written with LiteRT's own schema."""

from dataclasses import dataclass, field

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


@dataclass(eq=False)
class Tensor:
    """A model's input if it has `data`, unless it `is_constant`; else a result or a variable."""

    dtype: str
    shape: tuple = ()
    data: np.ndarray | None = None
    scale: object = None
    zero: object = 0
    axis: int = 0
    is_constant: bool = False
    name: str | None = None
    #: Further fields of the schema's tensor table.
    fields: dict = field(default_factory=dict)


@dataclass
class Op:
    """An input may also be `None` for an absent one, or an array, list or int for a constant."""

    name: str
    inputs: list
    outputs: list
    options: object = None
    intermediates: list = field(default_factory=list)


@dataclass
class Graph:
    ops: list
    inputs: list
    outputs: list


def given(array, scale=None, zero=0, **more):
    array = np.asarray(array)
    return Tensor(array.dtype.name, array.shape, array, scale, zero, **more)


def constant(array, scale=None, zero=0, **more):
    return given(array, scale, zero, is_constant=True, **more)


def result(dtype="float32", scale=None, zero=0, **more):
    return Tensor(np.dtype(dtype).name, scale=scale, zero=zero, **more)


def like(tensor):
    return result(tensor.dtype, tensor.scale, tensor.zero)


def options(table, **fields):
    made = getattr(schema, f"{table}OptionsT")()
    for name, value in fields.items():
        first, *rest = name.split("_")
        attribute = first + "".join(map(str.capitalize, rest))
        assert hasattr(made, attribute), f"{table}Options has no {name}"
        setattr(made, attribute, value)
    return made


def chain(*ops, outputs=None):
    """A graph with the inputs that `ops` read, and by default the last one's outputs."""
    read = [x for op in ops for x in op.inputs if isinstance(x, Tensor)]
    inputs = [x for x in dict.fromkeys(read) if x.data is not None and not x.is_constant]
    return Graph(list(ops), inputs, outputs or ops[-1].outputs)


def unpacked(*graphs):
    model = schema.ModelT()
    model.version, model.buffers, model.operatorCodes = 3, [schema.BufferT()], []
    model.subgraphs = [_subgraph(model, graph) for graph in graphs]
    return model


def packed(model):
    builder = flatbuffers.Builder(1024)
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def file_of(*graphs):
    return packed(unpacked(*graphs))


def _subgraph(model, graph):
    subgraph = schema.SubGraphT()
    subgraph.tensors, indices = [], {None: -1}

    def index(tensor):
        if not isinstance(tensor, Tensor | None):
            is_typed = isinstance(tensor, np.ndarray | np.generic)
            tensor = constant(tensor if is_typed else np.array(tensor, np.int32))
        if tensor not in indices:
            indices[tensor] = len(subgraph.tensors)
            subgraph.tensors.append(_tensor(model, tensor, f"t{len(subgraph.tensors)}"))
        return indices[tensor]

    subgraph.inputs = [index(tensor) for tensor in graph.inputs]
    subgraph.operators = [_operator(model, op, index) for op in graph.ops]
    subgraph.outputs = [index(tensor) for tensor in graph.outputs]
    return subgraph


def _operator(model, op, index):
    code, node = schema.OperatorCodeT(), schema.OperatorT()
    code.builtinCode = getattr(schema.BuiltinOperator, op.name, schema.BuiltinOperator.CUSTOM)
    code.deprecatedBuiltinCode = min(code.builtinCode, 127)
    code.version = 2 if op.name == "BROADCAST_TO" else 1
    if code.builtinCode == schema.BuiltinOperator.CUSTOM:
        code.customCode, node.customOptions = op.name, list(op.options or b"")
    elif op.options is not None:
        table = type(op.options).__name__.removesuffix("T")
        if hasattr(schema.BuiltinOptions, table):
            node.builtinOptionsType = getattr(schema.BuiltinOptions, table)
            node.builtinOptions = op.options
        else:
            node.builtinOptions2Type = getattr(schema.BuiltinOptions2, table)
            node.builtinOptions2 = op.options
    node.opcodeIndex = len(model.operatorCodes)
    model.operatorCodes.append(code)
    node.inputs, node.outputs = list(map(index, op.inputs)), list(map(index, op.outputs))
    node.intermediates = list(map(index, op.intermediates))
    return node


def _tensor(model, tensor, default_name):
    made = schema.TensorT()
    made.name = default_name if tensor.name is None else tensor.name
    made.type, made.shape = getattr(schema.TensorType, tensor.dtype.upper()), list(tensor.shape)
    if tensor.is_constant:
        made.buffer = len(model.buffers)
        model.buffers.append(schema.BufferT())
        model.buffers[-1].data = np.frombuffer(tensor.data.tobytes(), np.uint8)
    if tensor.scale is not None:
        made.quantization = schema.QuantizationParametersT()
        made.quantization.scale = scales = np.ravel(tensor.scale).astype(np.float32)
        made.quantization.zeroPoint = np.broadcast_to(tensor.zero, scales.shape).tolist()
        made.quantization.quantizedDimension = tensor.axis
    for name, value in tensor.fields.items():
        setattr(made, name, value)
    return made

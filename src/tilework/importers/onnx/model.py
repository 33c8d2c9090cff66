"""A whole ONNX model: its interface, and the blueprint that traces it."""

from collections.abc import Mapping
from dataclasses import replace

from google.protobuf.message import DecodeError
from onnx import ModelProto, ValueInfoProto

from tilework.core.errors import INCONSISTENCIES, ModelError, UnsupportedError
from tilework.core.spec import ANY_RANK, Dimension, Spec
from tilework.core.types import FLOAT32, DType
from tilework.graph.blueprint import Blueprint
from tilework.graph.value import Value
from tilework.importers.contents import Contents
from tilework.importers.onnx import operators  # noqa: F401  (fills the registry)
from tilework.importers.onnx.functions import opset_versions
from tilework.importers.onnx.parser import parse
from tilework.importers.onnx.registry import NEWEST_OPSET, OLDEST_OPSET
from tilework.importers.onnx.tensors import tensor_type
from tilework.importers.onnx.wire import without_weights
from tilework.importers.trial import Unsupported, checked
from tilework.importers.view import WHOLE, View

#: Earlier files had to list every initializer as an input.
OVERRIDES_SINCE = 4


def load(contents: Contents, view: View = WHOLE) -> Blueprint:
    structure, left_out = without_weights(contents.data)
    model = decode(structure)
    unsupported = Unsupported()
    try:
        body = parse(model, left_out, contents, unsupported, view.operators)
        declared = {value.name: value for value in model.graph.input}
        inputs = _specs([declared[name] for name in body.inputs], unsupported)
        any_rank = any(spec.shape == ANY_RANK for spec in inputs.values())
        outputs = _specs(list(model.graph.output), unsupported, any_rank)
        given = [x for name, x in declared.items() if name in body.constants and _is_typed(x)]
        defaults = _specs(given if model.ir_version >= OVERRIDES_SINCE else [], Unsupported())
    except INCONSISTENCIES as error:
        raise ModelError(f"the ONNX file is damaged: {error}") from error
    if not all(_is_typed(declared[name]) for name in body.inputs):
        unsupported.raise_if_any()
        raise ModelError("an input of the model has no type")
    if len(inputs) < len(body.inputs):
        unsupported.raise_if_any()

    typed = {value.name for value in model.graph.output if _is_typed(value)}
    types = {name: spec.dtype for name, spec in outputs.items() if name in typed}

    def trace(values: Mapping[str, Value]) -> dict[str, Value]:
        overrides = {name: values[name] for name in defaults if name in values}
        fed = replace(body, constants={**body.constants, **overrides}) if overrides else body
        results = fed.trace(tuple(values[name] for name in body.inputs), {})
        named = dict(zip(body.outputs, results, strict=True))
        return {name: _as_declared(name, named[name], types.get(name)) for name in outputs}

    blueprint, tried = checked(Blueprint(inputs, outputs, trace, defaults=defaults), unsupported)
    static = all(spec.is_static for spec in inputs.values())
    found = {name: _completed(outputs[name], value, static) for name, value in tried.items()}
    return replace(blueprint, outputs=outputs | found)


def decode(data: bytes | memoryview) -> ModelProto:
    try:
        model = ModelProto.FromString(data)
    except DecodeError:
        raise ModelError("the file is not an ONNX model, or it is damaged") from None
    if not model.graph.output or not model.opset_import:
        raise ModelError("the file is not an ONNX model: it has no outputs or no operator set")
    opset = opset_versions(model.opset_import).get("", OLDEST_OPSET)
    if not 1 <= opset <= NEWEST_OPSET:
        raise UnsupportedError(
            f"the model uses operator set {opset}; 1 to {NEWEST_OPSET} are supported"
        )
    return model


def _is_typed(value: ValueInfoProto) -> bool:
    kind = value.type.WhichOneof("value")
    return bool(value.type.tensor_type.elem_type if kind == "tensor_type" else kind)


def _specs(
    values: list[ValueInfoProto], unsupported: Unsupported, any_rank: bool = True
) -> dict[str, Spec]:
    """Unless `any_rank`, a missing shape is one that the trial is expected to find."""
    specs = {}
    for value in values:
        if not isinstance(value.name, str):
            raise ModelError(f"the name {value.name!r} is not UTF-8")
        with unsupported.collecting(value.name):
            specs[value.name] = _spec(value, any_rank)
    return specs


def _spec(value: ValueInfoProto, any_rank: bool) -> Spec:
    if value.type.sequence_type.elem_type.HasField("map_type"):
        return Spec([None, None], FLOAT32)
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise UnsupportedError(
            "outside tw.InferenceSession, an input or output that is not a tensor"
        )
    tensor = value.type.tensor_type
    shape: list[Dimension] = [
        max(size.dim_value, -1) if size.HasField("dim_value") else _named(size.dim_param)
        for size in tensor.shape.dim
    ]
    dtype = tensor_type(tensor.elem_type) if tensor.elem_type else FLOAT32
    return Spec(shape if tensor.HasField("shape") else ANY_RANK if any_rank else [None], dtype)


def _named(dimension: str) -> Dimension:
    """Exporters spell an unknown size in several ways, and two unknown sizes need not be equal."""
    return None if dimension in ("None", "none", "-1", "unk", "unknown") else dimension


def _as_declared(name: str, value: object, dtype: DType | None) -> Value:
    if not isinstance(value, Value) or (dtype is not None and value.dtype != dtype):
        raise ModelError(f"the output {name!r} does not have the type that the file declares")
    return value


def _completed(declared: Spec, value: Value, static: bool) -> Spec:
    """Files often leave an output's shape out, or keep one from before the graph was edited."""
    if len(declared.shape) != value.ndim:
        return Spec(value.shape if static else [None] * value.ndim, value.dtype)
    return Spec(value.shape if static else declared.shape, value.dtype)

"""Operators that are defined by other operators: a model's own functions and ONNX's."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    NodeProto,
    OperatorSetIdProto,
    TypeProto,
    defs,
    helper,
    shape_inference,
)

from tilework.core.errors import InputError, ModelError, UnsupportedError
from tilework.core.spec import Form
from tilework.core.symbols import is_open
from tilework.importers.limits import MAX_NESTING, check_limit

#: A model's own functions, by domain, name and overload.
Functions = Mapping[tuple[str, str, str], FunctionProto]

#: The operators that are expanded from ONNX's own definition, where the installed `onnx` has it.
EXPANDED = frozenset(
    {
        "Attention",
        "CausalConvWithState",
        "CenterCropPad",
        "GeGLU",
        "GroupedMatMul",
        "LinearAttention",
        "LogCumSumExp",
        "NegativeLogLikelihoodLoss",
        "Pack",
        "RotaryEmbedding",
        "SoftmaxCrossEntropyLoss",
        "SwiGLU",
        "Unpack",
    }
)
_UNKNOWN = -1


def domain_name(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


def opset_versions(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {domain_name(entry.domain): entry.version for entry in imports}


def find_schema(node: NodeProto, opset: int) -> defs.OpSchema | None:
    """The schema of an operator that is to be expanded, once the node is known to follow it."""
    if (
        domain_name(node.domain)
        or node.op_type not in EXPANDED
        or not defs.has(node.op_type, opset)
    ):
        return None
    schema = defs.get_schema(node.op_type, opset)
    for attribute in node.attribute:
        if attribute.name not in schema.attributes:
            raise UnsupportedError(f"the attribute {attribute.name!r}")
        if attribute.type != int(schema.attributes[attribute.name].type):
            raise ModelError(f"the attribute {attribute.name!r} has the wrong type")
    required = {name for name, attribute in schema.attributes.items() if attribute.required}
    if missing := required - {attribute.name for attribute in node.attribute}:
        raise ModelError(f"the attribute {min(missing)!r} is missing")
    needed = node.input[: schema.min_input]
    if len(needed) < schema.min_input or not all(needed) or len(node.output) < schema.min_output:
        raise ModelError("an input or an output is missing")
    return schema


def as_declared(schema: defs.OpSchema, form: Form) -> Form:
    """Attention's definition serves every value of an open size. Others have sizes in them."""
    if schema.name != "Attention":
        return form
    return form._replace(shape=tuple(_UNKNOWN if is_open(size) else size for size in form.shape))


def standard_function(
    schema: defs.OpSchema, node: NodeProto, inputs: Sequence[Form | None]
) -> FunctionProto:
    """ONNX's definition of a node, which may depend on its attributes and its inputs' types."""
    if schema.has_context_dependent_function:
        types = [_type_of(form).SerializeToString() for form in inputs]
        version = max(schema.context_dependent_function_opset_versions)
        try:
            text = schema.get_context_dependent_function_with_opset_version(
                version, node.SerializeToString(), types
            )
        except (shape_inference.InferenceError, RuntimeError) as error:
            raise InputError(str(error)) from None
    else:
        version = max(schema.function_opset_versions)
        text = schema.get_function_with_opset_version(version)
    function = FunctionProto.FromString(text)
    if not function.node:
        raise UnsupportedError("ONNX does not define it for these attributes and inputs")
    defaults = (attribute.default_value for attribute in schema.attributes.values())
    function.attribute_proto.extend(default for default in defaults if default.type)
    return function


def expanded_size(nodes: Iterable[NodeProto], local: Functions) -> int:
    """How many nodes there are once every call is expanded. Each function is counted only once."""
    sizes: dict[Hashable, int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        check_limit(depth, MAX_NESTING, "levels of nesting")
        total = 0
        for node in nodes:
            key = (domain_name(node.domain), node.op_type, node.overload)
            if key in local and key not in sizes:
                sizes[key] = count(local[key].node, depth + 1)
            graphs = (attribute.g for attribute in node.attribute if attribute.HasField("g"))
            total += 1 + sizes.get(key, 0) + sum(count(graph.node, depth + 1) for graph in graphs)
        return total

    return count(nodes, 0)


def instantiate(
    function: FunctionProto, call: NodeProto, prefix: str, charge: Callable[[int], None]
) -> GraphProto:
    """A function's body with the call's attributes filled in, and only the outputs that it uses.

    `charge` hears the size in bytes of each copy before it is made.
    """
    charge(function.ByteSize())
    if len(call.input) > len(function.input) or len(call.output) > len(function.output):
        raise ModelError(f"it has more inputs or outputs than the function {function.name!r}")
    outputs = (inner for inner, outer in zip(function.output, call.output, strict=False) if outer)
    graph = GraphProto(node=function.node)
    for name in function.input:
        graph.input.add(name=name)
    for name in outputs:
        graph.output.add(name=name)
    given = {inner for inner, outer in zip(function.input, call.input, strict=False) if outer}
    attributes = {item.name: item for item in (*function.attribute_proto, *call.attribute)}
    _bind(graph, attributes, set(function.input) - given, prefix, charge)
    return graph


def _bind(
    graph: GraphProto,
    attributes: Mapping[str, AttributeProto],
    absent: set[str],
    prefix: str,
    charge: Callable[[int], None],
) -> None:
    for node in graph.node:
        node.name = prefix
        node.input[:] = ["" if name in absent else name for name in node.input]
        for attribute in list(node.attribute):
            name, source = attribute.name, attribute.ref_attr_name
            if source in attributes:
                charge(attributes[source].ByteSize())
                attribute.CopyFrom(attributes[source])
                attribute.name = name
            elif source:
                node.attribute.remove(attribute)
            elif attribute.HasField("g"):
                _bind(attribute.g, attributes, absent, prefix, charge)


def _type_of(form: Form | None) -> TypeProto:
    if form is None:
        return TypeProto()
    shape = [None if size == _UNKNOWN else size for size in form.shape]
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(form.dtype), shape)

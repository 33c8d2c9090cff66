"""Turns ONNX's graphs into layers, once, so that a trace touches no protobuf."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any, NoReturn

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    defs,
)

from tilework.core.errors import INCONSISTENCIES, Error, ModelError, UnsupportedError
from tilework.core.spec import Form
from tilework.graph.evaluate import DependsOnDataError
from tilework.graph.value import Value
from tilework.importers.contents import Contents
from tilework.importers.layers import Layer, ordered
from tilework.importers.limits import MAX_LAYERS, MAX_NESTING, check_limit
from tilework.importers.onnx import functions, legacy
from tilework.importers.onnx.adopted import ADOPTED, ADOPTED_IN, as_standard
from tilework.importers.onnx.attributes import plain_attribute, read_attribute
from tilework.importers.onnx.body import Body, Subgraph
from tilework.importers.onnx.narrow import HELD, PACKED
from tilework.importers.onnx.registry import MICROSOFT, OLDEST_OPSET, Handler, find_handler
from tilework.importers.onnx.tensors import read_tensor
from tilework.importers.onnx.wire import LeftOut
from tilework.importers.trial import Unsupported
from tilework.importers.view import Supplied

Build = Callable[..., Any]

_MOVES = ("Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Squeeze")
_KEEP_THEIR_TYPE = (*_MOVES, "Tile", "Transpose", "Unsqueeze")
# Bytes stand in for packed codes, which only these operators can read without a difference.
_DECODE = ("DequantizeLinear", "Cast", "GatherBlockQuantized")
_READS_PACKED = ("QuantizeLinear", *_DECODE, *_KEEP_THEIR_TYPE)
# The input that has the type of an operator's result, unless an attribute names that.
_TYPED_BY = {"CastLike": 1, "QuantizeLinear": 2, **dict.fromkeys(_KEEP_THEIR_TYPE, 0)}
_EXPANSIONS_KEPT = 8
#: What sparse tensors, and the calls of a model's functions, may grow to.
MAX_EXPANDED_BYTES = 2**29


@dataclass(frozen=True)
class Scope:
    """Where in the file a graph stands."""

    opsets: Mapping[str, int]
    depth: int = 0


class Parser:
    """Notes all that is unsupported in `unsupported` and goes on; an inconsistency stops it."""

    def __init__(
        self,
        local: functions.Functions,
        left_out: LeftOut,
        contents: Contents,
        unsupported: Unsupported,
        supplied: Mapping[tuple[str, str], Supplied] = {},
    ) -> None:
        self._local, self._supplied = local, supplied
        self._left_out, self._contents = left_out, contents
        self._unsupported = unsupported
        #: The types of the tensors that a wider type is known to hold.
        self._narrow: dict[str, int] = {}
        self._nodes = 0
        self._expanded_bytes = 0

    def graph(self, graph: GraphProto, scope: Scope, *, nested: bool = False) -> Body:
        """Only a `nested` graph may read tensors that it does not define."""
        check_limit(scope.depth, MAX_NESTING, "levels of nesting")
        self._nodes += len(graph.node)
        check_limit(self._nodes, MAX_LAYERS, "layers")
        constants: dict[str, Value] = {}
        layers: list[Layer] = []
        stored = [(tensor.name, tensor) for tensor in graph.initializer]
        sparse = [(tensor.values.name, tensor) for tensor in graph.sparse_initializer]
        for name, tensor in [*stored, *sparse]:
            try:
                constants[name] = self._constant(name, tensor)
            except UnsupportedError as error:
                self._unsupported.add(str(error), name)
                layers.append(Layer(name, "initializer", (), (name,), _skipped))
        initialized = {*constants, *(layer.name for layer in layers)}
        inputs = tuple(value.name for value in graph.input if value.name not in initialized)
        outputs = tuple(value.name for value in graph.output)
        layers.extend(self._layer(node, scope) for node in graph.node)
        for name in filter(self._is_packed, outputs):
            self._unsupported.add("a 2-bit or 4-bit output", name)

        defined = {None, *inputs, *constants, *(key for layer in layers for key in layer.outputs)}
        read = dict.fromkeys([*(key for layer in layers for key in layer.inputs), *outputs])
        captures = tuple(str(key) for key in read if nested and key not in defined)
        layers = ordered(layers, (*inputs, *constants, *captures), outputs)
        return Body(inputs, outputs, constants, layers, captures)

    def _constant(self, name: str, tensor: TensorProto | SparseTensorProto) -> Value:
        if isinstance(tensor, TensorProto) and tensor.data_type in HELD:
            self._narrow[name] = tensor.data_type
        if isinstance(tensor, SparseTensorProto):
            self._expand(8 * max(math.prod(tensor.dims), 0))
        return self._contents.constant(read_tensor(tensor, self._left_out, self._contents))

    def _is_packed(self, name: str) -> bool:
        return self._narrow.get(name) in PACKED

    def _expand(self, size: int) -> None:
        self._expanded_bytes += size
        what = "bytes of sparse tensors and function calls"
        check_limit(self._expanded_bytes, MAX_EXPANDED_BYTES, what)

    def _layer(self, node: NodeProto, scope: Scope) -> Layer:
        name = str(node.name or next(filter(None, node.output), node.op_type))
        domain = functions.domain_name(node.domain)
        label = f"{domain}.{node.op_type}" if domain else node.op_type
        inputs, outputs = (tuple(n or None for n in names) for names in (node.input, node.output))
        layer = Layer(
            name, label if label.isprintable() else repr(label), inputs, outputs, _skipped
        )
        try:
            return self._resolve(layer, node, domain, scope)
        except UnsupportedError as error:
            if self._nodes > MAX_LAYERS or self._expanded_bytes > MAX_EXPANDED_BYTES:
                raise
            self._unsupported.add(f"{layer.operator}: {error}", name)
            return layer
        except (Error, *INCONSISTENCIES) as error:
            raise ModelError(f"{layer}: {error}") from error

    def _resolve(self, layer: Layer, node: NodeProto, domain: str, scope: Scope) -> Layer:
        if supplied := self._supplied.get((domain, node.op_type)):
            read = partial(read_tensor, left_out=self._left_out, contents=self._contents)
            attributes = {x.name: plain_attribute(x, read) for x in node.attribute}
            return replace(layer, build=partial(_supplied, supplied, attributes, layer.outputs))
        if (function := self._local.get((domain, node.op_type, node.overload))) is not None:
            return replace(layer, build=self._call(function, node, layer.name, scope))
        if domain not in scope.opsets and not domain:
            raise ModelError("the model does not say which operator set it uses")
        opset = scope.opsets.get(domain, 1)
        if node.op_type not in _READS_PACKED and any(map(self._is_packed, node.input)):
            raise UnsupportedError("a 2-bit or 4-bit input")
        handler = find_handler(domain, node.op_type, opset)
        if not domain and opset < OLDEST_OPSET:
            node, handler = legacy.upgraded(node, opset)
        if handler:
            return self._bind(layer, handler, node, scope)
        if domain == MICROSOFT and node.op_type in ADOPTED:
            node, opset = as_standard(node), ADOPTED_IN
        if schema := functions.find_schema(node, opset):
            return replace(layer, build=_expanding(schema, _copy(node), layer.name, scope))
        raise UnsupportedError("the operator is not implemented")

    def _call(self, function: FunctionProto, node: NodeProto, name: str, scope: Scope) -> Build:
        opsets = {**scope.opsets, **functions.opset_versions(function.opset_import)}
        graph = functions.instantiate(function, node, name, self._expand)
        # A function has names of its own, and a narrow type must be known under them too.
        narrow, passed = self._narrow, zip(function.input, node.input, strict=False)
        self._narrow = {formal: narrow[actual] for formal, actual in passed if actual in narrow}
        try:
            body = self.graph(graph, Scope(opsets, scope.depth + 1))
        finally:
            made = zip(function.output, node.output, strict=False)
            narrow |= {outer: self._narrow[own] for own, outer in made if own in self._narrow}
            self._narrow = narrow
        used = [bool(output) for output in node.output]

        def build(*inputs: Any) -> tuple[Any, ...]:
            results = iter(body.trace(inputs + (None,) * (len(body.inputs) - len(inputs)), {}))
            return tuple(next(results) if present else None for present in used)

        return build

    def _bind(self, layer: Layer, handler: Handler, node: NodeProto, scope: Scope) -> Layer:
        narrow = {at: self._narrow[x] for at, x in enumerate(node.input) if x in self._narrow}
        context = {
            "narrow": narrow,
            "output_count": len(layer.outputs),
            "output_name": node.output[0],
        }
        keywords: dict[str, Any] = {k: v for k, v in context.items() if k in handler.keywords}
        keywords |= handler.float_defaults
        complete = True
        for attribute in node.attribute:
            try:
                if attribute.name not in handler.keywords or attribute.name in context:
                    raise UnsupportedError(f"the attribute {attribute.name!r}")
                content = read_attribute(attribute, handler.keywords[attribute.name].annotation)
                if isinstance(content, GraphProto):
                    content = self.graph(
                        content, replace(scope, depth=scope.depth + 1), nested=True
                    )
                elif isinstance(content, TensorProto | SparseTensorProto):
                    content = self._constant(node.output[0], content)
                keywords[attribute.name] = content
            except UnsupportedError as error:
                self._unsupported.add(f"{layer.operator}: {error}", layer.name)
                complete = False
        if not complete:
            return layer
        code = keywords.get("to") or keywords.get("output_dtype")
        code = code or narrow.get(_TYPED_BY.get(node.op_type, -1))
        if isinstance(code, int) and code in HELD:
            self._narrow[node.output[0]] = code
        inputs = layer.inputs
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        for name, key in handler.signature.bind(*inputs, **keywords).arguments.items():
            parameter = handler.signature.parameters[name]
            if key is None and parameter.annotation is Value:
                raise ModelError(f"the input {name!r} is missing")
        return _with_subgraphs(replace(layer, inputs=inputs), handler.build, keywords)


def parse(
    model: ModelProto,
    left_out: LeftOut,
    contents: Contents,
    unsupported: Unsupported,
    supplied: Mapping[tuple[str, str], Supplied],
) -> Body:
    local = {(functions.domain_name(f.domain), f.name, f.overload): f for f in model.functions}
    if local:
        check_limit(functions.expanded_size(model.graph.node, local), MAX_LAYERS, "layers")
    scope = Scope(functions.opset_versions(model.opset_import))
    return Parser(local, left_out, contents, unsupported, supplied).graph(model.graph, scope)


def _supplied(
    supplied: Supplied, attributes: dict[str, Any], outputs: tuple[Any, ...], *inputs: Any
) -> tuple[Value, ...]:
    if not all(x is None or isinstance(x, Value) for x in inputs):
        raise UnsupportedError("a sequence as the input of a custom operator")
    operands = [None if x is None else (x, None) for x in inputs]
    while outputs and outputs[-1] is None:
        outputs = outputs[:-1]
    return supplied(operands, attributes, [None] * len(outputs))


def _with_subgraphs(layer: Layer, build: Build, keywords: dict[str, Any]) -> Layer:
    """What a layer's subgraphs read from outside them becomes further inputs of the layer."""
    bodies = {name: item for name, item in keywords.items() if isinstance(item, Body)}
    if not bodies:
        return replace(layer, build=partial(build, **keywords))
    captures = tuple(dict.fromkeys(name for body in bodies.values() for name in body.captures))
    count = len(layer.inputs)

    def build_nested(*values: Any) -> Any:
        outer = dict(zip(captures, values[count:], strict=True))
        subgraphs = {name: Subgraph(body, outer) for name, body in bodies.items()}
        return build(*values[:count], **keywords | subgraphs)

    return replace(layer, inputs=layer.inputs + captures, build=build_nested)


def _expanding(schema: defs.OpSchema, node: NodeProto, name: str, scope: Scope) -> Build:
    """ONNX's definitions depend on the inputs' types, so they are parsed when those are known."""

    @lru_cache(maxsize=_EXPANSIONS_KEPT)
    def expand(*forms: Form | None) -> Build:
        unsupported = Unsupported()
        function = functions.standard_function(schema, node, forms)
        build = Parser({}, {}, Contents(), unsupported)._call(function, node, name, scope)
        unsupported.raise_if_any()
        return build

    def expanded(*inputs: Any) -> Any:
        forms = (None if x is None else functions.as_declared(schema, x.form) for x in inputs)
        return expand(*forms)(*inputs)

    return expanded


def _copy(node: NodeProto) -> NodeProto:
    """A part of a protobuf keeps the whole alive, weights and all."""
    return NodeProto.FromString(node.SerializeToString())


def _skipped(*inputs: Any) -> NoReturn:
    raise DependsOnDataError("the layer is not supported")

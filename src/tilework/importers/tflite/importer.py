"""From a file's subgraphs to a blueprint."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilework.core.errors import INCONSISTENCIES, Error, InputError, ModelError, UnsupportedError
from tilework.core.spec import Form, Spec
from tilework.core.types import FLOAT32, Shape
from tilework.graph import build as g
from tilework.graph.blueprint import Blueprint
from tilework.graph.build import Value
from tilework.graph.value import placeholder
from tilework.importers.contents import Contents
from tilework.importers.layers import Layer, ordered
from tilework.importers.tflite import operators  # noqa: F401 (fills the registry)
from tilework.importers.tflite.entries import viewed
from tilework.importers.tflite.exactness import exact_tensors
from tilework.importers.tflite.model import Node, Subgraph, Tensor
from tilework.importers.tflite.registry import REAL, Complex, build, find
from tilework.importers.tflite.variable_tensors import VariableTensors
from tilework.importers.tflite.variables import COPY
from tilework.importers.tracing import trace_layers
from tilework.importers.trial import Unsupported, checked
from tilework.importers.view import WHOLE, View

_BODY_OPTION = "_subgraph_index"


def load(contents: Contents, stateful: bool | None = None, view: View = WHOLE) -> Blueprint:
    """Raises `ModelError` for a bad file, and one `UnsupportedError` for all that it lacks."""
    functions = _functions(viewed(contents.data, view), contents, stateful)
    main = functions[0].subgraph
    if any(map(_lacking_at_boundary, main.inputs + main.outputs)):
        _refuse_unsupported(functions)
    try:
        exact = exact_tensors({at: each.subgraph for at, each in functions.items()}, _bodies)
        for function in functions.values():
            function.link(functions, exact)
        blueprint, trial = checked(_blueprint(functions), Unsupported())
    except Error:
        _refuse_unsupported(functions)
        raise
    if not trial or len(functions) > 1:
        _refuse_unsupported(functions)
    is_static = all(spec.is_static for spec in blueprint.inputs.values())
    outputs = {
        name: _spec(tensor, _output_shape(tensor, trial.get(name), is_static))
        for name, tensor in _named(main.outputs).items()
    }
    return replace(blueprint, outputs=outputs)


class _Function:
    """A subgraph that is ready to trace, with its constants made once."""

    def __init__(self, variables: VariableTensors, contents: Contents) -> None:
        self.subgraph = subgraph = variables.subgraph
        self._variables = variables
        made = {*subgraph.inputs, *(tensor for node in subgraph.nodes for tensor in node.outputs)}
        used = {*subgraph.outputs, *(x for node in subgraph.nodes for x in node.inputs if x)}
        self.constants = {
            tensor: value
            for tensor in used - made
            if (value := _constant(tensor, contents)) is not None
        }
        self._layers: list[Layer] = []
        self._wanted = (*subgraph.outputs, *variables.ends.values())

    def link(self, functions: Mapping[int, "_Function"], exact: set[Tensor]) -> None:
        layers = []
        for node in self.subgraph.nodes:
            bodies = {role: functions[index] for role, index in _bodies(node).items()}
            is_exact = not exact.isdisjoint(node.outputs)
            trace = partial(build, replace(node, bodies=bodies, is_exact=is_exact))
            layers.append(Layer(node.name, node.operator, node.inputs, node.outputs, trace))
        given = [*self.subgraph.inputs, *self.constants]
        self._layers = ordered(layers, given, self._wanted)

    def start_call(self) -> None:
        self._variables.start_call(self.constants)

    def __call__(self, inputs: Sequence[Value]) -> list[Value]:
        given = dict(zip(self.subgraph.inputs, inputs, strict=True))
        values = self.constants | given | self._variables.recall(self.constants)
        results, count = (
            trace_layers(self._layers, values, self._wanted),
            len(self.subgraph.outputs),
        )
        self._variables.remember(results[count:], self.constants)
        return results[:count]


def _functions(
    subgraphs: Sequence[Subgraph], contents: Contents, stateful: bool | None
) -> dict[int, _Function]:
    """The first subgraph and those that it reaches, by index."""
    functions: dict[int, _Function] = {}
    pending = [0]
    is_static = all(min(x.signature, default=0) >= 0 for x in subgraphs[0].inputs)
    while pending:
        index = pending.pop()
        if not 0 <= index < len(subgraphs):
            raise ModelError(f"the subgraph {index} is used but never defined")
        if index not in functions:
            functions[index] = _Function(
                VariableTensors(subgraphs[index], stateful, is_static, index == 0), contents
            )
            pending += (body for node in subgraphs[index].nodes for body in _bodies(node).values())
    return functions


def _bodies(node: Node) -> dict[str, int]:
    fields = (node.options.fields or {}).items()
    return {key.removesuffix(_BODY_OPTION): at for key, at in fields if key.endswith(_BODY_OPTION)}


def _constant(tensor: Tensor, contents: Contents) -> Value | Complex | None:
    content = tensor.content
    if tensor.needs:
        return None
    if content is not None:
        if tensor.type == "complex64":
            return Complex(g.constant(content.real), g.constant(content.imag))
        return contents.constant(content)
    if tensor.is_variable or 0 in tensor.shape:
        return g.full(tensor.shape, tensor.zero if tensor.is_quantized else 0, tensor.dtype)
    return None


def _blueprint(functions: Mapping[int, _Function]) -> Blueprint:
    """Without the outputs' specs, which the trial settles."""
    main = functions[0]
    inputs, outputs = _named(main.subgraph.inputs), _named(main.subgraph.outputs)

    def trace(values: Mapping[str, Value]) -> dict[str, Value]:
        for function in functions.values():
            function.start_call()
        return dict(zip(outputs, main([values[name] for name in inputs]), strict=True))

    return Blueprint({name: _spec(x, x.signature) for name, x in inputs.items()}, {}, trace)


def _named(tensors: Iterable[Tensor]) -> dict[str, Tensor]:
    """By name. TFLite's names need not differ, so a repeated one gets its position added."""
    named: dict[str, Tensor] = {}
    for position, tensor in enumerate(tensors):
        name = tensor.name
        while not name or name in named:
            name += f"_{position}"
        named[name] = tensor
    return named


def _spec(tensor: Tensor, shape: Shape) -> Spec:
    try:
        return Spec(shape, tensor.dtype, tensor.quant if tensor.is_quantized else None)
    except InputError as error:
        raise ModelError(f"the tensor {tensor}: {error}") from None


def _output_shape(tensor: Tensor, traced: Value | None, is_static: bool) -> Shape:
    """Converters often leave an output's shape empty or stale, so the trial's comes first."""
    if traced is not None and is_static:
        return traced.shape
    if traced is not None and traced.ndim != len(tensor.signature):
        return (-1,) * traced.ndim
    return tensor.signature


def _lacking_at_boundary(tensor: Tensor) -> str | None:
    return tensor.needs or (None if tensor.type in REAL else f"the type {tensor.type}")


def _refuse_unsupported(functions: Mapping[int, _Function]) -> None:
    """Tries each node alone, since a trial does not see what lies behind a gap or a branch."""
    unsupported = Unsupported()
    main = functions[0].subgraph
    refused = {x: what for x in main.inputs + main.outputs if (what := _lacking_at_boundary(x))}
    for tensor, lacking in refused.items():
        unsupported.add(f"{lacking} as the model's input or output", tensor.name)
    for function in functions.values():
        for node in function.subgraph.nodes:
            # The copies at the boundary are no layers of the file.
            if node.operator == COPY and refused.keys() & {*node.inputs, *node.outputs}:
                continue
            with suppress(Error, *INCONSISTENCIES), np.errstate(all="ignore"):
                try:
                    find(node)
                    build(node, *(_stand_in(x, function.constants) for x in node.inputs))
                except UnsupportedError as error:
                    unsupported.add(f"{node.operator}: {error}", node.name)
    unsupported.raise_if_any()


def _stand_in(tensor: Tensor | None, constants: Mapping[Tensor, Any]) -> Any:
    if tensor is None or tensor in constants:
        return tensor and constants[tensor]
    if tensor.type == "complex64":
        part = placeholder(Form(tensor.shape, FLOAT32))
        return Complex(part, part)
    return placeholder(Form(tensor.shape, tensor.dtype))

"""A model whose inputs or outputs include sequences or optionals, which no `Spec` describes."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from tilework.core.errors import INCONSISTENCIES, ModelError
from tilework.graph.blueprint import Blueprint
from tilework.graph.state import State
from tilework.importers.contents import Contents
from tilework.importers.onnx.model import decode
from tilework.importers.onnx.parser import parse
from tilework.importers.onnx.wire import without_weights
from tilework.importers.tracing import Tracing
from tilework.importers.trial import Unsupported
from tilework.importers.view import View

#: By name: a value, a list of values, or `None` for an empty optional.
Nested = Mapping[str, Any]


def load_nested(contents: Contents, view: View) -> Callable[[Nested], Nested]:
    """Its trace. There is no trial, since the file does not say how long a sequence is."""
    structure, left_out = without_weights(contents.data)
    unsupported, state = Unsupported(), State()
    try:
        body = parse(decode(structure), left_out, contents, unsupported, view.operators)
    except INCONSISTENCIES as error:
        raise ModelError(f"the ONNX file is damaged: {error}") from error
    unsupported.raise_if_any()

    def trace(values: Nested) -> Nested:
        fed = {k: x for k, x in values.items() if k in body.constants and x is not None}
        given = replace(body, constants={**body.constants, **fed})
        results = given.trace(tuple(values[name] for name in body.inputs), {})
        return dict(zip(body.outputs, results, strict=True))

    return lambda values: Tracing(state).trace(Blueprint({}, {}, trace), values)
